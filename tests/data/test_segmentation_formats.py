"""Segmentation data as labelling tools and public data sets have it."""

import re
import shlex
import shutil
from itertools import chain

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from scipy import ndimage

from common.args import parse, to_yaml
from common.errors import UserError
from common.tasks.scan import Scan
from config import SegmentationConfig
from tasks.segmentation import color_table, masks
from tasks.segmentation.data import Options, load
from tests.harness.data_sets import (
    COLORS,
    LABELS,
    MASK,
    OUTLINES,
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


def mask_of(data, index=0):
    return data.read(pairs_of(data)[index])[1]


def sizes_of(data):
    return {split: len(pairs) for split, pairs in data.splits.items()}


def noise(size=SIZE):
    return np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)


def write_coco(path, names, segmentations):
    """Every image has a cat and a dog, with these segmentations."""
    images = [
        {"id": 10 + number, "file_name": name, "width": SIZE[0], "height": SIZE[1]}
        for number, name in enumerate(names)
    ]
    objects = [
        {"image_id": image["id"], "category_id": category, "segmentation": segmentation, "iscrowd": 0}
        for image in images
        for category, segmentation in zip((17, 18), segmentations)
    ]
    annotations = [{"id": number, **each} for number, each in enumerate(objects)]
    categories = [{"id": 18, "name": "dog"}, {"id": 17, "name": "cat"}]
    write_json(path, {"images": images, "annotations": annotations, "categories": categories})


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [
        ("Photos/{}.jpg", "Labels_png/{}.png"),
        ("原图/{}.jpg", "标注/{}.png"),
        ("one/{}.jpg", "two/{}.png"),
        ("{}.jpg", "{}.png"),
        ("ISIC_Data/ISIC_{}.jpg", "ISIC_Part1_GroundTruth/ISIC_{}_segmentation.png"),
        ("ISIC_{}.jpg", "ISIC_{}_segmentation.png"),
        ("case_{}/scan.jpg", "case_{}/scan_mask.png"),
        ("images/img_{}.jpg", "masks/mask_{}.png"),
    ],
)
def test_pairs_are_found_by_their_names(tmp_path, image_name, mask_name):
    lay_out(tmp_path, MASK, image_name, mask_name, names="1234")
    put(tmp_path, "figures/overview.jpg")
    expected = [(tmp_path / image_name.format(name), tmp_path / mask_name.format(name)) for name in "1234"]
    assert pairs_of(read(tmp_path)) == expected


def test_two_readings_are_listed_with_flags_that_work(tmp_path):
    for folder, value in (("masks_anna", 1), ("masks_ben", 2)):
        lay_out(tmp_path, MASK.clip(max=value), mask_name=folder + "/{}.png")
    with pytest.raises(UserError, match="Choose one reading") as refusal:
        read(tmp_path)
    found = []
    for line in str(refusal.value).splitlines()[1:]:
        cfg = parse(SegmentationConfig, ["--data_url", str(tmp_path), *shlex.split(line)])
        found.append(int(mask_of(read(tmp_path, image_dir=cfg.image_dir, mask_dir=cfg.mask_dir)).max()))
    assert found == [1, 2]


def test_flags_name_any_folders_and_their_validation_twins(tmp_path):
    lay_out(tmp_path, MASK, "w/{}.png", "x/{}.png", "abc")
    lay_out(tmp_path, MASK, "y/{}.png", "z/{}.png", "ab")
    data = read(tmp_path, image_dir="w", mask_dir="x", val_image_dir="y", val_mask_dir=str(tmp_path / "z"))
    assert sizes_of(data) == {"train": 3, "val": 2} and data.splits["val"][0].mask == tmp_path / "z/a.png"
    assert data.reading != read(tmp_path, image_dir="w", mask_dir="x").reading
    with pytest.raises(UserError, match="--image_dir and --mask_dir go together"):
        read(tmp_path, image_dir="w")


@pytest.mark.parametrize("held_out", ["dev", "val2017", "Validation", "my_valid_set"])
def test_every_name_for_validation_stays_out_of_training(tmp_path, held_out):
    for split, names in (("train2017", "abcd"), (held_out, "ef")):
        lay_out(tmp_path, MASK, split + "/images/{}.jpg", split + "/masks/{}.png", names)
    assert sizes_of(read(tmp_path)) == {"train": 4, "val": 2}


