"""Start, resume or refuse: the table in docs/continuing.md, row by row. Deciding changes no file."""

from __future__ import annotations

import copy
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from common import files
from common.checkpoint import earlier_scripts, embedded, rollback
from common.checkpoint.manifest import Manifest, sequence_of
from common.checkpoint.newest import FoundRun, find_newest, has_changed, names_in
from common.checkpoint.record import Command, Record, changes
from common.errors import UserError
from common.report import describe, log
from common.run.machine.places import Places
from common.settings import WEIGHT_SUFFIXES, Settings
from common.storage import FolderStore, Store, inputs, is_url

CONTENT_FINGERPRINT = re.compile(r"<(content|samples) of (\d+ files, \d+ bytes): [0-9a-f]+>")


@dataclass
class Model:
    """What the plan needs to know about the script's State."""

    shapes: dict[str, list[int]]
    weights_file: str
    best_file: str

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
    is_same_command: bool = False
    is_unchanged: bool = True  # no training setting differs from the checkpoint's
    carried: dict[str, Path] = field(default_factory=dict)  # files for the first checkpoint
    notes: list[tuple[int, str]] = field(default_factory=list)  # to log, once the plan is certain

    def note(self, text: str, level: int = logging.INFO) -> None:
        self.notes.append((level, text))


