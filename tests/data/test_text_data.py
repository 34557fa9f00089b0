import json

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from common.args import parse
from common.errors import UserError
from common.storage import inputs
from config import DBNetConfig
from tasks.album import Album
from tasks.text import augment, boxes, data, labels, maps, scores, thresholds
from tasks.text.labels import Region
from tests.harness.data_sets import write_labelme
from tests.harness.support import ROOT, real_data

QUAD = "10,10,90,10,90,40,10,40"
BOX = np.array([[10, 10], [90, 10], [90, 40], [10, 40]], np.float32)


def targets(regions, shape=(64, 128)):
    return maps.targets(regions, shape, 0.4, 8, 0.3, 0.7)


def found_in(shrink, as_polygons=False):
    found = boxes.find_scored(shrink.astype(np.float32), 0.3, 0.55, 1.5, 1000, as_polygons)
    return [box for _, box in found]


def load(folder, train=("", ""), test=("", "")):
    return data.load(folder, train, test, 0.1)


def put(folder, name, text=None):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (128, 64)).save(folder / name) if text is None else (folder / name).write_text(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "gbk", "utf-16"])
def test_rows_as_people_save_them(tmp_path, encoding):
    texts = ["100,000", "###", "出口, 左", "1,250,000", "42", "7,a", ""]
    rows = [f"{QUAD},{text}" for text in texts] + [
        "",
        "0,0, 9,0, 20,1.5, 20,9, 9,9, 0,9,curved",
        f"{QUAD},5,25,5,20,77",
    ]
    (tmp_path / "gt.txt").write_bytes("\r\n".join(rows).encode(encoding))
    regions = labels.read_icdar(tmp_path / "gt.txt", encoding)
    assert [region.text for region in regions] == [*texts, "curved", "77"]
    assert [len(region.points) for region in regions] == [4] * 7 + [6, 6]
    assert sum(region.is_ignored for region in regions) == 1 and np.array_equal(regions[0].points, BOX)


@pytest.mark.parametrize(
    "row",
    ["1,2,3,4,5,6,7,text", "1,2,3,4,5,6,7,42", "text", "0,0,9,0,20,1,20,9,9,9,0,text", f"1e9{QUAD[2:]},a"],
)
def test_malformed_row_is_named_by_file_and_line(tmp_path, row):
    (tmp_path / "gt.txt").write_text(f"{QUAD},fine\n\n{row}\n")
    with pytest.raises(UserError, match=r"gt\.txt, line 3"):
        labels.read_icdar(tmp_path / "gt.txt")


def test_three_layouts_give_the_same_data(tmp_path):
    paddle = json.dumps([{"transcription": "a,b", "points": BOX.tolist()}])
    for split, images, truths in (
        ("train", "ch4_training_images", "ch4_training_localization_transcription_gt"),
        ("test", "ch4_test_images", "Challenge4_Test_Task1_GT"),
    ):
        for number in (1, 2):
            for layout in ("icdar", "paddle"):
                put(tmp_path, f"{layout}/{images}/img_{number}.jpg")
            put(tmp_path, f"icdar/{truths}/gt_img_{number}.txt", f"{QUAD},a,b")
        put(
            tmp_path,
            f"paddle/{split}_det_gt.txt",
            f"img_1.jpg\t{paddle}\nelsewhere\\{images}\\img_2.jpg\t{paddle}\n",
        )
    named = load(tmp_path / "icdar", ("ch4_training_images", "ch4_training_localization_transcription_gt"))
    for splits in (load(tmp_path / "icdar"), load(tmp_path / "paddle")):
        assert data.fingerprint(splits) == data.fingerprint(named)
        assert [page.image.parent.name for page in splits["test"]] == ["ch4_test_images"] * 2

    put(tmp_path, "paddle/train_det_gt.txt", f"img_1.jpg\t{paddle}\nimg_2.jpg\t{paddle[:-3]}")
    with pytest.raises(UserError, match=r"train_det_gt\.txt, line 2"):
        load(tmp_path / "paddle")
    put(tmp_path, "icdar/ch4_training_images/img_3.jpg")
    with pytest.raises(UserError, match=r"img_3\.jpg has no gt_img_3\.txt"):
        load(tmp_path / "icdar")


