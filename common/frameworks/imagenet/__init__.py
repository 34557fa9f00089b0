"""Pretrained weights for an image encoder, from timm or torchvision, as arrays for every script."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from common import files
from common.errors import UserError
from common.frameworks.imagenet import pth
from common.report import log
from common.storage import inputs

FILE = "model.safetensors"
SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
MEAN = np.array([123.675, 116.28, 103.53], np.float32)  # of RGB values from 0 to 255
STD = np.array([58.395, 57.12, 57.375], np.float32)
DINOV2 = "timm/vit_small_patch14_dinov2.lvd142m"
HUB_DIGESTS = {
    "resnet18": "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    "resnet50": "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    "dinov2_small": "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
}


def resnet(name: str, location: str = "", tag: str = "a1_in1k") -> dict[str, np.ndarray]:
    """The tensors of "resnet18" or "resnet50", from a file, folder or URL, or else timm's of that `tag`."""
    repository = f"timm/{name}.{tag}"
    path = _find(location, name) if location else _download(repository)
    arrays = {key: array for key, array in _read(path).items() if not key.startswith("fc.")}
    if _architecture(arrays) != name:
        raise UserError(
            f"{path} does not hold a {name}: give --imagenet_file the {FILE} of {repository}, "
            f"or torchvision's {name}-*.pth."
        )
    log.info(f"The backbone starts from ImageNet weights: {location or repository}.")
    return {
        key: array.astype(np.float32) if array.dtype.kind == "f" else array for key, array in arrays.items()
    }


def dinov2(location: str = "") -> dict[str, np.ndarray]:
    """The tensors of DINOv2's small model under timm's names, from a file, folder or URL, or else from the hub."""
    path = _find(location, "dinov2") if location else _download(DINOV2)
    arrays = _read(path)
    if np.shape(arrays.get("blocks.11.ls2.gamma", ())) != (384,) or "reg_token" in arrays:
        raise UserError(
            f"{path} does not hold DINOv2's small model: give --imagenet_file the {FILE} of {DINOV2}."
        )
    log.info(f"The encoder has DINOv2's weights: {location or DINOV2}.")
    return {key: array.astype(np.float32) for key, array in arrays.items()}


def digest(name: str, location: str = "") -> str:
    """Identifies what `resnet` or `dinov2` would return, without asking the hub."""
    return files.digest(_find(location, name)) if location else HUB_DIGESTS[name]


def _find(location: str, name: str) -> Path:
    path = inputs.local_path(location, "--imagenet_file")
    if not path.is_dir():
        return path
    if (path / FILE).is_file():
        return path / FILE
    found = [file for file in files.visible_files(path) if file.suffix in SUFFIXES]
    found = [file for file in found if name in file.name] or found
    if len(found) != 1:
        raise UserError(f"{path} holds {len(found)} files of weights: give --imagenet_file one file.")
    return found[0]


def _read(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    if not is_safetensors:
        return pth.read(path)
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        return load_file(path)
    except (SafetensorError, OSError):
        raise UserError(f"{path} is not a complete file of weights: download it again.") from None


def _architecture(arrays: dict[str, np.ndarray]) -> str:
    """By the number of convolutions and the shape of the first 3 x 3 one, which wide ResNets change."""
    convolutions = sum(array.ndim == 4 for array in arrays.values())
    first_shape = np.shape(arrays.get("layer1.0.conv2.weight", ()))
    is_usual = "conv1.weight" in arrays and first_shape == (64, 64, 3, 3)
    return {20: "resnet18", 53: "resnet50"}.get(convolutions, "") if is_usual else ""


def _download(repository: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(repository, FILE))
    except Exception as error:
        raise UserError(
            f"cannot download {repository} ({type(error).__name__}): set HF_ENDPOINT to a mirror, give its "
            f"{FILE} to --imagenet_file, or train without it by --imagenet false."
        ) from None
