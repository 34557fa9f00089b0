"""Flip, rotate, scale and crop in one warp, so that only the pixels of the crop are ever computed."""

from __future__ import annotations

import cv2
import numpy as np

from tasks.text.labels import Region

GROUND = (124, 116, 104)  # ImageNet's mean, which the network sees as zero

cv2.setNumThreads(0)  # the workers are the parallelism, and OpenCV's own threads do not survive a fork


def placement(degrees: float, scale: float, is_flipped: bool) -> np.ndarray:
    """A 2x2 matrix that maps x and y."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return scale * np.array([[cos, -sin], [sin, cos]]) @ np.diag([-1 if is_flipped else 1, 1])


def crop(
    pixels: np.ndarray,
    regions: list[Region],
    matrix: np.ndarray,
    size: int,
    on_text: bool,
    random: np.random.Generator,
) -> tuple[np.ndarray, list[Region]]:
    """A square of the placed image. With `on_text` it holds one whole word, if there is one and it fits."""
    height, width = pixels.shape[:2]
    corners = np.array([[0, 0], [width, 0], [width, height], [0, height]]) @ matrix.T
    moved = [region._replace(points=region.points @ matrix.T) for region in regions]
    low, high = np.sort([corners.min(0), corners.max(0) - size], axis=0)
    if on_text and (words := [region.points for region in moved if not region.is_ignored]):
        word = words[random.integers(len(words))]
        low, high = np.sort([word.max(0) - size, word.min(0)], axis=0).clip(low, high)
    origin = random.uniform(low, high)
    warped = cv2.warpAffine(pixels, np.column_stack([matrix, -origin]), (size, size), borderValue=GROUND)
    shifted = [region._replace(points=region.points - origin) for region in moved]
    return warped, [r for r in shifted if (r.points.max(0) > 0).all() and (r.points.min(0) < size).all()]


def recolor(pixels: np.ndarray, random: np.random.Generator, strength: float) -> np.ndarray:
    """Change brightness and contrast, and a little of each channel's gain."""
    brightness, contrast = 1 + random.uniform(-strength, strength, 2)
    gains = brightness * (1 + random.uniform(-strength, strength, 3) / 3)
    table = ((np.arange(256)[:, None] - 116) * contrast + 116) * gains
    return cv2.LUT(pixels, table.clip(0, 255).astype(np.uint8)[None])


def fit(pixels: np.ndarray, size: tuple[int, ...]) -> tuple[np.ndarray, float]:
    """Scale into a canvas of that size, upright for a tall image. Returns it and the factor."""
    height, width = pixels.shape[:2]
    rows, columns = (-(-side // 32) * 32 for side in sorted((size[0], size[-1]), reverse=height > width))
    factor = min(rows / height, columns / width)
    shape = max(1, round(width * factor)), max(1, round(height * factor))
    canvas = np.full((rows, columns, 3), GROUND, np.uint8)
    canvas[: shape[1], : shape[0]] = cv2.resize(
        pixels, shape, interpolation=cv2.INTER_AREA if factor < 1 else cv2.INTER_LINEAR
    )
    return canvas, factor
