"""Find the words in images with an exported DBNet. It needs MindSpore and OpenCV, and nothing from this project.

    python train_dbnet_ms.py --ckpt_load_name checkpoint --mode export
    python examples/detect_text.py output/train_dbnet_ms/checkpoint.mindir photo.jpg

It prints a line of JSON for each image, with the four corners of each word as x and y.
The export's second file, NAME.mindir.json, has the size and the thresholds, and must lie beside the first.
"""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path
from typing import Any

# MindSpore's convolutions are very slow with AVX-512.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")

import cv2
import mindspore as ms
import numpy as np


def text_probs(net: ms.nn.GraphCell, pixels: np.ndarray) -> np.ndarray:
    """From RGB values of (height, width, 3), at any size, to the probability of text at each pixel."""
    batch = pixels.transpose(2, 0, 1)[None].astype(np.float32)  # (1, 3, height, width)
    return net(ms.Tensor(batch)).asnumpy()[0]


def find_boxes(probs: np.ndarray, settings: dict[str, Any]) -> list[np.ndarray]:
    """The network marks the core of each word. This grows each core back to a rotated rectangle."""
    is_text = (probs > settings["thresh"]).astype(np.uint8)
    contours, _ = cv2.findContours(is_text, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    boxes = []
    for contour in contours:
        centre, (width, height), angle = cv2.minAreaRect(contour)
        inside = cv2.fillPoly(np.zeros_like(is_text), [contour], 1)
        if min(width, height) < 2 or probs[inside > 0].mean() < settings["box_thresh"]:
            continue
        growth = settings["unclip_ratio"] * width * height / (width + height)
        boxes.append(cv2.boxPoints((centre, (width + growth, height + growth), angle)))
    return boxes


def detect(net: ms.nn.GraphCell, pixels: np.ndarray, settings: dict[str, Any]) -> list[np.ndarray]:
    """The boxes in the image's own pixels. The image is first scaled to the size that the run was validated at."""
    height, width = pixels.shape[:2]
    scale = min(
        max(settings["eval_size"]) / max(height, width), min(settings["eval_size"]) / min(height, width)
    )
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    scaled = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=method)
    boxes = find_boxes(text_probs(net, scaled), settings)
    return [(box / scale).clip(0, (width, height)).round() for box in boxes]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="the .mindir file")
    parser.add_argument("images", type=Path, nargs="+")
    args = parser.parse_args()
    settings_path = Path(f"{args.model}.json")
    for path in (args.model, settings_path, *args.images):
        if not path.is_file():
            parser.error(f"there is no file at {path}")

    ms.set_context(mode=ms.GRAPH_MODE)
    net = ms.nn.GraphCell(ms.load(str(args.model)))
    settings = json.loads(settings_path.read_text(encoding="utf-8"))
    for path in args.images:
        image = cv2.imread(str(path))
        if image is None:
            parser.error(f"{path} is not an image that OpenCV can read")
        boxes = detect(net, cv2.cvtColor(image, cv2.COLOR_BGR2RGB), settings)
        print(json.dumps({"image": str(path), "boxes": [box.astype(int).tolist() for box in boxes]}))


if __name__ == "__main__":
    main()