def test_png_labelme_and_coco_agree_but_for_edges(tmp_path):
    drawn = Image.new("L", SIZE)
    for number, points in enumerate(OUTLINES.values(), 1):
        ImageDraw.Draw(drawn).polygon(points, number)
    for name in "ab":
        for form in ("png", "labelme", "coco"):
            put(tmp_path, f"{form}/images/{name}.jpg", noise())
        put(tmp_path, f"png/masks/{name}.png", drawn)
        write_labelme(tmp_path / f"labelme/images/{name}.json")
    write_coco(tmp_path / "coco/instances.json", ["a.jpg", "b.jpg"], [[each] for each in OUTLINES.values()])

    expected = mask_of(read(tmp_path / "png"))
    is_inside = ndimage.minimum_filter(expected, 3) == ndimage.maximum_filter(expected, 3)
    assert set(expected[is_inside].tolist()) == {0, 1, 2}
    for form in ("labelme", "coco"):
        data = read(tmp_path / form)
        assert data.class_names == ["background", "cat", "dog"]
        assert np.array_equal(mask_of(data)[is_inside], expected[is_inside])


def test_every_kind_of_shape_equals_labelmes_own_export(tmp_path):
    export = ROOT / "tests" / "data" / "labelme_export"
    for name in "ab":
        put(tmp_path, f"{name}.jpg", noise())
        shutil.copy(export / "shapes.json", tmp_path / f"{name}.json")
    with Image.open(export / "shapes.png") as theirs:
        assert np.array_equal(mask_of(read(tmp_path)), theirs)


def test_a_list_of_classes_fixes_their_order(tmp_path):
    for name in "ab":
        put(tmp_path, f"{name}.jpg", noise())
        write_labelme(tmp_path / f"{name}.json")
    (tmp_path / "labels.txt").write_bytes(b"\xef\xbb\xbf__ignore__\r\n_background_\r\ndog\r\ncat\r\n")
    data = read(tmp_path)
    assert data.class_names == ["_background_", "dog", "cat"] and mask_of(data)[12, 12] == 2
    write_labelme(tmp_path / "b.json", {"Dog": OUTLINES["dog"]})
    with pytest.raises(UserError, match=r"b\.json has the label 'Dog'"):
        read(tmp_path)


