"""For scripts under test: TERMINATE_AT signals the job after that step, and DIE_AT kills it there."""

import os
import signal


def stop_if_told(run):
    if str(run.record.step) == os.environ.get("DIE_AT"):
        run.wait_until_saved()
        os.killpg(0, signal.SIGKILL)
    if str(run.record.step) == os.environ.get("TERMINATE_AT"):
        os.kill(os.getpid(), signal.SIGTERM)
