"""The command `prune`."""

from __future__ import annotations

import json

from common.checkpoint import delete, shards
from common.checkpoint.claims import Claim, Status, claim_generations
from common.checkpoint.manifest import Manifest, age_order, newest_first, ranked_files
from common.checkpoint.rollback import kept_checkpoints
from common.errors import JobError, ReplacedError, UserError
from tools.runs import text
from tools.runs.summary import PRUNED, RunSummary, read_one
from tools.runs.verifying import checkpoint_problems, is_intact


def prune(place: str, name: str, is_confirmed: bool, only_newest: bool) -> None:
    """delete the checkpoints that a finished run no longer needs"""
    run = read_one(place, name)
    newest, stored = _newest_if_finished(run), run.place
    keep = {newest.name}
    # Format 1 keeps the best weights' checksum in their checkpoint, and sharded ones are not published.
    if not (only_newest and newest.record.commit.generation and newest.record.has_whole_best):
        keep |= {entry["checkpoint"] for entry in newest.record.scores.ranking[:1]}
    older = [each for each in newest_first(stored.sizes) if age_order(each) < age_order(newest.name)]
    own_files = {each: delete.files_of(stored, each, newest) for each in older if each not in keep}
    sizes = {
        each: sum(stored.sizes[each][file] for file in found) for each, found in own_files.items() if found
    }
    kept = [each for each in stored.all_complete() if each.name in keep or each.name not in older]
    old_shards = shards.unwanted(stored.entries, shards.retention(newest, kept))
    shard_size = sum(stored.entries[key].size for key in old_shards)
    if not (sizes or old_shards):
        print(text.printable(f"{stored.url} holds nothing that it does not need."))
        return

    steps = {each.name: f"step {each.record.step}" for each in kept_checkpoints([stored], newest)}
    rows = [(stored.key(each, ""), steps.get(each, "unusable"), text.size(sizes[each])) for each in sizes]
    rows += [(f"{stored.run_name}/shards/", "their shards", text.size(shard_size))] if old_shards else []
    print("Deleting these checkpoints:" if is_confirmed else "These checkpoints would be deleted:")
    text.print_table(rows, "  ")
    freed = f"{text.size(sum(sizes.values()) + shard_size)} of {text.size(run.size())}"
    if not is_confirmed:
        print(
            f"That would free {freed}. The best and the last weights stay, and the run can be trained further."
        )
        print("After that, --resume_from cannot go back to these steps. To delete them, add --yes.")
        return

    _check_what_stays(run, newest, keep)
    # As a job does, look for a later claim before each deletion.
    generation = max([newest.record.commit.generation, *claim_generations(stored.entries).values()])
    store = stored.store.guarded(Claim(stored.store, stored.run_name, Status(generation)).check)
    try:
        if newest.record.scores.milestones:  # so that they are not taken for lost
            pruned = {newest.record.identity.run_id: newest.record.epoch}
            store.write(f"{stored.run_name}/{PRUNED}", json.dumps(pruned).encode())
        delete.delete_old_checkpoints(stored, store, newest, keep)
        for key in old_shards:
            store.delete(key)
    except ReplacedError:
        raise JobError(f"a job has just started on {stored.url}: prune it once that has finished.") from None
    print(f"Freed {freed}.")


def _newest_if_finished(run: RunSummary) -> Manifest:
    if job := run.live_job:
        raise UserError(
            f"{job.describe()} is still running on {run.place.url}: prune it once it has finished."
        )
    newest, (status, _) = run.need_checkpoint(), run.status()
    if status != "finished":
        raise UserError(
            f"{run.place.url} is not finished (its status is {status}), so it may need its older checkpoints: "
            "finish it first."
        )
    return newest


def _check_what_stays(run: RunSummary, newest: Manifest, keep: set[str]) -> None:
    """The older checkpoints are the way out of damage, so they stay if there is any."""
    place, record = run.place, newest.record
    problems = list(checkpoint_problems(place, newest))
    for best in record.scores.ranking[:1]:
        is_kept = best["checkpoint"] in keep and best["checkpoint"] in place.sizes
        key = (
            place.key(best["checkpoint"], best["file"])
            if is_kept
            else f"{place.run_name}/{record.identity.best_copy}"
        )
        wanted = ranked_files(best).items()
        if not (wanted and all(is_intact(place, key + ending, facts) for ending, facts in wanted)):
            problems.append(f"{key} is damaged or missing")
    if problems:
        raise JobError(
            f"nothing was deleted, because {problems[0]}: run the training command again to repair it."
        )
