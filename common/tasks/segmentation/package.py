"""The ModelArts model package: a folder that serves the model with nothing from this project."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from common import files

SERVICE = Path(__file__).with_name("serving") / "customize_service.py"
RUNTIME = "pytorch_1.8.0-cuda_10.2-py_3.7-ubuntu_18.04-x86_64"  # the one in ModelArts' catalogue


def write(folder: Path, torchscript: bytes, class_names: Sequence[str], metrics: Mapping[str, float]) -> None:
    def form(content_type: str, **kinds: str) -> dict[str, object]:
        properties = {name: {"type": kind} for name, kind in kinds.items()}
        return {"Content-type": content_type, "data": {"type": "object", "properties": properties}}

    request = form("multipart/form-data", input_img="file")
    response = form("application/json", width="number", height="number", mask_png="string", shares="object")
    config = {
        "model_type": "PyTorch",
        "model_algorithm": "image_segmentation",
        "runtime": RUNTIME,
        "metrics": {"accuracy": metrics.get("pixel_accuracy", 0)},
        "apis": [
            {"protocol": "http", "url": "/", "method": "post", "request": request, "response": response}
        ],
        "dependencies": [{"installer": "pip", "packages": [{"package_name": "Pillow"}]}],
    }
    files.write(folder / "model.pth", torchscript)  # the PyTorch engine looks for this suffix
    files.write(folder / "classes.json", json.dumps(list(class_names)).encode())
    files.write(folder / "config.json", json.dumps(config, indent=2).encode())
    files.copy(SERVICE, folder / SERVICE.name)
