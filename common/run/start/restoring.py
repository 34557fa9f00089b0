"""Put every rank in the state that rank 0 has planned. The ranks may share no disk."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from common.checkpoint import shards
from common.checkpoint.manifest import DamagedError
from common.checkpoint.record import Record
from common.checkpoint.shards import ShardSource
from common.errors import UserError
from common.run.machine.ranks import Group
from common.run.start.plan import Plan
from common.run.state import State, restore_parts


class Restored(NamedTuple):
    record: Record
    has_loaded: bool  # any weights
    checkpoint: Path | None  # the folder that was restored, if no setting has changed since


def restore_on_all_ranks(
    group: Group, plan: Plan | None, state: State, scratch: Path, destination: str
) -> Restored:
    """Only rank 0 has the plan. If any rank finds a shard damaged, all raise DamagedError with its name."""
    told: Any = None
    source = None
    if plan:
        source = plan.source.path if plan.source else plan.weights
        told = [plan.record.to_json(), bool(plan.source), plan.partial, plan.is_unchanged]
    stored, is_checkpoint, is_partial, is_unchanged = group.share(told)
    source = hand_out(group, source, plan.shards if plan else None, state, scratch, destination)
    damaged = ""
    try:
        if source and is_checkpoint:
            restore_parts(state, source, group.rank)
        elif source:
            state.load_weights(source, is_partial)
    except DamagedError as error:
        damaged = str(error)
    if (found := group.gather([bool(damaged)])).any():
        raise DamagedError(group.share(damaged, int(found.argmax())))
    record = plan.record if plan else Record.from_json(stored)
    return Restored(record, bool(source), source if is_checkpoint and is_unchanged else None)


def hand_out(
    group: Group, source: Path | None, rest: ShardSource | None, state: State, scratch: Path, destination: str
) -> Path | None:
    """Give every rank a file or a folder of rank 0, and tell its `state` where the shards for the rest are."""
    name, is_folder, rest = group.share(
        (source.name if source else "", bool(source and source.is_dir()), rest)
    )
    url, run_name, wanted = rest or ("", "", {})
    if url == group.share(destination):
        url = destination  # a folder may have another path on each machine
    state.use_shards(shards.fetchers(ShardSource(url, run_name, wanted), scratch))
    if not name or group.size == 1:
        return source
    scratch.mkdir(exist_ok=True)
    if is_folder:
        group.share_folder(source, scratch / name)
    else:
        group.share_files([source] if source else [], scratch)
    return source or scratch / name


def check_ranks_agree(group: Group, own: dict[str, Any]) -> None:
    first = group.share(own)

    def check() -> None:
        if differing := [name for name in own if own[name] != first[name]]:
            raise UserError(
                f"rank {group.rank} and rank 0 differ in their {differing[0]}: give every node the same."
            )

    group.together(check)
