"""Nothing that a job wrote is lost on its way, and nothing else is harmed."""

import json
import os
import re
import resource
import subprocess
import sys
import time

import pytest

from common import files
from common.checkpoint.manifest import Manifest
from common.checkpoint.results import wanted_until_synced
from common.errors import UserError
from common.storage import inputs, open_store
from common.uploader import upload
from tests.harness.support import ROOT, empty_record, flip_a_bit, snapshot

GBK_NAME = os.fsdecode("结果.txt".encode("gbk"))


def test_the_uploader_alone_sends_the_difference(tmp_path, bucket):
    folder = tmp_path / "output"
    for name in ("a.txt", "deep/b.txt", ".hidden"):
        files.write(folder / name, b"one")
    assert upload(folder, bucket.url) == ["a.txt", "deep/b.txt"]
    assert upload(folder, bucket.url) == []
    (folder / "a.txt").write_bytes(b"two")
    (folder / "deep/b.txt").unlink()
    assert upload(folder, bucket.url) == ["a.txt"]
    assert sorted(open_store(bucket.url).list()) == ["a.txt", "deep/b.txt"]
    with pytest.raises(UserError, match="absent is not a folder"):
        upload(tmp_path / "absent", bucket.url)


def test_a_url_with_one_slash_is_that_url(toy, bucket):
    toy.run("--train_url", bucket.url.replace("//", "/"), "--stop_after_steps", 1)
    assert "checkpoint/result.json" in open_store(bucket.url).list()


@pytest.mark.parametrize(
    "url", ["s3:bucket/job", "obs//bucket/job", "obs：//bucket/job", "s3:\\\\bucket\\job"]
)
def test_a_mistyped_url_never_becomes_a_folder(toy, url):
    assert "obs://BUCKET/FOLDER" in toy.run("--train_url", url, status=2)
    assert not [path for path in toy.folder.iterdir() if path.name.startswith(("s3", "obs"))]


@pytest.mark.parametrize(
    "flags",
    [
        ["--train_url", "s3://bucket/job?AccessKeyId=a&Signature=hush"],
        ["--data_url", "obs:/key:hush@bucket/data"],
        ["--config_path", "https://key:hush@127.0.0.1/a.yaml"],
        ["--ckpt_load_name", "s3://key:hush@bucket/run"],
        ["--note", "s3://key:hush@bucket/run"],
        ["--lr", "0.1", "s3://key:hush@bucket/run"],
    ],
)
def test_keys_in_a_url_are_never_echoed(toy, flags):
    assert "hush" not in toy.run(*flags, status=2)


def test_a_change_in_the_middle_of_a_large_file_is_refused(toy, tmp_path):
    files.write(tmp_path / "data/seed", b"1")
    files.write(tmp_path / "data/large", bytes(files.MB))
    toy.run("--data_url", "data", "--stop_after_steps", 3)
    flip_a_bit(tmp_path / "data/large")
    assert "their content has changed" in toy.run("--data_url", "data", status=2)
    (tmp_path / "data/large").unlink()
    assert "it had 2 files, 1048577 bytes, and now has 1 files" in toy.run("--data_url", "data", status=2)


