"""MNIST from idx files, and pictures of digits made to look like it."""

from __future__ import annotations

import gzip
import math
import re
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from common import files
from common.errors import UserError
from common.report import log
from common.tasks import images
from common.tasks.scan import Scan

SAMPLE = Path(__file__).with_name("mnist_sample")
IMAGE_FILE = re.compile(r"(.+)-images[-.]idx3-ubyte(?:\.gz)?", re.IGNORECASE)
MEAN, STD = 0.1307, 0.3081
MAX_DIGITS = 1_000_000
UNSIGNED_BYTES = 0x0800
EMNIST = "emnist-"  # its files' names begin with this, and its images are stored transposed
# How far each of `distort`'s patterns typically moves a pixel: a shift, two slopes, three bends and two waves.
MOVE_PIXELS = np.array([1.2, 1.8, 1.8, 1.5, 1.5, 1.5, 0.4, 0.4], np.float32)


@dataclass
class Digits:
    pixels: np.ndarray  # uint8, n x 32 x 32
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """Normalised images and their labels. Indices of any shape give batches of that shape."""
        return normalise(self.pixels[indices]), self.labels[indices]

    def is_sorted(self) -> bool:
        """Whether the digits of each class lie together, so that `split_off` would take one class away."""
        classes = len(np.unique(self.labels))
        return 1 < classes < len(self) and np.count_nonzero(np.diff(self.labels)) == classes - 1

    def split_off(self, share: float) -> tuple[Digits, Digits]:
        """The first digits, and the last `share` of them."""
        cut = len(self) - max(1, round(share * len(self)))
        return Digits(self.pixels[:cut], self.labels[:cut]), Digits(self.pixels[cut:], self.labels[cut:])

    def fingerprint(self) -> str:
        return files.digest(self.pixels.tobytes() + self.labels.tobytes())


def load(folder: Path, split: str, scan: Scan | None = None) -> Digits:
    """Read the split "train" or "t10k" from anywhere under a folder."""
    image_file, pixels = _find_and_read(folder, split, "images", (28, 28))
    label_file, labels = _find_and_read(folder, split, "labels", ())
    if len(pixels) != len(labels):
        raise UserError(
            f"{image_file} has {len(pixels)} images, but {label_file} has {len(labels)} labels: use a matching pair."
        )
    scan = scan or Scan()
    is_digit = labels <= 9
    for index in np.flatnonzero(~is_digit):
        scan.problem(
            f"{label_file}, item {index + 1} has the label {labels[index]}: make it a digit, 0 to 9."
        )
    scan.report()
    if not is_digit.any():
        raise UserError(f"{label_file} holds no label from 0 to 9: check --data_url.")
    return Digits(enlarge(pixels[is_digit]), labels[is_digit].astype(np.int32))


def load_to_score(folder: Path, scan: Scan) -> Digits:
    """The test split, or else the folder's only pair of idx files, whatever their names begin with."""
    matches = (IMAGE_FILE.fullmatch(path.name) for path in files.visible_files(folder))
    prefixes = {match[1] for match in matches if match}
    split = prefixes.pop() if len(prefixes) == 1 else "t10k"
    digits = load(folder, split, scan)
    log.info(f"Scoring all of the {split} files: {len(digits)} items.")
    return digits


def normalise(pixels: np.ndarray) -> np.ndarray:
    return ((pixels / np.float32(255) - np.float32(MEAN)) / np.float32(STD))[..., None, :, :]


def random_distortions(count: int, strength: float, seed: Sequence[int]) -> np.ndarray:
    """For each of `count` images, how far `distort` moves its pixels in x and in y. Empty with no strength."""
    shape = (count if strength else 0, 2, len(MOVE_PIXELS))
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * (strength * MOVE_PIXELS)


