import argparse
import copy
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from common.errors import NonFiniteError, UserError
from common.frameworks import torch as backend
from common.solver import Solver, cutmix
from common.storage import open_store
from tests.harness.support import ROOT

CROSS_ENTROPY = nn.CrossEntropyLoss()


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Linear(4, 3)


@pytest.fixture
def batch(model):
    return torch.randn(8, 4), torch.randint(3, (8,))


def fit(solver, batches):
    optimizer = torch.optim.SGD(solver.model.parameters(), 1.0)
    return [
        solver.backword(optimizer, solver.cal_loss(solver.forward(x), y, CROSS_ENTROPY)) for x, y in batches
    ]


def test_accumulated_halves_equal_the_whole_batch(model, batch):
    twin = copy.deepcopy(model)
    assert fit(Solver(model, "cpu"), [batch]) == [True]
    assert fit(Solver(twin, "cpu", accumulate=2), zip(*(part.chunk(2) for part in batch))) == [False, True]
    assert torch.allclose(model.weight, twin.weight, atol=1e-6) and model.weight.grad is None


def test_clipping_bounds_the_step(model, batch):
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    fit(Solver(model, "cpu", clip_norm=0.01), [batch])
    moved = nn.utils.parameters_to_vector(model.parameters()).detach() - before
    assert moved.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_mixed_precision_computes_in_low_precision_and_answers_in_full(model, batch):
    mixed, full = Solver(model, "cpu", amp=True).forward(batch[0]), model(batch[0])
    assert (
        mixed.dtype == torch.float32
        and torch.allclose(mixed, full, atol=0.05)
        and not torch.equal(mixed, full)
    )


@pytest.mark.skipif(torch.__version__ < "2.3", reason="a GradScaler for the CPU came with PyTorch 2.3")
def test_loss_scale_skips_an_overflow_and_survives_a_restart(model, batch):
    solvers = [Solver(model, "cpu", clip_norm=1) for _ in range(2)]
    for solver in solvers:
        solver.scaler = torch.amp.GradScaler("cpu")  # the class that a GPU gets
    before = model.weight.clone()
    fit(solvers[0], [(batch[0] * torch.inf, batch[1])])
    solvers[1].load_state_dict(solvers[0].state_dict())
    assert torch.equal(model.weight, before) and solvers[1].scaler.get_scale() == 2**15


@pytest.mark.parametrize("seed", range(10))
def test_cutmix(seed):
    labels = torch.arange(6)
    images = labels.float().view(6, 1, 1, 1).repeat(1, 3, 20, 30)
    mixed, a, b, lam = cutmix(images, labels, np.random.default_rng(seed))
    assert torch.allclose(mixed.mean((1, 2, 3)), lam * a + (1 - lam) * b, atol=1e-5)
    mixed, masks, _, _ = cutmix(images, images[:, 0].long(), np.random.default_rng(seed))
    assert torch.equal(mixed[:, 0].long(), masks) and torch.equal(images[:, 0, 0, 0].long(), labels)


def test_cutmix_loss(model, batch):
    logits, a = model(batch[0]), batch[1]
    expected = 0.3 * CROSS_ENTROPY(logits, a) + 0.7 * CROSS_ENTROPY(logits, a.flip(0))
    assert torch.allclose(
        Solver(model, "cpu").cal_loss_cutmix(logits, a, a.flip(0), 0.3, CROSS_ENTROPY), expected
    )


def test_checkpoint_files(model, tmp_path):
    solver = Solver(nn.DataParallel(model), "cpu")
    state = {"state_dict": solver.model.state_dict(), "score": np.float32(0.5), "rng": np.random.get_state()}
    solver.save_checkpoint(tmp_path / "new/last.pth", state, is_best=True)
    solver.save_checkpoint(tmp_path / "new/last.pth", {**state, "score": 0.25}, is_best=False)
    with pytest.raises(TypeError, match="args is a Namespace"):
        solver.save_checkpoint(tmp_path / "new/last.pth", {"args": argparse.Namespace()}, is_best=True)
    scores = {
        path.name: torch.load(path, weights_only=True)["score"] for path in (tmp_path / "new").iterdir()
    }
    assert scores == {"last.pth": 0.25, "model_best.pth": 0.5}
    assert torch.equal(
        Solver(nn.Linear(4, 3), "cpu").load_checkpoint(tmp_path / "new/last.pth").weight, model.weight
    )


def test_foreign_files(model, tmp_path):
    solver, path = Solver(model, "cpu"), tmp_path / "theirs.pth"
    with pytest.raises(FileNotFoundError):
        solver.load_checkpoint(path)
    scalars = {"score": np.float64(1), "epoch": np.int64(2)} if torch.__version__ >= "2.5" else {}
    torch.save({"state_dict": model.state_dict(), **scalars}, path)
    assert solver.load_checkpoint(path) is model
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(UserError, match="not a complete PyTorch file"):
        solver.load_checkpoint(path)
    torch.save({"state_dict": model.state_dict(), "args": argparse.Namespace()}, path)
    with pytest.raises(UserError, match="Namespace object"):
        solver.load_checkpoint(path)


def test_save_online(model, tmp_path, bucket, capsys):
    solver, state, logs = Solver(model, "cpu"), {"state_dict": model.state_dict()}, tmp_path / "logs"
    (tmp_path / "serving").mkdir()
    logs.mkdir()
    for path in (logs / "events.out.1", tmp_path / "serving/config.json"):
        path.write_text("{}")
    store = open_store(f"s3://{bucket.name}/snap")
    solver.save_checkpoint_online(logs / "last.pth", state, False, bucket.name, "snap")
    assert sorted(store.list()) == ["last.pth", "model/events.out.1"]
    solver.save_checkpoint_online(
        logs / "last.pth", state, True, f"s3://{bucket.name}", "snap", tmp_path / "serving"
    )
    assert sorted(store.list("model")) == ["model/config.json", "model/events.out.1", "model/model_best.pth"]
    for _ in range(2):
        solver.save_checkpoint_online(
            logs / "last.pth", state, True, tmp_path / "out", "snap", tmp_path / "absent"
        )
    assert capsys.readouterr().err.count("no serving folder") == 1
    assert (tmp_path / "out/snap/model/model_best.pth").exists()


def test_state_restores_a_plateau_schedule_but_not_a_changed_setting(model, batch, tmp_path):
    def parts(decay):
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=decay)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
        return optimizer.param_groups, schedule, backend.State(model, optimizer, schedule)

    _, schedule, state = parts(0.5)
    for loss in (1, 2, 2, 2):
        schedule.step(loss)
    state.capture()(tmp_path)
    _, schedule, state = parts(0.25)
    state.restore(tmp_path)
    schedule.step(2)
    group = schedule.optimizer.param_groups[0]
    assert (group["lr"], group["weight_decay"]) == (pytest.approx(0.001), 0.25)


def test_capture_is_a_copy_and_refuses_non_finite_weights(model, tmp_path):
    state = backend.State(model)
    write = state.capture()
    model.bias.data[0] = torch.nan
    write(tmp_path)
    assert backend.read(tmp_path / "weights.pth")["state_dict"]["bias"].isfinite().all()
    with pytest.raises(NonFiniteError, match="bias"):
        state.capture()(tmp_path)


def test_the_example_in_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    section = (ROOT / "docs/reference/calls.md").read_text().split("## The Solver")[1]
    Path("example.py").write_text(section.split("```python")[1].split("```")[0])
    runpy.run_path("example.py")
    assert Path("output/model_best.pth").exists()
