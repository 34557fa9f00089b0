"""The table in docs/resuming.md, as one function: what a job does with what it finds."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class Action(Enum):
    RESUME = auto()  # or, for a finished run, only complete its upload
    REFUSE_OTHER_RUN = auto()
    REFUSE_SECOND_ROLLBACK = auto()
    LOAD = auto()  # continue the run, or start from the weights file, that the load name stands for
    START = auto()


class Findings(NamedTuple):
    has_run: bool  # under the save name
    is_same_command: bool  # as that run's
    has_same_flags: bool  # as that run's, although its data, model or script may differ
    has_load_name: bool
    is_in_place: bool  # the load name is the save name
    is_rollback: bool
    may_overwrite: bool


def action_for(found: Findings) -> Action:
    """The first row that fits."""
    if found.has_run and found.is_same_command:
        return Action.RESUME
    if found.has_run and not found.is_in_place and not found.may_overwrite:
        return Action.REFUSE_OTHER_RUN
    if found.has_run and found.is_in_place and found.is_rollback and found.has_same_flags:
        return Action.REFUSE_SECOND_ROLLBACK
    return Action.LOAD if found.has_load_name else Action.START
