"""The documented calls, with their quirks. MOXING_FAULTS may name a JSON file of faults to inject:

{"fail": share of calls, "fail_on": text in a URL, "hang_once": true, "cut_once": text in a URL}
"""

import json
import os
import random
import re
import shutil
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

chance = random.Random(0)


class MoxFileNotExistsException(Exception):
    """Not a FileNotFoundError."""


class MoxFileRespException(Exception):
    pass


def _fault(name, url="", once=False):
    path = Path(os.environ.get("MOXING_FAULTS", os.devnull))
    faults = json.loads(path.read_text() or "{}") if path.exists() else {}
    value = faults.get(name)
    if isinstance(value, str) and value not in url:
        return None
    if value and once:
        try:
            path.with_suffix(f".{name}").touch(exist_ok=False)
        except FileExistsError:
            return None
    return value


def _is_remote(url):
    return bool(re.match(r"(obs|s3)://", url))


def _path(url):
    if not _is_remote(url):
        return Path(url)
    if _fault("hang_once", once=True):
        time.sleep(3600)
    if chance.random() < (_fault("fail") or 0) or _fault("fail_on", url):
        raise MoxFileRespException("status 503")
    return Path(os.environ["MOXING_ROOT"], url.partition("://")[2].lstrip("/"))


def exists(url):
    return _path(url).exists()


def is_directory(url):
    return _path(url).is_dir()


def stat(url):
    try:
        path = _path(url)
        found = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        raise MoxFileNotExistsException(url) from None
    is_folder = path.is_dir()
    return SimpleNamespace(
        length=0 if is_folder else found.st_size, mtime_nsec=found.st_mtime_ns, is_directory=is_folder
    )


def list_directory(url, recursive=False):
    """Files and folders alike, by relative name."""
    root = _path(url)
    if not root.is_dir():
        raise MoxFileNotExistsException(url)
    return [path.relative_to(root).as_posix() for path in root.glob("**/*" if recursive else "*")]


def copy(src_url, dst_url):
    source, target = _path(src_url), _path(dst_url)
    if source.is_dir():
        raise MoxFileRespException("status 404")
    if not source.exists():
        raise MoxFileNotExistsException(src_url)
    content = source.read_bytes()
    if _is_remote(dst_url) and _fault("cut_once", dst_url, once=True):
        content = content[: len(content) // 2]
    staged = Path(os.environ["MOXING_ROOT"], uuid.uuid4().hex) if _is_remote(dst_url) else target
    target.parent.mkdir(parents=True, exist_ok=True)
    staged.write_bytes(content)
    staged.replace(target)  # an object appears whole or not at all


def copy_parallel(src_url, dst_url, **_):
    """Skips nothing, and says nothing about a source that is missing."""
    source = _path(src_url)
    if source.is_dir():
        shutil.copytree(source, _path(dst_url), dirs_exist_ok=True)


def remove(url, recursive=False):
    path = _path(url)
    if not path.exists():
        raise MoxFileNotExistsException(url)
    if path.is_file():
        path.unlink()
    elif recursive:
        shutil.rmtree(path)
