"""The ModelArts model package: a folder that serves the model with nothing from this project."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from common import files
from common.report import log
from common.tasks import pixels

SERVICE = Path(__file__).with_name("serving") / "customize_service.py"
RUNTIME = "pytorch_1.8.0-cuda_10.2-py_3.7-ubuntu_18.04-x86_64"  # the one in ModelArts' catalogue


def write(
    folder: Path,
    torchscript: bytes,
    class_names: Sequence[str],
    metrics: Mapping[str, float],
    onnx: bytes = b"",
    weights: bytes = b"",
    pixel_range: Sequence[float] = (),
) -> None:
    """That runtime's PyTorch cannot open newer TorchScript, so the service prefers the `onnx` model."""

    def form(content_type: str, **kinds: str) -> dict[str, object]:
        properties = {name: {"type": kind} for name, kind in kinds.items()}
        return {"Content-type": content_type, "data": {"type": "object", "properties": properties}}

    request = form("multipart/form-data", input_img="file")
    response = form("application/json", width="number", height="number", mask_png="string", shares="object")
    packages = [{"package_name": name} for name in ("Pillow", *(["onnxruntime"] if onnx else []))]
    config = {
        "model_type": "PyTorch",
        "model_algorithm": "image_segmentation",
        "runtime": RUNTIME,
        "metrics": {"accuracy": metrics.get("pixel_accuracy", 0)},
        "apis": [
            {"protocol": "http", "url": "/", "method": "post", "request": request, "response": response}
        ],
        "dependencies": [{"installer": "pip", "packages": packages}],
    }
    files.write(folder / "model.pt", torchscript)
    if weights:  # the PyTorch engine requires a state_dict with this suffix
        files.write(folder / "model.pth", weights)
    if onnx:
        files.write(folder / "model.onnx", onnx)
    else:
        (folder / "model.onnx").unlink(missing_ok=True)
        log.warning(f"{folder} has no ONNX model, so it needs a runtime with a PyTorch as new as this one")
    files.write(folder / "classes.json", json.dumps(list(class_names)).encode())
    files.write(folder / "config.json", json.dumps(config, indent=2).encode())
    files.write(folder / "pixel_range.json", json.dumps(list(pixel_range)).encode())
    files.copy(Path(pixels.__file__), folder / "pixels.py")
    files.copy(SERVICE, folder / SERVICE.name)
