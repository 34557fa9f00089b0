"""Trainer's own checkpoint folder as a State. What `from_pretrained` opens lies in a folder of its own."""

from __future__ import annotations

import copy
import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel, Trainer, TrainerState
from transformers.trainer_callback import ExportableState

from common.errors import NonFiniteError
from common.frameworks.generic import plain
from common.frameworks.generic.digests import BUFFERS, OPTIMIZER, WEIGHTS
from common.frameworks.huggingface.adapters import adapter_of
from common.frameworks.huggingface.position import Position
from common.frameworks.torch import devices
from common.frameworks.torch.digests import digests_of
from common.frameworks.torch.optimizers import options_of
from common.frameworks.torch.state import State as TorchState
from common.frameworks.torch.weights_files import (
    allowing_numbers,
    load_fitting,
    read,
    shapes_of,
    try_way_back,
)
from common.run import state

PROGRESS_FILE, OWN_FILE = "trainer_state.json", "position.pth"
OTHERS = "others"
BESIDE_THE_MODEL = (PROGRESS_FILE, "optimizer.pt", "scheduler.pt", "scaler.pt")
PICKLED_ARGUMENTS = "training_args.bin"  # no resume reads it, and it may hold a hub token
TIMINGS = ("_runtime", "_per_second", "_time")


