"""The offline sample: a coloured disc on coloured ground, with a CSV that says so in two ways."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIZE = 64
COLORS = {"red": (210, 50, 50), "green": (50, 170, 70), "blue": (50, 80, 220), "yellow": (235, 215, 60)}
GROUNDS = {"black": (25, 25, 25), "grey": (125, 125, 125), "white": (230, 230, 230)}
RADII = {"small": 13, "large": 24}


def write(folder: Path, count: int = 320) -> Path:
    random, rows = np.random.default_rng(0), ["image,caption"]
    (folder / "images").mkdir(parents=True)
    for number in range(count):
        color, ground, size = (str(random.choice(list(names))) for names in (COLORS, GROUNDS, RADII))
        image, (x, y) = Image.new("RGB", (SIZE, SIZE), GROUNDS[ground]), random.integers(26, 38, 2).tolist()
        ImageDraw.Draw(image).regular_polygon((x, y, RADII[size]), 40, fill=COLORS[color])
        noisy = (np.asarray(image) + random.normal(0, 8, (SIZE, SIZE, 3))).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(folder / "images" / f"{number:04d}.png")
        rows.append(f"{number:04d}.png,A {size} {color} disc on {ground} ground.")
        rows.append(f"{number:04d}.png,The ground is {ground} and the {size} disc is {color}.")
    (folder / "captions.csv").write_text("\n".join(rows) + "\n")
    return folder
