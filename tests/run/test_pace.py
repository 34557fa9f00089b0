"""A job saves as often as it can afford, and no checkpoint is ahead of its own files."""

from types import SimpleNamespace

import numpy as np
import pytest

from common.run.saving.pace import Pace
from common.settings import Settings
from tests.harness.support import DOUBLES, snapshot, wait_until


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr("common.run.saving.pace.time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def saves(clock, seconds, cost, duration=0.1, size=1000, is_synced=False, **flags):
    """When a job with steps of 0.1 s saves. `cost` gives the cost of a save from its number."""
    pace, began, times = Pace(Settings(**flags), is_synced, size // 12, starts=[]), clock.now, [0]
    for tick in range(10 * seconds):
        clock.now = began + tick / 10
        if pace.is_due(tick / 10 - times[-1]):
            times.append(tick / 10)
            pace.measured("upload", size, cost(len(times) - 1), duration)
    return times


@pytest.mark.parametrize(
    ("cost", "conditions", "expected"),
    [
        (0.01, {}, 8),
        (1.5, {}, 150),
        (0.01, {"duration": 40}, 40),
        (0.01, {"is_synced": True}, 30),
        (0.01, {"is_synced": True, "size": 200 * 2**20}, 146),
        (0.01, {"save_every_steps": 1000}, 300),
        (5, {"save_every_seconds": 3, "duration": 40}, 3),
    ],
)
def test_the_interval_follows_the_measurements(clock, cost, conditions, expected):
    times = saves(clock, 2000, lambda _: cost, **conditions)
    assert times[-1] - times[-2] == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("slow", [1, 2, 9])
def test_one_slow_save_does_not_set_the_pace(clock, slow):
    times = saves(clock, 200, lambda number: 3 if number == slow else 0.01)
    assert max(np.diff([*times, 200])) < 8.5


@pytest.mark.parametrize("duration", [0.1, 2, 20])
def test_a_job_that_outlives_two_saves_keeps_half_of_its_work(clock, duration):
    times = saves(clock, 2000, lambda _: duration, duration)
    # The worst moment for a kill is just before the following save arrives.
    shares = [
        kept / (following + duration) for kept, following in zip(times[1:], times[2:]) if kept > 2 * duration
    ]
    assert len(shares) > 3 and min(shares) > 0.47  # a save waits for the end of its step


def test_a_long_epoch_is_saved_with_no_flag(toy, unbroken):
    job = toy.start("--pause", 2)
    wait_until(lambda: any(toy.store.glob("checkpoint/checkpoints/*/manifest.json")))
    job.kill()
    assert toy.end(job, status=-9).count("Saving about every") == 1
    assert 0 < toy.trial().newest().record.step < 10
    toy.wipe()
    toy.run()
    assert toy.outcome() == unbroken


def test_jobs_that_die_before_their_first_save_save_sooner_and_say_so(toy, unbroken):
    for _ in range(7):
        toy.run("--die_at", 1, status=-9)
        toy.wipe()
    assert "getting nowhere: its last 7 jobs" in toy.run("--die_at", 3, status=-9)
    toy.wipe()
    assert "Continuing" in toy.run() and toy.outcome() == unbroken
    assert len(toy.trial().newest().record.identity.starts) == 9


def test_no_checkpoint_is_ahead_of_the_files_and_a_restart_has_them_all(program, bucket):
    toy = program("""
    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run))
        print("pictures", len(list(run.output_dir.glob("[0-9]*.png"))))
        for number in range(0 if run.record.step else 100):
            (run.output_dir / f"{number}.png").write_text(str(number))
        toy.train()
    """)
    toy.places[-1] = bucket.url
    toy.run("--stop_after_steps", 5, "--note", "rows.csv")
    sent = bucket.paths("PUT")
    before_manifest = sent[: next(n for n, path in enumerate(sent) if path.endswith("manifest.json"))]
    assert sum(path.endswith(".png") for path in before_manifest) == 100

    toy.wipe()
    assert "pictures 100" in toy.run() and snapshot(toy.local)["99.png"] == b"99"


def test_a_file_that_grows_while_it_is_sent_arrives(program, moxing):
    toy = program("""
    import threading

    def grow(rows):
        while True:
            print("#" * 999, file=rows, flush=True)
            time.sleep(0.0005)

    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run))
        threading.Thread(target=grow, args=[(run.output_dir / "rows.csv").open("a")], daemon=True).start()
        toy.train()
    """)
    toy.places[-1] = "obs://bucket/job"
    toy.env["PYTHONPATH"] += f":{DOUBLES}"
    assert "upload failed" not in toy.run("--pause", 0.03)
    assert (moxing / "bucket/job/rows.csv").stat().st_size
