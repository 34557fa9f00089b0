"""Run, the one object that a training script talks to, and its parts.

loop        Run itself: epochs, batches, steps and metrics
job         one start of a script: opens, resumes and closes with the right exit status
experiment  the seed and the data, which a script shows only after the run was chosen
afterwards  what follows a Run in its script: late files, further Runs, and the end
state       the contract that a framework or a trainer fulfils
start       the command, what it inherits, the plan, and the takeover of the run
data        the order of the data, the position in it, and the processes that load it
saving      when to save, the saver, the script's own files, and the check of a resume
machine     places, platforms, launchers, ranks, signals and the watchdog
progress    metrics, the best epoch, messages and plots
"""

from common.run.loop import Run

__all__ = ["Run"]
