"""The ICDAR 2015 protocol: one-to-one matches at an IoU above 0.5, around the unreadable regions."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from shapely.geometry import Polygon
from shapely.validation import make_valid

from common import files
from common.errors import UserError
from common.report import log
from common.tasks.scan import Scan
from tasks.text import labels, layout


def count(truths: list[labels.Region], detections: list[np.ndarray]) -> tuple[int, int, int]:
    """One image's matches, words that count, and detections that count."""
    words = [_shape(region.points) for region in truths if not region.is_ignored]
    unreadable = [_shape(region.points) for region in truths if region.is_ignored]
    shapes = [_shape(points) for points in detections]
    counted = [
        s for s in shapes if not any(s.intersection(other).area > 0.5 * s.area for other in unreadable)
    ]
    free = list(counted)
    for word in words:  # first come, first served, as in the official script
        for index, shape in enumerate(free):
            overlap = word.intersection(shape).area
            if overlap > 0.5 * (word.area + shape.area - overlap):
                del free[index]
                break
    return len(counted) - len(free), len(words), len(counted)


def summary(totals: np.ndarray) -> dict[str, float]:
    matches, words, detections = map(float, totals)
    precision, recall = matches / max(detections, 1), matches / max(words, 1)
    hmean = 2 * precision * recall / (precision + recall) if matches else 0.0
    return {"precision": precision, "recall": recall, "hmean": hmean}


def count_files(detections: Path, truths: Path, scan: Scan | None = None) -> dict[str, tuple[int, int, int]]:
    """The counts of each image, for folders of res_*.txt and gt_*.txt. No file means no detections."""
    scan = scan or Scan()
    found, wanted = _files(detections, "res_"), _files(truths, "gt_")
    if strays := sorted(found.keys() - wanted.keys()):
        raise UserError(f"{found[strays[0]]} has no gt_{strays[0]}.txt: check --gt_dir, or remove the file.")
    if len(found) < len(wanted):
        log.info(f"{len(wanted) - len(found)} of {len(wanted)} images have no result file.")
    counts = {}
    for name, path in wanted.items():
        with scan.noting_problems():
            polygons = labels.read_detections(found[name], scan.encoding) if name in found else []
            counts[name] = count(layout.read_regions(path, scan), polygons)
    scan.report()
    if not counts:
        raise UserError(f"no image's files in {detections} and {truths} can be read: correct them.")
    return counts


def _files(folder: Path, prefix: str) -> dict[str, Path]:
    paths = [path for path in files.visible_files(folder, _refuse_dead_link) if path.suffix.lower() == ".txt"]
    if not paths:
        raise UserError(f"there are no {prefix}*.txt files in {folder}: check --detections and --gt_dir.")
    return layout.by_image([path for path in paths if path.name.startswith(prefix)] or paths, prefix)


def _refuse_dead_link(path: Path) -> None:
    raise UserError(f"{path} is a link that leads to no file: repair or remove it.")


def _shape(points: np.ndarray) -> Any:
    polygon = Polygon(points)
    return polygon if polygon.is_valid else make_valid(polygon)
