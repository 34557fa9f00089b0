"""MindSpore programs learn with us what they learn without."""

import numpy as np
import pytest

from common.frameworks import mindspore as backend

# isort: split
import mindspore as ms
import mindspore.dataset as ds
from mindspore import nn, ops

from common.errors import UserError
from common.frameworks.generic import in_use
from common.run import Run
from common.settings import Settings
from tests.harness.pipelines.running import NoModel

RATES = [0.1, 0.05, 0.02, 0.07]
IMAGES = np.random.default_rng(0).random((4, 6, 1, 7, 7), np.float32)
TARGETS = IMAGES.mean((2, 3, 4))[..., None]


@pytest.fixture
def mode(request):
    before = ms.get_context("mode")
    ms.set_context(mode=request.param)
    yield
    ms.set_context(mode=before)


graph_mode = pytest.mark.parametrize("mode", [ms.GRAPH_MODE], indirect=True)


class Listener(nn.Cell):
    def __init__(self, seen):
        super().__init__()
        self.dense, self.hear = nn.Dense(1, 1), seen.extend

    def construct(self, x):
        self.hear(x.asnumpy().ravel().tolist())
        return self.dense(x * 0).sum()


def split_rows():
    ms.set_seed(3)
    rows = ds.NumpySlicesDataset(np.arange(40, dtype=np.float32)[:, None], ["x"], shuffle=False)
    train, valid = rows.split([0.7, 0.3])
    return train.shuffle(40).batch(4), valid


@pytest.mark.parametrize("mode", [ms.PYNATIVE_MODE], indirect=True)
@pytest.mark.parametrize("sink_size", [0, 7])
def test_model_train_reads_a_split_as_it_does_without_us(tmp_path, mode, sink_size):
    def make_model(seen):
        net = Listener(seen)
        optimizer = nn.Momentum(net.trainable_params(), 0.01, 0.9)
        return net, optimizer, ms.train.Model(net, optimizer=optimizer)

    plain, ours = [], []
    backend.use_pynative()
    make_model(plain)[2].train(3, split_rows()[0])
    for stop in (14 if sink_size else 9, 0):
        train, valid = split_rows()
        net, optimizer, model = make_model(ours)
        with Run(Settings(output_dir=str(tmp_path), epoch_size=3, stop_after_steps=stop)) as run:
            resumable = backend.Resumable(run, net, optimizer, sink_size=sink_size)
            model.train(train_dataset=resumable.batches(train), callbacks=[resumable], **resumable.epochs)
    held_out = {row[0].item() for row in valid.create_tuple_iterator(num_epochs=1, output_numpy=True)}
    assert ours == plain and len(held_out) == 12 and held_out.isdisjoint(ours)


def epochs_of(make_data, folder, stops=()):
    """Each epoch's rows. The pipeline is made again for each epoch."""
    epochs = {}
    for stop in (*stops, 0):
        with Run(Settings(output_dir=str(folder), epoch_size=3, stop_after_steps=stop)) as run:
            run.resume(NoModel())
            for epoch in run.epochs():
                for row in run.iterate(make_data()):
                    epochs.setdefault(epoch, []).append([column.asnumpy().item() for column in row])
                    run.step_done()
                run.epoch_done()
    return list(epochs.values())


def test_a_constant_subset_still_gets_new_noise(tmp_path):
    def make():
        rows = ds.NumpySlicesDataset(np.arange(12.0)[:, None], ["x"], shuffle=True).take(4)
        return rows.map(lambda x: (x, np.random.random(1)), "x", ["x", "noise"], num_parallel_workers=1)

    ms.set_seed(3)
    ds.config.set_seed(3)
    first, second, _ = np.array(epochs_of(make, tmp_path))
    assert (first[:, 0] == second[:, 0]).all() and (first[:, 1] != second[:, 1]).all()


def test_what_an_epoch_draws_before_its_pipeline_is_resumed(tmp_path):
    def make():
        return ds.NumpySlicesDataset(np.random.permutation(6)[:, None], ["x"], shuffle=False)

    assert epochs_of(make, tmp_path / "broken", stops=[8]) == epochs_of(make, tmp_path / "straight")


def test_unseeded_shuffles_stay_independent(tmp_path, monkeypatch, capsys):
    def make():
        return ds.zip(
            tuple(ds.NumpySlicesDataset(np.arange(30)[:, None], [name], shuffle=True) for name in "ab")
        )

    monkeypatch.setattr(in_use, "given_seed", lambda: None)  # earlier tests have seeded this process
    ds.config.set_seed(in_use.UNSEEDED_MINDSPORE)
    assert all(any(a != b for a, b in rows) for rows in epochs_of(make, tmp_path))
    assert "will not be exact: it zips shuffles" in capsys.readouterr().err