def test_other_rows_tell_a_transcript_from_more_corners(tmp_path):
    def corners_and_texts(*rows):
        put(tmp_path, "gt.txt", "\n".join(rows))
        return [(len(region.points), region.text) for region in labels.read_icdar(tmp_path / "gt.txt")]

    assert corners_and_texts(f"{QUAD},stop", f"{QUAD},10,20,go") == [(4, "stop"), (4, "10,20,go")]
    curved = "0,0,9,0,20,1,20,9,9,9,0,9,bend"
    assert corners_and_texts(f"{QUAD},stop", curved) == [(4, "stop"), (6, "bend")]


TOTAL_TEXT = """\
x: [[10 50 90 90
  50 10]], y: [[10  8 10 40 38 40]], ornt: [u'c'], transcriptions: [u"JOE'S, 1"]
x: [[100 120 110]], y: [[ 5  5 30]], ornt: [u'#'], transcriptions: [u'#']
"""


def test_total_text_as_text_or_matlab_and_labelme_give_the_same_regions(tmp_path):
    words = {"JOE'S, 1": [10, 10, 50, 8, 90, 10, 90, 40, 50, 38, 10, 40], "###": [100, 5, 120, 5, 110, 30]}
    table = np.empty((2, 6), object)
    for row, (word, points) in zip(table, words.items()):
        row[:] = "x:", np.int16([points[::2]]), "y:", np.int16([points[1::2]]), word.replace("###", "#"), "c"
    for split, name in (("Train", "img11"), ("Train", "img12"), ("Test", "img1")):
        for form in ("txt", "mat", "labelme"):
            put(tmp_path, f"{form}/Images/{split}/{name}.jpg")
        put(tmp_path, f"txt/Polygon/{split}/poly_gt_{name}.txt", TOTAL_TEXT)
        (tmp_path / f"mat/Polygon/{split}").mkdir(parents=True, exist_ok=True)
        savemat(tmp_path / f"mat/Polygon/{split}/poly_gt_{name}.mat", {"polygt": table})
        write_labelme(tmp_path / f"labelme/Images/{split}/{name}.json", words, (128, 64))
    for form in ("txt", "mat", "labelme"):
        (page,) = load(tmp_path / form)["test"]
        assert {region.text: region.points.ravel().tolist() for region in page.regions} == words

    put(tmp_path, "txt/Polygon/Test/poly_gt_img1.txt", TOTAL_TEXT.replace("120 ", ""))
    with pytest.raises(UserError, match=r"poly_gt_img1\.txt, line 3"):
        load(tmp_path / "txt")


def test_a_label_finds_its_image_among_thousands_of_namesakes(tmp_path):
    """A search through the namesakes for each label would not end."""
    paths = [tmp_path / f"video{number}" / f"{frame}.jpg" for number in range(3000) for frame in range(3)]
    album = Album(tmp_path, paths)
    assert all(album.find(f"D:\\data\\{path.parent.name}\\{path.name}") == [path] for path in paths)


def test_unusable_polygons_are_ignored_and_counted(tmp_path, capsys):
    bad = [
        "0,50,9,50,20,50,30,50",
        "99,5,100,5,100,6,99,6",
        "95,30,125,60,125,30,95,55",
        "200,0,290,0,290,30,200,30",
    ]
    for name in "ab":
        put(tmp_path, f"{name}.png")
        put(tmp_path, f"gt_{name}.txt", "".join(f"{row},x\n" for row in [QUAD] * 4 + bad))
    made, alone = targets(load(tmp_path)["train"][0].regions), targets([Region(BOX)])
    assert "ignores 8" in capsys.readouterr().err
    assert all(np.array_equal(made[index], alone[index]) for index in (0, 2, 3))
    assert not made[1].all() and alone[1].all()


