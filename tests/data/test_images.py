"""Photos with an EXIF rotation, and images with more than 8 bits."""

import json
from itertools import chain

import cv2
import numpy as np
import pytest
from matplotlib.font_manager import findfont
from PIL import Image, ImageOps

from common.errors import UserError
from common.tasks import images
from common.tasks.scan import Scan
from config import SegmentationConfig
from tasks import orientation
from tasks.text import data as text_data
from tests.harness.data_sets import pairs_of, put, read, stored_scan, write_labelme

WORD = np.array([[4, 6], [27, 6], [27, 17], [4, 17]])


def put_photo(path, turn, size=(64, 48)):
    """A white word on black. Returns where the word is in the stored pixels, and in the upright ones."""
    stored = np.zeros(size[::-1], np.uint8)
    stored[6:18, 4:28] = 1
    exif = Image.Exif()
    exif[images.EXIF_ORIENTATION] = turn
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(stored * 255).save(path, exif=exif, quality=95)
    with path.open("rb") as file, Image.open(file) as photo:
        return stored, (np.asarray(ImageOps.exif_transpose(photo)) > 127).astype(np.uint8)


def corners_of(mask):
    (top, left), (bottom, right) = np.argwhere(mask)[[0, -1]].tolist()
    return [left, top, right, top, right, bottom, left, bottom]


def masks_fit(data):
    samples = map(data.read, pairs_of(data))
    return all(np.array_equal(np.asarray(image)[..., 0] > 127, mask) for image, mask in samples)


def regions_fit(splits):
    pages = [page for each in splits.values() for page in each]
    corners = [np.reshape(corners_of(page.pixels()[..., 0] > 127), (4, 2)).tolist() for page in pages]
    return all(sorted(page.regions[0].points.tolist()) == sorted(each) for page, each in zip(pages, corners))


@pytest.mark.parametrize("turn", range(1, 9))
def test_turns_equal_pillows(tmp_path, turn):
    stored, upright = put_photo(tmp_path / "a.jpg", turn)
    assert np.array_equal(orientation.turn_mask(stored, turn), upright)
    points = orientation.turn_points(WORD, turn, upright.shape[::-1])
    assert sorted(points.tolist()) == sorted(np.reshape(corners_of(upright), (4, 2)).tolist())


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("drawn_on", [0, 1], ids=["stored", "upright"])
def test_a_quarter_turn_tells_which_way_its_mask_was_drawn(tmp_path, drawn_on, suffix):
    for turn in (1, 6, 8):
        mask = put_photo(tmp_path / f"images/{turn}.{suffix}", turn)[drawn_on]
        put(tmp_path, f"masks/{turn}.png", mask)
    assert masks_fit(read(tmp_path, label_orientation="auto"))
    put(tmp_path, "masks/3.png", put_photo(tmp_path / f"images/3.{suffix}", 3)[drawn_on])
    assert masks_fit(read(tmp_path, stored_scan(), label_orientation="auto"))  # it follows the others


def test_a_half_turn_cannot_tell_so_the_job_asks(tmp_path):
    for name in "ab":
        stored, _ = put_photo(tmp_path / f"images/{name}.jpg", 3)
        put(tmp_path, f"masks/{name}.png", stored)
        put_photo(tmp_path / f"text/{name}.jpg", 3)
        (tmp_path / f"text/gt_{name}.txt").write_text(",".join(map(str, [*corners_of(stored), "word"])))
    readers = (
        lambda way: masks_fit(read(tmp_path, image_dir="images", mask_dir="masks", label_orientation=way)),
        lambda way: regions_fit(text_data.load(tmp_path / "text", ("", ""), ("", ""), 0.5, way)),
    )
    for fits in readers:
        with pytest.raises(UserError, match="--label_orientation stored"):
            fits("auto")
        assert fits("stored") and not fits("upright")


