"""How soon a restart on an empty machine takes its first step.

python -m benchmarks.restart                      with 100 images, and with 10,000
python -m benchmarks.restart --large [MEGABYTES]  with a 2 GB state in a bucket of SeaweedFS
"""

from __future__ import annotations

import os
import runpy
import shutil
import statistics
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks import long_job
from benchmarks.measure import DATA, python, run, seconds
from benchmarks.seaweed import seaweed
from common import files
from common.run import Run
from common.storage import inputs, open_store

COUNTS = (100, 10_000)
REPEATS = 3
FLAGS = "--imagenet false --batch_size 2 --crop_size 64 --num_workers 0 --epoch_size 1"


def camvid(folder: Path, count: int) -> None:
    originals = sorted((DATA / "camvid/train").iterdir())
    for number in range(count):
        image = originals[number % len(originals)]
        files.copy(image, folder / f"images/{number}.jpg")
        files.copy(DATA / f"camvid/trainannot/{image.stem}.png", folder / f"masks/{number}.png")


def icdar(folder: Path, count: int) -> None:
    originals = sorted((DATA / "icdar2015/ch4_training_images").iterdir())
    for number in range(count):
        image = originals[number % len(originals)]
        truth = DATA / f"icdar2015/ch4_training_localization_transcription_gt/gt_{image.stem}.txt"
        files.copy(image, folder / f"images/{number}.jpg")
        files.copy(truth, folder / f"gts/gt_{number}.txt")


def run_until_first_step(argv: list[str]) -> None:
    def leave(*_: Any, **__: Any) -> None:
        os._exit(0)

    Run.step_done = leave  # type: ignore[method-assign]
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


def measure(script: str, work: Path) -> tuple[float, float, float]:
    """The seconds to the first step of a first start and of a restart, and those to fingerprint the data."""
    command = [script, *FLAGS.split(), "--data_url", work / "data", "--train_url", work / "store"]
    command += ["--output_dir", work / "disk"]
    first = python("-m", "benchmarks.restart", *command).seconds
    python(*command, "--stop_after_steps", 1)
    restarts, listings = [], []
    for _ in range(REPEATS):
        shutil.rmtree(work / "disk")
        restarts.append(python("-m", "benchmarks.restart", *command).seconds)
        listings.append(python("-m", "benchmarks.restart", "--fingerprint", work / "data").output)
    return first, statistics.median(restarts), statistics.median(map(float, listings))


def large_state(megabytes: int = 2000) -> None:
    """Ours against boto3's download_file and torch.load, in turns, so that both meet the same machine."""
    with tempfile.TemporaryDirectory() as work, seaweed(Path(work)) as url:
        folder, destination = Path(work, "job"), f"--train_url={url}"
        folder.mkdir()
        run(*long_job.command("ours", folder, megabytes, destination, "--stop_after_steps=1"))
        stored = {key: entry.size for key, entry in open_store(url).list().items() if "/checkpoints/" in key}
        prefix, size, peak = min(stored).rpartition("/")[0] + "/", sum(stored.values()), 0

        def note_disk_use() -> None:
            nonlocal peak
            with suppress(OSError):
                peak = max(peak, sum(path.lstat().st_size for path in folder.rglob("*")))

        os.sync()
        ratios = []
        for _ in range(REPEATS):
            plain = long_job.live("plain", folder, megabytes, "benchmark", prefix).seconds_to_first_step
            ours = long_job.live("ours", folder, megabytes, destination, watch=note_disk_use)
            assert min(ours.steps) == 2, "it did not resume"
            ratios.append(ours.seconds_to_first_step / plain)
            print(
                f"ours {ours.seconds_to_first_step:.1f} s, imports and a plain download and load {plain:.1f} s"
            )
    print(f"{size / 1e9:.1f} GB: {statistics.median(ratios):.2f} times as long (aim: 1.3)")
    print(f"at most {peak / size:.2f} times that size on the disk (aim: 1.2)")


def main() -> None:
    for script, write_data in (("train_torch_seg.py", camvid), ("train_dbnet_ms.py", icdar)):
        restarts = []
        for count in COUNTS:
            with tempfile.TemporaryDirectory() as work:
                write_data(Path(work, "data"), count)
                first, restart, listing = measure(script, Path(work))
            restarts.append(restart)
            print(
                f"{script}, {count} images: first start {first:.1f} s, restart {restart:.1f} s, "
                f"of which listing and fingerprinting {listing:.1f} s"
            )
        print(f"  without that, {(restarts[1] - listing) / restarts[0]:.2f} times as long (aim: 1.5)")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--fingerprint"]:  # in a new process, which remembers no file
        print(seconds(lambda: inputs.fingerprint(files.visible_files(Path(sys.argv[2])))))
    elif sys.argv[1:2] == ["--large"]:
        large_state(*map(int, sys.argv[2:]))
    elif sys.argv[1:]:
        run_until_first_step(sys.argv[1:])
    else:
        main()
