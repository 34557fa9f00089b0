"""The commands `list` and `show`."""

from __future__ import annotations

import json
from typing import Any

from common.checkpoint.manifest import Manifest
from common.checkpoint.record import Record
from common.checkpoint.rollback import kept_checkpoints
from common.report import describe
from tools.runs import text
from tools.runs.summary import RunSummary, describe_lost, read_all, read_one

HEADINGS = ("NAME", "STATUS", "EPOCH", "STEP", "BEST", "EXACT", "LAST SEEN", "SIZE", "NOTE")
EXACT = {True: "yes", False: "no", None: "-"}
INDENT = "  "


def list_runs(place: str, as_json: bool) -> None:
    """print a row for each run"""
    if as_json:
        print(json.dumps(read_all(place, _as_object), indent=2))
    elif rows := read_all(place, _as_row):
        text.print_table([HEADINGS, *rows])
    else:
        print(f"There are no runs in {text.printable(place)}.")


def show(place: str, name: str) -> None:
    """print a run's results, starts, checkpoints, settings and environment"""
    run = read_one(place, name)
    record = run.record
    print_runs([run])
    if record:
        _print_section("Results", _results(run, record))
    _print_section("Starts", _starts(run))
    if run.newest:
        _print_section("Checkpoints", _checkpoints(run, run.newest))
    if lost := run.lost_epochs():
        print(INDENT + describe_lost(lost))
    if record:
        _print_section("Settings", _settings(record))
    environment = record.exactness.environment if record and record.commit.generation else {}
    if not record and run.jobs:
        environment = run.jobs[0].environment
    _print_section("Environment", [(name, spelled(value)) for name, value in environment.items()])


def print_runs(runs: list[RunSummary]) -> None:
    text.print_table([HEADINGS, *map(_as_row, runs)])


def spelled(value: Any) -> str:
    return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _as_object(run: RunSummary) -> dict[str, Any]:
    record, (status, reason) = run.record, run.status()
    return {
        "name": run.name,
        "status": status,
        "reason": reason,
        "epoch": record.epoch if record else 0,
        "epochs": record.last_epoch if record and not record.position.last_step else None,
        "step": record.step if record else 0,
        "steps": record.position.last_step if record and record.position.last_step else None,
        "best": dict(zip(("metric", "value", "epoch"), run.best_score)) if run.best_score else None,
        "exact": run.is_exact,
        "inexact_reason": run.inexact_reason,
        "resumes": record.exactness.resumes if record else {},
        "last_seen": run.last_seen,
        "bytes": run.size(),
    }


def _as_row(run: RunSummary) -> tuple[object, ...]:
    facts, score = _as_object(run), run.best_score
    return (
        run.name,
        facts["status"],
        f"{facts['epoch']}/{facts['epochs']}" if facts["epochs"] else "-",
        f"{facts['step']}/{facts['steps']}" if facts["steps"] else facts["step"],
        describe({score[0]: score[1]}) if score else "-",
        "unchecked" if run.is_exact and facts["resumes"].get("unchecked") else EXACT[run.is_exact],
        text.ago(run.last_seen),
        text.size(facts["bytes"]),
        facts["reason"].partition("\n")[0] or facts["inexact_reason"],
    )


def _print_section(title: str, rows: list[Any]) -> None:
    if rows:
        print(f"\n{title}")
        text.print_table(rows, INDENT)


def _results(run: RunSummary, record: Record) -> list[tuple[str, str]]:
    result = record.result()
    best_file = f"{run.place.url}/{record.identity.best_copy}" if record.has_whole_best else ""
    best = describe(record.shown(result["best"]))
    rows = {"last": describe(result["metrics"]), "best": best, "best weights": best_file}
    rows["resumes"] = describe(record.exactness.resumes) if any(record.exactness.resumes.values()) else ""
    rows["not exact"] = run.inexact_reason
    rows["saved by"] = record.commit.version and f"resumable-training {record.commit.version}"
    return [(title, value) for title, value in rows.items() if value]


def _settings(record: Record) -> list[tuple[str, str]]:
    """A trainer has hundreds, and most of them are not set."""
    command, settings = record.identity.command, record.settings_in_force
    shown = {"script": command.script} | {name: flag for name, flag in command.start_flags().items() if flag}
    shown |= {name: value for name, value in settings.items() if value or not name.startswith("trainer.")}
    rows = [(name, spelled(value)) for name, value in shown.items()]
    if left_out := settings.keys() - shown.keys():
        rows.append((f"and {len(left_out)} more", "are off, zero or empty: see config.yaml"))
    return rows


def _checkpoints(run: RunSummary, newest: Manifest) -> list[tuple[object, ...]]:
    ranked = [
        entry["checkpoint"]
        for entry in newest.record.scores.ranking
        if entry["file"] == newest.record.identity.weights
    ]
    rows: list[tuple[object, ...]] = [("STEP", "EPOCH", "SAVED", "SIZE", "FOLDER", "NOTE")]
    for each in kept_checkpoints([run.place], newest):
        record = each.record
        notes = ["newest"] if each.name == newest.name else []
        if each.name in ranked:
            notes.append("best" if each.name == ranked[0] else "among the best")
        if record.is_milestone:
            notes.append("kept by --keep_every_epochs")
        epoch = f"within {record.epoch + 1}" if record.position.sample else record.epoch
        epoch = "-" if record.position.last_step else epoch
        size = text.size(sum(run.place.sizes[each.name].values()))
        rows.append(
            (record.step, epoch, text.date(record.commit.saved_at), size, each.name, ", ".join(notes))
        )
    return rows


def _starts(run: RunSummary) -> list[tuple[object, ...]]:
    starts = run.starts()
    # A job's work counts as far as the step from which the next one went on.
    kept_steps = [*(start["first_step"] for start in starts[1:]), run.record.step if run.record else 0]
    rows: list[tuple[object, ...]] = [
        ("JOB", "STARTED", "HOST", "FROM STEP", "TO STEP", "STEPS LOST", "ENDED")
    ]
    for start, kept_step in zip(starts, kept_steps):
        is_live = run.live_job and run.live_job.generation == start["generation"]
        is_killed = start["state"] == "running" and not is_live
        last_step = max(start["step"], kept_step)
        lost = "-" if is_live else last_step - kept_step
        ended = "killed" if is_killed else start["state"]
        ended += f": {start['error']}" if start["error"] else ""
        more = "+" if is_killed else ""  # it may have got further than its status file says
        began = start["generation"], text.date(start["started_at"]), start["host"], start["first_step"]
        rows.append((*began, f"{last_step}{more}", f"{lost}{more}", ended))
    return rows if starts else []
