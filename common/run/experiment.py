"""What a script shows only after the run was chosen: its seed, its data and its late imports."""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common.checkpoint.record import DATA_VARIES, Record
from common.errors import UserError
from common.frameworks.generic import in_use
from common.report import log
from common.run.data.batches import derive_seed
from common.run.data.identity import identify
from common.run.data.seeds import Seeds
from common.run.data.splits import SKETCHED_FILES
from common.run.job import Job
from common.run.machine import process
from common.run.saving.exactness import mark_inexact
from common.storage import inputs

ANOTHER_NAME = "choose another --ckpt_save_name"

# The seed for a Run that finds the generators just as an earlier one left them, by their digest.
_next_seeds: dict[str, int] = {}


class Experiment:
    """Every rank has one, and makes the same calls. It refuses a finished run that may be another experiment."""

    def __init__(self, job: Job, record: Record, has_own_seed: bool, is_data_identified: bool) -> None:
        self.job, self.record = job, record
        self._is_training = job.cfg.mode == "train"
        self._was_finished = self._is_training and record.finished
        # Until the script has run to its end, this job may be a restart, which is never refused.
        self._is_rerun = self._was_finished and job.has_script_ended(record)
        self._doubt = ""
        if self._is_rerun and not is_data_identified:
            self._doubt = (
                f"nothing shows that this is the same data: {ANOTHER_NAME}, and give run.resume its data"
            )
        self.seeds = self._find_seeds(has_own_seed)

    def note_code(self) -> None:
        if self.job.saver:
            self.record.command = replace(self.record.command, code=self.job.script.code())

    def note_files(self, folder: Path) -> None:
        """So that --mode eval can tell whether other data shares images with this."""
        record = self.record
        if self.job.saver and not record.finished and folder.is_dir():
            record.data_sketch = sorted({*(record.data_sketch or ()), *inputs.sketch(folder, SKETCHED_FILES)})

    def see(self, data: Any) -> None:
        """A loop or a trainer shows its data. That identifies it, if the script did not."""
        record, job = self.record, self.job
        can_compare = not record.command.data and record.data_seen != DATA_VARIES
        if can_compare and job.check:
            job.check.data_shown(identify(data))
        elif can_compare and self._was_finished and record.data_seen:
            identity = job.group.from_rank_0(partial(identify, data))
            if identity == record.data_seen:
                self._doubt = ""
            elif identity:
                self._doubt = f"it was trained on other data: {ANOTHER_NAME}"
        self.refuse_if_in_doubt()

    def refuse_if_in_doubt(self) -> None:
        if self._doubt:
            raise UserError(f"{self.job.name!r} is already finished, but {self._doubt}.")

    def _find_seeds(self, is_own: bool) -> Seeds:
        job, record, setting = self.job, self.record, self.job.cfg.seed
        if record.epoch == record.first_epoch and not record.sample and not record.finished:
            record.seeding = Seeds.of_new_run(setting, is_own, job.group)
            if not is_own and record.seeding["script"] is not None:
                seed = _next_seeds.get(_digest_of_generators(), record.seeding["seed"])
                record.seeding["seed"] = job.group.share(seed)

        def mark(reason: str, advice: str) -> None:
            mark_inexact(record, f"at step {record.step}, {reason}", advice)

        seeds = Seeds(record.seeding, setting, job.group, mark)
        job.cleanup.callback(_leave_generators, seeds)
        now = job.group.share(seeds.script_seed)
        then = now if is_own or not self._is_training else record.seeding.get("script", now)
        if then != now and self._is_rerun:
            raise UserError(
                f"{job.name!r} was finished with the script's seed {then}, which is now {now}: {ANOTHER_NAME}."
            )
        if then != now:
            log.warning(
                f"the script's seed was {then} and is now {now}, but the run keeps its own: to train with "
                f"another seed, {ANOTHER_NAME}"
            )
        elif self._is_training and not (self._was_finished or seeds.seed == setting):
            log.info(f"The seed is {seeds.seed}, from the one that the script gave its framework.")
        return seeds


def _leave_generators(seeds: Seeds) -> None:
    """They move on by one number, as training would move them, so that repeated trials differ."""
    seeds.close()
    if process.is_script():
        np.random.random()
        if torch := sys.modules.get("torch"):
            torch.rand((), device="cpu")
        _next_seeds[_digest_of_generators()] = derive_seed(seeds.seed, "next run") % 2**31


def _digest_of_generators() -> str:
    _, of_numpy, of_torch = in_use.global_states()  # libraries draw from Python's at any time
    return in_use.digest_of([in_use.given_seed(), of_numpy, of_torch])
