"""The same LeNet in eager PyTorch, on data held in memory: python -m benchmarks.lenet_torch MNIST EPOCHS"""

import sys
from pathlib import Path

import torch
from torch import nn

from common.tasks import mnist


def main() -> None:
    digits = mnist.load(Path(sys.argv[1]), "train")
    layers = [nn.Conv2d(1, 6, 5, bias=False), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(6, 16, 5, bias=False), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    net = nn.Sequential(
        *layers, nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)
    )
    optimizer = torch.optim.SGD(net.parameters(), 0.01, 0.9)
    for _ in range(int(sys.argv[2])):
        for indices in torch.randperm(len(digits)).split(32):
            pixels, labels = map(torch.from_numpy, digits[indices.numpy()])
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(pixels), labels.long()).backward()
            optimizer.step()


if __name__ == "__main__":
    main()
