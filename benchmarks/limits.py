"""The time and memory that it takes to refuse oversized input: python -m benchmarks.limits

Each reader runs in a process of its own. The files are sparse or compressed, so they need little disk space.
"""

from __future__ import annotations

import gzip
import struct
import sys
import tarfile
import tempfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks.measure import python
from common.errors import UserError
from common.files import MB
from common.storage import archives
from common.tasks import mnist
from tasks.captions import data as captions
from tasks.segmentation import data as segmentation
from tasks.text import data as text

AIM_SECONDS, AIM_MB = 5, 500
TAR_FILES = 100_000  # stands in for the limit, since a tar has no index and must be counted to the end


def sparse(start: bytes, path: Path) -> None:
    with path.open("wb") as file:
        file.write(start)
        file.truncate(2048 * MB)


def packed_idx(count: int, path: Path) -> None:
    header = struct.pack(">4I", 0x803, count, 28, 28)
    path.write_bytes(gzip.compress(header) + gzip.compress(bytes(16 * MB)) * 128)


def packed_mat(path: Path) -> None:
    packer = zlib.compressobj(1)
    content = b"".join(packer.compress(bytes(MB)) for _ in range(1024)) + packer.flush()
    path.write_bytes(b"MATLAB 5.0".ljust(124) + b"\0\1IM" + struct.pack("<2I", 15, len(content)) + content)


def zip_of_many_files(path: Path) -> None:
    """Every entry of its list is the same empty file."""
    count = archives.MAX_FILES + 1
    entry = b"PK\1\2" + bytes(24) + struct.pack("<H", 1) + bytes(16) + b"a"
    size = count * len(entry)
    with path.open("wb") as file:
        file.writelines(entry for _ in range(count))
        file.write(struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, 45, 45, 0, 0, count, count, size, 0))
        file.write(struct.pack("<4sIQI", b"PK\6\7", 0, size, 1))
        file.write(struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 0xFFFF, 0xFFFF, size, 0, 0))


def tar_of_many_files(path: Path) -> None:
    path.write_bytes(gzip.compress(tarfile.TarInfo("a").tobuf() * 1000) * (TAR_FILES // 1000 + 1))


def tar_of_a_huge_file(path: Path) -> None:
    member = tarfile.TarInfo("a")
    member.size = (archives.DEFAULT_LIMIT_GB + 1) * 10**9
    path.write_bytes(gzip.compress(member.tobuf() + bytes(MB)))


def read_digits(path: Path) -> None:
    mnist.load(path.parent, "train")


def read_text(path: Path) -> None:
    text.load(path.parent, ("", ""), ("", ""), 0.1)


def read_captions(path: Path) -> None:
    captions.load(path.parent)


def read_shapes(path: Path) -> None:
    segmentation.load(path.parent, 0, -1, "", 0.1)


def read_masks(path: Path) -> None:
    Image.new("L", (8, 8)).save(path.with_name("a_mask.png"))
    read_shapes(path)


def unpack(path: Path) -> None:
    archives.unpack(path, path.with_name("unpacked"))


def unpack_with_a_lower_limit(path: Path) -> None:
    archives.MAX_FILES = TAR_FILES
    unpack(path)


Step = Callable[[Path], None]
IDX = "train-images-idx3-ubyte"
# Each case has a file's name, what writes the file, and what reads it.
CASES: dict[str, tuple[str, Step, Step]] = {
    "idx of 2 GB": (IDX, partial(sparse, struct.pack(">4I", 0x803, 2_700_000, 28, 28)), read_digits),
    "packed idx of 2 GB": (IDX, partial(packed_idx, 2_700_000), read_digits),
    "packed idx with 2 GB too much": (IDX, partial(packed_idx, 60_000), read_digits),
    "ICDAR file of 2 GB": ("gt_a.txt", partial(sparse, b""), read_text),
    "PaddleOCR file of 2 GB": ("Label.txt", partial(sparse, b"a.jpg\t[{"), read_text),
    "MATLAB file that unpacks to 1 GB": ("poly_gt_a.mat", packed_mat, read_text),
    "LabelMe file of 2 GB": ("a.json", partial(sparse, b'{"shapes":'), read_shapes),
    "COCO file of 2 GB": ("coco.json", partial(sparse, b'{"segmentation":'), read_shapes),
    "colour table of 2 GB": ("colors.csv", partial(sparse, b""), read_masks),
    "class list of 2 GB": ("class_names.txt", partial(sparse, b""), read_masks),
    "split list of 2 GB": ("val.txt", partial(sparse, b""), read_masks),
    "captions of 2 GB": ("captions.csv", partial(sparse, b"image,caption\n"), read_captions),
    "zip of too many files": ("a.zip", zip_of_many_files, unpack),
    "tar of a file of 201 GB": ("a.tar.gz", tar_of_a_huge_file, unpack),
    f"tar, counted to {TAR_FILES:,} files": ("a.tar.gz", tar_of_many_files, unpack_with_a_lower_limit),
}


def refuse(case: str, path: str) -> None:
    _, _, read = CASES[case]
    try:
        read(Path(path))
    except UserError as error:
        print(str(error).splitlines()[-1].strip().replace(path, Path(path).name))
    else:
        sys.exit(f"{case}: the input was accepted")


def main() -> None:
    print(f"The aim is {AIM_SECONDS} s and {AIM_MB} MB, with the start of Python.")
    for case, (name, write, _) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            Image.new("RGB", (8, 8)).save(Path(folder, "a.jpg"))
            write(Path(folder, name))
            cost = python("-m", "benchmarks.limits", case, Path(folder, name))
        verdict = "ok" if cost.seconds <= AIM_SECONDS and cost.peak_mb <= AIM_MB else "OVER"
        refusal = cost.output.splitlines()[-1]
        print(f"{case:34} {cost.seconds:5.1f} s {cost.peak_mb:5.0f} MB  {verdict:4}  {refusal}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        refuse(*sys.argv[1:])
    else:
        main()
