"""DBNet's speed on ICDAR 2015: python -m benchmarks.dbnet [pipeline] [step]"""

from __future__ import annotations

import common  # noqa: F401

# isort: split
import resource
import statistics
import sys
from functools import partial
from unittest import mock

import cv2
import numpy as np

import train_dbnet_ms as script
from benchmarks.measure import DATA, seconds
from common.frameworks import mindspore as backend
from common.run.data.batches import stream
from config import DBNetConfig
from tasks.text import augment, data

WARP = cv2.warpAffine


def warp_whole_then_crop(
    pixels: np.ndarray, matrix: np.ndarray, size: tuple[int, int], **options: object
) -> np.ndarray:
    """The straightforward way to the same crop."""
    height, width = pixels.shape[:2]
    corners = np.array([[0, 0, 1], [width, 0, 1], [width, height, 1], [0, height, 1]]) @ matrix.T
    corners = np.vstack([corners, [0, 0], size])
    (left, top), extent = np.floor(corners.min(0)).astype(int), np.ptp(corners, axis=0).astype(int) + 1
    whole = WARP(pixels, matrix - [[0, 0, left], [0, 0, top]], extent.tolist(), borderValue=augment.GROUND)
    return whole[-top : size[1] - top, -left : size[0] - left]


def pipeline(cfg: DBNetConfig, pages: list[data.LabelledImage]) -> None:
    ours = plain = 0.0
    for index in range(200):
        ours += seconds(partial(script.make_sample, cfg, pages, index, stream(1, "sample", index)))
        with mock.patch("cv2.warpAffine", warp_whole_then_crop):
            plain += seconds(partial(script.make_sample, cfg, pages, index, stream(1, "sample", index)))
    print(f"{200 / ours:.0f} samples a second on one core, {plain / ours:.2f}x scaling the whole image first")


def step(cfg: DBNetConfig, pages: list[data.LabelledImage]) -> None:
    batch = [
        np.stack(column)
        for column in zip(*(script.make_sample(cfg, pages, i, stream(1, "", i)) for i in (0, 1)))
    ]
    backend.setup(cfg)
    net = script.DBNet(cfg)
    ours = partial(
        backend.TrainStep(script.L1BalanceCELoss(net, cfg), script.make_optimizer(cfg, net)).take,
        cfg.lr,
        *batch,
    )
    ours()
    ours()
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")

    from benchmarks.dbnet_torch import make_step

    theirs = partial(make_step(), *batch)
    theirs()
    own, other = (
        statistics.median(times) for times in zip(*((seconds(ours), seconds(theirs)) for _ in range(5)))
    )
    print(f"640x640, batch 2, median of 5: MindSpore {own:.2f} s, PyTorch {other:.2f} s: {own / other:.2f}x")


def main() -> None:
    pages = data.load(DATA / "icdar2015", ("", ""), ("", ""), 0)["train"]
    for measure in (pipeline, step):
        if measure.__name__ in (sys.argv[1:] or [measure.__name__]):
            measure(DBNetConfig(), pages)


if __name__ == "__main__":
    main()