def test_maps_have_the_papers_geometry_in_either_winding():
    shrink, _, border, border_mask = made = targets([Region(BOX)])
    reach = 80 * 30 * (1 - 0.4**2) / 220
    assert np.flatnonzero(shrink[:, 50])[[0, -1]] == pytest.approx([10 + reach, 40 - reach], abs=1)
    assert np.flatnonzero(border_mask[:, 50])[[0, -1]] == pytest.approx([10 - reach, 40 + reach], abs=1)
    assert border[[10, 13, 25], 50] == pytest.approx([0.7, 0.7 - 0.4 * 3 / reach, 0.3], abs=1e-5)
    assert all(np.allclose(a, b, atol=1e-5) for a, b in zip(made, targets([Region(BOX[::-1])])))


@pytest.mark.parametrize("as_polygons", [False, True])
def test_a_core_grows_back_to_its_word(as_polygons):
    shrink = targets([Region(BOX)])[0]
    shrink[24:26, 40:46] = 0  # a hole is no word
    assert scores.count([Region(BOX)], found_in(shrink, as_polygons)) == (1, 1, 1)
    assert found_in(0.5 * shrink, as_polygons) == []


@pytest.mark.parametrize("seed", range(20))
def test_a_crop_on_text_holds_the_word_where_its_polygon_says(seed):
    random, pixels = np.random.default_rng(seed), np.zeros((300, 500, 3), np.uint8)
    pixels[210:241, 310:391] = 255
    matrix = augment.placement(random.uniform(-10, 10), random.uniform(0.5, 1.3), is_flipped=seed % 2)
    cropped, (region,) = augment.crop(pixels, [Region(BOX + np.array([300, 200]))], matrix, 128, True, random)
    bright = np.argwhere(cropped[..., 0] > 200)[:, ::-1]
    assert np.allclose([bright.min(0), bright.max(0)], [region.points.min(0), region.points.max(0)], atol=2.5)


def test_easts_official_scores():
    folder = real_data("icdar2015_eval")
    expected = json.loads((folder / "expected_scores.json").read_text())["east"]
    counts = scores.count_files(
        *(inputs.local_folder(str(folder / name), "") for name in ("east.zip", "gt.zip"))
    )
    assert {name[4:]: list(count) for name, count in counts.items()} == expected[
        "per_image_matched_gtcare_detcare"
    ]
    assert round(scores.summary(np.sum(list(counts.values()), 0))["hmean"], 6) == 0.808254


def test_the_truths_own_maps_score_above_nine_tenths():
    truths = map(labels.read_icdar, (real_data("icdar2015") / "Challenge4_Test_Task1_GT").iterdir())
    counts = [scores.count(regions, found_in(targets(regions, (720, 1280))[0])) for regions in truths]
    hmean = scores.summary(np.sum(counts, 0))["hmean"]
    print(f"hmean {hmean:.4f}")
    assert hmean >= 0.9


def test_nested_yaml(tmp_path, capsys):
    text = (ROOT / "tests/data/nested_dbnet.yaml").read_text()

    def parsed(old="", new=""):
        (tmp_path / "c.yaml").write_text(text.replace(old, new))
        return parse(DBNetConfig, ["--config_path", str(tmp_path / "c.yaml")])

    cfg = parsed()
    assert (cfg.net, cfg.backbone, cfg.device_target, cfg.pretrained) == ("DBnetPP", "resnet50", "auto", "")
    assert (cfg.lr, cfg.epoch_size, cfg.eval_size, cfg.test_gt_dir) == (
        0.005,
        900,
        (640, 1152),
        "ic15/test_gts",
    )
    assert cfg.imagenet_file == "r50.ckpt"
    assert parsed("device_target: None", 'device_target: "None"').device_target == "auto"
    assert "dataset.prefetch_size" in capsys.readouterr().out
    assert parsed("resnet50", "deformable_resnet50").backbone == "deformable_resnet50"
    for old, new, named in (
        ("resnet50", "mobilenetv3", "backbone.initializer"),
        ("serial: False", "serial: True", "segdetector.serial"),
        ("box_thresh", "box_tresh", "did you mean eval.box_thresh"),
    ):
        with pytest.raises(SystemExit):
            parsed(old, new)
        assert named in capsys.readouterr().err


