"""Ordinary MindSpore and Keras code ends identical after a SIGTERM and a SIGKILL, or the job says that it does not."""

import pytest

from tests.harness.support import ROOT, Machine, assert_resumes_exactly

pytestmark = pytest.mark.long


@pytest.fixture
def machine(tmp_path):
    def make(framework, habit, name="machine"):
        return Machine(tmp_path / name, ROOT / f"tests/programs/{framework}_habits.py", ["--habit", habit])

    return make


@pytest.mark.parametrize(
    ("framework", "habit"),
    [
        ("mindspore", "model_train"),
        ("mindspore", "jit_with_a_schedule"),
        ("mindspore", "pytorch_style"),
        ("keras", "two_optimizers"),
    ],
)
def test_it_ends_identical(machine, framework, habit):
    assert_resumes_exactly(machine(framework, habit, "straight"), machine(framework, habit, "broken"))


@pytest.mark.parametrize("framework", ["mindspore", "keras"])
def test_an_optimizer_that_is_left_out_is_named(machine, framework):
    stopped = machine(framework, "forgotten_optimizer")
    said = stopped.run("--stop_after_steps", 1)
    assert said.count("steps but is not saved") == 1 and "the optimizer Adam" in said
    stopped.run()
    assert stopped.result()["exact"] is False and "the optimizer Adam" in stopped.result()["inexact_reason"]


def test_mindspores_newer_optimizer_and_scheduler_are_named_too(machine):
    said = machine("mindspore", "pytorch_style_left_out").run("--stop_after_steps", 1)
    assert "the optimizer Adam steps but" in said and "the scheduler StepLR steps but" in said


def test_plain_sgd_has_nothing_to_lose(machine):
    assert "not saved" not in machine("mindspore", "plain_sgd").run("--stop_after_steps", 2)


def test_dropout_that_cannot_be_replaced_is_refused_with_its_line(machine):
    refused = machine("mindspore", "operator_in_place")
    lines = refused.script.read_text().splitlines()
    number = next(number for number, line in enumerate(lines, 1) if "ops.Dropout(0.9)(" in line)
    assert f"line {number} of {refused.script}" in refused.run(status=2)
    assert not list(refused.store.rglob("*.ckpt"))


def test_a_rate_that_the_loop_changes_is_restored_unless_the_script_has_a_new_one(machine):
    straight, broken = (
        machine("mindspore", "eager_with_a_falling_rate", name) for name in ("straight", "broken")
    )
    assert_resumes_exactly(straight, broken)
    broken.run("--ckpt_load_name", "checkpoint", "--ckpt_save_name", "more", "--epoch_size", 1)
    assert [row["rate"] for row in broken.rows("more")] == pytest.approx([0.01, 0.005, 0.01])

    forked = machine("mindspore", "eager_with_a_falling_rate")
    forked.run("--stop_after_steps", 14)
    forked.run("--ckpt_load_name", "checkpoint", "--ckpt_save_name", "fork", "--lr", 0.002)
    assert forked.rows("fork")[-1]["rate"] == pytest.approx(0.002)
