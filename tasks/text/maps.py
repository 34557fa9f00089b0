"""DBNet's targets: the shrink map and its mask, and the threshold map and its mask."""

from __future__ import annotations

import cv2
import numpy as np
import pyclipper
from shapely.geometry import Polygon

from tasks.text.labels import Region

SHIFT = 4  # pyclipper and OpenCV take integers, so work in sixteenths of a pixel


def is_usable(points: np.ndarray, size: tuple[int, int]) -> bool:
    """Whether a polygon has an inside, does not cross itself, and touches an image of this width and height."""
    is_on_image = (points.max(0) > 0).all() and (points.min(0) < size).all()
    polygon = Polygon(points)
    return bool(is_on_image and polygon.area > 1 and polygon.is_valid)


def offset(points: np.ndarray, distance: float) -> list[np.ndarray]:
    """A polygon grown by a distance, or shrunk by a negative one: perhaps to nothing, or to pieces."""
    clipper = pyclipper.PyclipperOffset(arc_tolerance=4)
    clipper.AddPath(_fixed(points).tolist(), pyclipper.JT_ROUND, pyclipper.ET_CLOSEDPOLYGON)
    return [np.array(path, np.float32) / (1 << SHIFT) for path in clipper.Execute(distance * (1 << SHIFT))]


def area_over_length(points: np.ndarray) -> float:
    points = points.astype(np.float32)
    return cv2.contourArea(points) / max(cv2.arcLength(points, closed=True), 1e-6)


def targets(
    regions: list[Region],
    shape: tuple[int, int],
    shrink_ratio: float,
    min_size: float,
    low: float,
    high: float,
) -> list[np.ndarray]:
    """The four maps. Regions that are unreadable, unusable or too small are masked out."""
    shrink, shrink_mask = np.zeros(shape, np.uint8), np.ones(shape, np.uint8)
    closeness, threshold_mask = np.zeros(shape, np.float32), np.zeros(shape, np.uint8)
    for region in regions:
        points = region.points.astype(np.float32)
        is_kept = (
            not region.is_ignored
            and is_usable(points, shape[::-1])
            and min(cv2.minAreaRect(points)[1]) >= min_size
        )
        distance = area_over_length(points) * (1 - shrink_ratio**2)
        if is_kept and (cores := offset(points, -distance)):
            _fill(shrink, cores, 1)
            _fill(threshold_mask, offset(points, distance), 1)
            _draw_border(closeness, points, distance)
        else:
            _fill(shrink_mask, [points], 0)
    return [shrink, shrink_mask, closeness * np.float32(high - low) + np.float32(low), threshold_mask]


def _fixed(points: np.ndarray) -> np.ndarray:
    return np.round(points * (1 << SHIFT)).astype(np.int32)


def _fill(canvas: np.ndarray, polygons: list[np.ndarray], value: int) -> None:
    for polygon in polygons:
        cv2.fillPoly(canvas, [_fixed(polygon)], value, shift=SHIFT)


def _draw_border(closeness: np.ndarray, points: np.ndarray, reach: float) -> None:
    """1 on the outline, falling to 0 at `reach` from it. Each edge touches only the pixels near it."""
    for start, end in zip(points, np.roll(points, -1, 0)):
        left, top = np.clip(np.minimum(start, end) - reach, 0, closeness.shape[::-1]).astype(int)
        right, bottom = np.clip(np.maximum(start, end) + reach + 1, 0, closeness.shape[::-1]).astype(int)
        x = np.arange(left, right, dtype=np.float32) - start[0]
        y = np.arange(top, bottom, dtype=np.float32)[:, None] - start[1]
        dx, dy = end - start
        along = ((x * dx + y * dy) / max(dx * dx + dy * dy, 1e-6)).clip(0, 1)
        distance = np.sqrt((x - along * dx) ** 2 + (y - along * dy) ** 2)
        near = closeness[top:bottom, left:right]
        np.maximum(near, 1 - distance / reach, out=near)
