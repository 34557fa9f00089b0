"""LeNet-5 on MNIST, in MindSpore.

Kill it at any moment and run the same command again: it ends with exactly the same model.

    python train_lenet_ms.py --ckpt_save_name prev
    python train_lenet_ms.py --ckpt_load_name prev
    python train_lenet_ms.py --ckpt_load_name prev --mode predict --input digit.png

For a new model, edit the Network and Loss sections. For new data, edit the Data section.
The settings are in LeNetConfig, in config.py. The manual's page is docs/lenet.md.
"""

from __future__ import annotations

# This import comes first: it sets environment variables that keep the framework's own log quiet.
import common  # noqa: F401

# isort: split
import json
from collections.abc import Sequence

import mindspore as ms
import numpy as np
from mindspore import nn

from common import files
from common.args import parse
from common.frameworks import mindspore as backend
from common.report import log
from common.run import Run
from common.tasks import images, mnist, splits
from common.tasks.scan import Scan
from config import LeNetConfig

EVAL_BATCH = 500

# ---- Data ----


def load_data(run: Run, cfg: LeNetConfig, scan: Scan) -> tuple[mnist.Digits, mnist.Digits]:
    """The digits to train on, and those to validate on: pixels of (count, 32, 32), and their labels."""
    folder = run.data_dir or mnist.SAMPLE  # `data_dir` is --data_url as a local folder
    digits = mnist.load(folder, "train", scan)
    if not cfg.val_share:
        return digits, mnist.load(folder, "t10k", scan)
    if digits.is_sorted():
        scan.doubt(f"the training digits in {folder} are sorted, and the last are held out: shuffle them.")
    return digits.split_off(cfg.val_share)


def check(run: Run, cfg: LeNetConfig, scan: Scan) -> None:
    """For --mode check: count the digits, and draw some with their labels."""
    train_set, val_set = load_data(run, cfg, scan)
    log.info(f"Digits: {len(train_set)} train, {len(val_set)} val.")
    counts = np.bincount(train_set.labels, minlength=10)
    splits.log_shares(list("0123456789"), counts.tolist(), "digits")
    path = run.output_dir / f"{run.name}-check.png"
    images.save(mnist.sheet(train_set, train_set.labels), path)
    scan.conclude(path)


# ---- Network ----


class LeNet5(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 6, 5, pad_mode="valid")
        self.conv2 = nn.Conv2d(6, 16, 5, pad_mode="valid")
        self.fc1 = nn.Dense(16 * 5 * 5, 120, weight_init="he_normal", bias_init="zeros")
        self.fc2 = nn.Dense(120, 84, weight_init="he_normal", bias_init="zeros")
        self.fc3 = nn.Dense(84, 10, weight_init="he_normal", bias_init="zeros")
        self.relu = nn.ReLU()
        self.pool = nn.MaxPool2d(kernel_size=2, stride=2)
        self.flatten = nn.Flatten()

    def construct(self, x: ms.Tensor) -> ms.Tensor:  # (batch, 1, 32, 32)
        x = self.pool(self.relu(self.conv1(x)))  # (batch, 6, 14, 14)
        x = self.pool(self.relu(self.conv2(x)))  # (batch, 16, 5, 5)
        x = self.flatten(x)  # (batch, 400)
        x = self.relu(self.fc1(x))  # (batch, 120)
        x = self.relu(self.fc2(x))  # (batch, 84)
        return self.fc3(x)  # (batch, 10): a logit for each digit


# ---- Loss ----


def make_loss(cfg: LeNetConfig) -> nn.Cell:
    if cfg.label_smoothing:
        return nn.CrossEntropyLoss(label_smoothing=cfg.label_smoothing)
    return nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")


# ---- Training ----


def learning_rate(cfg: LeNetConfig, fraction: float) -> float:
    """Constant at first, then linear decay to zero. `fraction` is the share of the training that is done."""
    if fraction <= cfg.hold:
        return cfg.lr
    return cfg.lr * (1 - fraction) / (1 - cfg.hold)


