"""Which stored settings a job inherits. `Settings.inherit` then ranks them against the flags and defaults."""

from __future__ import annotations

from typing import Any

from common.checkpoint import earlier_settings, embedded
from common.checkpoint.record import Record
from common.errors import UserError
from common.report import log
from common.run.start.lookup import Lookup, uses_best
from common.settings import Settings


def inherited_settings(lookup: Lookup) -> dict[str, Any]:
    cfg, script = lookup.cfg, lookup.script
    if lookup.flags_suggest_restart:  # the checkpoint that the first start loaded may be gone by now
        return lookup.inherited_at_first_start()
    if not (cfg.ckpt_load_name and (newest := lookup.chosen().newest)):
        return {} if cfg.mode == "train" else _of_weights_file(lookup)
    record, identity = newest.record, newest.record.identity
    has_other_settings = identity.command.settings.keys() != script.command(cfg).settings.keys()
    if identity.command.script != script.name and has_other_settings:
        raise other_script_error(lookup, record)
    data = cfg.data_url if "data_url" in cfg.given else lookup.places.data
    stored = earlier_settings.to_inherit(cfg, identity.settings, record.commit.version, data)
    return stored if cfg.mode == "train" else stored | _chosen_by_validation(cfg, record)


def other_script_error(lookup: Lookup, record: Record) -> UserError:
    return UserError(
        f"{lookup.source().where} was written by another script, {record.identity.command.script}: "
        "continue it with that script, or take its weights with --pretrained."
    )


def _of_weights_file(lookup: Lookup) -> dict[str, Any]:
    carried = embedded.read(lookup.bare_file())
    values = earlier_settings.as_of_today(lookup.cfg, carried) if carried else {}
    return {name: value for name, value in values.items() if name in lookup.cfg.for_weights_file()}


def _chosen_by_validation(cfg: Settings, record: Record) -> dict[str, Any]:
    chosen = cfg.chosen_in(record.best["row"] if uses_best(cfg, record) else record.latest_metrics())
    for name in sorted(chosen.keys() & cfg.given):
        if getattr(cfg, name) != chosen[name]:
            log.warning(f"{name} is {getattr(cfg, name)} as you gave it, but validation chose {chosen[name]}")
    return chosen
