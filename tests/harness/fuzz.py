"""Feed mutated files to every parser of ours, in 2 GB: python -m tests.harness.fuzz FOLDER ROUNDS SEED

Each must read the file, or refuse it with a UserError, within seconds.
"""

import base64
import gzip
import importlib.util
import io
import json
import logging
import random
import resource
import shutil
import signal
import struct
import sys
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path

from PIL import Image

from common import files
from common.args import parse
from common.errors import UserError
from common.frameworks.imagenet import pth
from common.report import log
from common.settings import Settings
from common.storage import archives
from common.tasks import mnist
from common.tasks.scan import Scan
from config import DBNetConfig
from tasks import labelme
from tasks.captions import data
from tasks.segmentation import class_list, color_table
from tasks.segmentation import data as segmentation
from tasks.text import labels, layout

PIECES = [
    *(
        b"\0",
        b"\n",
        b"\r",
        b"\t",
        b",",
        b";",
        b'"',
        b"'",
        b"#",
        b"-",
        b"[",
        b"]",
        b"{",
        b"}",
        b":",
        b"&a ",
        b"*a",
        b"\\",
    ),
    *(
        b"\xff\xfe",
        b"\xef\xbb\xbf",
        b"\xc2\xb2",
        b"\\ud800",
        b"\\u0000",
        b"../",
        b"null",
        b"true",
        b"nan",
        b"1e999",
        b"[]",
    ),
    *(b"9" * 5000, b"[" * 5000, b" " * 20000, b"a" * 200_000, b",1" * 20000, b".jpg" * 5000, b"\xff" * 4),
]


def packed(kind):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(zipfile.ZipInfo("a/b.txt"), "text")
            archive.writestr(zipfile.ZipInfo("c"), "text" * 99, zipfile.ZIP_DEFLATED)
    else:
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            archive.addfile(tarfile.TarInfo("a/" + "long" * 30))
    return buffer.getvalue()[:2048]


def read_yaml(path):
    try:
        parse(DBNetConfig, ["--config_path", str(path)])
    except SystemExit as ending:
        assert ending.code == 2


def read_captions(path):
    with suppress(UserError):
        data.load(path.parent)  # this way it must first be recognised
    data.load(path.parent, path.name)


def unpack(path):
    archives.unpack(path, path.parent / "unpacked")


def read_segmentation(path):
    """Through the whole reader, so that the shapes are drawn too. --mode eval accepts a single image."""
    segmentation.load(path.parent, 0, -1, "", 0.1, scan=Scan(Settings(mode="eval")))


def read_with_a_mask(path):
    mask = path.with_name("a_mask.png")
    if not mask.exists():
        Image.frombytes("L", (4, 4), bytes([0, 1] * 8)).save(mask)
    read_segmentation(path)


def read_text_regions(path):
    scan = Scan()
    layout.find(path.parent, scan)
    scan.report()


def labelme_file(kinds):
    stencil = io.BytesIO()
    Image.new("L", (2, 2), 1).save(stencil, "PNG")
    points = [[0, 0], [3, 0.5], [2, 3]]
    shapes = [
        {"label": kind, "shape_type": kind, "points": points[: labelme.LEAST_POINTS[kind]]} for kind in kinds
    ]
    shapes[-1]["mask"] = base64.b64encode(stencil.getvalue()).decode()
    return json.dumps({"shapes": shapes, "imagePath": "a.jpg", "imageWidth": 4, "imageHeight": 4}).encode()


def coco_file():
    segmentations = [
        [[0, 0, 3, 0.5, 2, 3]],
        {"size": [4, 4], "counts": [6, 10]},
        {"size": [4, 4], "counts": "6:"},
    ]
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 4, "height": 4}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": each} for each in segmentations],
        "categories": [{"id": 1, "name": "cat"}],
    }
    return json.dumps(content).encode()


def legacy_pth():
    """One tensor of two values, as PyTorch saved it before 1.6. The pickles are in the text protocol."""
    tensor = b"ctorch._utils\n_rebuild_tensor_v2\n((Vstorage\nctorch\nFloatStorage\nV0\ntQI0\n(I2\nt(I1\nttR"
    pickles = [b"L%dL\n" % pth.LEGACY_MAGIC, b"I1001\n", b"(d", b"(Vweight\n" + tensor + b"d", b"(V0\nl"]
    return b".".join([*pickles, struct.pack("<q2f", 2, 1, 2)])