def test_class_names_of_labelmes_voc_export(tmp_path):
    lay_out(tmp_path, masks.to_image(MASK), "JPEGImages/{}.jpg", "SegmentationClass/{}.png")
    put(tmp_path, "SegmentationClassVisualization/a.jpg")
    (tmp_path / "class_names.txt").write_text("_background_\n猫\ndog\nunused", encoding="utf-8")
    assert read(tmp_path).class_names == ["_background_", "猫", "dog", "unused"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_polygons_and_both_kinds_of_rle_equal_pycocotools(tmp_path):
    random = np.random.default_rng(0)
    speckles = coco_mask.encode(np.asfortranarray(random.random(SIZE[::-1]) < 0.3, np.uint8))
    compressed = {"size": speckles["size"], "counts": speckles["counts"].decode()}
    plain = {"size": speckles["size"], "counts": [100, 500, 1000, 72, 1400]}
    for name in "ab":
        put(tmp_path, f"{name}.jpg", noise())
    for segmentations in ([list(OUTLINES.values()), compressed], [compressed, plain]):
        write_coco(tmp_path / "instances.json", ["a.jpg", "b.jpg"], segmentations)
        theirs = COCO(tmp_path / "instances.json")
        cat, dog = map(theirs.annToMask, theirs.imgToAnns[10])
        assert np.array_equal(mask_of(read(tmp_path)), np.where(dog, 2, cat))


@pytest.mark.parametrize(
    "segmentation",
    [
        {"size": [48, 64], "counts": "55"},  # too few pixels
        {"size": [48, 64], "counts": "0PPP1"},  # too many
        {"size": [48, 64], "counts": [5, 5]},
        {"size": [64, 48], "counts": [3072]},
        [[1, 2, 3, 4, 5, 6, 7]],
        [],
    ],
)
def test_a_malformed_coco_object_is_named(tmp_path, segmentation):
    for name in "ab":
        put(tmp_path, f"{name}.jpg", noise())
    write_coco(tmp_path / "instances.json", ["a.jpg", "b.jpg"], [[OUTLINES["cat"]], segmentation])
    with pytest.raises(UserError, match=r"instances\.json, image a\.jpg has"):
        read(tmp_path)


def test_cityscapes_label_ids_become_train_ids(tmp_path):
    label_ids = np.arange(34, dtype=np.uint8)[None].repeat(2, 0)
    for split, city in (("train", "ulm"), ("train", "jena"), ("val", "lindau"), ("test", "bonn")):
        name = f"{split}/{city}/{city}_000000_000019"
        put(tmp_path, f"leftImg8bit/{name}_leftImg8bit.png", noise((34, 2)))
        put(tmp_path, f"gtFine/{name}_gtFine_labelIds.png", label_ids * (split != "test"))
        put(tmp_path, f"gtFine/{name}_gtFine_color.png", noise((34, 2)))
        write_json(tmp_path / f"gtFine/{name}_gtFine_polygons.json", {"objects": []})
    data = read(tmp_path)
    # The trainId column of cityscapesscripts 2.3.0, with - for 255.
    table = "- - - - - - - 0 1 - - 2 3 4 - - - 5 - 6 7 8 9 10 11 12 13 14 15 - - 16 17 18"
    assert mask_of(data)[0].tolist() == [int(each.replace("-", "255")) for each in table.split()]
    assert sizes_of(data) == {"train": 2, "val": 1} and data.class_names[13] == "car"


def test_masks_that_number_objects(tmp_path):
    for name, count in zip("abcd", (1, 3, 2, 3)):
        lay_out(tmp_path, np.uint8([[0, 1, 2, 3]] * 3).clip(max=count), names=name)
    with pytest.raises(UserError, match=r"--binary_masks true.*--num_classes 4"):
        read(tmp_path)
    assert len(load(tmp_path, 4, -1, "", 0.25).class_names) == 4
    assert len(read(tmp_path, stored_scan()).class_names) == 4
    put(tmp_path, "masks/a.png", np.uint16([[0, 255, 256, 4000]] * 3))
    data = read(tmp_path, binary_masks=True)
    assert mask_of(data).tolist() == [[0, 1, 1, 1]] * 3 and len(data.class_names) == 2


def test_the_advice_for_anti_aliased_masks_works(tmp_path):
    large = Image.new("L", (256, 192))
    ImageDraw.Draw(large).ellipse((40, 30, 200, 170), 255)
    for name in "ab":
        put(tmp_path, f"images/{name}.jpg", noise())
        put(tmp_path, f"masks/{name}.png", large.resize(SIZE, Image.Resampling.BILINEAR))
    with pytest.raises(UserError, match="--soft_edges true"):
        read(tmp_path)
    sharp = np.asarray(large.resize(SIZE, Image.Resampling.NEAREST)) // 255
    assert np.mean(mask_of(read(tmp_path, soft_edges=True)) == sharp) > 0.99


def test_a_tables_header_orders_the_channels_and_its_names_survive_config_yaml(tmp_path):
    lay_out(tmp_path, COLORS[MASK])
    rows = ["name,b,g,r", "[none],0,0,0", '"car, parked",0,0,128', '"sign (""stop"")",0,128,0']
    (tmp_path / "class_dict.csv").write_text("\n".join(rows))
    data = read(tmp_path)
    assert mask_of(data).tolist() == MASK.tolist()
    assert data.class_names == ["[none]", "car, parked", 'sign ("stop")']
    (tmp_path / "config.yaml").write_text(to_yaml({"class_names": data.class_names}))
    cfg = parse(SegmentationConfig, ["--config_path", str(tmp_path / "config.yaml")])
    assert list(cfg.class_names) == data.class_names


def test_all_problems_are_listed_at_once_and_can_be_left_out(tmp_path, capsys):
    lay_out(tmp_path, names="abcdef")
    (tmp_path / "masks/a.png").unlink()
    (tmp_path / "images/b.jpg").write_bytes(b"")
    put(tmp_path, "masks/c.png", LABELS[:2])
    with pytest.raises(UserError, match="3 problems") as refusal:
        read(tmp_path)
    data = read(tmp_path, Scan(SegmentationConfig(skip_bad=True)))
    for text in (str(refusal.value), capsys.readouterr().err):
        assert re.findall(r"images/(\w)\.jpg", text) == ["a", "b", "c"]
    assert [pair.image.stem for pair in pairs_of(data)] == ["d", "e", "f"]


def test_our_own_results_inside_the_data_are_no_data(tmp_path):
    lay_out(tmp_path, MASK, "{}.jpg", "{}.png")
    expected = pairs_of(read(tmp_path))
    write_json(tmp_path / "test/checkpoints/000001-ab/manifest.json", {})
    for name in ("checkpoint-check.jpg", "test-check.jpg", "test/curves.png", "old-predictions/a_mask.png"):
        put(tmp_path, name)
    assert pairs_of(read(tmp_path)) == expected
    assert pairs_of(read(tmp_path, image_dir=".", mask_dir=".")) == expected
    assert len(Scan().images_to_predict(tmp_path)) == 2 * len(expected)


@pytest.mark.parametrize(
    "text",
    [
        "# label:color_rgb:parts:actions\nperson:128,0,64:head,hand:jumping\nvoid:0,0,0::",
        "128 0 64\tperson\tchecked\n0 0 0\tvoid\tnew",
        "name,r,g,b\nperson,1.28E+02,0,6.4e1\nvoid,0,0,0",
        "name,r,g,b,a\nperson,128,0,64,255\nvoid,0,0,0,255",
    ],
)
def test_colour_tables_with_more_than_colours(tmp_path, text):
    (tmp_path / "table").write_text(text)
    table = color_table.read(tmp_path / "table")
    assert (table.names, table.classes) == (["person"], {0x800040: 0, 0: 255})


@pytest.mark.parametrize("text", ["name,r,g,b\nsky,about 1,2,3", "\nsky,1,2,3,255", "\nsky,0.5,0.5,0.5"])
def test_an_unclear_colour_is_refused(tmp_path, text):
    (tmp_path / "table").write_text(text)
    with pytest.raises(UserError, match="line 2 is not a class"):
        color_table.read(tmp_path / "table")


def test_doubtful_labelme_files_are_named(tmp_path):
    for name, label in zip("abc", ("dog", "Dog", "dog")):
        put(tmp_path, f"{name}.jpg", noise())
        write_labelme(tmp_path / f"{name}.json", {label: OUTLINES["dog"]}, ("64", 48.0))
    with pytest.raises(UserError, match="both 'Dog' and 'dog'"):
        read(tmp_path)
    for data in (read(tmp_path, stored_scan()), read(tmp_path, class_names=("Dog", "dog"))):
        assert data.class_names == ["background", "Dog", "dog"]
    write_labelme(tmp_path / "a.json", {None: OUTLINES["dog"]})
    write_labelme(tmp_path / "b.json", size=(128.0, 96.0))
    with pytest.raises(UserError, match=r"(?s)a\.json, shape 1 has an empty label.*b\.json is 128x96"):
        read(tmp_path)


def write_cvat(folder, classes, names="abcd", image_folder="JPEGImages"):
    """A "Segmentation mask 1.1" export, in which the value 1 of MASK is a cat and 2 is a dog."""
    colors = {"background": "0,0,0", "cat": "128,0,0", "dog": "0,128,0"}
    mask = MASK if "cat" in classes else MASK & 2
    lay_out(folder, COLORS[mask], image_folder + "/{}.jpg", "SegmentationClass/{}.png", names)
    lay_out(folder, COLORS[mask], image_folder + "/{}.jpg", "SegmentationObject/{}.png", names)
    (folder / "labelmap.txt").write_text("".join(f"{name}:{colors[name]}::\n" for name in classes))


@pytest.mark.parametrize("classes", [("background", "dog"), ("dog", "cat", "background")])
def test_new_data_gets_the_class_numbers_of_the_run(tmp_path, classes):
    write_cvat(tmp_path, classes)
    trained = Options(class_names=("_background_", "cat", "dog"))
    data = load(tmp_path, 3, -1, "", 0.25, trained, Scan(SegmentationConfig(mode="eval")))
    assert mask_of(data)[0].tolist() == [0, int("cat" in classes), 2, 0]
    with pytest.raises(UserError, match=r"a\.png holds the class 'dog'"):
        read(tmp_path, class_names=("fox", "background", "cat"))


def test_only_names_that_the_user_gives_rename_the_classes_of_new_data(tmp_path):
    write_cvat(tmp_path, ("background", "cat", "dog"))

    def continued(*flags):
        cfg = parse(SegmentationConfig, flags)
        cfg.fill_in("class_names", ("background", "cat", "fox"))  # as a loaded run does
        return load(tmp_path, 3, -1, "", 0.25, Options.of(cfg))

    with pytest.raises(UserError, match="calls class 2 'dog', and the loaded run calls it 'fox'"):
        continued("--data_url", "new")
    for data in (continued(), continued("--data_url", "new", "--class_names", "background,cat,fox")):
        assert mask_of(data).tolist() == MASK.tolist() and not data.reading


@pytest.mark.parametrize("image_folder", ["JPEGImages", "photos"])
def test_a_cvat_project_with_subfolders(tmp_path, image_folder):
    lists = {"Train": ["day1/a", "day2/a"], "Validation": ["day2/b"], "Test": ["day1/b"]}
    write_cvat(tmp_path, ("background", "cat", "dog"), [*chain(*lists.values())], image_folder)
    (tmp_path / "ImageSets/Segmentation").mkdir(parents=True)
    for split, names in lists.items():
        (tmp_path / f"ImageSets/Segmentation/{split}.txt").write_text("\n".join(names))
    data = read(tmp_path)
    assert sizes_of(data) == {"train": 2, "val": 1, "test": 1}
    assert data.splits["val"][0].mask == tmp_path / "SegmentationClass/day2/b.png"
    shutil.rmtree(tmp_path / image_folder)
    with pytest.raises(UserError, match="Save images"):
        read(tmp_path)


def test_exports_that_give_one_colour_to_two_classes(tmp_path):
    for split, name in (("train", "cat"), ("val", "dog")):
        lay_out(tmp_path / split, COLORS[MASK & 1])
        (tmp_path / split / "colors.csv").write_text(f"background,0,0,0\n{name},128,0,0")
    with pytest.raises(UserError, match="give one colour to 'cat' and 'dog'"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "line"),
    [("test.txt", "d 1 1 1"), ("test_list.txt", "images\\d.jpg masks\\d.png"), ("lists/Test.txt", "d.jpg")],
)
def test_a_list_keeps_its_images_out_of_training(tmp_path, name, line):
    lay_out(tmp_path)
    (tmp_path / "lists").mkdir()
    (tmp_path / "val.txt").write_text("some notes")
    (tmp_path / name).write_text(line)
    data = read(tmp_path)
    assert sizes_of(data) == {"train": 2, "val": 1, "test": 1} and data.splits["test"][0].image.stem == "d"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, cat\n2, dog, small"),
        ("_classes.csv", 'Pixel Value;Class;Note\n2;"dog, small";x\n0;background;\n1;cat;\n;;'),
        ("class_names.txt", "# 3 classes\nbackground\ncat\ndog, small\n"),
        ("class_names.txt", "0 background\n1 cat\n2 dog, small\n255 void"),
    ],
)
def test_lists_of_class_names(tmp_path, name, text):
    for split in ("train", "valid"):
        lay_out(tmp_path / split, MASK & 2, "{}_jpg.rf.0a.jpg", "{}_jpg.rf.0a_mask.png")
        (tmp_path / split / name).write_text(text)
    assert read(tmp_path).class_names == ["background", "cat", "dog, small"]
    (tmp_path / "valid" / name).write_text(text.replace("cat", "fox"))
    with pytest.raises(UserError, match="class 1 is 'cat' in"):
        read(tmp_path)


