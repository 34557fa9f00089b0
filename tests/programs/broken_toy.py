"""The toy with one of the faults that the checker must find. FAULT names it."""

import os

import numpy as np

from common.run import Run
from tests.programs.toy import Toy, settings, setup

FAULT = os.environ["FAULT"]
own = np.random.default_rng(None if FAULT == "unseeded order" else 1)

with Run(settings(), setup) as run:
    toy = Toy(run)
    run.resume(toy)
    if FAULT == "lost momentum":
        toy.velocity = 0 * toy.velocity
    for _ in run.epochs():
        decay = 1.0
        for indices in (
            run.iterate(own.permutation(40).reshape(10, 4)) if "order" in FAULT else run.batches(40)
        ):
            loss = toy.step(indices, own.normal() if FAULT == "own noise" else None)
            if FAULT == "decay inside an epoch":
                decay *= 0.9
                toy.w = decay * toy.w
            run.step_done(loss=loss)
        run.epoch_done(val_loss=toy.evaluate())
