"""The baseline: the usual LeNet recipe, with MindSpore's own data pipeline, Model.train and callbacks.

python -m benchmarks.lenet_example RAW_MNIST_FOLDER OUTPUT_FOLDER --epochs 3 --graph
"""

from __future__ import annotations

import argparse
from typing import Any

import mindspore as ms
from mindspore import dataset, nn, train
from mindspore.common.initializer import Normal
from mindspore.dataset import transforms, vision

from common.frameworks.mindspore.cpu import cap_onednn


class ExampleLeNet(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 6, 5, pad_mode="valid")
        self.conv2 = nn.Conv2d(6, 16, 5, pad_mode="valid")
        self.fc1 = nn.Dense(400, 120, weight_init=Normal(0.02))
        self.fc2 = nn.Dense(120, 84, weight_init=Normal(0.02))
        self.fc3 = nn.Dense(84, 10, weight_init=Normal(0.02))
        self.relu, self.pool, self.flatten = nn.ReLU(), nn.MaxPool2d(2, 2), nn.Flatten()

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        x = self.pool(self.relu(self.conv1(x)))
        x = self.pool(self.relu(self.conv2(x)))
        return self.fc3(self.relu(self.fc2(self.relu(self.fc1(self.flatten(x))))))


def pipeline(folder: str, usage: str) -> Any:
    digits = dataset.MnistDataset(folder, usage, shuffle=usage == "train")
    digits = digits.map(transforms.TypeCast(ms.int32), "label")
    digits = digits.map(vision.Resize((32, 32)), "image")
    digits = digits.map(vision.Rescale(1 / 255, 0), "image")
    digits = digits.map(vision.Rescale(1 / 0.3081, -0.1307 / 0.3081), "image")
    digits = digits.map(vision.HWC2CHW(), "image")
    return digits.shuffle(10000).batch(32, drop_remainder=True) if usage == "train" else digits.batch(500)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("output")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--graph", action="store_true")
    parser.add_argument("--score", help="print this .ckpt file's test accuracy instead of training")
    args = parser.parse_args()
    cap_onednn()  # as in our script, or on some processors this would measure only that
    if args.graph:
        ms.set_context(mode=ms.GRAPH_MODE)
    net = ExampleLeNet()
    loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
    model = train.Model(net, loss, nn.Momentum(net.trainable_params(), 0.01, 0.9), metrics={"accuracy"})
    if args.score:
        assert not ms.load_param_into_net(net, ms.load_checkpoint(args.score))[0]
        print(model.eval(pipeline(args.data, "test"))["accuracy"])
        return
    digits = pipeline(args.data, "train")
    every_epoch = train.CheckpointConfig(digits.get_dataset_size(), keep_checkpoint_max=10)
    saving = train.ModelCheckpoint("checkpoint", args.output, every_epoch)
    model.train(args.epochs, digits, callbacks=[train.TimeMonitor(), saving, train.LossMonitor()])


if __name__ == "__main__":
    main()
