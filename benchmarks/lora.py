"""The LoRA example under the stock Trainer and under ours, with the same saves: python -m benchmarks.lora

The two take turns in one process. Times are the processor's, over all threads, so that other programs do not count.
Ours includes opening the run, the upload to a folder and the curves.
"""

from __future__ import annotations

import argparse
import importlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from common.frameworks.huggingface import Resumable
from common.run import Run
from common.settings import Settings

train_hf_lora = importlib.import_module("examples.train_hf_lora")


def train(is_ours: bool, folder: Path) -> tuple[float, int, list[torch.Tensor]]:
    """The time, the size of the last checkpoint and the trained weights."""
    args = train_hf_lora.parse_flags()
    trainer = train_hf_lora.make_trainer(args)
    trainer.args.output_dir, trainer.args.save_steps = str(folder / "disk"), args.eval_steps

    def ours() -> None:
        places = {"output_dir": str(folder / "disk"), "train_url": str(folder / "safe")}
        with Run(Settings(**places, save_every_seconds=0)) as run:  # type: ignore[arg-type]
            Resumable(run, trainer).train()

    began = time.process_time()
    (ours if is_ours else trainer.train)()
    seconds = time.process_time() - began
    last = max(folder.glob("safe/*/checkpoints/*" if is_ours else f"disk/checkpoint-{args.steps}"))
    size = sum(path.stat().st_size for path in last.rglob("*") if path.is_file())
    return seconds, size, [each.detach() for each in trainer.model.parameters() if each.requires_grad]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the example.")
    parser.add_argument("--pairs", type=int, default=5)
    args, sys.argv[1:] = parser.parse_known_args()
    ratios = []
    for pair in range(args.pairs):
        found = {}
        for is_ours in (False, True) if pair % 2 else (True, False):
            with tempfile.TemporaryDirectory() as folder:
                found[is_ours] = train(is_ours, Path(folder))
        (our_time, our_size, our_weights), (stock_time, size, weights) = found[True], found[False]
        ratios.append(our_time / stock_time)
        is_same = all(map(torch.equal, our_weights, weights))
        print(f"Pair {pair + 1}: {our_time:.1f} s against {stock_time:.1f} s. The same bits: {is_same}.")
    print(f"A checkpoint: {our_size / 1e6:.2f} MB against {size / 1e6:.2f} MB, {our_size / size:.3f} times.")
    print(f"The time: {statistics.median(ratios):.3f} times, from {min(ratios):.3f} to {max(ratios):.3f}.")


if __name__ == "__main__":
    main()
