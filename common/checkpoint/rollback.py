"""Choose the checkpoint that --resume_from names, and download it. Nothing else is changed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from common.checkpoint.manifest import (
    DamagedError,
    Manifest,
    age_order,
    files_under,
    newest_first,
    ranked_files,
)
from common.checkpoint.newest import FoundRun, fetch
from common.checkpoint.stored import StoredRun
from common.errors import UserError
from common.report import log

BEST, LAST = "best", "last"


def kept_checkpoints(places: Sequence[StoredRun], newest: Manifest) -> list[Manifest]:
    """The complete checkpoints that the run can go back to, newest first."""
    found = {each.name: each for place in places for each in place.usable(newest.record)}
    return [found[name] for name in newest_first(found) if age_order(name) <= age_order(newest.name)]


def go_back(found: FoundRun, target: str) -> FoundRun:
    """The same run, with the checkpoint of `target` as its newest. That is "best", "last" or a step."""
    if not found.newest:
        raise UserError(f"{found.name!r} is a weights file with no checkpoints: leave --resume_from out.")
    kept = kept_checkpoints(found.places, found.newest)
    names = _names_of(target.strip().lower(), found.newest, kept)
    if names[:1] == [found.newest.name]:
        return found
    for name in names:
        for place in (place for place in found.places if name in place.sizes):
            try:
                chosen = fetch(found, place, name)
            except DamagedError as error:
                log.warning(f"the checkpoint {place.url}/checkpoints/{name} is damaged: {error}")
            else:
                _drop_deleted_bests(found, chosen)
                return replace(found, newest=chosen)
    steps = sorted({each.record.step for each in kept if each.name not in names})
    raise UserError(
        f"cannot go back to {target!r} in {found.where}: {_why_not(target, found.newest)}. Set --resume_from "
        f"to a kept step: {', '.join(map(str, steps))}. Training with --keep_every_epochs keeps more."
    )


def _names_of(target: str, newest: Manifest, kept: Sequence[Manifest]) -> list[str]:
    if target == LAST:
        return [newest.name]
    if target == BEST:
        return [newest.record.best["checkpoint"]] if newest.record.has_best_checkpoint else []
    if not (target.isascii() and target.isdigit()):
        raise UserError(f"--resume_from is {target!r}: make it best, last, or the number of a kept step.")
    return [each.name for each in kept if str(each.record.step) == target.lstrip("0")]


def _why_not(target: str, newest: Manifest) -> str:
    record = newest.record
    if target.strip().lower() != BEST or record.has_best_checkpoint:
        return "no complete checkpoint of it is kept"
    if record.scores.ranking:
        return "the best weights came from the run that this one continued, without their optimizer"
    return "no epoch has been ranked as the best"


def _drop_deleted_bests(found: FoundRun, chosen: Manifest) -> None:
    """What was among the best at that checkpoint may have been beaten and deleted since."""
    record = chosen.record
    for entry in list(record.scores.ranking):
        own_key = found.places[0].key(entry["checkpoint"], entry["file"])
        is_kept = any(files_under(place.entries, own_key) for place in found.places)
        published = f"{found.name}/{record.identity.best_copy}"  # all that pruning may have left of the best
        wanted = ranked_files(entry).items()
        is_published = any(
            all(place.holds(published + ending, facts) for ending, facts in wanted) for place in found.places
        )
        if not (is_kept or (wanted and is_published)):
            if entry is record.best:
                log.warning(f"epoch {entry['row']['epoch']} was the best at that step, but is no longer kept")
            record.scores.ranking.remove(entry)
