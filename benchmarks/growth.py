"""How a whole job's time and memory grow with its epochs, its own files, unrelated files and its metrics.

python -m benchmarks.growth
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from benchmarks.measure import Cost, python
from common.run import Run
from common.run.state import State, Writer
from common.settings import Settings

SIZES = {"epochs": 30, "own files": 1000, "unrelated files": 5000, "metrics": 100}


class Nothing(State):
    weights_file, best_file = "weights.ckpt", "best.ckpt"

    def shapes(self) -> dict[str, list[int]]:
        return {}

    def capture(self) -> Writer:
        return lambda folder: (folder / self.weights_file).touch()


def job(folder: Path, what: str, count: int) -> None:
    """A model that costs nothing, so that all of the time is the run's."""
    epochs = count if what == "epochs" else 5
    cfg = Settings(output_dir=f"{folder}/disk", train_url=f"{folder}/store", epoch_size=epochs)
    cfg.keep_every_epochs = 1
    with Run(cfg) as run:
        run.resume(Nothing())
        for number in range(count if what == "own files" else 0):
            (run.output_dir / f"{number}.csv").write_text(str(number))
        for epoch in run.epochs():
            for _ in run.batches(64):
                run.step_done(loss=1.0)
            metrics = {f"iou_{number}": epoch / 9 for number in range(count if what == "metrics" else 1)}
            run.epoch_done(**metrics)
            run.wait_until_saved()


def measure(what: str, count: int) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "disk").mkdir()
        for number in range(count if what == "unrelated files" else 0):
            Path(folder, f"disk/{number}.jpg").touch()
        return python("-m", "benchmarks.growth", folder, what, count)


def main() -> None:
    for what, count in SIZES.items():
        small, large = measure(what, count), measure(what, 10 * count)
        print(
            f"{10 * count} {what} against {count}: {large.seconds / small.seconds:.1f}x the time "
            f"({large.seconds:.1f} s), {large.peak_mb / small.peak_mb:.1f}x the memory"
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        job(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
    else:
        main()