def test_a_list_that_does_not_name_the_value_0(tmp_path):
    lay_out(tmp_path)
    (tmp_path / "objectInfo150.txt").write_text("Idx\tRatio\tName\n1\t0.2\twall\n2\t0.1\tfloor, flooring")
    with pytest.raises(UserError, match=r"a\.png holds the value 0.*--ignore_index 0"):
        read(tmp_path)
    assert mask_of(load(tmp_path, 0, 0, "", 0.25))[0].tolist() == [255, 1, 2, 255]
    assert mask_of(read(tmp_path, stored_scan()))[0].tolist() == [0, 1, 2, 255]


def test_masks_are_never_trained_as_one_class(tmp_path):
    lay_out(tmp_path, (MASK & 1) * 255)
    (tmp_path / "class_names.txt").write_text("crack")
    data = read(tmp_path)
    assert data.class_names == ["background", "crack"] and mask_of(data).max() == 1
    lay_out(tmp_path, MASK + 1)  # as in a trimap
    with pytest.raises(UserError, match="read as one class"):
        read(tmp_path, binary_masks=True)


def stems_of(data):
    return {split: "".join(pair.image.stem for pair in pairs) for split, pairs in data.splits.items()}


def test_an_image_in_two_lists_is_not_scored_where_it_was_used(tmp_path):
    lay_out(tmp_path, names="abcde")
    for split, names in (("train", "ab"), ("val", "bcd"), ("test", "ade")):
        (tmp_path / f"{split}.txt").write_text("\n".join(names))
    new, stored = read(tmp_path), read(tmp_path, stored_scan())
    assert stems_of(new) == {"train": "ab", "val": "c", "test": "de"}
    assert stems_of(stored) == {"train": "ab", "val": "bcd", "test": "ade"}
    assert new.reading != stored.reading