def train(run: Run, cfg: LeNetConfig, net: nn.Cell) -> None:
    train_set, val_set = load_data(run, cfg, Scan(cfg))
    optimizer = nn.Momentum(net.trainable_params(), cfg.lr, cfg.momentum)
    loss_scale = backend.loss_scale_if(cfg.mix_precision and backend.device() == "Ascend")  # or None

    # State lists everything that training changes. `resume` restores it, if there is a checkpoint.
    state = backend.State(net, optimizer, loss_scale)
    run.resume(state, data=train_set.fingerprint() + val_set.fingerprint())

    # This one call holds the tricks that make a small network train fast.
    train_steps = backend.FastTrainSteps(net, make_loss(cfg), optimizer, loss_scale)

    for epoch in run.epochs():
        distortions = mnist.random_distortions(len(train_set), cfg.distortion, seed=[cfg.seed, epoch])
        for indices in run.blocks(len(train_set), cfg.steps_per_call):  # (steps, batch)
            pixels, labels = train_set[indices]  # (steps, batch, 1, 32, 32) and (steps, batch)
            if cfg.distortion:
                pixels = mnist.distort(pixels, distortions[indices])
            learning_rates = [learning_rate(cfg, run.fraction(ahead)) for ahead in range(len(indices))]
            losses = train_steps.take(pixels, labels, learning_rates)
            run.step_done(loss=losses)  # this may save a checkpoint
        metrics = evaluate(run, net, val_set)
        run.epoch_done(**metrics)  # this saves a checkpoint

    if run.group.rank == 0:
        predicted = classify(run, net, val_set.pixels[:2000]).argmax(axis=1)
        images.save(mnist.sheet(val_set, predicted), run.output_dir / run.name / "predictions.png")


# ---- Evaluation ----


def digits_to_score(run: Run, cfg: LeNetConfig) -> mnist.Digits:
    """For --mode eval: the test digits, or with --split val those that chose the best epoch."""
    if cfg.split == "val" and "split" in cfg.given:
        log.info("Scoring the validation digits.")
        return load_data(run, cfg, Scan(cfg))[1]
    return mnist.load_to_score(run.data_dir or mnist.SAMPLE, Scan(cfg))


def classify(run: Run, net: nn.Cell, pixels: np.ndarray) -> np.ndarray:
    """The logits of each image, as (count, 10)."""
    net.set_train(False)
    logits = []
    for start in run.watch(range(0, len(pixels), EVAL_BATCH)):
        batch = mnist.normalise(pixels[start : start + EVAL_BATCH])  # (batch, 1, 32, 32)
        logits.append(net(ms.Tensor(batch)).asnumpy())
    return np.concatenate(logits)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def evaluate(run: Run, net: nn.Cell, digits: mnist.Digits) -> dict[str, float]:
    """The first metric, accuracy, chooses the best epoch."""
    logits = classify(run, net, digits.pixels)
    is_right = logits.argmax(axis=1) == digits.labels
    losses = -log_softmax(logits)[np.arange(len(digits)), digits.labels]
    return {"accuracy": is_right.mean(), "val_loss": losses.mean()}


# ---- Prediction ----


def predict(run: Run, net: nn.Cell) -> None:
    pictures = mnist.from_pictures(run.input, Scan(run.cfg))  # by file name, each (32, 32)
    logits = classify(run, net, np.stack(list(pictures.values())))
    answers = {}
    for name, probs in zip(pictures, np.exp(log_softmax(logits))):
        digit = int(probs.argmax())
        confidence = float(probs.max())
        log.info(f"{name}: {digit} ({confidence:.1%})")
        answers[name] = {"digit": digit, "confidence": confidence}
    files.write(run.output_dir / f"{run.name}-predictions.json", json.dumps(answers, indent=2).encode())


# ---- Export ----


def export(run: Run, net: nn.Cell) -> None:
    example = np.zeros((1, 1, 32, 32), np.float32)
    backend.export(net, example, run.output_dir / f"{run.name}.mindir")


# ---- Main ----


def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse(LeNetConfig, argv, __doc__)
    # Run finds the newest checkpoint, fills in the settings that are inherited, and uploads the results.
    with Run(cfg, backend.setup) as run:
        if cfg.mode == "check":
            check(run, cfg, Scan(cfg))
            return

        ms.set_seed(cfg.seed)
        net = LeNet5()
        if cfg.mode == "train":
            train(run, cfg, net)
            return

        run.resume(backend.State(net))  # loads the best weights
        if cfg.mode == "eval":
            run.report(evaluate(run, net, digits_to_score(run, cfg)))
        elif cfg.mode == "predict":
            predict(run, net)
        else:
            export(run, net)


if __name__ == "__main__":
    main()
