"""Feed mutated files to every parser of ours, in 2 GB: python -m tests.fuzz FOLDER ROUNDS SEED

Each must read the file, or refuse it with a UserError, within seconds.
"""

import gzip
import io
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

from common.args import parse
from common.errors import UserError
from common.report import log
from common.storage import archives
from common.tasks import mnist
from common.tasks.captions import data
from common.tasks.segmentation import masks
from common.tasks.text import labels
from config import DBNetConfig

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


SEEDS = {
    "a.yaml": (
        read_yaml,
        b"lr: 0.1\nnet: DBnet\ntrain:\n  batch_size: 4\neval:\n  eval_size: [64, 96]\nbias: yes\n",
    ),
    "gt_a.txt": (labels.read_icdar, b"1,2,30,2,30,20,1,20,word\n1,2,3,2,3,9,1,9,###\n"),
    "res_a.txt": (labels.read_detections, b"1,2,30,2,30,20,1,20,0.9\n"),
    "paddle.txt": (
        lambda path: (labels.is_paddle(path), list(labels.read_paddle(path))),
        b'a.jpg\t[{"transcription": "x", "points": [[1, 2], [9, 2], [9, 8], [1, 8]]}]\n',
    ),
    "colors.csv": (masks.read_color_table, b"name,r,g,b\nsky,1,2,3\nvoid,0,0,0\n"),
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
