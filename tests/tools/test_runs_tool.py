"""python -m tools.runs, on runs that real jobs left."""

import json
import shutil

import pytest
from PIL import Image

from common.storage import FolderStore, open_store, s3
from tests.harness.support import Machine, flip_a_bit, runs, snapshot, wait_until
from tests.release import frozen
from tools.runs import main

LOSSES = ("--val_losses", "5,2,3,4,6", "--epoch_size", 5)


def listed(place):
    return {run["name"]: run for run in json.loads(runs("list", place, "--json"))}


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("week"), flags=LOSSES)
    machine.run("--ckpt_save_name", "完成 $1", "--keep_every_epochs", 1, "--die_at", 14, status=-9)
    machine.wipe()
    machine.run("--ckpt_save_name", "完成 $1", "--keep_every_epochs", 1)
    machine.run("--ckpt_save_name", "stopped", "--stop_after_steps", 25, "--lr", 0.02)
    machine.run("--ckpt_save_name", "killed", "--die_at", 25, status=-9)
    machine.run("--ckpt_save_name", "failed", "--poison_at", 20, status=1)
    machine.run("--ckpt_save_name", "early", "--die_at", 2, status=-9)
    machine.run("--train_url", machine.store / "job-7", "--stop_after_steps", 15)
    machine.run("--train_url", machine.store / "job-7", "--ckpt_load_name", "checkpoint", "--batch_size", 5)
    return machine.store


@pytest.fixture
def finished(week, tmp_path):
    """A machine whose destination has a copy of the finished run, under the default name."""
    machine = Machine(tmp_path, flags=LOSSES)
    shutil.copytree(week / "完成 $1", machine.store / "checkpoint")
    shutil.copy(week / "完成 $1.ckpt", machine.store / "checkpoint.ckpt")
    return machine


def test_list_tells_the_endings_apart(week):
    found = listed(week)
    assert {name: (run["status"], run["step"], run["exact"]) for name, run in found.items()} == {
        "完成 $1": ("finished", 50, True),
        "stopped": ("stopped", 25, True),
        "killed": ("killed", 20, True),
        "failed": ("failed", 10, True),
        "early": ("killed", 0, None),
        "job-7/checkpoint": ("finished", 43, False),
    }
    assert "diverged" in found["failed"]["reason"]
    assert found["stopped"]["best"] == {"metric": "val_loss", "value": 2, "epoch": 2}
    on_disk = [*(week / "stopped").rglob("*"), week / "stopped.ckpt"]
    assert found["stopped"]["bytes"] == sum(path.stat().st_size for path in on_disk if path.is_file())
    table = runs("list", week).splitlines()
    assert len(table) == 7 and "stopped   2/5" in table[5] and "val_loss 2.0000" in table[5]


def test_it_imports_nothing_heavy(week):
    imported = {
        line.rpartition("|")[2].strip() for line in runs("list", week, python=["-Ximporttime"]).splitlines()
    }
    assert "common.storage" in imported
    assert not imported & {"numpy", "torch", "mindspore", "tensorflow", "matplotlib", "boto3", "PIL"}


def test_show(week):
    said = runs("show", week, "完成 $1")
    assert "lr                  0.01" in said and "processor" in said and "newest, kept by" in said
    first, second = (line.split()[-4:] for line in said.partition("\n\nCheckpoints")[0].splitlines()[-2:])
    assert (first, second) == (["0", "13+", "3+", "killed"], ["10", "50", "0", "finished"])
    assert "a step now takes 5 samples" in runs("show", week, "job-7/checkpoint")
    assert "killed" in runs("show", week, "early")


def test_show_remembers_more_starts_than_there_are_status_files(toy):
    for _ in range(7):
        toy.run("--stop_after_steps", 2)
    assert runs("show", toy.store, "checkpoint").count("  stopped\n") == 7


def test_compare(week, tmp_path):
    said = runs("compare", week, "完成 $1", "stopped", cwd=tmp_path)
    differing = said.partition("SETTINGS THAT DIFFER")[2].partition("BEST EPOCH")[0].splitlines()[1:]
    assert [line.split() for line in differing if line] == [
        ["lr", "0.01", "0.02"],
        ["keep_every_epochs", "1", "0"],
    ]
    with Image.open(tmp_path / "compare.png") as picture:
        colors = {color[:3] for _, color in picture.getcolors(1 << 20)}
    assert {(31, 119, 180), (255, 127, 14)} <= colors


