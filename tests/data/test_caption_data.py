import json
from pathlib import Path

import pytest
from PIL import Image

from common.errors import UserError
from common.settings import Settings
from common.tasks.scan import Scan
from tasks.captions import data, scores, words
from tasks.captions.data import Photo
from tests.harness.support import real_data

A, B = 'A dog, "Rex", runs.', "一只狗在草地上跑。"
EXPECTED = {"a.jpg": [["a", "dog", "rex", "runs"]], "b c.png": [["一只", "狗", "在", "草地", "上", "跑"]]}
QUOTED = A.replace('"', '""')
FILES = {
    "aic.json": json.dumps([{"image_id": "a.jpg", "caption": [A]}, {"image_id": "b c", "caption": B}]),
    "coco.json": json.dumps(
        {
            "images": [{"id": 2, "file_name": "b c.png"}, {"id": 1, "file_name": "a.jpg"}],
            "annotations": [{"image_id": 1, "caption": f" {A}\n"}, {"image_id": 2, "caption": B}],
        },
        ensure_ascii=False,
    ),
    "token.txt": f"a.jpg#0\t{A}\n\nb c.png#zhc#0 {B}",
    "quoted.token": f'"a.jpg#0"\t"{QUOTED}"\n"b c.png#0"\t"{B}"\t\n',
    "kaggle.txt": f'image,caption\na.jpg,"{QUOTED}"\nb c.png,{B}\n',
    "unquoted.csv": f"a.jpg,{A}\nphotos\\b c.png,{B}\n,\n",
    "excel.csv": f'sep=;\nMy photos;;\n\nCaption;Image;note\n"A dog,\nRex runs";a.jpg;\n{B};b c.png;x\n',
    "flickr30k.csv": f"image_name| comment_number| comment\na.jpg| 0| {A}\nb c.png| 0| {B}\n",
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos").mkdir()
    for number, name in enumerate(("a.jpg", "b c.png", "d.jpg")):
        Image.new("L", (8, 8), number * 90).save(tmp_path / "photos" / name)
    (tmp_path / "readme.txt").write_text("Captions for photos such as a.jpg are in the other files.\n")
    return tmp_path


def captions(splits, *names):
    return {photo.path.name: photo.captions for name in names or splits for photo in splits[name]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
@pytest.mark.parametrize("name", FILES)
def test_every_format_reads_the_same(folder, name, encoding):
    (folder / name).write_bytes(FILES[name].replace("\n", "\r\n").encode(encoding))
    splits = data.load(folder, scan=Scan(Settings(text_encoding=encoding)))
    assert captions(splits) == EXPECTED and len(splits["train"]) == len(splits["val"]) == 1


def test_every_problem_is_named_at_once(folder, capsys):
    rows = 'image,caption\na.jpg,good\ngone.jpg,missing\nd.jpg, . \nb c.png\nb c.png,fine\nd.jpg,"open\na.jpg,lost\n'
    (folder / "c.csv").write_text(rows)
    with pytest.raises(UserError, match="--skip_bad") as error:
        data.load(folder)
    for problem in (
        "3: there is no image 'gone.jpg'",
        "4: a caption of d.jpg is empty",
        "5: this should",
        "7: this",
    ):
        assert f"c.csv, line {problem}" in str(error.value)
    splits = data.load(folder, scan=Scan(Settings(skip_bad=True)))
    assert captions(splits) == {"a.jpg": [["good"]], "b c.png": [["fine"]]}
    assert "leaving out 4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"image_id": "a.jpg", "caption": ["x"]},', "not valid JSON"),
        ('[{"image_id": "a.jpg", "caption": [3]}]', "record 1: this should be"),
        ('[{"image_id": "a.jpg", "caption": ["x"]}, 7]', "record 2: this should be"),
        ('[{"image_id": "a.jpg", "caption": []}]', "record 1: a caption of a.jpg is empty"),
        ('{"images": [], "annotations": [{"image_id": 1, "caption": "x"}]}', "that images lists"),
        ('{"caption": "x"}', "neither"),
        ('{"caption": ' + "[" * 100_000, "not valid JSON"),
    ],
    ids=range(7),
)
def test_bad_json(folder, text, message):
    (folder / "c.json").write_text(text)
    with pytest.raises(UserError, match=message):
        data.load(folder)


