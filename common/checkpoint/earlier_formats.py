"""What only the runs that earlier releases stored need. See docs/internals/checkpoint-format.md."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from common.checkpoint.record import Record
from common.redaction import without_secrets
from common.storage import Store

CONTENT_FINGERPRINT = re.compile(r"<(content|samples) of (\d+ files, \d+ bytes): [0-9a-f]+>")
OVERWRITE_LIST = ".leftovers"
OUTPUT_LIST = ".outputs.json"


def upgrade(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored record, with each key that was added since and whose default would be wrong."""
    added: dict[str, Any] = {"environment": {"oneDNN capped": False}}  # format 1 never capped it
    if "higher_is_better" not in stored and stored["ranking"]:
        score, row = stored["ranking"][0]["score"], stored["ranking"][0]["row"]
        alike = [name for name in row if name not in ("epoch", "step") and row[name] in (score, -score)]
        monitor = stored.get("monitor") or next(iter(alike), "")  # format 1 does not name it
        added |= {"monitor": monitor, "higher_is_better": row.get(monitor) == score}
    # Keys were stored among the settings.
    command = {**stored["command"], "settings": without_secrets(stored["command"]["settings"])}
    settings = {key: without_secrets(stored[key]) for key in ("settings", "inherited") if key in stored}
    return added | stored | settings | {"command": command}


def is_same_data(then: str, now: str) -> bool:
    """A run that was stored without the later parts of a fingerprint is compared as it was then."""
    forms = [now]
    for part in (r"<(places|stored): [0-9a-f]+>", r"<labels: [0-9a-f]+>", CONTENT_FINGERPRINT):
        forms.append(re.sub(part, "", forms[-1]))
    return then in forms


def has_wrong_statistics(record: Record) -> bool:
    """Whether a run that takes blocks of steps got them from the FastTrainSteps of an earlier release."""
    return record.identity.weights.endswith(".ckpt") and "the buffers of BatchNorm" in record.commit.digests


def listed_outputs(store: Store, run_name: str, entries: Mapping[str, object]) -> list[str]:
    """The files beside a run's folder that it may have written. That list has other people's files too."""
    key = f"{run_name}/{OUTPUT_LIST}"
    with suppress(ValueError, TypeError):
        if key in entries:
            return list(dict(json.loads(store.read(key))))
    return []


def left_by_overwrite(store: Store, run_name: str, entries: Mapping[str, object], run_id: str) -> list[str]:
    """Format 1 listed an overwritten run's files in a file of their own, which a kill could leave."""
    key = f"{run_name}/{OVERWRITE_LIST}"
    if key not in entries:
        return []
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        stamps = json.loads(store.read(key))[run_id]
        now = {each: store.stat(each) for each in stamps}
        return [key, *(each for each, entry in now.items() if entry and entry.stamp.startswith(stamps[each]))]
    return [key]
