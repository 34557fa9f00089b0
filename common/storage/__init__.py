"""A folder, moxing or S3, behind one small interface."""

from __future__ import annotations

import os
import re
from pathlib import Path

from common import files
from common.errors import UserError
from common.storage.base import Entry, Store, downloaded
from common.storage.folder import FolderStore
from common.storage.mox import MoxingStore, real_moxing
from common.storage.s3 import S3Store

__all__ = ["Entry", "FolderStore", "Store", "downloaded", "is_url", "open_store", "split_url"]


def is_url(location: str) -> bool:
    """Whether a URL is meant. A mistyped one counts, so that it never becomes a local folder."""
    return "://" in location or bool(re.match(r"(?i)\s*(s3|obs|https?)(:|：|;?//)", location))


def split_url(url: str) -> tuple[str, str, str]:
    """Scheme, bucket and key. An error never repeats the URL, which may hold a secret."""
    if not (match := re.fullmatch(r"(?s)(\w+):/+(.*)", url)):
        raise UserError("a URL is mistyped: write it as obs://BUCKET/FOLDER or s3://BUCKET/FOLDER.")
    scheme = match[1]
    bucket, _, key = match[2].partition("/")
    if scheme.lower() not in ("obs", "s3"):
        raise UserError(f"{scheme}:// URLs are not supported: use a folder, obs:// or s3://.")
    if "@" in bucket or ":" in bucket or re.search(r"\?[^/]*=", match[2]):
        raise UserError("a URL cannot hold keys, a query or a port: use the AWS_* environment variables.")
    if not bucket:
        raise UserError(f"a URL names no bucket: write {scheme}://BUCKET/FOLDER.")
    return scheme.lower(), bucket, "/".join(filter(None, key.split("/")))


def open_store(location: str | Path, timeout: float = 30) -> Store:
    """The store at a folder or URL. A request that is silent for `timeout` seconds is retried."""
    if not is_url(str(location)):
        return FolderStore(files.at(location))
    scheme, bucket, key = split_url(str(location))
    # On the platforms only moxing has credentials, unless the user chose another server.
    if not os.environ.get("AWS_ENDPOINT_URL") and (moxing := real_moxing()):
        return MoxingStore(moxing, f"{scheme}://{bucket}/{key}".rstrip("/"), timeout)
    return S3Store(scheme, bucket, key, timeout)
