"""Model.train with Resumable, and MindSpore state beyond one network and one optimizer."""

import mindspore as ms
import mindspore.dataset as ds
import numpy as np
import pytest
from mindspore import nn

from common.frameworks.mindspore import Resumable, State, devices, dropout, setup
from common.run import Run
from common.settings import Settings
from tests.harness.support import ROOT, Machine, assert_survives_kills

pytestmark = pytest.mark.xdist_group("mindspore-callback")

X = np.random.default_rng(0).random((24, 4, 4, 1), np.float32)


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("common.run.progress.plots.optional", lambda module, output: None)


def train(machine, sink_size=0, **settings):
    machine.wipe()
    cfg = Settings(output_dir=str(machine.local), train_url=str(machine.store), epoch_size=2, **settings)
    with Run(cfg, setup) as run:
        ms.set_seed(1)
        samples = [(x, x.sum((0, 1))) for x in X]
        data = ds.GeneratorDataset(samples, ["x", "y"], shuffle=True, python_multiprocessing=False)
        data = data.map(ds.vision.RandomCrop(3), "x", num_parallel_workers=1)
        data = data.map(lambda x: x * np.float32(np.random.uniform(0.9, 1)), "x", num_parallel_workers=1)
        net = nn.SequentialCell([nn.Flatten(), nn.Dropout(p=0.2), nn.Dense(9, 1)])
        optimizer = nn.Momentum(net.trainable_params(), np.linspace(0.02, 0.001, 12).tolist(), 0.9)
        model = ms.Model(net, nn.MSELoss(), optimizer, metrics={"mse"})
        validation = ds.GeneratorDataset([(X[:4, :3, :3], X[:4].sum((1, 2)))], ["x", "y"], shuffle=False)
        resumable = Resumable(
            run, net, optimizer, evaluate=lambda: model.eval(validation), sink_size=sink_size
        )
        model.train(train_dataset=resumable.batches(data.batch(4)), callbacks=[resumable], **resumable.epochs)
    return optimizer


@pytest.mark.long
def test_the_example_survives_kills(tmp_path):
    script = ROOT / "examples/train_ms_model.py"
    straight, killed = (
        Machine(tmp_path / name, script, ["--epoch_size", 2]) for name in ("straight", "killed")
    )
    assert "loss is" in straight.run() and straight.result()["best"]["accuracy"] > 0.9
    killed.flags += ["--save_every_steps", 50]
    assert_survives_kills(killed.trial(), straight.outcome(), kills=1)
    assert killed.result()["exact"] is True


@pytest.mark.parametrize("sink_size", [0, 2])
def test_every_kind_of_stop_ends_the_same(tmp_path, capsys, sink_size):
    straight, broken = Machine(tmp_path / "straight"), Machine(tmp_path / "broken")
    train(straight, sink_size)
    for limit, step in ((4, 4), (2, 6), (1, 7 + bool(sink_size))):  # a sink is never cut
        train(broken, sink_size, stop_after_steps=limit)
        assert broken.result()["step"] == step
    for _ in range(2):  # the second finds it finished
        train(broken, sink_size)
        assert broken.outcome() == straight.outcome()
    assert "warning" not in capsys.readouterr().err


def test_eval_and_training_further(tmp_path, capsys):
    machine = Machine(tmp_path)
    train(machine)
    train(machine, mode="eval", ckpt_load_name="checkpoint")
    assert capsys.readouterr().out.splitlines()[-1] == f'{{"mse": {machine.result()["best"]["mse"]}}}'
    optimizer = train(machine, ckpt_load_name="checkpoint")
    assert machine.result()["step"] == 24 and optimizer.global_step.asnumpy() == 12  # its list began again


def test_dropout_drops_its_share_with_a_new_mask_each_time():
    layer = nn.SequentialCell([nn.Dropout(p=0.3), nn.PReLU()]).set_train()
    State(layer, nn.SGD(layer.trainable_params()))
    ones = ms.Tensor(np.ones((100, 1000), np.float32))
    first, second = (layer(ones).asnumpy().ravel() for _ in range(2))
    assert np.mean(first == 0) == pytest.approx(0.3, abs=0.005) and first.mean() == pytest.approx(1, abs=0.01)
    assert (
        abs(np.corrcoef(first, second)[0, 1]) < 0.01 and abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.01
    )
    assert (layer.set_train(False)(ones).asnumpy() == 1).all()


@pytest.mark.parametrize(
    ("make", "shared_axes"),
    [
        (lambda: nn.Dropout(p=0.25), ()),
        (lambda: nn.Dropout(keep_prob=0.75), ()),
        (lambda: nn.Dropout1d(0.25), (2,)),
        (lambda: nn.Dropout2d(0.25), (2, 3)),
        (lambda: nn.Dropout3d(0.25), (2, 3, 4)),
    ],
)
def test_stock_dropout_keeps_its_meaning_and_its_masks_are_restored(tmp_path, make, shared_axes):
    net = nn.SequentialCell([make(), nn.PReLU()]).set_train()
    state, layer = State(net), net[0]
    ones = ms.Tensor(np.ones((100, 100, *[2] * len(shared_axes)), np.float32))
    first = layer(ones).asnumpy()
    assert np.unique(first) == pytest.approx([0, 4 / 3]) and first.mean() == pytest.approx(1, abs=0.02)
    assert not np.ptp(first, shared_axes).any() and list(state.shapes()) == ["1.w"]
    state.capture()(tmp_path)
    second = layer(ones).asnumpy()
    state.restore(tmp_path)
    assert (layer(ones).asnumpy() == second).all() and (first != second).any()
    assert (layer.set_train(False)(ones).asnumpy() == 1).all()


