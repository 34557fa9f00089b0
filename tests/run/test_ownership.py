"""Two jobs on one run, as real processes, on a folder, S3 and moxing."""

import json
import shutil
import signal
import time
from types import SimpleNamespace

import pytest

from common.checkpoint import claims
from common.storage import FolderStore, open_store
from tests.harness.support import DOUBLES, ROOT, outcome, runs, snapshot, wait_until

RESULTS = ("checkpoint.ckpt", "checkpoint/best.ckpt", "checkpoint/result.json", "checkpoint/metrics.jsonl")


@pytest.fixture(params=["folder", "s3", "moxing"])
def store(request, toy):
    """The toy's destination."""
    if request.param == "s3":
        toy.places[-1] = request.getfixturevalue("bucket").url
        return open_store(toy.places[-1])
    if request.param == "moxing":
        toy.store = request.getfixturevalue("moxing") / "bucket/runs"
        toy.places[-1] = "obs://bucket/runs"
        toy.env["PYTHONPATH"] = f"{ROOT}:{DOUBLES}"
    return FolderStore(toy.store)


def results(toy, store):
    kept = [each.name for each in toy.trial(store).checkpoints()]
    return kept, [store.read(key) for key in RESULTS]


def has_saved(store):
    return store.stat("checkpoint/metrics.jsonl")


def test_an_old_disk_leaves_the_finished_run_alone(toy, store, unbroken):
    toy.run("--save_every_steps", 1, "--die_at", 4, status=-9)
    arrived = {key: store.read(key) for key in store.list()}
    toy.run("--save_every_steps", 1, "--stop_after_steps", 15)
    for key in store.list():  # as if the destination had been unreachable for that job's saves
        if "/.jobs/" not in key:
            store.delete(key)
    for key, content in arrived.items():
        store.write(key, content)
    assert "from step 3" in toy.other_disk("second").run()
    before = results(toy, store)
    assert "already finished" in toy.run()
    assert results(toy, store) == before and outcome(toy.trial(store).newest()) == unbroken


def test_an_old_disk_whose_checkpoints_never_arrived(toy, bucket, unbroken):
    toy.places[-1], store = bucket.url, open_store(bucket.url)
    bucket.fault = lambda method, path: 403 if "/checkpoints/" in path else None
    toy.run("--save_every_steps", 1, "--stop_after_steps", 15, "--upload_wait_seconds", 0, status=1)
    bucket.fault = lambda method, path: None
    toy.other_disk("second").run()
    bucket.requests.clear()
    assert "already finished" in toy.run()
    assert bucket.paths("PUT") == bucket.paths("DELETE") == []
    assert outcome(toy.trial(store).newest()) == unbroken


def test_a_frozen_job_stops_when_it_thaws_and_names_its_successor(toy, store, unbroken):
    old = toy.start("--save_every_steps", 1, "--pause", 0.2)
    try:
        wait_until(lambda: has_saved(store))
        old.send_signal(signal.SIGSTOP)
        second = toy.other_disk("second")
        new = second.start()
        second.end(new)
        before = results(toy, store)
    finally:
        old.send_signal(signal.SIGCONT)
    said = toy.end(old, status=1)
    assert "has taken over the run" in said and f"process {new.pid}" in said
    assert results(toy, store) == before and outcome(toy.trial(store).newest()) == unbroken


def test_a_restart_does_not_wait_for_a_job_that_still_runs(toy, store, unbroken):
    old = toy.start("--save_every_steps", 1, "--pause", 1)
    wait_until(lambda: has_saved(store))
    assert "Continuing" in toy.other_disk("second").run()
    assert "epoch 3/3" not in toy.end(old, status=1)
    assert outcome(toy.trial(store).newest()) == unbroken


def test_of_two_commands_at_once_one_finishes_and_the_other_names_it(toy, store):
    machines = {0.01: toy, 0.02: toy.other_disk("second")}
    jobs = {lr: machine.start("--lr", lr, "--pause", 0.05) for lr, machine in machines.items()}
    said = {lr: job.communicate(timeout=120)[0] for lr, job in jobs.items()}
    winner, loser = sorted(jobs, key=lambda lr: jobs[lr].returncode)
    assert (jobs[winner].returncode, jobs[loser].returncode) == (0, 2), said
    assert f"lr was {winner} and is now {loser}" in said[loser]
    kept = toy.trial(store).checkpoints()
    assert kept[0].record.finished and {each.record.identity.settings["lr"] for each in kept} == {winner}
    assert f"lr: {winner}\n" in store.read("checkpoint/config.yaml").decode()


def test_another_command_takes_over_a_live_run_only_with_overwrite(toy):
    old = toy.start("--pause", 0.1, "--epoch_size", 1000)
    wait_until(lambda: has_saved(FolderStore(toy.store)))
    second = toy.other_disk("second")
    refusal = second.run("--ckpt_load_name", "checkpoint", "--lr", 0.02, status=2)
    assert f"process {old.pid}" in refusal and "--overwrite" in refusal and old.poll() is None
    second.run("--overwrite", "true")
    assert "has taken over" in toy.end(old, status=1)
    assert toy.result()["step"] == 30


