"""A model whose weights are a folder, as Hugging Face's are."""

import json

import pytest

from common.storage import open_store
from tests.harness.support import runs, snapshot


@pytest.fixture
def toy(program):
    machine = program("""
    class InAFolder(Toy):
        weights_file, best_file = "model", "best"

        def capture(self):
            write_plainly = super().capture()

            def write(folder):
                write_plainly(folder)
                (folder / "model").mkdir()
                (folder / "model/tokenizer").write_bytes(bytes(50_000))
                (folder / "weights.ckpt").rename(folder / "model/w.json")

            return write

        def load_weights(self, path, partial):
            folder = path if path.is_dir() else path.with_name("model")
            super().load_weights(folder / "w.json", partial)

    with Run(settings(), setup) as run:
        run.resume(toy := InAFolder(run))
        if run.cfg.mode == "eval":
            run.report({"val_loss": toy.error()})
        else:
            toy.train()
    """)
    machine.flags = ["--val_losses", "3,1,2,4,4,4"]
    return machine


def test_the_folders_are_published_evaluated_forked_and_pulled(toy, tmp_path):
    toy.run("--die_at", 25, status=-9)
    toy.wipe()
    toy.run()
    best = snapshot(toy.store / "checkpoint/best")
    assert best.keys() == {"tokenizer", "w.json"} and best != snapshot(toy.store / "checkpoint/last")

    toy.wipe()
    toy.run("--ckpt_load_name", "checkpoint", "--ckpt_save_name", "fork")
    assert snapshot(toy.store / "fork/best") == best
    toy.flags = ["--mode", "eval", "--ckpt_load_name"]
    scores = [json.loads(toy.run(name).splitlines()[-1]) for name in ("checkpoint", "fork")]
    assert scores[0] == scores[1]

    runs("prune", toy.store, "fork", "--yes", "--only_newest")
    assert "DAMAGED" not in runs("verify", toy.store)
    runs("pull", toy.store, "fork", tmp_path / "pulled")
    assert snapshot(tmp_path / "pulled/fork") == best


def test_a_foreign_folder_is_refused_and_an_overwritten_one_is_replaced(toy):
    (toy.store / "checkpoint/best").mkdir(parents=True)
    (toy.store / "checkpoint/best/w.json").write_text("theirs")
    assert "belongs to no run" in toy.run(status=2)
    (toy.store / "checkpoint/best/w.json").unlink()
    toy.run()
    toy.run("--lr", 0.02, "--overwrite", "true", "--stop_after_steps", 1)
    assert not (toy.store / "checkpoint/best").exists() and (toy.store / "checkpoint/last/w.json").exists()


def test_a_bucket_gets_each_content_once(toy, bucket):
    toy.places[-1] = bucket.url
    toy.run()
    assert open_store(bucket.url).read("checkpoint/last/tokenizer") == bytes(50_000)
    assert bucket.bodies.count(50_000) == 1
