"""Ordinary PyTorch code ends identical after a SIGTERM and a SIGKILL, or the job says that it does not."""

import json

import pytest
import torch

from common import files
from common.frameworks.torch.digests import digests_of
from tests.harness.launchers import run_two
from tests.harness.support import ROOT, Machine, assert_resumes_exactly

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("forked")]

SCRIPT = ROOT / "tests/programs/torch_habits.py"


@pytest.fixture
def machine(forked):
    return lambda habit, name="machine": forked(name, SCRIPT, ["--habit", habit])


@pytest.mark.parametrize(
    "habit",
    [
        "inner_optimizer",
        "wrapper_that_restores",
        "lookahead",
        "forgotten_scheduler",
        "forgotten_warm_up",
        "timm_plateau",
        "precise_momentum",
        "changing_buffers",
        "quantization_aware",
        "lazy_and_averaged",
        "nothing_to_lose",
        "undefined_iou",
        "samples_by_index",
        "transform_with_generators",
        "global_transform_and_own_sampler",
        "global_transform_in_load",
        "stream_with_a_generator",
    ],
)
def test_it_ends_identical(machine, habit):
    assert_resumes_exactly(machine(habit, "straight"), machine(habit, "broken"))


def test_each_sample_of_each_epoch_is_augmented_anew_whatever_the_workers(machine):
    alone, with_workers = (machine("transform_with_generators", name) for name in ("alone", "workers"))
    alone.run()
    with_workers.run(env={"WORKERS": "2"})
    assert len(set((with_workers.folder / "augmented").read_text().split())) == 2 * 48
    assert with_workers.outcome() == alone.outcome()


@pytest.mark.parametrize(
    ("habit", "is_changed"),
    [("transform_with_generators", True), ("global_transform_in_load", True), ("unused_generator", False)],
)
def test_a_run_of_an_earlier_release_says_if_its_samples_change(machine, habit, is_changed):
    stored = machine(habit)
    stored.run("--stop_after_steps", 12)
    for path in stored.store.rglob("manifest.json"):
        content = json.loads(path.read_text())
        del content["seeds_generators"], content["sha256"]
        checksum = files.digest(json.dumps(content, sort_keys=True).encode())
        path.write_text(json.dumps({**content, "sha256": checksum}))
    stored.wipe()
    assert ("generators begin to give other samples" in stored.run()) is is_changed
    assert stored.result()["exact"] is not is_changed and stored.result()["status"] == "finished"


def test_a_running_mean_in_the_log_does_not_count(machine):
    straight, broken = machine("running_mean", "straight"), machine("running_mean", "broken")
    straight.run()
    broken.run(env={"TERMINATE_AT": "3"}, status=143)
    assert "Only the logged smooth_loss differed" in broken.run()
    assert broken.outcome()[0] == straight.outcome()[0] and broken.result()["exact"]


def test_a_wrapper_delays_no_stop_and_its_state_is_stored_once(machine):
    wrapped = machine("lookahead")
    wrapped.run("--stop_after_steps", 2)
    assert wrapped.result()["step"] == 2
    stored = torch.load(wrapped.checkpoints()[-1] / "trainer.pth")
    (inner,) = stored["inner"].values()
    assert inner["state"][0]["exp_avg"] is stored["others"][0]["state"][0]["exp_avg"]


@pytest.mark.parametrize("habit", ["quantization_aware", "changing_buffers"])
def test_buffers_that_grew_are_loaded_for_evaluation(machine, habit):
    trained = machine(habit)
    trained.env["EVALUATE"] = "1"
    trained.run()
    assert '{"error": ' in trained.run("--mode", "eval", "--ckpt_load_name", "checkpoint")


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ("samples_by_enumerate", "the state differs in the buffers of BatchNorm"),
        ("batch_drawn_ahead", "at step 5, loss is"),
        ("lossy_restore", "the object Rounding came back other than it was saved"),
    ],
)
def test_a_difference_after_a_signal_is_named(machine, habit, reason):
    stopped = machine(habit)
    stopped.run(env={"TERMINATE_AT": "3"}, status=143)
    stopped.run()
    assert stopped.result()["exact"] is False and reason in stopped.result()["inexact_reason"]


@pytest.mark.parametrize(("die_at", "is_exact"), [(10, True), (12, False)])
def test_only_a_step_that_updates_the_weights_checks_a_resume(machine, die_at, is_exact):
    killed = machine("optimizer_made_in_the_loop")
    killed.run("--save_every_steps", 8, env={"DIE_AT": str(die_at)}, status=-9)
    killed.run()
    assert killed.result()["exact"] is is_exact
    assert killed.result()["resumes"] == {"checked": 0, "unchecked": int(is_exact)}


@pytest.mark.parametrize(
    ("habit", "name"),
    [("forgotten_optimizer", "the optimizer Adam"), ("scheduler_after_the_state", "the scheduler StepLR")],
)
def test_what_is_left_out_is_named_at_the_first_step(machine, habit, name):
    assert f"{name} steps but is not saved" in machine(habit, "killed").run(env={"DIE_AT": "1"}, status=-9)
    stopped = machine(habit)
    stopped.run("--stop_after_steps", 2)
    assert stopped.result()["exact"] is True
    stopped.run()
    assert stopped.result()["exact"] is False and name in stopped.result()["inexact_reason"]


@pytest.mark.campaign
def test_each_rank_keeps_what_is_its_own(tmp_path):
    straight, broken = (Machine(tmp_path / name, SCRIPT, ["--habit", "own_on_each_rank"]) for name in "ab")
    straight.env["OMP_NUM_THREADS"] = broken.env["OMP_NUM_THREADS"] = "1"
    run_two(straight)
    broken.env["TERMINATE_AT"] = "2"
    run_two(broken, status=143)
    del broken.env["TERMINATE_AT"]
    broken.wipe()
    assert "matched the losses and the state" in run_two(broken)[0]
    assert broken.outcome() == straight.outcome() and broken.result()["exact"]
    own = torch.load(broken.checkpoints()[-1] / "ranks/1/differing/parts.pth")
    assert set(own) == {"the buffers of BatchNorm", "the object Tally"}

    alone = Machine(tmp_path / "c", SCRIPT, straight.flags)
    run_two(alone, *[["--stop_after_steps", 2]] * 2)
    alone.run()
    assert alone.result()["status"] == "finished"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64])
@pytest.mark.parametrize("size", [3, 5001])
def test_a_digest_sees_each_value_and_not_the_layout(dtype, size):
    def digest(value):
        return digests_of({"part": value})["part"]

    ones = torch.ones(size + 1, 2).to(dtype)
    assert digest({"a": (ones[1:], 1), "b": 2}) == digest({"b": 2.0, "a": [ones[1:].T.clone().T, 1]})
    seen = {digest(ones)}
    for place in (0, 1, size // 2 + 1, size):
        changed = ones.clone()
        changed[place, 0] = 0
        seen.add(digest(changed))
    assert len(seen) == 5
