"""Release 0.1.0's programs run on today's code: three of them after the upgrade, and the rest unchanged."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from common.args import parse
from common.checkpoint.earlier_scripts import digest_of, is_same_script
from config import CaptionConfig, DBNetConfig, LeNetConfig, SegmentationConfig
from tests.harness.support import ROOT, Machine
from tests.release import frozen
from tests.release.frozen import assert_finishes, assert_stays_finished, unpack_run

pytestmark = pytest.mark.long

EXPECTED = json.loads((frozen.ARCHIVES / "expected.json").read_text())
MOVED = ("dbnet", "keras", "segmentation")


def upgrade(path):
    """Run the changelog's command."""
    command = re.search(r"(?s)(sed -i .*?) my_script\.py", (ROOT / "CHANGELOG.md").read_text("utf-8"))[1]
    subprocess.run(f"{command} {path.name}", shell=True, cwd=path.parent, check=True)
    return path.read_bytes()


@pytest.fixture(scope="module")
def upgraded(scripts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("upgraded")
    for name in MOVED:
        shutil.copy(scripts / frozen.RECIPES[name].script, folder)
        upgrade(folder / frozen.RECIPES[name].script)
    return folder


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize("name", MOVED)
def test_the_upgrade_is_no_edit_of_a_users_copy(scripts, tmp_path, name, line_end):
    released = (scripts / frozen.RECIPES[name].script).read_bytes()
    own = (released + b"# See tasks.text for my notes.\n").replace(b"\n", line_end)
    (tmp_path / "own.py").write_bytes(own)
    text = upgrade(tmp_path / "own.py")
    assert text != own
    assert upgrade(tmp_path / "own.py") == text
    assert is_same_script(digest_of(own), text)
    assert not is_same_script(digest_of(own), text + b"lr = 1\n")
    assert not is_same_script(digest_of(released), text)


def test_todays_text_of_each_shipped_program_is_no_edit(scripts):
    for path in (*scripts.glob("train_*.py"), *scripts.glob("examples/train_*.py")):
        today = (ROOT / path.relative_to(scripts)).read_bytes()
        is_same = is_same_script(digest_of(path.read_bytes()), today)
        if path.name == "train_ms_model.py":  # its dropout is another layer now, with other masks
            assert not is_same
        else:
            assert is_same, f"add {digest_of(today)} for {path.name}"


def test_the_lenet_script_finishes_its_stored_run(folder, scripts):
    assert_finishes(unpack_run("lenet", folder, scripts), EXPECTED["lenet"], frozen.RECIPES["lenet"].stop)


@pytest.mark.parametrize("name", ["dbnet", "keras", MOVED[2]])
def test_an_upgraded_script_finishes_its_stored_run(folder, upgraded, name):
    assert_finishes(unpack_run(name, folder, upgraded), EXPECTED[name], frozen.RECIPES[name].stop)


def test_an_upgraded_script_leaves_its_finished_run_finished(folder, upgraded):
    assert_stays_finished(unpack_run("segmentation-finished", folder, upgraded), EXPECTED["segmentation"])


def assert_trained(machine):
    assert machine.result()["status"] == "finished"
    assert [row["epoch"] for row in machine.rows()] == [1]


# The first block of the reference and the Lightning block continue stored runs, in test_stored_runs.py.
@pytest.mark.parametrize(
    "program",
    [
        "docs/new_model_pytorch.py",
        "docs/own_code_1.py",
        "docs/reference_2.py",
        "docs/reference_3.py",
        "docs/reference_4.py",
        "examples/train_torch_cls.py",
        "examples/train_torch_loader.py",
    ],
)
def test_a_pytorch_program_trains(forked, scripts, program):
    machine = forked("machine", scripts / program)
    machine.run("--epochs" if "loader" in program else "--epoch_size", 1)
    assert_trained(machine)


@pytest.mark.parametrize("program", ["docs/new_model_mindspore.py", "docs/new_model_keras.py"])
def test_a_mindspore_or_keras_program_trains(scripts, tmp_path, program):
    machine = Machine(tmp_path, scripts / program)
    # Not `machine.run`, which allows no traceback: MindSpore prints a harmless one under NumPy 2.
    process = machine.start("--epoch_size", 1)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    assert_trained(machine)


def test_the_solver_block_saves_its_best_model(forked, scripts):
    machine = forked("machine", scripts / "docs/solver_1.py")
    machine.run()
    assert (machine.folder / "output/model_best.pth").is_file()


@pytest.mark.parametrize(
    "pattern, config",
    [
        ("camvid-*", SegmentationConfig),
        ("icdar*", DBNetConfig),
        ("flickr*", CaptionConfig),
        ("mnist*", LeNetConfig),
    ],
)
def test_the_examples_recipes_are_read(scripts, pattern, config):
    paths = list(scripts.glob(f"examples/{pattern}.yaml"))
    assert paths
    for path in paths:
        assert parse(config, ["--config_path", str(path)]).given >= yaml.safe_load(path.read_text()).keys()
