"""What a PyTorch state saves comes back into the script's own tensors, or is refused before the first step."""

import collections
import fractions
import logging
import threading

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from common.frameworks.torch import State
from common.run import Run
from common.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-1, 1, 32).reshape(8, 4)
SCHEDULERS = {
    "LambdaLR": (lambda step: 0.9**step,),
    "MultiplicativeLR": (lambda step: 0.9,),
    "StepLR": (3,),
    "MultiStepLR": ([2, 5],),
    "ConstantLR": (),
    "LinearLR": (),
    "ExponentialLR": (0.9,),
    "PolynomialLR": (),
    "CosineAnnealingLR": (8,),
    "CosineAnnealingWarmRestarts": (3,),
    "CyclicLR": (0.01, 0.1, 2),
    "OneCycleLR": (0.1, 9),
    "ReduceLROnPlateau": ("max", 0.5, 1),
    "SequentialLR": (),
    "ChainedScheduler": (),
}


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("common.run.progress.plots.optional", lambda module, output: None)


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def train(folder, make, **settings):
    """`make` returns an optimizer, further objects, and what to call after each step."""
    torch.manual_seed(0)
    net = torch.nn.Linear(4, 1)
    optimizer, others, after_step = make(net)
    with Run(Settings(train_url=str(folder), epoch_size=1, **settings)) as run:
        run.resume(State(net, optimizer, *others))
        for _ in run.epochs():
            for rows in run.batches(8, 1):
                optimizer.zero_grad()
                (loss := (net(X[rows]) - 1).square().mean()).backward()
                optimizer.step()
                after_step(run.record.step)
                run.step_done(loss=loss)
            run.epoch_done()
    return net.weight.tolist()


def assert_resumes(tmp_path, make):
    train(tmp_path / "broken", make, stop_after_steps=3)
    assert train(tmp_path / "broken", make) == train(tmp_path / "straight", make)


def beside(*others):
    return lambda net: (torch.optim.Adam(net.parameters()), others, int)


@pytest.mark.long
@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_stock_scheduler(tmp_path, name):
    def make(net):
        optimizer, arguments = torch.optim.SGD(net.parameters(), 0.1, 0.9), SCHEDULERS[name]
        if name in ("SequentialLR", "ChainedScheduler"):
            parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [2, 4])]
            arguments = (optimizer, parts, [2]) if name == "SequentialLR" else (parts,)
        else:
            arguments = (optimizer, *arguments)
        scheduler = getattr(lr_scheduler, name)(*arguments)
        return optimizer, [scheduler], lambda _: scheduler.step(*[0.5][: name == "ReduceLROnPlateau"])

    assert_resumes(tmp_path, make)


def test_a_learning_rate_that_is_a_tensor_stays_the_scripts(tmp_path):
    def make(net):
        rate = torch.tensor(0.1)
        return torch.optim.Adam(net.parameters(), rate), [None], lambda step: rate.fill_(0.1 / (step + 2))

    assert_resumes(tmp_path, make)


def test_a_step_that_holds_its_tensors_by_address_as_a_cuda_graph_does(tmp_path, capsys):
    def weights(folder, **settings):
        torch.manual_seed(0)
        net = torch.nn.Linear(4, 1, bias=False)
        optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9)
        for _ in range(2):  # the warm-up, and the capture
            net(X).sum().backward()
            optimizer.step()
        net(X).sum().backward()
        weight, momentum = net.weight.detach().numpy(), optimizer.state[net.weight]["momentum_buffer"].numpy()
        with Run(Settings(train_url=str(tmp_path / folder), epoch_size=1, **settings)) as run:
            run.resume(State(net, optimizer))
            for _ in run.epochs():
                for rows in run.batches(8, 1):
                    momentum[:] = 0.9 * momentum + X[rows].numpy()
                    weight -= 0.1 * momentum
                    run.step_done()
                run.epoch_done()
        return weight.tolist()

    weights("broken", stop_after_steps=3)
    assert "Stopped and saved at epoch 1, step 3." in capsys.readouterr().out
    assert weights("broken") == weights("straight")


class Packed(torch.nn.Module):
    """As bitsandbytes' 4-bit layers, it writes an entry that it does not load."""

    def __init__(self):
        super().__init__()
        self.scale = torch.ones(2)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[f"{prefix}weight.absmax"] = self.scale


def test_a_layer_that_writes_more_than_it_loads(tmp_path):
    layers = []

    def make(net):
        layers.append(layer := Packed())
        return torch.optim.Adam(net.parameters()), [layer], layer.scale.add_

    assert_resumes(tmp_path, make)
    assert layers[1].scale.tolist() == layers[2].scale.tolist() == [29, 29]


def test_a_large_array_is_stored_in_about_its_own_size(tmp_path):
    array = np.arange(2**19, dtype=np.float64).reshape(512, -1).T
    train(tmp_path, beside(Holder(array)), stop_after_steps=1)
    (stored,) = tmp_path.rglob("trainer.pth")
    assert stored.stat().st_size < 1.01 * array.nbytes
    train(tmp_path, beside(holder := Holder(None)))
    assert holder.value.dtype == array.dtype and np.array_equal(holder.value, array)


def with_a_link_to_its_parent():
    parent = Holder(None)
    parent.value = Holder(parent)
    return parent


class Odd(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (with_a_link_to_its_parent, "Holder/value"),
        (lambda: Holder(threading.Lock()), "Holder/value"),
        (lambda: Holder(torch.ones(2).as_subclass(Odd)), "the object Holder"),
        (lambda: fractions.Fraction(1), "Fraction"),
    ],
)
def test_what_cannot_come_back_is_refused_before_the_first_step(tmp_path, capsys, make, named):
    with pytest.raises(SystemExit) as ending:
        train(tmp_path, lambda net: (torch.optim.Adam(net.parameters()), [make()], pytest.fail))
    (line,) = capsys.readouterr().err.splitlines()
    assert ending.value.code == 2 and named in line


def test_what_training_adds_is_tried_at_the_first_save(tmp_path, capsys):
    holder = Holder(collections.deque())
    with pytest.raises(SystemExit):
        train(
            tmp_path,
            lambda net: (
                torch.optim.Adam(net.parameters()),
                [holder],
                lambda _: holder.value.append(logging.Filter()),
            ),
            save_every_steps=2,
        )
    assert "logging:Filter" in capsys.readouterr().err and len(holder.value) == 2
