"""What a script shows only after the run was chosen: its seed, its data and its late imports."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from common.checkpoint.record import Record
from common.errors import UserError
from common.report import log
from common.run.check.known import DATA_VARIES
from common.run.data.identity import identify
from common.run.data.seeds import Seeds
from common.run.data.splits import SKETCHED_FILES
from common.run.job import Job
from common.storage import inputs


class Experiment:
    """Every rank has one, and makes the same calls. It refuses a finished run that may be another experiment."""

    def __init__(self, job: Job, record: Record, has_own_seed: bool, is_data_identified: bool) -> None:
        self.job, self.record = job, record
        self._is_training = job.cfg.mode == "train"
        self._was_finished = self._is_training and record.finished
        # Until the script has run to its end, this job may be a restart, which is never refused.
        self.is_rerun = self._was_finished and job.has_script_ended(record)
        self._doubt = ""
        if self.is_rerun and not (is_data_identified or job.cfg.run_argument):
            advice = f"{job.cfg.another_run}, and give run.resume its data"
            self._doubt = f"nothing shows that this is the same data: {advice}"
        self.seeds = self._find_seeds(has_own_seed)

    def note_code(self) -> None:
        if self.job.saver:
            self.record.identity.note_code(self.job.script.code())

    def note_files(self, folder: Path) -> None:
        if self.job.check and folder.is_dir():
            self.job.check.data.files_shown(inputs.sketch(folder, SKETCHED_FILES))

    def see(self, data: Any) -> None:
        """A loop or a trainer shows its data. That identifies it, if the script did not."""
        record, job = self.record, self.job
        can_compare = not record.identity.command.data and record.exactness.data_seen != DATA_VARIES
        if can_compare and job.check:
            job.check.data.data_shown(identify(data))
        elif can_compare and self._was_finished and record.exactness.data_seen:
            identity = job.group.from_rank_0(partial(identify, data))
            if identity == record.exactness.data_seen:
                self._doubt = ""
            elif identity:
                self._doubt = f"it was trained on other data: {job.cfg.another_run}"
        if self._is_training and job.group.share(bool(record.best.get("is_outdated"))):
            record.scores.begin_new_ranking(keeps_best=True)  # as rank 0 may just have done
        self.refuse_if_in_doubt()

    def refuse_if_in_doubt(self) -> None:
        if self._doubt:
            raise UserError(f"{self.job.name!r} is already finished, but {self._doubt}.")

    def _find_seeds(self, is_own: bool) -> Seeds:
        job, record, setting = self.job, self.record, self.job.cfg.seed
        made_again = job.check.predecessor.made_again if job.check else []
        seeds = Seeds.of_run(record, setting, is_own, job.group, made_again)
        job.cleanup.callback(seeds.move_on)
        job.cleanup.callback(seeds.close)
        now = job.group.share(seeds.script_seed)
        then = now if is_own or not self._is_training else record.position.seeding.get("script", now)
        if then != now and self.is_rerun:
            raise UserError(
                f"{job.name!r} was finished with the script's seed {then}, which is now {now}: {job.cfg.another_run}."
            )
        if then != now:
            log.warning(
                f"the script's seed was {then} and is now {now}, but the run keeps its own: to train with "
                f"another seed, {job.cfg.another_run}"
            )
        elif self._is_training and not (self._was_finished or is_own or now is None):
            log.info(f"The seed is {seeds.seed}, since the script has seeded its framework.")
        return seeds
