"""Local files: writes that survive a kill, checksums, locks and text."""

from __future__ import annotations

import codecs
import errno
import functools
import hashlib
import io
import json
import math
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from common import platforms
from common.errors import UserError
from common.report import log

MB = 1 << 20
PARTIAL = ".partial"
FULLY_READ_BYTES = 2048 * MB  # the fingerprint of larger data covers up to this much of it
BLOCK_BYTES = 64 * 1024
LABEL_SUFFIXES = (".csv", ".json", ".jsonl", ".mat", ".token", ".tsv", ".txt", ".xml", ".yaml", ".yml")

_folders_with_dangling_links: set[Path] = set()  # each gets one warning


class EncodingError(UserError):
    """A file is not text in the expected encoding."""


def at(location: str | Path) -> Path:
    """The path that a user typed. Unlike Path.expanduser, an unknown ~name is no error."""
    return Path(os.path.expanduser(location))


def fsync(path: Path) -> None:
    """Flush a file or folder to disk, where the mount can."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
            raise


@contextmanager
def replacing(path: Path, is_durable: bool = True) -> Iterator[Path]:
    """Yield a hidden temporary path that becomes `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A fixed name, so the next write clears what a kill left; a digest, so it is never too long.
    temporary = path.with_name(f".{digest(os.fsencode(path.name))[:16]}{PARTIAL}")
    try:
        yield temporary
        if is_durable:
            fsync(temporary)
        os.replace(temporary, path)
        if is_durable:
            fsync(path.parent)
    finally:
        with suppress(OSError):
            temporary.unlink()


def is_running(pid: int) -> bool:
    """Whether this machine has such a process."""
    try:
        if os.name == "posix":  # on Windows, this call would interrupt it
            os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass  # another user's
    return True


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. Those that killed processes left on this machine are cleared first."""
    root = Path(platforms.large_disk() or tempfile.gettempdir())
    prefix = f"resumable-{digest(socket.gethostname().encode())[:8]}-"
    for folder in root.glob(f"{prefix}*"):
        with suppress(ValueError):
            if not is_running(int(folder.name.split("-")[2])):
                shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-", dir=root) as name:
        yield Path(name)


def write(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def copy(source: Path, target: Path) -> None:
    with replacing(target) as temporary:
        shutil.copyfile(source, temporary)


def digest(content: bytes | Path) -> str:
    """The SHA-256 of some bytes or of a file."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    hashed = hashlib.sha256()
    with content.open("rb") as file:
        while block := file.read(4 * MB):
            hashed.update(block)
    return hashed.hexdigest()


def content_fingerprint(paths: Sequence[Path]) -> str:
    """Describe the content of data files, as `<content of 2 files, 900 bytes: DIGEST>`.

    Above the size limit it reads evenly spaced blocks of each file, and begins with `<samples of`.
    """
    hashed = hashlib.sha256()
    try:
        stats = [path.stat() for path in paths]
        total = sum(stat.st_size for stat in stats)
        stride = BLOCK_BYTES * max(1, math.ceil(total / FULLY_READ_BYTES))
        for path, stat in zip(paths, stats):
            hashed.update(_digest_of_blocks(str(path), stat.st_size, stride, stat.st_ctime_ns))
    except OSError as error:
        raise UserError(f"cannot read {error.filename} ({error.strerror}): repair or remove it.") from None
    covered = "content" if stride == BLOCK_BYTES else "samples"
    return f"<{covered} of {len(paths)} files, {total} bytes: {hashed.hexdigest()[:32]}>"


def label_fingerprint(paths: Iterable[Path]) -> str:
    """Label files get the size limit to themselves, so that many images never cause them to be sampled."""
    large = [path for path in paths if path.stat().st_size > BLOCK_BYTES]  # a sample has all of the others
    return f"<labels: {digest(content_fingerprint(large).encode())[:32]}>" if large else ""


@functools.cache
def _digest_of_blocks(path: str, size: int, stride: int, changed_at: int) -> bytes:
    """A start fingerprints its files for the scan and for the run, and reads each only once."""
    hashed = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        for start in range(0, size, stride):
            file.seek(start)
            hashed.update(file.read(BLOCK_BYTES))
    return hashed.digest()


def visible_files(folder: Path, on_dead_link: Callable[[Path], None] | None = None) -> Iterator[Path]:
    """Files at any depth, sorted, without hidden ones and archivers' litter.

    It follows links, and a link to nothing is no file. Such a link gets a warning, or goes to `on_dead_link`.
    """
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:  # a link that leads back
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(f for f in folders if not f.startswith(".") and f != "__MACOSX")
        parent_path = Path(parent)
        for path in (parent_path / name for name in sorted(names) if not name.startswith(".")):
            if os.path.exists(path):
                yield path
            elif on_dead_link and path.is_symlink():
                on_dead_link(path)
            elif folder not in _folders_with_dangling_links and path.is_symlink():
                _folders_with_dangling_links.add(folder)
                log.warning(f"leaving out each link that leads to no file, such as {path}")


def try_lock(path: Path) -> IO[bytes] | None:
    """An open file that holds the lock until it is closed, or None if another process has it."""
    import fcntl  # only here, so that the tools which lock nothing also start on Windows

    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except OSError:
        pass  # this mount has no locks
    # Loader workers can outlive a killed job, and must not keep its lock.
    os.register_at_fork(after_in_child=file.close)
    return file


def read_up_to(file: io.BufferedIOBase, limit: int) -> bytes:
    """As `file.read(limit)`, which would allocate the full limit even for a tiny file."""
    content = bytearray()
    while block := file.read(min(MB, limit - len(content))):
        content += block
    return bytes(content)


def read_text(path: Path, limit_mb: int, encoding: str = "") -> str:
    """Read UTF-8, with line ends as newlines. `encoding` is --text_encoding, for a file that is not UTF-8."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # a pipe has none
            raw = b"" if size > limit_mb * MB else read_up_to(file, limit_mb * MB + 1)
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}): check the path.") from None
    if max(size, len(raw)) > limit_mb * MB:
        raise UserError(
            f"{path} is over the limit of {limit_mb} MB: check that it is the right file, or split it."
        )
    try:
        text = _decoded(path, raw, "utf-8-sig")
    except EncodingError:
        if not encoding:
            raise
        is_marked = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
        text = _decoded(path, raw, json.detect_encoding(raw) if is_marked else encoding)
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _decoded(path: Path, raw: bytes, encoding: str) -> str:
    try:
        readable, nul, _ = raw.decode(encoding).partition("\0")  # UTF-16 with no mark has NULs
        if not nul:
            return readable
    except UnicodeDecodeError as error:
        readable = error.object[: error.start].decode(encoding, "replace")
    except (LookupError, UnicodeError):
        raise UserError(f"--text_encoding {encoding!r} is no encoding: name one such as gbk.") from None
    line = readable.count("\n") + 1
    raise EncodingError(
        f"{path}, line {line} is not {encoding.removesuffix('-sig').upper()} text: save the file as UTF-8, or "
        "name its encoding, as in --text_encoding gbk for Chinese Windows, cp1252 for Western Windows, or utf-16."
    )


def read_json(path: Path, limit_mb: int, encoding: str = "") -> Any:
    try:
        return json.loads(read_text(path, limit_mb, encoding))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}): fix it, or save it again.") from None


def glance(path: Path) -> bytes:
    """Both ends of a text file, to tell its format by. Dropping NULs makes UTF-16 legible enough."""
    try:
        with path.open("rb") as file:
            head = file.read(BLOCK_BYTES)
            file.seek(max(path.stat().st_size - BLOCK_BYTES, len(head)))
            return (head + file.read()).replace(b"\0", b"")
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}): repair or remove it.") from None
