"""Runs that release e16f598 stored go on under today's code, and end as its unbroken runs did."""

import json
import shutil
import sys

import pytest
import yaml

from tests.harness.support import ROOT
from tests.release import frozen
from tests.release.frozen import assert_finishes, assert_holds, assert_stays_finished

pytestmark = pytest.mark.long

EXPECTED = json.loads((frozen.STORED / "expected.json").read_text())

# The toy's text cannot change, since its runs hold its digest. It imports a module that no manual offered.
WITH_STATE_MODULE = """
import runpy, sys, types
import common
common.state = types.SimpleNamespace(fitting=lambda *arguments: None)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    return frozen.unpack_scripts("e16f598", tmp_path_factory.mktemp("release"))


def stored(name, folder, scripts):
    """An empty machine whose --train_url holds the stored run. Its script comes from `scripts`."""
    shutil.copytree(frozen.STORED / name, folder, dirs_exist_ok=True)
    machine = frozen.EARLIER_RECIPES[name].machine(folder, scripts)
    if name.startswith("toy"):
        machine.launcher = [sys.executable, "-c", WITH_STATE_MODULE]
    return machine


@pytest.mark.parametrize("name", ["lenet", "keras"])
def test_todays_script_evaluates_and_finishes_a_stored_run(tmp_path, name):
    machine = stored(name, tmp_path, ROOT)
    assert_holds(frozen.evaluate(machine), EXPECTED[name]["eval"])
    assert_finishes(machine, EXPECTED[name], frozen.EARLIER_RECIPES[name].stop)


def test_a_fork_reads_new_data_as_a_new_run_would(tmp_path, scripts):
    machine = stored("toy", tmp_path, scripts)

    def is_strict(name, *flags):
        machine.run("--ckpt_load_name", "checkpoint", "--ckpt_save_name", name, *flags)
        return yaml.safe_load((machine.store / name / "config.yaml").read_text())["strict_data"]

    shutil.copytree(tmp_path / "data", tmp_path / "new-data")
    assert not is_strict("same") and is_strict("other", "--data_url", "new-data")
    (tmp_path / "data/seed").write_text("77")
    assert "add --strict_data true" in machine.run(
        "--ckpt_load_name", "checkpoint", "--ckpt_save_name", "new", status=2
    )
    assert is_strict("new", "--strict_data", "true")


@pytest.mark.parametrize("name", ["toy", "pytorch"])
def test_released_script_finishes_its_stored_run(tmp_path, scripts, name):
    assert_finishes(stored(name, tmp_path, scripts), EXPECTED[name], frozen.EARLIER_RECIPES[name].stop)


def test_released_script_evaluates_its_stored_run(tmp_path, scripts):
    machine = stored("toy", tmp_path, scripts)
    assert_holds(frozen.evaluate(machine), EXPECTED["toy"]["eval"])


def test_upgrading_a_shipped_script_leaves_its_finished_run_finished(tmp_path):
    assert_stays_finished(stored("lenet-finished", tmp_path, ROOT), EXPECTED["lenet-finished"])


def test_released_script_leaves_its_finished_run_finished(tmp_path, scripts):
    assert_stays_finished(stored("toy-finished", tmp_path, scripts), EXPECTED["toy-finished"])


def test_released_script_trains_its_finished_run_further(tmp_path, scripts):
    machine = stored("toy-finished", tmp_path, scripts)
    machine.run("--ckpt_load_name", "checkpoint", "--ckpt_save_name", "further")
    first, second = machine.rows("further")
    assert_holds([first], EXPECTED["toy-finished"]["rows"])
    assert (second["epoch"], second["step"]) == (2, 20)
    assert second["val_loss"] < first["val_loss"]


@pytest.mark.xdist_group("release-imports")
def test_released_lightning_block_finishes_its_stored_logs(tmp_path, scripts):
    logs = frozen.STORED / "lightning/logs.zip"
    frozen.assert_lightning_finishes(logs, scripts / frozen.LIGHTNING, tmp_path, EXPECTED["lightning"])
