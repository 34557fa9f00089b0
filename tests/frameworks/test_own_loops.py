"""Users' own PyTorch programs, killed and resumed."""

import json

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from common.run.data.seeds import Seeds
from common.run.data.sources import source_of
from common.run.machine.ranks import Group
from tests.harness.launchers import run_two
from tests.harness.support import ROOT, Machine

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("forked")]

SCRIPT = ROOT / "tests/programs/own_loops.py"


@pytest.fixture
def pair(forked):
    """Two machines that run one program: the first unbroken, which it has done already."""

    def make(program):
        straight, broken = (
            forked(name, SCRIPT, ["--program", *program.split()]) for name in ("straight", "broken")
        )
        straight.run()
        return straight, broken

    return make


def kill_at(machine, *steps, flags=()):
    """All that the starts printed. Each saves every third step, and loses its disk."""
    said = ""
    for step in steps:
        said += machine.run("--save_every_steps", 3, *flags, env={"DIE_AT": str(step)}, status=-9)
        machine.wipe()
    return said


@pytest.mark.parametrize(
    "program",
    [
        "own_generator_and_persistent_workers",
        "wrapped_persistent_workers",
        "one_iterator_for_all_epochs",
        "one_iterator_for_all_epochs --variant",
        "rows_as_sampler --variant",
        "stream",
        "stream --variant",
        "stateful",
        "stateful --variant",
        "counted_in_steps",
        "counted_in_steps --variant",
        "accumulate",
        "accumulate_by_hand",
        "solver_that_carries_gradients_over",
        "unfreeze_and_decay_at_an_epochs_start",
        "unusual_state",
        "stateful_made_anew",
        "nested_scheduler_and_eval_mode",
        "two_optimizers",
        "own_position",
        "one_cycle_and_average",
    ],
)
def test_it_resumes_inside_an_epoch_and_at_its_end(pair, program):
    straight, broken = pair(program)
    said = kill_at(broken, 4, 8, 10, 17) + broken.run()
    assert broken.outcome() == straight.outcome()
    assert "from step 3," in said and "from step 9," in said and "warning" not in said


@pytest.mark.parametrize("program", ["shuffled", "weighted_and_ragged", "load"])
def test_the_worker_count_does_not_matter_and_finished_batches_are_not_loaded(pair, program):
    straight, broken = pair(program)
    kill_at(broken, 4, flags=["-j", 2])
    kill_at(broken, 16, flags=["-j", 1])
    (broken.folder / "loaded").unlink()
    assert "from step 15," in broken.run()
    assert broken.outcome() == straight.outcome()
    loaded, of_all = ((machine.folder / "loaded").read_text().split() for machine in (broken, straight))
    assert loaded == of_all[-(12 if program == "load" else 22) :]


def test_each_epoch_has_another_order_and_a_stream_goes_on(pair):
    for program, count in (("shuffled", 26), ("counted_in_steps", 24)):
        straight, _ = pair(program)
        loaded = (straight.folder / "loaded").read_text().split()
        assert len({tuple(loaded[start : start + count]) for start in range(0, 3 * count, count)}) == 3
        straight.folder.rename(straight.folder.with_name(program))


def test_a_loader_with_a_state_is_not_fast_forwarded(forked):
    for program, samples_read_again in (("stateful", 0), ("stream", 12)):
        machine = forked(program, SCRIPT, ["--program", program, "--epochs", 1])
        kill_at(machine, 4)
        (machine.folder / "loaded").unlink()
        machine.run()
        assert len((machine.folder / "loaded").read_text().split()) == 26 - 12 + samples_read_again


@pytest.mark.parametrize("program", ["no_iterate", "rows_as_sampler", "prefetched"])
def test_a_loop_with_an_unknown_position_saves_only_between_epochs(pair, program):
    straight, broken = pair(program)
    kill_at(broken, 11)
    broken.run(env={"TERMINATE_AT": "16"}, status=143) if program == "no_iterate" else kill_at(broken, 16)
    assert broken.trial().newest().record.epoch == 2
    said = broken.run("--save_every_steps", 1)
    assert said.count("warning") == 1 and "run.iterate(loader)" in said
    assert broken.outcome() == straight.outcome() and broken.result()["exact"]


def test_a_signal_to_the_loaders_workers_too_still_saves(pair):
    straight, broken = pair("shuffled")
    broken.run("-j", 2, env={"TERMINATE_AT": "9"}, status=143)
    assert broken.result()["step"] == 10
    broken.run()
    assert broken.outcome() == straight.outcome()


def test_nothing_is_saved_while_gradients_are_half_summed(forked):
    machine = forked("solver", SCRIPT, ["--program", "solver_that_carries_gradients_over"])
    machine.run("--save_every_steps", 1, "--stop_after_steps", 4, "--keep_last", 9)
    assert [each.record.step for each in machine.trial().checkpoints()] == [6, 3]


def test_data_that_cannot_be_repeated_says_so_even_after_a_clean_stop(forked):
    machine = forked("machine", SCRIPT, ["--program", "own_generator"])
    machine.run("--stop_after_steps", 3)
    assert "first batch is not the one" in machine.run() and machine.result()["exact"] is False


