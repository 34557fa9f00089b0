"""The branches for a GPU and an NPU, forced on a CPU."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn

import train_dbnet_ms
import train_lenet_ms
import train_torch_seg
from common.frameworks import mindspore as ms_backend
from common.frameworks import torch as torch_backend
from common.frameworks.generic import in_use
from common.frameworks.mindspore import devices as mindspore_devices
from common.frameworks.torch import devices as torch_devices
from common.run import Run
from common.settings import Settings
from common.solver import Solver
from tasks.segmentation import sample as segmentation_sample
from tests.harness.support import Machine

pytestmark = pytest.mark.xdist_group("devices")

DBNET = "--epoch_size 1 --inner_channels 16 --crop_size 64 --eval_size 64,64 --batch_size 16 --context_mode pynative"


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("common.run.progress.plots.optional", lambda module, output: None)
    yield
    ms.set_context(mode=ms.GRAPH_MODE)


@pytest.fixture
def as_accelerator(monkeypatch):
    monkeypatch.setattr(mindspore_devices, "is_accelerator", lambda: True)
    monkeypatch.setattr(ms_backend, "device", lambda: "Ascend")


def train_resume_evaluate_export(tmp_path, script, flags, stop):
    straight, broken = Machine(tmp_path / "straight"), Machine(tmp_path / "broken")

    def call(machine, *more):
        recipe = [] if "--mode" in more else flags.split()
        script.main(list(map(str, [*machine.places, *recipe, *more])))
        machine.wipe()

    call(straight)
    call(broken, "--stop_after_steps", stop)
    call(broken)
    assert broken.outcome() == straight.outcome() and broken.result()["exact"]
    for mode in ("eval", "export"):
        call(broken, "--mode", mode, "--ckpt_load_name", "checkpoint")
    assert any(path.suffix in (".mindir", ".onnx") for path in broken.store.iterdir())
    return broken


def test_mixed_precision_leaves_the_names_of_parameters_alone():
    net = nn.SequentialCell(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1))
    names = list(ms_backend.State(net).shapes())
    mixed = ms_backend.with_precision(net, ms_backend.LossScale())
    assert list(dict(net.parameters_and_names())) != names
    assert list(ms_backend.State(net).shapes()) == list(ms_backend.State(mixed).shapes()) == names


@pytest.mark.campaign
def test_dbnet_in_mixed_precision(tmp_path, as_accelerator):
    machine = train_resume_evaluate_export(tmp_path, train_dbnet_ms, DBNET, stop=1)
    assert "loss_scale" in ms_backend.read(machine.checkpoints()[-1] / "optimizer.ckpt")
    assert (machine.store / "checkpoint/predictions.jpg").exists()


def test_lenet_in_mixed_precision(tmp_path, as_accelerator):
    flags = "--epoch_size 1 --batch_size 64 --lr 0.05 --steps_per_call 1"
    assert (
        train_resume_evaluate_export(tmp_path, train_lenet_ms, flags, stop=30).result()["best"]["accuracy"]
        > 0.8
    )


def test_ascends_pooling_gives_the_same(monkeypatch):
    x = ms.Tensor(np.random.default_rng(0).normal(size=(1, 2, 7, 8)).astype(np.float32))
    expected = ms.ops.relu(mindspore_devices.max_pool_3x3()(x)).asnumpy()
    monkeypatch.setattr(mindspore_devices, "is_accelerator", lambda: True)
    assert np.array_equal(ms.ops.relu(mindspore_devices.max_pool_3x3()(x)).asnumpy(), expected)


@pytest.mark.parametrize("mode", [ms.GRAPH_MODE, ms.PYNATIVE_MODE])
def test_mindspores_loss_scale_skips_a_real_overflow_and_is_saved(tmp_path, monkeypatch, mode):
    ms.set_context(mode=mode)
    monkeypatch.setattr(mindspore_devices, "GROW_EVERY_STEPS", 2)

    def make():
        net, scale = nn.Dense(1, 1, weight_init="ones", has_bias=False), ms_backend.LossScale(2.0**16)
        optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
        state = ms_backend.State(net, optimizer, scale)
        loss = nn.WithLossCell(ms_backend.with_precision(net, scale), nn.MSELoss())
        return state, ms_backend.TrainStep(loss, optimizer, scale), net.weight, scale.scale

    state, step, weight, scale = make()
    seen = []
    for _ in range(4):  # the gradient is 2 at first, and float16 ends below 2**16
        step.take(0.1, np.ones((1, 1), np.float32), np.zeros((1, 1), np.float32))
        seen.append((float(scale.asnumpy()), round(weight.asnumpy().item(), 2)))
    assert seen == [(2**15, 1), (2**14, 1), (2**14, 0.8), (2**15, 0.46)]
    state.capture()(tmp_path)
    state, _, _, scale = make()
    state.restore(tmp_path)
    assert scale.asnumpy() == 2**15


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_segmentation_in_mixed_precision_with_late_losses(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(torch_backend, "is_accelerator", lambda device: True)
    monkeypatch.setattr(torch_devices, "low_precision", lambda device: dtype)
    monkeypatch.setattr(in_use, "is_on_device", torch.is_tensor)
    data = segmentation_sample.write(tmp_path / "data", 14)  # many processors are slow in these types
    flags = f"--data_url {data} --imagenet false --epoch_size 1 --batch_size 4 --crop_size 64"
    flags += " --decoder_channels 8 --num_workers 0 --deterministic"
    try:
        train_resume_evaluate_export(tmp_path, train_torch_seg, flags, stop=1)
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)


def small_run(folder, inputs, **settings):
    torch.manual_seed(1)
    net = torch.nn.Linear(1, 1)
    optimizer, solver = torch.optim.SGD(net.parameters(), 0.01), Solver(net, "cpu", amp=True)
    with Run(Settings(output_dir=str(folder), epoch_size=1, batch_size=1, **settings)) as run:
        run.resume(torch_backend.State(net, optimizer, solver))
        for _ in run.epochs():
            for _ in run.batches(len(inputs)):
                loss = solver.forward(torch.tensor([[inputs[run.record.step]]])).square().mean()
                solver.backward(optimizer, loss)
                run.step_done(loss=loss)
            run.epoch_done()
    scale = solver.scaler and solver.scaler.get_scale()
    return run.record.history, net.weight.item(), scale, run.record.scores.skipped_steps


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="this PyTorch scales losses only on a GPU")
def test_pytorchs_skipped_step_is_not_divergence(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch_devices, "low_precision", lambda device: torch.float16)
    inputs = [1.0, 1e6, 1.0, 2.0, 1.0]  # the second overflows in the forward pass
    expected = small_run(tmp_path / "straight", inputs)
    assert np.isfinite(expected[0][0]["loss"]) and expected[2] < 2**16
    assert expected[2] == 2 ** (16 - expected[3])  # each skipped step has halved the scale
    small_run(tmp_path / "broken", inputs, stop_after_steps=3)
    assert small_run(tmp_path / "broken", inputs) == expected
    with pytest.raises(SystemExit, match="1"):
        small_run(tmp_path / "diverged", [1e6] * 60)
    assert "diverged at step 51" in capsys.readouterr().err


def test_losses_on_a_device_are_read_in_batches_with_the_same_result(tmp_path, monkeypatch):
    inputs = np.linspace(0, 1, 40).tolist()
    expected, reads, read = small_run(tmp_path / "at once", inputs), [], torch.Tensor.tolist
    monkeypatch.setattr(in_use, "is_on_device", torch.is_tensor)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(len(tensor)) or read(tensor))
    assert small_run(tmp_path / "later", inputs) == expected and reads == [16, 16, 8]


def test_a_script_may_compute_before_its_run_begins(toy):
    toy.script = toy.folder / "early.py"
    toy.script.write_text(
        "import common, mindspore as ms\n"
        "from common.frameworks.mindspore import setup\n"
        "from common.run import Run\n"
        "(ms.Tensor([1.0]) * 2).asnumpy()\n"
        "with Run(setup=setup): pass\n"
    )
    # Under NumPy 2, MindSpore's first operator prints a harmless traceback, which `toy.run` would refuse.
    process = toy.start()
    assert "Device: CPU" in process.communicate(timeout=300)[0] and process.returncode == 0
