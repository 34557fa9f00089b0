"""Check that a script keeps the promise: train it unbroken, then with kills and wiped disks, and compare.

python -m tools.check_resume my_script.py --epoch_size 3

Keep the run short, since every checkpoint is kept. Exit status: 0 identical, 1 different, 2 it did not run.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from common.checkpoint.manifest import Manifest
from common.errors import JobError
from common.storage import FolderStore
from tools.compare import Steps, first_difference, first_differing_step
from tools.kills import Trial

ROOT = Path(__file__).parent.parent
STEPS_LOST = 2  # between a save inside an epoch and the kill


class Halt(NamedTuple):
    """Where a start is killed."""

    unit: str  # "step" or "epoch" for a SIGKILL after it, or "signal" for a SIGTERM in a step
    number: int
    save_at: int  # the last step that is saved before it
    moment: str


class TracedRun:
    """One run of the command, in a folder of its own, with what each step used."""

    def __init__(self, command: Sequence[str], folder: Path, with_state: bool = False) -> None:
        self.command, self.trace_file = list(command), folder / "trace"
        folder.mkdir()
        paths = [os.environ.get("PYTHONPATH"), str(ROOT)]
        if scripts := [place for place, word in enumerate(command) if word.endswith(".py")]:
            self.command.insert(scripts[0], str(Path(__file__).with_name("traced.py")))
        else:  # an installed command or a shell script: every Python that it starts is traced
            (folder / "sitecustomize.py").write_text("import tools.traced\ntools.traced.trace('common')\n")
            paths.insert(0, str(folder))
        self.command += [f"--output_dir={folder / 'disk'}", f"--train_url={folder / 'store'}"]
        self.command += ["--ckpt_save_name=checkpoint", "--keep_last=1000000"]
        path = os.pathsep.join(filter(None, paths))
        self.env = {**os.environ, "PYTHONPATH": path, "TRACE_FILE": str(self.trace_file)}
        self.env["TRACE_STATE"] = "yes" if with_state else ""
        store = FolderStore(folder / "store")
        self.trial = Trial(lambda _: self.command, [folder / "disk"], store, env=self.env, timeout=24 * 3600)

    def kill_at(self, halt: Halt) -> None:
        marker = Path(f"{self.trace_file}.halted")
        marker.unlink(missing_ok=True)
        self.env["TRACE_HALT"] = f"{halt.unit} {halt.number}"
        if halt.unit == "signal":
            self.trial.run_until_stopped(halt.moment, was_asked=marker.exists)
        else:
            self.trial.kill_when(marker.exists, halt.moment, [f"--save_every_steps={halt.save_at}"])
        self.env["TRACE_HALT"] = ""

    def steps(self) -> Steps:
        """By step. Of a step that was repeated, the last try counts."""
        lines = self.trace_file.read_text().splitlines() if self.trace_file.exists() else []
        return {line["step"]: line for line in map(json.loads, lines)}

    def checkpoints(self) -> dict[Path, Manifest]:
        folder = Path(self.trial.store.url, self.trial.name, "checkpoints")
        return {folder / each.name: each for each in self.trial.checkpoints()}


def check(command: Sequence[str], folder: Path, kills: int = 3, seed: int = 0) -> str:
    """What is wrong with the command, or nothing."""
    print("Training unbroken.", flush=True)
    straight = TracedRun(command, folder / "unbroken")
    record = straight.trial.finish().record
    if record.step < 2 or not record.finished:
        raise JobError(
            "the run must finish, in two steps or more: set its length by --epoch_size, not a limit."
        )
    ends = [row["step"] for row in record.history if row["step"] < record.step]
    if not ends:
        print("The run has one epoch, so it cannot be killed between epochs. Give it two for a full check.")
    halts = _choose_halts([0, *ends, record.step], kills, random.Random(seed))

    print(f"Training its {record.step} steps again, with kills.", flush=True)
    broken = TracedRun(command, folder / "killed")
    for halt in halts:
        broken.kill_at(halt)
    last = broken.trial.finish()
    for kill in broken.trial.kills:
        print(f"  killed {kill.moment}: continued from step {kill.kept_step}")
    difference = first_difference(straight.checkpoints(), broken.checkpoints())
    if not difference:
        reason = last.record.exactness.inexact
        return reason and f"The job says that it is not exact: {reason}."

    print("They differ. Training both once more, to find the step and the cause.", flush=True)
    again = TracedRun(command, folder / "again", with_state=True)
    again.trial.finish()
    if unsteady := first_difference(straight.checkpoints(), again.checkpoints()):
        return (
            f"{first_differing_step(straight.steps(), again.steps())}\n{unsteady}\nEven two unbroken runs differ. "
            "Seed the first weights, take the batches from run.iterate, seed any generator of your own, "
            "and check on a CPU."
        )
    broken = TracedRun(command, folder / "killed again", with_state=True)
    for halt in halts:
        broken.kill_at(halt)
    broken.trial.finish()
    return (
        f"{first_differing_step(again.steps(), broken.steps())}\n{difference}\nUnbroken runs agree, so a restart "
        "loses something. Give the optimizer, the scheduler and all else that changes to State, and take "
        "random numbers from the global generators or from run.random."
    )


def _choose_halts(ends: list[int], kills: int, generator: random.Random) -> list[Halt]:
    """Always at the end of the first epoch and inside the second. The others, one by SIGTERM, are at random."""

    def inside(step: int) -> Halt:
        epoch = next(number for number, end in enumerate(ends) if step < end)
        last = min(step + STEPS_LOST, ends[epoch], 2 * step - 1)
        return Halt("step", last, step, f"inside epoch {epoch}")

    start, end = ends[1:3] if len(ends) > 2 else ends
    halts = {ends[1]: Halt("epoch", 1, 0, "at the end of epoch 1")} if len(ends) > 2 else {}
    middle = start + ((end - start) // 2 | 1)  # odd, so that what repeats every few steps is caught out
    if middle < end:
        halts[middle] = inside(middle)
    others = [step for step in range(1, ends[-1]) if step not in halts and step not in ends]
    chosen = generator.sample(others, min(max(kills - len(halts), 1), len(others)))
    halts |= {step: inside(step) for step in chosen}
    for step in chosen[:1]:
        halts[step] = Halt("signal", step, step, f"by SIGTERM {halts[step].moment}")
    return [halts[step] for step in sorted(halts)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--kills", type=int, default=3, help="how often to stop it, once by SIGTERM (default: 3)"
    )
    parser.add_argument("--seed", type=int, default=0, help="chooses the moments (default: 0)")
    parser.add_argument("script", help="a .py file, or a launcher such as torchrun")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the script's own flags")
    args = parser.parse_args(argv)
    if args.kills < 1:
        parser.error("--kills must be at least 1")
    command = [*([sys.executable] if args.script.endswith(".py") else []), args.script, *args.flags]
    try:
        with tempfile.TemporaryDirectory() as folder:
            problem = check(command, Path(folder), args.kills, args.seed)
    except (JobError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    print(problem or "Identical: every epoch's weights, optimizer state and metrics.")
    sys.exit(1 if problem else 0)


if __name__ == "__main__":
    main()
