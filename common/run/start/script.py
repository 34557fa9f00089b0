"""The code of a job: its script, and the project's own modules that it has imported."""

from __future__ import annotations

import ast
import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from common import __version__, files
from common.checkpoint import earlier_scripts
from common.checkpoint.command import Command
from common.checkpoint.record import Record
from common.frameworks.generic.in_use import LIBRARY_FOLDERS
from common.run.machine import process
from common.settings import Settings

PACKAGE = Path(__file__).resolve().parents[2]
SHIPPED = "tasks/"  # an upgrade replaces these modules too
SCRIPT = ""  # its key among the modules, since it may be renamed
NOT_CODE = ("ctx", "kind", "type_comment", "type_ignores")


class Script:
    """The file that has made the Run. `own_path` is None for a notebook, and for an installed command."""

    def __init__(self, path: Path, text: bytes = b"") -> None:
        self.name = path.name
        self.own_path = path.resolve() if not text and path.is_file() and not _is_installed(path) else None
        self._texts = {SCRIPT: text or (path.read_bytes() if path.is_file() else b"")}
        self._digests = {SCRIPT: _digest(self._texts[SCRIPT])}
        self._keys = {SCRIPT}
        self._modules_seen: set[str] = set()

    @classmethod
    def of(cls, caller: FrameType) -> Script:
        """In a notebook, it has the notebook's name, and the text of the cells that led to this call."""
        path = Path(caller.f_code.co_filename)
        if PACKAGE in path.resolve().parents:  # an adapter has made the Run
            return cls(Path(getattr(sys.modules["__main__"], "__file__", "notebook.ipynb")))
        frames = [frame for frame, _ in traceback.walk_stack(caller) if "get_ipython" in frame.f_globals]
        cells = [frame.f_code.co_filename for frame in frames if frame.f_globals["__name__"] == "__main__"]
        text = "".join(line for cell in cells for line in linecache.getlines(cell)).encode()
        if caller.f_code.co_filename not in cells:
            return cls(path)
        session = os.environ.get("JPY_SESSION_NAME", "")
        is_named = session.endswith(".ipynb") and "-jvsc-" not in session  # VS Code adds a random part
        return cls(Path(session if is_named else "notebook.ipynb"), text)

    def command(self, cfg: Settings) -> Command:
        """Without the data and the model, which are known only later."""
        digest, settings = earlier_scripts.digest_of(self._texts[SCRIPT]), cfg.of_kind("training", "model")
        start = cfg.ckpt_load_name, cfg.overwrite
        return Command(self.name, digest, settings, *start, resume_from=cfg.resume_from, code=self.code())

    def code(self, stored: Iterable[str] = ()) -> dict[str, str]:
        """The digest of each module so far, by its path from the script's folder. `stored` ones count from now on."""
        self._keys.update(stored)
        if (script := self.own_path) and process.is_script():
            modules = dict(sys.modules)
            roots = {Path(each).resolve() for each in (*sys.path, str(process.STARTED_IN))} & set(
                script.parents
            )
            new = modules.keys() - self._modules_seen
            paths = {_own_file(modules[name], {script.parent, *roots}) for name in new} - {script}
            self._keys.update(Path(os.path.relpath(path, script.parent)).as_posix() for path in paths if path)
            self._modules_seen = set(modules)
        return {key: digest for key in sorted(self._keys) if (digest := self._read(key))}

    def edits_since(self, record: Record) -> list[str]:
        """The files that have changed. One that is missing here may lie elsewhere, so it does not count."""
        then = record.identity.command
        is_same = earlier_scripts.is_same_script(then.script_digest, self._texts[SCRIPT])
        edits = [] if is_same or then.code.get(SCRIPT) == self._digests[SCRIPT] else [self.name]
        for key, digest in then.code.items():
            is_upgraded = key.startswith(SHIPPED) and record.commit.version != __version__
            if key != SCRIPT and self._read(key) not in ("", digest) and not is_upgraded:
                edits.append(key)
        return edits

    def mentions(self, *names: str) -> bool:
        """Whether the code may use one of these names. Of a notebook, too little is known."""
        self.code()
        texts = self._texts.values()
        is_known = self.own_path and process.is_script()
        return not is_known or any(name.encode() in text for name in names for text in texts)

    def _read(self, key: str) -> str:
        """A module's digest, as this job first saw it on the disk."""
        if key not in self._digests and self.own_path and key.endswith(".py"):
            with suppress(OSError, ValueError):
                self._texts[key] = (self.own_path.parent / key).read_bytes()
                self._digests[key] = _digest(self._texts[key])
        return self._digests.get(key, "")


def _own_file(module: Any, roots: set[Path]) -> Path | None:
    name = inspect.getattr_static(module, "__file__", None)  # a lazy module would import at any other look
    if not isinstance(name, str) or not os.path.isabs(name) or _is_installed(name):
        return None
    path = Path(name).resolve()
    is_ours = PACKAGE in path.parents or path == PACKAGE.with_name("config.py")
    return None if is_ours or roots.isdisjoint(path.parents) else path


def _is_installed(path: Path | str) -> bool:
    return str(path).startswith(LIBRARY_FOLDERS) or "-packages/" in str(path)


def _digest(text: bytes) -> str:
    """Comments, docstrings, layout and the version of Python do not count."""
    with suppress(SyntaxError, ValueError, RecursionError):
        text = ascii(_plain(ast.parse(text))).encode()
    return files.digest(text)[:16]


def _plain(node: Any) -> Any:
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # some versions add empty pieces
        return "f", [_plain(each) for each in node.values if getattr(each, "value", None) != ""]
    if isinstance(node, ast.AST):  # later versions add fields, which are empty unless they are used
        fields = {name: _plain(value) for name, value in ast.iter_fields(node) if name not in NOT_CODE}
        return type(node).__name__, sorted(each for each in fields.items() if each[1] not in (None, []))
    if isinstance(node, list):
        is_docstring = [isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant) for each in node]
        return [_plain(each) for each, is_left_out in zip(node, is_docstring) if not is_left_out]
    return node
