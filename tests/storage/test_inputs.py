import io
import tarfile
import zipfile

import pytest

from common.errors import UserError
from common.storage import inputs, open_store
from common.storage.threads import in_parallel
from tests.helpers.support import snapshot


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
