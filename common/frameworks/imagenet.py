"""timm's ImageNet weights for a ResNet, as arrays, for every script."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from common import files
from common.errors import UserError
from common.report import log
from common.storage import inputs

FILE = "model.safetensors"
MEAN = np.array([123.675, 116.28, 103.53], np.float32)  # of RGB values from 0 to 255
STD = np.array([58.395, 57.12, 57.375], np.float32)
HUB_DIGESTS = {
    "resnet18": "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    "resnet50": "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
}


def resnet(name: str, location: str = "") -> dict[str, np.ndarray]:
    """The tensors of "resnet18" or "resnet50", from a file, folder or URL, else from the model hub."""
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    repository = f"timm/{name}.a1_in1k"
    path = _find(location) if location else _download(repository)
    try:
        arrays = load_file(path)
    except (SafetensorError, OSError):
        arrays = {}
    is_deep = "layer1.0.conv3.weight" in arrays
    if "conv1.weight" not in arrays or is_deep != (name == "resnet50"):
        raise UserError(f"{path} does not hold a {name}: give --imagenet_file the {FILE} of {repository}.")
    log.info(f"The backbone starts from ImageNet weights: {location or repository}.")
    return {key: array for key, array in arrays.items() if not key.startswith("fc.")}


def digest(name: str, location: str = "") -> str:
    """Identifies what `resnet` would return, without asking the hub."""
    return files.digest(_find(location)) if location else HUB_DIGESTS[name]


def _find(location: str) -> Path:
    path = inputs.local_path(location, "--imagenet_file")
    return inputs.local_file(str(path / FILE), "--imagenet_file") if path.is_dir() else path


def _download(repository: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(repository, FILE))
    except Exception as error:
        raise UserError(
            f"cannot download {repository} ({type(error).__name__}): set HF_ENDPOINT to a mirror, give its "
            f"{FILE} to --imagenet_file, or train without it by --imagenet false."
        ) from None
