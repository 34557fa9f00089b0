"""The encoding of label files, and their part in the data's fingerprint."""

import numpy as np
import pytest

from common import files
from common.checkpoint.earlier_formats import is_same_data
from common.errors import UserError
from common.settings import Settings
from common.storage import inputs
from common.tasks.scan import Scan
from tasks.captions import data as captions
from tests.harness.data_sets import MASK, lay_out, put, read, stored_scan, write_labelme


@pytest.mark.parametrize(
    ("word", "encoding", "line"),
    [("Straße", "cp1252", 2), ("出口", "gbk", 2), ("出口", "utf-16", 1), ("exit", "utf-16-le", 1)],
)
def test_another_encoding_must_be_named(tmp_path, word, encoding, line):
    path = tmp_path / "gt.txt"
    path.write_bytes(f"first\r\n{word}\r\n".encode(encoding))
    with pytest.raises(UserError, match=rf"gt\.txt, line {line} is not UTF-8.*--text_encoding"):
        files.read_text(path, 1)
    assert files.read_text(path, 1, encoding) == f"first\n{word}\n"


def test_a_wrong_name_of_an_encoding_is_refused(tmp_path):
    (tmp_path / "gt.txt").write_text("first\n出口", "gbk")
    for name, message in (("ansi1", "'ansi1' is no encoding"), ("ascii", "line 2 is not ASCII")):
        with pytest.raises(UserError, match=message):
            files.read_text(tmp_path / "gt.txt", 1, name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16", "utf-32"])
def test_a_stored_run_reads_what_it_read(tmp_path, encoding):
    (tmp_path / "gt.txt").write_text("出口", encoding)
    assert files.read_text(tmp_path / "gt.txt", 1, stored_scan().encoding) == "出口"


def test_a_split_list_in_another_encoding_is_not_passed_over(tmp_path):
    lay_out(tmp_path, names="甲乙丙丁")
    (tmp_path / "all.csv").write_text("".join(f"{name}.jpg,word\n" for name in "甲乙丙丁"), "utf-8")
    (tmp_path / "val.txt").write_text("甲\n乙", "gbk")
    for splits in (lambda scan: read(tmp_path, scan).splits, lambda scan: captions.load(tmp_path, scan=scan)):
        with pytest.raises(UserError, match=r"val\.txt, line 1"):
            splits(Scan())
        assert len(splits(Scan(Settings(text_encoding="gbk")))["val"]) == 2


@pytest.mark.parametrize("file", ["a.json", "labels.txt", "class_names.txt", "colors.csv"])
def test_class_names_are_read_in_the_named_encoding(tmp_path, file):
    if file in ("a.json", "labels.txt"):
        for name in "ab":
            put(tmp_path, f"{name}.jpg")
            write_labelme(tmp_path / f"{name}.json", {"Straße": [0, 0, 3, 0, 2, 2]}, (4, 3))
    else:
        lay_out(tmp_path, MASK & 1)
    texts = {"colors.csv": "background,0,0,0\nStraße,1,1,1"}
    path = tmp_path / file
    path.write_text(
        path.read_text("utf-8") if path.exists() else texts.get(file, "background\nStraße"), "cp1252"
    )
    with pytest.raises(UserError, match=rf"{file}, line \d is not UTF-8"):
        read(tmp_path)
    assert read(tmp_path, Scan(Settings(text_encoding="cp1252"))).class_names == ["background", "Straße"]


def test_labels_are_hashed_fully_where_images_are_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "FULLY_READ_BYTES", files.MB)
    image, table = tmp_path / "a.jpg", tmp_path / "labels.csv"
    image.write_bytes(bytes(20 * files.MB))
    padding = "0" * 2 * files.BLOCK_BYTES
    found = []
    for label in ("cat", "dog"):
        table.write_text(padding + label + padding)
        files._digest_of_blocks.cache_clear()
        found.append(inputs.fingerprint([image, table]))
    assert not is_same_data(*found)
    assert is_same_data(found[0].partition("<labels")[0], found[0])  # as the release stored it


def test_large_masks_join_the_fingerprint(tmp_path):
    mask = np.eye(400, dtype=np.uint8)
    found = []
    for value in (0, 1):
        mask[200, 10] = value
        for name in "ab":
            put(tmp_path, f"{value}/images/{name}.png", mask)
            put(tmp_path, f"{value}/masks/{name}.bmp", mask)
        found.append(read(tmp_path / str(value)).reading)
    assert not is_same_data(*found)
    assert is_same_data("", found[0])  # as the release stored it
