"""LabelMe's JSON: one file of shapes for each image. Segmentation and text detection both read it."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from common import files
from common.errors import UserError
from common.report import log
from common.tasks.scan import Scan
from tasks.album import Album
from tasks.names import is_true, plain

LIMIT_MB = 256  # a file may hold a copy of its image
MAX_COORDINATE = 100_000
LINE_WIDTH, POINT_RADIUS = 10, 5  # in pixels, as in LabelMe's own export
LEAST_POINTS = {"polygon": 3, "oriented_rectangle": 4, "rectangle": 2, "circle": 2, "mask": 2}
LEAST_POINTS |= {"line": 2, "linestrip": 2, "point": 1}
LEAST_POINTS |= {"rotation": 4, "quadrilateral": 4}  # X-AnyLabeling's


class Shape(NamedTuple):
    label: str
    kind: str
    points: np.ndarray  # n x 2, as x and y
    mask: str = ""  # a PNG in base64, if the kind is "mask"
    description: str = ""  # X-AnyLabeling keeps a transcript here
    is_difficult: bool = False


class Annotation(NamedTuple):
    path: Path
    shapes: list[Shape]
    image_name: str
    size: tuple[int, int] | None  # of the image as it was labelled; old versions did not store it


def is_labelme(path: Path) -> bool:
    return path.suffix.lower() == ".json" and b'"shapes"' in files.glance(path)


def find_files(paths: Sequence[Path], pictures: Sequence[Path]) -> list[Path]:
    """Beside other LabelMe files, one with an image's name counts even if it is damaged, so it is reported."""
    candidates = [path for path in paths if path.suffix.lower() == ".json"]
    if not any(map(is_labelme, candidates)):
        return []
    stems = {path.stem for path in pictures}
    return [path for path in candidates if path.stem in stems or is_labelme(path)]


def read(path: Path, encoding: str) -> Annotation:
    content = files.read_json(path, LIMIT_MB, encoding)
    if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
        raise UserError(f"{path} has no list of shapes: save it again in LabelMe.")
    shapes = [_shape(each, f"{path}, shape {number}") for number, each in enumerate(content["shapes"], 1)]
    return Annotation(path, shapes, str(content.get("imagePath") or ""), _size(content, path))


def pair_with_images(
    label_files: Sequence[Path], pictures: Sequence[Path], folder: Path, scan: Scan
) -> Iterator[tuple[Path, Path]]:
    """Each image with its label file. The file's own name counts most, since renaming leaves imagePath stale."""
    album = Album(folder, pictures)
    owners: dict[Path, Path] = {}
    for path in label_files:
        with scan.noting_problems():
            found = album.find((path.parent / path.stem).as_posix())
            if len(found) != 1:
                has_namesake = album.find(path.stem)
                name = path.stem if has_namesake else read(path, scan.encoding).image_name or path.stem
                found = [album.find_one(name, path, str(path))]
            if owners.setdefault(found[0], path) != path:
                raise UserError(f"{owners[found[0]]} and {path} both label {found[0]}: remove one.")
            yield found[0], path
    if unlabelled := [path for path in pictures if path not in owners]:
        log.warning(f"leaving out {len(unlabelled)} images with no LabelMe file, such as {unlabelled[0]}")


def draw(annotation: Annotation, size: tuple[int, int], numbers: Sequence[int]) -> np.ndarray:
    """A mask in which each shape has its number. A later shape covers an earlier one."""
    canvas = Image.new("L", size)
    pen = ImageDraw.Draw(canvas)
    for shape, number in zip(annotation.shapes, numbers):
        points = [(float(x), float(y)) for x, y in shape.points]
        (left, top), (right, bottom) = shape.points.min(0).tolist(), shape.points.max(0).tolist()
        if shape.kind == "rectangle":
            pen.rectangle((left, top, right, bottom), number)
        elif shape.kind in ("circle", "point"):
            x, y = points[0]
            radius = math.dist(*points[:2]) if shape.kind == "circle" else POINT_RADIUS
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), number, number)
        elif shape.kind in ("line", "linestrip"):
            pen.line(points, number, LINE_WIDTH)
        elif shape.kind == "mask":
            canvas.paste(number, (int(left), int(top)), _stencil(shape, annotation.path))
        else:
            pen.polygon(points, number, number)
    return np.asarray(canvas)


def _size(content: dict[str, Any], path: Path) -> tuple[int, int] | None:
    """Converters write it as 640.0 or "640" too. Without it, a resized image would go unnoticed."""
    width, height = content.get("imageWidth"), content.get("imageHeight")
    if width is None or height is None:
        return None
    try:
        return int(float(width)), int(float(height))
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"{path} has an image size that is no number: save it again in LabelMe.") from None


def _shape(content: Any, where: str) -> Shape:
    try:
        label = "" if content["label"] is None else str(content["label"]).strip()
        kind = str(content.get("shape_type") or "polygon")
        points = np.array(content["points"], np.float64)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise UserError(f"{where} needs a label and a list of points: save it again in LabelMe.") from None
    if kind not in LEAST_POINTS:
        raise UserError(f"{where} is a {kind!r}: draw it as one of {', '.join(LEAST_POINTS)}.")
    if points.shape[1:] != (2,) or len(points) < LEAST_POINTS[kind]:
        raise UserError(f"{where} needs at least {LEAST_POINTS[kind]} points of x and y: draw it again.")
    if not (np.abs(points) <= MAX_COORDINATE).all():
        raise UserError(
            f"{where} has a coordinate that is no number up to {MAX_COORDINATE:,}: give them in pixels."
        )
    mask, description = (str(content.get(key) or "") for key in ("mask", "description"))
    return Shape(plain(label), kind, points, mask, description.strip(), is_true(content.get("difficult")))


def _stencil(shape: Shape, path: Path) -> Image.Image:
    try:
        with Image.open(io.BytesIO(base64.b64decode(shape.mask))) as stored:
            return Image.fromarray(np.asarray(stored.convert("L")) > 0)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise UserError(f"{path} has a damaged mask of {shape.label!r}: draw it again.") from None
