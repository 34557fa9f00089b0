"""The start-or-continue table."""

import json
import shutil

import pytest

from tests.harness.support import ROOT, TOY, Machine, assert_survives_kills, flip_a_bit, snapshot


def test_killed_at_step_13_sees_the_same_samples_and_ends_the_same(toy, unbroken):
    toy.run("--save_every_steps", 1, "--die_at", 14, status=-9)
    toy.wipe()
    assert "from step 13" in toy.run()
    assert toy.outcome() == unbroken  # the toy's state includes every index that it has seen
    assert [row["epoch"] for row in toy.rows()] == [1, 2, 3]


def test_random_kills(toy, unbroken):
    toy.flags = ["--save_every_steps", 1, "--pause", 0.05]
    assert_survives_kills(toy.trial(), unbroken, kills=6)


def test_finished_command_trains_and_changes_nothing(toy):
    toy.run()
    before = snapshot(toy.store)
    toy.wipe()
    assert "--ckpt_load_name checkpoint" in toy.run("--num_workers", 3, "--save_every_steps", 2)
    assert snapshot(toy.store) == before


def test_finished_command_completes_the_upload(toy):
    toy.run()
    before = snapshot(toy.store)
    for lost in ("checkpoint.ckpt", "checkpoint/best.ckpt", "checkpoint/result.json"):
        (toy.store / lost).unlink()
    toy.wipe()
    toy.run()
    assert snapshot(toy.store) == before


def test_changed_rate_is_refused_without_a_load_name_and_applied_with_one(toy, unbroken):
    toy.run("--stop_after_steps", 13)
    before = snapshot(toy.store)
    refusal = toy.run("--lr", 0.001, status=2)
    assert "lr was 0.01 and is now 0.001" in refusal and "--overwrite" in refusal
    assert snapshot(toy.store) == before
    assert "Changed: lr was 0.01 and is now 0.001" in toy.run("--lr", 0.001, "--ckpt_load_name", "checkpoint")
    assert toy.rows()[0] == unbroken[1][0] and toy.rows()[1] != unbroken[1][1]
    assert "lr: 0.001" in (toy.store / "checkpoint/config.yaml").read_text()


def test_other_data_is_another_command_but_its_path_is_not(toy, tmp_path):
    for name, seed in (("a", "1"), ("moved", "1"), ("b", "2")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "seed").write_text(seed)
    toy.run("--data_url", "a", "--stop_after_steps", 5)
    assert "the data differs" in toy.run("--data_url", "b", status=2)
    assert "from step 5" in toy.run("--data_url", "moved")


def test_edited_script_continues_an_unfinished_run_but_not_a_finished_one(toy, tmp_path):
    toy.script = tmp_path / "mine.py"
    toy.script.write_text(TOY.read_text())
    toy.run("--stop_after_steps", 5)
    toy.script.write_text(TOY.read_text() + "EDITS = 1\n")
    assert "warning: mine.py was edited" in toy.run()
    assert "already finished" in toy.run()
    toy.script.write_text(TOY.read_text() + "EDITS = 2\n")
    assert "another text of mine.py" in toy.run(status=2)


def test_loaded_unfinished_run_is_finished_exactly_and_left_alone(toy, unbroken):
    toy.run("--ckpt_save_name", "prev", "--stop_after_steps", 13)
    before = snapshot(toy.store / "prev")
    toy.wipe()
    toy.run("--ckpt_load_name", "prev")
    assert toy.outcome() == unbroken
    assert snapshot(toy.store / "prev") == before


def test_loaded_finished_run_trains_further_with_its_settings_and_stands_alone(toy):
    toy.run("--ckpt_save_name", "prev", "--lr", 0.02, "--epoch_size", 2, "--val_losses", "0.1,0.5")
    best = (toy.store / "prev/best.ckpt").read_bytes()
    further = ("--ckpt_load_name", "prev", "--val_losses", "0,0,0.3,0.2")
    assert "Inherited: lr is 0.02; the default is 0.01" in toy.run(*further, "--stop_after_steps", 3)
    shutil.rmtree(toy.store / "prev")
    (toy.store / "prev.ckpt").unlink()
    (toy.store / "checkpoint/best.ckpt").unlink()
    toy.wipe()
    toy.run(*further)
    result = toy.result()
    assert (result["status"], result["epoch"], result["step"], result["best"]["epoch"]) == (
        "finished",
        4,
        40,
        1,
    )
    assert (toy.store / "checkpoint/best.ckpt").read_bytes() == best
    assert "already finished" in toy.run(*further)


