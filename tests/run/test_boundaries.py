"""One function decides each save, and a checkpoint holds only the state at a boundary."""

import json

import pytest

from common.run.saving.policy import LONGEST_DELAY_STEPS, Boundary, Decision, Save, decide
from tests.helpers.launchers import run_two
from tests.helpers.support import Machine, wait_until

REPORT = "run.epoch_done(val_loss=np.inf if epoch + 1 == cfg.infinite_after else val_loss)"
STEP = "run.step_done(loss=np.mean(error**2))"
EVALUATION = "time.sleep(cfg.evaluation_pause)"
DIE = "\n        if 'DIE' in os.environ: time.sleep(0.5); os.kill(os.getpid(), 9)"


@pytest.mark.parametrize(
    ("at", "expected"),
    [
        (Boundary(), Decision(Save.NO)),
        (Boundary(is_save_due=True), Decision(Save.NOW)),
        (Boundary(is_stop_asked=True), Decision(Save.NOW, should_stop=True)),
        (Boundary(is_at_step_limit=True), Decision(Save.NOW, should_stop=True)),
        (Boundary(is_at_step_limit=True, has_steps_left=False), Decision(Save.NO)),
        (Boundary(is_save_due=True, has_steps_left=False), Decision(Save.NO)),
        (Boundary(has_steps_left=False, is_evaluation_quick=False), Decision(Save.SPARE)),
        (Boundary(has_steps_left=False, is_stop_asked=True), Decision(Save.SPARE)),
        (Boundary(is_save_due=True, is_position_known=False), Decision(Save.NO)),
        (Boundary(is_stop_asked=True, is_position_known=False), Decision(Save.NO, should_stop=True)),
        (Boundary(is_stop_asked=True, has_unused_gradients=True), Decision(Save.LATER)),
        (
            Boundary(is_save_due=True, has_unused_gradients=True, steps_delayed=LONGEST_DELAY_STEPS),
            Decision(Save.NOW),
        ),
        (Boundary(is_epoch_end=True), Decision(Save.NOW)),
        (Boundary(is_epoch_end=True, is_throttled=True), Decision(Save.SPARE)),
        (Boundary(is_epoch_end=True, is_throttled=True, is_stop_asked=True), Decision(Save.NOW, True)),
    ],
)
def test_the_decision(at, expected):
    assert decide(at) == expected


def unbroken_outcome(toy):
    other = Machine(toy.folder / "unbroken", toy.script, toy.flags)
    other.run()
    return other.outcome()


def last_weights(toy):
    return json.loads((toy.store / "checkpoint.ckpt").read_text())["w"]


def test_a_signal_in_an_evaluation_saves_nothing_that_followed_the_last_step(toy):
    halve = "model.w = model.w / 2; print('evaluating', flush=True)"
    toy.edit(EVALUATION, f"{halve}; [{EVALUATION} for _ in run.watch(range(100))]")
    job = toy.start("--evaluation_pause", 0.2)
    assert "evaluating\n" in job.stdout
    job.terminate()
    toy.end(job, status=143)
    assert (toy.result()["step"], toy.result()["epoch"]) == (10, 0)
    toy.wipe()
    toy.run()
    assert toy.outcome() == unbroken_outcome(toy)


def test_an_epochs_steps_are_safe_during_a_long_evaluation(toy, unbroken):
    job = toy.start("--evaluation_pause", 600)
    wait_until(lambda: any(toy.store.glob("checkpoint/checkpoints/*/manifest.json")))
    job.kill()
    toy.end(job, status=-9)
    toy.wipe()
    assert "from step 10, in epoch 1" in toy.run()
    assert toy.outcome() == unbroken


@pytest.mark.parametrize("afterwards", ["run.load_best(model)", "model.w = model.w * 0"])
def test_what_follows_a_break_never_reaches_the_checkpoint(toy, afterwards):
    toy.flags = ["--val_losses", "1,2,3"]
    other = Machine(toy.folder / "other", flags=toy.flags)
    other.run("--stop_after_steps", 20)
    toy.edit(REPORT, f"{REPORT}\n            if epoch == 1: break\n        {afterwards}")
    toy.run()
    assert toy.result()["status"] == "finished" and "warning" not in toy.result()
    assert toy.outcome() == other.outcome()


