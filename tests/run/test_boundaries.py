"""One function decides each save, and a checkpoint holds only the state at a boundary."""

import json

import pytest

from common.run.saving.policy import LONGEST_DELAY_STEPS, Boundary, Decision, Save, Then, decide
from tests.harness.launchers import run_two
from tests.harness.support import Machine, wait_until


@pytest.mark.parametrize(
    ("at", "expected"),
    [
        (Boundary(), Decision(Save.NO)),
        (Boundary(is_save_due=True), Decision(Save.NOW)),
        (Boundary(is_stop_asked=True), Decision(Save.NOW, Then.STOP)),
        (Boundary(is_at_step_limit=True), Decision(Save.NOW, Then.STOP)),
        (Boundary(is_at_step_limit=True, has_steps_left=False), Decision(Save.NO)),
        (Boundary(is_save_due=True, has_steps_left=False), Decision(Save.NO)),
        (Boundary(has_steps_left=False, is_evaluation_quick=False), Decision(Save.SPARE)),
        (Boundary(has_steps_left=False, is_stop_asked=True), Decision(Save.SPARE)),
        (Boundary(is_save_due=True, is_position_known=False), Decision(Save.NO)),
        (Boundary(is_stop_asked=True, is_position_known=False), Decision(Save.NO, Then.STOP)),
        (Boundary(is_stop_asked=True, has_unused_gradients=True), Decision(Save.NO)),
        (
            Boundary(is_save_due=True, has_unused_gradients=True, steps_delayed=LONGEST_DELAY_STEPS),
            Decision(Save.NOW),
        ),
        (Boundary(is_stop_asked=True, may_rehearse=True), Decision(Save.NOW, Then.REHEARSE)),
        (Boundary(is_at_step_limit=True, may_rehearse=True), Decision(Save.NOW, Then.STOP)),
        (Boundary(is_epoch_end=True), Decision(Save.NOW)),
        (Boundary(is_epoch_end=True, is_throttled=True), Decision(Save.SPARE)),
        (Boundary(is_epoch_end=True, is_throttled=True, is_stop_asked=True), Decision(Save.NOW, Then.STOP)),
    ],
)
def test_the_decision(at, expected):
    assert decide(at) == expected


def unbroken_outcome(machine):
    other = Machine(machine.folder / "unbroken", machine.script, machine.flags)
    other.run()
    return other.outcome()


def test_a_signal_in_an_evaluation_saves_nothing_that_followed_the_last_step(program):
    machine = program("""
    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run))
        for epoch in run.epochs():
            for indices in run.batches(40):
                run.step_done(loss=toy.step(indices))
            toy.w = toy.w / 2
            scores = [toy.evaluate() for _ in run.watch(range(100))]
            run.epoch_done(val_loss=scores[0])
    """)
    job = machine.start("--evaluation_pause", 0.2)
    assert "evaluating\n" in job.stdout
    job.terminate()
    machine.end(job, status=143)
    assert (machine.result()["step"], machine.result()["epoch"]) == (10, 0)
    machine.wipe()
    machine.run()
    assert machine.outcome() == unbroken_outcome(machine)


def test_an_epochs_steps_are_safe_during_a_long_evaluation(toy, unbroken):
    job = toy.start("--evaluation_pause", 600)
    wait_until(lambda: any(toy.store.glob("checkpoint/checkpoints/*/manifest.json")))
    job.kill()
    toy.end(job, status=-9)
    toy.wipe()
    assert "from step 10, in epoch 1" in toy.run()
    assert toy.outcome() == unbroken


BREAKS_AFTER_AN_EPOCH = """
with Run(settings(), setup) as run:
    run.resume(toy := Toy(run))
    for epoch in run.epochs():
        for indices in run.batches(40):
            run.step_done(loss=toy.step(indices))
        run.epoch_done(val_loss=toy.evaluate())
        if epoch == 1:
            break
    then = os.environ.get("THEN", "")
    if then == "load the best":
        run.load_best(toy)
    elif then == "change the weights":
        toy.w = toy.w * 0
    elif then == "die":
        time.sleep(0.5)
        os.kill(os.getpid(), 9)
    elif then.startswith("exit"):
        sys.exit(int(then[-1]))
"""


@pytest.mark.parametrize("then", ["load the best", "change the weights"])
def test_what_follows_a_break_never_reaches_the_checkpoint(program, tmp_path, then):
    machine, other = program(BREAKS_AFTER_AN_EPOCH), Machine(tmp_path / "other")
    other.run("--val_losses", "1,2,3", "--stop_after_steps", 20)
    machine.run("--val_losses", "1,2,3", env={"THEN": then})
    assert machine.result()["status"] == "finished" and "warning" not in machine.result()
    assert machine.outcome() == other.outcome()


@pytest.mark.parametrize(("then", "status"), [("die", -9), ("exit 3", 3), ("exit 0", 0)])
def test_an_end_after_a_break_does_not_train_past_it(program, then, status):
    machine = program(BREAKS_AFTER_AN_EPOCH)
    said = machine.run(env={"THEN": then}, status=status)
    assert ("leaves the run unfinished" in said) == (then == "exit 0")
    machine.wipe()
    machine.run()
    assert machine.result()["epoch"] == 2 and machine.outcome() == unbroken_outcome(machine)


