"""What every training script shares. Import it before a framework: it keeps start-up quiet."""

import os
import sys
import time

if sys.version_info < (3, 9):  # noqa: UP036
    sys.stderr.write("error: these scripts need Python 3.9 or newer: choose a newer image.\n")
    sys.exit(2)

from common import _startup

_startup.end_without_tracebacks()

__version__ = "0.3.0"
STARTED_NS = time.time_ns()  # a file that is newer was written by this process's script

os.environ.setdefault("GLOG_v", "3")  # MindSpore: errors only
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # off by default on AMD, where it is faster too
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("MOX_SILENT_MODE", "1")