def distort(pixels: np.ndarray, distortions: np.ndarray) -> np.ndarray:
    """Shift, rotate, scale and bend normalised images of (..., 1, 32, 32), with bilinear interpolation."""
    y, x = np.indices((32, 32), np.float32).reshape(2, -1)
    u, v = x / 15.5 - 1, y / 15.5 - 1
    wave_u, wave_v = np.sin(4 * u), np.sin(4 * v)
    patterns = np.stack([np.ones_like(u), u, v, u * u, v * v, u * v, wave_u, wave_v])
    moves = np.einsum("nap,pi->ani", distortions.reshape(-1, 2, len(patterns)), patterns)
    x, y = (x + moves[0]).clip(0, 30.999), (y + moves[1]).clip(0, 30.999)
    left, top = np.floor(x), np.floor(y)
    corner = (32 * top + left).astype(np.intp) + 1024 * np.arange(len(x))[:, None]
    flat, right_share = pixels.ravel(), x - left
    upper, lower = (
        flat.take(start) * (1 - right_share) + flat.take(start + 1) * right_share
        for start in (corner, corner + 32)
    )
    return (upper + (lower - upper) * (y - top)).reshape(pixels.shape)


def enlarge(pixels: np.ndarray) -> np.ndarray:
    """28x28 to 32x32, with the rounding of MindSpore's bilinear Resize, so weights move both ways."""
    below, sixteenths = np.divmod(14 * np.arange(32) - 1, 16)
    low, high, share = below.clip(0, 27), (below + 1).clip(0, 27), sixteenths.astype(np.uint16)
    enlarged = np.empty((len(pixels), 32, 32), np.uint8)
    for start in range(0, len(pixels), 512):
        part = pixels[start : start + 512]
        wide = part[:, :, low] * (16 - share) + part[:, :, high] * share
        upper, lower = wide[:, low] * (16 - share[:, None]), wide[:, high] * share[:, None]
        enlarged[start : start + 512] = ((upper >> 6) + (lower >> 6) + 2) >> 2
    return enlarged


def from_pictures(location: Path, scan: Scan) -> dict[str, np.ndarray]:
    """The digit in each picture of a file or folder, by the picture's name."""
    digits = {}
    for name, path in scan.images_at(location).items():
        with scan.noting_problems():
            digits[name] = from_picture(path)
    scan.report()
    if not digits:
        raise UserError(f"{location} holds no picture of a digit: check --input.")
    return digits


def from_picture(path: Path) -> np.ndarray:
    """A digit of any size, in dark or light ink, as MNIST has them: light, 20 pixels tall, centred."""
    picture = images.upright(path)
    is_light_ink = False
    if "A" in picture.mode:  # on a transparent ground, choose the ground that shows the ink
        grey, alpha = np.moveaxis(np.asarray(picture.convert("LA"), np.float32), -1, 0)
        is_light_ink = (grey * alpha).sum() > 127 * alpha.sum()
    picture = images.to_rgb(picture, "black" if is_light_ink else "white").convert("L")
    picture.thumbnail((560, 560))
    ink = np.asarray(picture, np.float32)
    ink = ink - np.median(np.concatenate([ink[0], ink[-1], ink[:, 0], ink[:, -1]]))
    ink = ink if ink.max() > -ink.min() else -ink
    if ink.max() < 8:
        raise UserError(f"{path} is blank: give a picture of one digit.")
    ink = np.where(ink > 0.25 * ink.max(), ink * 255 / ink.max(), 0)  # drops the paper's grain
    digit = Image.fromarray(ink.astype(np.uint8))
    digit = digit.crop(digit.getbbox())
    if (side := max(digit.size)) > 40 and (ink > 0).sum() < 0.12 * side * side:  # a pen line would fade away
        reach = side // 30
        digit = digit.crop((-reach, -reach, digit.width + reach, digit.height + reach))
        digit = digit.filter(ImageFilter.MaxFilter(2 * reach + 1))
    width, height = (max(1, round(20 * length / max(digit.size))) for length in digit.size)
    digit = digit.resize((width, height), Image.Resampling.LANCZOS)
    mass = np.asarray(digit, np.float32) + 1e-6
    y, x = (float((mass * axis).sum() / mass.sum()) for axis in np.indices(mass.shape))
    canvas = Image.new("L", (28, 28))
    canvas.paste(digit, (round(14 - x), round(14 - y)))
    return enlarge(np.asarray(canvas)[None])[0]


