"""The note that a script has run to its end. A later start of its finished run is then no restart."""

from __future__ import annotations

from contextlib import suppress

from common.checkpoint.record import Record
from common.checkpoint.results import RESULT
from common.errors import StoreError
from common.storage import Store

FILE = ".ended"


def mark(store: Store, run_name: str, record: Record) -> None:
    """A run that an earlier release began gets none."""
    with suppress(StoreError):  # without it, the next start only counts as a restart
        is_due = record.finished and "seed" in record.position.seeding and store.stat(f"{run_name}/{RESULT}")
        if is_due and not is_marked(store, run_name, record):
            store.write(f"{run_name}/{FILE}", _text(record))


def is_marked(store: Store, run_name: str, record: Record) -> bool:
    key = f"{run_name}/{FILE}"
    return bool(store.stat(key)) and store.read(key) == _text(record)


def _text(record: Record) -> bytes:
    return f"{record.identity.run_id} {record.step}".encode()
