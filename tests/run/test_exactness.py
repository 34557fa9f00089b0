"""A resume compares its repeated steps and its environment with the earlier job's."""

import os
import re

import pytest

from tests.harness.support import ROOT, Machine, runs

pytestmark = pytest.mark.xdist_group("forked")


@pytest.fixture
def forgetful(forked):
    return forked("machine", ROOT / "tests/programs/forgetful.py")


def resume_after_a_kill(machine, **env):
    machine.run(env={**env, "DIE_AT": "19"}, status=-9)
    machine.wipe()
    return machine.run(env=env)


def test_matching_steps_get_one_line(toy):
    toy.run("--die_at", 16, status=-9)
    toy.wipe()
    said = toy.run()
    assert said.count("Resume checked") == 1 and "5 repeated steps matched" in said
    assert "warning" not in said and toy.result()["exact"] is True
    assert toy.result()["resumes"] == {"checked": 1, "unchecked": 0}


def test_a_step_limit_leaves_nothing_to_check_and_the_job_says_so(toy):
    toy.run("--stop_after_steps", 15)
    said = toy.run()
    assert said.count("Resume unchecked") == 1 and "warning" not in said
    assert toy.result()["exact"] is True and toy.result()["resumes"] == {"checked": 0, "unchecked": 1}


def test_a_job_that_was_itself_resumed_there_is_no_evidence(toy):
    toy.run("--stop_after_steps", 12)
    toy.run("--die_at", 18, status=-9)
    assert "Resume unchecked" in toy.run()


def test_state_that_no_loss_depends_on_is_named_and_listed(program):
    machine = program("""
    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run))
        forgotten = 0
        for epoch in run.epochs():
            for indices in run.batches(40):
                toy.seen.append(forgotten := forgotten + 1)
                run.step_done(loss=toy.step(indices))
            run.epoch_done()
    """)
    machine.run("--signal_at", 14, status=143)
    reason = "the state differs in the file rest.json, although the batch and the losses matched"
    assert reason in machine.run() and reason in runs("list", machine.store)
    assert machine.result()["exact"] is False


def test_a_batch_that_differs_is_named_before_the_state(program):
    machine = program("""
    made = 0

    def augmented():
        global made
        for number in range(10):
            made += 1
            yield np.array(number + made if number > 5 else number)

    with Run(epoch_size=2) as run:
        run.resume(mean := Mean())
        for epoch in run.epochs():
            for number in run.iterate(augmented):
                run.step_done(loss=mean.step(run, number))
            run.epoch_done()
    """)
    machine.run(env={"TERMINATE_AT": "13"}, status=143)
    said = machine.run()
    assert "at step 17, the batch is not the one from before the restart" in said
    assert "data that keeps state from earlier epochs" in said and "given to State" not in said


def test_a_logged_value_alone_is_no_difference(program, unbroken):
    machine = program("""
    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run))
        smooth = 0
        for epoch in run.epochs():
            for indices in run.batches(40):
                loss = toy.step(indices)
                smooth = 0.9 * smooth + 0.1 * loss
                run.step_done(smooth_loss=smooth, loss=loss)
            run.epoch_done()
    """)
    machine.run("--signal_at", 14, status=143)
    assert "Only the logged smooth_loss differed" in machine.run()
    assert machine.result()["exact"] is True and machine.outcome()[0] == unbroken[0]


def test_a_date_in_a_states_file_is_no_difference(program):
    machine = program("""
    class Dated(Toy):
        def capture(self):
            write = super().capture()
            return lambda folder: (write(folder), (folder / "date").write_text(str(time.time())))

    with Run(settings(), setup) as run:
        run.resume(toy := Dated(run))
        toy.train()
    """)
    machine.run("--signal_at", 14, status=143)
    assert "Resume checked" in machine.run() and machine.result()["exact"] is True


def test_two_remembered_values_stay_apart(program):
    machine = program("""
    with Run() as run:
        print([run.remember([], 0, lambda: number) for number in (1, 2)])
        train(run)
    """)
    assert "[1, 2]" in machine.run("--stop_after_steps", 1)
    assert "[1, 2]" in machine.run()


@pytest.mark.parametrize("keep_best", [1, 3])
def test_a_fork_that_died_before_its_first_save_begins_where_it_began(toy, keep_best):
    toy.flags = ["--val_losses", "3,2,1,1,1,1", "--keep_best", keep_best, "--keep_last", 1]
    toy.run("--stop_after_steps", 10)
    fork = [
        "--ckpt_load_name",
        "checkpoint",
        "--resume_from",
        "best",
        "--ckpt_save_name",
        "fork",
        "--lr",
        0.02,
    ]
    toy.run(*fork, "--die_at", 12, status=-9)
    toy.run()
    toy.wipe()
    said = toy.run(*fork)
    assert ("from step 10: epoch 2" in said) == toy.result("fork")["exact"] == (keep_best == 3)


def test_a_job_that_dies_early_passes_the_losses_on(toy):
    toy.run("--die_at", 19, status=-9)
    toy.run("--save_every_steps", 1, "--die_at", 13, status=-9)
    toy.wipe()
    assert "6 repeated steps matched" in toy.run()


