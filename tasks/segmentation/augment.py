"""Augmentation of an image and its mask. Every random number comes from the generator that is passed in."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageEnhance

from tasks.segmentation.masks import IGNORE


def spot_of_any_class(mask: np.ndarray, random: np.random.Generator) -> tuple[float, float]:
    """A labelled point, with a rare class as likely as a common one."""
    coarse = mask[::2, ::2]
    present = np.flatnonzero(np.bincount(coarse.ravel())[:IGNORE])
    rows, columns = np.nonzero(coarse == (random.choice(present) if len(present) else IGNORE))
    chosen = random.integers(len(rows))
    return 2.0 * columns[chosen], 2.0 * rows[chosen]


def scaled_crop(
    image: Image.Image,
    mask: np.ndarray,
    random: np.random.Generator,
    scale: float,
    size: int,
    spot: tuple[float, float] | None,
) -> tuple[Image.Image, np.ndarray]:
    """A square of the scaled image, around `spot` if given. Where the image ends, it is unlabelled."""
    box, sizes = [], []
    for axis, length in enumerate(image.size):
        span = min(size / scale, length)
        start = spot[axis] - span * random.uniform(0.15, 0.85) if spot else random.uniform(0, length - span)
        start = min(max(start, 0), length - span)
        box.append((start, min(start + span, length)))
        sizes.append(max(1, min(size, round(span * scale))))
    (left, right), (top, bottom) = box
    region, shape = (left, top, right, bottom), (sizes[0], sizes[1])
    canvas, labels = Image.new("RGB", (size, size), (124, 116, 104)), Image.new("L", (size, size), IGNORE)
    canvas.paste(image.resize(shape, Image.Resampling.BILINEAR, region))
    labels.paste(Image.fromarray(mask).resize(shape, Image.Resampling.NEAREST, region))
    return canvas, np.asarray(labels)


def recolor(image: Image.Image, random: np.random.Generator, strength: float) -> Image.Image:
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(1 + random.uniform(-strength, strength))
    return image
