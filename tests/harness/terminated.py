"""Run a script, and send it a SIGTERM after its first step: python terminated.py SCRIPT FLAGS"""

import os
import runpy
import signal
import sys

from common.run import Run, boundaries
from common.run.machine import watchdog

step_done = Run.step_done


def step_done_and_signal(run, **values):
    Run.step_done = step_done
    step_done(run, **values)
    os.kill(os.getpid(), signal.SIGTERM)


boundaries.REHEARSAL_SECONDS = watchdog.IDLE_STOP_SECONDS = 60  # a step may be slow on a busy machine
Run.step_done = step_done_and_signal
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
