"""The smallest model, for programs that stand inside their test: the mean of the numbers that it has seen."""

import json
import os
import signal
import sys

sys.modules["matplotlib"] = sys.modules["tensorboard"] = None  # they take a second to import


class Mean:
    weights_file, best_file = "weights.ckpt", "best.ckpt"
    value = 0.0

    def shapes(self):
        return {"value": []}

    def capture(self):
        text = json.dumps(self.value)
        return lambda folder: (folder / self.weights_file).write_text(text)

    def restore(self, folder):
        self.load_weights(folder / self.weights_file, partial=False)

    def load_weights(self, path, partial):
        self.value = json.loads(path.read_text())

    def step(self, run, number):
        """TERMINATE_AT signals the job in that step, and DIE_AT kills it there."""
        step = f"{run.name}:{run.record.step + 1}"
        if step.endswith(f":{os.environ.get('DIE_AT')}") or step == os.environ.get("DIE_AT"):
            run.wait_until_saved()
            os.kill(os.getpid(), signal.SIGKILL)
        if step.endswith(f":{os.environ.get('TERMINATE_AT')}"):
            os.kill(os.getpid(), signal.SIGTERM)
        self.value += 0.5 * (float(number) - self.value)
        return abs(float(number) - self.value)


def train(run, numbers=(1, 2, 3, 4), data="", **metrics):
    """Each of the `metrics` lists its value in each epoch."""
    mean = Mean()
    run.resume(mean, data=data)
    for epoch in run.epochs():
        for number in run.iterate(numbers):
            run.step_done(loss=mean.step(run, number))
        run.epoch_done(**{name: values[epoch] for name, values in metrics.items()})
    return mean.value