def test_each_save_holds_the_values_of_the_moment_it_was_captured(tmp_path):
    devices.run_first_operator()
    net = nn.Dense(2, 2)
    state = State(net)
    for value in (1, 2):
        net.weight.set_data(ms.ops.full((2, 2), value, dtype=ms.float32))
        write = state.capture()
        net.weight.set_data(ms.ops.zeros((2, 2)))
        write(tmp_path)
        state.restore(tmp_path)
        assert (net.weight.asnumpy() == value).all()


def test_a_checkpoint_without_the_state_of_dropout_is_not_exact(tmp_path):
    State(nn.SequentialCell([nn.Dropout(p=0.0), nn.Dense(2, 2)])).capture()(tmp_path)
    (tmp_path / "optimizer.ckpt").unlink(missing_ok=True)
    state = State(nn.SequentialCell([nn.Dropout(p=0.5), nn.Dense(2, 2)]))
    state.restore(tmp_path)
    assert "did not store the random state of dropout" in state.left_out()[0]


def test_two_optimizers_a_parameter_named_momentum_and_a_mask(tmp_path):
    def make(shift):
        nets = [nn.Dense(2, 2), nn.Dense(2, 2)]
        nets[0].mask = ms.Parameter(ms.Tensor([-np.inf], ms.float32), requires_grad=False)
        own = ms.Parameter(ms.Tensor([0.0]), name="momentum_of_the_teacher")
        optimizers = [nn.Momentum(net.trainable_params(), 0.1, 0.9) for net in nets]
        values = [own, nets[1].weight, *(each.moments[0] for each in optimizers)]
        for number, parameter in enumerate(values):
            parameter.set_data(ms.Tensor(np.full(parameter.shape, number + shift, np.float32)))
        return State(*nets, *optimizers, own), values

    make(shift=1)[0].capture()(tmp_path)
    state, values = make(shift=100)
    state.restore(tmp_path)
    assert [parameter.asnumpy().mean() for parameter in values] == [1, 2, 3, 4]


class WithAverage(nn.TrainOneStepCell):
    """As mindcv's training cell, it has parameters of its own."""

    def __init__(self, network, optimizer):
        super().__init__(network, optimizer)
        self.average = ms.Parameter(ms.Tensor(0.0), "average", requires_grad=False)

    def construct(self, x, y):
        loss = super().construct(x, y)
        ms.ops.assign(self.average, 0.5 * self.average + loss)
        return loss


class Scores(ms.train.Callback):
    def __init__(self):
        self.seen = 0

    def on_train_epoch_end(self, run_context):
        facts = run_context.original_args()
        facts.optimizer = facts.train_network.optimizer
        facts.eval_results = {"eval_loss": [0.5, 0.3, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8][facts.cur_epoch_num - 1]}


def test_stock_callbacks_and_the_training_cell_are_saved_without_being_listed(tmp_path, capsys):
    def ending(name, **settings):
        with Run(Settings(train_url=str(tmp_path / name), epoch_size=8, **settings), setup) as run:
            ms.set_seed(1)
            net = nn.Dense(16, 1)
            optimizer = nn.Momentum(net.trainable_params(), 0.01, 0.9)
            cell = WithAverage(nn.WithLossCell(net, nn.MSELoss()), optimizer)
            rows = X.reshape(24, 16)
            data = ds.NumpySlicesDataset((rows, rows[:, :1]), shuffle=False).batch(12)
            stopping = ms.train.EarlyStopping(patience=3, restore_best_weights=True)
            callbacks = [Scores(), ms.train.ReduceLROnPlateau(patience=2), stopping]
            resumable = Resumable(run, net, optimizer, stopping)
            batches = resumable.batches(data)
            ms.Model(cell).train(train_dataset=batches, callbacks=[*callbacks, resumable], **resumable.epochs)
        values = net.weight, cell.average, optimizer.learning_rate
        return run.record.epoch, [each.asnumpy().tolist() for each in values]

    for steps in (5, 1, 1):
        ending("broken", stop_after_steps=steps)
    assert ending("broken") == (expected := ending("straight")) and expected[0] == 5
    said = capsys.readouterr().err
    assert "seen of the callback Scores is not saved" in said and "no longer exact" not in said


def test_eager_and_compiled_dropout_draw_the_same_masks():
    layer = nn.Dropout(p=0.3).set_train()
    State(nn.SequentialCell(layer, nn.Dense(2, 2)))
    values, count = ms.Tensor(np.ones((300, 300), np.float32)), dropout.COUNT.asnumpy().copy()
    compiled = ms.jit(layer.construct)(values).asnumpy()
    dropout.COUNT.set_data(ms.Tensor(count))
    assert np.array_equal(layer.construct(values).asnumpy(), compiled)
