import io
import shutil
import tarfile
import zipfile

import pytest

from common.errors import UserError
from common.storage import archives, inputs, open_store
from common.storage.threads import in_parallel
from tests.harness.support import snapshot


def make_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def make_tar(path, members):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname, content = tarfile.SYMTYPE, content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def unpacked(path):
    return snapshot(inputs.local_folder(str(path), "--data_url"))


PACKERS = pytest.mark.parametrize(("make", "name"), [(make_zip, "d.zip"), (make_tar, "d.tar.gz")])


@PACKERS
def test_archive_or_a_folder_that_holds_one(tmp_path, make, name):
    (tmp_path / "in").mkdir()
    archive = make(tmp_path / "in" / name, {"a/图.txt": b"1"})
    assert unpacked(archive) == {"a/图.txt": b"1"}
    assert unpacked(archive.parent) == {"d/a/图.txt": b"1"}


def packed_folder(folder, archives):
    for name, members in archives.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (make_zip if name.endswith(".zip") else make_tar)(folder / name, members)
    return folder


@pytest.mark.parametrize("second", ["1.png", "2.png", "city/2.png"])
def test_archives_of_one_name_stay_apart(tmp_path, second):
    archives = {
        "train/images.zip": {"1.png": b"t"},
        "val/images.zip": {second: b"v"},
        "val/m.zip": {"1": b"m"},
    }
    expected = {"train/images/1.png": b"t", f"val/images/{second}": b"v", "val/m/1": b"m"}
    assert unpacked(packed_folder(tmp_path / "in", archives)) == expected


def test_archives_of_different_names_unpack_as_stored_runs_know_them(tmp_path):
    folder = packed_folder(tmp_path / "in", {"b/d.zip": {"train/1": b"t"}, "a/e.zip": {"1": b"e"}})
    (folder / "README.md").write_text("left out")
    assert unpacked(folder) == {"d/train/1": b"t", "e/1": b"e"}


def test_a_job_trains_on_the_training_archive_and_resumes_on_an_empty_machine(toy, tmp_path, unbroken):
    archives = {"train/images.zip": {"seed": b"0"}, "val/images.zip": {"seed": b"1"}}
    folder = packed_folder(tmp_path / "in", archives)
    (folder / "classes.txt").write_text("cat")
    toy.flags = ["--data_url", folder, "--noise", 0.2]
    toy.run("--stop_after_steps", 13)
    toy.wipe()
    shutil.rmtree(tmp_path / "cache")
    toy.run()
    assert toy.outcome() == unbroken


def test_archives_that_cannot_stay_apart_are_refused(tmp_path):
    folder = packed_folder(tmp_path / "in", {"d.zip": {"1": b"a"}, "d.tar.gz": {"1": b"b"}})
    with pytest.raises(UserError, match=r"d\.zip would unpack over"):
        unpacked(folder)


def test_a_list_of_classes_goes_with_the_archives_but_other_files_are_the_data(tmp_path):
    folder = packed_folder(tmp_path / "in", {"images.zip": {"1": b"i"}, "masks.zip": {"1": b"m"}})
    for names in (b"cat", b"horse"):
        (folder / "classes.txt").write_bytes(names)
        assert unpacked(folder) == {"classes.txt": names, "images/1": b"i", "masks/1": b"m"}
    (folder / "gt_1.txt").touch()
    assert inputs.local_folder(str(folder), "--data_url") == folder


def test_an_empty_location_is_not_the_working_folder():
    with pytest.raises(UserError, match="needs --input"):
        inputs.local_path("", "--input")


@pytest.mark.parametrize("encoding", ["gbk", "utf-8"])
def test_chinese_names_with_no_encoding_mark(tmp_path, encoding):
    raw = "数据集\\训练/图片.txt".encode(encoding)
    archive = make_zip(tmp_path / "d.zip", {"x" * len(raw): b"1"})
    archive.write_bytes(archive.read_bytes().replace(b"x" * len(raw), raw))
    assert unpacked(archive) == {"数据集/训练/图片.txt": b"1"}


@PACKERS
@pytest.mark.parametrize("member", ["../../out", "a\\..\\..\\out", "C:/out", "{tmp}/out"])
def test_escaping_paths_are_refused(tmp_path, make, name, member):
    archive = make(tmp_path / name, {"fine": b"1", member.format(tmp=tmp_path): b"1"})
    with pytest.raises(UserError, match="outside its folder"):
        unpacked(archive)
    assert not list(tmp_path.rglob("out")) and not list(tmp_path.rglob("fine"))


def test_links_are_copied_or_refused(tmp_path):
    assert unpacked(make_tar(tmp_path / "a.tar.gz", {"d/f": b"1", "d/l": "f"})) == {"d/f": b"1", "d/l": b"1"}
    with pytest.raises(UserError, match="link"):
        unpacked(make_tar(tmp_path / "b.tar.gz", {"l": str(tmp_path), "l/out": b"1"}))


@PACKERS
def test_size_limit_and_cut_archives(tmp_path, monkeypatch, make, name):
    archive = make(tmp_path / name, {"zeros": bytes(2_000_000)})
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"limit of 0\.001 GB"):
        patch.setenv("RESUMABLE_TRAINING_UNPACK_GB", "0.001")
        unpacked(archive)
    archive.write_bytes(archive.read_bytes()[:-200])
    with pytest.raises(UserError, match=f"cannot unpack .*{name}"):
        unpacked(archive)


def test_url_is_fetched_once_until_it_changes(tmp_path, bucket):
    store = open_store(bucket.url)
    for content in (b"1", b"2"):
        store.put(make_zip(tmp_path / "d.zip", {"f": content}), "d.zip")
        bucket.requests.clear()
        assert in_parallel(unpacked, [f"{bucket.url}/d.zip"] * 3) == [{"f": content}] * 3
        assert bucket.paths("GET") == ["d.zip"]


def test_folder_url(tmp_path, bucket):
    (tmp_path / "f").write_text("1")
    open_store(bucket.url).put(tmp_path / "f", "data/sub/f")
    assert unpacked(f"{bucket.url}/data/") == {"sub/f": b"1"}
    with pytest.raises(UserError, match="nothing at"):
        unpacked(f"{bucket.url}/dat")


@PACKERS
def test_too_many_files_are_refused_with_advice_that_works(tmp_path, monkeypatch, make, name):
    monkeypatch.setattr(archives, "MAX_FILES", 2)
    archive = make(tmp_path / name, dict.fromkeys("abc", b"1"))
    with pytest.raises(UserError, match="over 2 files: unpack it yourself"):
        unpacked(archive)
    shutil.unpack_archive(archive, tmp_path / "data")
    assert len(unpacked(tmp_path / "data")) == 3


def test_a_large_zip_is_refused_before_its_list_of_files_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 2)  # so that three files get a large zip's record
    archive = make_zip(tmp_path / "d.zip", dict.fromkeys("abc", b"1"))
    monkeypatch.setattr(archives, "MAX_FILES", 3)
    assert len(unpacked(archive)) == 3
    archive.write_bytes(archive.read_bytes().replace(b"PK\1\2", b"lost"))
    monkeypatch.setattr(archives, "MAX_FILES", 2)
    with pytest.raises(UserError, match="over 2 files"):
        archives.unpack(archive, tmp_path / "out")
