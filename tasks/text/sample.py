"""The offline sample: made-up words on mottled ground, in the ICDAR layout."""

from __future__ import annotations

import string
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from tasks.text import labels

HEIGHT, WIDTH, LINES = 160, 256, 3
COUNTS = {"train": 96, "val": 16, "test": 32}


def write(folder: Path, counts: dict[str, int] = COUNTS) -> Path:
    random = np.random.default_rng(0)
    for split, count in counts.items():
        for kind in ("images", "gts"):
            (folder / f"{split}_{kind}").mkdir(parents=True)
        for number in range(1, count + 1):
            pixels, rows = _page(random)
            Image.fromarray(pixels).save(folder / f"{split}_images" / f"img_{number}.jpg", quality=90)
            (folder / f"{split}_gts" / f"gt_img_{number}.txt").write_text(rows)
    return folder


def _page(random: np.random.Generator) -> tuple[np.ndarray, str]:
    is_dark = random.random() < 0.5
    ground = random.uniform(0, 110, (4, 6, 3)) + (0 if is_dark else 145)
    pixels, rows = cv2.resize(ground, (WIDTH, HEIGHT)), ""
    for line in range(LINES):
        word = "".join(random.choice(list(string.ascii_uppercase + string.digits), random.integers(3, 7)))
        ink = np.zeros((HEIGHT, WIDTH), np.uint8)
        cv2.putText(
            ink, word, (4, 80), cv2.FONT_HERSHEY_SIMPLEX, random.uniform(0.7, 1.0), 255, 2, cv2.LINE_AA
        )
        left, top, width, height = cv2.boundingRect(ink)
        middle = np.array([left + width / 2, top + height / 2])
        matrix = cv2.getRotationMatrix2D(middle.tolist(), random.uniform(-8, 8), 1)
        margin = width / 2 + 8
        matrix[:, 2] += [random.uniform(margin, WIDTH - margin), (line + 0.5) * HEIGHT / LINES] - middle
        cover = cv2.warpAffine(ink, matrix, (WIDTH, HEIGHT))[..., None] / 255
        pixels = pixels * (1 - cover) + cover * (random.uniform(0, 70, 3) + (185 if is_dark else 0))
        corners = middle + np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * [width / 2 + 3, height / 2 + 3]
        rows += labels.to_rows([corners @ matrix[:, :2].T + matrix[:, 2]]).replace("\n", f",{word}\n")
    return (pixels + random.normal(0, 6, pixels.shape)).clip(0, 255).astype(np.uint8), rows
