"""A finished run stands only for its own experiment, and a restart of the same command is never refused."""

import shutil

import numpy as np
import pytest

from common import files
from common.errors import UserError
from common.run.data.identity import identify
from common.run.data.splits import choose_split
from common.settings import Settings
from common.storage import inputs
from common.uploader import upload
from tests.harness.support import empty_record, runs

FOLDS = """
for fold in range(3):
    with Run(epoch_size=2, ckpt_save_name="one" if "ONE_NAME" in os.environ else f"fold-{fold}") as run:
        print("fold", fold, train(run, [10 * fold + 1, 10 * fold + 2]))
"""
ON_ITS_DATA = """
numbers = [int(os.environ.get("FIRST", 1)), 2, 3, 4]
with Run(epoch_size=2) as run:
    train(run, numbers, data=numbers if "IDENTIFY" in os.environ else "")
if "FAIL" in os.environ:
    exec(os.environ["FAIL"])
"""


def values(said):
    return [line for line in said.splitlines() if line.startswith("fold ")]


def test_folds_under_one_name_are_refused(program):
    said = program(FOLDS).run(env={"ONE_NAME": "1"}, status=2)
    assert "give each fold or stage a name of its own" in said and len(values(said)) == 1


def test_folds_with_their_own_names_survive_a_kill_and_a_stop(program):
    machine = program(FOLDS)
    expected = values(machine.run("--train_url=", "--output_dir", "unbroken"))
    assert len({line.split()[2] for line in expected}) == 3
    said = machine.run("--stop_after_steps", 3)
    assert "The script ends here" in said and not (machine.store / "fold-1").exists()
    machine.run(env={"DIE_AT": "fold-2:3"}, status=-9)
    machine.wipe()
    assert values(machine.run()) == expected
    assert "nothing shows that this is the same data" in machine.run(status=2)


def test_a_signal_in_a_folds_last_step_ends_the_script_before_the_next(program):
    machine = program(FOLDS)
    assert "a signal has asked it to stop" in machine.run(env={"TERMINATE_AT": "4"}, status=143)
    assert machine.result("fold-0")["status"] == "finished" and not (machine.store / "fold-1").exists()


def test_a_second_stage_in_one_run_is_refused(program):
    machine = program("with Run(epoch_size=1) as run:\n    train(run)\n    train(run)")
    assert "give each stage a Run and a name" in machine.run(status=2)
    assert machine.result()["status"] == "finished"


@pytest.mark.parametrize(
    "failure", ["os.kill(os.getpid(), 9)", "sys.exit(1)", "raise SystemExit('no')", "1 / 0"]
)
def test_a_job_that_fails_after_its_last_checkpoint_goes_on(program, failure):
    machine = program(ON_ITS_DATA)
    job = machine.start(env={"FAIL": failure})
    job.communicate()
    assert job.returncode
    machine.wipe()
    assert "already finished" in machine.run()
    assert "nothing shows" in machine.run(env={"FIRST": "9"}, status=2)
    machine.run("--overwrite", "true", env={"FIRST": "9"})


def test_identified_data_tells_the_same_experiment_from_another(program):
    machine = program(ON_ITS_DATA)
    machine.env["IDENTIFY"] = "1"
    machine.run()
    assert "already finished" in machine.run()
    assert "the data differs" in machine.run(env={"FIRST": "9"}, status=2)


def test_data_that_changes_between_jobs_is_not_exact(program):
    machine = program(ON_ITS_DATA)
    machine.run(env={"TERMINATE_AT": "6"}, status=143)
    assert "the data is not what it was" in machine.run(env={"FIRST": "9"})
    assert not machine.result()["exact"]


def test_a_loop_that_counts_steps_shows_its_data_when_it_is_finished_too(program):
    machine = program("""
    with Run() as run:
        run.resume(mean := Mean())
        for number in run.steps([int(os.environ.get("FIRST", 1)), 2, 3], total=5):
            run.step_done(loss=mean.step(run, number))
    """)
    machine.run()
    assert "already finished" in machine.run()
    assert "trained on other data" in machine.run(env={"FIRST": "9"}, status=2)


def test_another_seed_of_the_script_is_another_experiment(program):
    machine = program("""
    import torch
    torch.manual_seed(int(os.environ["SEED"]))
    with Run(epoch_size=1) as run:
        train(run, data="digits")
    """)
    machine.run(env={"SEED": "11"})
    assert "seed 11, which is now 22" in machine.run(env={"SEED": "22"}, status=2)


