"""Run, the one object that a training script talks to, and its parts. Each imports only those below it.

loop        Run itself: epochs, batches, steps and metrics, and the further calls for a trainer's adapter
boundaries  what happens at the end of a step or an epoch: a copy of the state, a save, a stop
phases      the phases of a loop, and the moves between them
experiment  the seed and the data, which a script shows only after the run was chosen
job         one start of a script: opens, resumes and closes with the right exit status
afterwards  what follows a Run in its script: late files, further Runs, and the end
saving/     when to save, the saver's threads, and the script's own files
check/      whether a resume is exact
start/      scan, decide, claim, restore
data/       the order of the data, the position in it, and the seeds
progress/   metrics, the best epoch, messages and plots
machine/    places, platforms, launchers, ranks, signals and the watchdog
state       the contract that a framework or a trainer fulfils
"""

from common.run.loop import Run

__all__ = ["Run"]
