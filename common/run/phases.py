"""The phases of a script's loop, and the moves between them.

A run that finishes:    READY, IN_EPOCH, BETWEEN_EPOCHS, IN_EPOCH, BETWEEN_EPOCHS, OVER
A `break` in an epoch:  READY, IN_EPOCH, LEFT_IN_EPOCH, OVER
A SIGTERM in an epoch:  READY, IN_EPOCH, REHEARSING, OVER
"""

from __future__ import annotations

from enum import Enum, auto


class Phase(Enum):
    READY = auto()  # the state is restored, and the loop has not begun
    IN_EPOCH = auto()  # in its steps, or in its evaluation
    BETWEEN_EPOCHS = auto()
    # The script has dropped `run.epochs()`. Only the end of the Run tells whether by `break` or by an exception.
    LEFT_IN_EPOCH = auto()
    LEFT_BETWEEN_EPOCHS = auto()
    REHEARSING = auto()  # the job's last checkpoint is taken, and the steps from here on are thrown away
    OVER = auto()


class Event(Enum):
    TRAINS = auto()  # an epoch begins, or a step is done
    EPOCH_DONE = auto()
    LOOP_LEFT = auto()
    REHEARSAL_BEGINS = auto()
    JOB_ENDS = auto()


LEFT = (Phase.LEFT_IN_EPOCH, Phase.LEFT_BETWEEN_EPOCHS)
INSIDE_AN_EPOCH = (Phase.IN_EPOCH, Phase.LEFT_IN_EPOCH)
MAY_TRAIN = (Phase.READY, Phase.IN_EPOCH, Phase.BETWEEN_EPOCHS, *LEFT)  # a script may begin a second loop

# The event, the phases that it leads from, and the one that it leads to. In any other phase, it changes nothing.
MOVES = [
    (Event.TRAINS, MAY_TRAIN, Phase.IN_EPOCH),
    (Event.EPOCH_DONE, MAY_TRAIN, Phase.BETWEEN_EPOCHS),
    (Event.LOOP_LEFT, (Phase.IN_EPOCH,), Phase.LEFT_IN_EPOCH),
    (Event.LOOP_LEFT, (Phase.BETWEEN_EPOCHS,), Phase.LEFT_BETWEEN_EPOCHS),
    (Event.REHEARSAL_BEGINS, MAY_TRAIN, Phase.REHEARSING),
    (Event.JOB_ENDS, tuple(Phase), Phase.OVER),
]


def after(event: Event, phase: Phase) -> Phase:
    return next((target for cause, sources, target in MOVES if cause is event and phase in sources), phase)
