"""The offline sample: discs, squares and triangles on noisy ground, as images/ and masks/."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from tasks.segmentation import masks

SIZE = 96
TINTS = ((210, 70, 60), (70, 180, 90), (70, 100, 220))


def write(folder: Path, count: int = 160) -> Path:
    random = np.random.default_rng(0)
    for kind in ("images", "masks"):
        (folder / kind).mkdir(parents=True)
    for number in range(count):
        ground = Image.fromarray(random.integers(60, 200, (4, 4, 3), np.uint8))
        image, mask = ground.resize((SIZE, SIZE), Image.Resampling.BICUBIC), Image.new("L", (SIZE, SIZE))
        for kind in random.integers(3, size=3).tolist():
            x, y, radius, turn = random.integers((15, 15, 12, 0), (SIZE - 15, SIZE - 15, 24, 360)).tolist()
            tint = tuple((TINTS[kind] + random.integers(-35, 35, 3)).tolist())
            for canvas, fill in ((image, tint), (mask, kind + 1)):
                ImageDraw.Draw(canvas).regular_polygon((x, y, radius), (40, 4, 3)[kind], turn, fill)
        noisy = (np.asarray(image) + random.normal(0, 10, (SIZE, SIZE, 3))).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(folder / "images" / f"{number:04d}.png")
        masks.to_image(np.asarray(mask)).save(folder / "masks" / f"{number:04d}.png")
    return folder
