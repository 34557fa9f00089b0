"""Runs that the latest release stored open under today's code, and end as its unbroken runs did."""

import json

import pytest

from tests.harness.support import ROOT
from tests.release import frozen
from tests.release.frozen import assert_finishes, assert_holds, assert_stays_finished, unpack_run

pytestmark = pytest.mark.long

EXPECTED = json.loads((frozen.ARCHIVES / "expected.json").read_text())
LOAD = ("--ckpt_load_name", "checkpoint")

# For each script: an image to predict with, what that writes, and what an export writes.
USES = {
    "lenet": (ROOT / "tests/data/labelme_export/shapes.png", "-predictions.json", ".mindir"),
    "dbnet": ("data/val_images/img_1.jpg", "-predictions/res_img_1.txt", ".mindir"),
    "keras": ("data/images/0000.png", "-predictions.json", "-savedmodel/saved_model.pb"),
    "segmentation": ("data/images/0000.png", "-predictions/0000_mask.png", ".onnx"),
}


@pytest.mark.parametrize("name", USES)
def test_todays_script_finishes_a_stored_run(folder, name):
    assert_finishes(unpack_run(name, folder, ROOT), EXPECTED[name], frozen.RECIPES[name].stop)


@pytest.mark.parametrize("name", list(USES))
def test_a_finished_run_stays_finished_and_scores_the_same(folder, name):
    machine = unpack_run(f"{name}-finished", folder, ROOT)
    assert_stays_finished(machine, EXPECTED[name])
    assert_holds(frozen.evaluate(machine), EXPECTED[name]["eval"])


@pytest.mark.parametrize("name", USES)
def test_a_finished_run_predicts_exports_and_trains_further(folder, name):
    machine = unpack_run(f"{name}-finished", folder, ROOT)
    image, prediction, export = USES[name]
    frozen.without_flags(machine).run(*LOAD, "--mode", "predict", "--input", image)
    frozen.without_flags(machine).run(*LOAD, "--mode", "export")
    assert (machine.store / f"checkpoint{prediction}").is_file()
    assert (machine.store / f"checkpoint{export}").stat().st_size > 10_000

    machine.run(*LOAD, "--ckpt_save_name", "further", "--epoch_size", 1)
    *inherited, new = machine.rows("further")
    assert_holds(inherited, EXPECTED[name]["rows"])
    assert new["step"] == inherited[-1]["step"] + inherited[0]["step"]  # an epoch is as long as it was


def test_a_run_of_the_first_release_hears_of_the_corrected_readers(folder):
    said = unpack_run("segmentation-finished", folder, ROOT).run()
    assert "Version 0.1.0 misread LabelMe quadrilaterals" in said


def test_an_own_loop_finishes_its_stored_run(folder, scripts):
    machine = unpack_run("own-loop", folder, scripts)
    assert_finishes(machine, EXPECTED["own-loop"], frozen.RECIPES["own-loop"].stop)


def test_an_own_loop_leaves_its_finished_run_finished(folder, scripts):
    assert_stays_finished(unpack_run("own-loop-finished", folder, scripts), EXPECTED["own-loop"])


def test_a_stored_fork_finishes_and_leaves_its_origin_alone(folder, scripts):
    machine = unpack_run("fork", folder, scripts)
    origin = machine.outcome()
    stored_step = EXPECTED["own-loop"]["result"]["step"] + frozen.FORK_STOP
    assert_finishes(machine, EXPECTED["fork"], stored_step, *frozen.FORK, name="fork")
    assert machine.outcome() == origin


@pytest.mark.xdist_group("release-imports")
def test_the_lightning_block_finishes_its_stored_logs(folder, scripts):
    frozen.assert_lightning_finishes(
        frozen.ARCHIVES / "logs.zip", scripts / frozen.LIGHTNING, folder, EXPECTED["lightning"]
    )
