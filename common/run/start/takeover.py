"""Take a run over: decide the plan, claim the run, and put every rank in the planned state."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from common.checkpoint import shards
from common.checkpoint.claims import (
    ALIVE_SECONDS,
    Claim,
    Status,
    claim_generations,
    live_job,
    process_space,
    read_statuses,
    with_starts,
)
from common.checkpoint.manager import CheckpointManager
from common.checkpoint.manifest import DamagedError, generation_of, record_from_json, record_to_json
from common.checkpoint.newest import FoundRun
from common.checkpoint.record import Record, changes
from common.checkpoint.shards import ShardSource
from common.checkpoint.stored import StoredRun
from common.errors import JobError, StoreError, UserError
from common.run.machine.ranks import Group
from common.run.saving import parts
from common.run.start.lookup import Lookup
from common.run.start.plan import Plan
from common.run.state import State

CLAIM_TRIES = 12


class Restored(NamedTuple):
    record: Record
    has_loaded: bool  # any weights
    checkpoint: Path | None  # the folder that was restored, if no setting has changed since


def take_over(lookup: Lookup, decide: Callable[[], Plan]) -> tuple[Plan, CheckpointManager]:
    """Rank 0 becomes the run's owner, and finishes whatever an earlier job left half done here."""
    plan, claim = _claim(lookup, decide)
    own, record = lookup.own, plan.record
    newest = None
    if plan.continues_own:
        assert own.newest
        # The plan may change settings, but none of that is true until it has a checkpoint.
        known = replace(
            own.newest.record,
            damaged=sorted({*record.damaged, *own.newest.record.damaged}),
            replaces=record.replaces,
            replaced_files=record.replaced_files,
        )
        newest = replace(own.newest, record=known)
    manager = CheckpointManager(own, claim, newest, lookup.places.is_synced)
    if plan.continues_own and plan.source and plan.source.newest:
        manager.restored = {plan.source.newest.name}
    if claim.is_taken:
        with suppress(StoreError):
            claim.delete_old_claims(record.generation)
    if claim.is_taken and record.finished:
        # Its ranking was corrected, or another job has claimed it since, whose checkpoints must not win.
        manager.commit(record.frozen(), manager.copy_of_newest)
    return plan, manager


def restore_on_all_ranks(
    group: Group, plan: Plan | None, state: State, scratch: Path, destination: str
) -> Restored:
    """Only rank 0 has the plan. If any rank finds a shard damaged, all raise DamagedError with its name."""
    told: Any = None
    source = None
    if plan:
        source = plan.source.path if plan.source else plan.weights
        stored = record_to_json(plan.record)
        stored |= {key: getattr(plan.record, key) for key in ("history", "times", "starts")}
        told = [stored, bool(plan.source), plan.partial, plan.is_unchanged]
    stored, is_checkpoint, is_partial, is_unchanged = group.share(told)
    source = hand_out(group, source, plan.shards if plan else None, state, scratch, destination)
    damaged = ""
    try:
        if source and is_checkpoint:
            parts.restore(state, source, group.rank)
        elif source:
            state.load_weights(source, is_partial)
    except DamagedError as error:
        damaged = str(error)
    if (found := group.gather([bool(damaged)])).any():
        raise DamagedError(group.share(damaged, int(found.argmax())))
    record = plan.record if plan else record_from_json(stored)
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
        parts.share_folder(group, source, scratch / name)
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


def _claim(lookup: Lookup, decide: Callable[[], Plan]) -> tuple[Plan, Claim]:
    for attempt in range(CLAIM_TRIES):
        lookup.refresh()
        plan, own = decide(), lookup.own
        destination = own.places[-1]
        highest = _highest_generation(own)
        if plan.record.finished and highest <= plan.record.generation and not lookup.is_reranked:
            # There is nothing to train and nobody to outrank, so the destination stays untouched.
            return plan, Claim(destination.store, own.name, Status(plan.record.generation))

        earlier = read_statuses(destination.store, destination.entries)
        status = Status(highest + 1, process_space=process_space(), command=plan.record.command.summary())
        if not lookup.cfg.overwrite:
            _refuse_if_another_command_is_alive(destination, earlier, status)
        _note_position(status, plan.record)
        claim = Claim(destination.store, own.name, status)
        try:
            if not claim.take():
                time.sleep(random.SystemRandom().uniform(0, 0.1 * (attempt + 1)))  # the rival waits too
                continue
        except StoreError as error:
            raise StoreError(f"{error}: check --train_url, and that this job may write there.") from None
        try:
            if lookup.refresh():  # the earlier owner saved once more before it could see the claim
                plan = decide()
        except UserError:
            claim.withdraw()
            raise
        _note_position(status, plan.record)
        of_run = [each for each in (*earlier, status) if each.run_id == status.run_id]
        plan.record.starts = with_starts(plan.record.starts, of_run)
        status.earlier_starts = [
            each
            for each in plan.record.starts[:-1]
            if each["generation"] >= (plan.record.generation if plan.continues_own else 0)
        ]
        return plan, claim
    raise JobError(f"other jobs keep claiming the run at {destination.url}: stop them, then start one.")


def _note_position(status: Status, record: Record) -> None:
    status.run_id = record.run_id
    status.first_step = status.step = record.step
    status.origin_step = record.starts[0]["first_step"] if record.starts else record.step


def _highest_generation(found: FoundRun) -> int:
    """Checkpoints count too, since a copy of a run may lack its hidden files."""
    claims = [each for place in found.places for each in claim_generations(place.entries).values()]
    return max([0, *claims, *map(generation_of, found.checkpoints)])


def _refuse_if_another_command_is_alive(place: StoredRun, earlier: list[Status], own: Status) -> None:
    for other in earlier:
        differences = changes(other.command, own.command)
        is_newest = other.generation == earlier[0].generation
        if is_newest and differences and live_job(place.store, place.run_name, [other]):
            raise UserError(
                f"{other.describe()} is training {place.url} with another command: {'; '.join(differences)}. "
                "Choose another --ckpt_save_name, or replace that run with --overwrite true. If that job "
                f"has just died, start again in {ALIVE_SECONDS // 60} minutes."
            )