def test_compare_replaces_only_its_own_picture(week, tmp_path):
    for _ in range(2):
        runs("compare", week, "stopped", cwd=tmp_path)
    Image.new("L", (2, 2)).save(tmp_path / "compare.png")
    photo = (tmp_path / "compare.png").read_bytes()
    assert "another --picture" in runs("compare", week, "stopped", cwd=tmp_path, status=2)
    assert (tmp_path / "compare.png").read_bytes() == photo


def test_bad_requests(week, tmp_path):
    assert "It holds: early, failed" in runs("show", week, "typo", status=2)
    assert "no run named" in runs("prune", week / "job-7", "../stopped", status=2)
    assert "is not a folder" in runs("list", tmp_path / "nowhere", status=2)
    assert "the folder above it" in runs("list", week / "stopped", status=2)
    assert "none is saved yet" in runs("pull", week, "early", tmp_path, status=2)
    assert "no runs" in runs("list", tmp_path) and listed(tmp_path) == {}
    assert "no runs" in runs("verify", tmp_path, status=2)


def test_verify_passes_whatever_a_kill_left(week):
    assert runs("verify", week).count("intact") == 6


@pytest.mark.parametrize(
    "pattern",
    [
        "checkpoint/checkpoints/000002*/rest.json",
        "checkpoint/checkpoints/000005*/manifest.json",
        "checkpoint/checkpoints/000005*/run-history.json",
        "checkpoint/best.ckpt",
        "checkpoint/result.json",
        "checkpoint.ckpt",
    ],
)
def test_verify_finds_a_flipped_bit(finished, pattern):
    path = next(finished.store.glob(pattern))
    flip_a_bit(path)
    said = runs("verify", finished.store, status=1)
    assert "DAMAGED" in said and (path.parent.name if "checkpoints" in pattern else path.name) in said
    assert "checkpoint" in listed(finished.store)


def test_verify_finds_missing_files(finished):
    (finished.checkpoints()[1] / "manifest.json").unlink()
    flip_a_bit(finished.checkpoints()[1] / "weights.ckpt")
    assert "weights.ckpt fails its checksum" in runs("verify", finished.store, status=1)
    shutil.rmtree(finished.checkpoints()[-1])
    assert "does not match the newest checkpoint" in runs("verify", finished.store, status=1)
    shutil.rmtree(finished.store / "checkpoint/checkpoints")
    assert "no complete checkpoint is left" in runs("verify", finished.store, status=1)
    assert listed(finished.store)["checkpoint"]["status"] == "failed"


def test_pull_fetches_the_best_and_replaces_nothing(finished, tmp_path):
    laptop = tmp_path / "laptop"
    flip_a_bit(finished.checkpoints()[1] / "weights.ckpt")  # the published copy is still good
    assert "epoch 2" in runs("pull", finished.store, "checkpoint", laptop)
    assert (laptop / "checkpoint.ckpt").read_bytes() == (finished.store / "checkpoint/best.ckpt").read_bytes()
    assert "epoch_size: 5" in (laptop / "checkpoint.yaml").read_text()
    runs("pull", finished.store, "checkpoint", laptop)
    (laptop / "checkpoint.ckpt").write_text("mine")
    assert "--overwrite" in runs("pull", finished.store, "checkpoint", laptop, status=2)
    assert "choose another folder" in runs(
        "pull", finished.store, "checkpoint", finished.store, "--overwrite", status=2
    )
    flip_a_bit(finished.store / "checkpoint/best.ckpt")
    assert "damaged" in runs("pull", finished.store, "checkpoint", laptop, "--overwrite", status=1)
    assert (laptop / "checkpoint.ckpt").read_text() == "mine"


def test_pull_fetches_the_last_weights_on_request(finished, tmp_path):
    assert "The last weights" in runs(
        "pull", finished.store, "checkpoint", tmp_path / "laptop", "--weights", "last"
    )
    pulled = (tmp_path / "laptop/checkpoint.ckpt").read_bytes()
    assert pulled == (finished.store / "checkpoint.ckpt").read_bytes()
    assert pulled != (finished.store / "checkpoint/best.ckpt").read_bytes()


