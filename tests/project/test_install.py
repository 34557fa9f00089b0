"""The project away from its checkout: as a wheel, from a git URL, and as a bare copy."""

import importlib.metadata
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.harness.support import ROOT, TOY, Machine, snapshot

pytestmark = pytest.mark.long

PIP = [sys.executable, "-m", "pip", "--quiet"]
COMMANDS = {
    "train-lenet-ms": ["--steps_per_call", 1],
    "train-dbnet-ms": ["--context_mode", "pynative"],
    "train-torch-seg": [],
    "train-keras": [],
}


def source_copy(folder):
    hidden = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "output", "tests", "docs")
    return shutil.copytree(ROOT, folder, ignore=hidden)


def environment(folder):
    """An empty virtual environment's site-packages."""
    venv.create(folder, symlinks=True)
    return next(folder.glob("lib/*/site-packages"))


def install(folder, what):
    packages = environment(folder)
    subprocess.run([*PIP, "--python", folder / "bin/python", "install", "--no-deps", what], check=True)
    # The frameworks come from here. A plain path does not bring the checkout's editable install along.
    (packages / "frameworks.pth").write_text("\n".join(site.getsitepackages()))
    return packages


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    source = source_copy(folder / "source")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "Source"]):
        subprocess.run([*git, *words], check=True)
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, source], check=True)
    contents = [
        {
            name: text
            for name, text in snapshot(packages).items()
            if "-info" not in name and ".pyc" not in name
        }
        for packages in (
            install(folder / "wheel", next(folder.glob("*.whl"))),
            install(folder / "git", f"git+{source.as_uri()}"),
        )
    ]
    assert contents[0] == contents[1] and "tasks/segmentation/serving/customize_service.py" in contents[0]
    shutil.rmtree(source)
    return folder


def console(installed, kind, command, folder):
    user = Machine(folder, installed / kind / "bin" / command)
    user.launcher, user.env["PYTHONPATH"] = [], ""
    return user


@pytest.mark.xdist_group("install")
@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_trains_its_sample(installed, tmp_path, command):
    user = console(installed, "wheel", command, tmp_path)
    assert "built-in sample" in user.run("--stop_after_steps", 2, *COMMANDS[command])
    assert user.result()["step"] == 2
    shutil.rmtree(tmp_path)


@pytest.mark.xdist_group("install")
def test_the_runs_tool_from_both_installs(installed, tmp_path):
    toy = Machine(tmp_path)
    toy.run()
    for kind in ("wheel", "git"):
        user = console(installed, kind, "training-runs", tmp_path)
        user.places = []
        assert "finished" in user.run("list", toy.store)


@pytest.mark.xdist_group("install")
def test_the_checker_from_a_git_url(installed, tmp_path):
    user = console(installed, "git", "check-resume", tmp_path)
    user.places = []
    assert "Identical" in user.run(shutil.copy(TOY, tmp_path))


def needed_by(name):
    distribution = importlib.metadata.distribution(name)
    yield distribution
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            yield from needed_by(requirement.name)


def test_a_bare_copy_with_only_mindspore(tmp_path):
    packages = environment(tmp_path / "image")
    for distribution in needed_by("mindspore"):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(Path(distribution.locate_file(top)))
    user = Machine(tmp_path, source_copy(tmp_path / "copy") / "train_lenet_ms.py")
    user.launcher, user.env["PYTHONPATH"] = [tmp_path / "image/bin/python"], ""
    assert "No curves" in user.run("--epoch_size", 1, "--steps_per_call", 1)
    assert user.result()["status"] == "finished" and user.result()["metrics"]["accuracy"] > 0.8
    user.script = tmp_path / "copy/train_keras.py"
    assert "pip install '.[keras]'" in user.run(status=2)
