"""The published best weights are the best ones, and finished work stays."""

import json

import pytest

from common import files
from common.checkpoint import manifest
from common.run.progress.best_epoch import known_direction
from tests.harness.support import snapshot

# METRIC names what it reports. RANKING has Run's arguments as JSON.
REPORTS = """
with Run(settings(), setup, **json.loads(os.environ.get("RANKING", "{}"))) as run:
    run.resume(toy := Toy(run), data=run.data_dir or "")
    for epoch in run.epochs():
        for indices in run.batches(40):
            run.step_done(loss=toy.step(indices))
        run.epoch_done(**{os.environ.get("METRIC", "val_loss"): toy.evaluate()})
    run.load_best(toy)
"""
LOWER = ["hd95", "ece", "bpc", "crossentropy", "l1", "RMSLE", "cost", "val_losses", "valLoss", "top1_err"]


def best_weights(toy, name="checkpoint"):
    return (toy.store / name / "best.ckpt").read_bytes()


def test_directions_come_from_two_lists():
    assert {known_direction(name) for name in LOWER} == {False}
    assert {known_direction(name) for name in ("val_acc", "mIoU", "mAP50", "bleu4", "f1", "top5")} == {True}
    assert {known_direction(name) for name in ("score", "chamfer", "neg_mean_error", "mapping")} == {None}


def test_an_unknown_direction_is_refused_with_the_epoch_saved(program):
    machine = program(REPORTS)
    machine.flags, machine.env["METRIC"] = ["--val_losses", "1,3,2"], "chamfer"
    for _ in range(2):
        assert "higher_is_better=False" in machine.run(status=2)
        machine.wipe()
    assert "from step 10" in machine.run(env={"RANKING": '{"higher_is_better": false}'})
    assert machine.result()["best"]["epoch"] == 1


def test_a_mistyped_monitor_is_refused_and_loses_no_epoch(program):
    machine = program(REPORTS)
    machine.flags = ["--val_losses", "1,3,2"]
    assert "one of val_loss" in machine.run(env={"RANKING": '{"monitor": "val_los"}'}, status=2)
    assert "from step 10" in machine.run(env={"RANKING": '{"monitor": "val_loss"}'})
    assert machine.result()["best"]["epoch"] == 1


def test_the_default_monitor_is_chosen_once(program):
    machine = program("""
    with Run(epoch_size=5) as run:
        run.resume(Mean())
        for epoch in run.epochs():
            scores = {"val_loss": 5 - epoch} if epoch % 2 else {}
            run.epoch_done(**scores, seconds=100 - epoch)
    """)
    machine.run()
    assert machine.result()["best"]["epoch"] == 4


def test_a_metric_may_be_named_epoch_or_step(program):
    machine = program("""
    with Run(epoch_size=2) as run:
        train(run, val_loss=[2, 1], epoch=[0, 1], step=[7, 7])
    """)
    machine.run()
    assert [(row["epoch"], row["step"], row["logged_step"]) for row in machine.rows()][-1] == (2, 8, 7)


@pytest.mark.parametrize("save_name", ["tuned", "checkpoint"])
@pytest.mark.parametrize("change", ["data", "setting", "monitor"])
def test_scores_that_mean_something_else_are_not_ranked(program, tmp_path, change, save_name):
    toy = program(REPORTS)
    files.write(tmp_path / "new/seed", b"5")
    toy.run("--val_losses", "3,1,2")
    old = best_weights(toy)
    if change == "monitor":
        toy.env |= {"METRIC": "val_error", "RANKING": '{"monitor": "val_error"}'}
    flags = {"data": ["--data_url", "new"], "setting": ["--noise", 0.5], "monitor": []}[change]
    toy.wipe()
    toy.run("--ckpt_load_name=checkpoint", "--ckpt_save_name", save_name, "--val_losses=0,0,0,9,7,8", *flags)
    assert toy.result(save_name)["best"]["epoch"] == 5 and best_weights(toy, save_name) != old


def test_more_epochs_on_the_same_data_keep_the_best(toy):
    toy.run("--val_losses", "3,1,2")
    toy.run("--ckpt_load_name=checkpoint", "--ckpt_save_name=more", "--val_losses=0,0,0,9,7,8", "--lr", 0.001)
    assert best_weights(toy, "more") == best_weights(toy)


@pytest.mark.parametrize("steps", [0, 25])
def test_a_stored_wrong_guess_is_corrected(program, steps):
    toy = program(REPORTS)
    toy.flags = ["--val_losses", "3,1,2", "--keep_last", 5]
    toy.env["METRIC"] = "hd95"
    toy.run("--stop_after_steps", steps)
    right = best_weights(toy)
    second, first = toy.checkpoints()[1], toy.checkpoints()[0]
    assert (second / "weights.ckpt").read_bytes() == right
    for folder in toy.checkpoints():  # as the earlier release ranked them
        stored = json.loads((folder / "manifest.json").read_text())
        if first == folder:
            wrong = [{**stored["ranking"][0], "score": 3.0}]
        del stored["higher_is_better"], stored["sha256"]
        stored["ranking"] = wrong
        (folder / "manifest.json").write_text(json.dumps(stored | {"sha256": manifest._checksum(stored)}))
    files.copy(first / "weights.ckpt", toy.store / "checkpoint/best.ckpt")
    toy.wipe()
    assert "the best is now epoch 2" in toy.run()
    assert best_weights(toy) == right and toy.result()["best"]["epoch"] == 2
    assert "the best is now" not in toy.run()


def test_training_on_in_place_keeps_the_finished_runs_checkpoints(toy):
    toy.flags = ["--keep_last", 1, "--val_losses", "3,1,2,0.5,0.4,0.3"]
    toy.run()
    finished = snapshot(toy.store / "checkpoint/checkpoints")
    toy.wipe()
    toy.run("--ckpt_load_name", "checkpoint")
    assert toy.result()["best"]["epoch"] == 6
    assert finished.items() < snapshot(toy.store / "checkpoint/checkpoints").items()


def test_lost_best_weights_are_never_replaced_by_the_last(program):
    toy = program(REPORTS)
    toy.flags = ["--val_losses", "1,3,2"]
    toy.run()
    toy.wipe()
    (toy.checkpoints()[0] / "weights.ckpt").unlink()
    (toy.store / "checkpoint/best.ckpt").unlink()
    assert "the best weights of 'checkpoint' are lost" in toy.run(status=1)
