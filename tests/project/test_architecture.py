"""The rules of docs/internals/architecture.md."""

import ast
import graphlib

from common import files
from common.checkpoint.earlier_scripts import SHIPPED_TEXTS
from tests.harness.support import ROOT

LAYERS = (
    "common.run",
    "common.checkpoint",
    "common.uploader",
    "common.storage",
    "common.files",
    "common.errors",
)
# Each of these imports only those after it.
OF_RUN = [
    "loop",
    "boundaries",
    "phases",
    "experiment",
    "job",
    "afterwards",
    "saving",
    "check",
    "start",
    "data",
    "progress",
    "machine",
    "state",
]
OWNERS = {
    "identity": ("common.run.start",),
    "position": ("common.run.data",),
    "scores": ("common.run.progress",),
    "exactness": ("common.run.check",),
    "commit": ("common.run.saving", "common.checkpoint.manager"),
}
FRAMEWORKS = {"mindspore", "torch", "keras", "tensorflow", "lightning", "pytorch_lightning"}
SOURCES = [*ROOT.glob("*.py"), *ROOT.glob("common/**/*.py"), *ROOT.glob("tasks/**/*.py")]
PATHS = [path for path in SOURCES if "serving" not in path.parts]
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
        if name.startswith(("common", "config")):
            assert "tasks" not in roots, name
        if name.startswith("common"):
            assert "config" not in roots, name
            assert name.startswith(("common.frameworks", "common.solver")) or not roots & FRAMEWORKS, name
        if name.startswith("common.tasks"):
            assert not [each for each in used if each.startswith(LAYERS[:4])], name


def test_a_run_knows_no_framework():
    for name, used in GRAPH.items():
        if name.startswith("common.run"):
            known = {each for each in used if each.startswith("common.frameworks")}
            assert all(each.startswith("common.frameworks.generic.") for each in known), name


def test_imports_point_one_way():
    def depth(name):
        return next((place for place, layer in enumerate(LAYERS) if name.startswith(layer)), None)

    for name, used in GRAPH.items():
        if depth(name) is not None:
            assert all(depth(each) is None or depth(each) >= depth(name) for each in used), name


def test_imports_inside_a_run_point_one_way():
    def depth(name):
        return OF_RUN.index(name.split(".")[2])

    for name in (name for name in GRAPH if name.startswith("common.run.")):
        used = [each for each in GRAPH[name] if each.startswith("common.run.")]
        assert [each for each in used if depth(each) < depth(name)] == [], name


def attributes(path):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]


def holder(attribute):
    """The name before its dot."""
    return getattr(attribute.value, "attr", getattr(attribute.value, "id", ""))


def test_only_its_owner_assigns_a_part_of_the_record():
    for name, path in MODULES.items():
        for each in attributes(path):
            if isinstance(each.ctx, ast.Store) and holder(each) in OWNERS:
                assert name.startswith(OWNERS[holder(each)]), f"{path}, line {each.lineno}"


def test_adapters_and_examples_use_only_public_names_of_a_run():
    for path in (
        *ROOT.glob("common/frameworks/**/*.py"),
        *ROOT.glob("examples/*.py"),
        *ROOT.glob("train_*.py"),
    ):
        private = [
            each.attr for each in attributes(path) if holder(each) == "run" and each.attr.startswith("_")
        ]
        assert private == [], path


def test_each_shipped_script_is_listed_with_its_present_text():
    for script in [*ROOT.glob("train_*.py"), ROOT / "examples/train_torch_cls.py"]:
        digest = files.digest(script.read_bytes().replace(b"\r\n", b"\n"))
        is_listed = any(digest in texts for texts in SHIPPED_TEXTS)
        assert is_listed, (
            f"add {digest} for {script.name} to SHIPPED_TEXTS in common/checkpoint/earlier_scripts.py"
        )
