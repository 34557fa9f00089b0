"""Carry out the decision: make the record that this job begins with. Planning changes no file."""

from __future__ import annotations

import copy
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from common import files
from common.checkpoint import earlier_formats, earlier_settings, owned
from common.checkpoint.command import Command, changes, in_words
from common.checkpoint.manifest import Manifest, ranked_files
from common.checkpoint.newest import FoundRun
from common.checkpoint.parts import Identity
from common.checkpoint.record import Record
from common.checkpoint.shards import ShardSource
from common.errors import UserError
from common.report import describe, log
from common.run.start import differences
from common.run.start.decision import Action, Findings, action_for
from common.run.start.differences import Differences
from common.run.start.inherited import other_script_error
from common.run.start.lookup import Lookup, uses_best

# Whatever else changes may change what a score means, as another validation split or image size does.
SCHEDULE_SETTINGS: tuple[str, ...] = ("epoch_size", "batch_size", "lr", "learning_rate", "base_lr")
SCHEDULE_SETTINGS += tuple(
    f"trainer.{name}"
    for name in ("num_train_epochs", "max_steps", "learning_rate", "per_device_train_batch_size")
)


class Model(NamedTuple):
    """What the plan needs to know about the script's State."""

    shapes: dict[str, list[int]]
    weights_file: str
    best_file: str
    ranks: int = 1

    @property
    def suffix(self) -> str:
        return Path(self.weights_file).suffix


@dataclass
class Plan:
    """How this process begins."""

    record: Record
    source: FoundRun | None = None  # restore everything from this run's newest checkpoint,
    weights: Path | None = None  # or take the weights in this file,
    partial: bool = False  # as many as fit
    continues_own: bool = False  # the checkpoint lies under the save name
    is_same_command: bool = False  # a restart, and no --ckpt_load_name that is carried out now
    is_unchanged: bool = True  # no training setting differs from the checkpoint's
    is_script_edited: bool = False
    is_resume: bool = False  # it goes on, unchanged, with a schedule that an earlier job did not finish
    way_to_other_data: str = "give this run's name to --ckpt_load_name, with a new --ckpt_save_name"
    shards: ShardSource | None = None  # the rest of that checkpoint or of those weights
    carried: dict[str, Path] = field(default_factory=dict)  # files for the first checkpoint
    notes: list[tuple[int, str]] = field(default_factory=list)  # to log, once the plan is certain

    @property
    def source_record(self) -> Record | None:
        """As it is stored, before this plan has changed anything."""
        return self.source.newest.record if self.source and self.source.newest else None

    def note(self, text: str, level: int = logging.INFO) -> None:
        self.notes.append((level, text))

    def mark_inexact(self, reason: str) -> None:
        self.record.exactness.note_inexact(reason)
        self.note(f"this run is no longer exact: {reason}. Training goes on.", logging.WARNING)


