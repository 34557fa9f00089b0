"""A run uploads, fetches, replaces and deletes only the files that its own jobs wrote."""

import json
import random
import shutil

import pytest

from common import files
from common.storage import open_store
from tests.harness.support import Machine, runs, snapshot

PUBLISHED = ("config.yaml", "result.json", "metrics.jsonl", "train.log", "curves.png", "predictions.png")


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def test_an_earlier_releases_list_never_replaces_a_local_file(toy):
    toy.flags = ["--note", "rows.csv"]
    toy.run("--stop_after_steps", 10)
    (toy.store / "checkpoint/.written.json").unlink()
    (toy.store / "checkpoint/.outputs.json").write_text(json.dumps({"notes.txt": "", "rows.csv": ""}))
    (toy.store / "notes.txt").write_text("old")
    toy.wipe()
    files.write(toy.local / "notes.txt", b"edited")
    toy.run()
    assert (toy.local / "notes.txt").read_text() == "edited"
    assert (toy.store / "rows.csv").read_text() == "0\n1\n2\n"


def test_keys_and_linked_data_stay_on_this_machine(program, tmp_path, bucket):
    toy = program("""
    with Run() as run:
        (run.output_dir / "made").symlink_to(os.path.abspath(".ssh/id"))  # no way out either
        train(run)
    """)
    toy.places[-1] = bucket.url
    for path in (tmp_path / ".ssh/id", tmp_path / "big/0.jpg", toy.local / "key.pem", toy.local / "keys.csv"):
        files.write(path, b"private")
    link(toy.local / "id", tmp_path / ".ssh/id")
    link(toy.local / "checkpoint/data", tmp_path / "big")
    toy.run()
    store = open_store(bucket.url)
    assert "checkpoint.ckpt" in store.list()
    assert not [key for key in store.list() if store.read(key) == b"private"]


def test_an_overwrite_deletes_only_what_the_old_run_wrote(toy, tmp_path):
    toy.run("--note", "checkpoint/rows.csv")
    files.write(tmp_path / "photos/1.jpg", b"photo")
    for root in (toy.local, toy.store):
        link(root / "checkpoint/data", tmp_path / "photos")
        files.write(root / "checkpoint/notes.md", b"mine")
    toy.run("--lr", 0.02, "--overwrite", "true")
    assert (tmp_path / "photos/1.jpg").read_bytes() == b"photo"
    for root in (toy.local, toy.store):
        assert (root / "checkpoint/notes.md").read_bytes() == b"mine"
        assert not (root / "checkpoint/rows.csv").exists()


@pytest.mark.parametrize(
    ("name", "place"), [*((name, "local") for name in PUBLISHED), ("result.json", "store")]
)
def test_a_foreign_file_under_a_published_name_is_refused(toy, name, place):
    root = getattr(toy, place)
    files.write(root / "checkpoint" / name, b"lr: 0.5\n")
    assert f"{name} belongs to no run" in toy.run("--overwrite", "true", status=2)
    assert snapshot(root) == {f"checkpoint/{name}": b"lr: 0.5\n"}


def test_a_foreign_file_at_the_destination_stays_and_ours_arrives_beside_it(toy):
    files.write(toy.store / "rows.csv", b"theirs")
    toy.flags = ["--note", "rows.csv"]
    toy.run("--stop_after_steps", 10)
    toy.wipe()
    toy.run()
    assert (toy.store / "rows.csv").read_text() == "theirs"
    assert (toy.store / "checkpoint/files/rows.csv").read_text() == "0\n1\n2\n"


def test_an_output_folder_that_is_a_link_and_holds_the_last_result(toy, tmp_path, unbroken):
    toy.flags = ["--note", "rows.csv", "--train_url="]
    toy.run("--stop_after_steps", 10)
    shutil.copytree(toy.local, toy.store, copy_function=shutil.copyfile)  # as a platform does: new times
    toy.wipe()
    toy.local.symlink_to(toy.store)
    toy.run()
    assert toy.outcome() == unbroken and (toy.store / "rows.csv").read_text() == "0\n1\n2\n"


