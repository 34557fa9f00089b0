"""What labelling tools and published data sets really write, for a new run and for a stored one."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from common.errors import UserError
from common.settings import Settings
from common.tasks import images, pixels
from common.tasks.scan import Scan
from config import SegmentationConfig
from tasks.captions import data as caption_data
from tasks.segmentation import split_lists
from tasks.segmentation.data import Options, load
from tasks.text import data as text_data
from tasks.text import labels, scores, total_text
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


RED, GREEN, BLACK = (200, 0, 0), (0, 200, 0), (0, 0, 0)
COLOR_TABLE = "background,0,0,0\ncat,200,0,0\ndog,0,200,0\n"


def put_quantized(folder, *masks, suffix="png"):
    """Each mask is a list of the colours of its four columns."""
    for name, colors in zip("abcd", masks):
        put(folder, f"images/{name}.jpg")
        put(folder, f"masks/{name}.{suffix}", Image.fromarray(np.array([colors] * 3, np.uint8)).quantize())


@pytest.mark.parametrize("suffix", ["png", "gif"])
def test_masks_with_palettes_of_their_own_need_a_colour_table(tmp_path, suffix):
    put_quantized(tmp_path, [BLACK, BLACK, RED, RED], [BLACK, BLACK, GREEN, GREEN], suffix=suffix)
    for options in ({}, {"binary_masks": True}):
        with pytest.raises(UserError, match=rf"different palettes.*a\.{suffix}.*b\.{suffix}.*--color_table"):
            read(tmp_path, **options)
    (tmp_path / "colors.csv").write_text(COLOR_TABLE)
    data = read(tmp_path)
    assert [data.read(pair)[1][0].tolist() for pair in pairs_of(data)] == [[0, 0, 1, 1], [0, 0, 2, 2]]


def test_a_palette_mask_with_a_colour_that_the_table_lacks_is_not_read_by_its_indices(tmp_path):
    put_quantized(tmp_path, [BLACK, BLACK, RED, RED], [BLACK, BLACK, GREEN, (0, 0, 200)])
    (tmp_path / "colors.csv").write_text(COLOR_TABLE)
    with pytest.raises(UserError, match=r"b\.png has the colour \[0, 0, 200\]: add it"):
        read(tmp_path)


def test_black_is_not_taken_for_the_object_of_a_binary_palette_mask(tmp_path):
    put_quantized(tmp_path, *[[BLACK, BLACK, RED, RED]] * 2)
    with pytest.raises(UserError, match="black for the object"):
        read(tmp_path, binary_masks=True)


def test_a_run_that_began_on_different_palettes_goes_on_with_a_warning(tmp_path, capsys):
    put_quantized(tmp_path, [BLACK, BLACK, RED, RED], [BLACK, BLACK, GREEN, GREEN])
    cfg = SegmentationConfig(data_url=str(tmp_path))
    cfg.inherit({"num_classes": 2, "class_names": ["0", "1"]}, str(tmp_path))
    load(tmp_path, 2, -1, "", 0.5, Options.of(cfg), Scan(cfg))
    assert "different palettes" in capsys.readouterr().err
    cfg.mode = "eval"
    with pytest.raises(UserError, match="different palettes"):
        load(tmp_path, 2, -1, "", 0.5, Options.of(cfg), Scan(cfg))


def test_transcripts_that_begin_with_four_number_signs(tmp_path):
    fifth_corner = "10,50,90,50,90,80,10,80,2,65"
    put_rows(tmp_path, f"{QUAD},####1,5", f"{fifth_corner},####go", "70,90,90,90,80,99,#######")
    found = regions(tmp_path)
    assert [(len(region.points), region.is_ignored) for region in found] == [
        (4, False),
        (5, False),
        (3, True),
    ]
    assert [region.text for region in found[:2]] == ["1,5", "go"]
    for name, text in {
        "gt": f"{QUAD},####go\n70,90,90,90,80,99,#######",
        "res": f"{QUAD},0.9,####go",
    }.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "0000001.txt").write_text(text)
    (counts,) = scores.count_files(tmp_path / "res", tmp_path / "gt").values()
    assert scores.summary(counts)["hmean"] == 1


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        (f"{QUAD},####", "write ### if the word is unreadable"),
        (
            "20,30,80,50,"
            + ",".join(f"{x},0" for x in range(0, 61, 10))
            + "".join(f",{x},20" for x in range(60, -1, -10)),
            "a box and 14 offsets",
        ),
    ],
)
def test_a_row_that_could_mean_something_else_is_refused(tmp_path, row, advice):
    (tmp_path / "gt.txt").write_text(row)
    with pytest.raises(UserError, match=rf"gt\.txt, line 1.*{advice}"):
        labels.read_icdar(tmp_path / "gt.txt")


def test_marks_of_unreadable_words_in_paddleocr_files():
    marks = [{"illegibility": False}, {"illegibility": True}, {"transcription": "#######"}]
    row = "a.png\t" + json.dumps([{"transcription": "a", "points": BOX, **mark} for mark in marks])
    assert [region.is_ignored for region in labels.parse_paddle_row("", row)[1]] == [False, True, True]


@pytest.mark.parametrize("name", ["coco.json", "list.json", "karpathy.json", "table.csv"])
def test_rejected_captions_are_left_out(tmp_path, name, capsys):
    rows = [("a.jpg", "good", False, False), ("a.jpg", "spam", True, False), ("b.jpg", "poor", False, True)]
    records = [dict(zip(("image_id", "caption", "is_rejected", "is_precanned"), row)) for row in rows]
    listed = [{"id": image, "file_name": put(tmp_path, image).name} for image in ("a.jpg", "b.jpg")]
    by_image = [
        {"filename": each["image_id"], "split": "train", "sentences": [{"raw": each["caption"], **each}]}
        for each in records
    ]
    table = [("image", "caption", "Is Rejected", "is_precanned"), *rows]
    texts = {
        "coco.json": json.dumps({"images": listed, "annotations": records}),
        "list.json": json.dumps(records),
        "karpathy.json": json.dumps({"images": by_image}),
        "table.csv": "\n".join(",".join(map(str, row)) for row in table),
    }
    (tmp_path / name).write_text(texts[name])
    assert [photo.captions for photo in caption_data.load(tmp_path)["train"]] == [[["good"]]]
    assert "Leaving out 2 captions" in capsys.readouterr().out


def test_a_fourth_band_that_would_fade_a_png_is_a_problem_in_every_reader(tmp_path, capsys):
    folder = tmp_path / "images"
    for name, fourth in {"a": 30, "b": [0, 0, 0, 128], "c": 254}.items():
        put_bands(folder / f"{name}.png", fourth)
        put(tmp_path, f"masks/{name}.png", MASK)
        (folder / f"gt_{name}.txt").write_text("0,0,3,0,3,2,0,2,word")
    (folder / "captions.csv").write_text("".join(f"{name}.png,word\n" for name in "abc"))
    for reader in (
        lambda scan: scan.images_to_predict(folder),
        lambda scan: read(tmp_path, scan),
        lambda scan: read(tmp_path, scan, pixel_range=(0, 1000)),
        lambda scan: load_text(folder, scan),
        lambda scan: caption_data.load(folder, scan=scan),
    ):
        with pytest.raises(UserError, match=r"(?s)1 problem.*a\.png is mostly half transparent.*infrared"):
            reader(Scan())
        reader(Scan(Settings(strict_data=False)))
        assert "half transparent" in capsys.readouterr().err


def test_oversized_labels_are_refused_and_not_passed_over(tmp_path, monkeypatch):
    savemat(tmp_path / "poly_gt_a.mat", {"polygt": np.zeros(2 << 20, np.uint8)}, do_compression=True)
    monkeypatch.setattr(total_text, "LIMIT_MB", 1)
    with pytest.raises(UserError, match="over the limit"):
        total_text.read_mat(tmp_path / "poly_gt_a.mat")
    lay_out(tmp_path)
    (tmp_path / "val.txt").write_text("a.jpg\n")
    monkeypatch.setattr(split_lists, "LIMIT_MB", 0)
    with pytest.raises(UserError, match=r"val\.txt is over the limit"):
        read(tmp_path)