def test_continuing_under_the_same_name_trains_once(toy):
    toy.run()
    toy.run("--ckpt_load_name", "checkpoint", "--die_at", 45, status=-9)
    assert toy.result()["status"] == "stopped"
    for _ in range(2):
        toy.wipe()
        toy.run("--ckpt_load_name", "checkpoint")
        assert toy.result()["epoch"] == 6


def test_epoch_size_changes_an_unfinished_plan(toy):
    toy.run("--ckpt_save_name", "prev", "--stop_after_steps", 25)
    assert "--epoch_size" in toy.run("--ckpt_load_name", "prev", "--epoch_size", 1, status=2)
    assert "to epoch 5" in toy.run("--ckpt_load_name", "prev", "--epoch_size", 5)
    assert toy.result()["step"] == 50


def test_another_batch_size_goes_on_from_the_same_sample(toy):
    toy.run("--ckpt_save_name", "prev", "--stop_after_steps", 4)
    assert "a step now takes 8 samples, not 4" in toy.run("--ckpt_load_name", "prev", "--batch_size", 8)
    seen = json.loads((toy.checkpoints()[-1] / "rest.json").read_text())["seen"]
    assert sorted(seen[:40]) == list(range(40))
    assert toy.rows()[0]["step"] == 4 + 3


def test_setting_that_cannot_apply_points_to_pretrained(toy):
    toy.run("--ckpt_save_name", "prev")
    refusal = toy.run("--ckpt_load_name", "prev", "--width", 4, status=2)
    assert "width was 3" in refusal and "--pretrained" in refusal


def test_unknown_load_name_lists_those_that_exist(toy):
    toy.run("--ckpt_save_name", "first")
    (toy.store / "second.ckpt").write_text("{}")
    toy.wipe()
    assert "(first, second)" in toy.run("--ckpt_load_name", "third", status=2)
    assert "(first, second)" in toy.run("--mode", "eval", status=2)


def test_bare_file_is_a_start_and_is_never_replaced(toy):
    toy.store.mkdir()
    bare = toy.store / "checkpoint.ckpt"
    bare.write_text('{"w": [1, 1, 1]}')
    for flags in ([], ["--overwrite", "true"]):
        assert "never replaced" in toy.run(*flags, status=2)
    assert "a weights file with no run" in toy.run("--ckpt_load_name", "checkpoint", "--stop_after_steps", 3)
    toy.wipe()
    toy.run("--ckpt_load_name", "checkpoint")
    assert bare.read_text() == '{"w": [1, 1, 1]}'
    assert (toy.store / "checkpoint/last.ckpt").exists() and toy.rows()[0]["loss"] < 0.2


def test_pretrained_is_needed_only_by_the_first_start(toy, tmp_path):
    weights = tmp_path / "w.ckpt"
    weights.write_text('{"other": [1]}')
    assert "nothing in" in toy.run("-p", weights, status=2)
    weights.write_text('{"w": [1, 1, 1]}')
    assert "Loaded 1 of 1" in toy.run("-p", weights, "--stop_after_steps", 3)
    weights.write_text('{"w": [2, 2, 2]}')
    assert "other weights" in toy.run("-p", weights, status=2)
    weights.unlink()
    assert "from step 3" in toy.run("-p", weights)


@pytest.mark.parametrize("is_wiped", [False, True])
def test_overwrite_keeps_the_old_run_until_the_new_one_is_safe(toy, unbroken, is_wiped):
    toy.run("--lr", 0.02, "--epoch_size", 4, "--note", "checkpoint/old.txt")
    before, old = snapshot(toy.store), toy.checkpoints()
    if is_wiped:
        toy.wipe()
    toy.run("--overwrite", "true", "--die_at", 5, status=-9)
    assert snapshot(toy.store) == before
    toy.run("--overwrite", "true")
    assert toy.outcome() == unbroken and len(toy.rows()) == 3
    assert toy.checkpoints()[0].name > old[-1].name
    assert not (toy.store / "checkpoint/old.txt").exists()
    assert "epoch 4/4" not in (toy.store / "checkpoint/train.log").read_text()
    assert snapshot(toy.local) == snapshot(toy.store)
    assert "already finished" in toy.run("--overwrite", "true")


