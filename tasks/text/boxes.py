"""From a probability map to boxes or polygons, and those drawn on a picture."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw

from common.tasks import images
from tasks.text import maps

MIN_SIDE = 2  # of a core, between the centres of its outermost pixels
TARGET_COLORS = {(0, 90, 255): "border of a word", (0, 255, 0): "core of a word", (255, 0, 0): "ignored"}


def find_scored(
    probs: np.ndarray,
    threshold: float,
    min_score: float,
    unclip_ratio: float,
    limit: int,
    as_polygons: bool,
) -> list[tuple[float, np.ndarray]]:
    """Each word's mean probability and outline. A blob is a word's core, so it is grown back to full size.

    The corners run clockwise.
    """
    is_text = (probs > threshold).astype(np.uint8)
    contours = cv2.findContours(is_text, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    # A contour of positive signed area is a hole.
    blobs = [contour for contour in contours if cv2.contourArea(contour, oriented=True) < 0]
    found = []
    for contour in sorted(blobs, key=cv2.contourArea, reverse=True)[:limit]:
        centre, (width, height), angle = cv2.minAreaRect(contour)
        if min(width, height) < MIN_SIDE or (score := _mean_inside(probs, contour)) < min_score:
            continue
        if as_polygons:
            core = contour[:, 0]
            grown = max(
                maps.offset(core, unclip_ratio * maps.area_over_length(core)),
                key=cv2.contourArea,
                default=core,
            )
            outline = cv2.approxPolyDP(grown, 1, closed=True)[:, 0]
        if not as_polygons or len(outline) < 4:
            growth = unclip_ratio * width * height / (width + height)
            outline = cv2.boxPoints((centre, (width + growth, height + growth), angle))
        outline = outline if cv2.contourArea(outline, oriented=True) > 0 else outline[::-1]
        found.append((score, np.roll(outline, -outline.sum(1).argmin(), 0)))
    return found


def draw(pixels: np.ndarray, polygons: list[np.ndarray]) -> Image.Image:
    picture = Image.fromarray(pixels).copy()
    for polygon in polygons:
        outline = [*polygon.ravel().tolist(), *polygon[0].tolist()]
        ImageDraw.Draw(picture).line(outline, "lime", max(1, picture.width // 400))
    return picture


def sheet(samples: Sequence[Sequence[np.ndarray]]) -> Image.Image:
    """Training samples, each beside itself under its targets."""
    pictures = []
    for pixels, shrink, shrink_mask, _, border_mask in samples:
        tinted = pixels.transpose(1, 2, 0).astype(np.float32)
        pictures.append(Image.fromarray(tinted.astype(np.uint8)))
        for where, color in zip((border_mask > shrink, shrink > 0, shrink_mask == 0), TARGET_COLORS):
            tinted[where] = (tinted[where] + color) / 2
        pictures.append(Image.fromarray(tinted.astype(np.uint8)))
    rows = [pictures[start : start + 4] for start in range(0, len(pictures), 4)]
    return images.with_legend(images.grid(rows, 384), list(TARGET_COLORS.items()))


def _mean_inside(probs: np.ndarray, contour: np.ndarray) -> float:
    left, top, width, height = cv2.boundingRect(contour)
    inside = np.zeros((height, width), np.uint8)
    cv2.fillPoly(inside, [contour], 1, offset=(-left, -top))
    return float(probs[top : top + height, left : left + width][inside > 0].mean())