def test_the_picture_of_a_check_needs_no_labels(tmp_path):
    for name in "ab":
        put(tmp_path, f"{name}.png")
        put(tmp_path, f"gt_{name}.txt", f"{QUAD},x")
    put(tmp_path, "output/checkpoint-check.jpg")
    assert load(tmp_path).keys() == load(tmp_path, (".", ".")).keys() == {"train", "val"}


@pytest.mark.parametrize(
    "respell",
    [
        lambda row: row.replace(",", ";"),
        lambda row: row.replace(",", "\t"),
        lambda row: '"' + row.replace(",", '","') + '"',
        lambda row: row + ",,\n,,,,,,,,,,",
        lambda row: row.replace(QUAD, f"{QUAD},Latin"),  # MLT
        lambda row: row.replace(f"{QUAD},", f'{QUAD},1,"') + '"',  # RCTW
    ],
)
def test_unreadable_text_stays_marked_in_any_spelling(tmp_path, respell):
    put(tmp_path, "gt.txt", "\n".join(respell(f"{QUAD},{text}") for text in ("word", "###")))
    regions = labels.read_icdar(tmp_path / "gt.txt")
    assert [region.is_ignored for region in regions] == [False, True]
    assert all(np.array_equal(region.points, BOX) for region in regions)


def test_paddle_lists_from_a_spreadsheet_beside_the_file_that_they_came_from(tmp_path):
    cell = json.dumps([{"transcription": "a", "points": BOX.tolist()}])
    for name in "abc":
        put(tmp_path, f"{name}.jpg")
    put(tmp_path, "Label.txt", "".join(f"{name}.jpg\t{cell}\n" for name in "abc"))
    put(tmp_path, "train.txt", f"a.jpg\t{cell}\n")
    put(tmp_path, "val.txt", 'c.jpg\t"' + cell.replace('"', '""') + '"\n')
    stems = {split: sorted(page.image.stem for page in pages) for split, pages in load(tmp_path).items()}
    assert stems == {"train": ["a", "b"], "val": ["c"]}


@pytest.mark.parametrize("row", ['"1,376",' + QUAD[3:], "1.376;" + QUAD[3:].replace(",", ";")])
def test_a_coordinate_with_grouped_digits_is_refused(tmp_path, row):
    put(tmp_path, "gt.txt", row)
    with pytest.raises(UserError, match=r"line 1 has 0 coordinates before '1.376"):
        labels.read_icdar(tmp_path / "gt.txt")


def test_the_thresholds_that_separate_words_from_noise_are_chosen():
    probs = np.zeros((60, 200), np.float32)
    probs[10:20, 10:60] = probs[10:20, 70:120] = 0.72
    probs[12:18, 60:70] = 0.35  # it joins the two words at a low threshold
    probs[40:50, 10:60] = 0.58  # no word

    def find_boxes(thresh, box_thresh):
        return boxes.find_scored(probs, thresh, box_thresh, 1.5, 100, False)

    truths = [labels.Region(box, "word") for _, box in find_boxes(0.5, 0.7)]
    chosen = thresholds.best(thresholds.count_all(truths, find_boxes))
    assert len(truths) == 2 and chosen["hmean"] == 1
    assert chosen["thresh"] >= 0.5 and len(find_boxes(chosen["thresh"], chosen["box_thresh"])) == 2


def test_the_test_split_validates_only_when_asked(tmp_path):
    for split in ("train", "test"):
        put(tmp_path, f"{split}/a.png")
        put(tmp_path, f"{split}/gt_a.txt", f"{QUAD},x")
    with pytest.raises(UserError, match="too few training images"):
        load(tmp_path)
    splits = data.load(tmp_path, ("", ""), ("", ""), 0)
    assert splits["val"] is splits["test"]


def test_a_dead_link_among_result_files_is_refused(tmp_path):
    put(tmp_path, "gt/gt_a.txt", f"{QUAD},x")
    put(tmp_path, "found/res_a.txt", QUAD)
    (tmp_path / "gt/gt_b.txt").symlink_to("unmounted")
    with pytest.raises(UserError, match=r"gt_b\.txt is a link"):
        scores.count_files(tmp_path / "found", tmp_path / "gt")
