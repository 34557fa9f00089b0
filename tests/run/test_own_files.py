"""The script's own files arrive and come back, whatever their names and sizes, and we change no byte of them."""

import gzip
import os
import random
import shutil
import time
import zipfile

import numpy as np
import pytest

from common import files
from common.storage import open_store

OPEN_FILES = """
import contextlib, gzip, zipfile
job, folder = os.environ["JOB"], sys.argv[2]
os.makedirs(folder, exist_ok=True)
with contextlib.ExitStack() as stack:
    packed = stack.enter_context(gzip.open(f"{folder}/{job}.gz", "wt"))
    archive = stack.enter_context(zipfile.ZipFile(f"{folder}/{job}.zip", "w"))
    table, elsewhere = open(f"{folder}/table.csv", "a"), open("written.txt", "a")
    run = stack.enter_context(Run(epoch_size=3))
    run.resume(mean := Mean())
    for _ in run.epochs():
        for number in run.iterate(range(12)):
            row = f"{job},{run.record.step}\\n"
            for file in (packed, table, elsewhere):
                file.write(row)
                file.flush()
            archive.writestr(str(run.record.step), row)
            run.step_done(loss=mean.step(run, number))
        run.epoch_done()
"""
GROWING = """
import numpy as np
with Run(epoch_size=4) as run:
    run.resume(mean := Mean())
    for epoch in run.epochs():
        for number in run.iterate([1, 2]):
            run.step_done(loss=mean.step(run, number))
        path = run.output_dir / os.environ.get("NAME", "predictions.npy")
        rows = [*np.load(path)] if path.exists() else []
        with path.open("wb") as file:
            np.save(file, [*rows, np.full(int(os.environ.get("WIDTH", 1)), epoch)])
        run.epoch_done()
"""
AFTERWARDS = """
for name in ("first", "second"):
    with Run(epoch_size=1, ckpt_save_name=name) as run:
        train(run, data=name)
    with (run.output_dir / "scores.csv").open("a") as file:
        print(name, file=file)
(run.output_dir / "first/test.json").write_text("{}")
never_closed = open(run.output_dir / "model.bin", "w")
never_closed.write("weights")
"""


@pytest.mark.parametrize("seed", range(3))
def test_open_files_keep_their_bytes_through_each_stop(program, seed):
    chance, machine = random.Random(seed), program(OPEN_FILES)
    for job, step in enumerate([*sorted(chance.sample(range(1, 34, 3), 3)), 0]):
        machine.run(env={"JOB": str(job), "TERMINATE_AT": str(step)}, status=143 if step else 0)
        written = (machine.folder / "written.txt").read_text()
        own = "".join(row for row in written.splitlines(True) if row.startswith(f"{job},"))
        for root in (machine.local, machine.store):
            assert gzip.decompress((root / f"{job}.gz").read_bytes()).decode() == own
            with zipfile.ZipFile(root / f"{job}.zip") as archive:
                assert b"".join(map(archive.read, archive.namelist())).decode() == own
            assert (root / "table.csv").read_text() == written
        if chance.random() < 0.5:
            machine.wipe()


def test_two_runs_that_append_to_one_table_lose_no_row(program):
    machine = program(OPEN_FILES)
    jobs = [
        machine.start("--ckpt_save_name", job, env={"JOB": job, "TERMINATE_AT": step})
        for job, step in (("a", "2"), ("b", "0"))
    ]
    machine.end(jobs[0], status=143)
    machine.end(jobs[1])
    rows, written = (
        path.read_text().split() for path in (machine.local / "table.csv", machine.folder / "written.txt")
    )
    assert sorted(rows) == sorted(written) and len(rows) == 10 + 36


