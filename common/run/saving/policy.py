"""The one decision to save or to stop. It is made at each boundary, from plain values, with no I/O."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

LONGEST_DELAY_STEPS = 256  # for which a save waits for the optimizer


class Boundary(NamedTuple):
    """How things stand at the end of a step or of an epoch. It is equal on every rank."""

    is_epoch_end: bool = False
    is_position_known: bool = True  # a restart could make the rest of this epoch's batches again
    has_steps_left: bool = True  # in this epoch; at its end, always
    is_stop_asked: bool = False  # by a signal, the time limit or a failure
    is_at_step_limit: bool = False
    is_save_due: bool = False  # by the clock or by --save_every_steps, now or at an earlier step
    has_unused_gradients: bool = False
    steps_delayed: int = 0  # for how many steps those have put a save off
    has_much_unsaved: bool = False
    is_evaluation_quick: bool = True  # each one so far, and there has been one
    is_throttled: bool = False  # the folder is synced, and was saved to a moment ago
    may_rehearse: bool = False  # there is time for more steps, and nothing has failed


class Save(Enum):
    NO = "no"
    SPARE = "spare"  # copy the state, but write it only if no newer copy follows soon
    NOW = "now"


class Then(Enum):
    GO_ON = "go on"
    REHEARSE = "rehearse"  # take a few more steps for the next start to compare its own with, and then stop
    STOP = "stop"


class Decision(NamedTuple):
    save: Save
    then: Then = Then.GO_ON


def decide(at: Boundary) -> Decision:
    may_rehearse = at.may_rehearse and at.has_steps_left and not at.is_at_step_limit
    ending = Then.REHEARSE if may_rehearse else Then.STOP
    if at.is_epoch_end:
        if at.is_stop_asked or at.is_at_step_limit:
            return Decision(Save.NOW, ending)
        return Decision(Save.SPARE if at.is_throttled and at.is_position_known else Save.NOW)

    if not at.is_position_known:  # the last epoch's checkpoint is all that a restart could use
        return Decision(Save.NO, Then.STOP if at.is_stop_asked else Then.GO_ON)

    # After an epoch's last step, its own save is next, unless the evaluation is in the way.
    is_epochs_save_near = not at.has_steps_left and at.is_evaluation_quick
    should_stop = (at.is_stop_asked and not is_epochs_save_near) or (
        at.is_at_step_limit and at.has_steps_left
    )
    if should_stop or (at.is_save_due and at.has_steps_left):
        save = Save.NOW
    elif not at.has_steps_left and (at.has_much_unsaved or at.is_stop_asked or not at.is_evaluation_quick):
        save = Save.SPARE
    else:
        return Decision(Save.NO)

    if at.has_unused_gradients and at.steps_delayed < LONGEST_DELAY_STEPS:
        return Decision(Save.NO)  # it stays due
    return Decision(save, ending if should_stop else Then.GO_ON)
