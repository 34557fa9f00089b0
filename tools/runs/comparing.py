"""The command `compare`."""

from __future__ import annotations

import io
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from common import files
from common.checkpoint.record import Record
from common.errors import UserError
from common.report import describe
from tools.runs import text
from tools.runs.listing import print_runs, spelled
from tools.runs.summary import read_one

MAKER = "training-runs compare"


def compare(place: str, names: list[str], picture: str) -> None:
    """print the settings that differ and the scores, and draw the curves together"""
    path = files.at(picture)
    if path.suffix.lower() != ".png":
        raise UserError(f"--picture is {picture!r}: give it a name that ends in .png.")
    if os.path.lexists(path) and not _is_ours(path):
        raise UserError(f"{path} is not a picture that this command drew: choose another --picture.")
    runs = [read_one(place, name) for name in dict.fromkeys(names)]
    records = {run.name: run.need_checkpoint().record for run in runs}
    print_runs(runs)

    settings = _side_by_side([_settings(record) for record in records.values()])
    differing = [row for row in settings if len(set(row[1:])) > 1]
    _print_section("SETTINGS THAT DIFFER", records, differing or [("none", *[""] * len(records))])
    unit = "STEP" if all(record.position.last_step for record in records.values()) else "EPOCH"
    for title, key in ((f"BEST {unit}", "best"), (f"LAST {unit}", "metrics")):
        _print_section(title, records, _side_by_side([_scores(record, key) for record in records.values()]))

    from common.run.progress import plots  # only here, so that the other commands start without NumPy

    # The numbers tell the runs apart even where the font lacks the letters of their names.
    labelled = {f"{number}: {name}": record for number, (name, record) in enumerate(records.items(), 1)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        content = plots.curves_of({text.printable(label): record for label, record in labelled.items()})
    if content:
        try:
            files.write(path, _marked(content))
        except OSError as error:
            raise UserError(f"cannot write {path} ({error.strerror}): choose another --picture.") from None
        print(f"\nThe curves are in {path}.")


def _marked(content: bytes) -> bytes:
    from PIL import Image, PngImagePlugin  # only here, so that the other commands start without it

    about, marked = PngImagePlugin.PngInfo(), io.BytesIO()
    about.add_text("Software", MAKER)
    Image.open(io.BytesIO(content)).save(marked, "PNG", pnginfo=about)
    return marked.getvalue()


def _is_ours(path: Path) -> bool:
    from PIL import Image

    with suppress(OSError), Image.open(path) as picture:
        return picture.info.get("Software") == MAKER and not path.is_symlink()
    return False


def _settings(record: Record) -> dict[str, str]:
    command = record.identity.command
    summary = command.summary()
    facts = {
        "script": command.script,
        "the script's text": command.script_digest[:12],
        **record.settings_in_force,
    }
    facts |= {name: value for name, value in summary.items() if name not in facts}
    return {name: spelled(value) for name, value in facts.items()}


def _scores(record: Record, key: str) -> dict[str, str]:
    row = record.shown(record.result()[key])
    return {name: describe({"": value}).strip() for name, value in row.items()}


def _side_by_side(columns: list[dict[str, str]]) -> list[tuple[str, ...]]:
    names = dict.fromkeys(name for column in columns for name in column)
    return [(name, *(column.get(name, "-") for column in columns)) for name in names]


def _print_section(title: str, records: dict[str, Record], rows: list[Any]) -> None:
    if rows:
        print()
        text.print_table([(title, *records), *rows])
