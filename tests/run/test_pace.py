"""A job saves as often as it can afford, and no checkpoint is ahead of its own files."""

import pytest

from common.run.saving.pace import SHORTEST_SECONDS, SLOW_SECONDS, Pace
from common.settings import Settings
from tests.helpers.support import DOUBLES, snapshot, wait_until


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
    assert len(toy.trial().newest().record.starts) == 9


def test_no_checkpoint_is_ahead_of_the_files_and_a_restart_has_them_all(toy, bucket):
    toy.places[-1] = bucket.url
    write = "[(run.output_dir / f'{n}.png').write_text(str(n)) for n in range(100) if not run.record.step]"
    toy.edit("run.resume(model)", f"run.resume(model); {write}")
    toy.run("--stop_after_steps", 5, "--note", "rows.csv")
    sent = bucket.paths("PUT")
    before_manifest = sent[: next(n for n, path in enumerate(sent) if path.endswith("manifest.json"))]
    assert sum(path.endswith(".png") for path in before_manifest) == 100

    toy.wipe()
    toy.edit("model.seen += indices.tolist()", "print('pictures', len(list(run.output_dir.glob('*.png'))))")
    counts = [int(line.split()[1]) for line in toy.run().splitlines() if line.startswith("pictures")]
    assert counts[0] == 100 and snapshot(toy.local)["99.png"] == b"99"


def test_a_file_that_grows_while_it_is_sent_arrives(toy, moxing):
    toy.places[-1] = "obs://bucket/job"
    toy.env["PYTHONPATH"] += f":{DOUBLES}"
    grow = "lambda: [(rows.write('#' * 999), rows.flush(), time.sleep(0.0005)) for _ in iter(int, 1)]"
    opened = "rows = (run.output_dir / 'rows.csv').open('a')"
    toy.edit(
        "run.resume(model)",
        f"run.resume(model); {opened}; __import__('threading').Thread(target={grow}, daemon=True).start()",
    )
    assert "upload failed" not in toy.run("--pause", 0.03)
    assert (moxing / "bucket/job/rows.csv").stat().st_size
