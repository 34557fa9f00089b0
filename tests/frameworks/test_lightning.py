import os
import shutil
import threading
import zipfile
from contextlib import contextmanager
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.demos import boring_classes

from common.errors import StoreError, UserError
from common.frameworks.lightning import SaveCheckpoint
from common.frameworks.lightning.ranking import PACKAGES
from tests.harness.support import flip_a_bit, snapshot
from tests.programs.lightning_user import train

pytestmark = [pytest.mark.xdist_group("lightning"), pytest.mark.filterwarnings("ignore")]
TOP = ["epoch=1-step=16.ckpt", "epoch=3-step=32.ckpt", "epoch=6-step=56.ckpt"]


@pytest.fixture(autouse=True)
def forget_the_seed():
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return train(tmp_path_factory.mktemp("straight"), None)[0]


def members(store):
    return zipfile.ZipFile(store / "logs.zip").namelist()


def checkpoints(store):
    return [Path(name).name for name in members(store) if name.endswith(".ckpt")]


@contextmanager
def refusal(capsys, text, status=2):
    with pytest.raises(SystemExit) as ending:
        yield
    assert ending.value.code == status and text in capsys.readouterr().err


def keep_only_the_archive(store):
    """As an earlier release delivered it."""
    shutil.rmtree(store / "checkpoint")
    (store / "checkpoint.ckpt").unlink()


def with_noise(samples):
    return [torch.stack([x for (x,) in samples]) + torch.rand(1) / 10]


def as_in_the_first_release(path):
    checkpoint = torch.load(path)
    for state in checkpoint["callbacks"].values():
        del state["run"], state["is_strict"]
    torch.save(checkpoint, path)


@pytest.mark.parametrize(("package", "workers"), [("lightning.pytorch", 0), ("pytorch_lightning", 1)])
def test_resume_on_empty_machines_is_exact_and_keeps_the_ranking(tmp_path, straight, package, workers):
    for epochs in (3, 6, 8):  # the second start goes on from epoch 2; the third from 3, and past max_epochs
        weights, saver = train(tmp_path / f"disk{epochs}", tmp_path / "store", epochs, package, workers)
        shutil.rmtree(tmp_path / f"disk{epochs}")
    assert weights == straight
    assert checkpoints(tmp_path / "store") == TOP and Path(saver.best_model_path).name == TOP[1]
    rows = zipfile.ZipFile(tmp_path / "store/logs.zip").read("metrics.csv").splitlines()
    assert len(rows) == 1 + 8 * (8 + 1)  # each step and each validation, once


def test_validation_every_other_epoch(tmp_path):
    sparse = {"trainer": {"check_val_every_n_epoch": 2}}
    train(tmp_path / "first", tmp_path / "store", 5, **sparse)
    assert checkpoints(tmp_path / "store") == TOP[:2]
    assert train(tmp_path / "second", tmp_path / "store", **sparse)[0] == train(tmp_path, None, **sparse)[0]


def test_an_early_stop_stays_stopped(tmp_path):
    def stopping(name):
        trainer = {"callbacks": [pl.callbacks.EarlyStopping("val_loss", patience=2)]}
        return train(tmp_path / name, tmp_path / "store", trainer=trainer, save_last=True)[0]

    assert stopping("first") == stopping("second") and "last.ckpt" in checkpoints(tmp_path / "store")


@pytest.mark.parametrize("filename", ["best", "{epoch}/{val_loss}"])
def test_file_names_of_ones_own(tmp_path, straight, filename):
    options = {"filename": filename, "save_top_k": 1}
    train(tmp_path / "first", tmp_path / "store", 5, **options)
    assert torch.load(SaveCheckpoint(1, path_final_save=tmp_path / "store").fetch_latest())["epoch"] == 3
    weights, saver = train(tmp_path / "second", tmp_path / "store", **options)
    assert weights == straight and Path(saver.best_model_path).is_file()


def test_a_finished_run_still_has_its_best_and_sends_nothing(tmp_path):
    train(tmp_path / "first", tmp_path / "store", 4)
    before = (tmp_path / "store/logs.zip").read_bytes()
    assert Path(train(tmp_path / "second", tmp_path / "store", 4)[1].best_model_path).is_file()
    assert (tmp_path / "store/logs.zip").read_bytes() == before