def test_a_wrong_clock_does_not_make_a_live_job_look_dead(toy, store):
    second = toy.other_disk("second")
    toy.make_odd(CLOCK_ERROR=-180)
    second.make_odd(CLOCK_ERROR=8 * 3600)
    job = toy.start("--hang_at", 12)
    try:
        wait_until(lambda: has_saved(store))
        assert "is training" in second.run("--ckpt_load_name", "checkpoint", "--lr", 0.02, status=2)
        assert json.loads(runs("list", store.url, "--json"))[0]["status"] == "running"
    finally:
        job.kill()
        job.communicate()
    assert not [key for key in store.list() if ".clock" in key]


def test_a_dead_job_with_a_fast_clock_blocks_nothing_even_in_a_new_copy(toy):
    second = toy.other_disk("second")
    toy.make_odd(CLOCK_ERROR=8 * 3600)
    second.make_odd(CLOCK_ERROR=0)
    toy.run("--die_at", 12, status=-9)
    path = next(toy.store.glob("checkpoint/.jobs/.*.json"))
    status = json.loads(path.read_text())
    assert abs(status["updated_at"] - path.stat().st_mtime) < 30
    path.write_text(json.dumps(status | {"updated_at": status["updated_at"] - 130}))  # two minutes pass
    assert json.loads(runs("list", toy.store, "--json"))[0]["status"] == "killed"
    second.run("--ckpt_load_name", "checkpoint", "--lr", 0.02)
    assert toy.result()["status"] == "finished"


def test_a_stall_while_a_fast_clock_is_corrected_does_not_date_the_claim_in_the_future(tmp_path, monkeypatch):
    claim = claims.Claim(FolderStore(tmp_path), "run", claims.Status(1))
    errors = iter([8 * 3600 - 1000])  # the first write takes 1,000 seconds
    monkeypatch.setattr(claims, "time", SimpleNamespace(time=lambda: time.time() + next(errors, 8 * 3600)))
    claim.write()
    (stored,) = claims.read_statuses(claim.store, [claim.key])
    assert abs(stored.updated_at - time.time()) < 30


def test_a_write_that_lands_after_the_successor_finished_is_repaired(toy, bucket):
    toy.places[-1], store = bucket.url, open_store(bucket.url)
    second, before = toy.other_disk("second"), []

    def hold_the_first_best_weights(method, path):
        if method == "PUT" and path.endswith("best.ckpt") and not before:
            before.append(None)
            second.run()
            before.append(results(toy, store))

    bucket.fault = hold_the_first_best_weights
    assert "has taken over" in toy.run("--stop_after_steps", 10, status=1)
    assert results(toy, store) == before[1]


def test_a_copy_without_its_hidden_files_still_outranks_an_old_disk(toy, unbroken):
    toy.run("--save_every_steps", 1, "--stop_after_steps", 15)
    toy.other_disk("second").run()
    shutil.rmtree(toy.store / "checkpoint/.jobs")
    before = snapshot(toy.store)
    assert "already finished" in toy.run()
    assert snapshot(toy.store) == before


def test_an_old_disk_that_went_on_without_its_destination(toy, unbroken):
    toy.run("--stop_after_steps", 3)
    for _ in range(3):
        toy.run("--train_url=", "--stop_after_steps", 1)
    toy.other_disk("second").run()
    assert "already finished" in toy.run()
    assert toy.outcome() == unbroken and toy.result()["status"] == "finished"


def test_the_status_file_tells_how_each_job_ended_and_only_a_few_are_kept(toy):
    for _ in range(4):
        toy.run("--stop_after_steps", 1)
    toy.run("--die_at", 6, status=-9)
    toy.run("--poison_at", 6, status=1)
    began = time.time()
    toy.run()
    jobs = toy.trial().jobs()
    assert [job.generation for job in jobs] == [7, 6, 5, 4, 3]
    assert [job.state for job in jobs] == ["finished", "failed", "running", "stopped", "stopped"]
    assert (jobs[0].first_step, jobs[0].step) == (5, 30) and jobs[0].updated_at > began
    assert "diverged" in jobs[1].error and not claims.live_job(FolderStore(toy.store), "checkpoint", jobs[2:])


def test_an_old_disk_with_a_higher_generation_leaves_the_run_that_overwrote_it(toy):
    toy.run("--stop_after_steps", 5)
    for _ in range(2):
        toy.run("--train_url=", "--stop_after_steps", 2)
    toy.other_disk("second").run("--lr", 0.02, "--overwrite", "true")
    before = snapshot(toy.store)
    assert "holds another run" in toy.run(status=2)
    assert snapshot(toy.store) == before


def test_a_job_that_is_refused_late_withdraws_its_claim(toy):
    toy.run("--stop_after_steps", 3)
    toy.run("--samples", "36,36,36", status=2)
    assert [job.generation for job in toy.trial().jobs()] == [1]
