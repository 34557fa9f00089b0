"""Start or continue: the table in docs/continuing.md, row by row. Only rank 0 runs this."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from common import files, inputs
from common.errors import UserError
from common.job import Job
from common.lookup import Holding, names_in
from common.record import Command, Record
from common.report import describe, log
from common.settings import WEIGHT_SUFFIXES, Settings
from common.storage import Store, is_url


@dataclass
class Plan:
    """How this process begins."""

    record: Record
    checkpoint: Path | None = None  # restore everything from this folder
    weights: Path | None = None  # or take the weights in this file,
    partial: bool = False  # as many as fit
    continues_own: bool = False
    carried: dict[str, Path] = field(default_factory=dict)  # files for the first checkpoint


class Start:
    """Looks the names up as a job opens, and decides once the data and the model are known."""

    def __init__(self, cfg: Settings, job: Job, script: Path, scratch: Path) -> None:
        self.cfg, self.job, self.script, self.scratch = cfg, job, script, scratch
        if cfg.mode != "train" and not cfg.ckpt_load_name:
            raise _no_such_name(f"--mode {cfg.mode} needs a run", job.stores)
        self.own = Holding(
            cfg.ckpt_save_name if cfg.mode == "train" else cfg.ckpt_load_name, job.stores, scratch
        )
        if not cfg.overwrite:
            self.own.refuse_unrelated()
            self.own.refuse_lost()
        self._source: Holding | None = None
        self.inherited = self._inherited()

    def decide(self, data: str, shapes: dict[str, list[int]], suffix: str) -> Plan:
        cfg, own, name = self.cfg, self.own, self.cfg.ckpt_save_name
        command = replace(self._command(cfg), data=data, shapes=shapes)
        stored = own.newest or next(iter(own.heads.values()), None)
        differences = self._differences(stored.record, command) if stored else []
        if any(not self._differences(head.record, command) for head in own.heads.values()):
            own.refuse_lost()  # even with --overwrite: the run at stake is this very command's
            own.refuse_unrelated()
        is_loaded = cfg.ckpt_load_name == name
        is_last_inside = (
            stored.record.is_last_inside if stored else is_loaded and bool(own.bare_file([suffix]))
        )
        if not is_last_inside:
            own.refuse_foreign(suffix)
        if own.newest and not differences:
            return self._same_command(own.newest.record, command)

        if own.newest and not is_loaded and not cfg.overwrite:
            raise UserError(
                f"{own.where} holds another run: {'; '.join(differences)}. Choose another --ckpt_save_name, "
                f"continue it with --ckpt_load_name {name}, or replace it with --overwrite true."
            )
        if own.is_lost:
            log.warning(f"{own.where} has no whole checkpoint left: replacing it, as --overwrite asks")
        elif own.checkpoints and not own.newest:
            log.warning(f"the first checkpoint of {name!r} never became whole: beginning again")
        if is_last_inside:
            log.warning(f"{name}{suffix} stays as it is: the last weights go to {name}/last{suffix}")

        plan = self._from_load_name(command, suffix) if cfg.ckpt_load_name else self._fresh(command)
        plan.record.command, plan.record.inherited = command, self.inherited
        plan.record.is_last_inside = is_last_inside
        return self._under_save_name(plan)

    def for_inference(self, shapes: dict[str, list[int]], suffix: str) -> Plan:
        """The weights for eval, predict and export."""
        source, name = self.source(), self.cfg.ckpt_load_name
        command = replace(self._command(self.cfg), shapes=shapes)
        if not source.newest:
            return Plan(Record(command), weights=self._bare_weights(suffix))
        record = source.newest.record
        self._check_fit(record, command, suffix)
        if self.cfg.weights == "best" and record.ranking:
            if not (best := source.best_weights()):
                raise UserError(f"cannot read the best weights of {name!r}: use --weights last.")
            log.info(f"Using the best weights of {name!r}: {describe(record.ranking[0]['row'])}")
            return Plan(record, weights=best)
        log.info(f"Using the last weights of {name!r}: epoch {record.epoch}  step {record.step}")
        return Plan(record, weights=source.path / record.weights)

    def source(self) -> Holding:
        """What the load name holds: here or under --train_url, else among the job's models."""
        if self._source:
            return self._source
        name = self.cfg.ckpt_load_name
        found = self.own if name == self.own.name else Holding(name, self.job.stores, self.scratch)
        found.refuse_unrelated()
        found.refuse_lost()
        searched = list(self.job.stores)
        if not (found.newest or found.bare_file()):
            for store in self.job.model_stores():
                searched.append(store)
                found = Holding(name, [store], self.scratch)
                found.refuse_lost()
                if found.newest or found.bare_file():
                    break
            else:
                raise _no_such_name(f"there is no run or weights file named {name!r}", searched)
        self._source = found
        return found

    def _inherited(self) -> dict[str, Any]:
        cfg = self.cfg
        if not cfg.ckpt_load_name:
            return {}
        if cfg.mode == "train" and self.own.newest and cfg.ckpt_load_name != self.own.name:
            # A restart inherits what the first start did, so the loaded run may be gone by now.
            own, again = self.own.newest.record, copy.copy(cfg)
            self.job.settle(again, own.inherited)
            first, now = own.command, self._command(again)
            is_restart = (first.settings, first.overwrite) == (now.settings, now.overwrite)
            if first.load_name == now.load_name and (is_restart or not cfg.overwrite):
                return own.inherited
        if not (newest := self.source().newest):
            return {}
        stored = newest.record.command
        if stored.script != self.script.name and stored.settings.keys() != self._command(cfg).settings.keys():
            raise self._other_script(newest.record)
        return newest.record.settings

    def _command(self, cfg: Settings) -> Command:
        text = self.script.read_bytes().replace(b"\r\n", b"\n") if self.script.is_file() else b""
        settings = cfg.of_kind("training", "model")
        return Command(self.script.name, files.digest(text), settings, cfg.ckpt_load_name, cfg.overwrite)

    def _differences(self, record: Record, now: Command) -> list[str]:
        then = record.command
        found = _changes(then.flags(), now.flags())
        if then.data != now.data:
            found.append(f"the data differs (it used {record.settings.get('data_url') or 'other data'})")
        if then.shapes != now.shapes:
            found.append(f"the model's parameters differ ({_misfit(then.shapes, now.shapes)})")
        if record.finished and then.script_digest != now.script_digest:
            found.append(
                f"it was finished by {'another text of ' if then.script == now.script else ''}{then.script}"
            )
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
        record = copy.deepcopy(stored)
        if record.command.script_digest != command.script_digest:
            log.warning(f"{command.script} was edited since this run began: continuing with the new text")
        record.command = replace(command, pretrained=stored.command.pretrained)
        if record.finished:
            log.info(
                f"{self.own.name!r} is already finished. To train it further, add "
                f"--ckpt_load_name {self.own.name} with a new --ckpt_save_name."
            )
        else:
            log.info(f"Continuing {self.own.name!r} from step {record.step}, in epoch {record.epoch + 1}.")
        return self._under_save_name(Plan(record, checkpoint=self.own.path, continues_own=True))

    def _fresh(self, command: Command) -> Plan:
        log.info(f"Starting {self.own.name!r}.")
        if not self.cfg.pretrained:
            return Plan(Record(command))
        weights = inputs.local_file(self.cfg.pretrained, "--pretrained")
        command.pretrained = files.digest(weights)
        return Plan(Record(command), weights=weights, partial=True)

    def _from_load_name(self, command: Command, suffix: str) -> Plan:
        source, name = self.source(), self.cfg.ckpt_load_name
        if not source.newest:
            return Plan(Record(command), weights=self._bare_weights(suffix))
        record = copy.deepcopy(source.newest.record)
        self._check_fit(record, command, suffix)
        self._list_changes(record, command)
        if record.finished:
            record.finished, record.first_epoch = False, record.epoch
            action = f"Training the finished run {name!r} further"
        else:
            action = f"Continuing {name!r}"
        last_epoch = record.first_epoch + self.cfg.epoch_size
        if last_epoch <= record.epoch:
            raise UserError(
                f"{name!r} has already trained {record.epoch - record.first_epoch} of its epochs: "
                f"make --epoch_size larger than that."
            )
        log.info(f"{action} from step {record.step}: epoch {record.epoch + 1} to epoch {last_epoch}.")
        plan = Plan(record, checkpoint=source.path, continues_own=source is self.own)
        if not plan.continues_own:  # the new run must stand alone, so it takes the best weights along
            record.run_id, record.replaces = Record(command).run_id, []
            record.sequence = source.sequence
            best = source.best_weights() if record.ranking else None
            record.ranking = (
                [{**record.ranking[0], "checkpoint": "", "file": f"best{suffix}"}] if best else []
            )
            plan.carried = {f"best{suffix}": best} if best else {}
        return plan

    def _under_save_name(self, plan: Plan) -> Plan:
        record, own = plan.record, self.own
        if not record.finished:
            record.settings = self.cfg.of_kind("training", "model", "free")
        record.sequence = max(record.sequence, own.sequence)
        record.damaged = [name for name in own.checkpoints if name in own.damaged + record.damaged]
        others = [head.record for head in (own.newest, *own.heads.values()) if head]
        replaced = {run_id for other in others for run_id in (other.run_id, *other.replaces)}
        record.replaces = sorted(replaced - {record.run_id})
        return plan

    def _bare_weights(self, suffix: str) -> Path:
        source = self.source()
        found = source.bare_file([suffix, *WEIGHT_SUFFIXES])
        assert found
        store, key = found
        log.info(f"Loading {store.url}/{key}, a weights file with no run: counters and settings start anew.")
        if not is_url(store.url):
            return Path(store.url, key)
        store.get(key, source.folder / key)
        return source.folder / key

    def _check_fit(self, record: Record, now: Command, suffix: str) -> None:
        then = record.command
        fixed = _changes(then.settings, self.cfg.of_kind("model"))
        misfits = fixed or ([_misfit(then.shapes, now.shapes)] if now.shapes not in ({}, then.shapes) else [])
        if not record.weights.endswith(suffix) or (misfits and then.script != now.script):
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

    def _list_changes(self, record: Record, now: Command) -> None:
        cfg, then = self.cfg, record.command
        for change in _changes(then.settings, now.settings):
            log.info(f"Changed: {change}.")
        defaults = type(cfg)()
        self.job.settle(defaults, {}, data=cfg.data_url)
        for name, value in now.settings.items():
            default = defaults.of_kind("training", "model")[name]
            if name not in cfg.given and value != default:
                log.info(f"Inherited: {name} is {value}; the default is {default}.")
        if then.data != now.data:
            log.warning("the data has changed: the best so far was scored on the earlier data")
        if then.script_digest != now.script_digest:
            log.warning(f"{now.script} is not the text that {cfg.ckpt_load_name!r} was trained with")


def _no_such_name(problem: str, stores: list[Store]) -> UserError:
    return UserError(
        f"{problem}: set --ckpt_load_name to a name in {' or '.join(store.url for store in stores)} "
        f"({', '.join(names_in(stores)) or 'there are none'})."
    )


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A setting that only one side knows is no change, so a script can gain a setting."""
    return [
        f"{name} was {then[name]!r} and is now {now[name]!r}"
        for name in now
        if then.get(name, now[name]) != now[name]
    ]


def _misfit(then: Mapping[str, list[int]], now: Mapping[str, list[int]]) -> str:
    name = next(name for name in {**then, **now} if then.get(name) != now.get(name))
    return f"{name} was {then.get(name, 'absent')} and is now {now.get(name, 'absent')}"
