"""One start of a script, from its first check to its exit status. It knows nothing of epochs or batches."""

from __future__ import annotations

import errno
import logging
import math
import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from common import __version__, files
from common.args import check_unused_flags
from common.checkpoint import ended, owned
from common.checkpoint.manifest import DamagedError
from common.checkpoint.record import Record
from common.errors import DivergedError, JobError, UserError
from common.frameworks.generic import in_use
from common.report import journal, log
from common.run import afterwards
from common.run.check import environment, known
from common.run.check.digests import Digests
from common.run.check.resume import ResumeCheck
from common.run.machine import launch, process
from common.run.machine.places import Places
from common.run.machine.ranks import Group, idle_devices, join_without_setup
from common.run.machine.stopping import Stopped, Stopper
from common.run.machine.watchdog import Watchdog
from common.run.progress import advice
from common.run.progress.best_epoch import BestEpoch
from common.run.saving import exports
from common.run.saving.output_files import OutputFiles
from common.run.saving.pace import Pace
from common.run.saving.saver import Saver
from common.run.saving.shards import ShardSender
from common.run.start import restoring, takeover
from common.run.start.inherited import inherited_settings
from common.run.start.lookup import Lookup
from common.run.start.plan import Model, Plan, Planner
from common.run.start.scan_cache import ScanCache
from common.run.start.script import Script
from common.run.state import State
from common.settings import SAMPLE, Settings
from common.storage import FolderStore
from common.uploader import BackgroundUpload

ASSUMED_WEIGHTS_A_SECOND = 4e6  # with their optimizer state; for the time limit, until a save has been timed
NEWS_SECONDS = 1  # for word of a dead rank to arrive


class Poll(NamedTuple):
    should_stop: bool
    has_failed: bool
    is_in_doubt: bool  # the position of any rank
    is_time_to_save: bool  # by rank 0's clock
    is_at_end: bool  # of its steps in this epoch, on any rank


