"""A segmentation data set: every file checked once, the classes settled, and only paths kept."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common import files, platforms
from common.errors import UserError
from common.report import log
from common.settings import Settings
from common.tasks import images, splits
from common.tasks.pixels import deep_values
from common.tasks.scan import Scan
from tasks import orientation
from tasks.segmentation import classes, color_table, layout, masks, palettes
from tasks.segmentation.classes import Census
from tasks.segmentation.color_table import IGNORE, ColorTable
from tasks.segmentation.pairs import Labels, Pair, class_order

BINARY_NAMES = ["background", "object"]
SUM_NAMES = ("total", "totals", "grand total", "sum", "合计", "总计")
OUTLIER_PERCENT = 0.1  # of the pixels at each end, such as dead and hot ones, which set no range
PLAIN_SPLIT_FOLDERS = {"", *splits.SPLITS} - {"dev"}

Facts = dict[Pair, dict[str, Any]]  # what the scan learned of each pair


@dataclass
class Options:
    """The settings of these names in config.py."""

    image_dir: str = ""
    mask_dir: str = ""
    val_image_dir: str = ""
    val_mask_dir: str = ""
    class_names: tuple[str, ...] = ()
    binary_masks: bool = False
    soft_edges: bool = False
    keep_contrast: bool = False
    pixel_range: tuple[float, ...] = ()
    label_orientation: str = "upright"
    has_names_of_other_data: bool = False  # no setting: `class_names` came from a run, and the data did not
    has_classes_of_run: bool = False  # no setting: a loaded run has settled the classes

    @classmethod
    def of(cls, cfg: Settings) -> Options:
        values = {each.name: getattr(cfg, each.name) for each in fields(cls) if hasattr(cfg, each.name)}
        is_data_chosen = "data_url" in cfg.given or bool(platforms.current())
        inherited = {"class_names", "num_classes"} - cfg.given
        return cls(
            **values,
            has_names_of_other_data=is_data_chosen and "class_names" in inherited,
            has_classes_of_run=any(getattr(cfg, name, None) for name in inherited),
        )


@dataclass
class Data:
    splits: dict[str, list[Pair]]
    table: ColorTable | None
    class_names: list[str]
    ignore_index: int  # the files' value for unlabelled pixels, or -1
    classes: np.ndarray  # the class of each value that a file may hold
    pixels: np.ndarray  # how many each class has in the training split
    pixel_range: tuple[float, ...] = ()
    read_values: Callable[[Pair], np.ndarray] | None = None
    turns: dict[Path, int] = field(default_factory=dict)  # the EXIF turn that an image's mask needs
    # What decides the samples besides the data folder's files and the settings. It joins their fingerprint.
    reading: str = ""

    def read(self, pair: Pair) -> tuple[Image.Image, np.ndarray]:
        values = self.read_values(pair) if self.read_values else masks.read(pair.mask, self.table)
        values = orientation.turn_mask(values, self.turns.get(pair.image, 1))
        return images.read(pair.image, self.pixel_range), self.classes[values]

    def indices_to_show(self, count: int) -> list[int]:
        return images.spread_with_rotated([pair.image for pair in self.splits["train"]], count)


def load(
    folder: Path,
    num_classes: int,
    ignore_index: int,
    color_table: str,
    val_share: float,
    options: Options | None = None,
    scan: Scan | None = None,
) -> Data:
    """`num_classes` 0 and `ignore_index` -1 are inferred, where the masks leave no doubt."""
    options, scan, folder = options or Options(), scan or Scan(), Path(os.path.abspath(folder))
    paths = scan.data_files(folder)
    named = (options.image_dir, options.mask_dir), (options.val_image_dir, options.val_mask_dir)
    is_named = any(named[0] + named[1])
    labels = layout.from_flags(folder, *named, scan) if is_named else layout.detect(folder, paths, scan)
    table = (
        None
        if labels.draw or options.binary_masks
        else _find_table(folder, paths, color_table, scan.encoding)
    )
    names = _class_names(labels, table, options, scan)
    read_values = partial(_read_values, labels, table, names, options, ignore_index)

    pairs = [pair for each in labels.splits.values() for pair in each]
    used = list(dict.fromkeys(path for pair in pairs for path in pair))
    mask_options = options.binary_masks, options.soft_edges, options.binary_masks and ignore_index
    of_labels = files.label_fingerprint(dict.fromkeys(pair.mask for pair in pairs))
    reader = [labels.format, names, table and table.classes, mask_options, of_labels]
    facts = dict(scan.examine(pairs, partial(_inspect, read_values), used, reader))
    turns = _choose_turns(facts, labels, options.label_orientation, scan)
    scan.report()
    if not facts:
        raise UserError(f"{folder} has no usable pair of an image and a mask: check --data_url.")

    _doubt_palettes(facts, table, options, scan)
    census = {pair: Census(pair.mask, *each["values"]) for pair, each in facts.items()}
    all_masks = list(census.values())
    is_renumbered = False
    if labels.draw or options.binary_masks:  # these give class numbers already
        settled = classes.Classes(names, ignore_index, np.arange(256, dtype=np.uint8))
        _check_class_count(num_classes, names)
    else:
        format = "colour table" if table else labels.format
        is_renumbered = classes.moves_a_class(names, options.class_names)
        settled = classes.settle(
            all_masks, names, 0 if is_renumbered else num_classes, ignore_index, format, scan
        )
        if is_renumbered:
            settled = classes.renumber(settled, options.class_names, all_masks)
            _check_class_count(num_classes, settled.names)
        elif options.has_names_of_other_data:
            classes.doubt_renaming(names, options.class_names, scan)
    if scan.mode != "eval":
        classes.refuse_a_single_class(all_masks, settled)
    usable = _usable_splits(labels, census, settled, scan)
    found = splits.with_validation(usable, val_share, lambda pair: pair.image.name, scan.mode)
    pixel_range = _pixel_range(options, [facts[pair] for pair in found.get("train", [])], scan.mode)
    found = _without_refused_images(found, facts, bool(pixel_range), scan)
    if not found:
        raise UserError(f"{folder} has no usable pair of an image and a mask: check --data_url.")
    if scan.mode != "eval" and not ("train" in found and "val" in found):
        raise UserError(f"{folder} has too few training images: give it at least two.")

    training = found.get("train", [])
    counts = classes.total_counts([census[pair] for pair in training])
    pixels = np.bincount(settled.of_value, counts, 256)[: len(settled.names)]
    _log_summary(labels, found, settled, pixel_range)
    order = settled.names if labels.draw or is_renumbered else []
    reading = _reading(folder, labels, table, order, used if is_named else []) + of_labels
    eight_bit = [pair for pair in facts if not (pixel_range and "range" in facts[pair])]
    if any(facts[pair]["has_extra_band"] for pair in eight_bit):
        reading += " without extra bands"
    return Data(found, table, *settled, pixels, pixel_range, read_values, turns, reading)


def _find_table(folder: Path, paths: list[Path], chosen: str, encoding: str) -> ColorTable | None:
    if chosen:
        return color_table.read(Path(chosen) if Path(chosen).exists() else folder / chosen, encoding)
    tables = [path for path in paths if path.name.lower() in color_table.TABLE_NAMES]
    if not tables:
        return None
    table = color_table.read(tables[0], encoding)
    for path in tables[1:]:
        if path.name == table.path.name:
            color_table.check_agreement(table, color_table.read(path, encoding))
    return table


def _class_names(labels: Labels, table: ColorTable | None, options: Options, scan: Scan) -> list[str]:
    if options.binary_masks:
        return BINARY_NAMES
    if labels.format in ("LabelMe", "COCO"):
        return class_order(labels.names, options.class_names, scan)
    names = table.names if table else labels.names
    if names and names[-1].lower().strip(": ") in SUM_NAMES and names[-1] not in options.class_names:
        scan.doubt(
            f"{table.path if table else 'the list of classes'} ends with {names[-1]!r}, like a spreadsheet's "
            "row of sums: remove that row. If it is a class, list all classes in --class_names."
        )
    return names


def _read_values(
    labels: Labels,
    table: ColorTable | None,
    names: list[str],
    options: Options,
    ignore_index: int,
    pair: Pair,
) -> np.ndarray:
    if labels.draw and options.binary_masks:
        drawn = labels.draw(pair, [])
        return np.where(drawn == IGNORE, drawn, drawn.clip(max=1))
    if labels.draw:
        return labels.draw(pair, names)
    if options.binary_masks and options.soft_edges:
        return masks.read(pair.mask, None, soft_edges=True) // 255
    if options.binary_masks:
        return masks.read_binary(pair.mask, ignore_index)
    return masks.read(pair.mask, table, options.soft_edges)


def _inspect(read_values: Callable[[Pair], np.ndarray], pair: Pair) -> dict[str, Any]:
    facts, values = images.inspect(pair.image), read_values(pair)
    facts["mask_size"], facts["values"] = values.shape[::-1], classes.count_values(values)
    facts["mask_turn"] = images.pending_turn(pair.mask) if images.is_image(pair.mask) else 1
    facts["palette"] = palettes.read(pair.mask) if images.is_image(pair.mask) else []
    if facts["is_deep"] and (own_range := _range_of_values(pair.image)):
        facts["range"] = own_range
    return facts


def _range_of_values(path: Path) -> list[float]:
    """Of a 16-bit or float image. Empty if it has no finite value."""
    with images.opened(path):
        values = deep_values(io.BytesIO(path.read_bytes()))
    if values is None or not (finite := values[np.isfinite(values)]).size:
        return []
    low, high = np.percentile(finite, [OUTLIER_PERCENT, 100 - OUTLIER_PERCENT]).tolist()
    return [low, high] if low < high else [float(finite.min()), float(finite.max())]


def _doubt_palettes(facts: Facts, table: ColorTable | None, options: Options, scan: Scan) -> None:
    colors = {pair.mask: dict(each["palette"]) for pair, each in facts.items()}
    conflict = palettes.conflict(colors, table, options.binary_masks)
    if not conflict or options.soft_edges:  # that flag reads the colours
        return
    is_scoring_new_data = scan.mode == "eval" and options.has_names_of_other_data
    if options.has_classes_of_run and not is_scoring_new_data:  # a restart must not be refused
        log.warning(f"this run goes on with the masks' indices as its classes, but {conflict}")
    else:
        scan.doubt(f"{conflict} If the indices are the classes, give --strict_data false.")


def _choose_turns(facts: Facts, labels: Labels, setting: str, scan: Scan) -> dict[Path, int]:
    """The turn that each image's mask needs. Pairs whose sizes differ even then are removed from `facts`."""
    photos, own_turns = [], {}
    for pair, each in facts.items():
        size, turn, mask_turn = tuple(each["size"]), each["turn"], each["mask_turn"]
        if (
            setting == "auto"
            and mask_turn != 1
            and orientation.turned_size(each["mask_size"], mask_turn) == size
        ):
            own_turns[pair.image] = mask_turn  # the mask has an EXIF rotation too, so a viewer turns both
        elif turn != 1:
            drawn_on = orientation.told_by_size(each["mask_size"], size, turn)
            by_tool = orientation.UPRIGHT if labels.is_upright and setting == "auto" else ""
            photos.append(orientation.Photo(pair.image, turn, drawn_on or by_tool))
    turns = orientation.choose(photos, setting, scan) | own_turns
    for pair, each in list(facts.items()):
        mask_size = orientation.turned_size(each["mask_size"], turns.get(pair.image, 1))
        if mask_size != tuple(each["size"]):
            sizes = ("{}x{}".format(*size) for size in (each["size"], mask_size))
            scan.problem(
                f"{pair.image} is {next(sizes)}, but {pair.mask} is {next(sizes)}: make them the same size."
            )
            del facts[pair]
    return turns


