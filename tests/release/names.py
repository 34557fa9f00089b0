"""Describe a name in one line, such as `common.args:parse(config, argv=..., description=...)`.

The same code describes the release and today's tree, so it imports nothing from either at the top.
As a script it lists all that a checkout offers: PYTHONPATH=CHECKOUT python names.py CHECKOUT
"""

import ast
import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path
from typing import TypeVar

OFFERED = """
    config common.args common.settings common.run common.solver common.errors common.files common.report
    common.features common.imagenet common.inputs common.uploader common.storage
    common.frameworks.keras common.frameworks.lightning common.frameworks.mindspore
    common.frameworks.mindspore.layers common.frameworks.torch
    common.checkpoint common.state common.group common.batches common.loader
"""
CONFIGS = ("LeNetConfig", "DBNetConfig", "CaptionConfig", "SegmentationConfig")
PACKAGES = ("common", "config")
# Users call these through syntax.
SPECIAL_METHODS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__")


def is_ours(path):
    return path.partition(".")[0] in PACKAGES


def own_classes(cls):
    return [owner for owner in cls.__mro__ if is_ours(owner.__module__)]


def annotated(cls):
    """A dataclass's fields, and other attributes that the class declares but only instances have."""
    return {name for owner in own_classes(cls) for name in vars(owner).get("__annotations__", {})}


def has_constructor(cls):
    # A new shared setting shifts the fields of every config, so those are held by name, as flags.
    if issubclass(cls, pkgutil.resolve_name("common.settings:Settings")):
        return False
    if vars(cls).get("_is_protocol"):
        return False
    owners = [owner for owner in own_classes(cls) if not vars(owner).get("_is_protocol")]
    return any("__init__" in vars(owner) or "__new__" in vars(owner) for owner in owners)


def spell(function, skip=0):
    """The parameters, without annotations or the values of defaults."""
    parameters = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters[skip:])).replace("=Ellipsis", "=...")


def signature_of(path):
    """The parameters of `module:name` or `module:Class.name`, or "" for a value. Raises if it has gone."""
    class_path, _, member = path.rpartition(".")
    if ":" not in class_path:
        value = pkgutil.resolve_name(path)
        is_called = has_constructor(value) if inspect.isclass(value) else inspect.isroutine(value)
        return spell(value) if is_called else ""
    cls = pkgutil.resolve_name(class_path)
    if member in annotated(cls):
        return ""
    declared = inspect.getattr_static(cls, member)
    if inspect.isfunction(declared):
        return spell(declared, skip=1)  # self
    if isinstance(declared, (staticmethod, classmethod)):
        return spell(getattr(cls, member))
    return ""


def dotted(node):
    """`a.b.c` as text. Anything else in the chain, such as a call, gives ""."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and (left := dotted(node.value)):
        return f"{left}.{node.attr}"
    return ""


def chains(code):
    return {dotted(node) for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Attribute)}


def reached(code):
    """The full path of all that this code imports from our modules, or reaches on what it imported."""
    imported = {}
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and is_ours(node.module):
            for alias in node.names:
                imported[alias.asname or alias.name] = f"{node.module}.{alias.name}"
    paths = set(imported.values())
    for chain in chains(code):
        first, _, rest = chain.partition(".")
        if first in imported:
            paths.add(f"{imported[first]}.{rest}")
    return paths


def code_blocks(root):
    """The manual's Python blocks, each named after its page and its heading."""
    blocks = {}
    for page in sorted(root.glob("docs/*.md")):
        heading = ""
        for title, code in re.findall(r"(?m)^#+ (.*)|^```python\n((?s:.*?))^```", page.read_text()):
            heading = title or heading
            if code:
                name = re.sub(r"\W", "_", f"{page.stem} {heading}").lower()
                blocks[f"docs/{name}.py"] = code
    return blocks


def console_commands(root):
    section = (root / "pyproject.toml").read_text().partition("[project.scripts]")[2].partition("\n[")[0]
    return dict(re.findall(r'(?m)^([\w-]+) = "(.*)"', section))


def defined_in(module):
    names = set(getattr(module, "__all__", ()))
    for node in ast.parse(Path(module.__file__).read_text()).body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            parts = [part for part in ast.walk(node) if isinstance(part, ast.Name)]
            names |= {part.id for part in parts if isinstance(part.ctx, ast.Store)}
    public = [name for name in names if not name.startswith("_") and hasattr(module, name)]
    return {name for name in public if not isinstance(getattr(module, name), TypeVar)}


def members(cls):
    names = annotated(cls) | {name for owner in own_classes(cls) for name in vars(owner)}
    return {name for name in names if not name.startswith("_") or name in SPECIAL_METHODS}


def offered_names(root):
    """Each offered module, with the names that it defines and those that the release uses on it."""
    tasks = pkgutil.walk_packages([str(root / "common/tasks")], "common.tasks.")
    modules = [*OFFERED.split(), "common.tasks", *(found.name for found in tasks)]
    names = {module: defined_in(importlib.import_module(module)) for module in modules}
    users = [*root.glob("train_*.py"), *root.glob("examples/*.py"), *root.glob("tools/*.py")]
    codes = [path.read_text() for path in (*users, root / "tests/toy.py")]
    for code in (*codes, *code_blocks(root).values()):
        for path in reached(code) - set(modules):
            module, _, name = path.rpartition(".")
            if module in names:
                names[module].add(name)
    return names


def listing(root):
    for module, names in offered_names(root).items():
        yield f"module {module}"
        for name in sorted(names):
            path = f"{module}:{name}"
            yield f"name {path}{signature_of(path)}"
            value = pkgutil.resolve_name(path)
            if inspect.isclass(value) and module != "config":  # its fields are listed as flags
                for member in sorted(members(value)):
                    yield f"name {path}.{member}{signature_of(f'{path}.{member}')}"
    for config in CONFIGS:
        for field in dataclasses.fields(pkgutil.resolve_name(f"config:{config}")):
            yield f"flag {config} --{field.name} {json.dumps(field.default)}"
    for command in console_commands(root):
        yield f"command {command}"


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    assert checkout in Path(importlib.import_module("common").__file__).resolve().parents, "set PYTHONPATH"
    print(*listing(checkout), sep="\n")
