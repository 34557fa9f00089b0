"""Find and open images, whatever their mode, with an error that names the file."""

from __future__ import annotations

import functools
import io
import itertools
import math
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image, ImageDraw, ImageOps, UnidentifiedImageError

from common import files
from common.errors import UserError
from common.report import log
from common.tasks import pixels

T = TypeVar("T")

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
MAX_PIXELS = 80_000_000
EXIF_ORIENTATION = 0x0112
OUTLIER_PERCENT = 0.1  # of the pixels at each end, such as dead and hot ones, which set no range
DARK = 64
LEGEND_ROW = 16


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def plain(name: str) -> str:
    """A name as it compares: macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name)


def find(path: Path, list_files: Callable[[Path], Iterable[Path]] = files.visible_files) -> dict[str, Path]:
    """One image, or all under a folder, by their names relative to it."""
    if path.is_file():
        return {path.name: path}
    found = {file.relative_to(path).as_posix(): file for file in list_files(path) if is_image(file)}
    if not found:
        raise UserError(f"{path} holds no images: give a file or folder of {', '.join(SUFFIXES)}.")
    return found


def by_stem(found: dict[str, Path]) -> dict[str, Path]:
    """The same images, named without their suffixes unless two would then collide."""
    stems = {name: os.path.splitext(name)[0] for name in found}
    counts = Counter(stems.values())
    return {stem if counts[stem] == 1 else name: found[name] for name, stem in stems.items()}


def grid(rows: list[list[Image.Image]], width: int = 400) -> Image.Image:
    """Rows of pictures on one sheet, each picture scaled to the same width."""
    scaled = [[ImageOps.contain(image, (width, 2 * width)) for image in row] for row in rows]
    tops = np.cumsum([0, *(max(image.height for image in row) + 4 for row in scaled)]).tolist()
    sheet = Image.new("RGB", ((width + 4) * max(map(len, rows)), tops[-1]), "white")
    for top, row in zip(tops, scaled):
        for column, image in enumerate(row):
            sheet.paste(image, (column * (width + 4), top))
    return sheet


def with_legend(picture: Image.Image, entries: Sequence[tuple[tuple[int, ...], str]]) -> Image.Image:
    """The picture above a strip of colours with their texts. The font has only Latin letters."""
    zoom = max(1, round(picture.width / 700))
    strip = Image.new("RGB", (math.ceil(picture.width / zoom), LEGEND_ROW * (len(entries) + 1)), "white")
    pen, x, y = ImageDraw.Draw(strip), 4, 3
    for color, text in entries:
        text = text.encode("latin-1", "ignore").decode("latin-1").replace("\n", " ").strip()
        width = 16 + math.ceil(pen.textlength(text)) + 12
        if x > 4 and x + width > strip.width:
            x, y = 4, y + LEGEND_ROW
        pen.rectangle((x, y, x + 11, y + 11), color, "black")
        pen.text((x + 16, y), text, "black")
        x += width
    strip = strip.crop((0, 0, strip.width, y + LEGEND_ROW))
    sheet = Image.new("RGB", (picture.width, picture.height + strip.height * zoom))
    sheet.paste(picture)
    sheet.paste(strip.resize((strip.width * zoom, strip.height * zoom)), (0, picture.height))
    return sheet


def spread(count: int, wanted: int) -> list[int]:
    """Up to `wanted` indices, evenly spaced over `count` items."""
    return np.linspace(0, count - 1, min(count, wanted)).round().astype(int).tolist()


def spread_with_rotated(paths: Sequence[Path], wanted: int) -> list[int]:
    """As `spread`, but photos with an EXIF rotation come first, since their labels are the likeliest to be off."""
    rotated = (index for index in spread(len(paths), 2000) if pending_turn(paths[index]) != 1)
    chosen = [*itertools.islice(rotated, wanted // 2), *spread(len(paths), wanted)]
    return list(dict.fromkeys(chosen))[:wanted]


def hold_out(items: list[T], share: float, name: Callable[[T], str]) -> tuple[list[T], list[T]]:
    """Split off a validation share. Names alone seed the choice, so every run of a data set agrees."""
    shuffled = sorted(range(len(items)), key=lambda index: files.digest(os.fsencode(name(items[index]))))
    count = min(max(1, round(share * len(items))), len(items) - 1)
    kept, held = sorted(shuffled[count:]), sorted(shuffled[:count])
    return [items[index] for index in kept], [items[index] for index in held]


def load(path: Path) -> Image.Image:
    """The decoded image as it is stored, in its own mode."""
    with _opened(path) as image:
        image.load()
        return image


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps a plain TIFF into memory, and scrambles it if it has an EXIF rotation.
        with path.open("rb") as file, Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UserError(f"{path} is over the limit of {MAX_PIXELS:,} pixels: scale it down.")
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise UserError(f"{path} is not a readable image ({reason}): replace or remove it.") from None


def inspect(path: Path) -> dict[str, Any]:
    """Decode an image, and say its upright "size", its EXIF "turn", and the "range" of values above 8 bits.

    Such an image "is_dark" if it is almost black when no range scales it.
    """
    with _opened(path) as image:
        is_deep = pixels.is_deep(image)
        facts: dict[str, Any] = {"turn": exif_turn(image)}
        image.load()
        # Pillow has turned a TIFF by now, and has dropped its tag.
        facts["size"] = image.size[::-1] if exif_turn(image) > 4 else image.size
        if pixels.has_extra_band(image):
            facts["has_extra_band"] = True
        shown = pixels.without_extra_band(image)
        facts["is_dark"] = is_deep and bool(np.asarray(pixels.to_rgb(shown, "black")).max() < DARK)
        values = pixels.deep_values(io.BytesIO(path.read_bytes())) if is_deep else None
    if values is not None and (finite := values[np.isfinite(values)]).size:
        low, high = np.percentile(finite, [OUTLIER_PERCENT, 100 - OUTLIER_PERCENT]).tolist()
        facts["range"] = [low, high] if low < high else [float(finite.min()), float(finite.max())]
    return facts


def pending_turn(path: Path) -> int:
    """The EXIF turn that `load` leaves undone."""
    with _opened(path) as image:
        return exif_turn(image) if "exif" in image.info else 1


def exif_turn(image: Image.Image) -> int:
    turn = image.getexif().get(EXIF_ORIENTATION, 1)
    return int(turn) if turn in range(1, 9) else 1


def read(path: Path, pixel_range: Sequence[float] = ()) -> Image.Image:
    """The image as upright RGB. Values above 8 bits are scaled from `pixel_range`, if there is one."""
    if not pixel_range:
        return to_rgb(upright(path))
    with _opened(path):
        return pixels.read(io.BytesIO(path.read_bytes()), pixel_range)


def to_rgb(image: Image.Image, background: str = "white") -> Image.Image:
    rgb = pixels.to_rgb(image, background)
    if image.mode.startswith(("I", "F")) and np.asarray(rgb).max() < DARK:
        _warn_of_lost_contrast()
    return rgb


@functools.cache
def _warn_of_lost_contrast() -> None:
    log.warning(
        "a 16-bit or float image uses little of its range, so the network gets it almost black: save such "
        "images with 8 bits, or give --pixel_range LOW,HIGH if this script has that flag"
    )


def upright(path: Path) -> Image.Image:
    """The image turned as a viewer shows it."""
    image = pixels.without_extra_band(load(path))
    return ImageOps.exif_transpose(image) or image


def square(path: Path, size: int) -> np.ndarray:
    """The whole image as RGB, squeezed into a square."""
    return np.asarray(to_rgb(upright(path)).resize((size, size), Image.Resampling.BICUBIC))


def save(image: Image.Image, path: Path) -> None:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG" if path.suffix == ".jpg" else "PNG")
    files.write(path, buffer.getvalue())
