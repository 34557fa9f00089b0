import gzip
import shutil
import struct

import numpy as np
import pytest

from common.errors import UserError
from common.tasks import mnist
from common.tasks.scan import Scan
from tests.harness.data_sets import unpack_sample

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def test_any_layout_is_the_same_data(tmp_path):
    nested = unpack_sample(tmp_path / "a/b/train")
    (nested / IMAGES).rename(nested / "train-images.idx3-ubyte")
    (nested / LABELS).rename(nested / f"{LABELS}.gz")  # unpacked by a browser
    shutil.copy(mnist.SAMPLE / f"{IMAGES}.gz", tmp_path)
    assert mnist.load(tmp_path, "train").fingerprint() == mnist.load(mnist.SAMPLE, "train").fingerprint()


@pytest.mark.parametrize(
    ("name", "edit", "expected"),
    [
        (IMAGES, lambda raw: raw[:-5], "its header promises"),
        (IMAGES, lambda raw: gzip.compress(raw, 1)[:-99], "cut short"),
        (IMAGES, lambda raw: b"", "empty"),
        (IMAGES, lambda raw: struct.pack(">II", 0x801, 8) + bytes(8), "not an idx file of 28x28 images"),
        (IMAGES, lambda raw: struct.pack(">IIII", 0x803, 0, 28, 28), "holds 0 items"),
        (IMAGES, lambda raw: struct.pack(">IIII", 0x803, 2**32 - 1, 28, 28), "1 to 1,000,000"),
        (LABELS, lambda raw: struct.pack(">II", 0x801, 2) + bytes(2), "5000 images, but"),
        (LABELS, lambda raw: raw[:-1] + b"\x0b", "label 11"),
    ],
)
def test_bad_file_is_named(tmp_path, name, edit, expected):
    path = unpack_sample(tmp_path) / name
    path.write_bytes(edit(path.read_bytes()))
    with pytest.raises(UserError, match=expected) as refusal:
        mnist.load(tmp_path, "train")
    assert str(path) in str(refusal.value)


def test_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=IMAGES):
        mnist.load(tmp_path, "train")


def test_enlarging_equals_mindspores_resize():
    from mindspore.dataset import vision

    pixels = np.random.default_rng(0).integers(0, 256, (20, 28, 28), np.uint8)
    assert np.array_equal(mnist.enlarge(pixels), [vision.Resize((32, 32))(image) for image in pixels])


def test_a_distortion_moves_pixels_and_depends_only_on_its_image():
    pixels, _ = mnist.load(mnist.SAMPLE, "t10k")[np.arange(6).reshape(2, 3)]
    moves = np.zeros((2, 3, 2, len(mnist.MOVE_PIXELS)), np.float32)
    moves[..., 0, 0] = 2  # each pixel takes the value of the one two to its right
    assert np.allclose(mnist.distort(pixels, moves)[..., :30, :29], pixels[..., :30, 2:31])
    moves = mnist.random_distortions(6, 1.0, [1, 0]).reshape(moves.shape)
    assert np.array_equal(mnist.distort(pixels, moves)[1:], mnist.distort(pixels[1:], moves[1:]))


def test_emnist_is_turned_upright_and_never_hides_mnist(tmp_path):
    upright = np.random.default_rng(0).integers(0, 256, (3, 28, 28), np.uint8)
    for split in ("train", "test"):
        (tmp_path / f"emnist-digits-{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 0x803, 3, 28, 28) + upright.swapaxes(1, 2).tobytes()
        )
        (tmp_path / f"emnist-digits-{split}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 0x801, 3) + bytes(3)
        )
    for digits in (mnist.load(tmp_path, "train"), mnist.load_to_score(tmp_path, Scan())):
        assert np.array_equal(digits.pixels, mnist.enlarge(upright))
    assert len(mnist.load(unpack_sample(tmp_path), "train")) == 5000


@pytest.mark.parametrize(("count", "expected"), [(2_000_000, "1 to 1,000,000"), (1, "its header promises")])
def test_an_oversized_file_is_refused_before_its_end_is_read(tmp_path, count, expected):
    packed = gzip.compress(struct.pack(">4I", 0x803, count, 28, 28) + bytes(1 << 20))
    (tmp_path / IMAGES).write_bytes(packed + b"damage that only a complete read finds")
    with pytest.raises(UserError, match=expected):
        mnist.load(tmp_path, "train")
