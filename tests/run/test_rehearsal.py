"""A job that is asked to stop takes a few more steps, so that the next start can check itself."""

import pytest

from tests.helpers.launchers import run_two
from tests.helpers.support import snapshot

STEP = "run.step_done(loss="
WRITES = """step = run.record.step + 1
                print(step, file=kept_open)
                with (run.output_dir / "appended.csv").open("a") as file:
                    print(step, file=file)
                (run.output_dir / "replaced.json").write_text(str(step))
                (run.output_dir / f"new-{step}.txt").touch()
                os.system(f"touch '{run.output_dir}/native-{step}.txt'")
                """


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


def test_two_ranks_rehearse_together_and_keep_their_own_states(toy):
    toy.edit(
        "    def capture(",
        "    def digests(self):\n        return {'the weights': str(self.w)}\n\n    def capture(",
    )
    run_two(toy, second=["--signal_at", 2], status=143)
    assert toy.result()["step"] == 2
    toy.wipe()
    assert "2 ranks has weights of its own" in toy.run(status=2)
    assert "3 repeated steps matched" in run_two(toy)[0]


def test_a_batch_that_is_drawn_ahead_is_caught_after_a_signal(toy):
    toy.edit("run.resume(model)", "run.resume(model); ahead = 0.0")
    toy.edit("time.sleep(cfg.pause)", "cfg.noise, ahead = ahead, np.random.normal()")
    toy.run("--signal_at", 14, status=143)
    assert "no longer exact: at step 15" in toy.run()
    assert toy.result()["exact"] is False and toy.result()["resumes"] == {"checked": 0, "unchecked": 0}


def test_those_steps_leave_what_a_kill_there_would(toy):
    toy.edit("run.resume(model)", 'run.resume(model); kept_open = (run.output_dir / "open.csv").open("a")')
    toy.edit(STEP, WRITES + STEP)
    toy.run("--signal_at", 4, status=143)
    for root in (toy.local, toy.store):
        found = snapshot(root)
        assert found["open.csv"].split() == found["appended.csv"].split() == b"1 2 3 4 5 6 7 8 9 10".split()
        assert found["replaced.json"] == b"10" and {"new-10.txt", "native-10.txt"} <= found.keys()
    assert toy.result()["step"] == 4


@pytest.mark.parametrize("trouble", ["time.sleep(3600)", "raise ValueError", "model.w[0] = np.nan"])
def test_trouble_in_those_steps_changes_nothing(toy, unbroken, trouble):
    toy.edit("time.sleep(cfg.pause)", f"if cfg.signal_at and run.record.step == 15: {trouble}")
    toy.run("--signal_at", 14, status=143)
    assert (toy.result()["status"], toy.result()["step"]) == ("stopped", 14)
    toy.run()
    assert toy.outcome() == unbroken


def test_a_break_in_those_steps_does_not_finish_the_run(toy):
    toy.edit("error**2))\n", "error**2))\n                if run.record.step == 17: return time.sleep(0)\n")
    toy.run("--signal_at", 14, status=143)
    assert (toy.result()["status"], toy.result()["step"]) == ("stopped", 14)
    toy.run()
    assert (toy.result()["status"], toy.result()["step"]) == ("finished", 17)


def test_a_step_that_hangs_on_one_of_two_ranks_still_ends_as_stopped(program):
    machine = program("""
    import time
    from common.run.machine.launch import find_launch
    from common.run.machine.ranks import join

    def write_report():
        time.sleep(3600)

    with Run(setup=lambda cfg: join(find_launch(cfg), cfg, "CPU")) as run:
        run.resume(mean := Mean())
        for number in run.steps(range(run.group.rank, 20, 2), total=10):
            if run.record.step == 4 and run.group.rank:
                write_report()
            run.step_done(loss=mean.step(run, number))
    """)
    machine.env["TERMINATE_AT"] = "3"
    run_two(machine, status=143)
    assert (machine.result()["status"], machine.result()["step"]) == ("stopped", 3)


def test_a_limit_that_the_script_counts_itself_is_noticed(toy):
    toy.edit("for indices in run.batches(", "for _, indices in zip(range(6), run.batches(")
    toy.edit("else len(x)):", "else len(x))):")
    toy.run("--signal_at", 3, status=143)
    assert "own limit on an epoch's steps" in toy.run() and toy.result()["exact"] is False


def test_a_loop_gets_its_true_index(toy):
    toy.edit("model.seen += indices.tolist()", "assert run.index == run.record.step % 10")
    toy.run("--stop_after_steps", 13)
    toy.run()
    assert toy.result()["step"] == 30
