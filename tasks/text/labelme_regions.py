"""Text regions from LabelMe's polygons and rectangles. A shape's label is its transcript."""

from __future__ import annotations

import numpy as np

from common.errors import UserError
from tasks import labelme
from tasks.text.labels import MAX_POINTS, UNREADABLE, Region

POLYGONS = ("polygon", "oriented_rectangle", "rotation", "quadrilateral")


def regions_of(annotation: labelme.Annotation) -> list[Region]:
    regions = []
    for number, shape in enumerate(annotation.shapes, 1):
        points = shape.points
        if shape.kind == "rectangle":
            (left, top), (right, bottom) = points.min(0), points.max(0)
            points = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
        elif shape.kind not in POLYGONS or len(points) > MAX_POINTS:
            raise UserError(
                f"{annotation.path}, shape {number} is a {shape.kind} of {len(points)} points: "
                f"draw text as a rectangle, or as a polygon of up to {MAX_POINTS} points."
            )
        is_ignored = shape.label == "__ignore__" or shape.is_difficult or shape.description in UNREADABLE
        text = UNREADABLE[0] if is_ignored and shape.label not in UNREADABLE else shape.label
        regions.append(Region(points.astype(np.float32), text))
    return regions
