"""Find what the save name and the load name hold."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from common.checkpoint import rollback
from common.checkpoint.claims import read_statuses
from common.checkpoint.command import changes
from common.checkpoint.earlier_settings import earlier_values
from common.checkpoint.manifest import FIRST, DamagedError, IncompleteError, Manifest
from common.checkpoint.newest import FoundRun, find_newest, has_changed, names_in
from common.checkpoint.record import Record
from common.errors import JobError, UserError
from common.run.machine.places import Places
from common.run.progress.best_epoch import BestEpoch
from common.run.start.script import Script
from common.settings import WEIGHT_SUFFIXES, Settings
from common.storage import FolderStore, Store, inputs, is_url


class Lookup:
    """Each name is looked up when it is first needed. What is fetched goes into `downloads`."""

    def __init__(self, places: Places, script: Script, downloads: FolderStore, best_epoch: BestEpoch) -> None:
        self.cfg, self.places, self.script = places.cfg, places, script
        self.downloads, self.best_epoch = downloads, best_epoch
        self.is_reranked = False  # the save name's run had a wrong best epoch
        # Where an earlier job began this fork, if the source has dropped that step.
        self.lost_step: int | None = None
        self.damaged_shards: set[str] = set()  # as the ranks have found
        self._unusable = ""  # a checkpoint's name
        self._own: FoundRun | None = None
        self._source: FoundRun | None = None
        self._chosen: FoundRun | None = None

    def require_source_name(self) -> None:
        cfg = self.cfg
        if cfg.mode == "check" and not cfg.ckpt_load_name:
            return
        if cfg.resume_from and not cfg.ckpt_load_name:
            raise _no_such_name("--resume_from needs a run", self.places.stores)
        if cfg.mode != "train" and not (cfg.ckpt_load_name or cfg.pretrained):
            raise _no_such_name(f"--mode {cfg.mode} needs a run", self.places.stores)

    @property
    def own(self) -> FoundRun:
        """What the save name holds. Outside training, that is the load name."""
        if not self._own:
            name = self.cfg.ckpt_save_name if self.cfg.mode == "train" else self.cfg.ckpt_load_name
            self._own = self._find(
                name, self.places.stores if name else [], is_locked=self.cfg.mode == "train"
            )
            if self._has_failed_with_no_step(self._own):
                self._own = self._find(name, self.places.stores, is_locked=True)
            self.is_reranked = self._rerank(self._own)
            if self._own.newest and self.cfg.has_other_limits(self._own.newest.record.identity.settings):
                self._own.newest.record.position.extend()
            if not self.cfg.overwrite:
                self._own.refuse_unrelated()
                self._own.refuse_lost()
        return self._own

    @property
    def flags_suggest_restart(self) -> bool:
        """It decides only which settings are inherited. The plan decides the rest, once the data is known."""
        cfg = self.cfg
        is_in_place = cfg.ckpt_load_name == cfg.ckpt_save_name
        if cfg.mode != "train" or not (newest := self.own.newest) or (is_in_place and not cfg.resume_from):
            return False
        again = copy.copy(cfg)
        self.places.settle(again, self.inherited_at_first_start())
        first, now = newest.record.identity.command, self.script.command(again)
        # With no load name, a value that was not given may still be inferred from the data.
        known = {
            name: value for name, value in now.settings.items() if cfg.ckpt_load_name or name in cfg.given
        }
        has_same_flags = not changes(first.settings, known) and first.start_flags() == now.start_flags()
        return has_same_flags or (first.load_name == now.load_name and not (cfg.overwrite or is_in_place))

    def inherited_at_first_start(self) -> dict[str, Any]:
        assert self.own.newest
        identity = self.own.newest.record.identity
        return earlier_values(self.cfg, identity.settings) | identity.inherited

    def refresh(self) -> bool:
        """Forget the save name if another job has changed it. Returns whether one has."""
        if not has_changed(self.own.places):
            return False
        if self._source is self._own:
            self._source = self._chosen = None
        self._own = None
        return True

    def pass_over(self, shard: str) -> None:
        """Look again, for a checkpoint that does not need this shard."""
        self.damaged_shards.add(shard)
        self._own = self._source = self._chosen = None

    def source(self) -> FoundRun:
        """What the load name holds: here or under --train_url, else among the job's models."""
        if not self._source:
            self._source = self._find_source()
            if self._source is not self.own:
                self._rerank(self._source)
        return self._source

    def chosen(self) -> FoundRun:
        """The source, with the checkpoint that --resume_from asks for in place of its newest."""
        if not self._chosen:
            source, target = self.source(), self._step_of_earlier_job() or self.cfg.resume_from
            self._chosen = rollback.go_back(source, target) if target else source
            if self._chosen is not source:
                self._rerank(self._chosen)
        return self._chosen

    def loaded_weights(self) -> Path | None:
        """The last weights of the run that a load name stands for. At a restart, those are the run's own."""
        if not self.cfg.ckpt_load_name:
            return None
        found = self.own if self.flags_suggest_restart else self.source()
        if not (newest := found.newest):
            return None
        key = found.places[0].key(newest.name, newest.record.identity.weights)
        if path := found.download_weights(key, newest.weights_files):
            return path
        raise JobError(
            f"the last weights of {found.where} are damaged or missing: see `training-runs verify`."
        )

    def bare_file(self, suffix: str = "") -> Path:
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

    def _step_of_earlier_job(self) -> str:
        """Where a job that died before its first save began this fork. The source may have trained on since."""
        cfg, source, place = self.cfg, self.source(), self.own.places[-1]
        if cfg.mode != "train" or self.own.newest or not source.newest:
            return ""
        flags = {name: value for name, value in cfg.of_kind("training", "model").items() if name in cfg.given}
        flags |= {"ckpt_load_name": cfg.ckpt_load_name, "resume_from": cfg.resume_from}
        for status in read_statuses(place.store, place.entries)[:1]:
            if status.state != "failed" and status.origin_step >= 0 and not changes(status.command, flags):
                kept = rollback.kept_checkpoints(source.places, source.newest)
                if any(each.record.step == status.origin_step for each in kept):
                    return str(status.origin_step)
                self.lost_step = status.origin_step
        return ""

    def _has_failed_with_no_step(self, found: FoundRun) -> bool:
        """What follows a script's loop may need a variable from inside it. An earlier checkpoint provides that."""
        newest, place = found.newest, found.places[-1] if found.places else None
        if not (self.cfg.mode == "train" and place and newest and newest.record.position.sample):
            return False
        statuses = read_statuses(place.store, place.entries)
        has_failed = any(each.had_no_step and each.first_step == newest.record.step for each in statuses)
        if has_failed and (found.checkpoints[-1] != newest.name or newest.name.endswith(FIRST)):
            self._unusable = newest.name
        return self._unusable == newest.name

    def _find(self, name: str, stores: Sequence[Store], is_locked: bool = False) -> FoundRun:
        return find_newest(name, stores, self.downloads, self._needed_files, is_locked)

    def _needed_files(self, manifest: Manifest) -> Collection[str]:
        """Outside training, only the weights that are used."""
        cfg, record = self.cfg, manifest.record
        if manifest.name == self._unusable:
            raise IncompleteError("the script failed there, since its epoch has no step left")
        if damaged := self.damaged_shards & record.commit.shards.keys():
            raise DamagedError(f"the shard {min(damaged)} fails its checksum")
        if cfg.mode == "train":
            return manifest.files
        if uses_best(cfg, record) and record.best["checkpoint"] != manifest.name:
            return []
        return [record.identity.weights + ending for ending in manifest.weights_files]

    def _find_source(self) -> FoundRun:
        name, searched = self.cfg.ckpt_load_name, list(self.places.stores)
        found = self.own if name == self.own.name else self._find(name, searched)
        models = iter(self.places.model_stores())
        while True:
            found.refuse_unrelated()
            found.refuse_lost()
            if found.newest or found.bare_file():
                return found
            if not (store := next(models, None)):
                raise _no_such_name(f"there is no run or weights file named {name!r}", searched)
            searched.append(store)
            found = self._find(name, [store])

    def _rerank(self, found: FoundRun) -> bool:
        if not (newest := found.newest):
            return False
        return self.best_epoch.correct(newest.record, lambda: rollback.kept_checkpoints(found.places, newest))


def uses_best(cfg: Settings, record: Record) -> bool:
    """Whether eval, predict and export take the run's best weights."""
    return cfg.weights == "best" and bool(record.best) and not cfg.resume_from


def _no_such_name(problem: str, stores: Sequence[Store]) -> UserError:
    return UserError(
        f"{problem}: set --ckpt_load_name to a name in {' or '.join(store.url for store in stores)} "
        f"({', '.join(names_in(stores)) or 'there are none'})."
    )
