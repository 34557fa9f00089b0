"""Photos with their captions, as one page. A browser has the Chinese fonts that a job's image lacks."""

from __future__ import annotations

import base64
import html
import io
from collections.abc import Sequence
from pathlib import Path

from common import files
from common.tasks import images
from common.tasks.captions.data import Photo

MAX_PHOTOS = 200
HEAD = """<!doctype html><meta charset="utf-8"><title>Captions</title>
<style>body{display:flex;flex-wrap:wrap;font:15px sans-serif} figure{width:240px;margin:10px}</style>
"""


def write(path: Path, photos: Sequence[Photo], captions: Sequence[str]) -> None:
    page = HEAD
    for photo, caption in zip(photos[:MAX_PHOTOS], captions):
        image, buffer = images.to_rgb(images.upright(photo.path)), io.BytesIO()
        image.thumbnail((240, 240))
        image.save(buffer, "JPEG")
        source = "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
        page += f'<figure><img src="{source}" alt="{html.escape(photo.path.name)}">'
        page += f"<figcaption>{html.escape(caption)}</figcaption></figure>\n"
    files.write(path, page.encode(errors="replace"))
