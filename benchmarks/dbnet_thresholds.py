"""Choose a run's post-processing on its validation split, running the network once for each image.

python -m benchmarks.dbnet_thresholds --ckpt_load_name checkpoint --output_dir output/train_dbnet_ms
"""

from __future__ import annotations

import common  # noqa: F401

# isort: split
import itertools
import sys

import numpy as np

import train_dbnet_ms as script
from common.args import parse
from common.frameworks import mindspore as backend
from common.report import describe
from common.run import Run
from common.tasks.text import boxes, scores
from config import DBNetConfig

GRID = list(itertools.product((0.3, 0.4, 0.5, 0.6), (0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8), (1.5, 2.0)))


def main() -> None:
    cfg = parse(DBNetConfig, [*sys.argv[1:], "--mode=eval"], __doc__)
    with Run(cfg, backend.setup) as run:
        net = script.DBNet(cfg)
        run.resume(backend.State(net))
        totals = np.zeros((len(GRID), 3))
        for page in run.watch(script.load_data(run, cfg)["val"]):
            chances, factor = script.text_map(cfg, net, page.pixels())
            for total, choice in zip(totals, GRID):
                found = boxes.find(chances, *choice, cfg.max_candidates, cfg.polygon)
                total += scores.count(page.regions, [polygon / factor for polygon in found])
        for choice, total in zip(GRID, totals):
            print(
                "thresh {}  box_thresh {}  unclip_ratio {} ".format(*choice), describe(scores.summary(total))
            )


if __name__ == "__main__":
    main()
