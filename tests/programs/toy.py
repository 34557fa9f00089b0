"""A linear model in NumPy. It starts in a moment, so the core's many cases can run as real commands.

A test that needs another loop writes its own around `Toy`.
"""

import ctypes
import json
import os
import sys
import time
from dataclasses import dataclass
from typing import Literal

import numpy as np

from common.args import parse
from common.errors import NonFiniteError
from common.run import Run, state
from common.run.machine.launch import find_launch
from common.run.machine.ranks import join
from common.settings import Settings, setting


@dataclass
class ToyConfig(Settings):
    SAMPLE_PRESET = {"noise": 0.2}

    epoch_size: int = 3
    batch_size: int = 4
    noise: float = setting(0.1, "added to each error", modes=("train", "check"))
    width: int = setting(3, "inputs", "model")
    num_workers: int = setting(0, "unused", "free")
    # What the tests steer:
    pause: float = setting(0.0, "seconds a step", "local")
    die_at: int = setting(0, "SIGKILL before this step, once what was saved is uploaded", "local")
    signal_at: int = setting(0, "SIGTERM in this step", "local")
    val_losses: tuple[float, ...] = setting((), "reported instead of the real ones", "local")
    poison_at: int = setting(0, "make the momentum infinite at this step", "local")
    infinite_after: int = setting(0, "report an infinite val_loss after this epoch", "local")
    ballast_kb: int = setting(0, "extra size of a checkpoint", "local")
    hang_at: int = setting(0, "never return from this step", "local")
    hang_in: Literal["sleep", "native code"] = setting("sleep", "where it hangs", "local")
    evaluation_pause: float = setting(0.0, "seconds an evaluation", "local")
    samples: tuple[int, ...] = setting((), "how many of the samples each epoch uses", "local")
    note: str = setting("", "a file of the user's own to append to", "local")


class Toy:
    weights_file = "weights.ckpt"
    best_file = "best.ckpt"

    def __init__(self, run, cfg=None, seed=0):
        self.run, self.cfg = run, cfg or run.cfg
        self.x = np.random.default_rng(seed).normal(size=(40, self.cfg.width))
        self.y = self.x.sum(1)
        self.w, self.velocity = np.zeros(self.cfg.width), np.zeros(self.cfg.width)
        self.seen = []
        self.ballast = np.zeros(1024 * self.cfg.ballast_kb, np.uint8)

    def train(self):
        run, cfg = self.run, self.cfg
        for epoch in run.epochs():
            for indices in run.batches(cfg.samples[epoch] if cfg.samples else len(self.x)):
                run.step_done(loss=self.step(indices))
            run.epoch_done(val_loss=self.evaluate())

    def step(self, indices, noise=None):
        run, cfg, number = self.run, self.cfg, self.run.record.step + 1
        if number == cfg.die_at:
            run.wait_until_saved()
            os.kill(os.getpid(), 9)
        if number == cfg.signal_at:
            os.kill(os.getpid(), 15)
        if number == cfg.hang_at:
            hang(cfg.hang_in)
        time.sleep(cfg.pause)
        noise = run.random("noise").normal() if noise is None else noise
        error = self.x[indices] @ self.w - self.y[indices] + cfg.noise * noise
        self.velocity = 0.9 * self.velocity + error @ self.x[indices] / len(indices)
        self.lr = cfg.lr * (1 - run.fraction())
        self.w = self.w - self.lr * self.velocity
        self.seen += indices.tolist()
        if number == cfg.poison_at:
            self.velocity[0] = np.inf
        return np.mean(error**2)

    def evaluate(self):
        run, cfg, epoch = self.run, self.cfg, self.run.record.epoch
        if cfg.evaluation_pause:
            print("evaluating", flush=True)
            time.sleep(cfg.evaluation_pause)
        if cfg.note:
            (run.output_dir / cfg.note).parent.mkdir(parents=True, exist_ok=True)
            with (run.output_dir / cfg.note).open("a") as file:
                file.write(f"{epoch}\n")
        if epoch + 1 == cfg.infinite_after:
            return np.inf
        return cfg.val_losses[epoch] if cfg.val_losses else self.error()

    def error(self):
        return np.mean((self.x @ self.w - self.y) ** 2)

    def shapes(self):
        return {"w": list(self.w.shape)}

    def learning_rate(self):
        return self.lr

    def capture(self):
        weights = {"w": self.w.tolist()}
        rest = {"velocity": self.velocity.tolist(), "seen": list(self.seen)}

        def write(folder):
            if not np.isfinite(rest["velocity"]).all():
                raise NonFiniteError("velocity")
            (folder / "weights.ckpt").write_text(json.dumps(weights))
            (folder / "rest.json").write_text(json.dumps(rest))
            if len(self.ballast):
                (folder / "ballast").write_bytes(self.ballast.tobytes())

        return write

    def restore(self, folder):
        self.load_weights(folder / "weights.ckpt", partial=False)
        rest = json.loads((folder / "rest.json").read_text())
        self.velocity, self.seen = np.array(rest["velocity"]), rest["seen"]

    def load_weights(self, path, partial):
        found = json.loads(path.read_text())
        state.fitting(path, self.shapes(), {name: [len(values)] for name, values in found.items()}, partial)
        self.w = np.array(found["w"])


def hang(place):
    print("hanging", flush=True)
    if place == "sleep":
        time.sleep(3600)
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):  # a deadlock, in which no signal handler can run
        ctypes.CDLL(None).pthread_mutex_lock(mutex)


def settings(argv=None):
    if "TOY_PLOTS" not in os.environ:
        sys.modules["matplotlib"] = sys.modules["tensorboard"] = None  # they take a second to import
    return parse(ToyConfig, argv)


def setup(cfg):
    return join(find_launch(cfg), cfg, "CPU")


def main(argv=None):
    with Run(settings(argv), setup) as run:
        folder = run.data_dir
        toy = Toy(run, seed=int(min(folder.rglob("seed")).read_text()) if folder else 0)
        run.resume(toy)
        if run.cfg.mode == "eval":
            run.report({"val_loss": toy.error()})
        else:
            toy.train()


if __name__ == "__main__":
    main()
