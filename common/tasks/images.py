"""Find and open images, whatever their mode, with an error that names the file."""

from __future__ import annotations

import io
import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps, UnidentifiedImageError

from common import files
from common.errors import UserError
from common.tasks import pixels
from common.tasks.pixels import to_rgb

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
MAX_PIXELS = 80_000_000
EXIF_ORIENTATION = 0x0112
DARK = 64
NEARLY_OPAQUE = 240
MAX_STEM_BYTES = 255 - len("_overlay.jpg")  # a file's name has at most 255 bytes
LEGEND_ROW = 16
CHINESE_FONTS = ("NotoSansCJK-Regular.ttc", "wqy-zenhei.ttc", "msyh.ttc", "STHeiti Light.ttc")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def by_stem(found: dict[str, Path]) -> dict[str, Path]:
    """The same images, by names for their results: without the suffix, unless two would then collide."""
    stems = {name: os.path.splitext(name)[0] for name in found}
    counts = Counter(stems.values())
    return {_shortened(stem if counts[stem] == 1 else name): found[name] for name, stem in stems.items()}


def _shortened(name: str) -> str:
    """Leave room for an ending. A digest keeps apart the names that begin alike."""
    folder, slash, stem = name.rpartition("/")
    encoded = os.fsencode(stem)
    if len(encoded) <= MAX_STEM_BYTES:
        return name
    return f"{folder}{slash}{encoded[:200].decode(errors='ignore')}-{files.digest(encoded)[:8]}"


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
    """The picture above a strip of colours with their texts."""
    zoom = max(1, round(picture.width / 700))
    strip = Image.new("RGB", (math.ceil(picture.width / zoom), LEGEND_ROW * (len(entries) + 1)), "white")
    pen, x, y = ImageDraw.Draw(strip), 4, 3
    font = _chinese_font() if any(not text.isascii() for _, text in entries) else None
    for color, text in entries:
        # Pillow's own font would draw a box for any letter that is not ASCII.
        text = " ".join(word for word in text.split() if font or word.isascii())
        width = 16 + math.ceil(pen.textlength(text, font)) + 12
        if x > 4 and x + width > strip.width:
            x, y = 4, y + LEGEND_ROW
        pen.rectangle((x, y, x + 11, y + 11), color, "black")
        pen.text((x + 16, y), text, "black", font)
        x += width
    strip = strip.crop((0, 0, strip.width, y + LEGEND_ROW))
    sheet = Image.new("RGB", (picture.width, picture.height + strip.height * zoom))
    sheet.paste(picture)
    sheet.paste(strip.resize((strip.width * zoom, strip.height * zoom)), (0, picture.height))
    return sheet


def _chinese_font() -> ImageFont.FreeTypeFont | None:
    for name in CHINESE_FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, 12)
    return None


def spread(count: int, wanted: int) -> list[int]:
    """Up to `wanted` indices, evenly spaced over `count` items."""
    return np.linspace(0, count - 1, min(count, wanted)).round().astype(int).tolist()


def spread_with_rotated(paths: Sequence[Path], wanted: int) -> list[int]:
    """As `spread`, but photos with an EXIF rotation come first, since their labels are the likeliest to be off."""
    rotated = (index for index in spread(len(paths), 2000) if pending_turn(paths[index]) != 1)
    chosen = [*itertools.islice(rotated, wanted // 2), *spread(len(paths), wanted)]
    return list(dict.fromkeys(chosen))[:wanted]


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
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
    """Decode an image, and say its upright "size", its EXIF "turn", and what is unusual about its pixels."""
    with opened(path) as image:
        is_deep = pixels.is_deep(image)
        facts: dict[str, Any] = {"turn": exif_turn(image), "is_deep": is_deep}
        image.load()
        # Pillow has turned a TIFF by now, and has dropped its tag.
        facts["size"] = image.size[::-1] if exif_turn(image) > 4 else image.size
        shown = pixels.without_extra_band(image)
        facts["has_extra_band"] = shown is not image
        facts["is_dark"] = is_deep and bool(np.asarray(to_rgb(shown, "black")).max() < DARK)
        if shown.mode in ("RGBA", "LA"):
            partly_transparent = sum(shown.getchannel("A").histogram()[1:NEARLY_OPAQUE])
            facts["is_faint"] = partly_transparent > shown.width * shown.height / 2
    return facts


def pending_turn(path: Path) -> int:
    """The EXIF turn that decoding leaves undone."""
    with opened(path) as image:
        return exif_turn(image) if "exif" in image.info else 1


def exif_turn(image: Image.Image) -> int:
    turn = image.getexif().get(EXIF_ORIENTATION, 1)
    return int(turn) if turn in range(1, 9) else 1


def read(path: Path, pixel_range: Sequence[float] = ()) -> Image.Image:
    """The image as upright RGB. Values above 8 bits are scaled from `pixel_range`, if there is one."""
    with opened(path):
        return pixels.read(io.BytesIO(path.read_bytes()), pixel_range)


def upright(path: Path) -> Image.Image:
    """The image turned as a viewer shows it."""
    with opened(path) as image:
        return pixels.upright(pixels.without_extra_band(image))


def square(path: Path, size: int) -> np.ndarray:
    """The whole image as RGB, squeezed into a square."""
    return np.asarray(read(path).resize((size, size), Image.Resampling.BICUBIC))


def save(image: Image.Image, path: Path) -> None:
    with files.replacing(path) as temporary:
        image.save(temporary, "JPEG" if path.suffix == ".jpg" else "PNG")
