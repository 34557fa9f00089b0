"""From an image file to 8-bit RGB, keeping the contrast of 16-bit and float images.

The ModelArts package gets a copy of this file. So it imports nothing from the project, and runs on Python 3.7.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

# How Pillow unpacks 16-bit colour: it keeps each value's high byte. The other byte order gives the low byte.
OTHER_BYTE_ORDER = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}
GEOTIFF_TAGS = (33550, 33922, 34264, 34735)  # each places the image on the map
EXTRA_SAMPLES_TAG, PREMULTIPLIED_ALPHA = 338, (1,)


def read(file: Any, pixel_range: Sequence[float] = ()) -> Image.Image:
    """The image in an open file, turned as a viewer shows it. `pixel_range` is ignored for an 8-bit image."""
    values = deep_values(file) if pixel_range else None
    if values is None:
        with Image.open(file) as image:
            return to_rgb(upright(without_extra_band(image)))
    low, high = pixel_range
    scaled = (np.nan_to_num(values, nan=low).clip(low, high) - low) * (255 / (high - low))
    return Image.fromarray(scaled.round().astype(np.uint8)).convert("RGB")


def to_rgb(image: Image.Image, background: str = "white") -> Image.Image:
    """With no range to go by, a 16-bit image is taken to use all of its bits."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip 16 bits, not scale them
        values = np.asarray(image, np.float32)
        image = Image.fromarray((values / (257 if values.max() > 255 else 1)).clip(0, 255).astype(np.uint8))
    if "A" in image.mode or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))
    return image.convert("RGB")


def has_extra_band(image: Any) -> bool:
    """Whether a TIFF's last band is a measurement, such as infrared. GDAL tags it as alpha all the same.

    A real alpha band is mostly opaque where it shows anything. In a GeoTIFF, it only cuts out the covered area.
    """
    if image.format != "TIFF" or image.mode not in ("RGBA", "LA"):
        return False
    if image.tag_v2.get(EXTRA_SAMPLES_TAG) == PREMULTIPLIED_ALPHA:
        return False
    counts = image.getchannel("A").histogram()
    is_geotiff = any(tag in image.tag_v2 for tag in GEOTIFF_TAGS)
    return bool(sum(counts[1:255]) > (0 if is_geotiff else counts[255]))


def without_extra_band(image: Image.Image) -> Image.Image:
    """Call it on the image as it was opened, since a copy has lost its tags."""
    return image.convert(image.mode[:-1]) if has_extra_band(image) else image


def is_deep(image: Any) -> bool:
    """Whether an image that is open, and not yet loaded, has more than 8 bits for each value."""
    return image.mode.startswith(("I", "F")) or any(
        _raw_mode(tile)[-4:] in OTHER_BYTE_ORDER for tile in image.tile
    )


def deep_values(file: Any) -> np.ndarray | None:
    """The stored values of a 16-bit or float image, as H x W or H x W x 3. None for an 8-bit image."""
    with Image.open(file) as image:
        if not is_deep(image):
            return None
        values = np.asarray(upright(image), np.float32)
    if values.ndim == 2:
        return values
    with Image.open(file) as image:
        image.tile = [_for_low_bytes(tile) for tile in image.tile]
        low_bytes = np.asarray(upright(image), np.float32)
    return (256 * values + low_bytes)[..., :3]


def upright(image: Image.Image) -> Image.Image:
    image.load()
    return ImageOps.exif_transpose(image) or image


def _raw_mode(tile: Any) -> str:
    arguments = tile[3]
    mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return mode if isinstance(mode, str) and mode.startswith("RGB") else ""


def _for_low_bytes(tile: Any) -> Any:
    mode = _raw_mode(tile)
    swapped = mode[:-4] + OTHER_BYTE_ORDER[mode[-4:]]
    arguments = (swapped, *tile[3][1:]) if isinstance(tile[3], tuple) else swapped
    return tile._replace(args=arguments) if hasattr(tile, "_replace") else (*tile[:3], arguments)
