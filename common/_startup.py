"""A script imports its framework before it enters a Run. Ctrl-C or a missing package then gives one line."""

from __future__ import annotations

import os
import signal
import sys
import threading
from types import FrameType, TracebackType

EXTRAS = {
    "mindspore": ["mindspore"],
    "dbnet": ["cv2", "pyclipper", "shapely"],
    "torch": ["torch"],
    "keras": ["keras", "tensorflow"],
    "captions": ["h5py", "jieba", "regex", "sacrebleu"],
}
INTERRUPTED = "Interrupted.\n"

_show_traceback = sys.excepthook


def end_without_tracebacks() -> None:
    sys.excepthook = _on_uncaught
    is_script = hasattr(sys.modules["__main__"], "__file__")  # not a notebook or a prompt
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_script and is_default and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, _on_ctrl_c)


def _on_uncaught(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if isinstance(error, KeyboardInterrupt):
        sys.stderr.write(INTERRUPTED)
        return
    for extra, modules in EXTRAS.items():
        if isinstance(error, ModuleNotFoundError) and error.name in modules:
            sys.stderr.write(
                f"error: {error.name} is not installed: run pip install '.[{extra}]' in the project.\n"
            )
            sys.exit(2)
    _show_traceback(kind, error, traceback)


def _on_ctrl_c(number: int, frame: FrameType | None) -> None:
    if not _is_importing_at_top_level(frame):
        raise KeyboardInterrupt
    # A framework that is half imported swallows an exception, turns it into another, or crashes.
    sys.stdout.flush()
    os.write(2, INTERRUPTED.encode())
    os._exit(128 + number)


def _is_importing_at_top_level(frame: FrameType | None) -> bool:
    """Whether the innermost line of the script that is running is an import, outside any function."""
    is_importing = False
    while frame and frame.f_globals.get("__name__") != "__main__":
        is_importing = frame.f_code.co_filename.startswith("<frozen importlib")
        frame = frame.f_back
    return is_importing and frame is not None and frame.f_code.co_name == "<module>"
