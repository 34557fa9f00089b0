"""What a framework's file must offer for a run to save and restore it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from common.errors import UserError
from common.report import log

OTHER_OPTIMIZER = "the stored optimizer is not this script's: start from the weights with --pretrained."


class Weights(Protocol):
    """Enough for eval, predict and export."""

    weights_file: str  # the model alone, in the framework's own format, such as "weights.ckpt"
    best_file: str  # the name under which the best weights are published

    def shapes(self) -> dict[str, list[int]]:
        """The model's parameters, or nothing if the file will bring the model."""

    def load_weights(self, path: Path, partial: bool) -> None:
        """Load anyone's file: all weights and any optimizer state, or if `partial` what fits."""


class State(Weights, Protocol):
    """What training needs. It may also have any of these:

    - `seed(generator)` is called before each step.
    - `environment()` returns what decides the bits, and `restore_environment(stored)` sets back what it can.
    - `learning_rate()` returns the present one, for the log. None means that it is unknown.
    - `has_unused_gradients()` puts a save off while it returns True.
    - `begin_new_schedule()` is called when a finished run is trained further.
    - `has_loss_scale = True` says that a step which overflows is skipped, so it is not divergence.
    - `restores_in_place = True` allows a second `restore`, which undoes a repeated start of an epoch.
    - `loads_in_threads = True` keeps steps from seeding the global generators that those threads use.
    """

    def capture(self) -> Callable[[Path], None]:
        """Copy the state now. The result writes that copy into a folder, from another thread."""

    def restore(self, folder: Path) -> None:
        """Take back all that `capture` wrote."""


def fitting(
    path: Path, wanted: Mapping[str, Sequence[int]], found: Mapping[str, Sequence[int]], partial: bool
) -> list[str]:
    """The parameters that a file can fill. Frameworks skip the others in silence; this does not."""
    loaded = [name for name in wanted if name in found and list(found[name]) == list(wanted[name])]
    skipped = [
        f"{name} ({f'{list(found[name])} in the file, {list(wanted[name])} here' if name in found else 'absent'})"
        for name in wanted
        if name not in loaded
    ]
    if not loaded:
        raise UserError(
            f"nothing in {path} fits this model: it holds {_some(list(found)) or 'no tensors'}, and the "
            f"model needs {_some(list(wanted))}. Choose a file made for this network."
        )
    if skipped and not partial:
        raise UserError(f"{path} cannot fill {_some(skipped)}: to take the rest, give it to --pretrained.")
    if partial:
        log.info(f"Loaded {len(loaded)} of {len(wanted)} tensors from {path}: {_some(loaded, 12)}.")
    if skipped:
        log.info(f"Not loaded: {_some(skipped, 40)}.")
    return loaded


def tell_optimizer(is_loaded: bool) -> None:
    log.info("Its optimizer state is loaded too." if is_loaded else "It holds no state for this optimizer.")


def _some(names: Sequence[str], limit: int = 4) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
