"""A store in S3, or in OBS through its S3 interface, by boto3."""

from __future__ import annotations

import base64
import copy
import hashlib
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from common import files
from common.errors import JobError, UserError
from common.storage.base import Entry, Store, check_size, downloaded_digest, retried
from common.storage.threads import in_background, in_parallel

T = TypeVar("T")

PART_BYTES = 16 * files.MB
LARGEST_COPY_BYTES = 5000 * files.MB
MAX_PARTS = 10_000
PART_THREADS = 4
# OBS does not know a temporary key once it has expired, and answers as for a wrong one.
KEY_ERRORS = re.compile("Expired|InvalidAccessKeyId|InvalidToken|TokenRefreshRequired")
REFUSES_PATH_STYLE = re.compile(r"//obs\.|\.aliyuncs\.com|\.myqcloud\.com")  # OBS, OSS and COS
HEAD_REFUSALS = ("400", "403")  # an answer to HEAD has no body, so its code is only its status


def endpoint_url() -> str | None:
    environment = os.environ.get
    endpoint = (
        environment("AWS_ENDPOINT_URL_S3") or environment("AWS_ENDPOINT_URL") or environment("S3_ENDPOINT")
    )
    if endpoint and "://" not in endpoint:
        return f"{'http' if environment('S3_USE_HTTPS') == '0' else 'https'}://{endpoint}"
    return endpoint


def connect(scheme: str, timeout: float) -> Any:
    try:
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError
        from botocore.session import Session
    except ImportError:
        raise UserError(f"{scheme}:// needs the platform's moxing or boto3: pip install boto3.") from None
    endpoint = endpoint_url()
    if scheme == "obs" and not endpoint:
        raise UserError("obs:// needs a server: set S3_ENDPOINT, such as obs.REGION.myhuaweicloud.com.")
    # Without keys, boto3 would ask a metadata address that these platforms do not serve.
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    # The first limit also holds while a body is sent.
    options: dict[str, Any] = {"connect_timeout": timeout, "read_timeout": timeout}
    options |= {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32}
    # OBS rejects the checksums that newer botocore adds.
    session = Session()
    session.set_config_variable("request_checksum_calculation", "when_required")
    session.set_config_variable("response_checksum_validation", "when_required")
    usual_style = "virtual" if REFUSES_PATH_STYLE.search(endpoint or "") else ""
    if style := os.environ.get("S3_ADDRESSING_STYLE", usual_style):
        options["s3"] = {"addressing_style": style}
    verify = False if os.environ.get("S3_VERIFY_SSL") == "0" else None
    try:
        return session.create_client("s3", endpoint_url=endpoint, verify=verify, config=Config(**options))
    except (BotoCoreError, ValueError) as error:
        raise UserError(
            f"cannot set up S3 ({type(error).__name__}): check the AWS_* and S3_* variables."
        ) from None


