"""A job that is asked to stop takes a few more steps, so that the next start can check itself."""

import pytest

from tests.harness.launchers import run_two
from tests.harness.support import snapshot


@pytest.mark.parametrize("step", [1, 14, 20, 29])
def test_a_signal_at_any_step_is_checked(toy, unbroken, step):
    said = toy.run("--signal_at", step, status=143)
    assert toy.result()["step"] == step and f"epoch {step // 10 + 1}/3" not in said
    toy.wipe()
    said = toy.run()
    assert toy.outcome() == unbroken and toy.result()["exact"] is True
    assert "matched the losses and the state" in said
    assert toy.result()["resumes"] == {"checked": 1, "unchecked": 0}


def test_the_time_limit_is_checked(toy, unbroken):
    toy.run("--pause", 0.3, "--max_minutes", 0.17)
    assert "Resume checked" in toy.run() and toy.outcome() == unbroken


def test_two_ranks_rehearse_together_and_keep_their_own_states(program):
    machine = program("""
    with Run(settings(), setup) as run:
        toy = Toy(run)
        toy.digests = lambda: {"the weights": str(toy.w)}
        run.resume(toy)
        toy.train()
    """)
    run_two(machine, second=["--signal_at", 2], status=143)
    assert machine.result()["step"] == 2
    machine.wipe()
    assert "2 ranks has weights of its own" in machine.run(status=2)
    assert "3 repeated steps matched" in run_two(machine)[0]


def test_a_number_that_is_drawn_ahead_is_caught_after_a_signal(program):
    machine = program("""
    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run))
        ahead = 0.0
        for epoch in run.epochs():
            for indices in run.batches(40):
                noise, ahead = ahead, np.random.normal()
                run.step_done(loss=toy.step(indices, noise))
            run.epoch_done()
    """)
    machine.run("--signal_at", 14, status=143)
    assert "no longer exact: at step 15" in machine.run()
    assert machine.result()["exact"] is False and machine.result()["resumes"] == {
        "checked": 0,
        "unchecked": 0,
    }


def test_those_steps_leave_what_a_kill_there_would(program):
    machine = program("""
    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run))
        kept_open = (run.output_dir / "open.csv").open("a")
        for epoch in run.epochs():
            for step, indices in enumerate(run.batches(40), 1):
                print(step, file=kept_open)
                with (run.output_dir / "appended.csv").open("a") as file:
                    print(step, file=file)
                (run.output_dir / "replaced.json").write_text(str(step))
                (run.output_dir / f"new-{step}.txt").touch()
                os.system(f"touch '{run.output_dir}/native-{step}.txt'")
                run.step_done(loss=toy.step(indices))
            run.epoch_done()
    """)
    machine.run("--signal_at", 4, status=143)
    for root in (machine.local, machine.store):
        found = snapshot(root)
        assert found["open.csv"].split() == found["appended.csv"].split() == b"1 2 3 4 5 6 7 8 9 10".split()
        assert found["replaced.json"] == b"10" and {"new-10.txt", "native-10.txt"} <= found.keys()
    assert machine.result()["step"] == 4


@pytest.mark.parametrize("trouble", ["hang", "error", "divergence"])
def test_trouble_in_those_steps_changes_nothing(program, unbroken, trouble):
    machine = program("""
    class Troubled(Toy):
        def step(self, indices):
            trouble = os.environ.get("TROUBLE") if run.record.step == 15 else ""
            if trouble == "hang":
                time.sleep(3600)
            if trouble == "error":
                raise ValueError
            if trouble == "divergence":
                self.w[0] = np.nan
            return super().step(indices)

    with Run(settings(), setup) as run:
        run.resume(toy := Troubled(run))
        toy.train()
    """)
    machine.make_odd(WATCHDOG={"IDLE_STOP_SECONDS": 2})
    machine.run("--signal_at", 14, env={"TROUBLE": trouble}, status=143)
    assert (machine.result()["status"], machine.result()["step"]) == ("stopped", 14)
    machine.run()
    assert machine.outcome() == unbroken


def test_a_break_in_those_steps_does_not_finish_the_run(program):
    machine = program("""
    def train_17_steps(run, toy):
        for epoch in run.epochs():
            for indices in run.batches(40):
                run.step_done(loss=toy.step(indices))
                if run.record.step == 17:
                    return
            run.epoch_done()

    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run))
        train_17_steps(run, toy)
    """)
    machine.run("--signal_at", 14, status=143)
    assert (machine.result()["status"], machine.result()["step"]) == ("stopped", 14)
    machine.run()
    assert (machine.result()["status"], machine.result()["step"]) == ("finished", 17)


def test_a_step_that_hangs_on_one_of_two_ranks_still_ends_as_stopped(program):
    machine = program("""
    def write_report():
        time.sleep(3600)

    with Run(setup=setup) as run:
        run.resume(mean := Mean())
        for number in run.steps(range(run.group.rank, 20, 2), total=10):
            if run.record.step == 4 and run.group.rank:
                write_report()
            run.step_done(loss=mean.step(run, number))
    """)
    machine.env["TERMINATE_AT"] = "3"
    run_two(machine, status=143)
    assert (machine.result()["status"], machine.result()["step"]) == ("stopped", 3)


def test_a_resumed_epoch_that_the_script_cuts_short_is_not_called_checked(program):
    machine = program("""
    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run))
        for epoch in run.epochs():
            for _, indices in zip(range(6), run.batches(40)):
                run.step_done(loss=toy.step(indices))
            run.epoch_done()
    """)
    machine.run("--signal_at", 3, status=143)
    assert "use run.index" in machine.run() and machine.result()["resumes"] == {"checked": 0, "unchecked": 1}


def test_a_loop_gets_its_true_index(program):
    machine = program("""
    with Run(epoch_size=3) as run:
        run.resume(Mean())
        for epoch in run.epochs():
            for _ in run.batches(40, 4):
                assert run.index == run.record.step % 10
                run.step_done()
            run.epoch_done()
    """)
    machine.run("--stop_after_steps", 13)
    machine.run()
    assert machine.result()["step"] == 30
