"""--resume_from, --keep_every_epochs, and what a run that diverged says."""

import json
import os
import shlex
import shutil
import subprocess

import pytest

from tests.harness.support import Machine, assert_survives_kills, runs, snapshot

LOSSES = ("--val_losses", "5,2,3,4,6,7")  # the second epoch, at step 20, is the best
BACK = ("--ckpt_load_name", "checkpoint", "--resume_from")


@pytest.fixture(scope="module")
def six_epochs(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("six"), flags=LOSSES)
    machine.run("--epoch_size", 6, "--keep_every_epochs", 3)
    return machine


@pytest.fixture
def trained(six_epochs, tmp_path):
    """An empty machine whose destination holds a copy of that run."""
    machine = Machine(tmp_path, flags=LOSSES)
    shutil.copytree(six_epochs.store, machine.store)
    return machine


def kept_steps(machine, name="checkpoint"):
    return [json.loads((path / "manifest.json").read_text())["step"] for path in machine.checkpoints(name)]


def suggested(output):
    return shlex.split(next(line for line in output.splitlines() if line.startswith("  ") and "--" in line))


def test_every_nth_epoch_is_kept_across_empty_machines(toy):
    toy.flags = ["--epoch_size", 7, "--keep_every_epochs", 2, "--keep_last", 1, "--save_every_steps", 7]
    toy.flags += ["--val_losses", "7,6,5,4,3,2,1"]
    toy.run("--stop_after_steps", 45)
    toy.wipe()
    toy.run()
    assert kept_steps(toy) == [20, 40, 60, 70]


@pytest.mark.parametrize(("target", "step"), [("best", 20), ("30", 30)])
def test_a_fork_has_the_optimizer_and_the_history_and_leaves_the_source_alone(trained, target, step):
    before = snapshot(trained.store)
    said = trained.run(*BACK, target, "--ckpt_save_name", "fork")
    assert f"Going back from step 60 to step {step}" in said
    assert trained.outcome("fork") == trained.outcome()
    assert trained.result("fork") == trained.result() | {"resumes": {"checked": 1, "unchecked": 0}}
    assert before.items() <= snapshot(trained.store).items()


def test_a_rollback_happens_once_however_often_it_is_killed(trained, tmp_path):
    flags = [*BACK, "best", "--lr", 0.001, "--val_losses", "5,2,3,1,6,7"]
    trained.run(*flags, "--ckpt_save_name", "fork")
    trained.flags = flags
    trained.run("--die_at", 25, status=-9)  # before its first save
    assert trained.result()["status"] == "finished"
    trained.wipe()
    assert "Going back" in trained.run("--die_at", 55, status=-9)
    trained.wipe()
    said = trained.run()  # the best is now step 40
    assert "Continuing 'checkpoint' from step 50" in said and "Going back" not in said
    assert "Resume checked" in said and "no longer exact" not in said
    assert trained.outcome() == trained.outcome("fork")
    assert "already finished" in trained.run()
    assert [row["epoch"] for row in trained.rows()] == [1, 2, 3, 4, 5, 6]
    assert kept_steps(trained) == [20, 30, 40, 50, 60]
    assert "intact" in runs("verify", trained.store, "checkpoint")


def test_a_killed_fork_does_not_need_its_source_again(trained):
    trained.flags += [*BACK, 30, "--ckpt_save_name", "fork", "--lr", 0.002]
    trained.run("--ckpt_save_name", "straight")
    trained.run("--die_at", 45, status=-9)
    shutil.rmtree(trained.store / "checkpoint")
    trained.wipe()
    assert "from step 40" in trained.run()
    assert trained.outcome("fork") == trained.outcome("straight")


def test_random_kills_of_a_fork(trained):
    trained.flags += [*BACK, "best", "--lr", 0.002, "--save_every_steps", 3]
    trained.run("--ckpt_save_name", "straight")
    trained.flags += ["--ckpt_save_name", "fork", "--pause", 0.01]
    trial = trained.trial()
    trial.name = "fork"
    assert_survives_kills(trial, trained.outcome("straight"), kills=2)


def test_an_old_disk_does_not_undo_a_rollback(toy):
    toy.flags = list(LOSSES)
    toy.run("--epoch_size", 6, "--stop_after_steps", 55)
    flags = [*BACK, "best", "--lr", 0.001]
    toy.other_disk("other").run(*flags, "--stop_after_steps", 5)
    assert "holds another run" in toy.run("--epoch_size", 6, status=2)
    assert "Continuing 'checkpoint' from step 25" in toy.run(*flags, "--stop_after_steps", 1)
    assert kept_steps(toy) == [20, 25, 26]
    assert {path.name for path in toy.checkpoints(root=toy.local)} <= {
        path.name for path in toy.checkpoints()
    }


def test_going_back_before_any_best_removes_the_later_best(toy):
    toy.run("--save_every_steps", 5, "--keep_last", 9)
    toy.run(*BACK, 5, "--stop_after_steps", 1)
    assert toy.rows() == [] and not (toy.store / "checkpoint/best.ckpt").exists()


