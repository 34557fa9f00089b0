"""Every warning saves, whoever has started the job."""

import signal
import sys

import pytest
import torch

from common.frameworks import torch as backend
from common.frameworks.torch import devices
from common.run import Run
from common.run.machine import launch
from common.settings import Settings
from tests.harness.launchers import ending_of, run_two
from tests.harness.support import ROOT, Machine

pytestmark = pytest.mark.xdist_group("forked")
SCRIPT = ROOT / "tests/programs/launched.py"


def test_each_signal_to_the_whole_group_saves_beside_a_loaders_workers(forked):
    straight, broken = forked("straight", SCRIPT), forked("broken", SCRIPT)
    for name, step in (("SIGTERM", 18), ("SIGUSR1", 35), ("SIGHUP", 37)):
        said = broken.run(env={"WARN": f"{name} {step}"}, status=128 + getattr(signal, name))
        assert broken.result()["step"] == step, said
        broken.wipe()
    assert ending_of(broken.run()) == ending_of(straight.run())


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGHUP"])
def test_a_signal_that_the_script_handles_or_ignores_is_left_alone(forked, name):
    said = forked("machine", SCRIPT).run("--habit=ignoring", env={"WARN": f"{name} 3"})
    assert "Finished" in said and ("the script's handler" in said) == (name == "SIGUSR1")


def test_torchrun_gets_time_for_the_last_upload(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("os.execv", lambda _, words: sys.exit(words))
    with pytest.raises(SystemExit) as ending:
        backend._become_torchrun(launch.Launch(), 2)
    assert int(backend.os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) >= 300
    assert not [word for word in ending.value.code if "shutdown" in word]  # PyTorch 2.1 has no such flag


def test_only_the_tasks_of_one_step_are_ranks(monkeypatch):
    for name, value in {"SLURM_NTASKS": 4, "SLURM_PROCID": 1, "SLURM_JOB_ID": 7}.items():
        monkeypatch.setenv(name, str(value))
    assert launch.find_launch(Settings()).size == 1  # the job script itself
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "1")
    assert launch.find_launch(Settings())[:3] == ("srun", 1, 4)
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "2")
    with pytest.raises(launch.UserError, match="set MASTER_ADDR"):
        launch.find_launch(Settings())


@pytest.mark.campaign
def test_ranks_under_mp_spawn_with_a_forward_before_each_boundary(tmp_path):
    def start(name, meeting, *flags):
        machine = Machine(tmp_path / name, SCRIPT, ["--sharded=true", "--save_every_steps=3", *flags])
        machine.wipe()
        return machine.run(env={"MEETING": str(tmp_path / meeting), "GLOO_SOCKET_IFNAME": "lo"})

    assert "Ranks: 2" in start("broken", "first", "--stop_after_steps=5")
    assert ending_of(start("broken", "second")) == ending_of(start("straight", "third"))


@pytest.mark.long
def test_tensor_parallel_is_refused(tmp_path):
    said = run_two(Machine(tmp_path, SCRIPT, ["--habit=tensor_parallel"]), status=2)
    assert "use fully_shard alone" in said[0] and "step 1" not in said[0]


def test_numbers_that_a_batch_draws_on_a_device_are_seeded(tmp_path, monkeypatch):
    """A generator on the CPU stands in for the device's."""
    on_device = torch.Generator()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", on_device.manual_seed)

    def batches(name, **settings):
        seen = []
        with Run(Settings(output_dir=str(tmp_path / name), epoch_size=1, **settings)) as run:
            run.resume(backend.State(torch.nn.Linear(1, 1)))
            for _ in run.epochs():
                for batch in run.iterate(lambda: (torch.rand(1, generator=on_device) for _ in range(6))):
                    seen.append((batch.item(), torch.rand(3, generator=on_device).tolist()))
                    run.step_done()
                run.epoch_done()
        return seen

    seen = batches("broken", stop_after_steps=3) + batches("broken")
    assert seen == batches("straight") and len(set(map(str, seen))) == 6


def test_offloaded_shards_count_for_the_device_of_their_mesh(monkeypatch):
    monkeypatch.setattr(devices, "name_of", lambda device: device.type)
    net = torch.nn.Linear(1, 1, bias=False)
    net.weight.device_mesh = type("Mesh", (), {"device_type": "cuda"})
    assert devices.environment_of(net)["device"] == "cuda"


def test_pinned_memory_wastes_at_most_a_gigabyte():
    host = devices.HostCopies()
    assert [host._may_pin(2**29 + 1) for _ in range(3)] == [True, True, False] and host._may_pin(2**31)


@pytest.mark.parametrize(
    ("is_deterministic", "words"), [(False, "--deterministic true"), (True, "same bits")]
)
def test_a_job_on_an_accelerator_says_whether_its_bits_repeat(tmp_path, capsys, is_deterministic, words):
    state = backend.State(torch.nn.Linear(1, 1))
    state.environment = lambda: {"device": "A100", "deterministic": is_deterministic}
    with Run(Settings(output_dir=str(tmp_path))) as run:
        run.resume(state)
        assert words in capsys.readouterr().out
