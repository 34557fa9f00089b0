"""Read a mask's values, whether it is grey, has a palette, or is in colours that a table explains."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image

from common.errors import UserError
from common.tasks import images
from tasks.segmentation.color_table import IGNORE, ColorTable

GREY = 0x010101  # times a grey value, this is its colour
FEW_COLORS, MANY_COLORS = 32, 256
FLAT_SHARE = 0.9  # of a mask's pixels, which equal their neighbour


def read(path: Path, table: ColorTable | None, soft_edges: bool = False) -> np.ndarray:
    """A mask's values, from 0 to 255."""
    mask = _load(path)
    if soft_edges and not table:
        return (np.asarray(mask.convert("RGB")).max(2) > 127).astype(np.uint8) * 255
    if mask.format == "JPEG":  # compression blurs the values, and only black and white survive that
        grey = np.asarray(mask.convert("L"))
        if table or 0 < grey.max() < 128 or np.mean((grey > 40) & (grey < 215)) > 0.05:
            raise UserError(
                f"{path} is a JPEG, which changes class numbers: save the masks as PNG. "
                "If they are black and white, give --soft_edges true."
            )
        return (grey > 127).astype(np.uint8) * 255
    is_colored = mask.mode in ("RGB", "RGBA")
    if table and (is_colored or mask.mode == "P" or (mask.mode == "L" and table.is_grey)):
        classes = _through_table(path, mask, table, soft_edges)
        if classes is not None:
            return classes
    elif is_colored and ((codes := _color_codes(mask)) != (codes >> 16) * GREY).any():
        raise UserError(
            f"{path} is in colour: give --color_table a file with a name and R,G,B on each line. "
            "If every colour but black is the same class, give --binary_masks true."
        )
    # A palette's indices are the classes. Converting it to grey would destroy them.
    values = np.asarray(mask.convert("L") if mask.mode == "1" else mask)
    values = values[..., 0] if values.ndim == 3 else values
    if values.min() < 0 or values.max() > 255:
        raise UserError(
            f"{path} holds the class {values.max()}: number the classes from 0 to {IGNORE - 1}. "
            "If the masks number objects, give --binary_masks true."
        )
    if mask.mode == "F" and (values != values.round()).any():
        raise UserError(f"{path} holds fractions: save the masks as PNG, with a whole number for each class.")
    return values.astype(np.uint8)


def read_binary(path: Path, ignore_index: int) -> np.ndarray:
    """1 for every value but 0, at any depth and in any colour. `ignore_index` gives IGNORE."""
    mask = _load(path)
    if mask.format == "JPEG":
        return read(path, None) // 255
    values = np.asarray(mask.convert("RGB")).max(2) if len(mask.getbands()) > 1 else np.asarray(mask)
    classes = (values != 0).astype(np.uint8)
    if ignore_index >= 0:
        classes[values == ignore_index] = IGNORE
    return classes


def looks_like_mask(path: Path) -> bool:
    """A mask has few colours, or large areas of one colour. A photo has neither."""
    image = _load(path)
    values = _color_codes(image) if len(image.getbands()) > 1 else np.asarray(image)
    colors = len(np.unique(values))
    is_flat = np.mean(values[:, 1:] == values[:, :-1]) > FLAT_SHARE if image.width > 1 else False
    return bool(colors <= FEW_COLORS or (is_flat and colors <= MANY_COLORS))


def _load(path: Path) -> Image.Image:
    """The decoded image as it is stored, in its own mode."""
    with images.opened(path) as image:
        image.load()
        return image


def _color_codes(image: Image.Image) -> np.ndarray:
    rgb = np.asarray(image.convert("RGB")).astype(np.int32)
    return rgb[..., 0] << 16 | rgb[..., 1] << 8 | rgb[..., 2]


def _through_table(path: Path, mask: Image.Image, table: ColorTable, soft_edges: bool) -> np.ndarray | None:
    """None if the table does not explain a grey or palette mask, whose values are then the classes."""
    codes, known = _color_codes(mask), np.array(sorted(table.classes))
    places = np.searchsorted(known, codes).clip(max=len(known) - 1)
    unknown = known[places] != codes
    classes = np.array([table.classes[code] for code in known.tolist()], np.uint8)[places]
    if not unknown.any() or (soft_edges and unknown.mean() < 0.5):
        return np.where(unknown, np.uint8(IGNORE), classes)
    if mask.mode in ("P", "L"):
        return None
    color = list(int(codes[unknown][0]).to_bytes(3, "big"))
    raise UserError(
        f"{path} has the colour {color}: add it to {table.path}. If the edges are anti-aliased, "
        "give --soft_edges true, and colours that are not in the table are ignored."
    )


def palette() -> np.ndarray:
    """Pascal VOC's colours for 256 classes."""
    index = np.arange(256)[:, None]
    bits = [(index >> (3 * level + np.arange(3)) & 1) << (7 - level) for level in range(3)]
    return np.sum(bits, 0).astype(np.uint8)


def to_image(classes: np.ndarray) -> Image.Image:
    """A palette image: it shows as colours, and reads back as class numbers."""
    image = Image.fromarray(classes.astype(np.uint8))
    image.putpalette(palette().tobytes())
    return image


def overlay(picture: Image.Image, classes: np.ndarray) -> Image.Image:
    return Image.blend(picture, to_image(classes).convert("RGB"), 0.55)
