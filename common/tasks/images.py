"""Find and open images, whatever their mode, with an error that names the file."""

from __future__ import annotations

import io
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps

from common import files
from common.errors import UserError

T = TypeVar("T")

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
MAX_PIXELS = 80_000_000


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def plain(name: str) -> str:
    """A name as it compares: macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name)


def find(path: Path) -> dict[str, Path]:
    """One image, or all under a folder, by their names relative to it."""
    if path.is_file():
        return {path.name: path}
    found = {file.relative_to(path).as_posix(): file for file in files.visible_files(path) if is_image(file)}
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


def check(path: Path) -> None:
    """Read the header alone."""
    with _opened(path):
        pass


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UserError(f"{path} is over the limit of {MAX_PIXELS:,} pixels: scale it down.")
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is not a readable image ({error}): replace or remove it.") from None


def to_rgb(image: Image.Image, background: str = "white") -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip 16 bits, not scale them
        values = np.asarray(image, np.float32)
        image = Image.fromarray((values / (257 if values.max() > 255 else 1)).clip(0, 255).astype(np.uint8))
    if "A" in image.mode or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))
    return image.convert("RGB")


def upright(path: Path) -> Image.Image:
    """The image turned as a viewer shows it."""
    image = load(path)
    return ImageOps.exif_transpose(image) or image


def square(path: Path, size: int) -> np.ndarray:
    """The whole image as RGB, squeezed into a square."""
    return np.asarray(to_rgb(upright(path)).resize((size, size), Image.Resampling.BICUBIC))


def save(image: Image.Image, path: Path) -> None:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG" if path.suffix == ".jpg" else "PNG")
    files.write(path, buffer.getvalue())