@pytest.mark.parametrize(
    ("name", "width"), [("predictions.npy", files.MB // 2), ("c:drive.csv", 1), ("a.png", 1)]
)
def test_a_restart_fetches_every_file(program, name, width):
    machine = program(GROWING)
    machine.env |= {"NAME": name, "WIDTH": str(width)}
    machine.run(env={"DIE_AT": "7"}, status=-9)
    machine.wipe()
    machine.run()
    assert np.load(machine.store / name)[:, 0].tolist() == [0, 1, 2, 3]


def test_an_older_copy_on_an_old_disk_is_replaced(program):
    machine = program(GROWING)
    machine.run("--stop_after_steps", 2)
    machine.other_disk("second").run("--stop_after_steps", 4)
    machine.run()
    assert np.load(machine.store / "predictions.npy")[:, 0].tolist() == [0, 1, 2, 3]


def test_a_lack_of_space_is_said_before_training(program):
    machine = program(GROWING)
    machine.run("--stop_after_steps", 2)
    machine.wipe()
    os.truncate(machine.store / "predictions.npy", 2 * shutil.disk_usage(machine.folder).free)
    assert "the script's own files need" in machine.run(status=1) and machine.result()["step"] == 2


def test_what_a_kill_left_of_an_upload_is_cleared(program):
    machine = program(GROWING)
    machine.run("--stop_after_steps", 2)
    litter = machine.store / "checkpoint" / f".{files.digest(b'best.ckpt')[:16]}-0badf00d{files.PARTIAL}"
    litter.touch()
    machine.run()
    assert not litter.exists()


def test_files_that_follow_the_with_block_arrive(program):
    machine = program(AFTERWARDS)
    machine.run(env={"DIE_AT": "second:2"}, status=-9)
    assert (machine.store / "scores.csv").read_text() == "first\n"
    machine.wipe()
    machine.run()
    assert (machine.store / "scores.csv").read_text() == "first\nfirst\nsecond\n"
    assert (machine.store / "model.bin").read_text() == "weights"
    assert (machine.store / "first/test.json").exists()


@pytest.mark.parametrize("fault", [lambda: 403, lambda: time.sleep(60)], ids=["refused", "hung"])
def test_a_last_upload_that_fails_gives_status_1(program, bucket, fault):
    machine = program(AFTERWARDS)
    machine.places[-1] = bucket.url
    bucket.fault = lambda method, path: fault() if method == "PUT" and "model.bin" in path else None
    assert "results did not reach" in machine.run("--upload_wait_seconds", 0, status=1)
    assert open_store(bucket.url).read("scores.csv") == b"first\nsecond\n"


def test_an_evaluations_files_arrive(program):
    machine = program("""
    with Run(epoch_size=1) as run:
        train(run, val_loss=[1])
        (run.output_dir / f"{run.cfg.mode}.json").write_text("{}")
    """)
    machine.run()
    machine.wipe()
    machine.local.mkdir()
    machine.run("--mode", "eval", "--ckpt_load_name", "checkpoint")
    assert (machine.store / "eval.json").exists()


def test_rows_reach_the_destination_when_the_local_list_cannot_be_written(program):
    machine = program("""
    with Run(epoch_size=1) as run:
        train(run)
        run.wait_until_saved()
        (run.output_dir / "checkpoint/.written.json").unlink()
        (run.output_dir / "checkpoint/.written.json/full").mkdir(parents=True)
        (run.output_dir / "rows.csv").write_text("row")
    """)
    machine.run()
    assert (machine.store / "rows.csv").read_text() == "row"


def test_an_output_folder_that_holds_the_script_is_refused_beside_a_destination(program):
    machine = program(GROWING)
    assert "holds the script" in machine.run("--output_dir", "project", status=2)
    assert not machine.store.exists()
    machine.run("--output_dir", "project", "--train_url=")


def test_a_file_that_a_start_writes_anew_does_not_cost_the_earlier_one(program):
    machine = program("""
    with Run(epoch_size=2) as run:
        (run.output_dir / "started.bin").write_text(str(run.cfg.stop_after_steps))
        train(run)
    """)
    machine.run("--stop_after_steps", 3)
    machine.wipe()
    assert "two versions of started.bin" in machine.run()
    versions = machine.store / "started.bin", machine.store / "checkpoint/files/started.bin"
    assert [path.read_text() for path in versions] == ["0", "3"]


@pytest.mark.parametrize("is_wiped", [False, True])
def test_a_header_that_each_start_writes_costs_no_row(program, is_wiped):
    machine = program("""
    with Run(epoch_size=2) as run:
        (run.output_dir / "rows").write_text("epoch")
        run.resume(Mean())
        for epoch in run.epochs():
            for _ in run.iterate([1]):
                run.step_done()
            with (run.output_dir / "rows").open("a") as file:
                file.write(f" {epoch}")
            run.epoch_done()
    """)
    machine.run("--stop_after_steps", 1)
    if is_wiped:
        machine.wipe()
    machine.run()
    assert (machine.store / "rows").read_text() == "epoch 0 1"