def test_a_time_limit_and_another_monitor_lose_nothing(tmp_path, straight):
    timer = pl.callbacks.Timer({"seconds": 0}, interval="epoch")
    train(tmp_path / "first", tmp_path / "store", trainer={"callbacks": [timer]}, save_last=True)
    assert train(tmp_path / "second", tmp_path / "store")[0] == straight
    train(tmp_path / "third", tmp_path / "store", monitor="loss", save_top_k=1)
    assert set(TOP) <= set(checkpoints(tmp_path / "store"))


def test_late_start_cadence_and_misses(tmp_path, capsys):
    train(tmp_path, tmp_path / "store", no_save_before_epoch=2, every_n_epochs=2, save_top_k=1, verbose=True)
    assert checkpoints(tmp_path / "store") == [TOP[1]]
    assert "Epoch 5: val_loss 0.8 is not among the top: 0.4." in capsys.readouterr().out


def test_a_mistyped_monitor_is_refused_and_its_epoch_is_kept(tmp_path, straight, capsys):
    with refusal(capsys, "set monitor to one of loss, val_loss"):
        train(tmp_path / "first", tmp_path / "store", monitor="val_los", mode="min")
    assert checkpoints(tmp_path / "store") == ["unranked.ckpt"]
    assert train(tmp_path / "second", tmp_path / "store")[0] == straight


def test_the_direction_of_a_metric_is_known_or_asked_for(tmp_path):
    def best(monitor, **options):
        saver = train(tmp_path / monitor, None, 3, scores=[monitor], monitor=monitor, **options)[1]
        return torch.load(saver.best_model_path)["epoch"]

    with pytest.raises(UserError, match='mode="max" or mode="min"'):
        best("distance")
    assert (best("val_acc"), best("hd95"), best("distance", mode="min")) == (0, 1, 1)


def test_a_run_that_took_the_lowest_accuracy_for_the_best_is_ranked_again(tmp_path, straight):
    options = {"scores": ["val_acc"], "monitor": "val_acc"}
    train(tmp_path / "first", tmp_path / "store", 3, mode="min", **options)
    weights, saver = train(tmp_path / "second", tmp_path / "store", **options)
    assert weights == straight and torch.load(saver.best_model_path)["epoch"] == 0
    assert [torch.load(path)["epoch"] for path in sorted(saver.best_k_models)] == [0, 5, 7]


def test_another_monitor_does_not_change_the_training(tmp_path, straight):
    train(
        tmp_path / "first", tmp_path / "store", 3
    )  # the scheduler lowers the learning rate after this epoch
    assert train(tmp_path / "second", tmp_path / "store", monitor="loss")[0] == straight


def test_augmentation_in_persistent_workers_resumes_exactly(tmp_path):
    options = {"workers": 1, "loader": {"persistent_workers": True, "collate_fn": with_noise}}
    for epochs in (2, 4):
        weights, _ = train(tmp_path / f"disk{epochs}", tmp_path / "store", epochs, **options)
    assert weights == train(tmp_path / "straight", None, 4, **options)[0]


def test_an_epoch_that_was_cut_short_ends_the_run(tmp_path, straight, capsys):
    store, limited = tmp_path / "store", {"trainer": {"max_steps": 20}, "save_last": True}
    weights, _ = train(tmp_path / "first", store, **limited)
    assert train(tmp_path / "second", store, **limited)[0] == weights
    with refusal(capsys, "cut short"):
        train(tmp_path / "third", store)
    complete = Path(SaveCheckpoint(1, path_final_save=store).fetch_latest()).with_name(TOP[0])
    assert train(tmp_path / "fourth", store, start=complete)[0] == straight


def test_with_no_logger_and_no_monitor_only_checkpoints_go(tmp_path):
    (tmp_path / "data.bin").write_text("private")
    train(
        tmp_path,
        tmp_path / "store",
        2,
        trainer={"logger": False, "default_root_dir": tmp_path},
        monitor=None,
        save_top_k=None,
    )
    assert members(tmp_path / "store") == [f"checkpoints/{TOP[0]}", "latest", "run"]