@pytest.mark.parametrize("first", [{"env": {"DIE": "1"}, "status": -9}, {}])
def test_a_break_inside_an_epoch_at_a_step_that_is_saved(program, first):
    machine = program("""
    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run), data="forty points")
        for epoch in run.epochs():
            for indices in run.batches(40):
                run.step_done(loss=toy.step(indices))
                if run.record.step == 15:
                    break
            if run.record.step == 15:
                break
            run.epoch_done(val_loss=toy.evaluate())
        toy.w = toy.w * 0
        if "DIE" in os.environ:
            time.sleep(0.5)
            os.kill(os.getpid(), 9)
    """)
    machine.flags = ["--save_every_steps", 5]
    machine.run("--stop_after_steps", 15, **first)
    machine.wipe()
    machine.run()
    assert machine.result()["step"] == 15 and any(
        json.loads((machine.store / "checkpoint.ckpt").read_text())["w"]
    )
    assert machine.outcome() == unbroken_outcome(machine)


def test_a_caught_error_is_an_early_end_with_a_way_on(program, unbroken):
    machine = program("""
    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run))
        for epoch in run.epochs():
            try:
                for indices in run.batches(40):
                    if str(run.record.step) == os.environ.get("FAIL_AT"):
                        raise MemoryError
                    run.step_done(loss=toy.step(indices))
                run.epoch_done(val_loss=toy.evaluate())
            except MemoryError:
                break
    """)
    said = machine.run(env={"FAIL_AT": "14"})
    assert "has ended early" in said and "ended early, inside epoch 2" in machine.result()["warning"]
    advised = next(line for line in said.splitlines() if "-continued" in line).split()
    machine.run(*advised[-4:])
    assert machine.outcome("checkpoint-continued") == unbroken


def test_a_stop_that_the_script_swallows_is_raised_again(program, unbroken):
    machine = program("""
    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run))
        for epoch in run.epochs():
            for indices in run.batches(40):
                try:
                    run.step_done(loss=toy.step(indices))
                except:
                    print("skipping a bad batch")
            run.epoch_done(val_loss=toy.evaluate())
    """)
    machine.run("--signal_at", 1, status=143)
    assert (machine.result()["status"], machine.result()["step"]) == ("stopped", 1)
    machine.run()
    assert machine.outcome() == unbroken


@pytest.mark.parametrize(
    ("skipped", "saves_inside"),
    [
        ([2, 3, 6], True),
        ([1, 5, 8], True),  # the resumed job begins with a row that it skips
        ([0, 2], True),  # its first two steps take equally many
        ([0], False),  # as a prefetcher does, it takes more rows for its first step
    ],
)
def test_a_loop_that_skips_rows_does_not_train_on_them_again(program, skipped, saves_inside):
    machine = program(f"""
    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run))
        for epoch in run.epochs():
            for indices in run.batches(40):
                if run.index not in {skipped}:
                    run.step_done(loss=toy.step(indices))
            run.epoch_done(val_loss=toy.evaluate())
    """)
    said = machine.run("--signal_at", 11, status=143)
    assert ("only at the end of an epoch" in said) != saves_inside
    assert machine.result()["step"] == (11 if saves_inside else 9)
    machine.wipe()
    machine.run()
    assert machine.outcome() == unbroken_outcome(machine) and machine.result()["exact"]


def test_rows_that_a_prefetcher_holds_are_not_taken_for_skipped(program, unbroken):
    machine = program("""
    from itertools import tee, zip_longest

    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run))
        for epoch in run.epochs():
            rows, ahead = tee(run.batches(40))
            next(ahead)
            for indices, _ in zip_longest(rows, ahead):
                run.step_done(loss=toy.step(indices))
            run.epoch_done(val_loss=toy.evaluate())
    """)
    machine.run("--stop_after_steps", 14)
    machine.wipe()
    assert "from step 20" in machine.run()
    assert machine.outcome() == unbroken


def test_a_state_may_write_subfolders_and_hidden_files(program, unbroken):
    machine = program("""
    class Nested(Toy):
        def capture(self):
            write_plainly = super().capture()

            def write(folder):
                (folder / "sub").mkdir()
                (folder / ".metadata").touch()
                write_plainly(folder)
                write_plainly(folder / "sub")

            return write

        def restore(self, folder):
            assert (folder / ".metadata").exists()
            super().restore(folder / "sub")

    with Run(settings(), setup) as run:
        run.resume(toy := Nested(run))
        toy.train()
    """)
    machine.run("--stop_after_steps", 13)
    machine.wipe()
    machine.run()
    assert machine.outcome()[1] == unbroken[1]


def test_a_bug_in_a_writer_keeps_its_traceback(program):
    machine = program("""
    def write(folder):
        raise RuntimeError("a bug")

    with Run(settings(), setup) as run:
        toy = Toy(run)
        toy.capture = lambda: write
        run.resume(toy)
        toy.train()
    """)
    said = machine.start().communicate()[0]
    assert "Traceback" in said and "a bug" in said and "disk space" not in said


