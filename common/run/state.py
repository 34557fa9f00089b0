"""The one contract between a run and a framework or trainer: what is saved, and how it is restored."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.errors import UserError
from common.report import log

WEIGHTS = "the weights"  # among the names of `digests`
RANKS_FOLDER, DIFFERING_FOLDER = "ranks", "differing"
OTHER_OPTIMIZER = "the stored optimizer is not this script's: start from the weights with --pretrained."

Writer = Callable[[Path], None]  # writes a copy that was made earlier into a folder, from another thread


class Part(NamedTuple):
    """One piece of a checkpoint. It may write any files and subfolders, hidden ones too."""

    write: Writer
    folder: str = ""  # where it lies in the checkpoint, or in this rank's folder
    is_per_rank: bool = False  # each rank holds its own; otherwise rank 0 holds it for all
    is_shard: bool = False  # as that, but large: each rank uploads its own. The model's lie in "weights"


class State:
    """Everything that training changes. A class needs the first six members, and need not be a subclass.

    For eval, predict and export, it needs neither `capture` nor `restore`.
    """

    weights_file: str  # the model alone, such as "weights.ckpt"; a name with no suffix is a folder
    best_file: str  # the name under which the best weights are published

    def shapes(self) -> dict[str, list[int]]:
        """The model's parameters, or nothing if the weights file will bring the model."""
        raise NotImplementedError("a State needs the method shapes()")

    def load_weights(self, path: Path, partial: bool) -> None:
        """Load anyone's file: all weights and any optimizer state, or if `partial` what fits."""
        raise NotImplementedError("a State needs the method load_weights(path, partial)")

    def capture(self) -> Writer:
        """Copy the state now, on rank 0. The result writes that copy into a folder."""
        raise NotImplementedError("a State needs the method capture()")

    def restore(self, folder: Path) -> None:
        """Take back all that was written for every rank. The folder may be deleted later."""
        raise NotImplementedError("a State needs the method restore(folder)")

    # The other members are optional.

    has_loss_scale = False  # a step that overflows is skipped, so it is not divergence
    restores_in_place = False  # a second `restore` is allowed, which undoes a repeated start of an epoch
    loads_in_threads = False  # steps must not seed the global generators, since those threads use them
    keeps_position = False  # the trainer skips finished batches and restores the generators by itself
    prints_metrics = False  # the trainer does, so the run's line for an epoch goes only into its log
    has_shards = False  # some of its parts are shards
    # What to tell a user whose resume differs, although its batches do not.
    likely_cause = (
        "state that was not given to State, such as a scheduler, a counter or a random generator of your own, "
        "or a count of enumerate in place of run.index"
    )

    def parts(self, rank: int) -> list[Part]:
        """Copy the state now. Every rank is asked at the same boundary, so this may use collectives."""
        return [Part(self.capture())] if rank == 0 else []

    def restore_rank(self, folder: Path) -> None:
        """Take back this rank's own parts. It follows `restore`, if this rank has stored any."""

    def use_shards(self, fetchers: Mapping[str, Callable[[], Path]]) -> None:
        """Before `restore` or `load_weights`: by "RANK/FOLDER/FILE", a function that downloads that shard."""

    def digests(self) -> dict[str, str]:
        """A cheap digest of each part of this rank's state, by a name such as "the optimizer".

        They let a resume check itself, and show which ranks differ. Without them, a small state is written out.
        """
        return {}

    def capture_differing(self, names: Collection[str]) -> Writer:
        """On a rank other than 0: copy the parts whose digests differ from those of rank 0."""
        return self.capture()

    def expect_differing(self, folder: Path) -> None:
        """Before `restore`, for a state whose parts of rank 0 may not fit this rank."""

    def restore_differing(self, folder: Path) -> None:
        """Take those parts back. It follows `restore`."""
        self.restore(folder)

    def try_way_back(self) -> None:
        """Raise a UserError if a restart could not load this state. It must change no object.

        A new run calls it on every rank, before its first step and at its first save.
        """

    def left_out(self) -> list[str]:
        """Why a resume from here would differ, if that is known. Each reason says what to change."""
        return []

    def seed(self, random: np.random.Generator) -> None:
        """Seed the framework's generators. It is called before each step, which leaves nothing to store."""

    def environment(self) -> dict[str, Any]:
        """What decides the last bits of a step, such as the device and the number of threads."""
        return {}

    def restore_environment(self, stored: Mapping[str, Any]) -> None:
        """Set back whatever of the stored environment can be set."""

    def count_devices(self) -> tuple[int, int]:
        """How many accelerators this process uses, and how many it sees."""
        return 0, 0

    def count_updates(self) -> tuple[Any, ...]:
        """With a loss scale: how many updates it has skipped since the last call, and how many it has applied."""
        return ()

    def learning_rate(self) -> float | None:
        """The present one, for the log. None means that it is unknown."""
        return None

    def has_unused_gradients(self) -> bool | None:
        """While this is True, a save waits for the optimizer's next step. None means that it is unknown."""
        return None

    def begin_new_schedule(self) -> None:
        """It is called when a finished run is trained further."""


def write_parts(parts: Iterable[Part], root: Path) -> None:
    for part in parts:
        (root / part.folder).mkdir(parents=True, exist_ok=True)
        part.write(root / part.folder)


def restore_parts(state: State, folder: Path, rank: int) -> None:
    own = folder / RANKS_FOLDER / str(rank)
    if (own / DIFFERING_FOLDER).is_dir():
        state.expect_differing(own / DIFFERING_FOLDER)
    state.restore(folder)
    if (own / DIFFERING_FOLDER).is_dir():
        state.restore_differing(own / DIFFERING_FOLDER)
    elif own.is_dir():
        state.restore_rank(own)


def as_state(given: Any) -> State:
    """A script's own class as a State, with the default for each member that it lacks."""
    if isinstance(given, State):
        return given
    state = State()
    for name, default in {**vars(State), "weights_file": "", "best_file": ""}.items():
        member = getattr(given, name, None)
        # A class may use such a name for something else, as in `self.learning_rate = 0.1`.
        if not name.startswith("_") and member is not None and callable(member) == callable(default):
            setattr(state, name, member)
    return state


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