def test_an_outage_keeps_the_old_archive(tmp_path, bucket, straight, capsys):
    train(tmp_path / "first", bucket.url, 2)
    bucket.fault = lambda method, _: 403 if method == "PUT" else None
    with refusal(capsys, "check path_final_save", status=1):
        train(tmp_path / "second", bucket.url)
    bucket.fault = lambda *_: 403
    with pytest.raises(StoreError):  # not a fresh start
        train(tmp_path / "third", bucket.url)
    bucket.fault = lambda *_: None
    assert train(tmp_path / "fourth", bucket.url)[0] == straight
    with pytest.raises(UserError, match="not supported"):
        SaveCheckpoint(1, path_final_save="ftp://127.0.0.1/x")


def hooks_called(folder, callbacks, **options):
    called = []

    def noting(name):
        return lambda _, trainer, *args, **more: called.append(
            (name, trainer.current_epoch, trainer.global_step)
        )

    hooks = [name for name in vars(pl.Callback) if name.startswith("on_") and "checkpoint" not in name]
    watch = type("Watch", (pl.Callback,), {name: noting(name) for name in hooks})()
    module, data = boring_classes.BoringModel(), boring_classes.RandomDataset(32, 7)
    loader = torch.utils.data.DataLoader(data)
    trainer = pl.Trainer(callbacks=[watch, *callbacks], default_root_dir=folder, **options)
    trainer.fit(module, loader, loader)
    return called


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 2, "accumulate_grad_batches": 3, "val_check_interval": 2},
        {"max_steps": 10, "check_val_every_n_epoch": None, "val_check_interval": 4},
        {"max_epochs": 3, "check_val_every_n_epoch": 2, "reload_dataloaders_every_n_epochs": 1},
        {"max_epochs": 2, "overfit_batches": 2},
        {"fast_dev_run": 2},
    ],
)
def test_our_loop_calls_the_hooks_as_lightnings_does(tmp_path, options):
    saver = SaveCheckpoint(2, path_final_save=tmp_path / "store")
    assert hooks_called(tmp_path, [saver], **options) == hooks_called(tmp_path, [], **options)


def test_an_epoch_that_has_become_shorter_still_steps_its_scheduler(tmp_path):
    class Shrinking(boring_classes.BoringModel):
        def on_train_epoch_end(self):
            data.len -= 2

    for callbacks in ([], [SaveCheckpoint(3)]):
        data = boring_classes.RandomDataset(32, 8)
        trainer = pl.Trainer(max_epochs=3, callbacks=callbacks, default_root_dir=tmp_path, logger=False)
        trainer.fit(Shrinking(), torch.utils.data.DataLoader(data))
        assert (trainer.global_step, trainer.lr_scheduler_configs[0].scheduler.last_epoch) == (18, 3)


def test_no_private_name_hides_one_of_lightnings():
    private = [
        name for each in SaveCheckpoint.__mro__[:2] for name in vars(each) if name[1] != "_" == name[0]
    ]
    assert private and not [name for name in private if hasattr(pl.callbacks.ModelCheckpoint, name)]


def test_a_strategy_that_saves_folders_is_refused_before_it_trains(tmp_path, capsys):
    class Sharded(pl.strategies.SingleDeviceStrategy):
        _save_distributed_checkpoint = pl.strategies.ModelParallelStrategy()._save_distributed_checkpoint

    with refusal(capsys, "saves each checkpoint as a folder"):
        train(tmp_path, tmp_path / "store", trainer={"strategy": Sharded()})
    assert not (tmp_path / "store").exists()


def test_a_checkpoint_from_inside_an_epoch_is_refused_or_passed_over(tmp_path, straight, capsys):
    inside = pl.callbacks.ModelCheckpoint(tmp_path / "inside", every_n_train_steps=11)
    train(tmp_path / "first", tmp_path / "store", 2, trainer={"callbacks": [inside]})
    with refusal(capsys, "from inside an epoch"):
        train(tmp_path / "second", tmp_path / "other", start=inside.best_model_path)
    # As after Slurm's requeue, the run's own newest save is the one to go on from.
    assert train(tmp_path / "third", tmp_path / "store", start=inside.best_model_path)[0] == straight


def test_a_stored_learning_rate_never_replaces_another_in_silence(tmp_path, capsys):
    train(tmp_path / "first", tmp_path / "store", 2)
    with refusal(capsys, "lr was 0.01 and is now 0.1"):
        train(tmp_path / "second", tmp_path / "store", lr=0.1)


