"""The cards that the platforms hand out. Each stand-in behaves as its maker's source does."""

import json
import sys
import textwrap
from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
import torch

import train_lenet_ms
from common.frameworks import mindspore as ms_backend
from common.frameworks import torch as torch_backend
from common.frameworks.mindspore import devices as mindspore_devices
from common.frameworks.torch import devices as torch_devices
from common.run import Run
from common.run.machine import launch
from common.settings import Settings
from common.solver import Solver
from tests.doubles.cards.plug_in import NpuScaler
from tests.harness.launchers import run_two
from tests.harness.platforms import on_qizhi
from tests.harness.support import ROOT, Machine, free_port

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("cards")]
needs_cpu_scaler = pytest.mark.skipif(
    not hasattr(torch.amp, "GradScaler"), reason="this PyTorch scales losses only on a GPU"
)

IMPORTS = """
import argparse, torch
from common.frameworks import torch as backend
from common.frameworks.torch import devices
from common.run import Run
from common.settings import Settings
from common.solver import Solver
from tests.doubles.cards import plug_in
"""


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("common.run.progress.plots.optional", lambda module, output: None)
    ms.set_context(mode=ms.GRAPH_MODE)


@pytest.fixture
def script(forked, tmp_path):
    """Makes a machine that runs this PyTorch code."""

    def make(code):
        (tmp_path / "mine.py").write_text(IMPORTS + textwrap.dedent(code))
        return forked("machine", tmp_path / "mine.py")

    return make


def train(folder, state, step, steps, leaves=False, **settings):
    with Run(Settings(output_dir=str(folder), epoch_size=1, batch_size=1, **settings)) as run:
        run.resume(state)
        for _ in run.epochs():
            for _ in run.batches(steps):
                run.step_done(loss=step(run.record.step + 1))
            if leaves:
                break
            run.epoch_done()
    return json.loads((folder / "checkpoint/result.json").read_text())


# ---- Overflows ----


def test_ranks_agree_about_an_overflow_that_only_one_card_sees(tmp_path):
    machine = Machine(tmp_path, ROOT / "tools/platform_probe.py")
    machine.launcher = [sys.executable, ROOT / "tests/doubles/cards/ascend_910a.py"]
    task = {"framework": "mindspore", "is_killed": False, "facts": str(tmp_path / "facts")}
    machine.env |= {"PROBE": json.dumps(task), "RANK_SIZE": "2", "MASTER_PORT": str(free_port())}
    said = [machine.end(rank) for rank in [machine.start(env={"RANK_ID": rank}) for rank in "01"]]
    first, second = json.loads((tmp_path / "facts").read_text())["weights"]
    assert first == second and machine.result()["skipped_steps"] == 1
    assert "skipped 1 of these steps" in said[0]


class Root(ms.nn.Cell):
    """At 0 it is finite, and its gradient is not."""

    def __init__(self):
        super().__init__()
        self.weight = ms.Parameter(ms.Tensor([1.0], ms.float32), "weight")

    def construct(self, x):
        return ms.ops.sqrt(self.weight * x).sum()


def with_mindspore(is_bad):
    net, scale = Root(), ms_backend.LossScale()
    optimizer = ms.nn.SGD(net.trainable_params(), 0.001)
    step = ms_backend.TrainStep(net, optimizer, scale)
    state = ms_backend.State(net, optimizer, scale)
    return state, lambda number: step.take(0.001, np.float32([not is_bad(number)]))