class State(state.State):
    """Trainer restores itself later, inside `train`, from the folder `stored`."""

    weights_file = "model"
    best_file = "best"
    keeps_position = prints_metrics = True
    has_loss_scale = True  # Trainer goes on after a NaN loss too, such as that of a batch with no labels
    likely_cause = (
        "something that Trainer does not save, such as a second model that is not among Resumable's others, the "
        "samples that a subclass keeps for several steps, or a callback that is no ExportableState"
    )

    def __init__(self, trainer: Trainer, scratch: Path, others: Sequence[Any]) -> None:
        self.trainer, self.scratch = trainer, scratch
        self.stored: str | None = None
        self.is_row_pending = False  # the trainer has evaluated, and the run's history does not have that yet
        self._save_checkpoint, self._load_generators = trainer._save_checkpoint, trainer._load_rng_state
        self._load_from_checkpoint = trainer._load_from_checkpoint
        self._adapter = adapter_of(trainer.model)
        if self._adapter:
            self._adapter.check_export()
        self._others = TorchState(torch.nn.Module(), *others) if others else None
        self.base_model = self._adapter.base_model if self._adapter else ""
        self._own: dict[str, Any] = {}  # what this rank stored beside Trainer's files
        self._first_options: list[dict[str, Any]] = []
        self._unlogged_loss: Any = 0.0
        self._summed_since = 0  # the step of the log line that it follows
        self._loss_to_add = 0.0
        self._has_begun = False
        self._updates = devices.UpdateCounter()

    def shapes(self) -> dict[str, list[int]]:
        trained = {name: p for name, p in self.trainer.model.named_parameters() if p.requires_grad}
        return shapes_of(trained if self._adapter else self.trainer.model.state_dict())

    def environment(self) -> dict[str, Any]:
        return devices.environment_of(self.trainer.model)

    def count_devices(self) -> tuple[int, int]:
        used, seen = devices.count(self.trainer.model)
        return max(used, self.trainer.args.n_gpu), seen

    def count_updates(self) -> tuple[Any, ...]:
        return self._updates.count(self.trainer.accelerator.scaler)

    def restore_environment(self, stored: Mapping[str, Any]) -> None:
        devices.restore_threads(stored, self.environment())

    def learning_rate(self) -> float:
        return float(self.trainer.optimizer.param_groups[0]["lr"])

    def has_unused_gradients(self) -> bool:
        return self.is_row_pending  # the save waits for that row

    def left_out(self) -> list[str]:
        if self.trainer.args.dataloader_persistent_workers:
            return ["persistent workers keep random generators: set dataloader_persistent_workers=False"]
        return []

    def try_way_back(self) -> None:
        try_way_back(OPTIMIZER, self.trainer.optimizer.state_dict())
        try_way_back("the scheduler", self.trainer.lr_scheduler.state_dict())
        if self._others:
            self._others.try_way_back()

    def digests(self) -> dict[str, str]:
        if not self._has_begun:
            return {}
        trainer, model = self.trainer, self.trainer.model
        buffers = dict(model.named_buffers())
        of_others = self._others.digests() if self._others else {}
        return {f"{name} among the others": each for name, each in of_others.items()} | digests_of(
            {
                WEIGHTS: {name: p for name, p in model.named_parameters() if p.requires_grad},
                BUFFERS: {name: each for name, each in model.state_dict().items() if name in buffers},
                OPTIMIZER: trainer.optimizer.state_dict(),
                "the scheduler": trainer.lr_scheduler.state_dict(),
            }
        )

    def parts(self, rank: int) -> list[state.Part]:
        folder = self._let_trainer_save()
        own = {
            "position": self.position.stored(),
            "options": self._first_options,
            "last_logged": self.trainer._globalstep_last_logged,
            "unlogged_loss": float(self._loss_since_the_log()),
        }
        if self.trainer.args.n_gpu > 1:  # in one process, Trainer keeps only the first one's generator
            own["generators"] = torch.cuda.get_rng_state_all()
        torch.save(own, folder / OWN_FILE)
        of_rank = [folder / OWN_FILE, *folder.glob("rng_state*.pth")]
        parts = [state.Part(_mover(of_rank), is_per_rank=True)]
        if rank:
            return parts
        (folder / PICKLED_ARGUMENTS).unlink(missing_ok=True)
        _drop_what_varies(folder / PROGRESS_FILE)
        if self._adapter:
            self._adapter.complete(folder)
        beside = [path for path in folder.iterdir() if path.name in BESIDE_THE_MODEL]
        of_model = [path for path in folder.iterdir() if path not in (*beside, *of_rank)]
        parts += [state.Part(_mover(beside)), state.Part(_mover(of_model), self.weights_file)]
        if self._others:
            parts.append(state.Part(self._others.capture(), OTHERS))
        return [state.Part(self._check_finite()), *parts]

    def restore(self, folder: Path) -> None:
        (self.scratch / "stored").mkdir(parents=True)
        self.stored = str(self.scratch / "stored")
        self._link([*(folder / self.weights_file).iterdir(), *(folder / name for name in BESIDE_THE_MODEL)])
        if self._others and (folder / OTHERS).is_dir():
            self._others.restore(folder / OTHERS)

    def restore_rank(self, folder: Path) -> None:
        self._link(list(folder.iterdir()))
        self._own = read(folder / OWN_FILE)

    def load_weights(self, path: Path, partial: bool) -> None:
        self.trainer.model_init = None  # it would replace these weights
        if not path.is_dir():
            load_fitting(self.trainer.model, path, read(path), partial)
            return
        self.load_model(self._load_from_checkpoint, str(path))

    def make_model(self, model_init: Callable[..., Any], *trial: Any) -> Any:
        """With `model_init`, Trainer makes its model again as it begins."""
        model = model_init(*trial)
        self._adapter = adapter_of(model)
        return model

    def load_model(self, load: Callable[[str], None], folder: str) -> None:
        """`load` is Trainer's own way, which cannot read all that Trainer saves."""
        model, path = self.trainer.model, Path(folder)
        if self._adapter:
            self._adapter.load(load, path)
        elif isinstance(model, PreTrainedModel) and _names_in(path) - model.state_dict().keys():
            # Such as ViT, which is saved under older names. Trainer would skip those tensors.
            widest = max((p.dtype for p in model.parameters()), key=lambda dtype: dtype.itemsize)
            model.load_state_dict(type(model).from_pretrained(path, dtype=widest).state_dict())
        else:
            load(folder)

    def take_finished(self) -> None:
        assert self.stored
        self.load_weights(Path(self.stored), partial=False)
        self.trainer.state = TrainerState.load_from_json(f"{self.stored}/{PROGRESS_FILE}")
        self.trainer.state.is_local_process_zero = self.trainer.is_local_process_zero()
        self.trainer.state.is_world_process_zero = self.trainer.is_world_process_zero()

    def begin_new_schedule(self) -> None:
        """Trainer cannot go on after its last step, so it begins anew from the weights."""
        assert self.stored
        self.load_weights(Path(self.stored), partial=False)
        self.stored, self._own = None, {}

    def load_optimizer(self, load: Callable[[str | None], None], folder: str | None) -> None:
        """A value that the script now sets differently beats the stored one. Trainer would ignore it."""
        optimizer, scheduler = self.trainer.optimizer, self.trainer.lr_scheduler
        self._note_first_options()
        with allowing_numbers():
            load(folder)
        for group, then, now in zip(
            optimizer.param_groups, self._own.get("options", ()), self._first_options
        ):
            changed = {
                key: value for key, value in plain.decode(now, group).items() if now[key] != then.get(key)
            }
            if "initial_lr" in changed:
                changed["lr"] = group["lr"] * changed["initial_lr"] / (group["initial_lr"] or 1)
                scheduler.base_lrs = [each["initial_lr"] for each in self._first_options]
            group.update(changed)

    def begin(self, loader: Any) -> None:
        """Once Trainer has restored itself: take back what it leaves out."""
        trainer, own = self.trainer, self._own
        self.position = Position(trainer, loader, own.get("position"), self._load_all_generators)
        self._has_begun = True
        if not self.stored:
            self._note_first_options()
            return
        trainer._globalstep_last_logged = self._summed_since = own.get(
            "last_logged", trainer.state.global_step
        )
        self._unlogged_loss = self._loss_to_add = own.get("unlogged_loss", 0.0)
        # Such as the patience of early stopping, which Trainer forgets by default.
        stored = copy.deepcopy(trainer.state.stateful_callbacks)
        for callback in trainer.callback_handler.callbacks:
            found = isinstance(callback, ExportableState) and stored.get(type(callback).__name__)
            if found:
                vars(callback).update((found.pop(0) if isinstance(found, list) else found)["attributes"])

    def for_the_log(self, loss: torch.Tensor) -> torch.Tensor:
        """Trainer logs the mean loss since its last log line, and a restart must not lose part of that sum."""
        self._unlogged_loss = self._loss_since_the_log() + loss.detach().nan_to_num(0, 0, 0)
        self._summed_since = self.trainer._globalstep_last_logged
        earlier, self._loss_to_add = self._loss_to_add, 0.0
        return loss + earlier if earlier else loss

    def _load_all_generators(self) -> None:
        self._load_generators(self.stored)
        for device, stored in zip(range(self.trainer.args.n_gpu), self._own.get("generators", ())):
            torch.cuda.set_rng_state(stored, device)

    def _note_first_options(self) -> None:
        groups = self.trainer.optimizer.param_groups
        self._first_options = plain.encode(list(map(options_of, groups)), lambda _, tensor: tensor.tolist())

    def _loss_since_the_log(self) -> Any:
        return self._unlogged_loss if self._summed_since == self.trainer._globalstep_last_logged else 0.0

    def _let_trainer_save(self) -> Path:
        trainer, root = self.trainer, self.scratch / "saved"
        shutil.rmtree(root, ignore_errors=True)
        folder = root / f"checkpoint-{trainer.state.global_step}"
        folder.mkdir(parents=True)
        # Trainer appends to the stored states of two callbacks of one class, so it starts afresh.
        exported = [each for each in trainer.callback_handler.callbacks if isinstance(each, ExportableState)]
        names = [type(each).__name__ for each in (*exported, trainer.control)]
        trainer.state.stateful_callbacks = {name: [] if names.count(name) > 1 else {} for name in names}
        args, trainer.args = trainer.args, copy.copy(trainer.args)
        trainer.args.output_dir = str(root)
        trainer.args.push_to_hub = trainer.args.save_only_model = False
        try:
            self._save_checkpoint(trainer.model_wrapped, None)
        finally:
            trainer.args, trainer.state.best_model_checkpoint = args, None
        return folder

    def _check_finite(self) -> state.Writer:
        trained = {name: p.detach() for name, p in self.trainer.model.named_parameters() if p.requires_grad}
        sums = [each.sum(dtype=torch.float32).to(self.trainer.args.device) for each in trained.values()]
        are_finite = torch.stack(sums).isfinite().tolist()  # with one wait for the device, in this thread

        def check(_: Path) -> None:
            for name, is_finite in zip(trained, are_finite):
                if not is_finite:
                    raise NonFiniteError(name)

        return check

    def _link(self, paths: list[Path]) -> None:
        for path in filter(Path.exists, paths):
            (self.scratch / "stored" / path.name).symlink_to(path)


def _names_in(folder: Path) -> set[str]:
    return set().union(*(safe_open(path, "pt").keys() for path in folder.glob("model*.safetensors")))


def _mover(paths: list[Path]) -> state.Writer:
    def move(folder: Path) -> None:
        for path in paths:
            shutil.move(path, folder / path.name)

    return move


def _drop_what_varies(path: Path) -> None:
    """Equal runs must store equal files, and no path of this machine."""
    progress = json.loads(path.read_text(encoding="utf-8"))
    rows = [row for row in progress["log_history"] if "train_loss" not in row]  # that sums up one job
    progress["log_history"] = [{k: v for k, v in row.items() if not k.endswith(TIMINGS)} for row in rows]
    progress["best_model_checkpoint"] = None
    path.write_text(json.dumps(progress, indent=2), encoding="utf-8")