def _check_class_count(num_classes: int, names: Sequence[str]) -> None:
    if len(names) < 2:
        raise UserError("the labels have no object of any class: check --data_url.")
    if num_classes not in (0, len(names)):
        raise UserError(
            f"the labels have {len(names)} classes ({', '.join(names[:30])}), but --num_classes is "
            f"{num_classes}: leave that flag out. A run that is loaded keeps the classes that it began with."
        )


def _usable_splits(
    labels: Labels, census: dict[Pair, Census], settled: classes.Classes, scan: Scan
) -> dict[str, list[Pair]]:
    """Without the pairs that hold an unknown class, and without a test split that has no labelled pixel."""
    count, class_of = len(settled.names), settled.of_value.tolist()
    usable: dict[str, list[Pair]] = {}
    for split, pairs in labels.splits.items():
        for pair in (pair for pair in pairs if pair in census):
            if unknown := [value for value in census[pair].values if count <= class_of[value] != IGNORE]:
                scan.problem(
                    f"{pair.mask} holds the class {unknown[0]}, but there are {count} classes: "
                    "raise --num_classes, set --ignore_index, or fix the mask. A list of names must begin with class 0."
                )
            else:
                usable.setdefault(split, []).append(pair)
    scan.report()
    test = usable.get("test", [])
    if test and all(class_of[value] == IGNORE for pair in test for value in census[pair].values):
        log.info("Leaving out the test split, since its masks have no labelled pixel.")
        del usable["test"]
    return usable