@pytest.mark.parametrize("turn", [3, 6])
def test_labelme_shows_photos_upright_so_nothing_is_unclear(tmp_path, turn, capsys):
    for name in "ab":
        _, upright = put_photo(tmp_path / f"{name}.jpg", turn)
        write_labelme(tmp_path / f"{name}.json", {"word": corners_of(upright)}, upright.shape[::-1])
    assert masks_fit(read(tmp_path, label_orientation="auto"))
    assert regions_fit(text_data.load(tmp_path, ("", ""), ("", ""), 0.5, "auto"))
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("suffix", "channels", "dtype", "top"),
    [
        ("png", 1, np.uint16, 4095),
        ("tif", 1, np.uint16, 4095),
        ("png", 3, np.uint16, 4095),
        ("tif", 3, np.uint16, 4095),
        ("tif", 1, np.float32, 1.0),
    ],
)
def test_deep_images_keep_their_contrast_and_their_brightness_to_each_other(
    tmp_path, suffix, channels, dtype, top
):
    ramp = np.linspace(0, 1, 48 * 64).reshape(48, 64, 1).repeat(channels, 2)
    (tmp_path / "images").mkdir()
    for name, brightness in zip("abcdef", (0.25, 1, 1, 1, 1, 1)):
        cv2.imwrite(str(tmp_path / f"images/{name}.{suffix}"), (ramp * top * brightness).astype(dtype))
        put(tmp_path, f"masks/{name}.png", (ramp[..., 0] > 0.5).astype(np.uint8))
    data = read(tmp_path, keep_contrast=True)
    dim, bright = (np.asarray(data.read(pair)[0]) for pair in pairs_of(data)[:2])
    assert np.abs(bright - 255 * ramp).max() < 1 and np.abs(dim - 255 * ramp / 4).max() < 1
    assert json.loads(json.dumps(data.pixel_range)) == pytest.approx([0, top], abs=0.002 * top)


@pytest.mark.parametrize(
    ("name", "shape", "top"),
    [
        ("a.png", (8, 8), np.uint16(4095)),
        ("a.png", (8, 8, 3), np.uint16(4095)),
        ("a.tif", (8, 8), np.float32(1)),
    ],
)
def test_an_image_that_would_be_almost_black_is_a_problem(tmp_path, name, shape, top):
    folder = tmp_path / "images"
    put(folder, "b.png", np.full((8, 8), 60000, np.uint16))
    put(folder, "c.png", np.zeros((8, 8), np.uint8))
    cv2.imwrite(str(folder / name), np.full(shape, top))
    for stem in "abc":
        put(tmp_path, f"masks/{stem}.png", np.eye(8, dtype=np.uint8))
        (folder / f"gt_{stem}.txt").write_text("1,1,7,1,7,7,1,7,word")
    readers = (
        lambda scan: scan.images_to_predict(folder),
        lambda scan: pairs_of(read(tmp_path, scan)),
        lambda scan: [*chain(*text_data.load(folder, ("", ""), ("", ""), 0.5, scan=scan).values())],
    )
    for items in readers:
        with pytest.raises(UserError, match=rf"(?s)1 problem.*{name} has 16-bit or float"):
            items(Scan())
        assert len(items(Scan(SegmentationConfig(skip_bad=True)))) == 2
        assert len(items(stored_scan())) == 3
    assert len(Scan(SegmentationConfig(pixel_range=(0, 4095))).images_to_predict(folder)) == 3


@pytest.mark.parametrize("stem", ["a" * 245, "图" * 81 + "ab"], ids=["latin", "chinese"])
def test_long_names_leave_room_for_the_endings_of_results(tmp_path, stem):
    for name in (f"{stem}1.jpg", f"{stem}2.jpg", f"{'b' * 243}.jpg"):
        put(tmp_path, f"in/sub/{name}")
    paths = images.by_stem(Scan().images_to_predict(tmp_path / "in"))
    for name, path in paths.items():
        images.save(images.read(path), tmp_path / f"out/{name}_overlay.jpg")
    assert len(list(tmp_path.glob("out/sub/*"))) == 3 and f"sub/{'b' * 243}" in paths


def test_a_legend_has_no_boxes_for_letters_that_its_font_lacks(monkeypatch):
    def legend(text):
        return images.with_legend(Image.new("RGB", (200, 8)), [((255, 0, 0), text)]).tobytes()

    monkeypatch.setattr(images, "CHINESE_FONTS", ())
    assert legend("1 道路") == legend("1") != legend("1 road")
    monkeypatch.setattr(images, "CHINESE_FONTS", ("absent.ttc", findfont("DejaVu Sans")))
    assert legend("1 дорога") != legend("1")