def test_unrelated_runs_under_one_name_are_refused(toy, tmp_path):
    toy.run("--stop_after_steps", 3)
    other = Machine(tmp_path / "other")
    other.run("--stop_after_steps", 3)
    refusal = toy.run("--train_url", other.store, status=2)
    assert str(toy.local) in refusal and str(other.store) in refusal


def test_stale_machine_follows_the_destination(toy, tmp_path, unbroken):
    toy.run("--stop_after_steps", 3)
    toy.run("--output_dir", tmp_path / "elsewhere")
    before = snapshot(toy.store)
    assert "already finished" in toy.run()
    assert snapshot(toy.store) == before and toy.outcome() == unbroken


def test_best_is_not_replaced_by_a_worse_one_after_a_restart(toy):
    toy.flags = ["--val_losses", "0.5,0.3,0.4"]
    toy.run("--stop_after_steps", 20)
    best = (toy.store / "checkpoint/best.ckpt").read_bytes()
    toy.wipe()
    toy.run()
    for root in (toy.store, toy.local):
        assert (root / "checkpoint/best.ckpt").read_bytes() == best != (root / "checkpoint.ckpt").read_bytes()
    assert toy.result()["best"]["val_loss"] == 0.3


def test_eval_reads_best_or_last_and_changes_nothing(toy):
    toy.run("--val_losses", "0.1,0.5,0.6")
    before = snapshot(toy.store)
    toy.wipe()
    best, last = (
        toy.run("--mode", "eval", "--ckpt_load_name", "checkpoint", "--weights", w) for w in ("best", "last")
    )
    assert "Using the best" in best and "Using the last" in last
    assert json.loads(best.splitlines()[-1])["val_loss"] > json.loads(last.splitlines()[-1])["val_loss"]
    assert snapshot(toy.store) == before


