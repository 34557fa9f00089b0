"""A job that is stuck says so, delivers what it has, and exits."""

import os
import signal
import time

import numpy as np
import psutil
import pytest

from common.errors import JobError, UserError
from common.run.data import loader
from common.run.data.seeds import Seeds
from common.run.machine import watchdog
from common.run.machine.ranks import Group
from common.run.machine.stopping import Stopper
from common.settings import Settings
from tests.harness.launchers import run_two
from tests.harness.support import empty_record, wait_until

ROWS = np.arange(40).reshape(20, 2)
RECORD = empty_record()
RECORD.position.seeds_generators = True


def test_a_step_that_never_returns(toy, unbroken):
    said = toy.run("--hang_at", 12, "--stall_minutes", 0.02, status=1)
    assert "no progress" in said and "--stall_minutes" in said
    assert "in hang" in said and "in _work" in said  # each thread's stack
    assert toy.trial().jobs()[0].state == "failed"
    toy.wipe()
    assert "from step 10" in toy.run()
    assert toy.outcome() == unbroken


def test_pending_uploads_are_finished_first(toy, bucket):
    toy.places[-1] = bucket.url
    bucket.fault = lambda method, path: time.sleep(1) if method == "PUT" and "/checkpoints/" in path else None
    toy.run("--hang_at", 12, "--stall_minutes", 0.01, status=1)
    assert any(path.endswith("manifest.json") for path in bucket.paths("PUT"))


@pytest.mark.long
def test_a_signal_and_the_time_limit_end_a_job_that_is_stuck_in_native_code(toy):
    flags = ["--hang_at", 2, "--hang_in", "native code"]
    signalled = toy.start(*flags)
    limited = toy.start(*flags, "--ckpt_save_name", "limited", "--max_minutes", 0.15)
    assert "hanging\n" in signalled.stdout
    signalled.terminate()
    assert "a signal has asked the job to stop" in toy.end(signalled, status=1)
    said = limited.communicate(timeout=120)[0]
    # On a very slow machine the limit stops it cleanly, before it can hang.
    assert "hanging" not in said or (limited.returncode == 1 and "--max_minutes has asked" in said)


def test_a_long_evaluation_and_a_frozen_machine_are_no_stall(toy):
    job = toy.start("--stall_minutes", 0.03, "--evaluation_pause", 3, "--epoch_size", 1, "--pause", 0.2)
    wait_until(lambda: any(each.step > 1 for each in toy.trial().jobs()))
    job.send_signal(signal.SIGSTOP)
    time.sleep(3)
    job.send_signal(signal.SIGCONT)
    toy.end(job)
    assert toy.result()["status"] == "finished"


@pytest.mark.parametrize(("seconds", "epochs"), [(2, 1), (3600, 0)])
def test_a_signal_in_an_evaluation_that_waits_stops_the_job_with_its_steps(toy, unbroken, seconds, epochs):
    toy.make_odd(WATCHDOG={"IDLE_STOP_SECONDS": 0.5, "BUSY_STOP_SECONDS": 60 if epochs else 2})
    job = toy.start("--evaluation_pause", seconds)
    assert "evaluating\n" in job.stdout
    job.terminate()
    toy.end(job, status=143)
    assert (toy.result()["step"], toy.result()["epoch"]) == (10, epochs)
    assert toy.trial().jobs()[0].state == "stopped"
    toy.wipe()
    toy.run()
    assert toy.outcome() == unbroken


@pytest.mark.parametrize("is_signalled", [False, True])
def test_a_mount_that_stops_answering_does_not_hold_the_job(program, unbroken, is_signalled):
    toy = program("""
    from tests.programs.toy import hang

    def hang_at_the_end(event, arguments):
        is_the_mount = event in ("open", "os.scandir") and run.cfg.train_url in str(arguments[0])
        if is_the_mount and run.cfg.hang_at and (run.output_dir / "checkpoint/result.json").exists():
            hang("native code")

    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run), data="forty points")
        sys.addaudithook(hang_at_the_end)
        toy.train()
    """)
    toy.make_odd(WATCHDOG={"IDLE_STOP_SECONDS": 1})
    patience = 3600 if is_signalled else 1
    job = toy.start("--hang_at", 99, "--store_timeout_seconds", 1, "--upload_wait_seconds", patience)
    if is_signalled:
        assert any("hanging" in line for line in job.stdout)
        job.terminate()
    assert "has not answered" in toy.end(job, status=1)
    assert "already finished" in toy.run()
    assert toy.outcome() == unbroken


def test_a_stuck_rank_ends_every_rank(toy):
    toy.flags = ["--stall_minutes", 0.03]
    said = run_two(toy, second=["--hang_at", 7], status=1)
    assert all("no progress" in each or "lost contact" in each for each in said)
    assert toy.trial().newest().record.step == 5


@pytest.mark.parametrize(
    ("is_step", "silent", "idle", "is_stall"),
    [
        (True, 3000, 3000, False),  # a slow mount, or a compilation for a new shape
        (True, 4000, 0, True),
        (False, 100_000, 0, False),  # a busy evaluation
        (False, 4000, 4000, True),
    ],
)
def test_the_limit_is_an_hour(is_step, silent, idle, is_stall):
    dog = watchdog.Watchdog(Settings(), Stopper(0), on_end=print)
    dog.beat(is_step)
    assert bool(dog._judge(silent, idle, stopping=0)) == is_stall
    dog.close()


@pytest.mark.parametrize("seed", range(8))
def test_a_killed_loader_worker_is_an_error(seed):
    def large_sample(index, random):  # so that a worker is often in the middle of a write
        return [np.zeros(1 << 20, np.uint8)]

    before = set(psutil.Process().children())
    with pytest.raises(JobError, match="a loader worker died"):
        for step, _ in enumerate(
            loader.load(large_sample, ROWS, Seeds({}, 1, Group(), print), RECORD, workers=2)
        ):
            if step == seed:
                workers = sorted(child.pid for child in set(psutil.Process().children()) - before)
                os.kill(workers[seed % 2], signal.SIGKILL)
    assert set(psutil.Process().children()) <= before


def test_a_workers_own_error_arrives():
    def bad_sample(index, random):
        raise UserError(f"sample {index} is damaged")

    with pytest.raises(UserError, match="sample 0 is damaged"):
        next(loader.load(bad_sample, ROWS, Seeds({}, 1, Group(), print), RECORD, workers=2))


def test_a_rank_that_waits_for_an_evaluation_outlasts_a_signal():
    dog = watchdog.Watchdog(Settings(), Stopper(0), on_end=print)
    dog._rank = 1
    assert not dog._judge(silent=600, idle=600, stopping=600)
    dog._rank = 0
    assert not dog._judge(silent=30, idle=30, stopping=30) and dog._judge(silent=90, idle=90, stopping=90)
    dog.close()