def test_splits_come_from_lists_names_or_a_column(folder):
    (folder / "all.token").write_text(
        "a.jpg#0\tone\nb c.png#0\ttwo\nd.jpg#0\tthree\nunlisted.jpg.1#0\tfour\n"
    )
    for name, image in (("trainImages", "a.jpg"), ("devImages", "b c.png"), ("testImages", "d.jpg")):
        (folder / f"{name}.txt").write_text(f"{image}\n")
        (folder / f"set_{name}_2017090{len(name) % 3}.csv").write_text(f"image,caption\n{image},words\n")
    (folder / "column.csv").write_text(
        "image,split,caption\na.jpg,Train,x\nb c.png,validation,y\nd.jpg,test,z\n"
    )
    with pytest.raises(UserError, match=r"several sets .* all\.token, column\.csv"):
        data.load(folder)
    for chosen in ("all.token", "set_", "set_testImages_20170901.csv", "column"):
        splits = data.load(folder, chosen)
        assert [[*captions(splits, name)] for name in ("train", "val", "test")] == [
            ["a.jpg"],
            ["b c.png"],
            ["d.jpg"],
        ]
    with pytest.raises(UserError, match="matches 'nothing'"):
        data.load(folder, "nothing")
    (folder / "testImages.txt").write_text("d.jpg\na.jpg\nnew.jpg\n")
    with pytest.raises(UserError, match=r"(?s)a is in both.*'new' has no caption"):
        data.load(folder, "all.token")


def test_splits_come_from_bare_ids_or_the_images_folders(folder):
    (folder / "all.csv").write_text("image,caption\na.jpg,x\nb c.png,y\nd.jpg,z\n")
    (folder / "Experts.txt").write_text("a.jpg\td.jpg#2\t1\n")
    (folder / "val.txt").write_text("b c\n")
    (folder / "photos/Test").mkdir()
    (folder / "photos/d.jpg").rename(folder / "photos/Test/d.jpg")
    assert {name: [photo.path.stem for photo in photos] for name, photos in data.load(folder).items()} == {
        "train": ["a"],
        "val": ["b c"],
        "test": ["d"],
    }


def test_an_image_must_be_readable_and_in_its_own_folder(folder):
    (folder / "dogs").mkdir()
    (folder / "dogs/empty.jpg").touch()
    (folder / "dogs/link.jpg").symlink_to("gone")
    (folder / "c.csv").write_text(
        "image,caption\nphotos/a.jpg,cat\ndogs/a.jpg,dog\nempty.jpg,x\nlink.jpg,y\n"
    )
    with pytest.raises(UserError, match=r"(?s)no image 'dogs/a\.jpg'.*no image 'link.*empty\.jpg is not"):
        data.load(folder)


def test_words_keep_their_marks():
    assert words.split("एक कुत्ता, T-shirt’s café 2只") == ["एक", "कुत्ता", "t-shirt's", "café", "2", "只"]


def test_flickr8k_reads_alike_from_both_chinese_formats():
    tokens, aic = (data.load(real_data("flickr8k"), chosen) for chosen in ("zhc", "zh_aic"))
    assert [len(tokens[name]) for name in ("train", "val", "test")] == [900, 100, 100]
    assert all(captions(tokens, name) == captions(aic, name) for name in tokens)


def test_vocabulary_and_rows():
    known = words.vocabulary([["b", "a", "rare"], ["a", "b", "b"]], min_count=2, max_size=10)
    assert known == [*words.SPECIAL, "b", "a"]
    assert words.encode([["a", "new"], ["b"] * 5], known, 3).tolist() == [[2, 5, 1, 3, 0], [2, 4, 4, 4, 4]]


def test_bleu_with_uneven_references():
    photos = [data.Photo(None, [["a", "b", "c", "d"], ["x"]]), data.Photo(None, [["e", "f", "g", "h"]])]
    found = scores.summary(["A b c d.", "e f g z"], photos)
    assert found["bleu1"] == pytest.approx(7 / 8) and found["shuffled_bleu1"] == 0
    assert found["bleu4"] == pytest.approx((7 / 8 * 5 / 6 * 3 / 4 * 1 / 2) ** 0.25)


def test_the_bootstrap_interval_holds_the_score_and_narrows_with_more_images():
    truth = ["a", "dog", "runs", "on", "the", "green", "grass"]
    widths = []
    for count in (20, 320):
        photos = [Photo(Path(f"{number}.jpg"), [truth]) for number in range(count)]
        found = scores.summary(
            ["a dog runs on the green grass", "a dog sits by the green door"] * (count // 2), photos
        )
        assert found["bleu4_low"] < found["bleu4"] < found["bleu4_high"]
        widths.append(found["bleu4_high"] - found["bleu4_low"])
    assert 3 < widths[0] / widths[1] < 5
