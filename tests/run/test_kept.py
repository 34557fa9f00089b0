"""The checkpoints of --keep_every_epochs arrive or are named as lost, and take room in line with their number."""

import time
from contextlib import suppress

from common.checkpoint.stored import StoredRun
from common.errors import StoreError
from common.storage import FolderStore, open_store
from tests.harness.support import Machine, flip_a_bit, runs, wait_until

EVERY_EPOCH = ["--keep_every_epochs", 1, "--batch_size", 20, "--epoch_size", 8]


def slow_down(bucket):
    bucket.fault = lambda method, path: time.sleep(0.3) if method == "PUT" and "rest.json" in path else None


def kept_epochs(store):
    while True:
        with suppress(StoreError):  # the job has just deleted one
            return {each.record.epoch for each in StoredRun(store, "checkpoint").scan().all_complete()}


def test_after_a_signal_they_follow_the_newest(toy, bucket):
    toy.places[-1] = bucket.url
    slow_down(bucket)
    job = toy.start(*EVERY_EPOCH, "--epoch_size", 1000, "--pause", 0.02)
    assert any(line.startswith("epoch 6/") for line in job.stdout)
    job.terminate()
    toy.end(job, status=143)
    kept = kept_epochs(open_store(bucket.url))
    assert kept >= set(range(1, max(6, *kept) + 1))
    assert "intact" in runs("verify", bucket.url)


def test_they_arrive_while_newer_checkpoints_keep_coming(toy, bucket):
    toy.places[-1], store = bucket.url, open_store(bucket.url)
    slow_down(bucket)
    job = toy.start(*EVERY_EPOCH, "--keep_every_epochs", 10, "--epoch_size", 9999, "--pause", 0.05)
    try:
        wait_until(lambda: kept_epochs(store) >= {10, 20, 30})
    finally:
        job.kill()
        job.communicate()


def test_those_that_a_kill_took_along_are_named(toy, bucket):
    toy.places[-1], toy.flags = bucket.url, [*EVERY_EPOCH, "--val_losses", "9,8,7,6,5,4,3,2"]
    store = open_store(bucket.url)
    refused = ("/checkpoints/000002", "/checkpoints/000003")
    bucket.fault = lambda method, path: (
        403 if method == "PUT" and any(each in path for each in refused) else None
    )
    job = toy.start("--hang_at", 11)
    try:
        wait_until(lambda: 5 in kept_epochs(store))
        assert "intact" in runs("verify", bucket.url)  # the job may yet send them
    finally:
        job.kill()
        job.communicate()
    bucket.fault = lambda method, path: None
    assert "damaged" not in toy.other_disk("second").run()
    lost = sorted(set(range(1, 9)) - kept_epochs(store))
    named = f"kept at epoch {', '.join(map(str, lost))}\n"
    assert {2, 3} <= set(lost) and named in runs("show", bucket.url, "checkpoint")
    said = runs("verify", bucket.url, status=1)
    assert named in said and "intact" not in said
    runs("prune", bucket.url, "checkpoint", "--yes")
    assert "intact" in runs("verify", bucket.url)


def test_a_changed_interval_and_a_fork_lose_nothing(toy):
    toy.flags = EVERY_EPOCH
    for every in (0, 1, 3):
        toy.run("--keep_every_epochs", every, "--stop_after_steps", 4)
    toy.run("--ckpt_load_name", "checkpoint", "--ckpt_save_name", "fork")
    assert runs("verify", toy.store).count("intact") == 2


def test_a_long_run_grows_in_line_with_its_epochs_and_can_go_back(program, tmp_path):
    def size(machine):
        return sum(entry.size for entry in FolderStore(machine.store).list().values())

    toy = program("""
    with Run() as run:
        train(run, numbers=[1], val_loss=np.linspace(1, 2, 300))
    """)
    short = Machine(tmp_path / "short", toy.script)
    toy.flags = short.flags = ["--keep_every_epochs", 10, "--keep_best", 0]
    short.run("--epoch_size", 100)
    toy.run("--epoch_size", 300)
    assert size(toy) < 3 * size(short)
    assert "intact (31 checkpoints)" in runs("verify", toy.store)

    expected = toy.outcome()
    assert not (toy.checkpoints()[27] / "run-history.json").exists()
    flip_a_bit(toy.checkpoints()[-2] / "run-history.json")  # one good history is enough
    toy.wipe()
    toy.run("--ckpt_load_name", "checkpoint", "--resume_from", 280)
    assert toy.outcome() == expected
    assert "intact (31 checkpoints)" in runs("verify", toy.store)
