"""Stopping, saving, retention, outputs and failures while a job runs."""

import os
import pty
import resource
import signal
import subprocess

import pytest
from PIL import Image

from tests.harness.support import snapshot, wait_until


def has_saved(toy):
    return any(toy.store.glob("checkpoint/checkpoints/*/manifest.json"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_the_last_completed_step(toy, unbroken, number):
    process = toy.start("--pause", 0.15)
    wait_until(lambda: (toy.store / "checkpoint/best.ckpt").exists())
    os.killpg(process.pid, number)
    toy.end(process, status=128 + number)
    result = toy.result()
    assert result["status"] == "stopped" and result["step"] > 10 and (toy.store / "checkpoint.ckpt").exists()
    toy.wipe()
    assert f"from step {result['step']}" in toy.run()
    assert toy.outcome() == unbroken


def test_step_limit_counts_this_process_alone(toy, unbroken):
    for step, epoch in ((7, 0), (14, 1)):
        toy.run("--stop_after_steps", 7)
        assert [toy.result()[key] for key in ("status", "step", "epoch")] == ["stopped", step, epoch]
    toy.run("--stop_after_steps", 6)
    assert toy.result()["epoch"] == 2
    toy.run("--stop_after_steps", 10)
    assert toy.result()["status"] == "finished" and toy.outcome() == unbroken


def test_time_limit_stops_cleanly(toy, unbroken):
    toy.run("--pause", 0.4, "--max_minutes", 0.15)
    assert toy.result()["status"] == "stopped" and 0 < toy.result()["step"] < 22
    toy.wipe()
    toy.run()
    assert toy.outcome() == unbroken


def test_limit_that_has_already_passed_still_delivers_a_step(toy):
    toy.run("--max_minutes", 0.001)
    assert toy.result()["step"] == 1


def test_restart_clears_the_temporary_files_of_a_killed_job(toy, tmp_path):
    (tmp_path / "tmp").mkdir()
    toy.env["TMPDIR"] = str(tmp_path / "tmp")
    toy.run("--die_at", 3, status=-9)
    assert list((tmp_path / "tmp").iterdir())
    toy.run()
    assert not list((tmp_path / "tmp").iterdir())


def test_saves_by_the_clock(toy):
    toy.run("--pause", 0.05, "--save_every_seconds", 0.01, "--die_at", 6, status=-9)
    toy.wipe()
    assert "from step 5" in toy.run()


def test_retention_is_the_same_in_both_places(toy):
    toy.run("--epoch_size", 7, "--val_losses", "5,1,4,2,6,7,8", "--keep_last", 2, "--keep_best", 2)
    assert [int(folder.name[:6]) for folder in toy.checkpoints()] == [2, 4, 6, 7]
    assert snapshot(toy.local) == snapshot(toy.store)


def test_second_job_on_one_folder_and_name_is_refused(toy):
    first = toy.start("--pause", 0.05, "--epoch_size", 1000)
    try:
        wait_until(lambda: has_saved(toy))
        assert "another job is training" in toy.run("--epoch_size", 1000, status=2)
        toy.run("--ckpt_save_name", "other")
    finally:
        first.kill()
        first.communicate()


def test_divergence_names_the_step_and_saves_nothing_bad(toy):
    assert "diverged at step 17" in toy.run("--poison_at", 15, status=1)
    assert "diverged by step 15" in toy.run("--poison_at", 15, "--stop_after_steps", 5, status=1)
    assert len(toy.checkpoints()) == len(toy.checkpoints(root=toy.local)) == 1


def test_full_disk_keeps_the_earlier_checkpoint(toy, unbroken):
    toy.run("--stop_after_steps", 10)
    first = snapshot(toy.local / "checkpoint/checkpoints")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    assert "free some disk space" in toy.run("--ballast_kb", 100, status=1, preexec_fn=limit_file_size)
    assert snapshot(toy.local / "checkpoint/checkpoints") == first
    assert "from step 10" in toy.run()
    assert toy.outcome() == unbroken


@pytest.mark.parametrize("flag", ["--output_dir", "--train_url"])
def test_unwritable_folder_is_refused_before_training(toy, tmp_path, flag):
    (tmp_path / "file").touch()
    refusal = toy.run(flag, tmp_path / "file/out", status=2)
    assert "file/out" in refusal and "epoch" not in refusal


def test_a_full_disk_under_the_scripts_own_file_is_explained(toy):
    assert "free some disk space" in toy.run("--note", "/dev/full", status=1)


def test_batch_larger_than_the_data(toy):
    assert "lower --batch_size" in toy.run("--batch_size", 41, status=2)


def test_users_files_are_uploaded_and_grow_on_after_a_restart(toy):
    toy.store.mkdir()
    (toy.store / "theirs.txt").write_text("kept")
    toy.flags = ["--note", "checkpoint/deep/er/笔记 $x.txt"]
    toy.run("--stop_after_steps", 20)
    toy.wipe()
    toy.run()
    assert (toy.store / "checkpoint/deep/er/笔记 $x.txt").read_text() == "0\n1\n2\n"
    assert (toy.store / "theirs.txt").read_text() == "kept"
    log = (toy.store / "checkpoint/train.log").read_text()
    assert "Starting" in log and "Continuing" in log


def test_other_runs_in_the_local_folder_stay_there(toy):
    toy.run("--train_url=", "--ckpt_save_name", "private")
    toy.run()
    assert not list(toy.store.glob("private*"))


def test_default_output_folder(toy):
    toy.places = []
    toy.run()
    assert (toy.folder / "output/toy/checkpoint.ckpt").exists()
    toy.run("--train_url", "there")
    assert (toy.folder / "there/checkpoint/result.json").exists()


def test_curves_and_events_hold_each_epoch_once(toy):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    toy.env["TOY_PLOTS"] = "1"
    toy.run("--stop_after_steps", 25)
    toy.wipe()
    toy.run()
    events = EventAccumulator(str(toy.store / "checkpoint")).Reload().Scalars("val_loss")
    assert [event.step for event in events] == [1, 2, 3]
    assert [event.value for event in events] == pytest.approx([row["val_loss"] for row in toy.rows()])
    with Image.open(toy.store / "checkpoint/curves.png") as curves:
        assert curves.width == 800


def test_bar_on_a_terminal_and_plain_lines_in_a_log(toy):
    plain = toy.run("--ckpt_save_name", "plain")
    assert "\r" not in plain and plain.count("No curves") == 1
    terminal, device = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "24"], stdin=device, check=True)
    toy.run("--pause", 0.03, "--epoch_size", 1, stderr=device)
    assert b"step/s" in os.read(terminal, 1 << 16)
