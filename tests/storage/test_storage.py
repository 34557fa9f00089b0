"""One contract, three stores."""

import json
import os
import random
import sys
import time
import types

import pytest
from botocore.exceptions import ClientError

from common import files
from common.errors import StoreError, UserError
from common.storage import mox, open_store, s3
from common.storage.threads import in_parallel
from tests.harness.s3_server import SECRET


@pytest.fixture(autouse=True)
def forget_moxing():
    yield
    mox.real_moxing.cache_clear()
    for name in ("moxing", "moxing.file"):
        sys.modules.pop(name, None)


class Subject:
    def __init__(self, kind, request, folder):
        self.kind, self.folder = kind, folder
        self.bucket = request.getfixturevalue("bucket") if kind == "s3" else None
        if kind == "moxing":
            request.getfixturevalue("moxing")
        url = {
            "folder": folder / "store",
            "moxing": "obs://bucket/runs",
            "s3": self.bucket and self.bucket.url,
        }[kind]
        self.store = open_store(url, timeout=2)

    def put(self, key, content=b"content"):
        source = self.folder / files.digest(key.encode())
        source.write_bytes(content)
        self.store.put(source, key)

    def get(self, key):
        self.store.get(key, self.folder / "got/file")
        return (self.folder / "got/file").read_bytes()

    def inject(self, **faults):
        (self.folder / "faults.json").write_text(json.dumps(faults))


@pytest.fixture(params=["folder", "moxing", "s3"])
def subject(request, tmp_path):
    return Subject(request.param, request, tmp_path)


@pytest.fixture(params=["moxing", "s3"])
def remote(request, tmp_path):
    return Subject(request.param, request, tmp_path)


@pytest.mark.parametrize("key", ["a.txt", "deep/er/图 片+%20&#?.png"])
@pytest.mark.parametrize("content", [b"", b"\0\xffdata"])
def test_round_trip(subject, key, content):
    subject.put(key, b"an older, longer version")
    older = subject.store.stat(key)
    subject.put(key, content)
    assert subject.get(key) == content
    assert subject.store.digest(key) == files.digest(content)
    assert subject.store.list() == {key: subject.store.stat(key)}
    assert subject.store.stat(key).size == len(content) and subject.store.stat(key) != older
    for _ in range(2):
        subject.store.delete(key)
    assert subject.store.stat(key) is None and subject.store.list() == {}


def test_listing_a_folder_leaves_out_its_namesakes(subject):
    for key in ("run/a", "run/sub/b", "run2/c", "run.ckpt"):
        subject.put(key)
    assert sorted(subject.store.list("run")) == ["run/a", "run/sub/b"]
    assert subject.store.list("absent") == subject.store.list("run.ckpt") == {}
    assert subject.store.stat("run") is None


def test_missing_file_is_an_error_and_leaves_nothing(subject, monkeypatch):
    monkeypatch.setattr("common.storage.base.PAUSES", (0,))
    with pytest.raises(StoreError, match="absent"):
        subject.get("absent")
    assert not list(subject.folder.glob("got/*"))


def test_more_than_a_thousand_files(subject):
    keys = [f"many/{number:04d}" for number in range(1010)]
    in_parallel(subject.put, keys)
    assert sorted(subject.store.list("many")) == keys


def test_large_file(subject, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 * files.MB)
    content = random.Random(0).randbytes(11 * files.MB)
    subject.put("large", content)
    assert subject.get("large") == content and subject.store.digest("large") == files.digest(content)
    assert not subject.bucket or sum("partNumber" in path for path in subject.bucket.paths("PUT")) == 3


def test_errors_on_a_third_of_requests(remote):
    remote.bucket.fail_a_third() if remote.bucket else remote.inject(fail=1 / 3)
    for number in range(8):
        remote.put(f"run/{number}", b"x" * number)
        assert remote.get(f"run/{number}") == b"x" * number
    assert len(remote.store.list("run")) == 8


def test_hung_request(remote):
    remote.bucket.once("hang", "PUT", "file") if remote.bucket else remote.inject(hang_once=True)
    remote.put("file")
    assert remote.get("file") == b"content"


def test_write_acknowledged_but_cut_short(remote):
    left = remote.bucket.once("cut", "PUT", "file") if remote.bucket else remote.inject(cut_once="file")
    remote.put("file")
    assert not left and remote.get("file") == b"content"


def test_failing_store_is_not_an_empty_one(remote, monkeypatch):
    monkeypatch.setattr("common.storage.base.PAUSES", (0,))
    if remote.bucket:
        remote.bucket.fault = lambda method, path: 500
    remote.inject(fail=1)
    for call in (remote.store.list, remote.store.stat):
        with pytest.raises(StoreError) as failure:
            call("run")
        assert SECRET not in str(failure.value)


def test_url_spellings(bucket, monkeypatch, tmp_path):
    monkeypatch.setenv("S3_ENDPOINT", os.environ["AWS_ENDPOINT_URL"].removeprefix("http://"))
    monkeypatch.setenv("S3_USE_HTTPS", "0")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setitem(sys.modules, "moxing", types.ModuleType("moxing"))  # PyPI's namesake
    (tmp_path / "file").touch()
    open_store(f"obs://{bucket.name}/a/b").put(tmp_path / "file", "file")
    for url in (f"s3://{bucket.name}/a/b/", f"s3:///{bucket.name}/a//b"):
        assert list(open_store(url).list()) == ["file"]