def test_a_last_group_that_a_count_has_missed_is_not_called_checked(forked):
    machine = forked("machine", SCRIPT, ["--program", "accumulate_by_hand", "--variant"])
    machine.run(env={"TERMINATE_AT": "2"}, status=143)
    assert "use run.index" in machine.run() and machine.result()["resumes"]["checked"] == 0


@pytest.mark.campaign
def test_a_distributed_sampler(tmp_path):
    straight, broken = (Machine(tmp_path / name, SCRIPT, ["--program", "distributed"]) for name in "ab")
    straight.env["OMP_NUM_THREADS"] = broken.env["OMP_NUM_THREADS"] = "1"
    run_two(straight)
    run_two(broken, *[["--stop_after_steps", 9]] * 2)
    broken.wipe()
    run_two(broken)
    assert broken.outcome() == straight.outcome()
    loaded = (straight.folder / "loaded").read_text().split()
    assert sorted(map(int, loaded)) == sorted(3 * list(range(26)))


@pytest.mark.campaign
def test_ranks_that_train_on_the_same_samples_are_refused_in_a_new_run(tmp_path):
    same, own, stored = (
        Machine(tmp_path / name, SCRIPT, ["--program", "no_distributed_sampler"]) for name in "abc"
    )
    assert "give the loader a DistributedSampler" in run_two(same, status=2)[0]
    assert not list(same.store.rglob("*.pth"))
    run_two(own, *[["--variant"]] * 2)
    stored.run("--stop_after_steps", 3)
    run_two(stored)
    assert own.result()["epoch"] == stored.result()["epoch"] == 3


@pytest.mark.parametrize(("rank", "expected"), [(0, [0, 2]), (1, [1, 3])])
def test_a_distributed_sampler_gets_each_epoch(rank, expected):
    def order(is_shuffled, epoch):
        sampler = DistributedSampler(range(40), 2, rank, shuffle=is_shuffled)
        loader = DataLoader(range(40), 2, sampler=sampler)
        return [
            batch.tolist() for batch in source_of(loader, Seeds({}, 1, Group(rank), print)).batches(epoch)
        ]

    assert order(False, 0)[0] == expected and order(True, 0) == order(True, 0) != order(True, 1)


def test_own_flags_are_part_of_the_command(forked):
    machine = forked("machine", SCRIPT, ["--program", "shuffled", "--epochs", 1])
    assert "there is no flag --ema-decy" in machine.run("--ema-decy", 0.5, status=2)
    machine.run("--ckpt-save-name=checkpoint")
    assert "ema_decay: 0.9" in (machine.store / "checkpoint/config.yaml").read_text()
    assert "ema_decay was 0.9 and is now 0.99" in machine.run("--ema-decay", 0.99, status=2)
    assert "already finished" in machine.run("-j", 1) and machine.result()["epoch"] == 1


def test_the_average_is_published_evaluated_and_trained_further_on_a_new_schedule(forked):
    machine = forked("machine", SCRIPT, ["--program", "one_cycle_and_average"])
    assert machine.run().count("the one with the lowest fid") == 1
    best = min(row["fid"] for row in machine.rows())
    published = torch.load(machine.store / "checkpoint/model_best.pth", weights_only=True)["state_dict"]
    assert published["2.bias"].sum().item() == best
    said = machine.run("--mode", "eval", "--ckpt_load_name", "checkpoint")
    assert json.loads(said.splitlines()[-1])["fid"] == best and machine.result()["step"] == 21
    machine.run("--ckpt_load_name", "checkpoint", "--epochs", 3)
    rows = machine.rows()
    assert [row["rate"] for row in rows[3:]] == [row["rate"] for row in rows[:3]]


def test_unusual_weights_are_loaded_for_evaluation(forked):
    machine = forked("machine", SCRIPT, ["--program", "unusual_state", "--epochs", 1])
    machine.run()
    assert "val_loss" in machine.run("--mode", "eval", "--ckpt_load_name", "checkpoint").splitlines()[-1]


def test_eval_never_trains(forked):
    machine = forked("machine", SCRIPT, ["--program", "no_iterate", "--epochs", 1])
    machine.run()
    assert "must not train" in machine.run("--mode", "eval", "--ckpt_load_name", "checkpoint", status=2)
    assert "no --mode export" in machine.run("--mode", "export", "--ckpt_load_name", "checkpoint", status=2)


def test_the_example_learns_and_resumes_on_other_workers(forked):
    script = ROOT / "examples/train_torch_loader.py"
    straight, broken = (forked(name, script, ["--epochs", 2]) for name in ("straight", "broken"))
    straight.run()
    assert straight.result()["best"]["val_error"] < 0.3
    broken.run("--stop_after_steps", 45)
    broken.wipe()
    broken.run("--workers", 1)
    assert broken.outcome() == straight.outcome()


def test_a_stop_at_the_very_step_of_a_break(pair):
    straight, broken = pair("breaks")
    broken.run("--stop_after_steps", 10)
    broken.run()
    assert broken.outcome() == straight.outcome() and broken.result()["step"] == 10


@pytest.mark.parametrize(
    ("program", "workers", "reason"),
    [("shuffled_in_place", 0, "first batch"), ("stream", 1, "had 0 workers")],
)
def test_another_order_is_noticed(forked, program, workers, reason):
    machine = forked("machine", SCRIPT, ["--program", program])
    machine.run("--stop_after_steps", 9)
    assert reason in machine.run("-j", workers) and machine.result()["exact"] is False
