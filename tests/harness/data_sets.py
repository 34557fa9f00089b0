"""Write small data sets, and read them as the scripts do."""

import gzip
import json

import numpy as np
from PIL import Image

from common.checkpoint.earlier_settings import earlier_values
from common.settings import Settings
from common.tasks import mnist
from common.tasks.scan import Scan
from tasks.segmentation import masks
from tasks.segmentation.data import Options, load

LABELS = np.array([[0, 1, 2, 255]] * 3, np.uint8)
COLORS = masks.palette()
MASK = LABELS % 255
SIZE = (64, 48)
OUTLINES = {"cat": [5, 4, 40.5, 8, 30, 33, 8, 25], "dog": [28, 20, 60, 22.5, 45, 44]}


def put(folder, name, image=None):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGB", (4, 3)) if image is None else image
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path)
    return path


def lay_out(folder, mask=LABELS, image_name="images/{}.jpg", mask_name="masks/{}.png", names="abcd"):
    for name in names:
        put(folder, image_name.format(name))
        put(folder, mask_name.format(name), mask)


def read(folder, scan=None, **options):
    return load(folder, 0, -1, "", 0.25, Options(**options), scan)


def stored_scan():
    """The scan of a run that an earlier release stored."""
    return Scan(Settings(**earlier_values(Settings(), {})))


def pairs_of(data):
    return sorted(pair for pairs in data.splits.values() for pair in pairs)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")


def write_labelme(path, outlines=OUTLINES, size=SIZE):
    shapes = [
        {"label": name, "points": np.reshape(points, (-1, 2)).tolist(), "shape_type": "polygon"}
        for name, points in outlines.items()
    ]
    stale_path = "..\\old\\name.jpg"
    write_json(
        path, {"shapes": shapes, "imagePath": stale_path, "imageWidth": size[0], "imageHeight": size[1]}
    )


def unpack_sample(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for path in mnist.SAMPLE.glob("*.gz"):
        (folder / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    return folder