class Planner:
    def __init__(self, lookup: Lookup, inherited: dict[str, Any]) -> None:
        self.lookup, self.cfg, self.script, self.inherited = lookup, lookup.cfg, lookup.script, inherited

    def for_training(self, data: str, model: Model) -> Plan:
        command = replace(self.script.command(self.cfg), data=data, shapes=model.shapes)
        action = self._decide(command)
        if action is Action.RESUME:
            plan = self._resume(command)
        else:
            plan = self._load(command, model) if action is Action.LOAD else self._start(command)
            plan.record.identity.command, plan.record.identity.inherited = command, self.inherited
            self._note_what_is_in_the_way(plan, model)
        if self.cfg.run_argument:
            plan.way_to_other_data = self.cfg.another_run
        record, identity = plan.record, plan.record.identity
        identity.weights, identity.best_copy = model.weights_file, model.best_file
        if "<samples of" in identity.command.data:
            plan.note(
                f"The data is larger than {files.FULLY_READ_BYTES >> 30} GB, so its fingerprint only sampled "
                "it: a small change inside a file may go unnoticed."
            )
        stored_ranks = record.exactness.environment.get("ranks")
        if record.commit.weights_differ_by_rank and stored_ranks != model.ranks:
            raise UserError(
                f"each of this run's {stored_ranks} ranks has weights of its own: start it with that many."
            )
        if plan.source:
            plan.shards = plan.source.source_of(record.commit.shards)
        self._place_under_save_name(plan)
        if plan.source and (corrected := earlier_settings.corrected_reading(self.cfg)):
            plan.note(corrected)
        if refusal := self.lookup.best_epoch.refusal(record):
            raise refusal
        return plan

    def for_inference(self, model: Model) -> Plan:
        """The weights for eval, predict and export."""
        cfg, name = self.cfg, self.cfg.ckpt_load_name
        command = replace(self.script.command(cfg), shapes=model.shapes)
        if not (name and (source := self.lookup.chosen()).newest):
            weights = self.lookup.bare_file(model.suffix)
            log.info(f"Using the weights in {cfg.pretrained or weights.name}.")
            return Plan(Record(Identity(command)), weights=weights)
        record = source.newest.record
        self._check_fit(record, command, model)
        if cfg.resume_from:
            log.info(f"Using the weights of {name!r} at {record.place}.")
        elif uses_best(cfg, record):
            if not (best := source.best_weights()):
                raise UserError(f"cannot read the best weights of {name!r}: use --weights last.")
            log.info(f"Using the best weights of {name!r}: {describe(record.shown(record.best['row']))}")
            return Plan(record, weights=best, shards=source.source_of(record.best.get("shards", {})))
        else:
            log.info(f"Using the last weights of {name!r}: {record.place.replace(', ', '  ')}")
        return Plan(
            record,
            weights=source.path / record.identity.weights,
            shards=source.source_of(record.weight_shards),
        )

    def _decide(self, command: Command) -> Action:
        """Raises the refusal, if that is the decision."""
        cfg, own = self.cfg, self.lookup.own
        if any(not any(self._differences(head.record, command)) for _, head in own.heads):
            own.refuse_lost()  # even with --overwrite: the run at stake is this very command's
            own.refuse_unrelated()
        stored = own.newest.record if own.newest else Record(Identity(command))
        found = self._differences(stored, command)
        findings = Findings(
            has_run=bool(own.newest),
            is_same_command=not any(found),
            has_same_flags=not found.flags,
            has_load_name=bool(cfg.ckpt_load_name),
            is_in_place=cfg.ckpt_load_name == own.name,
            is_rollback=bool(cfg.resume_from),
            may_overwrite=cfg.overwrite
            or bool(
                found.is_other_pretrained and cfg.may_replace and cfg.may_replace(stored.identity.run_id)
            ),
        )
        action = action_for(findings)
        if action is Action.REFUSE_OTHER_RUN:
            raise UserError(
                f"{own.where} holds another run: {differences.describe(found, stored, command)}. "
                f"{differences.ways_on(found, stored, cfg)}"
            )
        if action is Action.REFUSE_SECOND_ROLLBACK:
            raise UserError(
                f"this command has already gone back in {own.where}, and will not do so again by itself. "
                f"Since then, {differences.describe(found, stored, command)}. To go on from step {stored.step}, "
                "leave --resume_from out."
            )
        return action

    def _differences(self, record: Record, now: Command) -> Differences:
        return differences.differences(record, now, self.lookup.places, self.script)

    def _resume(self, command: Command) -> Plan:
        own = self.lookup.own
        assert own.newest
        record = copy.deepcopy(own.newest.record)
        plan = Plan(record, own, continues_own=True, is_same_command=True, is_resume=not record.finished)
        if edits := self.script.edits_since(record):
            plan.is_script_edited = True
            plan.note(
                f"{edits[0]} was edited since this run began: continuing with the new text", logging.WARNING
            )
            _begin_new_ranking(plan, "the code has changed", keeps_best=True)
        then, last_step = record.identity.command, record.position.last_step
        code = self.script.code(then.code)  # some may be imported late
        record.identity.command = replace(command, code=code, pretrained=then.pretrained, data=then.data)
        record.identity.inherited = self.lookup.inherited_at_first_start()
        if record.finished and self.cfg.run_argument:
            plan.note(f"{own.name!r} is already finished. To train it further, raise the trainer's limit.")
        elif record.finished:
            end = f"{record.unit} {last_step or record.last_epoch}"
            aim = (
                f"It ended early. To train it on to {end}"
                if record.position.ended_early
                else "To train it further"
            )
            plan.note(
                f"{own.name!r} is already finished. {aim}, add --ckpt_load_name {own.name} with a new --ckpt_save_name."
            )
        else:
            where = f" of {last_step}" if last_step else f", in epoch {record.epoch + 1}"
            plan.note(f"Continuing {own.name!r} from step {record.step}{where}.")
        return plan

    def _start(self, command: Command) -> Plan:
        plan = Plan(Record(Identity(command)))
        plan.note(f"Starting {self.cfg.ckpt_save_name!r}.")
        if self.cfg.pretrained:
            plan.weights, plan.partial = self.lookup.bare_file(), True
            command.pretrained = files.digest(plan.weights)
        return plan

    def _load(self, command: Command, model: Model) -> Plan:
        lookup, name = self.lookup, self.cfg.ckpt_load_name
        source = lookup.chosen()
        if not source.newest:
            plan = Plan(Record(Identity(command)), weights=lookup.bare_file(model.suffix))
            plan.note(f"Loading {name!r}, a weights file with no run: counters and settings start anew.")
            return plan
        record = copy.deepcopy(source.newest.record)
        self._check_fit(record, command, model)
        plan = Plan(record, source, continues_own=lookup.source() is lookup.own)
        self._note_changes(plan, command)
        if source is not lookup.source():
            self._go_back(plan, source.newest)
        if lookup.lost_step is not None:
            origin = f"step {lookup.lost_step} of {name!r}"
            plan.mark_inexact(f"an earlier job began it from {origin}, which is no longer kept")
        self._schedule(plan)
        if not plan.continues_own:
            _stand_alone(plan, source, f"best{model.suffix}")
        return plan

    def _schedule(self, plan: Plan) -> None:
        """A finished run gets a new schedule. Any other trains the epochs that are left."""
        record, position, name = plan.record, plan.record.position, self.cfg.ckpt_load_name
        action = f"Continuing {name!r}"
        plan.is_resume = plan.is_unchanged and not record.finished
        if position.ended_early:
            record.exactness.note_inexact(f"it went on from step {record.step}, where it had ended early")
        elif record.finished:
            action = f"Training the finished run {name!r} further"
        counts_steps = bool(position.last_step)
        position.reopen()
        if counts_steps:  # the script gives its total only later
            plan.note(f"{action} from step {record.step}.")
            return
        last_epoch = position.first_epoch + self.cfg.epoch_size
        if last_epoch <= record.epoch:
            raise UserError(
                f"{name!r} has already trained {record.epoch - position.first_epoch} of its epochs: "
                f"make --epoch_size larger than that."
            )
        plan.note(f"{action} from step {record.step}: epoch {record.epoch + 1} to epoch {last_epoch}.")

    def _go_back(self, plan: Plan, target: Manifest) -> None:
        cfg, record, newest = self.cfg, plan.record, self.lookup.source().newest
        assert newest
        # The settings are inherited from that checkpoint, and an earlier command may have written it.
        later, then = newest.record.identity.command, target.record.identity.command
        changed = changes(later.settings, cfg.of_kind("training", "model"))
        undone = [str(change) for change in changed if change.name not in cfg.given]
        if later.data != then.data and "data_url" not in cfg.given:
            undone.append(f"the data is {cfg.data_url} again")
        if undone:
            plan.note(f"going back also returns to that step's settings: {in_words(undone)}", logging.WARNING)
        text = f"Going back from step {newest.record.step} to step {record.step}."
        if not plan.continues_own:
            plan.note(f"{text} {cfg.ckpt_load_name!r} itself stays as it is.")
            return
        plan.note(f"{text} The later checkpoints are deleted at the first save.")
        record.identity.rollbacks = [*newest.record.identity.rollbacks, target.name]
        record.identity.starts = newest.record.identity.starts
        record.identity.replaced_files = copy.deepcopy(newest.record.identity.replaced_files)

    def _note_changes(self, plan: Plan, now: Command) -> None:
        cfg, record, then = self.cfg, plan.record, plan.record.identity.command
        changed = changes(earlier_settings.as_of_today(cfg, then.settings), now.settings)
        plan.is_unchanged = not changed
        for change in changed:
            plan.note(f"Changed: {change}.")
        defaults = type(cfg)()
        self.lookup.places.settle(defaults, {}, data=cfg.data_url)
        for name, default in defaults.of_kind("training", "model").items():
            if name not in cfg.given and now.settings[name] != default:
                plan.note(f"Inherited: {name} is {now.settings[name]}; the default is {default}.")

        if edits := self.script.edits_since(record):
            plan.is_script_edited = True
            plan.note(
                f"{edits[0]} is not the text that {cfg.ckpt_load_name!r} was trained with", logging.WARNING
            )
        is_other_data = not earlier_formats.is_same_data(then.data, now.data)
        if is_other_data and not plan.continues_own:
            earlier_settings.refuse_guesses(cfg)
        if is_other_data and not record.finished:
            plan.mark_inexact(f"the data changed at step {record.step}")
        if is_other_data or (not now.data and record.identity.settings.get("data_url") != cfg.data_url):
            _begin_new_ranking(plan, "the data has changed")
        elif plan.is_script_edited:
            _begin_new_ranking(plan, "the code has changed", keeps_best=plan.continues_own)
        elif others := [each.name for each in changed if each.name not in SCHEDULE_SETTINGS]:
            _begin_new_ranking(plan, f"{others[0]} has changed")

    def _note_what_is_in_the_way(self, plan: Plan, model: Model) -> None:
        own, suffix = self.lookup.own, model.suffix
        stored = own.newest or next((head for _, head in own.heads), None)
        is_loaded_file = self.cfg.ckpt_load_name == own.name and bool(suffix and own.bare_file([suffix]))
        plan.record.identity.is_last_inside = (
            stored.record.identity.is_last_inside if stored else is_loaded_file
        )
        warnings = []
        if own.is_lost:
            warnings.append(f"{own.where} has no complete checkpoint left: replacing it, as --overwrite asks")
        elif own.checkpoints and not own.newest:
            warnings.append(f"the first checkpoint of {own.name!r} is not complete: beginning again")
        if plan.record.identity.is_last_inside:
            warnings.append(
                f"{own.name}{suffix} stays as it is: the last weights go to {own.name}/last{suffix}"
            )
        plan.notes[:0] = [(logging.WARNING, text) for text in warnings]

    def _place_under_save_name(self, plan: Plan) -> None:
        """Record what the save name holds now: the new checkpoints must outrank it, and may replace it."""
        record, identity, own = plan.record, plan.record.identity, self.lookup.own
        owned.refuse_foreign_results(own, record)
        if not record.finished:
            identity.settings = self.cfg.to_store()
        identity.damaged = [name for name in own.checkpoints if name in own.skipped + identity.damaged]
        others = [each.record.identity for each in (own.newest, *(head for _, head in own.heads)) if each]
        replaced = {run_id for other in others for run_id in (other.run_id, *other.replaces)}
        if not plan.continues_own:
            identity.run_id = _new_run_id(own.places[-1].url, identity.command, taken=replaced)
        identity.replaces = sorted(replaced - {identity.run_id})

        for place in own.places:
            head = place.head()
            keys = earlier_formats.left_by_overwrite(place.store, own.name, place.entries, identity.run_id)
            is_other_run = head and head.record.identity.run_id != identity.run_id
            if is_other_run or (not plan.continues_own and (identity.replaces or own.is_lost)):
                old = head or own.newest
                keys += owned.files_to_delete_with(place, old.record if old else None, record)
            for key in keys:
                if entry := place.entry(key):
                    identity.replaced_files[key] = sorted(
                        {*identity.replaced_files.get(key, ()), entry.stamp}
                    )

    def _check_fit(self, record: Record, now: Command, model: Model) -> None:
        then = record.identity.command
        misfits = changes(then.settings, self.cfg.of_kind("model"))
        if now.shapes and not misfits:
            misfits = differences.misfits(then.shapes, now.shapes)[:1]
        if Path(record.identity.weights).suffix != model.suffix or (misfits and then.script != now.script):
            raise other_script_error(self.lookup, record)
        if misfits:
            raise UserError(
                f"{self.cfg.ckpt_load_name!r} does not fit this model ({in_words(misfits)}): to take the "
                f"weights that do fit, give {record.last_copy(self.lookup.source().name)} to --pretrained instead."
            )


