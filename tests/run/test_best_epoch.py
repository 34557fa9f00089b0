"""The published best weights are the best ones, and finished work stays."""

import json

import pytest

from common import files
from common.checkpoint import manifest
from common.run.progress.best_epoch import known_direction
from tests.helpers.support import snapshot

REPORT = "run.epoch_done(val_loss=np.inf if epoch + 1 == cfg.infinite_after else val_loss)"
RUN = '"CPU"))'
LOWER = ["hd95", "ece", "bpc", "crossentropy", "l1", "RMSLE", "cost", "val_losses", "valLoss", "top1_err"]


def best_weights(toy, name="checkpoint"):
    return (toy.store / name / "best.ckpt").read_bytes()


def test_directions_come_from_two_lists():
    assert {known_direction(name) for name in LOWER} == {False}
    assert {known_direction(name) for name in ("val_acc", "mIoU", "mAP50", "bleu4", "f1", "top5")} == {True}
    assert {known_direction(name) for name in ("score", "chamfer", "neg_mean_error", "mapping")} == {None}


def test_an_unknown_direction_is_refused_with_the_epoch_saved(toy):
    toy.flags = ["--val_losses", "1,3,2"]
    toy.edit(REPORT, "run.epoch_done(chamfer=val_loss)")
    for _ in range(2):
        assert "higher_is_better=False" in toy.run(status=2)
        toy.wipe()
    toy.edit(RUN, '"CPU"), higher_is_better=False)')
    assert "from step 10" in toy.run()
    assert toy.result()["best"]["epoch"] == 3  # after an edit, only the new epochs are ranked


def test_a_mistyped_monitor_is_refused_and_loses_no_epoch(toy):
    toy.flags = ["--val_losses", "1,3,2"]
    toy.edit(RUN, '"CPU"), "val_los")')
    assert "one of val_loss" in toy.run(status=2)
    toy.edit('"val_los"', '"val_loss"')
    assert "from step 10" in toy.run()
    assert toy.result()["best"]["epoch"] == 3


def test_the_default_monitor_is_chosen_once(toy):
    toy.edit(REPORT, 'run.epoch_done(**({"val_loss": val_loss} if epoch % 2 else {}), seconds=100 - epoch)')
    toy.run("--epoch_size", 5, "--val_losses", "9,2,9,1,9")
    assert toy.result()["best"]["epoch"] == 4


def test_a_metric_may_be_named_epoch_or_step(toy):
    toy.edit(REPORT, "run.epoch_done(val_loss=val_loss, epoch=epoch, step=7)")
    toy.run()
    assert [(row["epoch"], row["step"], row["logged_step"]) for row in toy.rows()][-1] == (3, 30, 7)


@pytest.mark.parametrize("save_name", ["tuned", "checkpoint"])
@pytest.mark.parametrize("change", ["data", "setting", "monitor"])
def test_scores_that_mean_something_else_are_not_ranked(toy, tmp_path, change, save_name):
    files.write(tmp_path / "new/seed", b"5")
    toy.run("--val_losses", "3,1,2")
    old = best_weights(toy)
    if change == "monitor":
        toy.edit(REPORT, "run.epoch_done(val_error=val_loss)")
    flags = {"data": ["--data_url", "new"], "setting": ["--noise", 0.5], "monitor": []}[change]
    toy.wipe()
    toy.run("--ckpt_load_name=checkpoint", "--ckpt_save_name", save_name, "--val_losses=0,0,0,9,7,8", *flags)
    assert toy.result(save_name)["best"]["epoch"] == 5 and best_weights(toy, save_name) != old


def test_more_epochs_on_the_same_data_keep_the_best(toy):
    toy.run("--val_losses", "3,1,2")
    toy.run("--ckpt_load_name=checkpoint", "--ckpt_save_name=more", "--val_losses=0,0,0,9,7,8", "--lr", 0.001)
    assert best_weights(toy, "more") == best_weights(toy)


@pytest.mark.parametrize("steps", [0, 25])
def test_a_stored_wrong_guess_is_corrected(toy, steps):
    toy.flags = ["--val_losses", "3,1,2", "--keep_last", 5]
    toy.edit(REPORT, "run.epoch_done(hd95=val_loss)")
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


def test_lost_best_weights_are_never_replaced_by_the_last(toy):
    toy.flags = ["--val_losses", "1,3,2"]
    toy.edit(REPORT, f"{REPORT}\n        run.load_best(model)")
    toy.run()
    toy.wipe()
    (toy.checkpoints()[0] / "weights.ckpt").unlink()
    (toy.store / "checkpoint/best.ckpt").unlink()
    assert "the best weights of 'checkpoint' are lost" in toy.run(status=1)
