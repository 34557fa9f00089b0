"""LeNet on all of MNIST: python -m benchmarks.lenet [speed] [as-written] [accuracy] [memory]"""

from __future__ import annotations

import gzip
import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import DATA, Cost, python

MNIST = DATA / "mnist"


def ours(folder: Path, epochs: int) -> Cost:
    places = Path(tempfile.mkdtemp(dir=folder))
    flags = ["--output_dir", places / "local", "--train_url", places / "store"]
    flags += ["--val_share", "0"]  # the others train on all digits too
    return python("train_lenet_ms.py", "--data_url", MNIST, "--epoch_size", epochs, *flags)


def example(folder: Path, *flags: object) -> Cost:
    return python("-m", "benchmarks.lenet_example", folder, folder / "example", *flags)


def speed(folder: Path, parts: list[str]) -> None:
    """Three epochs, whole process. Ours runs before and after the others, since machines drift."""
    first = ours(folder, 3)
    others = {"example, graph mode": example(folder, "--graph")}
    others["eager PyTorch"] = python("-m", "benchmarks.lenet_torch", MNIST, 3)
    if "as-written" in parts:
        others["example as written"] = example(folder)
    second = ours(folder, 3)
    mean = (first.seconds + second.seconds) / 2
    print(f"ours: {first.seconds:.1f} s and {second.seconds:.1f} s, peak {first.peak_mb:.0f} MB")
    for name, cost in others.items():
        print(f"{name}: {cost.seconds:.1f} s, so ours is {cost.seconds / mean:.2f}x as fast")


def accuracy(folder: Path) -> None:
    """The default run, scored by our script and by the example's."""
    import train_lenet_ms

    began = time.monotonic()
    train_lenet_ms.main(
        [
            f"--data_url={MNIST}",
            "--val_share=0",
            f"--output_dir={folder}/local",
            f"--train_url={folder}/store",
        ]
    )
    print(f"the default run took {time.monotonic() - began:.1f} s")
    result = json.loads((folder / "store/checkpoint/result.json").read_text())
    theirs = example(folder, "--graph", "--score", folder / "store/checkpoint.ckpt").output.splitlines()[-1]
    print(f"accuracy {result['metrics']['accuracy']}; in the example's network and pipeline {theirs}")


def memory(folder: Path) -> None:
    short, long = ours(folder, 1), ours(folder, 10)
    print(f"peak memory: {short.peak_mb:.0f} MB over 1 epoch, {long.peak_mb:.0f} MB over 10")


def main() -> None:
    parts = sys.argv[1:] or ["speed", "as-written", "accuracy", "memory"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path in MNIST.glob("*.gz"):  # the example reads only raw files
            (folder / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
        if "speed" in parts:
            speed(folder, parts)
        if "memory" in parts:
            memory(folder)
        if "accuracy" in parts:
            accuracy(folder)


if __name__ == "__main__":
    main()
