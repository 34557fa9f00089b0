"""How much of a job's time reaches the model when it is killed at random: python -m benchmarks.goodput

Every contender has its default settings, the same lives and an empty disk at each start. A step that is kept
counts with the time that it sleeps, so the time in which a contender saves does not count as work.
For what saving costs when nothing is killed, see benchmarks.overhead.
"""

from __future__ import annotations

import argparse
import random
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.long_job import Life, live
from benchmarks.peers.long_epoch import STEP_SECONDS

CONTENDERS = {  # the title, and the way in peers/long_epoch.py
    "ours": ("Ours", "ours"),
    "ours_in_lightning": ("Ours in Lightning", "ours_in_lightning"),
    "lightning": ("Lightning `ModelCheckpoint`", "lightning"),
    "keras": ("Keras `BackupAndRestore`", "keras"),
    "mindspore": ("MindSpore `ModelCheckpoint`", "mindspore"),
}


def draw_lives(kills: int, mean: float, seed: int) -> list[float]:
    """A kill is as likely at one moment as at another. The lives are scaled to have exactly that mean."""
    chance = random.Random(seed)
    lives = [chance.expovariate(1) for _ in range(kills)]
    return [mean * life / statistics.fmean(lives) for life in lives]


def row(killed: list[Life], last: Life) -> list[str]:
    """`last` is one more start, which shows what the last kill left."""
    working = [life for life in killed if life.steps]
    lost, steps_kept = [], min(last.steps) - 1
    for life, following in zip(working, [*working[1:], last]):
        first_lost = max(min(following.steps), min(life.steps))
        lost.append(life.seconds - life.steps.get(first_lost, life.seconds))
    return [
        f"{statistics.fmean(lost):.1f} s / {max(lost):.1f} s" if lost else "-",
        f"{statistics.median(life.seconds_to_first_step for life in [*working, last]):.1f} s",
        f"{steps_kept * STEP_SECONDS / sum(life.seconds for life in killed):.1%}",
        str(steps_kept),
    ]


def measure(name: str, lives: list[float], megabytes: int) -> tuple[list[Life], Life]:
    """The lives that were killed, and one more start."""
    way = CONTENDERS[name][1]
    with tempfile.TemporaryDirectory() as work:
        folder = Path(work, "job")
        killed = [live(way, folder, megabytes, seconds=seconds) for seconds in lives]
        return killed, live(way, folder, megabytes)


def plot(contenders: dict[str, list[Life]], path: Path) -> None:
    """The step that each contender is at, over the time that it was given."""
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for title, killed in contenders.items():
        minutes, steps, began = [], [], 0.0
        for life in killed:
            minutes += [(began + seconds) / 60 for seconds in life.steps.values()]
            steps += list(life.steps)
            began += life.seconds
            axes.axvline(began / 60, color="0.85", linewidth=0.8, zorder=0)
        axes.plot(minutes, steps, label=title.replace("`", ""))
    axes.set(xlabel="Minutes, with a grey line at each kill", ylabel="Training step", xlim=0, ylim=0)
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--mean_life", type=float, default=120, help="in seconds")
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--megabytes", type=int, default=1, help="of the weights and the optimizer")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--at_once", type=int, default=1, help="contenders side by side, which slows their starts"
    )
    parser.add_argument("--plot", type=Path, help="a picture file to draw the progress in")
    args = parser.parse_args()
    lives = draw_lives(args.kills, args.mean_life, args.seed)
    print(f"Lives in seconds: {', '.join(f'{life:.0f}' for life in lives)}")
    print(
        "| | Work lost for each kill: mean / most | Time to the first step | Time that reached the model | Steps kept |"
    )
    with ThreadPoolExecutor(args.at_once) as pool:
        results = pool.map(lambda name: measure(name, lives, args.megabytes), args.contenders)
        lives_by_title = {}
        for name, (killed, last) in zip(args.contenders, results):
            title = CONTENDERS[name][0]
            lives_by_title[title] = killed
            print(f"| {title} | {' | '.join(row(killed, last))} |", flush=True)
    if args.plot:
        plot(lives_by_title, args.plot)


if __name__ == "__main__":
    main()
