"""The rules of docs/architecture.md."""

import ast
import graphlib

from common import files
from common._released import MOVED_MODULES, SHIPPED_SCRIPTS
from tests.support import ROOT

LAYERS = (
    "common.run",
    "common.checkpoint",
    "common.uploader",
    "common.storage",
    "common.files",
    "common.errors",
)
FRAMEWORKS = {"mindspore", "torch", "keras", "tensorflow", "lightning", "pytorch_lightning"}
PATHS = [*ROOT.glob("*.py"), *(path for path in ROOT.glob("common/**/*.py") if "serving" not in path.parts)]
MODULES = {".".join(p.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): p for p in PATHS}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


GRAPH = {name: set(imports(path)) for name, path in MODULES.items()}


def test_no_circles():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) >= set(MODULES)


def test_layers():
    for name, used in GRAPH.items():
        roots = {each.partition(".")[0] for each in used}
        assert not any(root.startswith("train_") or root in ("tools", "tests") for root in roots), name
        if name.startswith("common"):
            assert "config" not in roots, name
            assert name.startswith(("common.frameworks", "common.solver")) or not roots & FRAMEWORKS, name
        if name.startswith("common.tasks"):
            assert not [each for each in used if each.startswith(LAYERS[:4])], name


def test_imports_point_one_way():
    def depth(name):
        return next((place for place, layer in enumerate(LAYERS) if name.startswith(layer)), None)

    for name, used in GRAPH.items():
        if depth(name) is not None:
            assert all(depth(each) is None or depth(each) >= depth(name) for each in used), name


def test_nothing_uses_an_old_path():
    assert not {each for used in GRAPH.values() for each in used} & set(MOVED_MODULES)


def test_each_shipped_script_is_listed_with_its_present_text():
    assert set(SHIPPED_SCRIPTS) >= {path.name for path in ROOT.glob("train_*.py")}
    for script, digests in SHIPPED_SCRIPTS.items():
        digest = files.digest((ROOT / script).read_bytes().replace(b"\r\n", b"\n"))
        assert digest in digests, f"add {digest} for {script} to SHIPPED_SCRIPTS in common/_released"