def test_each_rank_gets_its_own_part_back(program):
    machine = program("""
    from common.run.state import Part

    class PerRank(Toy):
        def step(self, indices):
            loss = super().step(indices)
            self.w, self.velocity = run.group.gather(self.w).mean(0), 0 * self.velocity
            return loss

        def parts(self, rank):
            seen = json.dumps(self.seen)
            own = Part(lambda folder: (folder / "seen.json").write_text(seen), "deep/er", is_per_rank=True)
            return [own] if rank else [own, Part(self.capture())]

        def restore_rank(self, folder):
            self.seen = json.loads((folder / "deep/er/seen.json").read_text())

    with Run(settings(), setup) as run:
        run.resume(toy := PerRank(run))
        toy.train()
    """)
    run_two(machine, ["--stop_after_steps", 7], ["--stop_after_steps", 7])
    machine.wipe()
    run_two(machine)
    ranks = machine.checkpoints()[-1] / "ranks"
    first, second = (json.loads((ranks / f"{rank}/deep/er/seen.json").read_text()) for rank in (0, 1))
    assert sorted(first + second) == sorted([*range(40)] * 3)


def test_a_trainer_that_keeps_its_own_position_is_saved_inside_an_epoch(program):
    machine = program("""
    with Run(settings(), setup) as run:
        toy = Toy(run)
        toy.keeps_position = True
        run.resume(toy)
        for epoch in run.epochs():
            for indices in np.arange(40).reshape(10, 4)[len(toy.seen) // 4 - 10 * epoch :]:
                run.step_done(loss=toy.step(indices))
            run.epoch_done(val_loss=toy.evaluate())
    """)
    machine.run("--save_every_steps", 4, "--die_at", 18, status=-9)
    machine.wipe()
    assert "from step 16" in machine.run()
    assert machine.result()["exact"] and machine.outcome() == unbroken_outcome(machine)


def test_a_script_that_ends_each_job_after_an_epoch_gets_to_its_end(program, unbroken):
    machine = program("""
    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run))
        for epoch in run.epochs():
            for indices in run.batches(40):
                run.step_done(loss=toy.step(indices))
            run.epoch_done(val_loss=toy.evaluate())
            run.wait_until_saved()
            sys.exit()
    """)
    for _ in range(3):
        machine.run()
        machine.wipe()
    assert machine.outcome() == unbroken and machine.trial().jobs()[0].state == "finished"


@pytest.mark.parametrize("step", [10, 20])
def test_a_script_that_needs_a_step_before_its_evaluation_still_gets_to_its_end(program, unbroken, step):
    machine = program("""
    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run))
        for epoch in run.epochs():
            for indices in run.batches(40):
                run.step_done(loss=(loss := toy.step(indices)))
            print(loss)
            run.epoch_done(val_loss=toy.evaluate())
    """)
    machine.run("--signal_at", step, "--evaluation_pause", 1.2, status=143)
    assert "it goes on from the checkpoint before" in machine.start().communicate()[0]
    machine.wipe()
    machine.run()
    assert machine.outcome() == unbroken


def test_a_running_total_that_ranks_makes_a_resumed_epoch_inexact(program):
    machine = program("""
    with Run(epoch_size=3) as run:
        run.resume(Mean())
        for epoch in run.epochs():
            total = 0
            for _ in run.iterate(range(10)):
                total += epoch + 1.0
                run.step_done(loss=epoch + 1.0)
            run.epoch_done(train_loss=total / 10)
    """)
    machine.run("--stop_after_steps", 18)
    assert "train_loss may cover only the steps since the restart" in machine.run()
    assert [row["train_loss"] for row in machine.rows()] == [1, 0.4, 3] and not machine.result()["exact"]


def test_a_script_that_needs_a_step_also_gets_past_the_last_batch_of_a_stream(program):
    machine = program("""
    with Run(epoch_size=2) as run:
        run.resume(mean := Mean())
        for epoch in run.epochs():
            for number in run.iterate(lambda: iter(range(4))):
                run.step_done(loss=(loss := mean.step(run, number)))
            run.epoch_done(last_loss=loss)
    """)
    machine.run("--stop_after_steps", 8)
    assert "it goes on from the checkpoint before" in machine.start().communicate()[0]
    machine.run()
    assert machine.outcome() == unbroken_outcome(machine)


def test_ranks_agree_if_only_one_doubts_its_position(program):
    machine = program("""
    with Run(setup=setup, epoch_size=1, batch_size=1) as run:
        run.resume(mean := Mean())
        for epoch in run.epochs():
            rows = run.batches(12)
            if run.group.rank:
                list(rows)  # so it reads them twice
            for row in rows:
                run.step_done(loss=mean.step(run, run.group.gather(row).sum()))
            run.epoch_done()
    """)
    machine.flags = ["--save_every_steps", 2]
    run_two(machine)
    assert machine.result()["step"] == 6 and len(machine.checkpoints()) == 1