def test_a_run_loaded_under_another_name_is_checked_too(toy):
    toy.run("--ckpt_save_name", "prev", "--die_at", 16, status=-9)
    assert "5 repeated steps matched" in toy.run("--ckpt_load_name", "prev")


def test_a_setting_changed_on_purpose_is_no_alarm(toy):
    toy.run("--die_at", 16, status=-9)
    toy.run("--ckpt_load_name", "checkpoint", "--lr", 0.02, "--die_at", 26, status=-9)
    said = toy.run("--ckpt_load_name", "checkpoint", "--lr", 0.02)
    assert "Resume checked" in said and "warning" not in said and toy.result()["exact"] is True


@pytest.mark.parametrize(("forgotten", "step"), [("counter", 11), ("generator", 11)])
def test_forgotten_state_is_caught(forgetful, forgotten, step):
    said = resume_after_a_kill(forgetful, FORGET=forgotten)
    warning = re.search(rf"warning: .* at step {step}, loss is (\S+), but it was (\S+) before", said)
    assert warning and float(warning[1]) != float(warning[2]) and "not given to State" in said
    assert "although the batch matched" in said
    result = forgetful.result()
    assert (result["status"], result["exact"]) == ("finished", False)
    assert f"at step {step}" in result["inexact_reason"]


def test_rounding_noise_is_told_from_lost_state(forgetful, forked):
    said = resume_after_a_kill(forgetful, NOISY="1")
    assert "within the device's rounding noise" in said and "warning" not in said
    assert forgetful.result()["exact"] is True
    other = forked("other", forgetful.script)
    assert "no longer exact" in resume_after_a_kill(other, NOISY="1", FORGET="counter")


def test_one_loss_on_a_noisy_device_shows_no_update(forgetful):
    forgetful.run(env={"NOISY": "1", "DIE_AT": "12"}, status=-9)
    assert "none of them updated the weights" in forgetful.run(env={"NOISY": "1"})


def test_pytorch_gets_its_threads_back(forgetful):
    forgetful.run(env={"DIE_AT": "19"}, status=-9)
    said = forgetful.run(env={"THREADS": "2"})
    assert "threads is 1 as before the restart, not 2" in said and "8 repeated steps matched" in said
    assert forgetful.result()["exact"] is True


def test_another_core_count_is_named(tmp_path, all_cores):
    if len(all_cores) < 2:
        pytest.skip("this needs two cores")

    def on_cores(count):
        return {"preexec_fn": lambda: os.sched_setaffinity(0, all_cores[:count])}

    lenet = Machine(tmp_path, ROOT / "train_lenet_ms.py", ["--steps_per_call", 1, "--stop_after_steps", 1])
    lenet.run(**on_cores(2))
    said = lenet.run(**on_cores(1))
    assert "warning: this run is no longer exact: at step 1, threads was 2 and is now 1" in said
    assert lenet.result()["exact"] is False
    environment = lenet.trial().newest().record.exactness.environment
    assert environment.keys() >= {"python", "mindspore", "numpy", "device", "processor", "threads", "ranks"}


def test_another_version_is_named_and_the_run_stays_inexact(toy, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import numpy; numpy.__version__ = '0.1'")
    toy.run("--stop_after_steps", 5, env={"PYTHONPATH": f"{ROOT}:{tmp_path}"})
    assert "numpy was '0.1' and is now" in toy.run("--stop_after_steps", 10)
    toy.wipe()
    assert "warning" not in toy.run()
    assert toy.result()["exact"] is False and "at step 5, numpy was" in toy.result()["inexact_reason"]


def test_another_batch_size_is_not_exact(toy):
    toy.run("--stop_after_steps", 4)
    toy.run("--ckpt_load_name", "checkpoint", "--batch_size", 8)
    assert toy.result()["exact"] is False


@pytest.mark.parametrize("steps", [10, 13])
def test_another_sample_count_is_refused_with_a_way_on(toy, steps):
    toy.run("--stop_after_steps", steps)
    assert "had 40 samples and now has 36" in toy.run("--samples", "36,36,36", status=2)
    toy.run("--samples", "36,36,36", "--ckpt_load_name", "checkpoint", "--ckpt_save_name", "next")
    assert toy.result("next")["exact"] is (steps == 10)


def test_a_script_may_change_its_sample_count_between_epochs(toy):
    toy.flags = ["--samples", "20,32,40"]
    toy.run("--die_at", 7, status=-9)
    toy.run("--stop_after_steps", 8)
    toy.run()
    assert toy.result()["step"] == 23 and toy.result()["exact"] is True


def test_a_script_may_change_its_step_and_its_fingerprinted_data_at_the_very_resume(program):
    machine = program("""
    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run), data="forty points")
        for epoch in run.epochs():
            for indices in run.batches(40 - 8 * epoch, size=4 + epoch):
                run.step_done(loss=toy.step(indices))
            run.epoch_done()
    """)
    machine.run("--stop_after_steps", 10)
    assert "warning" not in machine.run() and machine.result()["exact"] is True