SEEDS = {
    "a.yaml": (
        read_yaml,
        b"lr: 0.1\nnet: DBnet\ntrain:\n  batch_size: 4\neval:\n  eval_size: [64, 96]\nbias: yes\n",
    ),
    "gt_a.txt": (labels.read_icdar, b"1,2,30,2,30,20,1,20,word\n1,2,3,2,3,9,1,9,###\n"),
    "res_a.txt": (labels.read_detections, b"1,2,30,2,30,20,1,20,0.9\n"),
    "paddle.txt": (
        lambda path: (
            labels.is_paddle(path),
            labels.parse_paddle_row(path.name, files.read_text(path, 1)),
        ),
        b'a.jpg\t[{"transcription": "x", "points": [[1, 2], [9, 2], [9, 8], [1, 8]]}]\n',
    ),
    "colors.csv": (color_table.read, b"name,r,g,b\nsky,1,2,3\nvoid,0,0,0\n"),
    "labels.txt": (class_list.read, b"__ignore__\n_background_\ncat\n"),
    "_classes.csv": (read_with_a_mask, b"Pixel Value, Class\n0, background\n1, cat\n"),
    "val.txt": (read_with_a_mask, b"a.jpg a_mask.png\n"),
    "a.json": (read_segmentation, labelme_file(["polygon", "circle", "line", "mask"])),
    "words.json": (read_text_regions, labelme_file(["polygon", "rectangle"])),
    "poly_gt_a.txt": (
        read_text_regions,
        b"x: [[0 3\n 2]], y: [[0 1 3]], ornt: [u'h'], transcriptions: [u'a']\n",
    ),
    "a.pth": (pth.read, legacy_pth()),
    "aic.json": (read_captions, b'[{"image_id": "a.jpg", "caption": ["a dog", "a cat"]}]'),
    "coco.json": (
        read_captions,
        b'{"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "a dog"}]}',
    ),
    "token.txt": (read_captions, b"a.jpg#0\ta dog .\na.jpg#zhc#1 a cat\n"),
    "captions.csv": (read_captions, b'image,split,caption\na.jpg,train,"a, dog"\na.jpg,train,cat\n'),
    "train-labels-idx1-ubyte": (
        lambda path: mnist.load(path.parent, "train"),
        struct.pack(">2I", 2049, 1) + b"\7",
    ),
    "train-labels-idx1-ubyte.gz": (
        lambda path: mnist.load(path.parent, "train"),
        gzip.compress(struct.pack(">2I", 2049, 1) + b"\7", mtime=0),
    ),
    "a.zip": (unpack, packed("zip")),
    "a.tar": (unpack, packed("tar")),
}
if importlib.util.find_spec("pycocotools"):  # an optional extra
    SEEDS["instances.json"] = (read_segmentation, coco_file())


def mutated(content, chance):
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(content) + 1)
        end = start + chance.choice([0, 0, 1, 1, 4, 20, len(content)])
        piece = chance.choice(
            [b"", chance.randbytes(1), content[start:end] * 2, *chance.choices(PIECES, k=3)]
        )
        content = content[:start] + piece + content[end:]
    return content


def main(root, rounds, seed):
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
    log.setLevel(logging.CRITICAL)
    signal.signal(signal.SIGVTALRM, lambda *_: sys.exit("it takes too long"))
    chance, refused = random.Random(seed), 0
    for name, (read, content) in SEEDS.items():
        path = root / name.replace(".", "_") / name
        path.parent.mkdir()
        Image.new("L", (4, 4)).save(path.parent / "a.jpg")
        (path.parent / "train-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 2051, 1, 28, 28) + bytes(784)
        )
        path.write_bytes(content)
        read(path)
        for _ in range(rounds):
            path.unlink()  # ext4 would wait for the disk before it overwrites a file
            path.write_bytes(mutated(content, chance))
            shutil.rmtree(path.parent / "unpacked", ignore_errors=True)
            signal.setitimer(signal.ITIMER_VIRTUAL, 10)
            try:
                read(path)
            except UserError:
                refused += 1
            except BaseException:
                print(f"the input is in {path}", file=sys.stderr)
                raise
    return refused


if __name__ == "__main__":
    print(main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])))