def test_real_data_is_inherited_and_never_becomes_the_sample(toy, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/seed").write_text("1")
    toy.run("--ckpt_save_name", "sampled")
    toy.run("--ckpt_load_name", "sampled", "--ckpt_save_name", "real", "--data_url", "data")
    assert "noise: 0.2" in (toy.store / "sampled/config.yaml").read_text()
    assert "noise: 0.1" in (toy.store / "real/config.yaml").read_text()  # the preset stays behind
    assert f"Data: {tmp_path / 'data'}" in toy.run("--ckpt_load_name", "real", "--ckpt_save_name", "next")
    shutil.rmtree(tmp_path / "data")
    assert "--data_url" in toy.run("--ckpt_load_name", "real", status=2)


DAMAGE = {
    "flipped weights": lambda folder: flip_a_bit(folder / "weights.ckpt"),
    "flipped manifest": lambda folder: flip_a_bit(folder / "manifest.json"),
    "cut file": lambda folder: (folder / "rest.json").write_text("{"),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "manifest before its data": lambda folder: (folder / "weights.ckpt").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_newest_falls_back_and_all_damaged_fails(toy, tmp_path, unbroken, damage):
    toy.run("--stop_after_steps", 25)
    toy.wipe()
    ruined = Machine(tmp_path / "ruined")
    shutil.copytree(toy.store, ruined.store)
    newest = toy.checkpoints()[-1]
    DAMAGE[damage](newest)
    output = toy.run()
    kind = "unfinished" if damage == "no manifest" else "damaged"
    assert f"warning: skipping the {kind} checkpoint" in output and "from step 20" in output
    assert toy.outcome() == unbroken
    assert not newest.exists() and toy.checkpoints()[-1].name > newest.name

    for folder in ruined.checkpoints():
        DAMAGE[damage](folder)
    assert "no complete checkpoint left" in ruined.run(status=1)
    ruined.run("--overwrite", "true")
    assert ruined.outcome() == unbroken


@pytest.mark.parametrize("missing", ["manifest.json", "weights.ckpt"])
def test_incomplete_first_checkpoint_begins_again(toy, unbroken, missing):
    toy.run("--stop_after_steps", 3)
    toy.wipe()
    (toy.checkpoints()[0] / missing).unlink()
    assert "beginning again" in toy.run()
    assert toy.outcome() == unbroken


def test_results_without_checkpoints_are_not_started_over(toy):
    toy.run()
    toy.wipe()
    shutil.rmtree(toy.store / "checkpoint/checkpoints")
    assert "no complete checkpoint left" in toy.run(status=1)


def test_damaged_local_copy_gives_way_to_the_destinations(toy, unbroken):
    toy.run("--stop_after_steps", 25)
    flip_a_bit(toy.checkpoints(root=toy.local)[-1] / "weights.ckpt")
    good = snapshot(toy.checkpoints()[-1])
    assert "from step 25" in toy.run("--keep_last", 9)
    assert snapshot(toy.checkpoints()[-2]) == good and toy.outcome() == unbroken


def test_a_run_stored_in_format_1_continues_exactly(toy, unbroken):
    shutil.copytree(ROOT / "tests/stored/format-1", toy.store)
    assert "from step 13" in toy.run()
    assert toy.rows() == [pytest.approx(row, rel=1e-9) for row in unbroken[1]]  # stored by another processor


def test_newer_format_is_refused_and_kept(toy):
    toy.run("--stop_after_steps", 25)
    toy.wipe()
    manifest = toy.checkpoints()[-1] / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 2', '"format_version": 99'))
    before = snapshot(toy.store)
    refusal = toy.run(status=2)
    assert str(manifest) in refusal and "format version 99" in refusal
    assert snapshot(toy.store) == before


def test_rerun_sends_weights_that_are_right_here_and_stale_there(toy):
    toy.run()
    before = snapshot(toy.store)
    (toy.store / "checkpoint.ckpt").write_text("from an earlier stop")
    shutil.rmtree(toy.local / "checkpoint/checkpoints")  # as after a rerun whose upload failed
    toy.run()
    assert snapshot(toy.store) == before


def test_weights_files_of_others_survive_restarts_and_overwrites(toy):
    toy.run("--train_url=", "--stop_after_steps", 3)
    toy.store.mkdir()
    for path in (toy.store / "checkpoint.ckpt", toy.store / "prev.ckpt"):
        path.write_text('{"w": [1, 1, 1]}')
    assert "never replaced" in toy.run(status=2)
    toy.wipe()
    toy.run("--ckpt_load_name", "checkpoint", "--stop_after_steps", 3)
    (toy.local / "prev.ckpt").write_text("another")
    toy.run("--ckpt_load_name", "checkpoint")
    toy.run("--overwrite", "true")
    assert {path.read_text() for path in toy.store.glob("*.ckpt")} == {'{"w": [1, 1, 1]}'}


def test_old_machine_never_moves_the_last_weights_back(toy):
    toy.run("--stop_after_steps", 5)
    toy.run("--output_dir", "elsewhere", "--stop_after_steps", 10)
    newer = (toy.store / "checkpoint.ckpt").read_bytes()
    for step in (22, 23):
        toy.run("--die_at", step, status=-9)
    assert (toy.store / "checkpoint.ckpt").read_bytes() == newer


def test_continuation_that_saves_nothing_publishes_nothing(toy):
    toy.run()
    toy.run("--ckpt_load_name", "checkpoint", "--batch_size", 1000, status=2)
    assert toy.result()["status"] == "finished"
    assert "batch_size: 4" in (toy.store / "checkpoint/config.yaml").read_text()


def test_overwrite_does_not_train_twice_on_a_machine_with_an_unrelated_run(toy):
    toy.run("--train_url=", "--epoch_size", 6)
    toy.run("--overwrite", "true", "--output_dir", "elsewhere")
    assert "unrelated" in toy.run("--overwrite", "true", status=2)


def test_overwrite_drops_the_old_results_with_its_first_checkpoint(toy):
    toy.run("--note", "checkpoint/old.txt")
    toy.run("--overwrite", "true", "--save_every_steps", 3, "--die_at", 5, status=-9)
    left = {name for name in snapshot(toy.store) if "/checkpoints/" not in name}
    assert left == {"checkpoint/config.yaml", "checkpoint/metrics.jsonl", "checkpoint/train.log"}


@pytest.mark.parametrize("results", [".", "data", "data/out"])
def test_data_is_told_from_results_in_a_shared_folder(toy, tmp_path, results):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/seed").write_text("1")
    toy.places = ["--data_url", "data", "--train_url", results]
    toy.run("--stop_after_steps", 3)
    assert "from step 3" in toy.run()
    (tmp_path / "data/seed").write_text("2")
    assert "the data differs" in toy.run(status=2)


def test_another_mode_takes_a_training_flag_only_with_the_runs_own_value(toy):
    toy.run("--noise", 0.5)
    toy.flags = ["--mode", "eval", "--ckpt_load_name", "checkpoint"]
    assert "val_loss" in toy.run("--noise", 0.5).splitlines()[-1]
    assert "--mode eval does not use --noise" in toy.run("--noise", 0.6, status=2)