def _stand_alone(plan: Plan, source: FoundRun, best_file: str) -> None:
    """A fork must not need its source, so it takes the best weights along."""
    record, identity = plan.record, plan.record.identity
    identity.replaced_files, identity.rollbacks, identity.starts = {}, [], []
    if record.best and not record.has_whole_best:
        _begin_new_ranking(plan, "the best weights so far are shards of the other run")
    elif record.best and (best := source.best_weights()):
        plan.carried = {best_file + ending: Path(f"{best}{ending}") for ending in ranked_files(record.best)}
    else:
        _begin_new_ranking(plan, "the best weights so far are lost")
    record.scores.stand_alone(best_file)


def _begin_new_ranking(plan: Plan, reason: str, keeps_best: bool = False) -> None:
    """Scores that may mean something else are never ranked against this run's."""
    if plan.record.best:
        plan.note(f"Since {reason}, the best epoch is chosen among the new epochs alone.")
    plan.record.scores.begin_new_ranking(keeps_best)


def _new_run_id(url: str, command: Command, taken: set[str]) -> str:
    """Two jobs that begin one command at one destination train the same run, even if neither saw the other."""
    run_id = ascii([url, command.script_digest, command.summary()])
    while (run_id := files.digest(run_id.encode())[:12]) in taken:
        continue
    return run_id
