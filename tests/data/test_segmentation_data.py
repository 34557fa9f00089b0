import numpy as np
import pytest
from PIL import Image

from common.errors import UserError
from tasks.segmentation import augment, masks, scores
from tasks.segmentation.data import load
from tests.harness.data_sets import COLORS, LABELS, lay_out, put
from tests.harness.support import real_data


def read(folder, num_classes=0, ignore_index=-1):
    return load(folder, num_classes, ignore_index, "", 0.25)


def first_mask(data):
    return data.read(data.splits["train"][0])[1].tolist()


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("set/train/{}.JPG", "set/trainannot/{}.png"),
        ("train/images/{}.png", "train/labels/{}_mask.png"),
        ("images/training/{}.jpg", "annotations/training/{}.png"),
        ("train_images/{}.jpg", "train_masks/{}_mask.gif"),
        ("all/图 {}.tif", "all/图 {}_mask.tif"),
        ("VOC/JPEGImages/{}.jpg", "VOC/SegmentationClass/{}.png"),
    ],
)
def test_layouts(tmp_path, image_name, mask_name):
    lay_out(tmp_path, LABELS % 255, image_name, mask_name)
    data = read(tmp_path)
    assert {split: len(pairs) for split, pairs in data.splits.items()} == {"train": 3, "val": 1}
    assert first_mask(data) == (LABELS % 255).tolist() and data.splits == read(tmp_path).splits


def test_voc_lists_and_images_without_masks(tmp_path):
    lay_out(
        tmp_path,
        masks.to_image(np.where(LABELS == 2, 15, LABELS)),
        "JPEGImages/{}.jpg",
        "SegmentationClass/{}.png",
    )
    put(tmp_path, "JPEGImages/only_for_detection.jpg")
    put(tmp_path, "SegmentationObject/a.png")
    lists = tmp_path / "ImageSets/Segmentation"
    lists.mkdir(parents=True)
    (lists / "train.txt").write_bytes(b"\xef\xbb\xbfa\r\nb \r\n\r\n")
    (lists / "val.txt").write_text("c")
    data = read(tmp_path)
    assert [[pair.image.stem for pair in data.splits[split]] for split in ("train", "val")] == [
        ["a", "b"],
        ["c"],
    ]
    assert (len(data.class_names), data.ignore_index) == (21, 255)
    (lists / "val.txt").write_text("c\nz")
    with pytest.raises(UserError, match=r"val\.txt, line 2"):
        read(tmp_path)


@pytest.mark.parametrize(
    "mask", [LABELS, masks.to_image(LABELS), np.dstack([LABELS] * 3), LABELS.astype(np.uint16)]
)
def test_grey_and_palette_masks_agree(tmp_path, mask):
    lay_out(tmp_path, mask)
    data = read(tmp_path)
    assert first_mask(data) == LABELS.tolist() and (len(data.class_names), data.ignore_index) == (3, 255)


@pytest.mark.parametrize("mask", [Image.fromarray(LABELS > 1), (LABELS > 1).astype(np.uint8) * 255])
def test_black_and_white_masks_are_two_classes(tmp_path, mask):
    lay_out(tmp_path, mask)
    assert first_mask(read(tmp_path)) == [[0, 0, 1, 1]] * 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "class_dict.csv",
            '\ufeffname,r,g,b\r\nground,0,0,0\r\n"红 1", 128, 0, 0\r\nVoid,96,96,0\r\ngreen,0,128,0\r\n',
        ),
        (
            "colors.csv",
            "id;name;r;g;b;x\n0;ground;0;0;0;\n1;红 1;128;0;0;\n2;green;0;128.0;0;\n3;void;96;96;0;",
        ),
        ("label_colors.txt", "0 0 0\tground\n128 0 0\t红 1\n0 128 0 green\n\n96 96 0 void"),
        (
            "labelmap.txt",
            "# label:color_rgb:parts:actions\nground:0,0,0::\n红 1:128,0,0::\ngreen:0,128,0::\nignore:96,96,0::",
        ),
    ],
)
def test_colour_masks(tmp_path, name, text):
    colored = np.where(LABELS[..., None] == 255, np.uint8([96, 96, 0]), COLORS[LABELS])
    lay_out(tmp_path, colored)
    with pytest.raises(UserError, match="--color_table"):
        read(tmp_path)
    (tmp_path / name).write_text(text, encoding="utf-8")
    data = read(tmp_path)
    assert first_mask(data) == LABELS.tolist() and data.class_names == ["ground", "红 1", "green"]
    put(tmp_path, "masks/c.png", colored + 1)
    with pytest.raises(UserError, match=r"c\.png has the colour \[1, 1, 1\]"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda folder: (folder / "masks/c.png").unlink(), r"c\.jpg has no mask"),
        (lambda folder: (folder / "images/c.jpg").unlink(), r"c\.png has no image"),
        (lambda folder: put(folder, "images/c.png"), "same name"),
        (lambda folder: put(folder, "masks/c.png", LABELS[:2]), r"c\.png is 4x2"),
        (lambda folder: (folder / "images/c.jpg").write_text("<html>"), r"c\.jpg is not a readable image"),
        (lambda folder: put(folder, "masks/c.png", LABELS | 8), r"c\.png holds the class"),
    ],
)
@pytest.mark.parametrize("num_classes", [0, 3])
def test_bad_file_is_named(tmp_path, spoil, expected, num_classes):
    lay_out(tmp_path)
    spoil(tmp_path)
    with pytest.raises(UserError, match=expected):
        read(tmp_path, num_classes)


def test_camvid_needs_no_flags():
    data = read(real_data("camvid"))
    assert {split: len(pairs) for split, pairs in data.splits.items()} == {
        "train": 367,
        "val": 101,
        "test": 233,
    }
    assert (len(data.class_names), data.ignore_index) == (11, 11)


@pytest.mark.parametrize("seed", range(20))
def test_a_crop_keeps_image_and_mask_aligned(seed):
    random = np.random.default_rng(seed)
    mask = random.integers(0, 5, random.integers(1, 6, 2), np.uint8).repeat(25, 0).repeat(25, 1)
    spot = augment.spot_of_any_class(mask, random) if seed % 2 else None
    image, labels = augment.scaled_crop(
        Image.fromarray(mask * 50).convert("RGB"), mask, random, random.uniform(0.6, 2), 64, spot
    )
    labelled = labels != masks.IGNORE
    assert image.size == labels.shape == (64, 64)
    assert np.mean(np.round(np.asarray(image)[..., 0] / 50)[labelled] == labels[labelled]) > 0.85


def test_scores_equal_torchmetrics():
    import torch
    from torchmetrics.functional.classification import multiclass_accuracy, multiclass_jaccard_index

    random = np.random.default_rng(0)
    truth, predicted = random.choice([0, 1, 2, 255], (5, 30, 30)), random.choice([0, 1, 3], (5, 30, 30))
    matrix = sum(scores.confusion(*pair, 5) for pair in zip(truth, predicted))  # class 4 is nowhere
    given = {
        "preds": torch.tensor(predicted),
        "target": torch.tensor(truth),
        "num_classes": 5,
        "ignore_index": 255,
    }
    theirs = multiclass_jaccard_index(**given).item(), multiclass_accuracy(**given, average="micro").item()
    assert list(scores.summary(matrix).values()) == pytest.approx(theirs, abs=1e-6)
    assert list(scores.per_class(matrix, "abcde").values()) == pytest.approx(
        multiclass_jaccard_index(**given, average=None)[:4].tolist()
    )
