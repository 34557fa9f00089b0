"""The network and loss of train_dbnet_ms.py in eager PyTorch, as a yardstick."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from train_torch_seg import ResNet18


def head() -> nn.Module:
    layers = [nn.Conv2d(256, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True)]
    layers += [nn.ConvTranspose2d(64, 64, 2, 2, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.ConvTranspose2d(64, 1, 2, 2))


class DBNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone, self.text, self.threshold = ResNet18(), head(), head()
        self.lateral = nn.ModuleList(nn.Conv2d(64 << level, 256, 1, bias=False) for level in range(4))
        self.smooth = nn.ModuleList(nn.Conv2d(256, 64, 3, padding=1, bias=False) for _ in range(4))

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        features = self.backbone((pixels - 116) / 58)[1:]
        x, scales = None, []
        for level in (3, 2, 1, 0):
            side = self.lateral[level](features[level])
            x = side if x is None else side + F.interpolate(x, scale_factor=2)
            scales.append(
                F.interpolate(self.smooth[level](x), scale_factor=1 << level) if level else self.smooth[0](x)
            )
        fused = torch.cat(scales, 1)
        return self.text(fused)[:, 0], self.threshold(fused)[:, 0].sigmoid()


def make_step() -> Callable[..., float]:
    net = DBNet()
    optimizer = torch.optim.SGD(net.parameters(), 0.007, 0.9, weight_decay=1e-4)

    def step(*batch: np.ndarray) -> float:
        pixels, shrink, mask, border, border_mask = (torch.from_numpy(array).float() for array in batch)
        (logits, threshold), text = net(pixels), shrink * mask
        losses = F.binary_cross_entropy_with_logits(logits, shrink, reduction="none")
        hardest = (
            (losses * (mask - text)).flatten().topk(int(min((mask - text).sum(), 3 * text.sum()))).values
        )
        bce = ((losses * text).sum() + hardest.sum()) / (text.sum() + len(hardest) + 1e-6)
        l1 = ((threshold - border).abs() * border_mask).sum() / (border_mask.sum() + 1e-6)
        binary = (50 * (logits.sigmoid() - threshold)).sigmoid()
        loss = 5 * bce + 10 * l1 + 1 - 2 * (binary * text).sum() / ((binary * mask).sum() + text.sum() + 1e-6)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return step