def test_prune_asks_first_and_leaves_a_run_that_works(finished):
    before = snapshot(finished.store)
    said = runs("prune", finished.store, "checkpoint")
    assert all(f"step {step}" in said for step in (10, 30, 40)) and snapshot(finished.store) == before
    runs("prune", finished.store, "checkpoint", "--yes")
    assert len(finished.checkpoints()) == 2
    runs("prune", finished.store, "checkpoint", "--yes", "--only_newest")
    assert len(finished.checkpoints()) == 1 and "intact" in runs("verify", finished.store)
    assert "already finished" in finished.run()
    assert "best weights of 'checkpoint': epoch 2" in finished.run(
        "--mode", "eval", "--ckpt_load_name", "checkpoint"
    )
    finished.run("--ckpt_load_name", "checkpoint", "--epoch_size", 1, "--val_losses", "9,9,9,9,9,9")
    assert finished.result()["step"] == 60
    assert (finished.store / "checkpoint/best.ckpt").read_bytes() == before["checkpoint/best.ckpt"]


def test_prune_refuses_damage_and_unfinished_runs(finished, week):
    flip_a_bit(finished.checkpoints()[-1] / "rest.json")
    assert "nothing was deleted" in runs("prune", finished.store, "checkpoint", "--yes", status=1)
    assert len(finished.checkpoints()) == 5
    assert "is not finished" in runs("prune", week, "stopped", "--yes", status=2)


def test_a_live_run_is_running_and_is_not_pruned(finished):
    job = finished.start("--ckpt_load_name", "checkpoint", "--hang_at", 51)
    try:
        wait_until(lambda: listed(finished.store)["checkpoint"]["status"] == "running")
        assert "still running" in runs("prune", finished.store, "checkpoint", "--yes", status=2)
    finally:
        job.kill()
        job.communicate()
    assert listed(finished.store)["checkpoint"]["status"] == "killed"


def test_a_job_that_saves_at_each_step_never_looks_damaged(toy, tmp_path):
    job = toy.start("--save_every_steps", 1, "--keep_last", 1, "--epoch_size", 100_000)
    place = str(toy.store)
    try:
        wait_until((toy.store / "checkpoint/metrics.jsonl").exists)
        for _ in range(40):  # each of these exits if it fails
            main(["show", place, "checkpoint"])
            main(["verify", place])
            main(["pull", place, "checkpoint", str(tmp_path / "laptop"), "--weights=last", "--overwrite"])
        assert job.poll() is None
    finally:
        job.kill()
        job.communicate()


def test_on_s3_it_reads_weights_only_when_it_needs_them(toy, bucket, tmp_path):
    toy.places[-1] = bucket.url
    toy.run(*LOSSES)
    before = len(bucket.paths("GET"))
    assert listed(bucket.url)["checkpoint"]["status"] == "finished"
    runs("show", bucket.url, "checkpoint")
    assert not [path for path in bucket.paths("GET")[before:] if ".ckpt" in path or "rest.json" in path]
    runs("pull", bucket.url, "checkpoint", tmp_path / "laptop")
    assert len([path for path in bucket.paths("GET")[before:] if ".ckpt" in path or "rest.json" in path]) == 1
    assert "Freed" in runs("prune", bucket.url, "checkpoint", "--yes")
    assert "intact (2 checkpoints)" in runs("verify", bucket.url)


def test_list_makes_one_client_for_all_runs(week, bucket, monkeypatch, capsys):
    store = open_store(bucket.url)
    for key in FolderStore(week).list():
        store.put(week / key, key)
    clients, connect = [], s3.connect
    monkeypatch.setattr(s3, "connect", lambda *given: clients.append(given) or connect(*given))
    main(["list", bucket.url, "--json"])
    assert {run["name"]: run for run in json.loads(capsys.readouterr().out)} == listed(week)
    assert len(clients) == 1


def test_on_moxing(week, moxing):
    shutil.copytree(week, moxing / "bucket/runs")
    assert listed("obs://bucket/runs")["job-7/checkpoint"]["status"] == "finished"
    assert "intact" in runs("verify", "obs://bucket/runs", "job-7/checkpoint")


def test_runs_in_format_1():
    found = listed(frozen.STORED)
    assert (found["lenet/store/checkpoint"]["status"], found["lenet/store/checkpoint"]["exact"]) == (
        "stopped",
        None,
    )
    assert found["lenet-finished/store/checkpoint"]["status"] == "finished"
    assert found["lenet-finished/store/checkpoint"]["best"]["metric"] == "accuracy"
    assert "Settings" in runs("show", frozen.STORED, "keras/store/checkpoint")
