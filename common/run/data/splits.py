"""Which split --mode eval scores. Training images never pass for held-out ones."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path

from common.checkpoint.earlier_formats import is_same_data
from common.checkpoint.record import Record
from common.errors import UserError
from common.report import log
from common.settings import SAMPLE, Settings
from common.storage import inputs

SKETCHED_FILES, COMPARED_FILES = 64, 4096


def choose_split(
    splits: Collection[str], cfg: Settings, record: Record, data: str, folder: Path | None
) -> str:
    is_new = not is_same_data(record.identity.command.data, data)
    names = ["all"] * is_new + [cfg.split, "val", "test", "all"]
    if not (name := next((name for name in names if name in splits), None)):
        raise UserError("the data has no validation or test split: check --data_url.")
    if name == "all" and is_new and cfg.split != "all" and _may_overlap(record, cfg, folder):
        raise UserError(
            f"{cfg.data_url} has no splits and may hold images that the run was trained on, and those that "
            "were held out are not known: give the run's own data, or score all of this with --split all."
        )
    count = f": {len(splits[name])} items" if isinstance(splits, Mapping) else ""
    if name != "all":
        log.info(f"Scoring the {name} split{count}.")
    elif is_new:
        log.info(f"This data has no splits, and the run was trained on other data. Scoring all of it{count}.")
    else:
        log.info(f"Scoring all of the data, with what the run was trained on{count}.")
    return name


def _may_overlap(record: Record, cfg: Settings, folder: Path | None) -> bool:
    trained_on = record.identity.settings.get("data_url", SAMPLE)
    if trained_on == SAMPLE or cfg.data_url == SAMPLE:
        return False
    if trained_on == cfg.data_url or record.exactness.data_sketch is None or not folder:
        return True
    # Unrelated data may share one file, such as an empty mask.
    return len(set(record.exactness.data_sketch) & set(inputs.sketch(folder, COMPARED_FILES))) > 1