class Job:
    def __init__(
        self, cfg: Settings, script: Script, setup: Callable[[Any], Group] | None, best_epoch: BestEpoch
    ) -> None:
        self.cfg, self.script, self._setup, self._best_epoch = cfg, script, setup, best_epoch
        self.group = Group()
        self.stopper = Stopper(cfg.max_minutes)
        self.watchdog = Watchdog(cfg, self.stopper, self._end_from_watchdog)
        self.cleanup = ExitStack()
        self._weights = 0
        self._record: Record | None = None  # of training
        # Only rank 0 has these.
        self.saver: Saver | None = None
        self.check: ResumeCheck | None = None
        self.scan_cache: ScanCache | None = None
        self._outputs: OutputFiles | None = None

    @property
    def name(self) -> str:
        if self.cfg.mode in ("train", "check"):
            return self.cfg.ckpt_save_name
        return self.cfg.ckpt_load_name or Path(self.cfg.pretrained).stem

    def open(self) -> None:
        cfg = self.cfg
        self.cleanup.callback(self.watchdog.close)
        afterwards.exit_if_stopped(cfg)
        if cfg.pretrained and cfg.ckpt_load_name:
            raise UserError(
                "--pretrained starts a new run and --ckpt_load_name continues one: give only one."
            )
        if cfg.mode == "predict" and not cfg.input:
            raise UserError("--mode predict needs something to look at: give --input an image or a folder.")
        self.group = (self._setup or join_without_setup)(cfg)
        if self.group.network:
            self.cleanup.callback(self.group.network.close)
        log.setLevel(logging.ERROR if self.group.rank else logging.INFO)
        if self.group.device:
            launch.check_device(self.group.device, cfg)
        self._choose_kernels()
        self.stopper.is_immediate = self.group.size == 1
        self.stopper.listen()
        self.cleanup.callback(self.stopper.close)
        self.scratch = self.cleanup.enter_context(files.scratch_folder())
        self._downloads = FolderStore(self.scratch / "downloads")
        self.places = Places(cfg, Path(self.script.name), self.group)
        log.info(
            f"resumable-training {__version__}. Device: {self.group.device or 'chosen by the script'}. "
            f"Ranks: {self.group.size}. Destination: {self.places.stores[-1].url}"
        )
        self.places.settle(cfg, self.group.from_rank_0(self._look_up))

    def resume(self, state: State, data: str) -> restoring.Restored:
        """Put every rank in the state that rank 0 chooses. To train, also begin saving."""
        cfg, group = self.cfg, self.group
        if self._record:
            raise UserError(
                "this Run has already begun to train: give each stage a Run and a name of its own, as in "
                'Run(ckpt_save_name="stage-2").'
            )
        if cfg.mode == "check":
            raise UserError("this script has no --mode check: use --mode train or --mode eval.")
        self.stopper.is_immediate = False
        model = Model(state.shapes(), state.weights_file, state.best_file, group.size)
        self._weights = sum(map(math.prod, model.shapes.values()))
        settings = cfg.of_kind("training", "model")
        restoring.check_ranks_agree(group, {"data": data, "model": model.shapes, "settings": settings})

        self._check_devices(state)
        plan, restored = self._restore(state, data, model)
        if cfg.mode != "train":
            if self._outputs and restored.record.identity.weights:  # a job that trains may be writing these
                self._outputs.results = owned.published_keys(self.name, restored.record)
            return restored
        record = self._record = restored.record
        if not (record.step or state.keeps_position):
            state.try_way_back()
        self._best_epoch.is_script_edited = group.share(bool(plan and plan.is_script_edited))
        generation = group.share(self.saver.manager.claim.status.generation if self.saver else 0)
        self.shards = ShardSender(group, self.places, self.scratch, generation, self.stopper)
        if state.has_shards and not record.finished:
            group.together(self.shards.check_place)
        is_new_schedule = record.epoch and record.position.is_at_start
        if is_new_schedule:
            state.begin_new_schedule()
        then = {} if is_new_schedule else record.exactness.environment  # it has no unbroken run to match
        state.restore_environment(then)
        now = environment.describe(state, group.size)
        # Every rank takes its digests at the same moments, since a `state_dict` may be collective.
        restored_digests = state.digests() if record.commit.digests and not record.finished else {}
        if plan and self.saver and not record.finished:  # in this thread, since it reads the state
            known.check_environment(record, then, now)
            option = "Trainer deterministic=True" if cfg.run_argument else "--deterministic true"
            environment.tell_if_bits_repeat(now, option)
            digests = Digests(state, self.saver.make_room_within, can_write=group.size == 1)
            self.check = ResumeCheck(
                plan, digests, self.saver.manager.claim.status, self.saver.heartbeat.request, restored_digests
            )
        group.together(lambda: self._begin_saving(plan) if plan else None)
        self.watchdog.start(group.network, record)
        return restored

    def has_script_ended(self, record: Record) -> bool:
        """Whether an earlier process has run the script of this finished run to its end."""
        return bool(
            self.group.from_rank_0(lambda: ended.is_marked(self.places.stores[-1], self.name, record))
        )

    def load_best(self, state: State) -> None:
        """On rank 0, or on every rank if the model is sharded."""
        path, rest = self.saver.best_weights() if self.saver else (None, None)
        path = restoring.hand_out(
            self.group if state.has_shards else Group(),
            path,
            rest,
            state,
            self._downloads.root,
            self.places.destination_url,
        )
        try:
            if path:
                state.load_weights(path, partial=False)
        except DamagedError as error:
            raise _damaged_shard(error) from None

    def take_over_file(self, key: str) -> None:
        assert self._outputs
        self._outputs.of_earlier_runs[key] = owned.Written()

    def forget_source(self) -> None:
        """Training has begun, so what was restored is not read again."""
        if self.saver:
            self.saver.manager.forget_restored(self.saver.plan.carried.values())
        else:
            shutil.rmtree(self._downloads.root, ignore_errors=True)

    @property
    def seconds_to_save(self) -> float:
        return max(self._weights / ASSUMED_WEIGHTS_A_SECOND, self.saver.seconds_to_save if self.saver else 0)

    def poll(self, is_in_doubt: bool = False, is_time_to_save: bool = False, is_at_end: bool = False) -> Poll:
        """Ask every rank whether it has a reason to stop or to save."""
        stopper, saver = self.stopper, self.saver
        if saver:
            saver.poll()
        has_failed = bool(saver and saver.failure)
        is_time_up = bool(self.cfg.max_minutes) and stopper.is_time_up(self.seconds_to_save)
        should_stop = is_time_up or has_failed or bool(stopper.signal)
        own = Poll(should_stop, has_failed, is_in_doubt, is_time_to_save, is_at_end)
        if self.group.size == 1:
            return own
        signal, *answers = self.group.gather([stopper.signal, *own]).max(0)
        stopper.hear(int(signal))
        return Poll(*map(bool, answers))

    def close(self, error: BaseException | None, had_no_step: bool = False) -> bool:
        """Deliver what there is. Exits unless the status is 0.

        After a stop it returns True, so the script goes on below its `with` block. A script's bug gets through.
        """
        self.stopper.is_immediate = False
        error = self._as_failure_of_another_rank(_explained(error))
        is_stopped = isinstance(error, Stopped)
        with self.cleanup:
            self.cleanup.callback(journal.write_to, None)
            try:
                if error is None or is_stopped:
                    # The ranks wait, or their launcher would end rank 0 in the middle of its upload.
                    self.group.from_rank_0(self._finish)
                    if process.is_script() and hasattr(self, "places"):
                        closed = afterwards.Closed(self.places, self._outputs, self._record, is_stopped)
                        closed.signal = self.stopper.signal
                        afterwards.closed.append(closed)
                elif isinstance(error, JobError):
                    if self.cfg.mode == "check" and not self.group.rank:
                        self._finish()  # its picture helps most when the data has problems
                    raise error
                else:
                    if had_no_step and self.saver:
                        self.saver.manager.claim.status.had_no_step = True
                        log.error(
                            "the script failed in a resumed epoch that had no step left. Run the same command: "
                            "it goes on from the checkpoint before."
                        )
                    self._salvage(repr(error))
            except JobError as failure:
                self._fail(failure)
                sys.exit(failure.status)
        if is_stopped and self.stopper.signal:
            sys.exit(128 + self.stopper.signal)
        return is_stopped

    def _choose_kernels(self) -> None:
        """A framework's `setup` does this itself, and so does a script that has declared the flag."""
        if self.cfg.deterministic and not self.group.device and "deterministic" not in self.cfg.own_names:
            in_use.use_deterministic_kernels()

    def _check_devices(self, state: State) -> None:
        """By now the script has imported its framework, and placed its model."""
        self._choose_kernels()
        if self.group.size == 1 and launch.live_size() > 1:
            raise UserError("each process takes itself for the only one: start the process group before Run.")
        found, chosen = state.environment(), self.group.device
        if found and (device := found.get("device", chosen or "CPU")) != chosen:
            launch.check_device(device, self.cfg)
        if self.cfg.mode == "train" and (idle := idle_devices(self.group, self.cfg, *state.count_devices())):
            log.warning(idle)

    def _look_up(self) -> dict[str, Any]:
        """Find the run and check the destination, before any time is spent on data. Returns what is inherited."""
        cfg, places = self.cfg, self.places
        is_training = cfg.mode == "train"
        afterwards.before_next_run(places)
        is_mixed = bool(places.remote) and places.holds_the_script(self.script.own_path)
        if is_mixed and cfg.mode != "eval":
            raise UserError(
                f"{places.local.root} holds the script, so your own files there would be uploaded as results: "
                "give --output_dir a folder of its own, such as output."
            )
        if is_training:
            self.cleanup.enter_context(places.lock_local_folder())
        places.check_reachable()
        self.lookup = lookup = Lookup(places, self.script, self._downloads, self._best_epoch)
        lookup.require_source_name()
        inherited = {}
        script = self.script
        if cfg.mode != "check" or cfg.ckpt_load_name:
            inherited = inherited_settings(lookup)
        check_unused_flags(cfg, inherited)
        has_data = "data_url" in cfg.given and cfg.data_url != SAMPLE  # as in a run's config.yaml
        if has_data and not (places.platform or script.mentions("data_url", "data_dir")):
            raise UserError(
                "this script does not read --data_url: leave it out, or take the data from run.data_dir."
            )
        self._planner = Planner(lookup, inherited)
        if is_training:
            newest = lookup.own.newest
            if not (newest and newest.record.finished):
                places.check_writable()
            self._outputs = OutputFiles(places.local, places.remote, self.name, f"{self.name}/{owned.LIST}")
        elif not is_mixed:
            self._outputs = exported = exports.Exports(places.local, places.remote, self.name, cfg.mode)
            self.cleanup.callback(exported.close)
        if self._outputs:
            self._outputs.of_earlier_runs = afterwards.sent_by_earlier_runs(places)
        if cfg.mode in ("train", "eval"):
            names = filter(None, [lookup.own.name, cfg.ckpt_load_name])
            self.scan_cache = ScanCache(places.stores[-1], list(dict.fromkeys(names)))
        return inherited

    def _restore(self, state: State, data: str, model: Model) -> tuple[Plan | None, restoring.Restored]:
        group = self.group
        while True:
            plan = group.together(lambda: None if group.rank else self._plan_and_claim(data, model))
            try:
                return plan, restoring.restore_on_all_ranks(
                    group, plan, state, self._downloads.root, self.places.destination_url
                )
            except DamagedError as error:
                if self.cfg.mode != "train":
                    raise _damaged_shard(error) from None
                if self.saver:
                    self.saver.heartbeat.close("failed", f"the shard {error} is damaged", seconds=1)
                    self.saver = None
                    self.lookup.pass_over(str(error))

    def _plan_and_claim(self, data: str, model: Model) -> Plan:
        planner = self._planner
        if self.cfg.mode == "train":
            assert self._outputs
            plan, manager = takeover.take_over(self.lookup, lambda: planner.for_training(data, model))
            pace = Pace(
                self.cfg,
                self.places.is_synced,
                self._weights,
                [] if plan.record.finished else plan.record.identity.starts,
            )
            self.saver = Saver(manager, plan, self._outputs, self.stopper, pace)
            self.cleanup.callback(self.saver.close)
        else:
            plan = planner.for_inference(model)
        for level, text in plan.notes:
            log.log(level, text)
        return plan

    def _begin_saving(self, plan: Plan) -> None:
        saver = self.saver
        assert saver
        saver.begin(self.shards)
        if self.scan_cache and not plan.record.finished:
            self.scan_cache.save()

    def _finish(self) -> None:
        if self.check:
            self.check.conclude()
        if self.saver:
            self.saver.finish()
        elif (outputs := self._outputs) and outputs.remote and self.cfg.mode != "train":
            with closing(BackgroundUpload(outputs.send, outputs.local.url, outputs.remote.url)) as upload:
                upload.request()
                upload.wait(self.cfg.upload_wait_seconds, self.stopper.is_late)

    def _fail(self, failure: JobError) -> None:
        has_diverged = isinstance(failure, DivergedError)
        if self.saver and has_diverged:
            log.error(f"{failure} {advice.lower_learning_rate(self.cfg, self.saver.newest_record())}")
        else:
            log.error(failure)
        if self.saver and isinstance(failure, UserError):
            self.saver.withdraw_if_unused()
        self._salvage(str(failure), failure.status, with_older=has_diverged)

    def _end_from_watchdog(self, reason: str, status: int) -> None:
        if status == 1:
            self._salvage(reason)
            return
        self._finish()
        if self.group.network:
            self.group.network.close(reason, status)

    def _salvage(self, reason: str, status: int = 1, with_older: bool = False) -> None:
        if self.saver:
            self.saver.salvage(reason, with_older)
        if self.group.network:  # only now, since a launcher ends all ranks when the first one exits
            self.group.network.close(reason, status)

    def _as_failure_of_another_rank(self, error: BaseException | None) -> BaseException | None:
        """When a rank dies, the framework fails on the others with an error that names none."""
        network = self.group.network
        if not (network and isinstance(error, RuntimeError)):
            return error
        time.sleep(0 if network.failure else NEWS_SECONDS)
        return network.failure or error


def _damaged_shard(error: DamagedError) -> JobError:
    return JobError(f"the shard {error} is damaged or missing: see what `training-runs verify` says.")


def _explained(error: BaseException | None) -> BaseException | None:
    """Some failures of the script or its framework have a plain cause, whichever exception they raise."""
    if isinstance(error, JobError):
        return error
    if "more than 1 value per channel when training" in str(error):  # PyTorch's BatchNorm
        return UserError(
            "batch normalisation got a single value for each channel, from a batch of one small image: "
            "raise --batch_size, or the size of the crop. With your own loader, set drop_last=True."
        )
    for reason in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)):
        if reason in str(error):
            return JobError(
                f"{reason}. Earlier checkpoints are intact: free some disk space, then run the same command."
            )
    return error