WITH_MODULES = """
import recipe
with Run(epoch_size=3) as run:
    mean = Mean()
    run.resume(mean, data="numbers")
    for epoch in run.epochs():
        import scoring
        for number in run.iterate([recipe.RATE, 2]):
            run.step_done(loss=mean.step(run, number))
        run.epoch_done(val_loss=scoring.LOSSES[epoch])
"""
MODULES = {"recipe": "RATE = 1", "scoring": "LOSSES = [0.1, 3, 2]"}


def test_an_imported_module_counts_and_a_comment_does_not(program):
    program(WITH_MODULES, **MODULES).run()
    commented = program(f'"""Notes."""\n{WITH_MODULES}\n# more', recipe="RATE  =  (1)  # one", unused="x = 1")
    assert "already finished" in commented.run()
    assert "another text of recipe.py" in program(WITH_MODULES, recipe="RATE = 2").run(status=2)
    late = program(WITH_MODULES, recipe="RATE = 1", scoring="LOSSES = [1, 2, 3]")
    assert "another text of scoring.py" in late.run(status=2)


def test_an_edit_begins_a_new_ranking_and_only_prune_deletes_the_earlier_best(program):
    machine = program(WITH_MODULES, **MODULES)
    machine.run("--stop_after_steps", 2, "--keep_last", 1)
    wrongly_best, published = machine.checkpoints()[0], (machine.store / "checkpoint/best.ckpt").read_bytes()
    program(WITH_MODULES, scoring="LOSSES = [4, 3, 2]")
    machine.wipe()
    assert "scoring.py was edited" in machine.run("--stop_after_steps", 1, "--keep_last", 1)
    assert (machine.store / "checkpoint/best.ckpt").read_bytes() == published
    assert "edited" not in machine.run("--keep_last", 1)
    assert machine.result()["best"]["epoch"] == 3 and wrongly_best.exists()
    runs("prune", machine.store, "checkpoint", "--yes")
    assert not wrongly_best.exists()
    runs("verify", machine.store, "checkpoint")


@pytest.mark.parametrize("is_in_bucket", [False, True])
def test_other_pretrained_weights_are_another_command(program, tmp_path, bucket, is_in_bucket):
    machine = program('with Run(epoch_size=1) as run:\n    train(run, data="numbers")')
    for name in "AB":
        files.write(tmp_path / "models" / name / "checkpoint/best.ckpt", str(ord(name)).encode())
    if is_in_bucket:
        upload(tmp_path / "models", bucket.url)
    a, b = (f"{bucket.url if is_in_bucket else 'models'}/{name}/checkpoint/best.ckpt" for name in "AB")
    machine.run("--pretrained", a)
    assert "already finished" in machine.run("--pretrained", a)
    assert "other weights" in machine.run("--pretrained", b, status=2)


def test_a_file_in_another_class_is_other_data(tmp_path):
    def fingerprint(folder):
        return inputs.fingerprint(files.visible_files(tmp_path / folder))

    for name in ("cat/1.jpg", "cat/2.jpg", "dog/3.jpg"):
        files.write(tmp_path / "pets" / name, name.encode())
    shutil.copytree(tmp_path / "pets", tmp_path / "elsewhere/pets")
    assert fingerprint("pets") == fingerprint("elsewhere")
    (tmp_path / "pets/cat/2.jpg").rename(tmp_path / "pets/dog/2.jpg")
    assert fingerprint("pets") != fingerprint("elsewhere")


def test_eval_refuses_unsplit_data_that_overlaps_the_training_data(tmp_path):
    for folder, numbers in {"trained": range(20), "copy": range(19), "other": range(50, 70)}.items():
        for number in numbers:
            files.write(tmp_path / folder / f"{number % 50}.png", bytes([number]))
    record = empty_record(data="trained")
    record.identity.settings = {"data_url": "trained"}
    record.exactness.data_sketch = inputs.sketch(tmp_path / "trained", 64)

    def split(folder, **settings):
        return choose_split(
            ["all", "val"], Settings(data_url=folder, **settings), record, folder, tmp_path / folder
        )

    assert (split("trained"), split("other"), split("copy", split="all")) == ("val", "all", "all")
    with pytest.raises(UserError, match="--split all"):
        split("copy")


class Samples:
    def __init__(self, labels, paths=()):
        self.labels, self.paths, self.epoch = labels, list(map(str, paths)), 0

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        raise AssertionError("a sample may be augmented")


