"""Curves and TensorBoard events. Each is made from a record alone, so no kill can double a row."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

from common import files
from common.checkpoint.record import Record
from common.report import optional

EVENTS = "events.out.tfevents.0.run"
CURVES = "curves.png"


def write_events(folder: Path, record: Record) -> None:
    writer = record.history and optional("tensorboard.summary.writer.record_writer", "TensorBoard events")
    if not writer:
        return
    from tensorboard.compat.proto.event_pb2 import Event

    buffer = io.BytesIO()
    records = writer.RecordWriter(buffer)
    records.write(Event(wall_time=record.times[0], file_version="brain.Event:2").SerializeToString())
    for row, wall_time in zip(record.history, record.times):
        values = [{"tag": name, "simple_value": row[name]} for name in _metric_names([row])]
        event = Event(wall_time=wall_time, step=row["epoch"], summary={"value": values})
        records.write(event.SerializeToString())
    path, content = folder / EVENTS, buffer.getvalue()
    old = path.read_bytes() if path.exists() else b""
    if old and old != content and content.startswith(old):
        with path.open("ab") as file:  # a running TensorBoard only notices a file that grows
            file.write(content[len(old) :])
    else:
        _update(path, content)


def draw_curves(folder: Path, record: Record) -> None:
    names = _metric_names(record.history)
    if not names or not (figures := optional("matplotlib.figure", "curves")):
        return
    columns = min(len(names), 3)
    rows = -(-len(names) // columns)
    figure = figures.Figure(figsize=(4 * columns, 3 * rows))
    figure.subplots_adjust(0.2 / columns, 0.17 / rows, 0.98, 1 - 0.1 / rows, 0.3, 0.45)
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, place, title=name.replace("$", r"\$"), xlabel="epoch")
        points = [(row["epoch"], row[name]) for row in record.history if row.get(name) is not None]
        axes.plot(*zip(*points), marker=".")
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    _update(folder / CURVES, buffer.getvalue())


def _metric_names(rows: list[dict[str, Any]]) -> list[str]:
    names = (name for row in rows for name, value in row.items() if value is not None)
    return [name for name in dict.fromkeys(names) if name not in ("epoch", "step")]


def _update(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        files.write(path, content)
