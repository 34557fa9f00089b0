"""Unpack zip and tar files without letting them escape their folder or fill the disk.

shutil.unpack_archive garbles the Chinese names in a Windows zip, has no size limit, and on the platforms'
older Pythons lets a tar write anywhere.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO

from common import files
from common.errors import UserError

SUFFIX = re.compile(r"\.(zip|tar|tar\.gz|tgz)$", re.IGNORECASE)
LIMIT_VARIABLE = "RESUMABLE_TRAINING_UNPACK_GB"
DEFAULT_LIMIT_GB = 200
MAX_FILES = 5_000_000
UTF8_FLAG = 0x800
# The record that counts the files of a large zip. Only its locator, the plain record and a comment follow it.
ZIP64_END = re.compile(rb"PK\x06\x06.{28}(?P<count>.{8}).{16}PK\x06\x07", re.DOTALL)
ZIP_END_BYTES = 66_000
DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    EOFError,
    RuntimeError,
    KeyError,
    ValueError,
    OSError,
)
DISK_FAULTS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EACCES, errno.EROFS

Opener = Callable[[], "IO[bytes] | None"]
Member = tuple[str, int, Opener]  # with its name and size


def is_archive(path: Path) -> bool:
    return bool(SUFFIX.search(path.name))


def stem(name: str) -> str:
    return SUFFIX.sub("", name)


def unpack_all(root: Path, packed: list[Path], loose: list[Path], folder: Path) -> None:
    """Unpack each archive below `root` into a folder of its own name, and copy the loose files beside them."""
    # Stored runs know their data without the folders above the archives, so those are kept only if needed.
    keeps_parents = bool(loose) or len({stem(archive.name) for archive in packed}) < len(packed)
    for file in loose:
        files.copy(file, folder / file.relative_to(root))
    for archive in packed:
        parent = archive.parent.relative_to(root) if keeps_parents else ""
        unpack(archive, folder / parent / stem(archive.name))


def unpack(archive: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with ExitStack() as stack:
            is_zip = archive.suffix.lower() == ".zip"
            members = _zip_members(archive, stack) if is_zip else _tar_members(archive, stack)
            for target, opener in _checked(archive, members, folder):
                target.parent.mkdir(parents=True, exist_ok=True)
                if source := opener():
                    with source, target.open("wb") as file:
                        shutil.copyfileobj(source, file)
    except DAMAGE as error:
        if getattr(error, "errno", None) in DISK_FAULTS:
            raise
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"cannot unpack {archive} ({reason}): pack or upload it again, with no password."
        ) from None


def _checked(archive: Path, members: Iterator[Member], folder: Path) -> list[tuple[Path, Opener]]:
    """Every member's target, all checked before a byte is written."""
    try:
        limit_gb = float(os.environ.get(LIMIT_VARIABLE, DEFAULT_LIMIT_GB))
    except ValueError:
        raise UserError(f"{LIMIT_VARIABLE} is not a number: set it to a size in GB.") from None
    free, total, targets = shutil.disk_usage(folder).free, 0, []
    for name, size, opener in members:
        parts = re.split(r"[/\\]", name)
        if ".." in parts or not parts[0] or re.fullmatch(r"\w:", parts[0]):
            raise UserError(
                f"{archive} holds {name!r}, which leads outside its folder: pack it with relative paths."
            )
        target = folder.joinpath(*parts)
        if target.exists() and not target.name.startswith("."):  # every archive from macOS has a .DS_Store
            raise UserError(f"{archive} would unpack over another file, {name}: rename the archive.")
        total += size
        targets.append((target, opener))
        _check_file_count(archive, len(targets))
        if total > limit_gb * 1e9:
            raise UserError(
                f"{archive} unpacks to over the limit of {limit_gb:g} GB: raise {LIMIT_VARIABLE}."
            )
        if total > free:
            raise UserError(
                f"{archive} unpacks to more than the {free / 1e9:.1f} GB free at {folder}: free some space."
            )
    return targets


def _check_file_count(archive: Path, count: int) -> None:
    if count > MAX_FILES:
        raise UserError(f"{archive} has over {MAX_FILES:,} files: unpack it yourself, and give that folder.")


def _zip_members(archive: Path, stack: ExitStack) -> Iterator[Member]:
    with archive.open("rb") as file:  # ZipFile would load the list of all files before it tells their number
        file.seek(max(archive.stat().st_size - ZIP_END_BYTES, 0))
        if end := ZIP64_END.search(file.read()):
            _check_file_count(archive, int.from_bytes(end["count"], "little"))
    zipped = stack.enter_context(zipfile.ZipFile(archive))
    unmarked = {
        info: info.filename.encode("cp437")
        for info in zipped.infolist()
        if not info.flag_bits & UTF8_FLAG and info.filename == info.orig_filename
    }
    # Windows writes names in its code page, and macOS in UTF-8, both without saying so.
    encoding = "cp437"
    for candidate in ("gb18030", "utf-8"):
        with suppress(UnicodeDecodeError):
            b"/".join(unmarked.values()).decode(candidate)
            encoding = candidate
    for info in zipped.infolist():
        name = unmarked[info].decode(encoding) if info in unmarked else info.filename
        if not name.endswith(("/", "\\")):
            yield name, info.file_size, partial(zipped.open, info)


def _tar_members(archive: Path, stack: ExitStack) -> Iterator[Member]:
    tar = stack.enter_context(tarfile.open(archive))  # noqa: SIM115
    sizes = {}
    for member in tar:
        # A link becomes a copy of its target in the archive, so it can never point out of the folder.
        beside = os.path.dirname(member.name) if member.issym() else ""
        target = os.path.normpath(os.path.join(beside, member.linkname))
        if member.isfile():
            sizes[os.path.normpath(member.name)] = member.size
            yield member.name, member.size, partial(tar.extractfile, member)
        elif (member.islnk() or member.issym()) and target in sizes:
            yield member.name, sizes[target], partial(tar.extractfile, member)
        elif not member.isdir():
            raise UserError(
                f"{archive} holds the link or device {member.name!r}: pack it with tar --dereference."
            )
