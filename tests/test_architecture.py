"""The rules of docs/architecture.md."""

import ast
import graphlib

from tests.support import ROOT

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
            assert not used & {"common.run", "common.storage", "common.job"}, name