def test_a_backbone_stays_unfrozen_after_a_resume(tmp_path):
    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
            self.head = torch.nn.Linear(4, 1)

        def training_step(self, x, _):
            return (self.head(self.backbone(x)) - x.sum(1, keepdim=True)).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.head.parameters(), 0.01)

    def fit(name, epochs):
        saver = SaveCheckpoint(epochs, seed=1, path_final_save=tmp_path / name)
        callbacks = [saver, pl.callbacks.BackboneFinetuning(1, train_bn=False)]
        options = {
            "default_root_dir": tmp_path / f"{name}{epochs}",
            "enable_progress_bar": False,
            "logger": False,
        }
        net, loader = (
            Net(),
            torch.utils.data.DataLoader(torch.linspace(-1, 1, 48).reshape(16, 3), 4, shuffle=True),
        )
        pl.Trainer(max_epochs=epochs, callbacks=callbacks, **options).fit(
            net, loader, ckpt_path=saver.fetch_latest()
        )
        return {key: tensor.tolist() for key, tensor in net.state_dict().items()}

    for epochs in (1, 3):
        fit("broken", epochs)
    assert fit("broken", 5) == fit("straight", 5)


def test_an_inexact_version_of_lightning_is_refused_for_a_new_run(tmp_path, monkeypatch, straight):
    path = train(tmp_path / "first", None, 2)[1].best_model_path
    as_in_the_first_release(path)
    for package in PACKAGES:
        monkeypatch.setattr(package, "__version__", "2.5.2")
    with pytest.raises(UserError, match=r"install 2\.5\.6 or newer"):
        train(tmp_path / "second", None)
    assert train(tmp_path / "third", None, start=path)[0] == straight


def test_an_earlier_releases_damaged_archive_falls_back_to_its_previous_one(tmp_path, straight, capsys):
    store = tmp_path / "store"
    train(tmp_path / "first", store, 2)
    keep_only_the_archive(store)
    shutil.copy(store / "logs.zip", store / "logs.previous.zip")
    flip_a_bit(store / "logs.zip")
    shutil.copytree(store, tmp_path / "lost", ignore=shutil.ignore_patterns("*.previous.zip"))
    damaged = (store / "logs.zip").read_bytes()
    assert train(tmp_path / "second", store)[0] == straight and checkpoints(store) == TOP
    assert [path.read_bytes() for path in store.glob("logs.damaged-*")] == [damaged]
    assert "logs.zip is damaged" in capsys.readouterr().err
    with pytest.raises(UserError, match="cannot unpack"):  # not a fresh start
        train(tmp_path / "third", tmp_path / "lost")


def test_training_does_not_wait_for_the_store(tmp_path, bucket, straight):
    has_trained = threading.Event()

    class Watch(pl.Callback):
        def on_train_epoch_start(self, trainer, pl_module):
            if trainer.current_epoch:
                assert Path(trainer.checkpoint_callback.best_model_path).is_file()

        def on_train_end(self, trainer, pl_module):
            has_trained.set()

    def hold_uploads(method, path):
        return 500 if method == "PUT" and ".zip" in path and not has_trained.wait(20) else None

    bucket.fault = hold_uploads
    assert train(tmp_path / "first", bucket.url, trainer={"callbacks": [Watch()]})[0] == straight
    assert sum(".zip" in path for path in bucket.paths("PUT")) <= 3
    assert torch.load(SaveCheckpoint(1, path_final_save=bucket.url).fetch_latest())["epoch"] == 6


def test_a_run_never_replaces_one_that_it_did_not_continue(tmp_path, capsys):
    store = tmp_path / "store"
    train(tmp_path / "first", store, 2)
    others = train(tmp_path / "other", None, 1)[1].best_model_path
    before = snapshot(store)
    with refusal(capsys, "holds a finished run"):
        train(tmp_path / "second", store, 2, start=None)
    with refusal(capsys, "holds another run"):
        train(tmp_path / "second", store, start=others)
    assert snapshot(store) == before
    keep_only_the_archive(store)
    with refusal(capsys, "logs.zip is from another run"):
        train(tmp_path / "second", store, start=others)
    assert snapshot(store)["logs.zip"] == before["logs.zip"] and not list(
        (tmp_path / "second").rglob("*.ckpt")
    )


