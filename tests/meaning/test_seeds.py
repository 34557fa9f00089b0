"""The script's seed counts."""

import random
import sys

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

from common.frameworks.lightning import SaveCheckpoint
from common.frameworks.torch import State
from common.run import Run
from common.settings import Settings
from tests.harness.pipelines.running import NoModel

pytestmark = pytest.mark.long

DATA = torch.linspace(-1, 1, 64).reshape(16, 4)


@pytest.fixture(autouse=True)
def only_pytorch(monkeypatch):
    """Earlier tests in this process may have given these a seed."""
    for name in ("mindspore", "mindspore.dataset", "tensorflow"):
        monkeypatch.setitem(sys.modules, name, None)


def network():
    net = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 1, bias=False))
    torch.nn.init.ones_(net[1].weight)
    return net


def fine_tune(folder, script_seed=None, generator=None, **settings):
    if script_seed is not None:
        torch.manual_seed(script_seed)
    net = network()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    loader = DataLoader(DATA, 4, shuffle=True, generator=generator)
    with Run(Settings(output_dir=str(folder), epoch_size=2, **settings)) as run:
        run.resume(State(net, optimizer))
        for _ in run.epochs():
            for batch in run.iterate(loader):
                optimizer.zero_grad()
                (loss := (net(batch) - 1).square().mean()).backward()
                optimizer.step()
                run.step_done(loss=loss)
            run.epoch_done()
    return tuple(net[1].weight.flatten().tolist())


def test_three_seeds_give_three_models(tmp_path):
    models = [fine_tune(tmp_path / str(number), seed) for number, seed in enumerate((11, 22, 33, 11))]
    assert len(set(models)) == 3 and models[0] == models[3]
    assert fine_tune(tmp_path / "own", 11, seed=22) == models[1]


def test_the_seed_of_a_loaders_generator_counts(tmp_path):
    generators = {seed: torch.Generator().manual_seed(seed) for seed in (11, 22, 33)}
    assert len({fine_tune(tmp_path / str(seed), 1, each) for seed, each in generators.items()}) == 3


def test_an_unseeded_script_gets_seed_1_and_a_run_leaves_no_seed_behind(tmp_path):
    expected = fine_tune(tmp_path / "one", 1)
    torch.seed()
    assert fine_tune(tmp_path / "first") == fine_tune(tmp_path / "second") == expected
    assert fine_tune(tmp_path / "third", 22) == fine_tune(tmp_path / "fourth") != expected


def test_what_follows_a_run_draws_alike_whether_it_trained_or_was_finished(tmp_path):
    def draw_afterwards():
        random.seed(3)
        fine_tune(tmp_path, 3)
        return random.random(), torch.rand(()).item()

    assert draw_afterwards() == draw_afterwards()


def test_trials_differ_unless_the_script_seeds_each(program):
    machine = program("""
    import torch
    for trial in range(4):
        if trial in (0, 3):
            torch.manual_seed(5)
        with Run(epoch_size=1, ckpt_save_name=f"trial-{trial}") as run:
            run.resume(mean := Mean(), data="noise")
            for _ in run.epochs():
                for _ in run.iterate(range(4)):
                    run.step_done(loss=mean.step(run, torch.rand(())))
                run.epoch_done()
        print("mean", mean.value)
    """)
    machine.run(env={"DIE_AT": "trial-2:2"}, status=-9)
    restarted, straight = (
        [line for line in machine.run(*flags).splitlines() if line.startswith("mean")]
        for flags in ([], ["--train_url=", "--output_dir", "straight"])
    )
    assert restarted == straight and len(set(straight)) == 3 and straight[0] == straight[3]


def test_a_stream_that_seeds_its_own_split_keeps_it(tmp_path):
    def stream():
        random.seed(0)
        return (number for number in range(20) if random.random() < 0.6)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from stream()

    seen = []
    for stop in (13, 0):
        with Run(Settings(output_dir=str(tmp_path), epoch_size=2, stop_after_steps=stop)) as run:
            run.resume(NoModel())
            for _ in run.epochs():
                for number in run.iterate(DataLoader(Stream())):
                    seen.append(number.item())
                    run.step_done(loss=random.random())
                run.epoch_done()
    assert seen == 2 * list(stream())


def test_a_seed_from_the_clock_is_stored(tmp_path, capsys):
    expected = fine_tune(tmp_path / "straight", 11, torch.Generator().manual_seed(5))
    fine_tune(tmp_path / "broken", 11, torch.Generator().manual_seed(5), stop_after_steps=3)
    assert fine_tune(tmp_path / "broken", 12, torch.Generator().manual_seed(6)) == expected
    assert "seed was 11 and is now 12" in capsys.readouterr().err


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch, _):
        return (self.net(batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
def test_lightning_follows_seed_everything(tmp_path, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that it is removed afterwards

    def fit(seed):
        if seed:
            pl.seed_everything(seed)
        module, saver = Module(), SaveCheckpoint(2)
        trainer = pl.Trainer(max_epochs=2, callbacks=[saver], logger=False, default_root_dir=tmp_path)
        trainer.fit(module, DataLoader(DATA, 4, shuffle=True))
        return module.net[1].weight.tolist()

    assert fit(42) == fit(42) == fit(None) != fit(43)
