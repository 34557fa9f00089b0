"""Local files: writes that survive a kill, checksums, locks and text in any usual encoding."""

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
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from common.errors import UserError
from common.report import log

MB = 1 << 20
PARTIAL = ".partial"
FULLY_READ_BYTES = 2048 * MB  # the fingerprint of larger data covers up to this much of it
BLOCK_BYTES = 64 * 1024

_folders_with_dangling_links: set[Path] = set()  # each gets one warning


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
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path that becomes `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A fixed name, so the next write clears what a kill left; a digest, so it is never too long.
    temporary = path.with_name(f".{digest(os.fsencode(path.name))[:16]}{PARTIAL}")
    try:
        yield temporary
        fsync(temporary)
        os.replace(temporary, path)
        fsync(path.parent)
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. Those that killed processes left on this machine are cleared first."""
    prefix = f"resumable-{digest(socket.gethostname().encode())[:8]}-"
    for folder in Path(tempfile.gettempdir()).glob(f"{prefix}*") if os.name == "posix" else ():
        try:
            os.kill(int(folder.name.split("-")[2]), 0)
        except ProcessLookupError:
            shutil.rmtree(folder, ignore_errors=True)
        except (PermissionError, ValueError):
            pass  # another user's
    with tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-") as name:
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


@functools.cache
def _digest_of_blocks(path: str, size: int, stride: int, changed_at: int) -> bytes:
    """A start fingerprints its files for the scan and for the run, and reads each only once."""
    hashed = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        for start in range(0, size, stride):
            file.seek(start)
            hashed.update(file.read(BLOCK_BYTES))
    return hashed.digest()


def visible_files(folder: Path) -> Iterator[Path]:
    """Files at any depth, sorted, without hidden ones and archivers' litter.

    It follows links, and a link to nothing is no file.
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


def read_text(path: Path, limit_mb: int) -> str:
    """Read UTF-8, UTF-16, UTF-32 or GBK, with or without a BOM, with line ends as newlines."""
    try:
        with path.open("rb") as file:
            raw = read_up_to(file, limit_mb * MB + 1)
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}): check the path.") from None
    if len(raw) > limit_mb * MB:
        raise UserError(f"{path} is over the limit of {limit_mb} MB: check that it is the right file.")
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    else:
        encodings = ["utf-8-sig", "gb18030"]
    for encoding in encodings:
        with suppress(UnicodeDecodeError):
            text = raw.decode(encoding)
            if "\0" not in text:
                return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    raise UserError(f"{path} is not text in a known encoding: save it as UTF-8.")


def read_json(path: Path, limit_mb: int) -> Any:
    try:
        return json.loads(read_text(path, limit_mb))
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
