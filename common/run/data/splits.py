"""Which split --mode eval scores. Training images never pass for held-out ones."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from common.checkpoint.earlier_formats import is_same_data
from common.checkpoint.record import Record
from common.errors import UserError
from common.report import log
from common.settings import Settings


def choose_split(splits: Collection[str], cfg: Settings, record: Record, data: str) -> str:
    is_new = not is_same_data(record.command.data, data)
    names = ["all"] * is_new + [cfg.split, "val", "test", "all"]
    if not (name := next((name for name in names if name in splits), None)):
        raise UserError("the data has no validation or test split: check --data_url.")
    if name == "all" and is_new and cfg.split != "all" and record.settings.get("data_url") == cfg.data_url:
        raise UserError(
            f"{cfg.data_url} has no splits and has changed since the run was trained on it, so the images "
            "that were held out are not known: restore the data, or score all of it with --split all."
        )
    count = f": {len(splits[name])} items" if isinstance(splits, Mapping) else ""
    if name != "all":
        log.info(f"Scoring the {name} split{count}.")
    elif is_new:
        log.info(f"This data has no splits, and the run was trained on other data. Scoring all of it{count}.")
    else:
        log.info(f"Scoring all of the data, with what the run was trained on{count}.")
    return name
