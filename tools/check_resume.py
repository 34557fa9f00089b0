"""Check that a script keeps the promise: train it unbroken, then with kills and wiped disks, and compare.

python -m tools.check_resume my_script.py --epoch_size 3

Keep the run short, since every checkpoint is kept. Exit status: 0 identical, 1 different, 2 it did not run.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from common.checkpoint.manifest import Manifest
from common.errors import JobError
from common.storage import FolderStore
from tools.compare import first_difference
from tools.kills import Trial

SAVES = 20  # in the run that is killed
ROOT = Path(__file__).parent.parent


def check(command: Sequence[str], folder: Path, kills: int = 3, seed: int = 0) -> str:
    """What is wrong with the command, or nothing."""

    def trial(name: str, *more: str) -> Trial:
        disk, store = folder / name / "disk", folder / name / "store"
        flags = [
            f"--output_dir={disk}",
            f"--train_url={store}",
            "--ckpt_save_name=checkpoint",
            "--keep_last=1000000",
        ]
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        env = {**os.environ, "PYTHONPATH": path}
        return Trial(
            lambda _: [*command, *flags, *more], [disk], FolderStore(store), env=env, timeout=24 * 3600
        )

    print("Training unbroken.", flush=True)
    straight = trial("unbroken")
    record = straight.finish().record
    if (steps := record.step) < 2 or not record.finished:
        raise JobError(
            "the run must finish, in two steps or more: set its length by --epoch_size, not a limit."
        )
    print(f"Training its {steps} steps again, with kills.", flush=True)
    broken = trial("killed", f"--save_every_steps={max(1, steps // SAVES)}")
    broken.kill_repeatedly(kills, steps, seed, may_stop=True)
    broken.finish()
    for kill in broken.kills:
        print(f"  {kill.moment}: continued from step {kill.kept_step}")
    if not (difference := first_difference(_checkpoints(straight), _checkpoints(broken))):
        return ""

    print("They differ. Training unbroken once more, to tell why.", flush=True)
    again = trial("again")
    again.finish()
    if unsteady := first_difference(_checkpoints(straight), _checkpoints(again)):
        return (
            f"{unsteady}\nEven two unbroken runs differ. Seed the first weights, take the order from run.batches "
            "and random numbers from run.random, and check on a CPU."
        )
    return (
        f"{difference}\nUnbroken runs agree, so a restart loses something. Give the optimizer, the scheduler "
        "and all else that changes to State, and take random numbers from run.random."
    )


def _checkpoints(trial: Trial) -> dict[Path, Manifest]:
    return {Path(trial.store.url, trial.name, "checkpoints", each.name): each for each in trial.checkpoints()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=3, help="how many times to kill it (default: 3)")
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