def test_data_is_identified_by_what_it_stores(tmp_path):
    rows = [{"words": [1, 2, number], "text": f"row {number}"} for number in range(200)]
    changed = [*rows[:77], {"words": [1, 2, 0], "text": "row 77"}, *rows[78:]]
    kinds = [rows, changed, np.arange(6), np.arange(6).reshape(2, 3), Samples([0, 1]), Samples([1, 1])]
    assert len(set(map(identify, kinds)) - {""}) == len(kinds)
    assert identify(iter(rows)) == identify(lambda: rows) == identify([object()]) == ""

    for machine in ("one", "two"):
        files.write(tmp_path / machine / "a.png", b"image")
    here, there = (Samples([0], [tmp_path / machine / "a.png"]) for machine in ("one", "two"))
    there.epoch = 3
    assert identify(here) == identify(there)
    files.write(tmp_path / "two/a.png", b"another image")
    assert identify(here) != identify(there)


def test_a_cache_that_an_earlier_stage_fills_is_not_other_data(program):
    machine = program("""
    class Cached:
        def __init__(self):
            self.numbers, self.cache = [1, 2, 3], {}

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return self.cache.setdefault(index, self.numbers[index])

    data = Cached()
    for stage in ("head", "whole"):
        with Run(epoch_size=2, ckpt_save_name=stage) as run:
            train(run, data, data=data)
    """)
    machine.run(env={"DIE_AT": "whole:5"}, status=-9)
    assert "Continuing 'whole'" in machine.run()


def test_data_that_raises_when_it_is_looked_at_has_no_identity():
    class Options(dict):
        __getattr__ = dict.__getitem__

    class Samples(list):
        pass

    samples = Samples([1, 2])
    samples.options = Options()
    assert identify(samples) == ""


def test_data_that_the_script_refills_in_each_epoch_is_no_alarm(program):
    machine = program("""
    numbers = [0] * 4
    with Run(epoch_size=3) as run:
        run.resume(mean := Mean())
        for epoch in run.epochs():
            numbers[:] = range(epoch, epoch + 4)
            for number in run.iterate(numbers):
                run.step_done(loss=mean.step(run, number))
            run.epoch_done()
    """)
    for step in ("4", "6"):
        machine.run(env={"TERMINATE_AT": step}, status=143)
    assert "warning" not in machine.run() and machine.result()["exact"]


NOISY = """
import numpy as np

class Noisy:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.generator.random(4).tolist())
"""
MADE_AGAIN = """
with Run(epoch_size=2, ckpt_save_name="second") as run:
    run.resume(mean := Mean())
    for _ in run.epochs():
        for number in run.iterate(Noisy()):
            run.step_done(loss=mean.step(run, number))
        run.epoch_done()
"""
STAGES = """
data = Noisy()
for name in ("first", "second"):
    with Run(epoch_size=2, ckpt_save_name=name) as run:
        train(run, data)
"""


@pytest.mark.parametrize(("text", "step"), [(MADE_AGAIN, 6), (STAGES, 1)], ids=["made again", "stages"])
def test_the_datas_own_generator_survives_a_kill_between_epochs_or_stages(program, text, step):
    machine = program(NOISY + text)
    machine.run("--train_url=", "--output_dir", "unbroken")
    machine.run(env={"DIE_AT": f"second:{step}"}, status=-9)
    machine.wipe()
    machine.run()
    assert (machine.store / "second.ckpt").read_text() == (
        machine.folder / "unbroken/second.ckpt"
    ).read_text()


def test_data_that_cannot_be_read_is_not_identified_and_a_word_is_no_folder(tmp_path):
    import torch

    data = torch.arange(4.0)
    halves = [torch.utils.data.Subset(data, range(start, start + 2)) for start in (0, 2)]
    assert len(set(map(identify, [data.bfloat16(), data.bfloat16() + 1, *halves])) - {""}) == 4
    assert identify(data.to_sparse()) == ""
    before = identify([["cd", str(tmp_path)]])
    (tmp_path / "new").touch()
    assert identify([["cd", str(tmp_path)]]) == before


def test_one_load_name_does_not_score_every_fold(program):
    toy = program("""
    for fold in "ab":
        with Run(ckpt_save_name=fold, epoch_size=1) as run:
            train(run, data=fold, val_loss=[1])
    """)
    assert "--mode eval" not in toy.run()
    assert "each fold would score 'a'" in toy.run("--mode", "eval", "--ckpt_load_name", "a", status=2)


def test_config_yaml_has_the_seed_that_the_run_followed_and_repeats_the_run(program):
    toy = program("""
    import torch

    torch.manual_seed(7)
    with Run(epoch_size=1) as run:
        run.resume(Mean(), data="none")
        for _ in run.epochs():
            run.epoch_done(val_loss=run.random("score").random())
    """)
    toy.run()
    path = toy.store / "checkpoint/config.yaml"
    toy.run("--config_path", path, "--ckpt_save_name", "again")
    assert "seed: 7" in path.read_text() and toy.rows("again") == toy.rows()
