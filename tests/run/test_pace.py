"""A job saves as often as it can afford, and no checkpoint is ahead of its own files."""

import pytest

from common.run.saving.pace import SHORTEST_SECONDS, SLOW_SECONDS, Pace
from common.settings import Settings
from tests.harness.support import DOUBLES, snapshot, wait_until


def interval(pace):
    return next(seconds for seconds in range(1, 2000) if pace.is_due(seconds))


@pytest.mark.parametrize(
    ("flags", "is_synced", "cost", "duration", "expected"),
    [
        ({}, False, 0.01, 0.1, SHORTEST_SECONDS),
        ({}, False, 1.5, 2, 150),
        ({}, False, 0.01, 40, 40),
        ({}, True, 0.01, 0.1, SLOW_SECONDS),
        ({"save_every_steps": 1000}, False, 0.01, 0.1, SLOW_SECONDS),
        ({"save_every_seconds": 3}, True, 5, 40, 3),
    ],
)
def test_the_interval_follows_the_measurements(flags, is_synced, cost, duration, expected):
    pace = Pace(Settings(**flags), is_synced, weights=1000, starts=[])
    pace.measured("upload", cost, duration)
    assert interval(pace) == expected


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