def test_a_kill_after_a_break_ends_where_the_unbroken_run_did(toy):
    toy.edit(REPORT, f"{REPORT}\n            if epoch == 1: break{DIE}")
    toy.run(env={"DIE": "1"}, status=-9)
    toy.wipe()
    toy.run()
    assert toy.result()["epoch"] == 2 and toy.outcome() == unbroken_outcome(toy)


@pytest.mark.parametrize("first", [{"env": {"DIE": "1"}, "status": -9}, {}])
def test_a_break_inside_an_epoch_at_a_step_that_is_saved(toy, first):
    toy.flags = ["--save_every_steps", 5]
    toy.edit(STEP, f"{STEP}\n                if run.record.step == 15: break")
    toy.edit(EVALUATION, f"if run.record.step == 15: break\n            {EVALUATION}")
    toy.edit(REPORT, f"{REPORT}\n        model.w = model.w * 0{DIE}")
    toy.run("--stop_after_steps", 15, **first)
    toy.wipe()
    toy.run()
    assert toy.result()["step"] == 15 and any(last_weights(toy))
    assert toy.outcome() == unbroken_outcome(toy)


def test_a_caught_error_is_an_early_end_with_a_way_on(toy, unbroken):
    toy.edit("            for indices in", "          try:\n            for indices in")
    toy.edit("time.sleep(cfg.pause)", "if run.record.step == int(os.environ['FAIL_AT']): raise MemoryError")
    toy.edit(REPORT, f"{REPORT}\n          except MemoryError: break")
    said = toy.run(env={"FAIL_AT": "14"})
    assert "has ended early" in said and "ended early, inside epoch 2" in toy.result()["warning"]
    advised = next(line for line in said.splitlines() if "-continued" in line).split()
    toy.run(*advised[-4:], env={"FAIL_AT": "-1"})
    assert toy.outcome("checkpoint-continued") == unbroken


@pytest.mark.parametrize(
    ("skipped", "saves_inside"),
    [
        ("run.index in (2, 3, 6)", True),
        ("run.index in (1, 5, 8)", True),  # the resumed job begins with a row that it skips
        ("run.index in (0, 2)", True),  # its first two steps take equally many
        ("run.index == 0", False),  # as a prefetcher does, it takes more rows for its first step
    ],
)
def test_a_loop_that_skips_rows_does_not_train_on_them_again(toy, skipped, saves_inside):
    toy.edit("time.sleep(cfg.pause)", f"if {skipped}: continue")
    said = toy.run("--signal_at", 11, status=143)
    assert ("only at the end of an epoch" in said) != saves_inside
    assert toy.result()["step"] == (11 if saves_inside else 9)
    toy.wipe()
    toy.run()
    assert toy.outcome() == unbroken_outcome(toy) and toy.result()["exact"]


def test_rows_that_a_prefetcher_holds_are_not_taken_for_skipped(toy, unbroken):
    pairs = "zip(*(lambda a, b: (a, chain(islice(b, 1, None), [0])))(*tee(rows)))"
    toy.edit("import json", "import json\nfrom itertools import chain, islice, tee")
    toy.edit("for indices in run.batches(", "rows = run.batches(")
    toy.edit("else len(x)):", f"else len(x))\n            for indices, _ in {pairs}:")
    toy.run("--stop_after_steps", 14)
    toy.wipe()
    assert "from step 20" in toy.run()
    assert toy.outcome() == unbroken


def test_a_state_may_write_subfolders_and_hidden_files(toy, unbroken):
    write = '(folder / "sub").mkdir(); (folder / ".metadata").touch(); (folder / "sub/rest.json")'
    toy.edit('(folder / "rest.json").write', f"{write}.write")
    toy.edit(
        'json.loads((folder / "rest.json")',
        '(folder / ".metadata").stat() and json.loads((folder / "sub/rest.json")',
    )
    toy.run("--stop_after_steps", 13)
    toy.wipe()
    toy.run()
    assert toy.outcome()[1] == unbroken[1]


