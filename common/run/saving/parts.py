"""Collect every rank's parts of a checkpoint on rank 0."""

from __future__ import annotations

import tempfile
from pathlib import Path

from common import files
from common.checkpoint.record import Record
from common.run.machine.ranks import Group
from common.run.saving.shards import ShardSender
from common.run.state import DIFFERING_FOLDER, RANKS_FOLDER, WEIGHTS, Part, State, Writer, write_parts


def capture(state: State, group: Group, record: Record, shards: ShardSender) -> Writer:
    """Copy the state on every rank. On rank 0, the result writes all but the shards into a checkpoint's folder."""
    digests = record.commit.digests = state.digests()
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
        record.commit.weights_differ_by_rank = bool(has_own_weights.any())
        for rank in has_own[1:].nonzero()[0] + 1:
            of_others |= _received(own, int(rank), group)

    def write(folder: Path) -> None:
        write_parts([part for part in parts if not part.is_per_rank], folder)
        write_parts(own, folder / RANKS_FOLDER / "0")
        for key, content in of_others.items():
            files.write(folder / key, content)

    return write


def _received(own: list[Part], sender: int, group: Group) -> dict[str, bytes]:
    """One rank's files on rank 0, by their names in a checkpoint."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_parts(own if group.rank == sender else [], folder)
        group.share_folder(folder if group.rank == sender else None, folder, sender)
        paths = [path for path in folder.rglob("*") if path.is_file() and group.rank == 0]
        return {
            f"{RANKS_FOLDER}/{sender}/{path.relative_to(folder).as_posix()}": path.read_bytes()
            for path in paths
        }
