"""Every module, name, flag and command of the release is still there, and takes the same calls."""

import inspect
import json
import pkgutil
import re
import subprocess
import sys
from inspect import Parameter
from itertools import zip_longest

import pytest
import yaml

from common.args import parse
from tests.release import import_forms, names
from tests.release.frozen import listed
from tests.support import ROOT, Machine

pytestmark = pytest.mark.xdist_group("release-imports")

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parse_signature(text):
    namespace = {}
    exec(f"def function{text}: pass", namespace)
    return inspect.signature(namespace["function"])


def takes_old_calls(then, now):
    """Whether the shortest and the longest old calls still bind, each value to its old parameter."""
    old = parse_signature(then).parameters.values()
    new = parse_signature(now)
    kinds = {each.kind for each in new.parameters.values()}
    if any(each.kind in VARIADIC and each.kind not in kinds for each in old):
        return False
    if not keeps_positions(old, new.parameters.values()):
        return False
    named = [each for each in old if each.kind not in VARIADIC]
    required = [each for each in named if each.default is each.empty]
    return can_call(new, required) and can_call(new, named)


def keeps_positions(old, new):
    """A parameter that callers could also name must keep both its name and its place."""
    by_position = [each for each in old if each.kind <= Parameter.VAR_POSITIONAL]
    for was, now in zip_longest(by_position, list(new)[: len(by_position)]):
        if now is None:
            return False
        if was.kind != Parameter.POSITIONAL_ONLY and was.kind != now.kind:
            return False
        if was.kind == Parameter.POSITIONAL_OR_KEYWORD and was.name != now.name:
            return False
    return True


def can_call(signature, parameters):
    unnamed = [None for each in parameters if each.kind == Parameter.POSITIONAL_ONLY]
    named = {each.name: None for each in parameters if each.kind != Parameter.POSITIONAL_ONLY}
    try:
        signature.bind(*unnamed, **named)
    except TypeError:
        return False
    return True


def name_problems():
    for line in listed("name"):
        path, then = re.fullmatch(r"([^(]+)(.*)", line).groups()
        try:
            now = names.signature_of(path)
        except (ImportError, AttributeError):
            yield f"{path} has gone"
            continue
        is_member = "." in path.partition(":")[2]
        if then and not (now and takes_old_calls(then, now)):
            yield f"{path} took {then}, and now takes {now or 'no call'}"
        elif is_member and now and not then:
            yield f"{path} was an attribute, and is now a method"


@pytest.mark.parametrize(
    ("then", "now", "is_compatible"),
    [
        ("(a, b=...)", "(a=..., b=..., c=..., *, d=..., **more)", True),
        ("(a, *, b=...)", "(a, b=...)", True),
        ("(a, /, *others)", "(b, *rest)", True),
        ("(a, b=...)", "(a)", False),
        ("(a, b=...)", "(a, b)", False),
        ("(a, b=...)", "(a, c=..., b=...)", False),
        ("(a, b=...)", "(a, /, b=...)", False),
        ("(a, b=...)", "(a, *, b=...)", False),
        ("(a, b=...)", "(a, b=..., *, c)", False),
        ("(a, *, b=...)", "(a, *, c=...)", False),
        ("(a, *others)", "(a, b=..., *others)", False),
        ("(a, **more)", "(a)", False),
    ],
)
def test_the_rule_for_signatures(then, now, is_compatible):
    assert takes_old_calls(then, now) == is_compatible


@pytest.mark.parametrize("form", import_forms.FORMS)
def test_modules_import_under_their_old_paths(tmp_path, form):
    modules = listed("module")
    # Frameworks take seconds to import, so their modules are only tried in this process.
    light = [module for module in modules if not module.startswith(("common.frameworks", "common.solver"))]
    machine = Machine(tmp_path, import_forms.__file__)
    machine.places = []
    machine.run(form, *light)
    problems = list(import_forms.failures(form, modules))
    assert not problems, "\n".join(problems)


def test_names_exist_and_take_the_same_calls():
    problems = list(name_problems())
    assert not problems, "\n".join(problems)


def released_settings(config_name):
    rows = [line.split(" ", 2) for line in listed("flag")]
    return {flag[2:]: json.loads(default) for owner, flag, default in rows if owner == config_name}


def as_flag(name, value):
    if isinstance(value, list):
        value = ",".join(map(str, value))
    return f"--{name}={value}"


def assert_has_settings(cfg, settings):
    found = {name: getattr(cfg, name) for name in settings}
    assert json.loads(json.dumps(found)) == settings  # tuples become lists


# Defaults may change, so each setting is given: with the value that was its default.
@pytest.mark.parametrize("config_name", names.CONFIGS)
def test_flags_are_still_read(capsys, config_name):
    settings = released_settings(config_name)
    flags = [as_flag(name, value) for name, value in settings.items()]
    cfg = parse(pkgutil.resolve_name(f"config:{config_name}"), flags)
    assert_has_settings(cfg, settings)
    assert "unknown" not in "".join(capsys.readouterr())  # such a flag only gets a warning


@pytest.mark.parametrize("config_name", names.CONFIGS)
def test_yaml_keys_are_still_read(tmp_path, config_name):
    settings = released_settings(config_name)
    del settings["config_path"]
    path = tmp_path / "config.yaml"
    path.write_text(yaml.safe_dump(settings))
    cfg = parse(pkgutil.resolve_name(f"config:{config_name}"), ["--config_path", str(path)])
    assert_has_settings(cfg, settings)


def test_console_commands_exist():
    targets = names.console_commands(ROOT)
    assert set(listed("command")) <= set(targets)
    assert all(callable(pkgutil.resolve_name(target)) for target in targets.values())


def test_the_checker_runs_as_a_module():
    command = [sys.executable, "-m", "tools.check_resume", "--help"]
    assert "--kills" in subprocess.check_output(command, cwd=ROOT, text=True)
