"""Run, the one object that a training script talks to, and its parts.

loop          Run itself: epochs, batches, steps and metrics
job           one start of a script: opens, resumes and closes with the right exit status
platform      where the data, the local folder and the destination are (with qizhi)
plan          decides whether to start, resume or refuse
takeover      claims the run, and puts every rank in the planned state
saver         saves and uploads in background threads (with output_files and heartbeat)
exactness     checks a resume against the earlier job's losses and environment
position      where an epoch stands in its data, and the seeds that follow from that
batches       the order of the samples, and random streams
loader        makes batches in worker processes, for run.load
reader        reads a user's own loader, for run.iterate (with sources)
features      keeps costly feature vectors between starts
scan_cache    keeps what a scan of the data learned between starts
own_flags     settings from a script's own argparse
best_epoch    which metric chooses the best epoch
training_log  each epoch's line, and the curve of the steps
advice        a job's last lines, with the commands to evaluate or to go back
stopping      signals and the time limit
watchdog      ends a job that makes no progress
step_values   the losses given to step_done, which are read from a device in batches
launch        what the launcher says about this process: its rank and its device
ranks         what several processes must agree on (over network, which is plain TCP)
"""

from common import _released
from common.run.loop import Run

__all__ = ["Run"]
__getattr__ = _released.old_names(__name__)