def test_data_above_the_limit_is_sampled_and_the_job_says_so(toy, tmp_path):
    files.write(tmp_path / "data/seed", b"1")
    with (tmp_path / "data/sparse").open("wb") as file:
        file.truncate(40 * files.FULLY_READ_BYTES // 32)
    assert "only sampled" in toy.run("--data_url", "data", "--stop_after_steps", 1)


def test_every_byte_below_the_limit_counts(tmp_path):
    path = tmp_path / "file"
    seen = set()
    for place in range(0, 300_000, 9_973):
        path.write_bytes(bytes(place) + b"x" + bytes(300_000 - place))
        seen.add(inputs.fingerprint([path]))
    assert len(seen) == 31


@pytest.mark.long
def test_a_signal_sends_the_newest_checkpoint_and_skips_the_others(toy, bucket):
    toy.places[-1] = bucket.url
    bucket.fault = lambda method, path: time.sleep(2) if method == "PUT" and "/checkpoints/" in path else None
    job = toy.start(
        "--save_every_steps", 1, "--keep_last", 5, "--keep_best", 0, "--pause", 0.3, "--epoch_size", 99
    )
    assert any("lag behind training" in line for line in job.stdout)
    bucket.requests.clear()
    job.terminate()
    toy.end(job, status=143)
    newest = toy.checkpoints(root=toy.local)[-1].name
    sent = [path.split("/")[2] for path in bucket.paths("PUT") if "/checkpoints/" in path]
    # Only the file that was next, and its manifest, may still go before it.
    assert sent.count(newest) == 4 and sent[-4:] == [newest] * 4 and len(sent) <= 6


@pytest.mark.parametrize("name", ["losses.csv", "logs/losses.csv", "checkpoint/large.csv"])
def test_a_file_that_grows_loses_no_row(toy, name):
    padding = "#" * (9 * files.MB if "large" in name else 0)
    toy.flags = ["--note", name]
    toy.run("--stop_after_steps", 10)
    (toy.store / name).write_text(f"{padding}0\n")
    toy.wipe()
    toy.run("--die_at", 25, status=-9)
    toy.wipe()
    toy.run("--ckpt_load_name", "checkpoint", "--ckpt_save_name", "checkpoint" if padding else "next")
    assert (toy.store / name).read_text() == f"{padding}0\n1\n2\n"


@pytest.mark.parametrize(
    ("opening", "expected"),
    [
        ("", "0\n1\n2\n"),
        ("epoch\n", "epoch\n0\n1\n2\n"),
        ("{limit}!\n", "20!\n0\n1\n0!\n2\n"),
    ],
)
def test_a_file_that_was_opened_before_the_resume_grows_on(program, opening, expected):
    toy = program("""
    cfg = settings()
    os.makedirs(cfg.output_dir)
    rows = open(cfg.output_dir + "/rows.csv", "a", buffering=1)
    with Run(cfg, setup) as run:
        rows.write(os.environ["OPENING"].format(limit=cfg.stop_after_steps))
        run.resume(toy := Toy(run))
        for epoch in run.epochs():
            for indices in run.batches(40):
                run.step_done(loss=toy.step(indices))
            print(epoch, file=rows)
            run.epoch_done()
    """)
    toy.env["OPENING"] = opening
    toy.run("--stop_after_steps", 20)
    toy.wipe()
    toy.run()
    assert (toy.store / "rows.csv").read_text() == expected


def test_a_file_that_each_start_writes_anew_is_not_fetched_back(program):
    toy = program("""
    with Run() as run:
        (run.output_dir / "args.json").write_text(str(run.cfg.lr))
        train(run)
    """)
    toy.run("--ckpt_save_name", "prev")
    toy.wipe()
    toy.run("--ckpt_load_name", "prev", "--lr", 0.02)
    assert (toy.store / "args.json").read_text() == "0.02"


def test_a_rerun_sends_the_file_that_an_outage_kept_back(toy, bucket):
    toy.places[-1], store = bucket.url, open_store(bucket.url)
    bucket.fault = lambda method, path: 403 if "/checkpoints/" in path else None
    toy.run("--note", "losses.csv", "--upload_wait_seconds", 0, status=1)
    bucket.fault = lambda method, path: None
    toy.run()
    assert store.read("losses.csv") == b"0\n1\n2\n"


def test_confirming_a_finished_run_leaves_a_later_runs_rows(toy):
    toy.flags = ["--note", "losses.csv"]
    toy.run("--ckpt_save_name", "prev")
    toy.other_disk("second").run("--ckpt_load_name", "prev")
    assert "already finished" in toy.run("--ckpt_save_name", "prev")
    assert (toy.store / "losses.csv").read_text().split() == list("012345")


def test_a_file_from_before_there_was_a_destination_grows_on(toy):
    toy.flags = ["--note", "losses.csv"]
    toy.run("--train_url=", "--stop_after_steps", 25)
    toy.run("--stop_after_steps", 2)
    toy.wipe()
    toy.run()
    assert (toy.store / "losses.csv").read_text() == "0\n1\n2\n"


@pytest.mark.parametrize("link", ["checkpoint", "checkpoint/checkpoints"])
def test_a_link_to_a_bigger_disk(toy, tmp_path, unbroken, link):
    (tmp_path / "big").mkdir()
    (toy.local / link).parent.mkdir(parents=True)
    (toy.local / link).symlink_to(tmp_path / "big")
    toy.run()
    assert toy.outcome() == unbroken and snapshot(tmp_path / "big") == snapshot(toy.store / link)


def test_a_gbk_name_holds_nothing_up(toy, bucket):
    toy.places[-1] = bucket.url
    toy.flags = ["--note", GBK_NAME]
    assert "is not UTF-8: it is sent as %BD%E1%B9%FB.txt" in toy.run("--stop_after_steps", 10)
    toy.wipe()
    toy.run()
    assert open_store(bucket.url).read("%BD%E1%B9%FB.txt") == b"0\n1\n2\n"


def test_a_file_that_the_store_refuses_is_named_and_the_rest_is_delivered(toy, bucket):
    toy.places[-1] = bucket.url
    bucket.fault = lambda method, path: 403 if method == "PUT" and "refused" in path else None
    assert "refused.txt" in toy.run("--note", "refused.txt", "--upload_wait_seconds", 0, status=1)
    assert json.loads(open_store(bucket.url).read("checkpoint/result.json"))["status"] == "finished"


@pytest.mark.parametrize("place", ["local", "store"])
def test_best_weights_that_no_run_wrote_are_kept(toy, place):
    path = getattr(toy, place) / "checkpoint/best.ckpt"
    files.write(path, b"theirs")
    for flags in ([], ["--overwrite", "true"]):
        assert f"{path} belongs to no run" in toy.run(*flags, status=2)
    assert path.read_bytes() == b"theirs"


def test_a_manifest_does_not_grow_with_the_history(toy):
    toy.run("--batch_size", 40, "--epoch_size", 200, "--keep_best", 0, "--train_url=")
    assert (toy.checkpoints(root=toy.local)[-1] / "manifest.json").stat().st_size < 2500


def test_small_files_are_read_in_little_address_space(tmp_path):
    (tmp_path / "labels.txt").write_text("1,2,3,go\n")
    code = (
        "import pathlib, sys; from common import files; from common.tasks import mnist; "
        "mnist.load(mnist.SAMPLE, 'train'); print(files.read_text(pathlib.Path(sys.argv[1]), 4096))"
    )
    said = subprocess.check_output(
        [sys.executable, "-c", code, tmp_path / "labels.txt"],
        cwd=ROOT,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30)),
    )
    assert said.split()[0] == b"1,2,3,go"