def _status(error: Exception) -> int:
    return int((getattr(error, "response", None) or {}).get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _code(error: Exception) -> str:
    return str((getattr(error, "response", None) or {}).get("Error", {}).get("Code", ""))


def _md5(body: bytes) -> str:
    """The server checks this, and refuses a body that was damaged on its way."""
    return base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()


def _is_final(error: Exception) -> bool:
    is_setup = type(error).__name__ in ("NoCredentialsError", "ParamValidationError")
    return is_setup or _status(error) in (401, 403, 404, 405)


def _entry(size: int, described: dict[str, Any]) -> Entry:
    # With the time, so that a file that was written again with equal content counts as new.
    modified = int(described["LastModified"].timestamp())
    return Entry(size, f"{described['ETag']}{modified}", modified)


class S3Store(Store):
    def __init__(self, scheme: str, bucket: str, prefix: str, timeout: float) -> None:
        self._shared = {"client": connect(scheme, timeout)}  # so that copies of this store get new keys too
        self.scheme, self.bucket, self.timeout = scheme, bucket, timeout
        self.prefix = f"{prefix}/" if prefix else ""
        self.url = f"{scheme}://{bucket}/{prefix}".rstrip("/")

    @property
    def client(self) -> Any:
        return self._shared["client"]

    def list(self, folder: str = "") -> dict[str, Entry]:
        items: list[dict[str, Any]] = []

        def read_pages() -> None:  # by the first listing API, which every OBS edition has
            query = {"Bucket": self.bucket, "Prefix": self.prefix + (f"{folder}/" if folder else "")}
            if items:  # a second try goes on where the first one failed
                query["Marker"] = items[-1]["Key"]
            for page in self.client.get_paginator("list_objects").paginate(**query):
                items.extend(page.get("Contents", []))

        self._call("list", folder, read_pages)
        return {
            item["Key"].removeprefix(self.prefix): _entry(item["Size"], item)
            for item in items
            if not item["Key"].endswith("/")  # a console's folder marker
        }

    def stat(self, key: str) -> Entry | None:
        head = self._head(key)
        return _entry(head["ContentLength"], head) if head else None

    def now(self, folder: str) -> float:
        """Each answer has the server's time, so keys that may only read are enough."""
        query = {"Bucket": self.bucket, "Prefix": f"{self.prefix}{folder}/", "MaxKeys": 1}
        answer = self._call("list", folder, lambda: self.client.list_objects(**query))
        date = answer["ResponseMetadata"]["HTTPHeaders"].get("date")
        return parsedate_to_datetime(date).timestamp() if date else super().now(folder)

    def inside(self, folder: str) -> Store:
        store = copy.copy(self)  # a client of its own would take 13 MB
        store.prefix, store.url = f"{self.prefix}{folder}/", f"{self.url}/{folder}"
        return store

    def digest(self, key: str) -> str:
        noted = {name.lower(): value for name, value in (self._head(key) or {}).get("Metadata", {}).items()}
        return str(noted.get("sha256") or downloaded_digest(self, key))

    def get(self, key: str, target: Path) -> None:
        self._call("download", key, lambda: self._download(key, target, is_durable=True))

    def fetch(self, key: str, target: Path) -> str:
        return self._call("download", key, lambda: self._download(key, target, is_durable=False))

    def put(self, source: Path, key: str) -> None:
        def upload() -> None:
            with source.open("rb") as file:  # one open file, though the path may be replaced meanwhile
                size = os.fstat(file.fileno()).st_size
                if size > PART_BYTES:
                    self._put_parts(file.fileno(), size, key)
                else:
                    body = file.read(size)
                    note = {"sha256": files.digest(body)}
                    self.before_change()
                    self.client.put_object(**self._at(key), Body=body, ContentMD5=_md5(body), Metadata=note)
            check_size(entry.size if (entry := self.stat(key)) else None, size)

        self._call("write", key, upload)

    def duplicate(self, source_key: str, key: str, size: int) -> bool:
        if size > LARGEST_COPY_BYTES:
            return False
        self.before_change()
        with suppress(Exception):  # the upload that follows has its retries, and reports what is wrong
            self.client.copy_object(**self._at(key), CopySource=self._at(source_key))
            return bool(self.client.head_object(**self._at(key))["ContentLength"] == size)
        return False

    def delete(self, key: str) -> None:
        def remove() -> None:
            self.before_change()
            self.client.delete_object(**self._at(key))

        self._call("delete", key, remove)

    def _download(self, key: str, target: Path, is_durable: bool) -> str:
        # boto3's download_file joins its threads at exit, and hashing would then have to read the file again.
        hashed = hashlib.sha256()
        with files.replacing(target, is_durable) as temporary, temporary.open("wb") as file:
            for part in self._parts_of(key):
                hashed.update(part)
                file.write(part)
        return hashed.hexdigest()

    def _parts_of(self, key: str) -> Iterator[bytes]:
        """A file's content in order. One connection is slow, so the next few parts are on their way meanwhile."""
        first = self.client.get_object(**self._at(key))
        size = first["ContentLength"]
        if size <= PART_BYTES:
            yield first["Body"].read()
            return
        first["Body"].close()

        def read(start: int) -> tuple[str, bytes]:
            end = min(start + PART_BYTES, size)
            response = self.client.get_object(**self._at(key), Range=f"bytes={start}-{end - 1}")
            return response["ETag"], response["Body"].read()

        def ask(start: int) -> Future[tuple[str, bytes]]:
            return in_background(lambda: self._call("download", key, lambda: read(start)))

        asked = map(ask, range(0, size, PART_BYTES))
        coming = deque(islice(asked, PART_THREADS))
        while coming:
            version, part = coming.popleft().result()
            if version != first["ETag"]:
                raise OSError("it has changed meanwhile")
            coming.extend(islice(asked, 1))
            yield part

    def _put_parts(self, descriptor: int, size: int, key: str) -> None:
        # boto3's upload_file joins its threads at exit, so a hung store would hang the job. It also sends
        # no MD5 with a part, and has no place for `before_change` just before the completion.
        part_bytes = max(PART_BYTES, -(-size // MAX_PARTS))
        hashed = hashlib.sha256()
        for start in range(0, size, files.MB):
            hashed.update(os.pread(descriptor, min(files.MB, size - start), start))
        note = {"sha256": hashed.hexdigest()}
        begun = self._call(
            "write", key, lambda: self.client.create_multipart_upload(**self._at(key), Metadata=note)
        )
        upload = {**self._at(key), "UploadId": begun["UploadId"]}

        def send(start: int) -> dict[str, Any]:
            part = {"PartNumber": start // part_bytes + 1}
            body = os.pread(descriptor, min(part_bytes, size - start), start)
            content = {"Body": body, "ContentMD5": _md5(body)}
            sent = self._call("write", key, lambda: self.client.upload_part(**upload, **part, **content))
            return {**part, "ETag": sent["ETag"]}

        def complete() -> None:
            self.before_change()
            try:
                self.client.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
            except Exception as error:
                # If an earlier try succeeded and its answer was lost, the upload no longer exists.
                if _code(error) != "NoSuchUpload" or self.digest(key) != note["sha256"]:
                    raise

        try:
            parts = in_parallel(send, range(0, size, part_bytes), PART_THREADS)
            self._call("write", key, complete)
        except JobError:
            with suppress(Exception):
                self.client.abort_multipart_upload(**upload)
            raise

    def _head(self, key: str) -> Any:
        def head() -> Any:
            try:
                return self.client.head_object(**self._at(key))
            except Exception as error:
                if _status(error) == 404:
                    return None
                raise

        return self._call("read", key, head)

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.prefix + key}

    def _call(self, verb: str, key: str, call: Callable[[], T]) -> T:
        def call_with_fresh_keys() -> T:
            client = self.client
            try:
                return call()
            except Exception as error:
                if not KEY_ERRORS.search(_code(error)) and _code(error) not in HEAD_REFUSALS:
                    raise
            if self.client is client:  # else another thread has done this
                # Reads the credentials file again.
                self._shared["client"] = connect(self.scheme, self.timeout)
            try:
                return call()
            except Exception as error:
                if not KEY_ERRORS.search(_code(error)):
                    raise
                raise OSError(
                    f"{_code(error)}: the keys are wrong or have expired, so put new ones in ~/.aws/credentials"
                ) from None

        return retried(f"{verb} {self.url}/{key}", call_with_fresh_keys, self.timeout, _is_final)
