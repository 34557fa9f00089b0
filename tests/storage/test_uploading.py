"""Whole runs against a real S3 server, in good weather and bad."""

import time

import pytest

from common.storage import open_store
from tests.harness.s3_server import SECRET
from tests.harness.support import assert_survives_kills, free_port, outcome, wait_until


@pytest.fixture
def toy(toy, bucket):
    toy.places[-1] = bucket.url
    return toy


def delivered(toy, bucket):
    bucket.fault = lambda method, path: None
    return outcome(toy.trial(open_store(bucket.url)).newest())


@pytest.mark.long
def test_kills(toy, bucket, unbroken):
    toy.flags = ["--save_every_steps", 1, "--pause", 0.12]
    assert_survives_kills(toy.trial(open_store(bucket.url)), unbroken, kills=4)


def test_data_goes_before_its_manifest_and_only_once(toy, bucket):
    toy.run("--pause", 0.05)
    sent = [path for path in bucket.paths("PUT") if "/checkpoints/" in path]
    assert len(sent) == len(set(sent)) >= 6
    for place, path in enumerate(sent):
        assert path.endswith("manifest.json") or path.rpartition("/")[0] + "/manifest.json" in sent[place:]


@pytest.mark.parametrize("is_wiped", [False, True])
def test_nothing_new_sends_nothing(toy, bucket, is_wiped):
    toy.run()
    if is_wiped:
        toy.wipe()
    bucket.requests.clear()
    toy.run()
    assert bucket.paths("PUT") == bucket.paths("DELETE") == []


def test_continuing_downloads_one_checkpoint_of_twenty(toy, bucket):
    toy.flags = ["--save_every_steps", 1, "--keep_last", 20, "--val_losses", "1,2,3"]
    toy.run("--stop_after_steps", 25)
    assert len(toy.trial(open_store(bucket.url)).checkpoints()) == 20
    toy.wipe()
    bucket.requests.clear()
    toy.run("--stop_after_steps", 1)
    assert len([path for path in bucket.paths("GET") if path.endswith(".ckpt")]) == 1


def test_errors_on_a_third_of_requests(toy, bucket, unbroken):
    bucket.fail_a_third()
    output = toy.run("--stop_after_steps", 13)
    toy.wipe()
    assert "from step 13" in toy.run() and SECRET not in output
    assert delivered(toy, bucket) == unbroken


@pytest.mark.parametrize("fault", ["hang", "cut"])
def test_one_bad_write(toy, bucket, unbroken, fault):
    left = bucket.once(fault, "PUT", "weights.ckpt")
    toy.run("--store_timeout_seconds", 2, "--stop_after_steps", 3)
    toy.wipe()
    assert not left and "from step 3" in toy.run()
    assert delivered(toy, bucket) == unbroken


def test_outage_never_stops_training_and_the_store_catches_up(toy, bucket, unbroken):
    bucket.fault = lambda method, path: 503 if "/checkpoints/" in path else None
    process = toy.start("--save_every_steps", 1, "--store_timeout_seconds", 1)
    wait_until((toy.local / "checkpoint/result.json").exists)
    assert any("upload failed" in line for line in process.stdout)
    bucket.fault = lambda method, path: None
    toy.end(process)
    assert delivered(toy, bucket) == unbroken
    assert len([path for path in bucket.paths("PUT") if path.endswith("manifest.json")]) <= 3  # of 30


@pytest.mark.parametrize("fault", [500, "hang"])
def test_store_that_stays_down_fails_the_job_and_loses_nothing(toy, bucket, unbroken, fault):
    bucket.fault = lambda method, path: fault if "/checkpoints/" in path else None
    output = toy.run("--store_timeout_seconds", 1, "--upload_wait_seconds", 1, status=1)
    assert "warning: upload failed" in output and "results did not reach" in output
    assert SECRET not in output + (toy.local / "checkpoint/train.log").read_text()
    bucket.fault = lambda method, path: None
    assert "already finished" in toy.run()
    assert delivered(toy, bucket) == unbroken


def test_overwritten_run_stays_in_both_places_while_the_store_is_down(toy, bucket, unbroken):
    toy.run()
    old = toy.checkpoints(root=toy.local)
    bucket.fault = lambda method, path: 403 if method == "PUT" and "/checkpoints/" in path else None
    toy.run("--overwrite", "true", "--lr", 0.02, "--upload_wait_seconds", 0, status=1)
    assert all(folder.exists() for folder in old) and delivered(toy, bucket) == unbroken
    toy.run("--overwrite", "true", "--lr", 0.02)
    assert not any(folder.exists() for folder in old) and delivered(toy, bucket) != unbroken


@pytest.mark.parametrize("trouble", ["unreachable", "read-only", "no such bucket", "no keys"])
def test_bad_destination_fails_before_training(toy, bucket, trouble):
    if trouble == "unreachable":
        toy.env["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{free_port()}"
    elif trouble == "read-only":
        bucket.fault = lambda method, path: 403 if method == "PUT" else None
    elif trouble == "no such bucket":
        toy.places[-1] = "s3://absent/runs"
    else:
        toy.env.update(AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="")
    output = toy.run(status=1)
    assert "check --train_url" in output and "Starting" not in output and SECRET not in output


def test_failed_download_is_not_taken_for_damage(toy, bucket, unbroken):
    toy.run("--stop_after_steps", 25)
    toy.wipe()
    bucket.fault = lambda method, path: 403 if method == "GET" and path.endswith("weights.ckpt") else None
    assert "cannot download" in toy.run(status=1)
    bucket.fault = lambda method, path: None
    assert "from step 25" in toy.run()
    assert delivered(toy, bucket) == unbroken


def test_a_store_that_allows_one_write_a_second_to_a_key(toy, bucket, unbroken):
    written = {}

    def limit(method, path):
        if method == "PUT":
            if time.monotonic() < written.get(path, 0) + 1:
                return 429
            written[path] = time.monotonic()

    bucket.fault, toy.places[-1] = limit, bucket.url
    said = toy.run("--stop_after_steps", 15)
    toy.wipe()
    said += toy.run()
    assert "warning" not in said and outcome(toy.trial(open_store(bucket.url)).newest()) == unbroken


def test_after_a_signal_shards_do_not_wait_long_for_a_hung_store(program, bucket):
    toy = program("""
    from common.run.state import Part, State

    class Sharded(Mean, State):
        has_shards = True

        def parts(self, rank):
            return [Part(self.capture()), Part(self.capture(), "rest", is_shard=True)]

    with Run() as run:
        run.resume(mean := Sharded())
        for epoch in run.epochs():
            for number in run.iterate(range(99)):
                run.step_done(loss=mean.step(run, number))
            run.epoch_done()
    """)
    bucket.fault, toy.places[-1] = lambda _, path: "hang" if "/shards/" in path else None, bucket.url
    said = toy.run("--store_timeout_seconds", 1, env={"TERMINATE_AT": "3"}, status=1)
    assert "cannot save its shard" in said and "will be tried again" not in said
