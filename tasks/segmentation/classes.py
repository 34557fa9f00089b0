"""Settle the classes from the values that the masks hold, and notice masks whose values are no classes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.errors import UserError
from common.tasks.scan import Scan
from tasks.segmentation import voc
from tasks.segmentation.color_table import IGNORE
from tasks.segmentation.pairs import BACKGROUND_NAMES

CAMVID_NAME = re.compile(r"(0001TP|0006R0|0016E5|Seq05VD)_")
CAMVID_CLASSES = "sky building pole road pavement tree sign fence car pedestrian bicyclist"
SOLID_SHARE = 0.1  # a value with fewer of its pixels inside flat areas lies only on edges
LEAST_EDGE_VALUES = 3


class Census(NamedTuple):
    """What one mask holds."""

    path: Path
    values: list[int]
    counts: list[int]  # of pixels, for each value
    flat_counts: list[int]  # of those that begin a 2 x 2 block of that value


class Classes(NamedTuple):
    names: list[str]
    ignore_index: int  # the files' value for unlabelled pixels, or -1
    of_value: np.ndarray  # the class of each value that a file may hold


def count_values(mask: np.ndarray) -> list[list[int]]:
    """The fields of a Census after its path."""
    counts = np.bincount(mask.ravel(), minlength=256)
    corner = mask[:-1, :-1]
    is_flat = (corner == mask[1:, :-1]) & (corner == mask[:-1, 1:]) & (corner == mask[1:, 1:])
    # Counting the few that are not flat is quicker.
    rough = np.bincount(np.concatenate([corner[~is_flat], mask[-1], mask[:-1, -1]]), minlength=256)
    values = np.flatnonzero(counts)
    return [values.tolist(), counts[values].tolist(), (counts - rough)[values].tolist()]


def total_counts(masks: Sequence[Census], field: str = "counts") -> np.ndarray:
    """How many pixels each of the 256 values has."""
    values = [value for mask in masks for value in mask.values]
    counts = [count for mask in masks for count in getattr(mask, field)]
    return np.bincount(np.array(values, np.int64), np.array(counts, np.float64), 256)


def settle(
    masks: Sequence[Census], names: list[str], count: int, ignore_index: int, format: str, scan: Scan
) -> Classes:
    """A `count` of 0 and an `ignore_index` of -1 are inferred, where the masks leave no doubt."""
    values = np.flatnonzero(total_counts(masks)).tolist()
    is_black_and_white = (
        values == [0, 255] and len(names) in (0, 2) and count in (0, 2) and ignore_index != 255
    )
    is_black_and_white &= format != "colour table"
    if CAMVID_NAME.match(masks[0].path.name) and values[-1] == 11 and count in (0, 11):
        names, ignore_index = CAMVID_CLASSES.split(), 11 if ignore_index < 0 else ignore_index
    if max(count, len(names)) < values[-1]:
        _refuse_soft_edges(masks)
    if ignore_index < 0 and 255 in values and not is_black_and_white:
        ignore_index = 255
    of_value = np.arange(256, dtype=np.uint8)
    of_value[255] = 1 if is_black_and_white else IGNORE
    if ignore_index >= 0:
        of_value[ignore_index] = IGNORE

    if names[:1] == ["0"] and names[1:2] != ["1"] and 0 in values and ignore_index != 0:
        scan.doubt(
            f"{_holder(masks, 0)} holds the value 0, which the list of classes does not name. "
            "If it means unlabelled, as in ADE20K, give --ignore_index 0. If it is a class, add it to the list."
        )
    if not (count or names):
        count = _count_classes(masks, values, of_value, ignore_index, format == voc.FORMAT)
        _doubt_numbered_objects(masks, count, scan)
    count = count or len(names)
    names = names if len(set(names)) == count else [str(number) for number in range(count)]
    return Classes(names, ignore_index, of_value)


def moves_a_class(names: Sequence[str], wanted: Sequence[str]) -> bool:
    """Whether a class has another number in `wanted`. Other differences only rename the classes."""
    numbers = {_key(name): number for number, name in enumerate(wanted)}
    return any(numbers.get(_key(name), number) != number for number, name in enumerate(names))


def renumber(settled: Classes, wanted: Sequence[str], masks: Sequence[Census]) -> Classes:
    """Match the classes by name, so that new data gets the numbers that a run was trained with."""
    numbers = {_key(name): number for number, name in enumerate(wanted)}
    of_value = np.full(256, IGNORE, np.uint8)
    for value in np.flatnonzero(total_counts(masks)).tolist():
        own = int(settled.of_value[value])
        if own == IGNORE:
            continue
        name = settled.names[own] if own < len(settled.names) else str(own)
        if _key(name) not in numbers:
            raise UserError(
                f"{_holder(masks, value)} holds the class {name!r}, but the classes are "
                f"{', '.join(wanted[:30])}: correct its name, or train with it in --class_names."
            )
        of_value[value] = numbers[_key(name)]
    return Classes(list(wanted), settled.ignore_index, of_value)


def doubt_renaming(names: Sequence[str], wanted: Sequence[str], scan: Scan) -> None:
    """`wanted` are the names of a loaded run, which the user has not given for this data."""
    for number, (own, other) in enumerate(zip(names, wanted)):
        if _key(own) != _key(other) and str(number) not in (own, other):
            scan.doubt(
                f"the data calls class {number} {own!r}, and the loaded run calls it {other!r}. If they are the "
                "same, list all classes in --class_names. If not, start a new run with --pretrained."
            )
            return


def refuse_a_single_class(masks: Sequence[Census], settled: Classes) -> None:
    values = np.flatnonzero(total_counts(masks))
    if len(set(settled.of_value[values].tolist()) - {IGNORE}) < 2:
        advice = " If 255 is the object, give --binary_masks true." if 255 in values else ""
        raise UserError(
            f"{masks[0].path} and all other masks are read as one class, so there is nothing to learn: "
            f"check the masks, and any --binary_masks or --ignore_index.{advice}"
        )


def _key(name: str) -> str:
    return BACKGROUND_NAMES[0] if name.lower() in BACKGROUND_NAMES else name


def _holder(masks: Sequence[Census], value: int) -> Path:
    return next(mask.path for mask in masks if value in mask.values)


def _count_classes(
    masks: Sequence[Census], values: list[int], of_value: np.ndarray, ignore_index: int, is_voc: bool
) -> int:
    found = {int(of_value[value]): value for value in values if of_value[value] != IGNORE}
    top = max(found, default=0)
    gaps = sorted(set(range(top)) - found.keys() - {ignore_index})
    if gaps and is_voc and top < voc.CLASS_COUNT:
        return voc.CLASS_COUNT
    if gaps:
        binary_advice = " If all but 0 are one class, give --binary_masks true." if 0 in values else ""
        raise UserError(
            f"{_holder(masks, found[top])} holds the class {top}, but no mask holds {gaps[0]}. If the values "
            f"are class numbers, give --num_classes {top + 1}, and --ignore_index if a value means unlabelled. "
            f"If they are grey levels, name them in a --color_table.{binary_advice}"
        )
    if top == 0:
        raise UserError(f"{masks[0].path} and all other masks hold one class: check the masks.")
    return top + 1


def _refuse_soft_edges(masks: Sequence[Census]) -> None:
    """Anti-aliasing puts the greys between two classes on their border, and nowhere else."""
    counts = total_counts(masks)
    is_edge = total_counts(masks, "flat_counts") < SOLID_SHARE * counts
    edges, solids = np.flatnonzero(is_edge), np.flatnonzero(~is_edge & (counts > 0))
    is_bright = np.flatnonzero(counts)[-1] > 127
    is_soft = len(edges) >= max(LEAST_EDGE_VALUES, len(solids)) and counts[edges].sum() < counts.sum() / 2
    if is_bright and is_soft:
        raise UserError(
            f"{_holder(masks, edges[0])} has anti-aliased edges: {len(edges)} grey values lie only on borders, "
            "and would each become a class. Give --soft_edges true, which cuts black and white masks at half. "
            "With more than two classes, also name their colours in a --color_table."
        )


def _doubt_numbered_objects(masks: Sequence[Census], count: int, scan: Scan) -> None:
    """Each mask of classes has its own selection. Numbered objects always run from 1 up, with no gap."""
    numbered = [[value for value in mask.values if 0 < value < IGNORE] for mask in masks]
    tops = {len(values) for values in numbered} - {0}
    if count > 2 and len(tops) > 1 and all(values[-1] == len(values) for values in numbered if values):
        scan.doubt(
            f"the masks seem to number objects, not classes: each holds 1, 2, 3 and so on without a gap, up to "
            f"{count - 1} in {_holder(masks, count - 1)}. If the objects are of one kind, give --binary_masks "
            f"true. If the values are classes, give --num_classes {count}."
        )
