"""Runs that the latest release stored go on as they would have, unless one of its faults has touched them."""

import json

import pytest

from tests.harness.support import ROOT, Machine
from tests.release import frozen, latest
from tests.release.frozen import assert_finishes, assert_stays_finished
from tests.release.latest import RECIPES, unpack_run

pytestmark = pytest.mark.long

EXPECTED = json.loads((latest.ARCHIVES / "expected.json").read_text())


@pytest.mark.parametrize(
    "name",
    ["torch", "steps", "ms-dataset", "tf-data", "lenet", "sharded", "lora", "keras-arrays"],
)
def test_an_untouched_run_finishes_alike(folder, name):
    assert_finishes(unpack_run(name, folder, ROOT), EXPECTED[name], RECIPES[name].stop)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("torch-paired", "different seeds to generators"),
        ("tf-data-paired", "pipeline's random numbers"),
        ("ms-split", "split again"),
        ("ms-blocks", "BatchNorm wrong statistics"),
    ],
)
def test_a_touched_run_is_corrected_and_not_exact(folder, name, fault):
    machine = unpack_run(name, folder, ROOT)
    assert fault in machine.run()
    assert machine.result()["status"] == "finished" and not machine.result()["exact"]
    assert (
        machine.rows()[-1]["loss"] != pytest.approx(EXPECTED[name]["rows"][-1]["loss"]) or name == "ms-blocks"
    )


@pytest.mark.parametrize("name", ["torch", "lenet", "lora"])
def test_a_finished_run_stays_finished(folder, name):
    assert_stays_finished(unpack_run(f"{name}-finished", folder, ROOT), EXPECTED[name])


@pytest.mark.parametrize(
    "program",
    [
        *(f"docs/{name}.py" for name in ("own_model_pytorch", "calls_load", "calls_state")),
        *(
            pytest.param(f"{name}.py", marks=pytest.mark.campaign)
            for name in (
                *("docs/own_model_keras", "docs/own_model_mindspore", "examples/train_ms_model"),
                *("examples/train_torch_cls", "examples/train_torch_gpt", "examples/train_torch_loader"),
                *("examples/train_hf_lora", "examples/train_mmengine"),
            )
        ),
    ],
)
def test_its_programs_train_and_resume_unchanged(tmp_path, program):
    scripts = frozen.unpack_scripts(latest.RELEASE, tmp_path / "scripts")
    machine = Machine(tmp_path / "machine", scripts / program, ["--stop_after_steps", 3])
    machine.run()
    machine.wipe()
    assert "from step 3" in machine.run()
    assert machine.result()["step"] == 6 and machine.result()["exact"]


@pytest.mark.xdist_group("release-imports")
def test_the_lightning_block_finishes_its_stored_logs(folder, tmp_path):
    scripts = frozen.unpack_scripts(latest.RELEASE, tmp_path / "scripts")
    logs = latest.ARCHIVES / "logs.zip"
    frozen.assert_lightning_finishes(logs, scripts / latest.LIGHTNING, folder, EXPECTED["lightning"])
