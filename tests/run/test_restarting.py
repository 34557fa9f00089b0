"""A start fetches what it needs and no more, and keeps no copy of it."""

import os

import pytest

from common import files, platforms
from common.storage import open_store, s3
from tests.harness.support import wait_until

BALLAST = ["--ballast_kb", 1024]
# Before each step, it prints the bytes in scratch space and in the local folder.
MEASURES = """
class Measuring(Toy):
    def step(self, indices):
        folders = run.scratch, run.output_dir
        print("disk", *(sum(path.lstat().st_size for path in each.rglob("[!.]*")) for each in folders))
        return super().step(indices)

    def capture(self):
        write_plainly = super().capture()

        def write(folder):
            write_plainly(folder)
            with (folder / "weights.ckpt").open("a") as weights:
                weights.write(" " * len(self.ballast))

        return write

with Run(settings(), setup) as run:
    run.resume(toy := Measuring(run))
    toy.train()
"""


def disk_use(toy, *flags):
    said = toy.run(*flags, "--stop_after_steps", 2)
    return [
        [int(word) // files.MB for word in line.split()[1:]]
        for line in said.splitlines()
        if line[:4] == "disk"
    ]


def test_a_download_is_the_only_copy_and_goes_with_the_first_step(program, bucket):
    toy = program(MEASURES)
    toy.places[-1], toy.flags = bucket.url, BALLAST
    toy.run("--stop_after_steps", 10)  # it is the best too
    toy.wipe()
    assert disk_use(toy) == [[2, 0], [0, 1]]  # the published best weights stay


@pytest.mark.parametrize("is_wiped", [False, True])
def test_a_checkpoint_in_a_folder_is_read_where_it_lies(program, is_wiped):
    toy = program(MEASURES)
    toy.flags = BALLAST
    toy.run("--stop_after_steps", 5)
    if is_wiped:
        toy.wipe()
    assert disk_use(toy)[0][0] == 0


def test_a_live_jobs_checkpoint_is_copied_since_it_may_go(program):
    toy = program(MEASURES)
    toy.flags = BALLAST
    job = toy.start("--hang_at", 12)
    try:
        wait_until((toy.store / "checkpoint/metrics.jsonl").exists)
        fork = ["--ckpt_load_name", "checkpoint", "--ckpt_save_name", "fork"]
        assert disk_use(toy.other_disk("second"), *fork)[0][0] == 2
    finally:
        job.kill()
        job.communicate()


@pytest.mark.parametrize(
    ("flags", "sequence"), [([], 1), (["--weights", "last"], 3), (["--resume_from", 20], 2)]
)
def test_an_evaluation_fetches_only_weights(toy, bucket, flags, sequence):
    toy.places[-1] = bucket.url
    toy.run("--val_losses", "1,2,3", "--keep_every_epochs", 1)
    toy.wipe()
    bucket.requests.clear()
    toy.run("--mode", "eval", "--ckpt_load_name", "checkpoint", *flags)
    fetched = [path for path in bucket.paths("GET") if path.endswith((".ckpt", "rest.json"))]
    assert fetched[-1].startswith(f"checkpoint/checkpoints/{sequence:06d}")
    assert all(path.endswith("weights.ckpt") for path in fetched) and len(fetched) == 1 + (sequence == 2)


def test_a_checkpoints_files_are_fetched_side_by_side(toy, bucket, unbroken):
    toy.places[-1] = bucket.url
    toy.run("--stop_after_steps", 5)
    toy.wipe()
    bucket.requests.clear()

    def meet(method, path):
        if method == "GET" and path.endswith("rest.json"):
            wait_until(lambda: any(each.endswith("weights.ckpt") for each in bucket.paths("GET")), 20)

    bucket.fault = meet
    assert "from step 5" in toy.run()
    assert len([path for path in bucket.paths("GET") if path.endswith("rest.json")]) == 1


def test_a_large_file_comes_in_parts_and_never_mixes_two_versions(bucket, tmp_path, monkeypatch):
    store, old, new = open_store(bucket.url), os.urandom(9500), os.urandom(9500)
    store.write("file", old)

    def replace_once(method, path):
        if len(bucket.paths("GET")) == 4 and method == "GET":
            bucket.fault = lambda method, path: None
            store.client.put_object(Bucket=bucket.name, Key="runs/file", Body=new)

    monkeypatch.setattr(s3, "PART_BYTES", 1000)
    monkeypatch.setattr(s3, "PART_THREADS", 1)
    bucket.fault = replace_once
    assert store.fetch("file", tmp_path / "file") == files.digest(new)
    assert (tmp_path / "file").read_bytes() == new


def test_scratch_space_is_on_the_platforms_large_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(platforms, "LARGE_DISK", str(tmp_path))
    with files.scratch_folder() as folder:
        assert folder.parent != tmp_path
    monkeypatch.setenv("MA_JOB_DIR", str(tmp_path))
    with files.scratch_folder() as folder:
        assert folder.parent == tmp_path


def test_a_deeply_nested_manifest_is_passed_over(toy, unbroken):
    toy.run("--stop_after_steps", 15)
    (toy.checkpoints()[-1] / "manifest.json").write_text("[" * 100_000)
    toy.wipe()
    assert "its manifest is unreadable" in toy.run() and toy.outcome() == unbroken
