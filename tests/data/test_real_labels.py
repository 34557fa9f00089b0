"""What labelling tools and published data sets really write, for a new run and for a stored one."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from common.errors import UserError
from common.settings import Settings
from common.tasks import images, pixels
from common.tasks.scan import Scan
from tasks.captions import data as caption_data
from tasks.text import data as text_data
from tasks.text import labels
from tests.harness.data_sets import (
    MASK,
    SIZE,
    lay_out,
    pairs_of,
    put,
    read,
    stored_scan,
    write_json,
    write_labelme,
)
from tests.harness.support import ROOT

QUAD = "10,10,90,10,90,40,10,40"
BOX = [[10, 10], [40, 10], [40, 30], [10, 30]]
BEND = "20,120,20,20,120,20,120,120,95,120,95,45,45,45,45,120,BEND"
TRIANGLE = "70,70,90,70,80,90,###"


def load_text(folder, scan=None):
    return text_data.load(folder, ("", ""), ("", ""), 0.1, scan=scan)


def regions(folder, scan=None):
    return load_text(folder, scan)["train"][0].regions


def put_rows(folder, *rows):
    for name in "ab":
        put(folder, f"{name}.png", Image.new("RGB", (128, 128)))
        (folder / f"gt_{name}.txt").write_text("\n".join(rows))


def put_shapes(folder, *changes, names="ab"):
    shapes = [{"label": "text", "points": BOX, "shape_type": "polygon", **change} for change in changes]
    for name in names:
        put(folder, f"{name}.png", Image.new("RGB", SIZE))
        write_json(folder / f"{name}.json", {"shapes": shapes})


def test_paddles_difficult_words_are_trained_on(tmp_path):
    words = [{"transcription": "a", "points": BOX, "difficult": mark} for mark in (True, "false", False)]
    words.append({"transcription": "###", "points": BOX, "difficult": False})
    for name in "ab":
        put(tmp_path, f"{name}.png", Image.new("RGB", SIZE))
    (tmp_path / "Label.txt").write_text("".join(f"{name}.png\t{json.dumps(words)}\n" for name in "ab"))
    assert [region.is_ignored for region in regions(tmp_path)] == [False, False, False, True]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([f"{QUAD},###"], "no legible word"),
        ([], "no legible word"),
        (["0.1,0.1,0.9,0.1,0.9,0.4,0.1,0.4,a"], "2 of 2 outlines"),
        ([f"{QUAD},a", *["10,10,90,10,10,40,90,40,a"] * 2], "4 of 6 outlines"),
    ],
)
def test_text_labels_that_teach_nothing_are_refused(tmp_path, rows, message):
    put_rows(tmp_path, *rows)
    with pytest.raises(UserError, match=message):
        load_text(tmp_path, Scan(Settings(mode="check")))
    assert len(regions(tmp_path, stored_scan())) == len(rows)


@pytest.mark.parametrize("outline", [[0.1, 0.1, 0.9, 0.1, 0.5, 0.9], [100, 100, 190, 100, 150, 190]])
@pytest.mark.parametrize("format", ["labelme", "coco"])
def test_segmentation_outlines_in_other_units_are_refused(tmp_path, format, outline):
    for name in "ab":
        put(tmp_path, f"{name}.png", Image.new("RGB", SIZE))
        if format == "labelme":
            write_labelme(tmp_path / f"{name}.json", {"cat": outline})
    if format == "coco":
        content = {
            "images": [{"id": name, "file_name": f"{name}.png", "width": 64, "height": 48} for name in "ab"],
            "annotations": [{"image_id": name, "category_id": 1, "segmentation": [outline]} for name in "ab"],
            "categories": [{"id": 1, "name": "cat"}],
        }
        write_json(tmp_path / "instances.json", content)
    with pytest.raises(UserError, match="2 of 2 outlines"):
        read(tmp_path)


def test_a_polygon_that_begins_like_a_box_keeps_its_corners(tmp_path, capsys):
    put_rows(tmp_path, f"{QUAD},stop", BEND, f"{QUAD},50,5,go", f"{QUAD},1,2,3,go")
    found = [(len(region.points), region.text) for region in regions(tmp_path)]
    assert found == [(4, "stop"), (8, "BEND"), (4, "50,5,go"), (4, "1,2,3,go")]
    assert "reading '50,5,go' as text" in capsys.readouterr().out


def test_quotes_settle_a_fifth_corner(tmp_path):
    put_rows(tmp_path, f"{QUAD},stop", f"{QUAD},2,25,go")
    with pytest.raises(UserError, match="line 2 may have four corners or five"):
        load_text(tmp_path)
    put_rows(tmp_path, f"{QUAD},stop", f'{QUAD},"2,25,go"', f'{QUAD},2,25,"go"')
    assert [len(region.points) for region in regions(tmp_path)] == [4, 4, 5]


def test_triangles_are_read_everywhere(tmp_path):
    put_rows(tmp_path, f"{QUAD},stop", TRIANGLE)
    assert [len(region.points) for region in regions(tmp_path)] == [4, 3]
    row = "a.png\t" + json.dumps([{"transcription": "a", "points": BOX[:3]}])
    assert labels.parse_paddle_row("", row)[1][0].points.tolist() == BOX[:3]
    (tmp_path / "res.txt").write_text("70,70,90,70,80,90\n70,70,90,70,80,90,0.9")
    assert [len(points) for points in labels.read_detections(tmp_path / "res.txt")] == [3, 3]


def test_result_files_are_scored_around_a_triangle_and_without_a_bad_file(tmp_path):
    for name, text in {
        "gt/gt_a.txt": f"{QUAD},stop\n{TRIANGLE}",
        "gt/gt_b.txt": "1,2,damaged",
        "found/res_a.txt": f"{QUAD}\n70,70,90,70,80,90",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    flags = ["--mode", "eval", "--detections", "found", "--gt_dir", "gt", "--skip_bad", "true"]
    command = [sys.executable, ROOT / "train_dbnet_ms.py", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout.splitlines()[-1])["hmean"] == 1
    assert "gt_b.txt, line 1" in done.stderr


def test_x_anylabelings_marks_of_unreadable_words(tmp_path):
    put_shapes(tmp_path, {"difficult": "false"}, {"difficult": True}, {"description": "###"})
    assert [region.is_ignored for region in regions(tmp_path)] == [False, True, True]


def test_x_anylabelings_quadrilateral(tmp_path):
    put_shapes(tmp_path, {"shape_type": "quadrilateral"})
    assert regions(tmp_path)[0].points.tolist() == BOX
    data = read(tmp_path)
    assert data.read(pairs_of(data)[0])[1].sum() == 31 * 21


def put_bands(path, fourth, is_geotiff=False):
    values = np.full((3, 4, 4), (31, 36, 44, 0), np.uint8)
    values[..., 3] = fourth
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(values).save(path, tiffinfo={33550: (1.0, 1.0, 0.0)} if is_geotiff else {})


@pytest.mark.parametrize(
    ("name", "fourth", "is_geotiff", "expected"),
    [
        ("a.tif", [30, 255, 255, 255], True, (31, 36, 44)),
        ("a.tif", [30, 0, 90, 0], False, (31, 36, 44)),
        ("a.tif", [0, 255, 255, 255], True, (255, 255, 255)),
        ("a.tif", [0, 128, 255, 255], False, (255, 255, 255)),
        ("a.png", 30, False, (229, 229, 230)),
    ],
)
def test_infrared_is_not_transparency(tmp_path, name, fourth, is_geotiff, expected):
    path = tmp_path / name
    put_bands(path, fourth, is_geotiff)
    for image in (images.read(path), images.read(path, (0, 1000)), pixels.read(path)):
        assert image.getpixel((0, 0)) == expected


def test_a_stored_run_learns_that_its_infrared_images_have_changed(tmp_path):
    for name in "ab":
        put_bands(tmp_path / f"images/{name}.tif", 30)
        put(tmp_path, f"masks/{name}.png", MASK)
    assert read(tmp_path, stored_scan()).reading == " without extra bands"


@pytest.mark.parametrize("name", ["Total", "合计"])
def test_a_row_of_sums_is_no_class(tmp_path, name):
    lay_out(tmp_path, np.array([[[0, 0, 0], [128, 0, 0], [0, 128, 0], [0, 0, 0]]] * 3, np.uint8))
    rows = f"name,r,g,b\nsky,0,0,0\ncat,128,0,0\ndog,0,128,0\n{name},128,128,0\n"
    (tmp_path / "class_dict.csv").write_text(rows, "utf-8")
    with pytest.raises(UserError, match="row of sums"):
        read(tmp_path)
    names = ["sky", "cat", "dog", name]
    assert read(tmp_path, class_names=tuple(names)).class_names == names
    assert read(tmp_path, stored_scan()).class_names == names


def test_karpathys_splits(tmp_path):
    splits = {"a": "train", "b": "restval", "c": "val", "d": "test"}
    records = [
        {
            "filepath": "val2014",
            "filename": f"{name}.jpg",
            "split": split,
            "sentences": [{"raw": f"A {name}."}],
        }
        for name, split in splits.items()
    ]
    for name in splits:
        put(tmp_path, f"val2014/{name}.jpg")
    write_json(tmp_path / "dataset_coco.json", {"images": records, "dataset": "coco"})
    found = {
        split: [photo.captions for photo in photos] for split, photos in caption_data.load(tmp_path).items()
    }
    assert found == {"train": [[["a", "a"]], [["a", "b"]]], "val": [[["a", "c"]]], "test": [[["a", "d"]]]}

    del records[1]["sentences"][0]["raw"]
    write_json(tmp_path / "dataset_coco.json", {"images": records})
    with pytest.raises(UserError, match=r'image 2: this should be \{"filename"'):
        caption_data.load(tmp_path)
    (tmp_path / "captions.csv").write_text("image,caption\na.jpg,old\n")
    assert caption_data.load(tmp_path, scan=stored_scan())["val"][0].captions == [["old"]]


@pytest.mark.parametrize("table", ["image,split\na.jpg,train\n", "file;author;description\na.jpg;Li;A dog\n"])
def test_other_columns_are_not_taken_for_captions(tmp_path, table):
    put(tmp_path, "a.jpg")
    (tmp_path / "captions.csv").write_text(table)
    with pytest.raises(UserError, match=r"captions\.csv does not say which column has the captions"):
        caption_data.load(tmp_path)
    assert caption_data.load(tmp_path, scan=stored_scan())["train"][0].captions


def test_the_only_other_column_has_the_captions_under_any_name(tmp_path):
    put(tmp_path, "a.jpg")
    (tmp_path / "captions.csv").write_text("image,description\na.jpg,A dog\n")
    found = caption_data.load(tmp_path, scan=Scan(Settings(mode="eval")))
    assert next(iter(found.values()))[0].captions == [["a", "dog"]]