class Planner:
    """Looks the names up as a job opens, and decides once the data and the model are known."""

    def __init__(self, cfg: Settings, places: Places, script: Path, downloads: FolderStore) -> None:
        self.cfg, self.places, self.script, self.downloads = cfg, places, script, downloads
        if cfg.resume_from and not cfg.ckpt_load_name:
            raise _no_such_name("--resume_from needs a run", places.stores)
        if cfg.mode != "train" and not (cfg.ckpt_load_name or cfg.pretrained):
            raise _no_such_name(f"--mode {cfg.mode} needs a run", places.stores)
        self._text = script.read_bytes() if script.is_file() else b""
        self._script_digest = earlier_scripts.digest_of(self._text)
        self._source: FoundRun | None = None
        self._chosen: FoundRun | None = None
        self.own = self._find_own()
        self.inherited = self._inherited()

    def refresh(self) -> bool:
        """Look the save name up again if another job has changed it. Returns whether one has."""
        if not has_changed(self.own.places):
            return False
        if self._source is self.own:
            self._source = self._chosen = None
        self.own = self._find_own()
        return True

    def decide(self, data: str, model: Model) -> Plan:
        cfg, own, name = self.cfg, self.own, self.cfg.ckpt_save_name
        command = replace(self._command(cfg), data=data, shapes=model.shapes)
        heads = [head for _, head in own.heads]
        stored = own.newest or next(iter(heads), None)
        differences = self._differences(stored.record, command) if stored else []
        if any(not self._differences(head.record, command) for head in heads):
            own.refuse_lost()  # even with --overwrite: the run at stake is this very command's
            own.refuse_unrelated()
        is_loaded = cfg.ckpt_load_name == name
        is_loaded_bare_file = is_loaded and bool(own.bare_file([model.suffix]))
        is_last_inside = stored.record.is_last_inside if stored else is_loaded_bare_file
        if not is_last_inside:
            own.refuse_foreign(name + model.suffix, f"--ckpt_load_name {name}")
        for file in (model.best_file, f"last{model.suffix}") if is_last_inside else (model.best_file,):
            own.refuse_foreign(f"{name}/{file}", "--pretrained under another name")

        if own.newest and not differences:
            plan = self._same_command(own.newest.record, command)
        elif own.newest and not is_loaded and not cfg.overwrite:
            raise UserError(
                f"{own.where} holds another run: {'; '.join(differences)}. Choose another --ckpt_save_name, "
                f"continue it with --ckpt_load_name {name}, or replace it with --overwrite true."
                + _hint_at_free_flags(cfg, differences)
                + _hint_at_changed_data(own.newest.record, command, name)
            )
        elif (
            own.newest
            and is_loaded
            and cfg.resume_from
            and not changes(own.newest.record.command.flags(), command.flags())
        ):
            raise UserError(
                f"this command has already gone back in {own.where}, and will not do so again by itself. Since then, "
                f"{'; '.join(differences)}. To go on from step {own.newest.record.step}, leave --resume_from out."
            )
        else:
            plan = self._new_command(command, model, is_last_inside)
        plan.record.weights, plan.record.best_copy = model.weights_file, model.best_file
        if "<samples of" in plan.record.command.data:
            plan.note(
                f"The data is larger than {files.FULLY_READ_BYTES >> 30} GB, so its fingerprint only sampled "
                "it: a small change inside a file may go unnoticed."
            )
        self._place_under_save_name(plan)
        return plan

    def for_inference(self, model: Model) -> Plan:
        """The weights for eval, predict and export."""
        name = self.cfg.ckpt_load_name
        command = replace(self._command(self.cfg), shapes=model.shapes)
        if not (name and (source := self.chosen()).newest):
            weights = self._bare_file(model.suffix)
            log.info(f"Using the weights in {self.cfg.pretrained or weights.name}.")
            return Plan(Record(command), weights=weights)
        record = source.newest.record
        self._check_fit(record, command, model)
        if self.cfg.resume_from:
            log.info(f"Using the weights of {name!r} at epoch {record.epoch}, step {record.step}.")
            return Plan(record, weights=source.path / record.weights)
        if self.cfg.weights == "best" and record.ranking:
            if not (best := source.best_weights()):
                raise UserError(f"cannot read the best weights of {name!r}: use --weights last.")
            log.info(f"Using the best weights of {name!r}: {describe(record.ranking[0]['row'])}")
            return Plan(record, weights=best)
        log.info(f"Using the last weights of {name!r}: epoch {record.epoch}  step {record.step}")
        return Plan(record, weights=source.path / record.weights)

    def source(self) -> FoundRun:
        """What the load name holds: here or under --train_url, else among the job's models."""
        if self._source:
            return self._source
        name, stores = self.cfg.ckpt_load_name, self.places.stores
        found = self.own if name == self.own.name else find_newest(name, stores, self.downloads)
        found.refuse_unrelated()
        found.refuse_lost()
        searched = list(stores)
        if not (found.newest or found.bare_file()):
            for store in self.places.model_stores():
                searched.append(store)
                found = find_newest(name, [store], self.downloads)
                found.refuse_lost()
                if found.newest or found.bare_file():
                    break
            else:
                raise _no_such_name(f"there is no run or weights file named {name!r}", searched)
        self._source = found
        return found

    def chosen(self) -> FoundRun:
        """The source, with the checkpoint that --resume_from asks for in place of its newest."""
        if not self._chosen:
            target = self.cfg.resume_from
            self._chosen = rollback.go_back(self.source(), target) if target else self.source()
        return self._chosen

    def continued(self) -> FoundRun | None:
        """The run whose checkpoint a load name stands for. At a restart, that is the save name's own."""
        if not self.cfg.ckpt_load_name:
            return None
        own = self.own.newest
        is_restart = own and own.record.command.load_name == self.cfg.ckpt_load_name
        found = self.own if is_restart else self.source()
        return found if found.newest else None

    def _find_own(self) -> FoundRun:
        cfg = self.cfg
        name = cfg.ckpt_save_name if cfg.mode == "train" else cfg.ckpt_load_name
        if not name:  # a weights file is all that is used
            return FoundRun(name, [], self.downloads)
        own = find_newest(name, self.places.stores, self.downloads)
        if not cfg.overwrite:
            own.refuse_unrelated()
            own.refuse_lost()
        return own

    def _inherited(self) -> dict[str, Any]:
        cfg = self.cfg
        is_in_place = cfg.ckpt_load_name == self.own.name
        if cfg.mode == "train" and self.own.newest and (cfg.resume_from or not is_in_place):
            # A restart inherits what the first start did, so the loaded checkpoint may be gone by now.
            own, again = self.own.newest.record, copy.copy(cfg)
            inherited = cfg.earlier_values(own.settings) | own.inherited
            self.places.settle(again, inherited)
            first, now = own.command, self._command(again)
            # With no load name, a value that was not given may still be inferred from the data.
            known = {name: v for name, v in now.settings.items() if cfg.ckpt_load_name or name in cfg.given}
            is_restart = not changes(first.settings, known) and first.start_flags() == now.start_flags()
            will_be_refused = first.load_name == now.load_name and not (cfg.overwrite or is_in_place)
            if is_restart or will_be_refused:
                return inherited
        if not (cfg.ckpt_load_name and (newest := self.chosen().newest)):
            return {} if cfg.mode == "train" else self._carried_by_bare_file()
        stored = newest.record.command
        if stored.script != self.script.name and stored.settings.keys() != self._command(cfg).settings.keys():
            raise self._other_script(newest.record)
        record = newest.record
        inherited = cfg.earlier_values(record.settings) | record.settings
        if cfg.mode == "train":
            return inherited
        uses_best = cfg.weights == "best" and record.ranking and not cfg.resume_from
        chosen = cfg.chosen_in(record.ranking[0]["row"] if uses_best else record.latest_metrics())
        for name in sorted(chosen.keys() & cfg.given):
            if getattr(cfg, name) != chosen[name]:
                log.warning(
                    f"{name} is {getattr(cfg, name)} as you gave it, but validation chose {chosen[name]}"
                )
        return inherited | chosen

    def _carried_by_bare_file(self) -> dict[str, Any]:
        carried = embedded.read(self._bare_file())
        values = self.cfg.earlier_values(carried) | carried if carried else {}
        return {name: value for name, value in values.items() if name in self.cfg.for_weights_file()}

    def _bare_file(self, suffix: str = "") -> Path:
        """A local copy of the weights file that is used without a run. The `suffix` is the preferred one."""
        if not self.cfg.ckpt_load_name:
            return inputs.local_file(self.cfg.pretrained, "--pretrained")
        found = self.source().bare_file([*filter(None, [suffix]), *WEIGHT_SUFFIXES])
        assert found
        store, key = found
        if not is_url(store.url):
            return Path(store.url, key)
        if not self.downloads.stat(key):
            store.get(key, self.downloads.root / key)
        return self.downloads.root / key

    def _command(self, cfg: Settings) -> Command:
        settings = cfg.of_kind("training", "model")
        command = Command(self.script.name, self._script_digest, settings, cfg.ckpt_load_name, cfg.overwrite)
        return replace(command, resume_from=cfg.resume_from)

    def _differences(self, record: Record, now: Command) -> list[str]:
        then = record.command
        found = changes(self.cfg.earlier_values(then.settings) | then.flags(), now.flags())
        if not is_same_data(then.data, now.data):
            used = record.settings.get("data_url") or "other data"
            found.append(f"the data differs ({_data_change(then.data, now.data)}it used {used})")
        if then.shapes != now.shapes:
            found.append(f"the model's parameters differ ({_misfit(then.shapes, now.shapes)})")
        if record.finished and not earlier_scripts.is_same_script(then.script_digest, self._text):
            version = "another text of " if then.script == now.script else ""
            found.append(f"it was finished by {version}{then.script}")
        if self._is_pretrained_different(record):
            found.append("it began from other weights than --pretrained")
        return found

    def _is_pretrained_different(self, record: Record) -> bool:
        if not self.cfg.pretrained or not record.command.pretrained:
            return bool(self.cfg.pretrained)
        # A restart must not need the file again, and the run itself may have replaced it.
        path = files.at(self.cfg.pretrained)
        is_own = self.own.name in (path.stem, path.parent.name)
        return not is_own and path.is_file() and files.digest(path) != record.command.pretrained

    def _same_command(self, stored: Record, command: Command) -> Plan:
        record, name = copy.deepcopy(stored), self.own.name
        plan = Plan(record, self.own, continues_own=True, is_same_command=True)
        if not earlier_scripts.is_same_script(stored.command.script_digest, self._text):
            text = f"{command.script} was edited since this run began: continuing with the new text"
            plan.note(text, logging.WARNING)
        record.command = replace(command, pretrained=stored.command.pretrained, data=stored.command.data)
        record.inherited = self.cfg.earlier_values(stored.settings) | stored.inherited
        if record.finished:
            plan.note(
                f"{name!r} is already finished. To train it further, add "
                f"--ckpt_load_name {name} with a new --ckpt_save_name."
            )
        else:
            plan.note(f"Continuing {name!r} from step {record.step}, in epoch {record.epoch + 1}.")
        return plan

    def _new_command(self, command: Command, model: Model, is_last_inside: bool) -> Plan:
        own, suffix = self.own, model.suffix
        plan = self._from_load_name(command, model) if self.cfg.ckpt_load_name else self._fresh(command)
        plan.record.command, plan.record.inherited = command, self.inherited
        plan.record.is_last_inside = is_last_inside
        warnings = []
        if own.is_lost:
            warnings.append(f"{own.where} has no complete checkpoint left: replacing it, as --overwrite asks")
        elif own.checkpoints and not own.newest:
            warnings.append(f"the first checkpoint of {own.name!r} is not complete: beginning again")
        if is_last_inside:
            warnings.append(
                f"{own.name}{suffix} stays as it is: the last weights go to {own.name}/last{suffix}"
            )
        plan.notes[:0] = [(logging.WARNING, text) for text in warnings]
        return plan

    def _fresh(self, command: Command) -> Plan:
        plan = Plan(Record(command))
        plan.note(f"Starting {self.own.name!r}.")
        if self.cfg.pretrained:
            plan.weights, plan.partial = inputs.local_file(self.cfg.pretrained, "--pretrained"), True
            command.pretrained = files.digest(plan.weights)
        return plan

    def _from_load_name(self, command: Command, model: Model) -> Plan:
        source, name = self.chosen(), self.cfg.ckpt_load_name
        if not source.newest:
            plan = Plan(Record(command), weights=self._bare_file(model.suffix))
            plan.note(f"Loading {name!r}, a weights file with no run: counters and settings start anew.")
            return plan
        record = copy.deepcopy(source.newest.record)
        self._check_fit(record, command, model)
        plan = Plan(record, source, continues_own=self.source() is self.own)
        self._note_changes(plan, command)
        if source is not self.source():
            self._note_rollback(plan, source.newest)
        action = f"Continuing {name!r}"
        if record.finished:
            record.finished, record.first_epoch = False, record.epoch
            record.environment = {}  # there is no unbroken run that this one must match
            record.samples_per_step = 0
            action = f"Training the finished run {name!r} further"
        last_epoch = record.first_epoch + self.cfg.epoch_size
        if last_epoch <= record.epoch:
            raise UserError(
                f"{name!r} has already trained {record.epoch - record.first_epoch} of its epochs: "
                f"make --epoch_size larger than that."
            )
        plan.note(f"{action} from step {record.step}: epoch {record.epoch + 1} to epoch {last_epoch}.")
        if not plan.continues_own:  # the new run must stand alone, so it takes the best weights along
            record.replaced_files, record.rollbacks, record.starts = {}, [], []
            best = source.best_weights() if record.ranking else None
            file = f"best{model.suffix}"
            record.ranking = [{**record.ranking[0], "checkpoint": "", "file": file}] if best else []
            plan.carried = {file: best} if best else {}
        return plan

    def _note_rollback(self, plan: Plan, target: Manifest) -> None:
        record, newest = plan.record, self.source().newest
        assert newest
        # The settings are inherited from that checkpoint, and an earlier command may have written it.
        later, then = newest.record.command, target.record.command
        undone = changes(later.settings, self.cfg.of_kind("training", "model"))
        undone = [change for change in undone if change.partition(" ")[0] not in self.cfg.given]
        if later.data != then.data and "data_url" not in self.cfg.given:
            undone.append(f"the data is {self.cfg.data_url} again")
        if undone:
            plan.note(
                f"going back also returns to that step's settings: {'; '.join(undone)}", logging.WARNING
            )
        text = f"Going back from step {newest.record.step} to step {record.step}."
        if not plan.continues_own:
            plan.note(f"{text} {self.cfg.ckpt_load_name!r} itself stays as it is.")
            return
        plan.note(f"{text} The later checkpoints are deleted at the first save.")
        record.rollbacks = [*newest.record.rollbacks, target.name]
        record.starts, record.replaced_files = (
            newest.record.starts,
            copy.deepcopy(newest.record.replaced_files),
        )

    def _place_under_save_name(self, plan: Plan) -> None:
        """Record what the save name holds now: the new checkpoints must outrank it, and may replace it."""
        record, own = plan.record, self.own
        if not record.finished:
            record.settings = self.cfg.of_kind("training", "model", "free")
        record.sequence = max([record.sequence, *map(sequence_of, own.checkpoints)])
        record.damaged = [name for name in own.checkpoints if name in own.skipped + record.damaged]
        others = [each.record for each in (own.newest, *(head for _, head in own.heads)) if each]
        replaced = {run_id for other in others for run_id in (other.run_id, *other.replaces)}
        if not plan.continues_own:
            record.run_id = _new_run_id(own.places[-1].url, record.command, taken=replaced)
        record.replaces = sorted(replaced - {record.run_id})

        for place in own.places:
            head = place.head()
            keys = place.left_by_format_1_overwrite(record.run_id)
            is_other_run = head.record.run_id != record.run_id if head else False
            if is_other_run or (not plan.continues_own and (record.replaces or own.is_lost)):
                old = head or own.newest
                keys += [*place.other_files, *([old.record.last_copy(own.name)] if old else [])]
            for key in keys:
                if entry := place.entry(key):
                    stamps = {*record.replaced_files.get(key, ()), entry.stamp}
                    record.replaced_files[key] = sorted(stamps)

    def _check_fit(self, record: Record, now: Command, model: Model) -> None:
        then = record.command
        misfits = changes(then.settings, self.cfg.of_kind("model"))
        if not misfits and now.shapes not in ({}, then.shapes):
            misfits = [_misfit(then.shapes, now.shapes)]
        if not record.weights.endswith(model.suffix) or (misfits and then.script != now.script):
            raise self._other_script(record)
        if misfits:
            raise UserError(
                f"{self.cfg.ckpt_load_name!r} does not fit this model ({'; '.join(misfits)}): to take the "
                f"weights that do fit, give {record.last_copy(self.source().name)} to --pretrained instead."
            )

    def _other_script(self, record: Record) -> UserError:
        return UserError(
            f"{self.source().where} was written by another script, {record.command.script}: "
            "continue it with that script, or take its weights with --pretrained."
        )

    def _note_changes(self, plan: Plan, now: Command) -> None:
        cfg, then = self.cfg, plan.record.command
        for change in changes(cfg.earlier_values(then.settings) | then.settings, now.settings):
            plan.note(f"Changed: {change}.")
            plan.is_unchanged = False
        defaults = type(cfg)()
        self.places.settle(defaults, {}, data=cfg.data_url)
        for name, default in defaults.of_kind("training", "model").items():
            if name not in cfg.given and now.settings[name] != default:
                plan.note(f"Inherited: {name} is {now.settings[name]}; the default is {default}.")
        if not is_same_data(then.data, now.data):
            plan.note("the data has changed: the best so far was scored on the earlier data", logging.WARNING)
            if not plan.record.finished:
                reason = f"the data changed at step {plan.record.step}"
                plan.record.inexact = plan.record.inexact or reason
                plan.note(f"this run is no longer exact: {reason}. Training goes on.", logging.WARNING)
        if not earlier_scripts.is_same_script(then.script_digest, self._text):
            text = f"{now.script} is not the text that {cfg.ckpt_load_name!r} was trained with"
            plan.note(text, logging.WARNING)


