"""The task, and the witness that kills it and notes what it trained on.

A trainer's arguments: FOLDER WAY DIE_AT WIDTH.
"""

from __future__ import annotations

import hashlib
import json
import os
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from common.settings import Settings

SAMPLES, BATCH, SAVE_EVERY = 48, 8, 2
VAL_LOSSES = (0.5, 0.3, 0.4, 0.45)  # scripted, so that the second epoch is the best
EPOCHS = len(VAL_LOSSES)
X = np.random.default_rng(0).normal(size=(SAMPLES, 8)).astype(np.float32)
Y = X.sum(1, keepdims=True)


class Witness:
    def __init__(self) -> None:
        self.folder, self.way = Path(sys.argv[1]), sys.argv[2]
        self.die_at, self.width = map(int, sys.argv[3:5])
        self.saves = self.folder / "saves"
        self.saves.mkdir(parents=True, exist_ok=True)

    def settings(self) -> Settings:
        return Settings(
            output_dir=str(self.saves), epoch_size=EPOCHS, batch_size=BATCH, save_every_steps=SAVE_EVERY
        )

    def step(self, number: int, ids: Iterable[Any]) -> None:
        """Call this after optimizer step `number`, before anything saves it."""
        began = time.monotonic()
        time.sleep(1.5 if self.width > 1000 else 0.05)  # as a real step would, it lets a background save end
        self.note(step=int(number), ids=[int(each) for each in ids], began=began, ended=time.monotonic())
        if number == self.die_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def weights(self, title: str, arrays: Iterable[Any]) -> None:
        if self.width < 1000:
            self.note(
                **{title: hashlib.sha256(b"".join(np.asarray(a).tobytes() for a in arrays)).hexdigest()}
            )

    def note(self, **facts: Any) -> None:
        with (self.folder / "trace.jsonl").open("a") as file:
            file.write(json.dumps(facts) + "\n")