def test_the_order_follows_set_seed(tmp_path):
    def order(name, seed):
        ms.set_seed(seed)
        with Run(Settings(output_dir=str(tmp_path / name), epoch_size=1)) as run:
            run.resume(NoModel())
            for _ in run.epochs():
                rows = run.batches(32, 4).tolist()
                run.epoch_done()
        return rows

    assert order("a", 11) == order("b", 11) != order("c", 22)


class Centred(nn.Cell):
    """A layer of the user's own, with state that it changes itself."""

    def __init__(self):
        super().__init__()
        self.mean = ms.Parameter(ms.Tensor(0, ms.float32), requires_grad=False)

    def construct(self, x):
        ops.assign(self.mean, 0.5 * self.mean + 0.5 * x.mean())
        return x - self.mean


class Net(nn.Cell):
    def __init__(self, middle):
        super().__init__()
        self.conv, self.relu, self.pool = nn.Conv2d(1, 2, 3, pad_mode="valid"), nn.ReLU(), nn.MaxPool2d(2, 2)
        self.middle, self.flatten, self.dense = middle, nn.Flatten(), nn.Dense(8, 1)

    def construct(self, x):
        return self.dense(self.flatten(self.middle(self.pool(self.relu(self.conv(x))))))


def train(make_middle, make_optimizer, take_steps):
    """Every value of the network and of the optimizer after four steps."""
    ms.set_seed(1)
    net = Net(make_middle())
    optimizer = make_optimizer(net.trainable_params())
    backend.State(net, optimizer).seed(None)
    take_steps(net, optimizer)
    return np.concatenate([p.asnumpy().ravel() for p in (*net.get_parameters(), *optimizer.get_parameters())])


def stock_steps(net, optimizer):
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer).set_train()
    for images, targets, rate in zip(IMAGES, TARGETS, RATES):
        optimizer.learning_rate.set_data(ms.Tensor(rate, ms.float32))
        step(ms.Tensor(images), ms.Tensor(targets))


def blocks_of(size):
    def take_steps(net, optimizer):
        steps = backend.FastTrainSteps(net, nn.MSELoss(), optimizer)
        for start in range(0, len(RATES), size):
            block = slice(start, start + size)
            assert len(steps.take(IMAGES[block], TARGETS[block], RATES[block])) == size

    return take_steps


def momentum(parameters):
    return nn.Momentum(parameters, 0.1, 0.9, weight_decay=0.01)


@graph_mode
@pytest.mark.parametrize(
    ("make_middle", "make_optimizer"),
    [
        (lambda: nn.BatchNorm2d(2), momentum),
        (Centred, momentum),
        (lambda: nn.Dropout(p=0.3), momentum),
        (nn.Tanh, nn.Adam),
    ],
)
def test_fast_steps_give_the_stock_result_for_any_block(mode, make_middle, make_optimizer):
    ways = stock_steps, blocks_of(1), blocks_of(4)
    stock, singles, block = (train(make_middle, make_optimizer, way) for way in ways)
    assert np.array_equal(singles, block)
    np.testing.assert_allclose(block, stock, atol=1e-5)


@graph_mode
def test_train_step_gives_the_stock_bits(mode):
    def our_steps(net, optimizer):
        step = backend.TrainStep(nn.WithLossCell(net, nn.MSELoss()), optimizer)
        for images, targets, rate in zip(IMAGES, TARGETS, RATES):
            step.take(rate, images, targets)

    stock, ours = (train(lambda: nn.BatchNorm2d(2), momentum, way) for way in (stock_steps, our_steps))
    assert np.array_equal(ours, stock)


def test_our_steps_refuse_an_optimizer_with_a_schedule():
    net = nn.Dense(2, 1)
    optimizer = nn.Momentum(net.trainable_params(), RATES, 0.9)
    with pytest.raises(UserError, match="one plain number"):
        backend.FastTrainSteps(net, nn.MSELoss(), optimizer)
    with pytest.raises(UserError, match="one plain number"):
        backend.TrainStep(nn.WithLossCell(net, nn.MSELoss()), optimizer)


@pytest.mark.parametrize("mode", [ms.GRAPH_MODE, ms.PYNATIVE_MODE], indirect=True)
def test_dropouts_gradient_belongs_to_its_mask(mode):
    net = nn.SequentialCell(nn.Dropout(p=0.5)).set_train()
    backend.State(net)
    dropped, gradient = ms.value_and_grad(net)(ms.Tensor(np.ones(64, np.float32)))
    assert (
        np.array_equal(dropped.asnumpy(), gradient.asnumpy()) and 0 < np.count_nonzero(dropped.asnumpy()) < 64
    )
