"""Photos with their captions, as one page. A browser has the Chinese fonts that a job's image lacks."""

from __future__ import annotations

import base64
import html
import io
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from common import files
from common.tasks import images
from tasks.captions import words
from tasks.captions.data import Photo

MAX_PHOTOS = 200
SAMPLES = 24
HEAD = """<!doctype html><meta charset="utf-8"><title>Captions</title>
<style>body{display:flex;flex-wrap:wrap;font:15px sans-serif} figure{width:240px;margin:10px}</style>
"""


def write(path: Path, photos: Sequence[Photo], captions: Sequence[str], square_size: int = 0) -> None:
    """With a `square_size`, the photos are squeezed as they are for the encoder."""
    page = HEAD
    for photo, caption in zip(photos[:MAX_PHOTOS], captions):
        image, buffer = images.read(photo.path), io.BytesIO()
        if square_size:
            image = Image.fromarray(images.square(photo.path, square_size))
        image.thumbnail((240, 240))
        image.save(buffer, "JPEG")
        source = "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
        page += f'<figure><img src="{source}" alt="{html.escape(photo.path.name)}">'
        page += f"<figcaption>{html.escape(caption)}</figcaption></figure>\n"
    files.write(path, page.encode(errors="replace"))


def write_samples(
    path: Path, photos: Sequence[Photo], vocabulary: list[str], max_words: int, size: int
) -> None:
    """Some photos with their first caption, as the network gets them."""
    shown = [photos[index] for index in images.spread(len(photos), SAMPLES)]
    rows = words.encode([photo.captions[0] for photo in shown], vocabulary, max_words)
    write(path, shown, [" ".join(vocabulary[number] for number in row).strip() for row in rows], size)
