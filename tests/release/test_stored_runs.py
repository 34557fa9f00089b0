"""Runs that the release stored go on under today's code, and end as its unbroken runs did."""

import json
import os
import runpy
import shutil
import zipfile
from unittest import mock

import pytest

from tests.helpers.support import ROOT
from tests.release import frozen

EXPECTED = json.loads((frozen.STORED / "expected.json").read_text())

# Another processor stored them, and rounds in another way. That may also tip a few answers.
RELATIVE = 1e-3
ACCURACY = 0.02


def stored(name, folder, scripts):
    """An empty machine whose --train_url holds the stored run. Its script comes from `scripts`."""
    shutil.copytree(frozen.STORED / name, folder, dirs_exist_ok=True)
    return frozen.RECIPES[name].machine(folder, scripts)


def assert_holds(found, expected, key=""):
    """Every value of the release is there. Later code may add keys."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_holds(found[name], value, name)
    elif isinstance(expected, list):
        assert len(found) == len(expected), key
        for item, value in zip(found, expected):
            assert_holds(item, value, key)
    elif isinstance(expected, float):
        margin = ACCURACY if key.endswith("accuracy") else 1e-5
        assert found == pytest.approx(expected, rel=RELATIVE, abs=margin), key
    else:
        assert found == expected, key


def assert_finishes(machine, name):
    expected = EXPECTED[name]
    steps_left = expected["result"]["step"] - frozen.RECIPES[name].stop
    # A fresh start would give the same metrics, but cannot reach the end within this limit.
    machine.run("--stop_after_steps", steps_left + 1)
    assert_holds(machine.result(), expected["result"])
    assert_holds(machine.rows(), expected["rows"])
    assert [path for path in expected["outputs"] if not (machine.store / path).is_file()] == []


def assert_stays_finished(machine, name):
    weights = (machine.store / "checkpoint.ckpt").read_bytes()
    rows = machine.rows()
    # A job that trained would stop at once, and leave other weights.
    machine.run("--stop_after_steps", 1)
    assert (machine.store / "checkpoint.ckpt").read_bytes() == weights
    assert machine.rows() == rows
    assert_holds(machine.result(), EXPECTED[name]["result"])


@pytest.mark.parametrize("name", ["lenet", "keras"])
def test_todays_script_evaluates_and_finishes_a_stored_run(tmp_path, name):
    machine = stored(name, tmp_path, ROOT)
    assert_holds(frozen.evaluate(machine), EXPECTED[name]["eval"])
    assert_finishes(machine, name)


@pytest.mark.parametrize("name", ["toy", "lenet", "pytorch"])
def test_released_script_finishes_its_stored_run(tmp_path, scripts, name):
    assert_finishes(stored(name, tmp_path, scripts), name)


def test_released_script_evaluates_its_stored_run(tmp_path, scripts):
    machine = stored("toy", tmp_path, scripts)
    assert_holds(frozen.evaluate(machine), EXPECTED["toy"]["eval"])


def test_upgrading_a_shipped_script_leaves_its_finished_run_finished(tmp_path):
    assert_stays_finished(stored("lenet-finished", tmp_path, ROOT), "lenet-finished")


def test_released_script_leaves_its_finished_run_finished(tmp_path, scripts):
    assert_stays_finished(stored("toy-finished", tmp_path, scripts), "toy-finished")


def test_released_script_trains_its_finished_run_further(tmp_path, scripts):
    machine = stored("toy-finished", tmp_path, scripts)
    machine.run("--ckpt_load_name", "checkpoint", "--ckpt_save_name", "further")
    first, second = machine.rows("further")
    assert_holds([first], EXPECTED["toy-finished"]["rows"])
    assert (second["epoch"], second["step"]) == (2, 20)
    assert second["val_loss"] < first["val_loss"]


# In this process, beside the tests that have already imported Lightning: that takes ten seconds.
@pytest.mark.xdist_group("release-imports")
def test_released_lightning_block_finishes_its_stored_logs(tmp_path, scripts, monkeypatch):
    logs = tmp_path / frozen.LOGS
    logs.parent.mkdir(parents=True)
    shutil.copy(frozen.STORED / "lightning/logs.zip", logs)
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):  # Lightning leaves its seed there
        runpy.run_path(str(scripts / frozen.LIGHTNING))
    assert_holds(frozen.lightning_weights(logs), EXPECTED["lightning"])
    # A fresh start would end with the same weights, but would drop the stored logs.
    with zipfile.ZipFile(logs) as archive:
        assert any(name.startswith("earlier/") for name in archive.namelist())