def test_two_sets_of_split_lists_are_refused(tmp_path):
    lay_out(tmp_path)
    for fold, names in (("fold1", "ab"), ("fold2", "cd")):
        (tmp_path / fold).mkdir()
        (tmp_path / fold / "val.txt").write_text("\n".join(names))
    with pytest.raises(UserError, match=r"fold1/val\.txt and .*fold2/val\.txt"):
        read(tmp_path)
    assert sizes_of(read(tmp_path, stored_scan())) == {"train": 3, "val": 1}


@pytest.mark.parametrize(
    "formats", [("mask images", "LabelMe"), ("mask images", "COCO"), ("LabelMe", "COCO")], ids=" or ".join
)
def test_two_sets_of_labels_are_refused_with_flags_that_choose_one(tmp_path, formats):
    for split, names in (("train", "abc"), ("val", "de")):
        for name in names:
            put(tmp_path, f"{split}/{name}.jpg", noise())
            if "mask images" in formats:
                put(tmp_path, f"{split}/{name}_mask.png", (noise()[..., 0] > 127).astype(np.uint8))
            if "LabelMe" in formats:
                write_labelme(tmp_path / f"{split}/{name}.json")
        if "COCO" in formats:
            polygons = [[each] for each in OUTLINES.values()]
            write_coco(tmp_path / f"{split}/coco.json", [f"{name}.jpg" for name in names], polygons)
    with pytest.raises(UserError, match="two sets of labels") as refusal:
        read(tmp_path)
    examples = {"mask images": "a_mask.png", "LabelMe": "a.json", "COCO": "coco.json"}
    _, *choices = str(refusal.value).splitlines()
    assert len(choices) == 2
    for format, line in zip(formats, choices):
        _, image_dir, _, mask_dir = shlex.split(line)
        data = read(tmp_path, image_dir=image_dir, mask_dir=mask_dir)
        assert stems_of(data) == {"train": "abc", "val": "de"}
        assert pairs_of(data)[0].mask.name == examples[format]
    assert pairs_of(read(tmp_path, stored_scan()))[0].mask.name == examples[formats[0]]


def test_a_dead_link_is_left_out_only_with_skip_bad(tmp_path):
    lay_out(tmp_path)
    for name in ("images/e.jpg", "masks/e.png"):
        (tmp_path / name).symlink_to("unmounted")
    with pytest.raises(UserError, match=r"e\.jpg is a link to unmounted"):
        read(tmp_path)
    for scan in (Scan(SegmentationConfig(skip_bad=True)), stored_scan()):
        assert len(pairs_of(read(tmp_path, scan))) == 4
