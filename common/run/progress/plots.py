"""Curves and TensorBoard events. Each is made from a record alone, so no kill can double a row."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common import files
from common.checkpoint.owned import CURVES, EVENTS
from common.checkpoint.record import Record
from common.errors import JobError
from common.report import log, optional, printable

BY_STEP = "by_step/"  # the other tags count in the run's unit
MOST_PANELS = 24  # metrics.jsonl and TensorBoard have every metric
CHINESE_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "Microsoft YaHei", "Heiti TC", "WenQuanYi Zen Hei")


def write_events(folder: Path, record: Record) -> None:
    rows = [
        (wall_time, "", row[record.unit], row) for row, wall_time in zip(record.history, record.scores.times)
    ]
    rows += [(point["time"], BY_STEP, point["step"], point) for point in record.scores.curve]
    writer = rows and optional("tensorboard.summary.writer.record_writer", "TensorBoard events")
    if not writer:
        return
    from tensorboard.compat.proto.event_pb2 import Event

    # As they were made, so the file only grows.
    rows.sort(key=lambda each: (each[3]["step"], each[1] != BY_STEP))
    buffer = io.BytesIO()
    records = writer.RecordWriter(buffer)
    records.write(Event(wall_time=rows[0][0], file_version="brain.Event:2").SerializeToString())
    for wall_time, prefix, position, row in rows:
        names = [name for name in _metric_names([row]) if not (prefix and name == "time")]
        values = [{"tag": prefix + name, "simple_value": row[name]} for name in names]
        records.write(
            Event(wall_time=wall_time, step=position, summary={"value": values}).SerializeToString()
        )
    _grow(folder / EVENTS, buffer.getvalue())
    if shown := os.environ.get("LOCAL_TENSORBOARD_PATH"):  # Qizhi's TensorBoard reads only this folder
        try:
            _grow(Path(shown, folder.name, EVENTS), buffer.getvalue())
        except (OSError, JobError) as error:
            log.warning(f"the platform's TensorBoard gets no events ({error})")


def _grow(path: Path, content: bytes) -> None:
    old = path.read_bytes() if path.exists() else b""
    if old and old != content and content.startswith(old):
        with path.open("ab") as file:  # a running TensorBoard only notices a file that grows
            file.write(content[len(old) :])
    else:
        _update(path, content)


def draw_curves(folder: Path, record: Record) -> None:
    if picture := curves_of({"": record}):
        _update(folder / CURVES, picture)


def curves_of(runs: Mapping[str, Record]) -> bytes:
    """A PNG with a panel for each metric, and a line for each run by its label. Empty if there is none to draw."""
    names = _metric_names([row for record in runs.values() for row in record.history])
    monitors = [record.scores.monitor for record in runs.values()]
    shown = sorted(names, key=lambda name: name not in monitors)[:MOST_PANELS]
    names = [name for name in names if name in shown]
    if not names or not (figures := optional("matplotlib.figure", "curves")):
        return b""
    unit = "step" if any(record.position.last_step for record in runs.values()) else "epoch"
    columns = min(len(names), 3)
    rows = -(-len(names) // columns)
    legend_inches = 0.25 * -(-(len(runs) + 2) // columns)
    width, height = 4 * columns, 3 * rows + legend_inches
    figure = figures.Figure(figsize=(width, height))
    figure.subplots_adjust(0.8 / width, (0.55 + legend_inches) / height, 0.98, 1 - 0.3 / height, 0.3, 0.45)
    fonts = _fonts()
    legend: dict[str, Any] = {}
    marks: dict[str, Any] = {}
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, place, xlabel=unit)
        axes.set_title(_literal(name), family=fonts)
        for number, (label, record) in enumerate(runs.items()):
            color = f"C{number}"
            points = [row for row in record.history if row.get(name) is not None]
            places, values = [row[unit] for row in points], [row[name] for row in points]
            legend[_literal(label)] = axes.plot(places, values, marker=".", color=color)[0]
            marks |= _mark_best_and_restarts(axes, record, name, unit, color)
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
    legend = {label: line for label, line in (legend | marks).items() if label}
    if legend:
        style = {"loc": "lower center", "ncol": columns, "frameon": False, "prop": {"family": fonts}}
        figure.legend(list(legend.values()), list(legend), **style)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _mark_best_and_restarts(axes: Any, record: Record, name: str, unit: str, color: str) -> dict[str, Any]:
    """Returns what it drew, by its label in the legend."""
    marks = {}
    best = record.best.get("row", {})
    if best.get(name) is not None:
        style = {"linestyle": "", "markersize": 14, "color": color, "markeredgecolor": "black"}
        marks[f"best {unit}"] = axes.plot(best[unit], best[name], marker="*", **style)[0]
    for place in _restarts(record, unit):
        marks["restart"] = axes.axvline(place, color=color, linestyle=":", linewidth=1)
    return marks


def _restarts(record: Record, unit: str) -> set[float]:
    """Where each later job began. One whose work a rollback undid is left out."""
    ends = [0, *(row["step"] for row in record.history)]
    steps = [start["first_step"] for start in record.identity.starts]
    kept = [step for index, step in enumerate(steps) if step == min(steps[index:])]
    return {
        step if unit == "step" else epoch + (step - begin) / (end - begin)
        for step in kept
        for epoch, (begin, end) in enumerate(zip(ends, ends[1:]))
        if begin < step <= end
    }


def _fonts() -> list[str]:
    """Matplotlib's own font has no Chinese, which a name may be in."""
    from matplotlib.font_manager import fontManager

    installed = {font.name for font in fontManager.ttflist}
    return ["DejaVu Sans", *(name for name in CHINESE_FONTS if name in installed)]


def _literal(text: str) -> str:
    """Matplotlib would read $ as the start of a formula, and hide a label that begins with _."""
    return (" " if text.startswith("_") else "") + printable(text).replace("$", r"\$")


def _metric_names(rows: list[dict[str, Any]]) -> list[str]:
    names = (name for row in rows for name, value in row.items() if value is not None)
    return [name for name in dict.fromkeys(names) if name not in ("epoch", "step")]


def _update(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        files.write(path, content)
