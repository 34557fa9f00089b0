"""Any timm model that has feature maps, as the encoder of a U-Net. timm is an optional extra."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.errors import UserError
from common.report import log
from common.storage import inputs

# A transformer takes only the size that it was trained at, unless it is given one of these.
SIZE_OPTIONS = ({"dynamic_img_size": True, "dynamic_img_pad": True}, {"strict_img_size": False})
TRIAL_SIZE = (71, 103)


class TimmEncoder(nn.Module):
    """Returns feature maps of (batch, channels, height, width), the finest first."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.model = _create(name, pretrained=False)
        self.channels: list[int] = self.model.feature_info.channels()
        self.strides: list[int] = self.model.feature_info.reduction()
        # What the pretrained weights expect, for RGB values from 0 to 255.
        self.mean = 255 * np.array(self.model.pretrained_cfg["mean"], np.float32)
        self.std = 255 * np.array(self.model.pretrained_cfg["std"], np.float32)
        self._check_any_size()

    def forward(self, x: Tensor) -> list[Tensor]:
        # Many models refuse or drop a border that does not fill their coarsest cell.
        height, width = x.shape[2:]
        cell = max(self.strides)
        x = F.pad(x, (0, (cell - width % cell) % cell, 0, (cell - height % cell) % cell))
        features = list(self.model(x))
        if getattr(self.model, "output_fmt", "") == "NHWC":
            features = [feature.permute(0, 3, 1, 2) for feature in features]
        return [
            feature[:, :, : (height + stride - 1) // stride, : (width + stride - 1) // stride]
            for feature, stride in zip(features, self.strides)
        ]

    def load_pretrained(self, location: str = "") -> None:
        """Load the model's own pretrained weights from a file or URL, or else from the model hub."""
        overlay = {"file": str(inputs.local_file(location, "--imagenet_file"))} if location else None
        try:
            pretrained = _create(self.name, pretrained=True, pretrained_cfg_overlay=overlay)
        except Exception as error:  # the hub's client and each file format have errors of their own
            raise UserError(
                f"cannot load the weights of {self.name} from {location or 'the model hub'} "
                f"({type(error).__name__}). Set HF_ENDPOINT to a mirror, give that model's model.safetensors to "
                "--imagenet_file, or train without them by --imagenet false."
            ) from None
        self.model.load_state_dict(pretrained.state_dict())
        log.info(f"The encoder starts from pretrained weights: {location or self.name}.")

    @torch.no_grad()
    def _check_any_size(self) -> None:
        try:
            self.eval()(torch.zeros(1, 3, *TRIAL_SIZE))
        except (AssertionError, RuntimeError, ValueError):
            raise UserError(
                f"{self.name} takes only some image sizes, and segmentation needs any: choose another --encoder."
            ) from None
        self.train()


def _create(name: str, **options: Any) -> Any:
    try:
        import timm
    except (ImportError, RuntimeError) as error:  # the second comes from a torchvision for another PyTorch
        raise UserError(
            f"--encoder {name} needs timm, which cannot be imported ({error}): run pip install '.[timm]'."
        ) from None
    if not timm.is_model(name):
        similar = timm.list_models(f"*{name.partition('.')[0][:6]}*")[:8]
        hint = f"Similar names are {', '.join(similar)}." if similar else "timm.list_models() lists them."
        raise UserError(f"--encoder is {name!r}, and timm has no such model. {hint}")
    try:
        for size_options in SIZE_OPTIONS:
            with suppress(TypeError):  # the model does not know these options
                return timm.create_model(name, features_only=True, **size_options, **options)
        return timm.create_model(name, features_only=True, **options)
    except (RuntimeError, AttributeError) as error:
        if options["pretrained"]:
            raise
        raise UserError(
            f"timm cannot make feature maps with {name} ({error}): choose another --encoder."
        ) from None
