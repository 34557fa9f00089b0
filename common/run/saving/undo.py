"""Take back what the training thread writes in a folder. No other thread's or process's file is touched."""

from __future__ import annotations

import gc
import io
import os
import re
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from common import files
from common.checkpoint.manifest import NAME_PATTERN
from common.checkpoint.owned import EVENTS, LOG

LARGEST_COPY_BYTES = 64 * files.MB
FILE_TYPES = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO}
STDERR = 2
DESTRUCTIVE = ("os.remove", "os.rename", "os.truncate", "shutil.rmtree")  # Python's audit events
OF_PYTHON = re.compile(r"/(__pycache__|pymp-[^/]*)(/|$)|^/dev/")  # imports and loaders use these
IN_CHECKPOINT = re.compile(f"/checkpoints/{NAME_PATTERN}/")


class FileUndo:
    """It sees the files that Python opens. What native code writes, as `cv2.imwrite` does, stays.

    Before a change that it could not take back, it calls `give_up`, which should raise.
    """

    def __init__(self, root: Path, give_up: Callable[[], None]) -> None:
        self.root, self.give_up, self.is_watching = root, give_up, False
        self._created: set[str] = set()  # anywhere
        self._owner = os.getpid(), threading.get_ident()
        self._sizes: dict[Path, int] = {}  # of the files that grow
        self._contents: dict[Path, bytes | None] = {}  # of the others; None if there was no file
        self._positions = {file: file.tell() for file in self._flush_open_files()}

    def begin(self) -> None:
        self._sizes = {
            path: path.stat().st_size for file in self._positions if (path := self._inside(file.name))
        }
        self.is_watching = True
        sys.addaudithook(self._before)

    def undo(self) -> set[Path]:
        """Returns the files that are as they were."""
        self.is_watching = False
        self._flush_open_files()
        for path, content in self._contents.items():
            with suppress(OSError):
                if content is None:
                    path.unlink()
                else:
                    path.write_bytes(content)
        for path, size in self._sizes.items():
            with suppress(OSError):
                os.truncate(path, min(size, path.stat().st_size))
        for file, position in self._positions.items():
            with suppress(OSError, ValueError):  # it may be closed by now
                file.seek(position)
        return {*self._contents, *self._sizes}

    def _before(self, event: str, args: tuple[Any, ...]) -> None:
        if not self.is_watching or self._owner != (os.getpid(), threading.get_ident()):
            return
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
            self._remember(args[0], is_appending=bool(args[2] & os.O_APPEND))
        elif event == "os.mkdir" and not os.path.lexists(args[0]):
            self._created.add(os.path.abspath(os.fsdecode(args[0])))
        elif event == "os.remove" and args[1] not in (None, -1):
            return  # one file of a tree, whose removal has been allowed
        elif event in DESTRUCTIVE and not isinstance(args[0], int):
            source = os.path.abspath(os.fsdecode(args[0]))
            if source not in self._created and not OF_PYTHON.search(source):
                self.give_up()
            if event == "os.rename":
                self._remember(args[1], is_appending=False)

    def _remember(self, name: Any, is_appending: bool) -> None:
        name = name if isinstance(name, int) else os.path.abspath(os.fsdecode(name))
        if isinstance(name, int) or name in self._created or OF_PYTHON.search(name):
            return
        path, is_file = self._inside(name), os.path.isfile(name)
        if not os.path.lexists(name):
            self._created.add(name)
            self._contents |= {path: None} if path else {}
        elif is_file and is_appending:
            self._sizes |= {path: path.stat().st_size} if path and path not in self._sizes else {}
        elif is_file and not (path and path.stat().st_size <= LARGEST_COPY_BYTES):
            self.give_up()
        elif path and is_file and path not in self._contents:
            self._contents[path] = path.read_bytes()

    def _inside(self, name: Any) -> Path | None:
        if isinstance(name, int):  # a descriptor
            return None
        path = Path(os.path.abspath(os.fsdecode(name)))
        path = path if self.root in path.parents else path.resolve()
        # The saver's threads have files open too, and theirs must stay as they write them.
        is_of_job = (
            path.name in (LOG, EVENTS) or path.suffix == files.PARTIAL or IN_CHECKPOINT.search(str(path))
        )
        return path if self.root in path.parents and not is_of_job else None

    def _flush_open_files(self) -> list[Any]:
        """A row in a file's buffer was written before, or during, the time that is taken back."""
        found = []
        for file in [each for each in gc.get_objects() if type(each) in FILE_TYPES]:
            with suppress(OSError, ValueError, AttributeError):
                path = self._inside(file.name)
                if path and path.is_file() and file.writable() and file.seekable() and file.fileno() > STDERR:
                    file.flush()
                    found.append(file)
        return found
