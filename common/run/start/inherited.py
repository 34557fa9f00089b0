"""Which stored settings a job inherits. `Settings.inherit` then ranks them against the flags and defaults."""

from __future__ import annotations

import copy
import os
from typing import Any

from common.checkpoint import earlier_formats, embedded
from common.checkpoint.record import Record, changes
from common.errors import UserError
from common.report import log
from common.run.start.command import as_of_today
from common.run.start.lookup import Lookup, uses_best
from common.run.start.script import Script
from common.settings import Settings


def inherited_settings(lookup: Lookup, script: Script) -> dict[str, Any]:
    cfg = lookup.cfg
    if cfg.mode == "train" and (as_first_start := _at_restart(lookup, script)) is not None:
        return as_first_start
    if not (cfg.ckpt_load_name and (newest := lookup.chosen().newest)):
        return {} if cfg.mode == "train" else _of_weights_file(lookup)
    record = newest.record
    has_other_settings = record.command.settings.keys() != script.command(cfg).settings.keys()
    if record.command.script != script.name and has_other_settings:
        raise other_script_error(lookup, record)
    stored = as_of_today(cfg, earlier_formats.settings_to_inherit(record.settings, record.version))
    data = cfg.data_url if "data_url" in cfg.given else lookup.places.data
    is_new_data = data and record.settings.get("data_url") not in (data, os.path.abspath(data))
    if cfg.mode == "train" and is_new_data and cfg.ckpt_load_name != cfg.ckpt_save_name:
        stored = earlier_formats.for_new_data(stored)
    return stored if cfg.mode == "train" else stored | _chosen_by_validation(cfg, record)


def other_script_error(lookup: Lookup, record: Record) -> UserError:
    return UserError(
        f"{lookup.source().where} was written by another script, {record.command.script}: "
        "continue it with that script, or take its weights with --pretrained."
    )


def _at_restart(lookup: Lookup, script: Script) -> dict[str, Any] | None:
    """A restart inherits what the first start did, since the checkpoint that it loaded may be gone by now."""
    cfg, own = lookup.cfg, lookup.own
    is_in_place = cfg.ckpt_load_name == own.name
    if not own.newest or (is_in_place and not cfg.resume_from):
        return None
    record, again = own.newest.record, copy.copy(cfg)
    inherited = cfg.earlier_values(record.settings) | record.inherited
    lookup.places.settle(again, inherited)
    first, now = record.command, script.command(again)
    # With no load name, a value that was not given may still be inferred from the data.
    known = {name: value for name, value in now.settings.items() if cfg.ckpt_load_name or name in cfg.given}
    is_restart = not changes(first.settings, known) and first.start_flags() == now.start_flags()
    will_be_refused = first.load_name == now.load_name and not (cfg.overwrite or is_in_place)
    return inherited if is_restart or will_be_refused else None


def _of_weights_file(lookup: Lookup) -> dict[str, Any]:
    carried = embedded.read(lookup.bare_file())
    values = as_of_today(lookup.cfg, carried) if carried else {}
    return {name: value for name, value in values.items() if name in lookup.cfg.for_weights_file()}


def _chosen_by_validation(cfg: Settings, record: Record) -> dict[str, Any]:
    chosen = cfg.chosen_in(record.ranking[0]["row"] if uses_best(cfg, record) else record.latest_metrics())
    for name in sorted(chosen.keys() & cfg.given):
        if getattr(cfg, name) != chosen[name]:
            log.warning(f"{name} is {getattr(cfg, name)} as you gave it, but validation chose {chosen[name]}")
    return chosen
