"""What every training script shares. Import it before a framework: it keeps start-up quiet."""

import os
import sys

if sys.version_info < (3, 9):  # noqa: UP036
    sys.stderr.write("error: these scripts need Python 3.9 or newer: choose a newer image.\n")
    sys.exit(2)

from common import _released

__getattr__ = _released.old_names(__name__)

os.environ.setdefault("GLOG_v", "3")  # MindSpore: errors only
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # off by default on AMD, where it is faster too
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("MOX_SILENT_MODE", "1")

_EXTRAS = {
    "mindspore": ["mindspore"],
    "dbnet": ["cv2", "pyclipper", "shapely"],
    "torch": ["torch"],
    "keras": ["keras", "tensorflow"],
    "captions": ["h5py", "jieba", "regex", "sacrebleu"],
}
_report = sys.excepthook


def _name_the_extra(kind: type, error: BaseException, traceback: object) -> None:
    """A script imports its framework before any of our code can catch the failure."""
    for extra, modules in _EXTRAS.items():
        if isinstance(error, ModuleNotFoundError) and error.name in modules:
            sys.stderr.write(
                f"error: {error.name} is not installed: run pip install '.[{extra}]' in the project.\n"
            )
            sys.exit(2)
    _report(kind, error, traceback)  # type: ignore[arg-type]


sys.excepthook = _name_the_extra