@pytest.mark.parametrize("place", ["local", "store"])
@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (["--mode=export"], "checkpoint.onnx"),
        (["--mode=predict", "--input=."], "checkpoint-predictions/a.png"),
    ],
)
def test_exports_replace_only_earlier_exports(program, flags, name, place):
    toy = program("""
    from common import files

    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run))
        if run.cfg.mode == "export":
            files.write(run.output_dir / f"{run.name}.onnx", toy.w.tobytes())
        elif run.cfg.mode == "predict":
            files.write(run.output_dir / f"{run.name}-predictions/a.png", toy.w.tobytes())
        else:
            toy.train()
    """)
    toy.run()
    toy.flags = [*flags, "--ckpt_load_name", "checkpoint"]
    path = getattr(toy, place) / name
    files.write(path, b"theirs")
    assert "belongs to no run" in toy.run(status=2)
    assert path.read_bytes() == b"theirs"

    path.unlink()
    toy.run()
    toy.run("--weights", "last")
    assert len((toy.store / name).read_bytes()) == 24
    path.write_bytes(b"corrected by hand")
    assert "belongs to no run" in toy.run(status=2)


def test_pull_replaces_no_file_and_follows_no_link(toy, tmp_path):
    toy.run()
    link(tmp_path / "pulled/checkpoint.ckpt", tmp_path / "absent")
    runs("pull", toy.store, "checkpoint", tmp_path / "pulled", status=2)
    assert not (tmp_path / "absent").exists()


def scatter(chance, toy, outside, number):
    """One more file or link of the user's, in or around the two places. Returns the file that it leads to."""
    root = chance.choice([toy.local, toy.store])
    checkpoints = [path.relative_to(root) for path in sorted(root.glob("*/checkpoints/0*"))]
    folder = root / chance.choice(
        ["", "..", "logs", "checkpoint", "fork", "checkpoint/checkpoints", *checkpoints]
    )
    name = f"mine-{number}{chance.choice(['.csv', '.pem', '.ckpt', '.py', ''])}"
    kind = chance.choice(["file", "file", "link to a file", "link to a folder"])
    path = folder / name if kind == "file" else outside / str(number) / name
    files.write(path, f"private {number}".encode())
    if kind != "file":
        link(folder / name, path if kind == "link to a file" else path.parent)
    return path.resolve()


@pytest.mark.parametrize("seed", range(6))
def test_scattered_files_keep_their_bytes_and_are_never_uploaded(tmp_path, seed):
    chance, toy = random.Random(seed), Machine(tmp_path, flags=["--keep_last", 1, "--note", "logs/rows.csv"])
    again = ["--lr", 0.02, "--overwrite", "true"]
    actions = [
        lambda: toy.run("--stop_after_steps", chance.randint(1, 12)),
        lambda: toy.run("--die_at", chance.randint(14, 29), status=-9),
        toy.run,
        lambda: toy.run("--ckpt_load_name", "checkpoint", "--ckpt_save_name", "fork"),
        lambda: toy.run(*again, "--stop_after_steps", chance.randint(1, 25)),
        lambda: toy.run(*again),
        lambda: runs("prune", toy.store, "fork", "--yes"),
        lambda: runs("prune", toy.store, "checkpoint", "--yes"),
    ]
    mine = {}
    for number, action in enumerate(actions):
        if chance.random() < 0.3:  # the next job gets another machine
            toy.local = toy.places[1] = tmp_path / f"local-{number}"
        for _ in range(3):
            path = scatter(chance, toy, tmp_path / "outside", len(mine))
            mine[path] = path.read_bytes()
        action()
        copies = [path for path in tmp_path.rglob("*") if path.is_file() and path.resolve() not in mine]
        assert not [path for path in copies if path.read_bytes().startswith(b"private")]
        assert {path: path.read_bytes() for path in mine} == mine
    assert toy.result()["status"] == toy.result("fork")["status"] == "finished"


def test_rows_that_were_corrected_by_hand_are_kept(toy):
    toy.flags = ["--note", "rows.csv"]
    toy.run("--stop_after_steps", 10)
    (toy.local / "rows.csv").write_text("corrected\n")
    toy.other_disk("second").run("--stop_after_steps", 10)
    toy.run()
    for root in (toy.local, toy.store):
        assert (root / "checkpoint/files/rows.csv").read_text() == "corrected\n"
        assert (root / "rows.csv").read_text() == "0\n1\n2\n"


def test_a_users_weights_stay_where_the_run_publishes_none(toy):
    toy.run("--keep_best", 0, "--stop_after_steps", 15)
    files.write(toy.store / "checkpoint/best.ckpt", b"mine")
    toy.run("--keep_best", 0)
    assert (toy.store / "checkpoint/best.ckpt").read_bytes() == b"mine"