def _without_refused_images(
    found: dict[str, list[Pair]], facts: Facts, has_range: bool, scan: Scan
) -> dict[str, list[Pair]]:
    kept: dict[str, list[Pair]] = {}
    for split, pairs in found.items():
        for pair in pairs:
            if not scan.refuses_image(pair.image, facts[pair], has_range):
                kept.setdefault(split, []).append(pair)
    scan.report()
    return kept


def _pixel_range(options: Options, training: list[dict[str, Any]], mode: str) -> tuple[float, ...]:
    """Only a training run may choose it. Everything else must scale as that run did."""
    if options.pixel_range:
        return options.pixel_range
    ranges = [each["range"] for each in training if "range" in each]
    if not ranges or not options.keep_contrast or mode == "eval":
        return ()
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    return (low, high) if low < high else ()


def _reading(
    folder: Path, labels: Labels, table: ColorTable | None, order: list[str], named: list[Path]
) -> str:
    """Empty for plain folders of mask images, so that their runs keep the fingerprint of the files alone."""
    parts: list[object] = [*sorted(labels.split_folders - PLAIN_SPLIT_FOLDERS)]
    parts += ["channels by header"] if table and table.is_reordered else []
    parts += [order] if order else []
    if named:
        depth = len(folder.parts)
        outside = [path for path in named if path.parts[:depth] != folder.parts]
        parts += [path.parts[depth:] if path.parts[:depth] == folder.parts else path.name for path in named]
        parts += [{split: len(pairs) for split, pairs in labels.splits.items()}]
        parts += [files.content_fingerprint(outside)]
    return f" read as {files.digest(ascii(parts).encode())[:16]}" if parts else ""


def _log_summary(
    labels: Labels, found: dict[str, list[Pair]], settled: classes.Classes, pixel_range: tuple[float, ...]
) -> None:
    example = next(iter(found.values()))[0]
    log.info(f"Labels: {labels.format}, such as {example.mask} for {example.image.name}.")
    splits.log_sizes(found)
    note = f"; {settled.ignore_index} is ignored" if settled.ignore_index >= 0 else ""
    note = "; 255 is class 1" if settled.of_value[255] == 1 else note
    log.info(f"Classes: {len(settled.names)}{note}.")
    if pixel_range:
        log.info("16-bit and float images are scaled from {:g} (black) to {:g} (white).".format(*pixel_range))