def test_a_bug_in_a_writer_keeps_its_traceback(toy):
    toy.edit('(folder / "rest.json").write_text(json.dumps(rest))', "raise RuntimeError('a bug')")
    said = toy.start().communicate()[0]
    assert "Traceback" in said and "a bug" in said and "disk space" not in said


PER_RANK = """    def parts(self, rank):
        seen = json.dumps(self.seen)
        own = state.Part(lambda folder: (folder / "seen.json").write_text(seen), "deep/er", is_per_rank=True)
        return [own] if rank else [own, state.Part(self.capture())]

    def restore_rank(self, folder):
        self.seen = json.loads((folder / "deep/er/seen.json").read_text())

    def restore(self, folder):"""


def test_each_rank_gets_its_own_part_back(toy):
    toy.edit("    def restore(self, folder):", PER_RANK)
    toy.edit(STEP, f"model.w = run.group.gather(model.w).mean(0); model.velocity *= 0; {STEP}")
    run_two(toy, ["--stop_after_steps", 7], ["--stop_after_steps", 7])
    toy.wipe()
    run_two(toy)
    ranks = toy.checkpoints()[-1] / "ranks"
    first, second = (json.loads((ranks / f"{rank}/deep/er/seen.json").read_text()) for rank in (0, 1))
    assert sorted(first + second) == sorted([*range(40)] * 3)


def test_a_trainer_that_keeps_its_own_position_is_saved_inside_an_epoch(toy):
    toy.edit('    best_file = "best.ckpt"', '    best_file = "best.ckpt"\n    keeps_position = True')
    own_batches = "np.arange(40).reshape(10, 4)[len(model.seen) // 4 - 10 * epoch :]"
    toy.edit("run.batches(cfg.samples[epoch] if cfg.samples else len(x))", own_batches)
    toy.run("--save_every_steps", 4, "--die_at", 18, status=-9)
    toy.wipe()
    assert "from step 16" in toy.run()
    assert toy.result()["exact"] and toy.outcome() == unbroken_outcome(toy)


@pytest.mark.parametrize(("failure", "status"), [("raise SystemExit(3)", 3), ("raise SystemExit", 0)])
def test_a_failure_after_a_break_does_not_train_past_it(toy, failure, status):
    toy.edit(
        REPORT, f"{REPORT}\n            if epoch == 1: break\n        if 'FAIL' in os.environ: {failure}"
    )
    toy.run(env={"FAIL": "1"}, status=status)
    toy.wipe()
    toy.run()
    assert toy.result()["epoch"] == 2


def test_a_failure_inside_the_loop_keeps_the_epoch_before_it(toy):
    toy.edit(REPORT, f"{REPORT}\n            if epoch == 1: raise SystemExit(3)")
    toy.run(status=3)
    assert toy.trial().newest().record.epoch == 2


@pytest.mark.parametrize("step", [10, 20])
def test_a_script_that_needs_a_step_before_its_evaluation_still_gets_to_its_end(toy, unbroken, step):
    toy.edit(EVALUATION, "print(error); time.sleep(1.2 if cfg.signal_at else 0)")
    toy.run("--signal_at", step, status=143)
    assert "it goes on from the checkpoint before" in toy.start().communicate()[0]
    toy.wipe()
    toy.run()
    assert toy.outcome() == unbroken


def test_a_running_total_that_ranks_makes_a_resumed_epoch_inexact(toy):
    toy.edit("            for indices in", "            total = 0\n            for indices in")
    toy.edit(STEP, "run.step_done(loss=epoch + 1.0); total += epoch + 1.0")
    toy.edit(REPORT, "run.epoch_done(train_loss=total / 10)")
    toy.run("--stop_after_steps", 18)
    assert "train_loss may cover only the steps since the restart" in toy.run()
    assert [row["train_loss"] for row in toy.rows()] == [1, 0.4, 3] and not toy.result()["exact"]
