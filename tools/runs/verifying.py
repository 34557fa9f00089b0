"""The command `verify`. It reads every byte, since a checksum that a store keeps beside a file proves nothing."""

from __future__ import annotations

from collections.abc import Iterator

from common.checkpoint import shards
from common.checkpoint.manifest import MANIFEST, DamagedError, FileFacts, Manifest, newest_first, ranked_files
from common.checkpoint.results import wanted_best, wanted_files
from common.checkpoint.stored import StoredRun
from common.errors import JobError, StoreError, UserError
from common.storage import FolderStore
from common.storage.base import downloaded_digest
from tools.runs import text
from tools.runs.summary import (
    READ_TRIES,
    RunSummary,
    describe_lost,
    has_moved_on,
    read_all,
    read_one,
    read_run,
)


def verify(place: str, name: str | None) -> None:
    """check every checksum, and exit with status 1 on damage or loss"""
    outcomes = dict([_verify(read_one(place, name))] if name else read_all(place, _verify, threads=1))
    if not outcomes:
        raise UserError(f"there are no runs in {place}: give the folder or the URL that --train_url named.")
    if damaged := [each for each, outcome in outcomes.items() if outcome == "DAMAGED"]:
        raise JobError(
            f"there is damage in {text.printable(', '.join(damaged))}. If an intact checkpoint is left, run the "
            "training command again: it goes on from there, and writes the results again."
        )
    if incomplete := [each for each, outcome in outcomes.items() if outcome == "INCOMPLETE"]:
        raise JobError(
            f"{text.printable(', '.join(incomplete))} can be used and trained further, but --resume_from cannot go "
            "back to the lost epochs. If their job's disk still exists, run the training command there to send them."
        )


def _verify(run: RunSummary) -> tuple[str, str]:
    problems = list(_problems(run))
    for _ in range(READ_TRIES):  # what a live job has deleted or replaced meanwhile is no damage
        if not (problems and has_moved_on(run.place)):
            break
        run = read_run(run.name, run.place)
        earlier, problems = problems, [each for each in _problems(run) if each in problems]
        if problems == earlier:
            break
    count = sum(MANIFEST in sizes for sizes in run.place.sizes.values())
    outcome = "DAMAGED" if problems else f"intact ({count} checkpoint{'s' * (count != 1)})"
    if lost := run.lost_epochs():
        outcome = outcome if problems else "INCOMPLETE"
        problems.append(describe_lost(lost))
    for line in (f"{run.name}: {outcome}", *(f"  {problem}" for problem in problems)):
        print(text.printable(line), flush=True)
    return run.name, outcome


def is_intact(place: StoredRun, key: str, facts: FileFacts) -> bool:
    return _digest(place, key) == facts["sha256"]


def checkpoint_problems(place: StoredRun, manifest: Manifest) -> Iterator[str]:
    if place.lacks_history(manifest):
        try:
            place.with_history(manifest)
        except DamagedError as error:
            yield f"{place.key(manifest.name, '')}: {error}"
    for file, facts in (manifest.files if place.lacks_history(manifest) else manifest.all_files).items():
        key = place.key(manifest.name, file)
        if not is_intact(place, key, facts):
            yield f"{key} {_fault(place, key)}"
    best = manifest.record.best.get("shards", {}) if manifest.record.scores.ranking else {}
    yield from _shard_problems(place, manifest.record.commit.shards | best)


def _shard_problems(place: StoredRun, wanted: shards.Shards) -> Iterator[str]:
    for shard, facts in wanted.items():
        if not is_intact(place, key := shards.key_of(place.run_name, shard), facts):
            yield f"{key} {_fault(place, key)}"


def _problems(run: RunSummary) -> Iterator[str]:
    place = run.place
    if run.problem:
        yield run.problem
    for name in newest_first(place.sizes):
        if MANIFEST not in place.sizes[name]:
            continue  # a kill left it, before it was a checkpoint
        try:
            problems = list(checkpoint_problems(place, place.manifest(name)))
        except (DamagedError, UserError, StoreError) as error:
            problems = [f"{place.key(name, '')}: {error}"]
        if problems and place.store.stat(place.key(name, MANIFEST)):  # else a live job has just deleted it
            yield from problems
    if run.newest and not run.live_job:
        yield from _best_problems(run, run.newest)
        yield from _result_problems(run, run.newest)


def _best_problems(run: RunSummary, newest: Manifest) -> Iterator[str]:
    """A best checkpoint that has no manifest. After a kill, its weights alone may have arrived."""
    place = run.place
    for wanted in (each for best in newest.record.scores.ranking for each in wanted_best(best).values()):
        key = place.key(wanted.checkpoint, wanted.file)
        is_alone = key in place.entries and MANIFEST not in place.sizes[wanted.checkpoint]
        if is_alone and not is_intact(place, key, wanted.facts):
            yield f"{key} fails its checksum"


def _result_problems(run: RunSummary, newest: Manifest) -> Iterator[str]:
    place, record = run.place, newest.record
    has_ended = run.jobs[0].state in ("finished", "stopped") if run.jobs else False
    if has_ended or run.status()[0] in ("finished", "stopped"):
        for key, wanted in wanted_files(place.run_name, newest, is_ending=True, has_result=True).items():
            if not is_intact(place, key, wanted.facts):
                yield f"{key} {_fault(place, key, 'does not match the newest checkpoint')}"
        return
    # After a kill the results may be a save behind, which the next start repairs.
    ranked = [ranked_files(entry) for each in place.all_complete() for entry in each.record.scores.ranking]
    known = {facts["sha256"] for found in ranked for facts in found.values()}
    for key in (
        f"{place.run_name}/{record.identity.best_copy}{ending}" for ending in record.commit.weights_endings
    ):
        if key in place.entries and ranked and all(ranked) and _digest(place, key) not in known:
            yield f"{key} fails its checksum"


def _digest(place: StoredRun, key: str) -> str:
    """Empty if the file is missing."""
    store = place.store
    try:
        return store.digest(key) if isinstance(store, FolderStore) else downloaded_digest(store, key)
    except StoreError:
        if store.stat(key):
            raise
        return ""


def _fault(place: StoredRun, key: str, if_there: str = "fails its checksum") -> str:
    return if_there if place.store.stat(key) else "is missing"
