"""Lightning programs under real signals, each restart on an empty disk."""

import json
import sys
import zipfile

import pytest

from tests.harness.support import ROOT, ForkedMachine, Machine, flip_a_bit, runs, start_fork_server
from tools.check_resume import check

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("lightning kills")]
SCRIPT = ROOT / "tests/programs/lightning_habits.py"


@pytest.fixture(scope="module")
def server():
    with start_fork_server("lightning.pytorch", "pytorch_lightning", "torchmetrics") as started:
        yield started


@pytest.fixture
def machine(server, tmp_path):
    def make(name, habit="", **env):
        made = Machine(tmp_path / name, SCRIPT) if "two_ranks" in habit else None
        made = made or ForkedMachine(server, tmp_path / name, SCRIPT)
        made.places = ["--train_url", made.store]
        made.local = made.folder / "disk"
        made.env |= {"HABIT": habit, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **env}
        return made

    return make


def ending(said):
    return json.loads(next(line for line in reversed(said.splitlines()) if line.startswith("{")))


def stop(machine, how, at, every=0):
    status = {"TERMINATE_AT": 143, "DIE_AT": -9}[how]
    said = machine.run("--save_every_steps", every, env={how: str(at)}, status=status)
    machine.wipe()
    return said


def assert_resumes(
    machine, habit, stops=(("TERMINATE_AT", 3), ("DIE_AT", 13, 2), ("TERMINATE_AT", 7)), **env
):
    straight, broken = machine("straight", habit, **env), machine("broken", habit, **env)
    expected = ending(straight.run())
    said = "".join(stop(broken, *each) for each in stops) + broken.run()
    assert ending(said) == expected and "warning:" not in said, said
    assert broken.rows() == straight.rows() and broken.result()["exact"]
    broken.wipe()
    assert ending(broken.run()) == expected  # a restart of the finished run
    return broken


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_fit_resumes_inside_an_epoch_and_checks_itself(machine, package):
    broken = assert_resumes(machine, "", PACKAGE=package)
    assert broken.result()["resumes"]["checked"] >= 2
    assert "finished" in runs("list", broken.store)


@pytest.mark.parametrize(
    "habit",
    [
        "accumulation by_step",
        "often_validated early_stopping",
        "max_steps by_step often_validated",
        "manual",
        "own_hooks",
        "workers limited no_path",
        "stream",
        pytest.param("stream workers limited", marks=pytest.mark.long),
        pytest.param("stateful", marks=pytest.mark.long),
        pytest.param("two_loaders", marks=pytest.mark.long),
        pytest.param("reload", marks=pytest.mark.long),
        "swa",
        pytest.param("swa no_norm", marks=pytest.mark.long),
        pytest.param("ema bfloat16", marks=pytest.mark.long),
        pytest.param("finetuning growing_batches", marks=pytest.mark.long),
        pytest.param("lr_find", marks=pytest.mark.long),
        pytest.param("lr_finder", marks=pytest.mark.long),
    ],
)
def test_ordinary_programs_resume_exactly(machine, habit):
    stops = [("TERMINATE_AT", 3), ("DIE_AT", 13, 2), ("TERMINATE_AT", 7)]
    if "early_stopping" in habit:
        stops = [("TERMINATE_AT", 3), ("DIE_AT", 4, 2)]
    if habit == "lr_find":  # the search has callbacks of its own
        stops = stops[:2]
    assert_resumes(machine, habit, stops)


def test_a_stop_at_every_step_of_an_epoch(machine):
    straight, broken = (machine(name, "often_validated", EPOCHS="2") for name in ("straight", "broken"))
    for _ in range(12):
        assert "Stopped and saved" in broken.run("--stop_after_steps", 1)
        broken.wipe()
    assert ending(broken.run()) == ending(straight.run())


def test_a_second_fit_is_a_run_of_its_own(machine):
    straight, broken = (machine(name, "second_fit") for name in ("straight", "broken"))
    for each in [("TERMINATE_AT", 3), ("TERMINATE_AT", 42), ("DIE_AT", 9, 2)]:
        stop(broken, *each)
    said = broken.run()
    assert "Continuing 'checkpoint-fit-2' from step 12" in said and ending(said) == ending(straight.run())


def test_two_ranks(machine):
    assert_resumes(machine, "two_ranks workers", [("TERMINATE_AT", 3), ("DIE_AT", 13, 2)])


def test_a_plateau_is_not_trained_again(machine):
    broken = machine("broken", EPOCHS="9", LR="0")
    stop(broken, "DIE_AT", 85, 4)
    assert "from step 84, in epoch 9" in broken.run()


def test_another_learning_rate_is_another_command(machine):
    broken = machine("broken")
    stop(broken, "TERMINATE_AT", 3)
    said = broken.run(env={"LR": "0.1"}, status=2)
    assert "hparams.lr was 0.01 and is now 0.1" in said and "free=['lr']" in said
    assert "--ckpt_load_name" not in said and "from step 3" in broken.run()


def test_more_epochs_go_on_from_the_end(machine):
    short = machine("short", EPOCHS="2")
    short.run()
    short.wipe()
    said = short.run(env={"EPOCHS": "4", "TERMINATE_AT": "3"}, status=143)
    assert "from step 20" in said
    assert ending(short.run(env={"EPOCHS": "4"})) == ending(machine("straight").run())


def test_a_save_inside_an_epoch_leaves_the_archive_alone(machine):
    broken = machine("broken")
    stop(broken, "TERMINATE_AT", 12)
    before = (broken.store / "logs.zip").stat().st_mtime_ns
    assert "from step 12" in stop(broken, "TERMINATE_AT", 4, 1)
    assert (broken.store / "logs.zip").stat().st_mtime_ns == before


def test_damaged_files_cost_only_what_they_held(machine):
    broken, expected = machine("broken"), ending(machine("straight").run())
    stop(broken, "TERMINATE_AT", 14)
    flip_a_bit(broken.checkpoints()[-1] / "weights.ckpt")
    (broken.store / "logs.zip").write_bytes(b"cut")
    said = broken.run()
    assert "from step 10" in said and ending(said)["weights"] == expected["weights"]
    assert "leaves the ranking" not in said  # the run has its own copy of the best
    assert ending(said)["rows"] == expected["rows"] and zipfile.is_zipfile(broken.store / "logs.zip")
    assert [path.read_bytes() for path in broken.store.glob("logs.damaged-*")] == [b"cut"]


def test_a_flag_that_it_cannot_use_is_refused(machine):
    assert "no use for --lr" in machine("machine").run("--lr", 1, status=2)


@pytest.mark.campaign
def test_the_example_passes_the_checker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert check([sys.executable, str(ROOT / "examples/train_lightning.py")], tmp_path, kills=1) == ""