def test_a_best_that_was_deleted_since_is_named(toy):
    toy.flags = ["--val_losses", "2,3,1,4", "--epoch_size", 4]
    toy.run("--keep_best", 2, "--keep_last", 3)
    shutil.rmtree(toy.checkpoints()[0])
    toy.wipe()
    assert "epoch 1 was the best at that step, but is no longer kept" in toy.run(*BACK, 20)
    assert toy.result()["best"]["epoch"] == 3


def test_refusals_list_the_kept_steps(trained):
    before = snapshot(trained.store)
    assert "kept step: 20, 30, 50, 60" in trained.run(*BACK, 40, status=2)
    assert "make it best, last, or the number" in trained.run(*BACK, "yesterday", status=2)
    assert "set --ckpt_load_name" in trained.run("--resume_from", "best", status=2)
    assert snapshot(trained.store) == before
    trained.run(
        "--ckpt_load_name",
        "checkpoint",
        "--ckpt_save_name",
        "more",
        "--epoch_size",
        1,
        "--val_losses",
        "9," * 6 + "9",
    )
    assert "without their optimizer" in trained.run(
        "--ckpt_load_name", "more", "--resume_from", "best", "--ckpt_save_name", "x", status=2
    )


def test_weights_best_points_to_the_flag_for_training(trained):
    said = trained.run("--ckpt_load_name", "checkpoint", "--weights", "best", status=2)
    assert "does not use --weights" in said and "--resume_from best" in said


def test_a_kept_step_can_be_evaluated(trained):
    def val_loss(*flags):
        return json.loads(
            trained.run("--mode", "eval", "--ckpt_load_name", "checkpoint", *flags).splitlines()[-1]
        )

    assert val_loss("--resume_from", 20) == val_loss() != val_loss("--resume_from", 30)


def test_the_commands_that_a_job_prints_work(tmp_path):
    toy = Machine(tmp_path / "a folder; $HOME")
    toy.run("--stop_after_steps", 20, "--epoch_size", 9, "--ckpt_save_name=-x")
    said = toy.run("--ckpt_load_name=-x", "--ckpt_save_name=-x", "--lr", 1e90, status=1)
    assert "training diverged" in said and "To go back to step " in said
    command = suggested(said)
    assert command[-4:-3] + command[-2:] == ["--resume_from", "--lr", "1e+89"]
    toy.wipe()
    options = {"env": os.environ | toy.env, "cwd": toy.folder, "text": True}
    said = subprocess.check_output([*command[:-1], "0.01"], **options)
    assert "from step 20" in said and f"The best weights are in {toy.store}/-x/best.ckpt" in said
    scores = json.loads(subprocess.check_output(suggested(said), **options).splitlines()[-1])
    assert scores["val_loss"] == toy.result("-x")["best"]["val_loss"]


def test_an_infinite_validation_loss_is_no_plain_success(toy):
    said = toy.run("--infinite_after", 3)
    assert "warning: val_loss of epoch 3 is infinite or NaN" in said and "--resume_from best" in said
    assert toy.result()["warning"] == "val_loss of epoch 3 is infinite or NaN"
    assert "infinite or NaN" in runs("list", toy.store)


def test_the_advice_keeps_the_recipe_of_the_command_that_diverged(trained):
    further = [
        "--ckpt_load_name",
        "checkpoint",
        "--epoch_size",
        3,
        "--noise",
        0.5,
        "--val_losses",
        "9," * 8 + "9",
    ]
    command = " ".join(suggested(trained.run(*further, "--poison_at", 75, status=1)))
    assert "--epoch_size 3 --noise 0.5" in command and "--resume_from best" in command
    said = trained.run(*BACK, 20, "--stop_after_steps", 1)
    assert "also returns to that step's settings: epoch_size was 3 and is now 6; noise was 0.5" in said


def test_an_edit_does_not_make_the_same_command_go_back_again(trained, tmp_path):
    trained.script = shutil.copy(trained.script, tmp_path)
    trained.run(*BACK, "best", "--lr", 0.001)
    with open(trained.script, "a") as script:
        script.write("EDITED = True\n")
    assert "has already gone back" in trained.run(*BACK, "best", "--lr", 0.001, status=2)
    assert trained.result()["step"] == 60


def test_a_rollback_keeps_the_best_weights_that_pruning_left(trained):
    best = (trained.store / "checkpoint/best.ckpt").read_bytes()
    runs("prune", trained.store, "checkpoint", "--yes", "--only_newest")
    trained.flags = ["--val_losses", "9," * 8 + "9"]
    trained.run("--ckpt_load_name", "checkpoint", "--epoch_size", 2)
    trained.wipe()
    trained.run(*BACK, 70)
    assert (trained.store / "checkpoint/best.ckpt").read_bytes() == best