def with_torch(is_bad):
    net, scaler = torch.nn.PReLU(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(net.parameters(), 0.0001)

    def step(number):
        loss = (net.weight * (not is_bad(number))).sqrt().sum()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    return torch_backend.State(net, optimizer, scaler), step


both_frameworks = pytest.mark.parametrize(
    "make", [with_mindspore, pytest.param(with_torch, marks=needs_cpu_scaler)]
)


@both_frameworks
def test_skipped_steps_are_counted_across_a_restart(tmp_path, make):
    def is_bad(number):
        return number in (1, 4, 5, 8)

    assert train(tmp_path, *make(is_bad), 8, stop_after_steps=6)["skipped_steps"] == 3
    result = train(tmp_path, *make(is_bad), 8)
    assert (result["status"], result["skipped_steps"], result["exact"]) == ("finished", 4, True)


@both_frameworks
@pytest.mark.parametrize(("steps", "leaves", "skipped"), [(200, False, 51), (5, False, 5), (5, True, 5)])
def test_a_run_in_which_no_step_lands_fails(tmp_path, capsys, make, steps, leaves, skipped):
    with pytest.raises(SystemExit, match="1"):
        train(tmp_path, *make(lambda number: True), steps, leaves)
    said = "".join(capsys.readouterr())
    assert f"the last {skipped} steps were all skipped" in said and "Finished" not in said
    with pytest.raises(SystemExit, match="1"):  # a restart does not take it for finished
        train(tmp_path, *make(lambda number: True), steps, leaves)


def test_the_skips_of_mindspores_own_loss_scale_are_counted(tmp_path, capsys):
    class AlwaysOverflows(Root):
        """It returns what nn.TrainOneStepWithLossScaleCell does, which cannot run on a CPU."""

        def construct(self, x):
            return (self.weight * x).sum(), x.sum() > 0, self.weight * 1024

    net, data = AlwaysOverflows(), ms.dataset.NumpySlicesDataset(np.ones((4, 1), np.float32))
    with pytest.raises(SystemExit, match="1"), Run(Settings(output_dir=str(tmp_path), epoch_size=1)) as run:
        resumable = ms_backend.Resumable(run, net)
        ms.Model(net).train(train_dataset=resumable.batches(data), callbacks=[resumable], **resumable.epochs)
    assert "the last 4 steps were all skipped" in capsys.readouterr().err


def test_lenet_can_train_without_mixed_precision(tmp_path, monkeypatch):
    monkeypatch.setattr(mindspore_devices, "is_accelerator", lambda: True)
    monkeypatch.setattr(ms_backend, "device", lambda: "Ascend")
    machine = Machine(tmp_path)
    train_lenet_ms.main([*map(str, machine.places), "--mix_precision=false", "--stop_after_steps=1"])
    assert "loss_scale" not in ms_backend.read(machine.checkpoints()[-1] / "optimizer.ckpt")


# ---- Finding the card ----


@pytest.mark.parametrize("as_of_2_1", [False, True])
def test_pytorch_takes_the_card_of_any_plug_in(script, as_of_2_1):
    machine = script(f"""
        if {as_of_2_1}:
            vars(torch).pop("accelerator", None)
        calls = plug_in.install("torch_mlu", "mlu", "MLU370")
        with Run(setup=backend.setup) as run:
            own = backend.device(run.cfg)
            backend.State(torch.nn.Linear(1, 1)).seed(__import__("numpy").random.default_rng())
            print(calls, devices.backend_of(own), devices.low_precision(own), type(devices.grad_scaler(own)))
    """)
    said = machine.run(env={"LOCAL_RANK": "1"})
    assert "Device: MLU370" in said and "['mlu:1', 'seeded'] mlu_ccl torch.float16" in said
    assert "NpuScaler" in said
    assert "PyTorch finds none" in machine.run("--device_target", "Ascend", status=2)


@pytest.mark.skipif(not hasattr(torch, "accelerator"), reason="this PyTorch has no generic interface")
def test_pytorch_takes_a_card_that_we_have_never_heard_of(script):
    machine = script("""
        plug_in.register("newcard", "New 1", [])
        with Run(setup=backend.setup):
            pass
    """)
    assert "Device: New 1" in machine.run()
    assert "Device: CPU" in machine.run("--device_target", "CPU")


@pytest.mark.parametrize("as_of_2_1", [False, True])
def test_an_npu_that_poses_as_cuda(script, as_of_2_1):
    machine = script(f"""
        if {as_of_2_1}:
            vars(torch).pop("accelerator", None)
        calls = plug_in.install("torch_npu", "npu", "Ascend910A")
        import torch_npu
        plug_in.pose_as_cuda()
        with Run(setup=backend.setup) as run:
            solver = Solver(plug_in.Network(), "cuda", amp=True)
            print(calls, backend.to_device(plug_in.Network(), run.cfg).place, solver.device, solver.dtype)
            devices.HostCopies().copy("key", torch.ones(1))  # pinning it would fail
    """)
    said = machine.run("--device_target", "Ascend")
    assert "['npu:0', {'jit_compile': False}] npu:0 npu torch.float16" in said


def test_a_qizhi_job_that_finds_no_card_fails(toy, moxing):
    on_qizhi(toy, "MOUNT", moxing)
    toy.flags = ["--data_url", "sample", "--epoch_size", 1]
    assert "given an accelerator, but would run on the CPU" in toy.run("--device_target", "auto", status=2)
    assert "Finished" in toy.run("--device_target", "CPU")


# ---- Flags without setup, and idle cards ----


def test_deterministic_works_without_setup(script):
    machine = script("""
        with Run() as run:
            print("at first", torch.are_deterministic_algorithms_enabled())
            torch.backends.cudnn.benchmark = True
            run.resume(backend.State(torch.nn.Linear(1, 1)))
            print("benchmark", torch.backends.cudnn.benchmark)
    """)
    assert {"at first False", "benchmark True"} <= set(machine.run().splitlines())
    assert {"at first True", "benchmark False"} <= set(machine.run("--deterministic").splitlines())


def test_a_scripts_own_deterministic_flag_is_left_to_it(script):
    machine = script("""
        parser = argparse.ArgumentParser()
        parser.add_argument("--deterministic", action="store_true")
        with Run(parser.parse_known_args()[0]):
            print("is on:", torch.are_deterministic_algorithms_enabled())
    """)
    assert "is on: False" in machine.run("--deterministic")


@pytest.mark.parametrize(
    ("module", "is_on"),
    [
        ("mindspore", "devices.is_deterministic()"),
        pytest.param("keras", "State.is_deterministic", marks=pytest.mark.long),
    ],
)
def test_deterministic_works_without_setup_in_the_other_frameworks(toy, module, is_on):
    toy.script = toy.folder / "mine.py"
    toy.script.write_text(
        f"from common.frameworks import {module} as backend\n"
        "from common.run import Run\n"
        f"with Run(): print('is on:', backend.{is_on})\n"
    )
    assert "is on: True" in toy.run("--deterministic")


def test_a_device_that_the_script_does_not_use_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        train(tmp_path, torch_backend.State(torch.nn.Linear(1, 1)), float, 1, device_target="GPU")
    assert "is GPU, but the script has put its model on the CPU" in capsys.readouterr().err


def test_mindspore_says_that_it_uses_one_of_a_nodes_cards(tmp_path, monkeypatch, capsys):
    for number in range(8):
        (tmp_path / f"davinci{number}").touch()
    monkeypatch.setattr(launch, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(mindspore_devices, "device", lambda: "Ascend")
    train(tmp_path / "all", ms_backend.State(Root()), float, 1)
    assert "uses 1 of its 8 devices" in capsys.readouterr().err
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "3")
    train(tmp_path / "one", ms_backend.State(Root()), float, 1)
    assert "idle" not in capsys.readouterr().err


def test_pytorch_counts_the_cards_that_hold_the_model(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    places = [SimpleNamespace(device=torch.device(name)) for name in ("cuda:0", "cuda:2", "cuda:2", "cpu")]
    assert torch_devices.count(SimpleNamespace(parameters=lambda: places)) == (2, 4)
    assert torch_devices.count(torch.nn.Linear(1, 1)) == (0, 0)


def test_the_ranks_of_a_machine_count_their_cards_together(program):
    toy = program("""
    with Run(settings(), setup) as run:
        toy = Toy(run)
        toy.count_devices = lambda: (1, 2)
        run.resume(toy, "the toy's data")
        toy.train()
    """)
    toy.flags = ["--epoch_size", 1]
    assert "idle" not in "".join(run_two(toy))
    toy.env["MA_NUM_GPUS"] = "8"
    assert "uses 2 of its 8 devices" in run_two(toy)[0]


# ---- Moving between cards ----


def test_a_loss_scale_moves_between_kinds_of_card(tmp_path):
    def restored(stored, live):
        torch_backend.State(torch.nn.Linear(1, 1), stored).capture()(tmp_path)
        torch_backend.State(torch.nn.Linear(1, 1), live).restore(tmp_path)

    def solver_with(scaler):
        solver = Solver(torch.nn.Linear(1, 1), "cpu")
        solver.scaler = scaler
        return solver

    of_gpu, of_cpu = NpuScaler(), NpuScaler()
    of_gpu.state, of_cpu.state = {"scale": 512.0, "growth_factor": 2.0, "_growth_tracker": 7}, {}
    for wrap in (solver_with, lambda scaler: scaler):
        restored(wrap(of_gpu), wrap(of_npu := NpuScaler()))
        assert of_npu.state == {**of_gpu.state, "dynamic": True}
        restored(wrap(of_cpu), wrap(of_npu := NpuScaler()))  # there it is turned off, and stores nothing
        assert of_npu.state == NpuScaler().state


@pytest.mark.parametrize("scalers", [(None, NpuScaler()), (NpuScaler(), None)])
def test_accelerates_loss_scale_may_come_and_go(tmp_path, scalers):
    states = []
    for scaler in scalers:
        net = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        optimizer.scaler = scaler
        states.append(torch_backend.State(net, optimizer))
    states[0].capture()(tmp_path)
    states[1].restore(tmp_path)
    assert states[1].model.weight == states[0].model.weight


def adam_run(folder, is_fused, layout, **settings):
    torch.manual_seed(1)
    net, images = torch.nn.Conv2d(3, 2, 3).to(memory_format=layout), torch.randn(4, 3, 5, 5)
    optimizer = torch.optim.AdamW(net.parameters(), 0.01, fused=is_fused)
    state = torch_backend.State(net, optimizer)
    state.environment = lambda: {"device": "NVIDIA V100" if is_fused else "Ascend910A"}

    def step(_):
        optimizer.zero_grad()
        (loss := net(images).square().mean()).backward()
        optimizer.step()
        return loss

    return train(folder, state, step, 6, **settings), net.weight


@pytest.mark.skipif(torch.__version__ < "2.4", reason="this PyTorch has a fused Adam only on a GPU")
def test_a_run_moves_from_an_npus_adam_to_a_gpus(tmp_path):
    """A fused step pairs the values by their place in memory, so moments in another layout would be mixed up."""
    _, expected = adam_run(tmp_path / "straight", False, torch.contiguous_format)
    adam_run(tmp_path / "moved", False, torch.contiguous_format, stop_after_steps=3)
    result, weights = adam_run(tmp_path / "moved", True, torch.channels_last)
    torch.testing.assert_close(weights, expected, check_stride=False)
    assert not result["exact"] and "device was 'Ascend910A'" in result["inexact_reason"]


@pytest.mark.filterwarnings("ignore:.*meta parameter")
def test_adams_count_follows_its_parameter_to_a_fused_step(tmp_path):
    net = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(1)).backward()
    optimizer.step()
    optimizer.zero_grad()
    torch_backend.State(net, optimizer).capture()(tmp_path)

    net = torch.nn.Linear(1, 1, device="meta")  # the only other device that is always there
    optimizer = torch.optim.Adam(net.parameters())
    optimizer.param_groups[0]["fused"] = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("common.frameworks.torch.copies.own_copy", lambda tensor: torch.zeros(1))
        patch.setattr(torch_backend.State, "digests", lambda _: {})  # such tensors have no values
        torch_backend.State(net, optimizer).restore(tmp_path)
    assert [entries["step"].device.type for entries in optimizer.state.values()] == ["meta", "meta"]


def test_a_save_waits_for_each_gpu_that_it_copies_from(monkeypatch):
    """As in CUDA, a copy that does not block arrives only once its own device has been waited for."""
    queues = {torch.device("cuda", number): [] for number in range(2)}

    class Pinned:
        value = "stale"

        def copy_(self, tensor, non_blocking):
            queues[tensor.device].append(lambda: setattr(self, "value", tensor.value))
            return self

    def synchronize(device=None):
        for copy in queues[device or torch.device("cuda", 0)]:
            copy()

    monkeypatch.setattr(torch, "empty_like", lambda *_, **__: Pinned())
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    host, copies = torch_devices.HostCopies(), []
    for device in queues:
        tensor = SimpleNamespace(device=device, is_cuda=True, value=device.index, nbytes=4)
        tensor.detach = lambda tensor=tensor: tensor
        copies.append(host.copy(device, tensor))
    host.wait()
    assert [copy.value for copy in copies] == [0, 1]
