"""Read a pipeline in a plain loop, and in a loop under Run."""

import tempfile

import numpy as np

from common.run import Run
from common.run.machine.launch import find_launch
from common.run.machine.ranks import join
from common.settings import Settings
from tests.harness.pipelines.meaning import EPOCHS, Trace


class NoModel:
    weights_file, best_file = "weights.ckpt", "best.ckpt"

    def shapes(self):
        return {"nothing": []}

    def capture(self):
        return lambda folder: (folder / self.weights_file).write_text("")

    def restore(self, folder):
        pass


def rows_of(batch):
    """A batch is a table of rows, or its columns."""
    if isinstance(batch, (list, tuple)):
        return np.concatenate(
            [np.reshape(rows_of(column), (len(column), -1)) for column in batch], 1
        ).tolist()
    return (batch.asnumpy() if hasattr(batch, "asnumpy") else np.asarray(batch)).tolist()


def read(batches):
    return [row for batch in batches for row in rows_of(batch)]


def held_out(program):
    return [row[0] for row in read(program.validation or ())]


def plain_loop(program, batches=lambda loader: loader() if callable(loader) else loader):
    trace = Trace([], [])
    for epoch in range(EPOCHS):
        trace.epochs.append(read(batches(program.loader(epoch))))
        trace.held_out.append(held_out(program))
    return trace


def our_loop(make_program, stops=()):
    """Each job makes the program again. All but the last stop after that many more steps."""
    trace = Trace([[] for _ in range(EPOCHS)], [[] for _ in range(EPOCHS)])
    with tempfile.TemporaryDirectory() as folder:
        for stop in (*stops, 0):
            program = make_program()
            cfg = Settings(output_dir=folder, epoch_size=EPOCHS, stop_after_steps=stop)
            with Run(cfg, lambda cfg: join(find_launch(cfg), cfg, "CPU")) as run:
                run.resume(NoModel())
                for epoch in run.epochs():
                    for batch in run.iterate(program.loader(epoch)):
                        trace.epochs[epoch].extend(rows_of(batch))
                        run.step_done()
                    trace.held_out[epoch] = held_out(program)
                    run.epoch_done()
    return trace
