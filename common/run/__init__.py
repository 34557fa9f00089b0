"""Run, the one object that a training script talks to, and its parts.

loop         Run itself: epochs, batches, steps and metrics
platform     where the data, the local folder and the destination are (with qizhi)
plan         decides whether to start, resume or refuse
takeover     claims the run, and puts every rank in the planned state
saver        saves and uploads in background threads (with output_files and heartbeat)
exactness    checks a resume against the earlier job's losses and environment
stopping     signals and the time limit
watchdog     ends a job that makes no progress
ranks        what several processes must agree on
batches      sample order and random streams (with loader and features)
"""

from common import _released
from common.run.loop import Run

__all__ = ["Run"]
__getattr__ = _released.old_names(__name__)
