"""What the user sees while a job runs: the log, and progress as a bar or as plain lines."""

from __future__ import annotations

import functools
import importlib
import json
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from common.errors import JobError
from common.redaction import without_url_keys

LINE_EVERY_SECONDS = 10


class Journal(logging.Handler):
    """Prints each message, and keeps it for train.log once the run has a folder of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.path: Path | None = None
        self.waiting: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        is_plain = record.levelno <= logging.INFO
        text = ("" if is_plain else f"{record.levelname.lower()}: ") + without_url_keys(record.getMessage())
        if not getattr(record, "is_on_screen", False):  # a trainer has printed it
            _print(text, sys.stdout if is_plain else sys.stderr)
        self.waiting.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {text}\n")
        self.flush()

    def flush(self) -> None:
        if self.path:
            lines, self.waiting = self.waiting, []
            with suppress(OSError), self.path.open("a", encoding="utf-8", errors="replace") as file:
                file.writelines(lines)

    def write_to(self, path: Path | None) -> None:
        self.path = path
        self.flush()
        self.waiting.clear()


def _print(text: str, stream: Any) -> None:
    """A closed pipe or a full disk must not cost the checkpoint that follows."""
    bars = getattr(sys.modules.get("tqdm"), "tqdm", None)  # ours, the script's and a trainer's
    with suppress(OSError), bars.external_write_mode(stream, nolock=True) if bars else nullcontext():
        encoding = stream.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


journal = Journal()
log = logging.getLogger("resumable-training")
log.addHandler(journal)
log.setLevel(logging.INFO)
log.propagate = False


@functools.cache
def optional(module: str, output: str) -> Any:
    """Import a module that only one output needs. Without it, say so once and return None."""
    try:
        return importlib.import_module(module)
    except ImportError:
        log.info(f"No {output}: {module.partition('.')[0]} is not installed.")
        return None


@contextmanager
def exit_on_error() -> Iterator[None]:
    """End the process with a JobError's sentence and status. Inside a Run, that is already done."""
    try:
        yield
    except JobError as error:
        log.error(error)
        sys.exit(error.status)


def print_metrics(metrics: Mapping[str, float]) -> None:
    print(json.dumps({name: float(value) for name, value in metrics.items()}), flush=True)


def describe(values: Mapping[str, Any]) -> str:
    def spell(value: Any) -> str:
        return (
            format(value, ".1e" if 0 < abs(value) < 1e-4 else ".4f")
            if isinstance(value, float)
            else str(value)
        )

    return "  ".join(f"{printable(name)} {spell(value)}" for name, value in values.items())


def printable(value: object) -> str:
    """A name may come from a stranger, so it must not steer the terminal or forge a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


class Progress:
    """A bar with rate and time left on a terminal; a line every few seconds in a job log. A total of 0 is unknown."""

    # tqdm alone would redraw one line, which a job log shows late or never, and a stock image may lack it.

    def __init__(self, title: str, total: int, unit: str, done: int = 0) -> None:
        self.title, self.total, self.unit = title, total, unit
        self.done = self.done_at_line = done
        self.line_time = time.monotonic()
        self.bar = None
        is_watched = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        if is_watched and (tqdm := optional("tqdm", "progress bar")):
            self.bar = tqdm.tqdm(
                desc=title, total=total or None, initial=done, unit=unit, unit_scale=unit == "B", leave=False
            )

    def advance(self, count: int = 1, values: Callable[[], Mapping[str, float]] = dict) -> None:
        self.done += count
        if self.bar is not None:
            self.bar.set_postfix_str(describe(values()), refresh=False)
            self.bar.update(count)
        elif (seconds := time.monotonic() - self.line_time) >= LINE_EVERY_SECONDS and count:
            rate = (self.done - self.done_at_line) / seconds
            left = timedelta(seconds=round(max(self.total - self.done, 0) / rate))
            speed = f"{rate / 1e6:.1f} MB/s" if self.unit == "B" else f"{1000 / rate:.1f} ms/{self.unit}"
            count_text = f"{self.done}/{self.total}" if self.total else str(self.done)
            parts = self.title, count_text, describe(values()), speed, f"{left} left" if self.total else ""
            log.info("  ".join(filter(None, parts)))
            self.line_time, self.done_at_line = time.monotonic(), self.done

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None
