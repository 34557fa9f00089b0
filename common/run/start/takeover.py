"""Take a run over: decide the plan, claim the run, and decide again if it has changed meanwhile."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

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
from common.checkpoint.command import changes, in_words
from common.checkpoint.manager import CheckpointManager
from common.checkpoint.manifest import generation_of
from common.checkpoint.newest import FoundRun
from common.checkpoint.record import Record
from common.checkpoint.stored import StoredRun
from common.errors import JobError, StoreError, UserError
from common.run.start.lookup import Lookup
from common.run.start.plan import Plan
from common.settings import Settings

CLAIM_TRIES = 12


def take_over(lookup: Lookup, decide: Callable[[], Plan]) -> tuple[Plan, CheckpointManager]:
    """Rank 0 becomes the run's owner, and finishes whatever an earlier job left half done here."""
    plan, claim = _claim(lookup, decide)
    own, record = lookup.own, plan.record
    newest = None
    if plan.continues_own:
        assert own.newest
        # The plan may change settings, but none of that is true until it has a checkpoint.
        stored, planned = own.newest.record, record.identity
        known = replace(
            stored.identity,
            damaged=sorted({*planned.damaged, *stored.identity.damaged}),
            replaces=planned.replaces,
            replaced_files=planned.replaced_files,
        )
        newest = replace(own.newest, record=replace(stored, identity=known))
    manager = CheckpointManager(own, claim, newest, lookup.places.is_synced)
    if plan.continues_own and plan.source and plan.source.newest:
        manager.restored = {plan.source.newest.name}
    if claim.is_taken:
        with suppress(StoreError):
            claim.delete_old_claims(record.commit.generation)
    if claim.is_taken and record.finished:
        # Its ranking was corrected, or another job has claimed it since, whose checkpoints must not win.
        manager.commit(record.frozen(), manager.copy_of_newest)
    return plan, manager


def _claim(lookup: Lookup, decide: Callable[[], Plan]) -> tuple[Plan, Claim]:
    for attempt in range(CLAIM_TRIES):
        lookup.refresh()
        plan, own = decide(), lookup.own
        destination = own.places[-1]
        highest = _highest_generation(own)
        if plan.record.finished and highest <= plan.record.commit.generation and not lookup.is_reranked:
            # There is nothing to train and nobody to outrank, so the destination stays untouched.
            return plan, Claim(destination.store, own.name, Status(plan.record.commit.generation))

        earlier = read_statuses(destination.store, destination.entries)
        status = Status(
            highest + 1, process_space=process_space(), command=plan.record.identity.command.summary()
        )
        if not lookup.cfg.overwrite:
            _refuse_if_another_command_is_alive(destination, earlier, status, lookup.cfg)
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
        plan.record.identity.starts = with_starts(plan.record.identity.starts, of_run)
        status.earlier_starts = [
            each
            for each in plan.record.identity.starts[:-1]
            if each["generation"] >= (plan.record.commit.generation if plan.continues_own else 0)
        ]
        return plan, claim
    raise JobError(f"other jobs keep claiming the run at {destination.url}: stop them, then start one.")


def _note_position(status: Status, record: Record) -> None:
    status.run_id = record.identity.run_id
    status.first_step = status.step = record.step
    status.origin_step = record.identity.starts[0]["first_step"] if record.identity.starts else record.step


def _highest_generation(found: FoundRun) -> int:
    """Checkpoints count too, since a copy of a run may lack its hidden files."""
    claims = [each for place in found.places for each in claim_generations(place.entries).values()]
    return max([0, *claims, *map(generation_of, found.checkpoints)])


def _refuse_if_another_command_is_alive(
    place: StoredRun, earlier: list[Status], own: Status, cfg: Settings
) -> None:
    for other in earlier:
        differences = changes(other.command, own.command)
        is_newest = other.generation == earlier[0].generation
        if is_newest and differences and live_job(place.store, place.run_name, [other]):
            raise UserError(
                f"{other.describe()} is training {place.url} with another command: {in_words(differences)}. "
                f"If that job has just died, start again in {ALIVE_SECONDS // 60} minutes. Otherwise "
                f"{cfg.another_run}{'' if cfg.run_argument else ', or replace that run with --overwrite true'}."
            )