def test_a_synced_folder_is_pruned_when_the_job_ends(toy, tmp_path):
    files.write(tmp_path / "data/seed", b"1")
    toy.places = []
    toy.env |= {"MA_JOB_DIR": str(tmp_path), "train_url": str(toy.store), "data_url": "data"}
    toy.run("--save_every_steps", 1, "--keep_best", 0)
    assert [int(folder.name[:6]) for folder in toy.checkpoints()] == [1, 29, 30]


def test_a_synced_folder_always_keeps_a_checkpoint_that_has_had_time_to_leave():
    held = []
    for second in range(2000):
        record = empty_record()
        record.commit.saved_at = second
        held.insert(0, Manifest(f"{second:06d}-00000000", {}, record))
        wanted = wanted_until_synced(held, second, is_ending=False)
        held = [each for each in held if each.name in wanted]
        age = second - held[-1].record.commit.saved_at
        assert len(held) <= 8 and min(second, 300) <= age <= 600


def test_the_manuals_example_of_the_uploader(tmp_path, bucket):
    code = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/reference/storage.md").read_text())[1]
    files.write(tmp_path / "output/a.txt", b"one")
    command = [sys.executable, "-c", code.replace("my-bucket", bucket.name)]
    said = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert said.startswith(b"1 files") and open_store(f"s3://{bucket.name}").read("output/a.txt") == b"one"
