"""timm's ImageNet weights for a ResNet, as arrays, for every script."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from common import inputs
from common.errors import UserError
from common.report import log

FILE = "model.safetensors"


def resnet(name: str, location: str = "") -> dict[str, np.ndarray]:
    """The tensors of "resnet18" or "resnet50", from a file, folder or URL, else from the model hub."""
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    repository = f"timm/{name}.a1_in1k"
    path = inputs.local_path(location, "--imagenet_file") if location else _download(repository)
    path = path / FILE if path.is_dir() else path
    try:
        arrays = load_file(path)
    except (SafetensorError, OSError):
        arrays = {}
    is_deep = "layer1.0.conv3.weight" in arrays
    if "conv1.weight" not in arrays or is_deep != (name == "resnet50"):
        raise UserError(f"{path} does not hold a {name}: give --imagenet_file the {FILE} of {repository}.")
    log.info(f"The backbone starts from ImageNet weights: {location or repository}.")
    return {key: array for key, array in arrays.items() if not key.startswith("fc.")}


def _download(repository: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(repository, FILE))
    except Exception as error:
        raise UserError(
            f"cannot download {repository} ({type(error).__name__}): set HF_ENDPOINT to a mirror, give its "
            f"{FILE} to --imagenet_file, or train without it by --imagenet false."
        ) from None
