"""Turn a folder, archive or URL into local files, once per machine."""

from __future__ import annotations

import hashlib
import heapq
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from common import files, platforms
from common.errors import JobError, UserError
from common.report import Progress, log
from common.storage import archives, is_url, open_store, split_url
from common.storage.threads import in_parallel

SAMPLED_BYTES = 64 * 1024
# Files that may lie beside the archives of a data set. Any other file means that the folder is the data.
ABOUT_THE_ARCHIVES = ("readme", "license")
ABOUT_THE_DATA = re.compile(
    r"""\D*(class|label|categor|colou?r|palette|caption|annotation)\D*\.(txt|csv|json)
    | (train|val|valid|trainval|test)(_list)?\.txt
    | .*\.(names|ya?ml)""",
    re.VERBOSE,
)
WEIGHT_FLAGS = ("--pretrained", "--imagenet_file")


def cache_dir() -> Path:
    """Outside the output folder, which a platform may upload whole."""
    if chosen := os.environ.get("RESUMABLE_TRAINING_CACHE"):
        return Path(chosen)
    if disk := platforms.large_disk():
        return Path(disk, "resumable-training")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "resumable-training")


def cached(identity: object, fill: Callable[[Path], None]) -> Path:
    """A folder that `fill` makes once for this identity, however many processes ask."""
    folder = cache_dir() / files.digest(ascii(identity).encode())[:20]
    partial = folder.with_suffix(files.PARTIAL)
    with locked(folder):
        if not folder.exists():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                fill(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only process that writes a folder of the cache."""
    try:
        while not (lock := files.try_lock(folder.with_suffix(".lock"))):
            time.sleep(0.2)
        with lock:
            yield
    except OSError as error:
        raise JobError(
            f"cannot write in {folder.parent} ({error.strerror}): free some disk space, "
            "or set RESUMABLE_TRAINING_CACHE to another folder."
        ) from None


def local_path(location: str, flag: str, timeout: float = 30) -> Path:
    """The file or folder at a path or URL. On Qizhi, a file of weights is also found by its name alone."""
    if not location:
        raise UserError(f"this script needs {flag}: give it a path or a URL.")
    path = _download(location, timeout) if is_url(location) else files.at(location)
    models = os.environ.get("LOCAL_PRETRAIN_MODEL_PATH") if flag in WEIGHT_FLAGS else None
    if path and not path.exists() and models:
        named = (
            file for file in files.visible_files(Path(models)) if file.as_posix().endswith(f"/{location}")
        )
        path = next(named, None)
    if not path or not path.exists():
        raise UserError(f"there is nothing at {location}: check {flag}.")
    return path


def local_file(location: str, flag: str) -> Path:
    path = local_path(location, flag)
    if not path.is_file():
        raise UserError(f"{location} is a folder: give {flag} one file.")
    return path


def local_folder(location: str, flag: str, timeout: float = 30) -> Path:
    """As `local_path`, unpacking an archive, or a folder of archives with at most some notes."""
    path = local_path(location, flag, timeout)
    if path.is_file() and not archives.is_archive(path):
        raise UserError(f"{location} is a file: give {flag} a folder, a .zip or a .tar.gz.")
    packed, notes = [path] if path.is_file() else [], []
    for file in files.visible_files(path):
        if archives.is_archive(file):
            packed.append(file)
        elif file.name.lower().startswith(ABOUT_THE_ARCHIVES):
            continue
        elif ABOUT_THE_DATA.fullmatch(file.name.lower()):
            notes.append(file)
        else:
            return path
    if notes and not packed:
        return path
    if not packed:
        raise UserError(f"{location} is empty: check {flag}.")

    def unpack(folder: Path) -> None:
        log.info(f"Unpacking {', '.join(archive.name for archive in packed)}.")
        if path.is_file():
            archives.unpack(path, folder)
        else:
            archives.unpack_all(path, packed, notes, folder)

    stamps = [(str(file.absolute()), file.stat().st_size, file.stat().st_mtime_ns) for file in packed + notes]
    return cached((str(path.resolve()), stamps), unpack)


def fingerprint(paths: Iterable[Path]) -> str:
    """Identify data files by their names, subfolders, sizes and content, wherever their folder lies."""
    paths = list(paths)
    of_content = files.content_fingerprint(paths)
    if of_content.startswith("<samples"):
        of_content += files.label_fingerprint(p for p in paths if p.suffix.lower() in files.LABEL_SUFFIXES)
    # Runs in checkpoint format 1 stored only this part: the names, the sizes and both ends.
    hashed = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            hashed.update(os.fsencode(f"{path.name}:{size}:") + file.read(SAMPLED_BYTES))
            file.seek(max(size - SAMPLED_BYTES, file.tell()))
            hashed.update(file.read())
    top = os.path.commonpath([path.absolute().parent for path in paths]) if paths else ""
    places = b"\0".join(os.fsencode(str(path.absolute())[len(top) :]) for path in paths)
    return f"{hashed.hexdigest()}{of_content}<places: {files.digest(places)[:16]}>"


def sketch(folder: Path, count: int) -> list[str]:
    """Digests of some of a folder's samples. Their names choose them, so two copies choose mostly the same."""
    paths = [path for path in files.visible_files(folder) if path.suffix.lower() not in files.LABEL_SUFFIXES]
    chosen = heapq.nsmallest(count, paths, key=lambda path: files.digest(os.fsencode(path.name)))
    return [files.digest(files.glance(path))[:8] for path in chosen]


def _download(url: str, timeout: float) -> Path | None:
    scheme, bucket, key = split_url(url)
    parent, _, name = key.rpartition("/")
    store = open_store(f"{scheme}://{bucket}/{parent}", timeout)
    entry = store.stat(name) if name else None
    entries = {name: entry} if entry else store.list(name)
    if escaping := [key for key in entries if ".." in key.split("/") or key.startswith("/")]:
        raise UserError(f"{store.url}/{escaping[0]} would land outside the data folder: rename it.")

    def fetch(folder: Path) -> None:
        total = sum(entry.size for entry in entries.values())
        log.info(f"Fetching {url}: {len(entries)} files, {total / 1e6:.1f} MB.")
        progress = Progress("fetching", total, "B")

        def fetch_one(key: str) -> None:
            store.get(key, folder / key)
            progress.advance(entries[key].size)

        with closing(progress):
            in_parallel(fetch_one, entries)

    return cached((store.url, sorted(entries.items())), fetch) / name if entries else None
