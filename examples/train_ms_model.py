"""LeNet-5 as Qizhi's own example trains it: nn.Conv2d, MnistDataset and Model.train.

The lines that end in "# new" make it resumable. Copy it beside common/.

python train_ms_model.py
python train_ms_model.py --data_url MnistDataset_mindspore --train_url obs://bucket/lenet

--data_url holds train/ and test/, each with MNIST's unpacked files. Without it, 5,000 digits are used.
"""

from __future__ import annotations

import gzip
from pathlib import Path

import mindspore as ms
import mindspore.dataset as ds
import numpy as np
from mindspore import nn
from mindspore.dataset import transforms, vision
from mindspore.train import LossMonitor, Model

from common.frameworks.mindspore import Resumable, setup  # new
from common.run import Run  # new
from common.tasks import mnist


class LeNet5(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 6, 5, pad_mode="valid")
        self.conv2 = nn.Conv2d(6, 16, 5, pad_mode="valid")
        self.fc1 = nn.Dense(16 * 5 * 5, 120)
        self.fc2 = nn.Dense(120, 84)
        self.fc3 = nn.Dense(84, 10)
        self.relu = nn.ReLU()
        self.pool = nn.MaxPool2d(2, 2)
        self.flatten = nn.Flatten()
        self.dropout = nn.Dropout(p=0.1)

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        x = self.pool(self.relu(self.conv1(x)))  # (batch, 6, 14, 14)
        x = self.pool(self.relu(self.conv2(x)))  # (batch, 16, 5, 5)
        x = self.relu(self.fc1(self.flatten(x)))
        x = self.relu(self.fc2(self.dropout(x)))
        return self.fc3(x)


def unpack_sample(folder: Path) -> Path:
    """The built-in digits, laid out as the platform's data set is."""
    for path in mnist.SAMPLE.glob("*.gz"):
        split = folder / ("train" if path.name.startswith("train") else "test")
        split.mkdir(exist_ok=True)
        (split / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    return folder


def make_dataset(folder: Path, batch_size: int, is_training: bool) -> ds.Dataset:
    steps = [vision.Resize((32, 32))]
    if is_training:
        steps.append(vision.RandomCrop(32, padding=2))
    steps += [vision.Rescale(1 / 255, 0), vision.Normalize([0.1307], [0.3081]), vision.HWC2CHW()]
    dataset = ds.MnistDataset(str(folder), shuffle=is_training, num_parallel_workers=1)
    dataset = dataset.map(steps, "image", num_parallel_workers=1)
    dataset = dataset.map(transforms.TypeCast(ms.int32), "label", num_parallel_workers=1)
    return dataset.batch(batch_size, drop_remainder=is_training, num_parallel_workers=1)


def main() -> None:
    with Run(setup=setup, monitor="loss", epoch_size=3, lr=0.03) as run:  # new
        cfg = run.cfg  # new
        folder = run.data_dir or unpack_sample(run.scratch)  # new
        train_set = make_dataset(next(folder.rglob("train")), cfg.batch_size, is_training=True)
        test_set = make_dataset(next(folder.rglob("test")), cfg.batch_size, is_training=False)

        ms.set_seed(cfg.seed)
        net = LeNet5()
        steps = cfg.epoch_size * train_set.get_dataset_size()
        learning_rates = np.linspace(cfg.lr, 0, steps, endpoint=False).tolist()
        optimizer = nn.Momentum(net.trainable_params(), learning_rates, 0.9)
        loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
        model = Model(net, loss, optimizer, metrics={"accuracy"})

        resumable = Resumable(run, net, optimizer, evaluate=lambda: model.eval(test_set))  # new
        batches = resumable.batches(train_set)  # new
        model.train(train_dataset=batches, callbacks=[LossMonitor(100), resumable], **resumable.epochs)  # new


if __name__ == "__main__":
    main()
