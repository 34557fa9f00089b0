"""LeNet-5 on MNIST, in MindSpore. Kill it anywhere: the same command continues exactly.

python train_lenet_ms.py --ckpt_save_name prev
python train_lenet_ms.py --ckpt_load_name prev
python train_lenet_ms.py --ckpt_load_name prev --mode predict --input digit.png
"""

from __future__ import annotations

import common  # noqa: F401

# isort: split
import json
from collections.abc import Sequence

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from common import files
from common.args import parse
from common.frameworks import mindspore as backend
from common.frameworks.mindspore_layers import ConvPool
from common.report import log
from common.run import Run
from common.tasks import images, mnist, splits
from common.tasks.scan import Scan
from config import LeNetConfig

EVAL_BATCH = 500


class LeNet5(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = ConvPool(1, 6, 5)
        self.conv2 = ConvPool(6, 16, 5)
        self.fc1 = nn.Dense(16 * 5 * 5, 120, weight_init="he_normal", bias_init="zeros")
        self.fc2 = nn.Dense(120, 84, weight_init="he_normal", bias_init="zeros")
        self.fc3 = nn.Dense(84, 10, weight_init="he_normal", bias_init="zeros")

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        x = ops.relu(self.conv1(x))
        x = ops.relu(self.conv2(x))
        x = ops.relu(self.fc1(x.reshape(x.shape[0], -1)))
        x = ops.relu(self.fc2(x))
        return self.fc3(x)


class TrainSteps(nn.Cell):
    """One optimizer step for each batch in a block. A call into a graph costs as much as a step."""

    def __init__(self, net: nn.Cell, optimizer: nn.Optimizer, loss_scale: backend.LossScale | None) -> None:
        super().__init__(auto_prefix=False)
        loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
        self.step = backend.one_step(nn.WithLossCell(net, loss), optimizer, loss_scale)
        self.rate = optimizer.learning_rate

    def construct(self, pixels: ms.Tensor, labels: ms.Tensor, rates: ms.Tensor) -> ms.Tensor:
        losses = []
        for x, y, rate in zip(ops.unstack(pixels), ops.unstack(labels), ops.unstack(rates)):
            ops.assign(self.rate, rate)
            losses.append(self.step(x, y))
        return ops.stack(losses)


def learning_rate(cfg: LeNetConfig, fraction: float) -> float:
    """Held at first, then falling in a line to zero."""
    return cfg.lr if fraction <= cfg.hold else cfg.lr * (1 - fraction) / (1 - cfg.hold)


def classify(run: Run, net: nn.Cell, pixels: np.ndarray) -> np.ndarray:
    """Each image's ten logits."""
    net.set_train(False)
    batches = np.split(pixels, range(EVAL_BATCH, len(pixels), EVAL_BATCH))
    return np.concatenate([net(ms.Tensor(mnist.normalise(batch))).asnumpy() for batch in run.watch(batches)])


def evaluate(run: Run, net: nn.Cell, digits: mnist.Digits) -> dict[str, float]:
    logits = classify(run, net, digits.pixels)
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(digits)), digits.labels]
    return {"accuracy": np.mean(logits.argmax(1) == digits.labels), "val_loss": losses.mean()}


def load_data(run: Run, scan: Scan) -> tuple[mnist.Digits, mnist.Digits]:
    folder = run.data_dir or mnist.SAMPLE
    return mnist.load(folder, "train", scan), mnist.load(folder, "t10k", scan)


def train(run: Run, cfg: LeNetConfig, net: nn.Cell) -> None:
    digits, test = load_data(run, Scan(cfg))
    optimizer = nn.Momentum(net.trainable_params(), cfg.lr, cfg.momentum)
    loss_scale = backend.loss_scale_if(backend.device() == "Ascend")
    run.resume(backend.State(net, optimizer, loss_scale), data=digits.fingerprint() + test.fingerprint())
    net = backend.with_precision(net, loss_scale)
    steps = TrainSteps(net, optimizer, loss_scale)

    for _ in run.epochs():
        steps.set_train()
        for block in run.blocks(len(digits), cfg.steps_per_call):
            rates = [learning_rate(cfg, run.fraction(ahead)) for ahead in range(len(block))]
            losses = steps(*map(ms.Tensor, (*digits[block], np.array(rates, np.float32))))
            run.step_done(loss=losses.asnumpy())
        run.epoch_done(**evaluate(run, net, test))

    if run.group.rank == 0:
        predicted = classify(run, net, test.pixels[:2000]).argmax(1)
        images.save(mnist.sheet(test, predicted), run.output_dir / run.name / "predictions.png")


def check(run: Run, scan: Scan) -> None:
    digits, test = load_data(run, scan)
    log.info(f"Digits: {len(digits)} train, {len(test)} test.")
    splits.log_shares(list("0123456789"), np.bincount(digits.labels, minlength=10).tolist(), "digits")
    sheet = run.output_dir / f"{run.name}-check.png"
    images.save(mnist.sheet(digits, digits.labels), sheet)
    scan.conclude(sheet)


def predict(run: Run, net: nn.Cell) -> None:
    pictures = mnist.from_pictures(run.input, Scan(run.cfg))
    logits = classify(run, net, np.stack(list(pictures.values())))
    confidences = np.exp(logits.max(1) - np.logaddexp.reduce(logits, axis=1))
    answers = {}
    for name, digit, confidence in zip(pictures, logits.argmax(1).tolist(), confidences.tolist()):
        log.info(f"{name}: {digit} ({confidence:.1%})")
        answers[name] = {"digit": digit, "confidence": confidence}
    files.write(run.output_dir / f"{run.name}-predictions.json", json.dumps(answers, indent=2).encode())


def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse(LeNetConfig, argv, __doc__)
    with Run(cfg, backend.setup) as run:
        if cfg.mode == "check":
            check(run, Scan(cfg))
            return
        ms.set_seed(cfg.seed)
        net = LeNet5()
        if cfg.mode == "train":
            train(run, cfg, net)
            return
        run.resume(backend.State(net))
        if cfg.mode == "eval":
            run.report(evaluate(run, net, mnist.load_to_score(run.data_dir or mnist.SAMPLE, Scan(cfg))))
        elif cfg.mode == "predict":
            predict(run, net)
        else:
            backend.export(net, np.zeros((1, 1, 32, 32), np.float32), run.output_dir / f"{run.name}.mindir")


if __name__ == "__main__":
    main()