@pytest.mark.parametrize("host", ["obs.region", "oss-region.aliyuncs.com", "cos.region.myqcloud.com"])
def test_obs_and_its_like_get_the_settings_that_they_need(bucket, monkeypatch, host):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://{host}.invalid")  # the client is built, never used
    config = open_store("obs://bucket", timeout=40).client.meta.config
    assert config.connect_timeout == 40  # which also limits a pause in an upload
    assert config.s3["addressing_style"] == "virtual"
    assert (
        vars(config).get("request_checksum_calculation", "when_required") == "when_required"
    )  # if it has any


@pytest.mark.parametrize(
    "url", ["s3://ak:hush@bucket/x", "s3://ak:hush/more@bucket/x", "https://host/x?sig=hush", "s3://"]
)
def test_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(UserError) as refusal:
        open_store(url)
    assert "hush" not in str(refusal.value)


def answering(store, monkeypatch, method, answer):
    """Have `answer(call, request)` stand between the store and one method of its client."""
    call = getattr(store.client, method)
    monkeypatch.setattr(store.client, method, lambda **request: answer(call, request))


def test_a_completed_upload_whose_answer_was_lost(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 * files.MB)
    store = open_store(bucket.url)

    def complete_then_deny(call, request):
        call(**request)
        raise ClientError(
            {"Error": {"Code": "NoSuchUpload"}, "ResponseMetadata": {"HTTPStatusCode": 404}}, ""
        )

    answering(store, monkeypatch, "complete_multipart_upload", complete_then_deny)
    store.write("large", bytes(6 * files.MB))
    assert store.stat("large").size == 6 * files.MB


def test_each_write_has_its_md5_and_an_empty_page_is_passed(bucket, monkeypatch):
    store, sums = open_store(bucket.url), []

    def note_md5(call, request):
        sums.append(request["ContentMD5"])
        return call(**request)

    def empty_first_page(call, request):
        return call(**request) if "Marker" in request else {"IsTruncated": True, "NextMarker": "runs/a"}

    answering(store, monkeypatch, "put_object", note_md5)
    answering(store, monkeypatch, "list_objects", empty_first_page)
    store.write("b", b"")
    assert list(store.list()) == ["b"] and sums == ["1B2M2Y8AsgTpgAmY7PhCfg=="]


def test_a_listing_goes_on_at_the_page_that_failed(bucket, monkeypatch):
    store, markers = open_store(bucket.url), []
    for key in "abc":
        store.write(key, b"")

    def fail_at_the_second_page(call, request):
        markers.append(request.get("Marker"))
        if len(markers) == 2:
            raise ConnectionError
        return call(**request, MaxKeys=1)

    answering(store, monkeypatch, "list_objects", fail_at_the_second_page)
    assert list(store.list()) == ["a", "b", "c"] and len(markers) == 4


def test_expired_keys_are_read_again(bucket, monkeypatch):
    store = open_store(bucket.url)

    def expired(call, request):
        raise ClientError(
            {"Error": {"Code": "ExpiredToken"}, "ResponseMetadata": {"HTTPStatusCode": 403}}, ""
        )

    answering(store, monkeypatch, "put_object", expired)
    store.write("file", b"1")
    assert store.read("file") == b"1"


def test_a_slow_moxing_listing_gets_more_time(moxing, monkeypatch):
    store = open_store("obs://bucket/runs", timeout=0.5)
    store.write("run/file", b"1")
    list_directory = store.moxing.list_directory
    monkeypatch.setattr(
        store.moxing, "list_directory", lambda *a, **k: time.sleep(0.8) or list_directory(*a, **k)
    )
    assert list(store.list("run")) == ["run/file"]


@pytest.mark.parametrize("first", ["stat", "read", "list"])
def test_every_copy_of_a_store_gets_the_keys_that_replace_expired_ones(bucket, monkeypatch, tmp_path, first):
    def renew(key):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}")

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    renew("old")
    store = open_store(bucket.url, timeout=1)
    copies = [store.guarded(lambda: None), store.inside("run")]
    store.write("run/file", b"1")
    bucket.expired_key = "old"
    with pytest.raises(StoreError, match="wrong or have expired"):
        store.list()
    renew("new")
    assert getattr(store, first)("run" if first == "list" else "run/file")
    bucket.requests.clear()
    assert copies[0].stat("run/file") == copies[1].stat("file") is not None
    assert len(bucket.requests) == 2


def test_moxing_asks_once_for_the_size_of_a_download(moxing, monkeypatch):
    store, asked = open_store("obs://bucket/runs"), []
    for name in "abc":
        store.write(name, b"1")
    stat = store.moxing.stat
    monkeypatch.setattr(store.moxing, "stat", lambda url: asked.append(url) or stat(url))
    assert store.read("a") == b"1" and len(asked) == 1
    store.list()
    assert store.read("a") == b"1" and len(asked) == 1 + 3

    (moxing / "bucket/runs/b").write_bytes(b"replaced")
    (moxing / "bucket/runs/c").unlink()
    assert store.read("b") == b"replaced"
    with pytest.raises(StoreError, match="no such file"):
        store.read("c")