def test_a_users_own_file_at_the_destination_stays(tmp_path, capsys):
    (tmp_path / "store").mkdir()
    with zipfile.ZipFile(tmp_path / "store/logs.zip", "w") as archive:
        archive.writestr("thesis.txt", "mine")
    before = snapshot(tmp_path / "store")
    with refusal(capsys, "another path_final_save"):
        train(tmp_path / "disk", tmp_path / "store", start=None)
    assert snapshot(tmp_path / "store") == before


def test_an_archive_that_arrives_during_training_stays(tmp_path):
    store = tmp_path / "store"

    class Arrive(pl.Callback):
        def on_train_start(self, trainer, pl_module):
            (store / "logs.zip").write_text("theirs")

    train(tmp_path / "disk", store, 2, trainer={"callbacks": [Arrive()]})
    assert (store / "logs.zip").read_text() == "theirs" and checkpoints(store / "checkpoint/files")


def test_a_local_checkpoint_that_was_never_delivered_continues_the_archive(tmp_path, straight):
    train(tmp_path / "first", tmp_path / "store", 2)
    delivered = SaveCheckpoint(1, path_final_save=tmp_path / "store").fetch_latest()
    local = train(tmp_path / "second", None, 4, start=delivered)[1].best_model_path
    assert train(tmp_path / "third", tmp_path / "store", start=local)[0] == straight
    assert set(TOP) <= set(checkpoints(tmp_path / "store"))


def test_a_users_files_and_links_in_its_folders_are_neither_changed_nor_sent(tmp_path, straight):
    store, logs, photos = tmp_path / "store", tmp_path / "disk/logs/version_0", tmp_path / "photos"
    train(tmp_path / "first", store, 3, save_last=True)
    names = ["notes.txt", "checkpoints/last.ckpt", "checkpoints/epoch=0-step=8.ckpt", "checkpoints/old.ckpt"]
    own = [photos / "cat.jpg", *(logs / name for name in names)]
    for path in own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("private")

    class Link(pl.Callback):
        def on_train_start(self, trainer, pl_module):
            (logs / "photos").symlink_to(photos)
            (logs / "cat.jpg").symlink_to(own[0])

    trainer = {"logger": pl.loggers.TensorBoardLogger(tmp_path / "disk", "logs", 0), "callbacks": [Link()]}
    assert train(tmp_path / "disk", store, trainer=trainer, save_last=True)[0] == straight
    assert {path.read_text() for path in own} == {"private"}
    with zipfile.ZipFile(store / "logs.zip") as archive:
        assert b"private" not in map(archive.read, archive.namelist())
        assert any(name.startswith("events.out") for name in archive.namelist())
    assert set(TOP) < set(checkpoints(store))


class Crash(pl.Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_train_epoch_start(self, trainer, _):
        if trainer.current_epoch == self.epoch:
            raise MemoryError

    def on_train_end(self, trainer, _):
        if self.epoch == "end":
            raise MemoryError


@pytest.mark.parametrize("has_batch_norm", [False, True])
def test_stochastic_weight_averaging_resumes_and_its_average_is_delivered(tmp_path, has_batch_norm):
    def start(disk, store, crash_at=None):
        callbacks = [Crash(crash_at), pl.callbacks.StochasticWeightAveraging(0.05, 3, annealing_epochs=20)]
        options = {"trainer": {"callbacks": callbacks}, "has_batch_norm": has_batch_norm, "save_last": True}
        return train(tmp_path / disk, tmp_path / store, 6, **options)

    expected, saver = start("straight", "other")
    for path in (saver.fetch_latest(), saver.last_model_path):
        assert {name: each.tolist() for name, each in torch.load(path)["state_dict"].items()} == expected
    for crash_at in (2, 4, "end"):
        with pytest.raises(MemoryError):
            start(f"disk-{crash_at}", "store", crash_at)
    for disk in ("last", "finished"):
        assert start(disk, "store")[0] == expected and "averaged.ckpt" in checkpoints(tmp_path / "store")


class OwnNoise:
    def __init__(self):
        self.random = np.random.default_rng()

    def __call__(self, samples):
        return [torch.stack([x for (x,) in samples]) + self.random.random()]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_that_the_data_holds_resumes(tmp_path, workers):
    def start(disk, store, epochs):
        loader = {"collate_fn": OwnNoise(), "persistent_workers": bool(workers)}
        return train(tmp_path / disk, tmp_path / store, epochs, workers=workers, loader=loader)[0]

    start("first", "store", 2)
    assert start("second", "store", 4) == start("straight", "other", 4)
