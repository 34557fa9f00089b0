"""What follows a Run in a script: files that it still writes, further Runs, and its end."""

from __future__ import annotations

import atexit
import os
import sys
import time
from contextlib import suppress

from common import files
from common.checkpoint import ended
from common.checkpoint.owned import WrittenFiles
from common.checkpoint.record import Record
from common.errors import JobError, UserError
from common.report import log
from common.run.machine import process
from common.run.machine.places import Places
from common.run.saving.output_files import OutputFiles
from common.settings import Settings
from common.uploader import BackgroundUpload

SLOWEST_BYTES_A_SECOND = files.MB  # of a destination that still works


class Closed:
    """A Run that the script has left. Only rank 0 has `outputs`, and only training has a `record`."""

    def __init__(
        self, places: Places, outputs: OutputFiles | None, record: Record | None, was_stopped: bool
    ) -> None:
        self.cfg, self.places, self.outputs = places.cfg, places, outputs
        self.record, self.was_stopped = record, was_stopped
        self.signal = 0  # one that came so late that the run finished
        self.pid = os.getpid()
        self._marks_the_end = False
        # Its thread starts now, since none can at exit.
        self._upload = outputs and BackgroundUpload(self._send, places.local.url, places.destination_url)

    def send_late_files(self) -> None:
        if self.outputs and self.outputs.remote and self.places.local.root.exists():
            process.flush_files_in(self.places.local.root)
            self._send_in_time()

    def mark_the_end(self) -> None:
        self._marks_the_end = True
        with suppress(JobError):
            self._send_in_time()

    def _send_in_time(self) -> None:
        if not (self._upload and (outputs := self.outputs)):
            return
        patience = self.cfg.upload_wait_seconds
        give_up = time.monotonic() + patience
        self._upload.request()
        self._upload.wait(
            patience, lambda: time.monotonic() > give_up + outputs.bytes_to_send / SLOWEST_BYTES_A_SECOND
        )

    def _send(self) -> None:
        assert self.outputs
        if not self._marks_the_end:
            latest = [each for each in closed if each.places.local.root == self.places.local.root][-1]
            self.outputs.send("" if self is latest else f"{self.outputs.run_name}/")
        elif self.record:
            ended.mark(self.places.stores[-1], self.outputs.run_name, self.record)


closed: list[Closed] = []


def exit_if_stopped(cfg: Settings) -> None:
    """A later fold or stage must not begin from a run that is not finished."""
    for each in closed[-1:]:
        if each.signal:
            log.info("The script ends here, since a signal has asked it to stop.")
            sys.exit(128 + each.signal)
        is_same = all(
            getattr(cfg, name) == getattr(each.cfg, name) for name in ("ckpt_save_name", "output_dir")
        )
        if each.was_stopped and not is_same:
            log.info(f"The script ends here, since {each.cfg.ckpt_save_name!r} was stopped.")
            sys.exit(0)


def before_next_run(places: Places) -> None:
    name = places.cfg.ckpt_save_name
    for each in closed:
        each.send_late_files()
        loaded = places.cfg.ckpt_load_name if places.cfg.mode == "eval" else ""
        if (
            loaded
            and (each.cfg.mode, each.cfg.ckpt_load_name) == ("eval", loaded)
            and each.cfg.ckpt_save_name != name
        ):
            raise UserError(f"each fold would score {loaded!r}: give each Run its own ckpt_load_name.")
        is_same = (each.places.destination_url, each.cfg.ckpt_save_name) == (places.destination_url, name)
        if not (is_same and each.record and each.record.finished and places.cfg.mode == "train"):
            continue
        if not places.cfg.has_other_limits(each.record.identity.settings):
            example = places.cfg.run_argument or 'Run(ckpt_save_name=f"fold-{fold}")'
            raise UserError(
                f"this script has already trained {name!r}: give each fold or stage a name of its own, with {example}."
            )
    if closed:
        process.job_began_ns = time.time_ns()


def sent_by_earlier_runs(places: Places) -> WrittenFiles:
    earlier = [each.outputs for each in closed if each.places.destination_url == places.destination_url]
    return {key: listed for outputs in earlier if outputs for key, listed in outputs.there.items()}


@atexit.register
def _at_exit() -> None:
    own = [each for each in closed if each.pid == os.getpid()]
    try:
        for each in own:
            each.send_late_files()
    except Exception as error:
        log.error(error)
        sys.stdout.flush()
        os._exit(1)  # Python ignores SystemExit here
    if process.has_reached_its_end() and not any(each.was_stopped for each in own):
        for each in own:
            each.mark_the_end()
