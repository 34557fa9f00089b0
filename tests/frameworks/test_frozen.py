"""A checkpoint that holds only what trains."""

import pytest
import torch
from torch import nn

from common.errors import UserError
from common.frameworks.torch import State, frozen


def make(seed=0, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(500, 500), nn.BatchNorm1d(500), nn.Linear(500, 1))
    model[:2].requires_grad_(False)
    teacher = nn.Linear(500, 500).requires_grad_(False)
    optimizer = torch.optim.Adam(model[2].parameters())
    return model, optimizer, State(model, optimizer, teacher, **options)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_what_changed_is_stored_and_another_base_is_refused(tmp_path):
    model, optimizer, state = make(trainable_only=True)
    model(torch.randn(4, 500)).square().mean().backward()
    optimizer.step()
    model[0].bias.data += 1  # as a moving average changes a weight that needs no gradient
    state.capture()(tmp_path)
    assert size_of(tmp_path) < 30_000

    for options in ({}, {"trainable_only": True}):
        restored = make(**options)[2]
        restored.restore(tmp_path)
        assert restored.digests() == state.digests()
    fresh = make()[0]
    State(fresh).load_weights(tmp_path / "weights.pth", partial=False)
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)

    with pytest.raises(UserError, match=r"another base model, since the frozen 0\.weight"):
        make(seed=1, trainable_only=True)[2].restore(tmp_path)
    with pytest.raises(UserError, match="another base model"):
        State(make(seed=1)[0]).load_weights(tmp_path / "weights.pth", partial=False)


def test_one_line_suggests_it(monkeypatch):
    said = []
    monkeypatch.setattr(frozen.log, "info", said.append)
    model = nn.Sequential(nn.Linear(2000, 2000).requires_grad_(False), nn.Linear(2000, 1))
    for trainable_only in (False, True):
        State(model, torch.optim.Adam(model[1].parameters()), trainable_only=trainable_only)
    assert len(said) == 1 and "16 MB" in said[0]


def test_tied_weights_are_stored_once(tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(500, 500), nn.Linear(500, 500, bias=False))
        model[1].weight = model[0].weight
        return model

    model, other = tied(), tied()
    State(model).capture()(tmp_path)
    assert size_of(tmp_path) < 1_100_000
    State(other).restore(tmp_path)
    assert torch.equal(other[1].weight, model[0].weight) and other[1].weight is other[0].weight
    assert list(torch.load(tmp_path / "weights.pth")["state_dict"]) == ["0.weight", "1.weight"]