def sheet(digits: Digits, predicted: np.ndarray) -> Image.Image:
    """Fifty digits with their predictions, then up to ten mistakes, in red."""
    wrong = np.flatnonzero(predicted != digits.labels[: len(predicted)])
    shown = [*range(min(50, len(digits))), *wrong[wrong >= 50][:10]]
    picture = Image.new("RGB", (640, 80 * math.ceil(len(shown) / 10)), "white")
    for place, index in enumerate(shown):
        x, y = 64 * (place % 10), 80 * (place // 10)
        picture.paste(Image.fromarray(255 - digits.pixels[index]).resize((64, 64)), (x, y))
        text = f"{predicted[index]}, is {digits.labels[index]}" if index in wrong else f"{predicted[index]}"
        ImageDraw.Draw(picture).text(
            (x + 32 - 2 * len(text), y + 64), text, "red" if index in wrong else "green"
        )
    return picture


def _find_and_read(
    folder: Path, split: str, kind: str, item_shape: tuple[int, ...]
) -> tuple[Path, np.ndarray]:
    ending = rf"-{kind}[-.]idx{1 + len(item_shape)}-ubyte(\.gz)?"
    paths = list(files.visible_files(folder))
    found = [path for path in paths if re.fullmatch(re.escape(split) + ending, path.name, re.IGNORECASE)]
    in_emnist = rf"{EMNIST}\w+-{re.escape(split.replace('t10k', 'test'))}{ending}"
    found = found or [path for path in paths if re.fullmatch(in_emnist, path.name, re.IGNORECASE)]
    if not found:
        raise UserError(
            f"there is no {split}-{kind}-idx{1 + len(item_shape)}-ubyte, raw or .gz, under {folder}: "
            "point --data_url at MNIST's four idx files."
        )
    items = _read_idx(found[0], item_shape)
    for path in found[1:]:
        if not np.array_equal(_read_idx(path, item_shape), items):
            raise UserError(f"{found[0]} and {path} differ: remove one, or point --data_url at one data set.")
    if item_shape and found[0].name.lower().startswith(EMNIST):
        log.info(f"Turning the images of {found[0].name} upright, since EMNIST stores them transposed.")
        items = items.swapaxes(1, 2)
    return found[0], items


def _read_idx(path: Path, item_shape: tuple[int, ...]) -> np.ndarray:
    header = struct.Struct(f">{2 + len(item_shape)}I")
    try:
        with path.open("rb") as raw:
            is_packed = raw.peek(2).startswith(b"\x1f\x8b")  # browsers unpack a download and keep its name
            file = gzip.GzipFile(fileobj=raw) if is_packed else raw
            magic, count, *shape = header.unpack(file.read(header.size))
            if magic != UNSIGNED_BYTES + 1 + len(item_shape) or tuple(shape) != item_shape:
                wanted = "28x28 images" if item_shape else "labels"
                raise UserError(
                    f"{path} is not an idx file of {wanted}: check that the files were not swapped or renamed."
                )
            if not 0 < count <= MAX_DIGITS:
                raise UserError(f"{path} holds {count} items: use a set of 1 to {MAX_DIGITS:,} digits.")
            size = count * math.prod(shape)
            content = file.read(size + 1)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise UserError(f"{path} is empty, damaged or cut short ({error}): download it again.") from None
    if len(content) != size:
        raise UserError(
            f"{path} does not have the {count} items that its header promises: download it again."
        )
    return np.frombuffer(content, np.uint8).reshape(count, *shape)
