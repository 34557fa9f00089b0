"""Collect every rank's parts of a checkpoint on rank 0, and hand them out again at a restart."""

from __future__ import annotations

import tempfile
from pathlib import Path

from common import files
from common.checkpoint.record import Record
from common.run.machine.ranks import Group
from common.run.saving.shards import ShardSender
from common.run.state import WEIGHTS, Part, State, Writer, write_parts

RANKS_FOLDER, DIFFERING_FOLDER = "ranks", "differing"


def capture(state: State, group: Group, record: Record, shards: ShardSender) -> Writer:
    """Copy the state on every rank. On rank 0, the result writes all but the shards into a checkpoint's folder."""
    digests = record.digests = state.digests()
    of_rank_0 = group.share(digests)  # first, so that no rank copies while its last copy is being written
    parts = state.parts(group.rank)
    shards.hold([part for part in parts if part.is_shard])
    parts = [part for part in parts if not part.is_shard]
    own = [part for part in parts if part.is_per_rank]
    if not own and (differing := [name for name in digests if digests[name] != of_rank_0.get(name)]):
        own = [Part(state.capture_differing(differing), DIFFERING_FOLDER, is_per_rank=True)]
    of_others: dict[str, bytes] = {}
    if group.size > 1:
        has_own, has_own_weights = group.gather([bool(own), digests.get(WEIGHTS) != of_rank_0.get(WEIGHTS)]).T
        record.weights_differ_by_rank = bool(has_own_weights.any())
        for rank in has_own[1:].nonzero()[0] + 1:
            of_others |= _received(own, int(rank), group)

    def write(folder: Path) -> None:
        write_parts([part for part in parts if not part.is_per_rank], folder)
        write_parts(own, folder / RANKS_FOLDER / "0")
        for key, content in of_others.items():
            files.write(folder / key, content)

    return write


def restore(state: State, folder: Path, rank: int) -> None:
    state.restore(folder)
    own = folder / RANKS_FOLDER / str(rank)
    if (own / DIFFERING_FOLDER).is_dir():
        state.restore_differing(own / DIFFERING_FOLDER)
    elif own.is_dir():
        state.restore_rank(own)


def share_folder(group: Group, source: Path | None, target: Path, sender: int = 0) -> None:
    """Copy a folder of one rank, with its subfolders, to `target` on each other rank."""
    paths = sorted(path for path in source.rglob("*") if path.is_file()) if source else []
    folders = sorted({path.parent.relative_to(source).as_posix() for path in paths}) if source else []
    for folder in group.share(folders, sender):
        (target / folder).mkdir(parents=True, exist_ok=True)
        group.share_files(
            [path for path in paths if source and path.parent == source / folder], target / folder, sender
        )


def _received(own: list[Part], sender: int, group: Group) -> dict[str, bytes]:
    """One rank's files on rank 0, by their names in a checkpoint."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_parts(own if group.rank == sender else [], folder)
        share_folder(group, folder if group.rank == sender else None, folder, sender)
        paths = [path for path in folder.rglob("*") if path.is_file() and group.rank == 0]
        return {
            f"{RANKS_FOLDER}/{sender}/{path.relative_to(folder).as_posix()}": path.read_bytes()
            for path in paths
        }