def _new_run_id(url: str, command: Command, taken: set[str]) -> str:
    """Two jobs that begin one command at one destination train the same run, even if neither saw the other."""
    run_id = ascii([url, command.script_digest, command.summary()])
    while (run_id := files.digest(run_id.encode())[:12]) in taken:
        continue
    return run_id


def is_same_data(then: str, now: str) -> bool:
    """A run that was stored without a fingerprint of the content is compared as it was then."""
    return then in (now, CONTENT_FINGERPRINT.sub("", now))


def _data_change(then: str, now: str) -> str:
    before, after = CONTENT_FINGERPRINT.search(then), CONTENT_FINGERPRINT.search(now)
    if not (before and after) or before[0] == after[0]:
        return ""
    if before[2] == after[2]:
        return "the number and size of the files are the same, but their content has changed; "
    return f"it had {before[2]}, and now has {after[2]}; "


def _hint_at_free_flags(cfg: Settings, differences: list[str]) -> str:
    for name in cfg.own_values:
        if any(difference.startswith(f"{name} was") for difference in differences):
            flag = name.removeprefix("args.")
            return f" If {flag} cannot change the result, write Run(args, free=[{flag!r}])."
    return ""


def _hint_at_changed_data(record: Record, now: Command, name: str) -> str:
    if record.finished or is_same_data(record.command.data, now.data):
        return ""
    instead = ", in place of --pretrained" if record.command.pretrained else ""
    instead += ", and without --resume_from" if now.resume_from else ""
    return (
        f"\nIf you have only removed or repaired bad files, run the same command with --ckpt_load_name {name}"
        f"{instead}. It goes on from step {record.step} with the data as it is now, and the run is marked as not exact."
    )


def _no_such_name(problem: str, stores: list[Store]) -> UserError:
    return UserError(
        f"{problem}: set --ckpt_load_name to a name in {' or '.join(store.url for store in stores)} "
        f"({', '.join(names_in(stores)) or 'there are none'})."
    )


def _misfit(then: Mapping[str, list[int]], now: Mapping[str, list[int]]) -> str:
    name = next(name for name in {**then, **now} if then.get(name) != now.get(name))
    return f"{name} was {then.get(name, 'absent')} and is now {now.get(name, 'absent')}"
