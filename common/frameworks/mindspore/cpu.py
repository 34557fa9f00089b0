"""Keep MindSpore's convolutions fast on processors that have AVX-512.

There, version 3 of oneDNN, MindSpore's CPU library, falls back to its reference code.
That is 20 to 70 times slower than its AVX2 code.
"""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from pathlib import Path

import mindspore as ms

from common.report import log
from common.run.check.environment import processor_flags

LIBRARIES = Path(ms.__file__).parent / "lib"
VARIABLES = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
AVX2 = 0x7  # oneDNN's dnnl_cpu_isa_avx2


def users_limit() -> str:
    return next((os.environ[name] for name in VARIABLES if os.environ.get(name)), "")


def cap_onednn() -> bool:
    """Limit MindSpore's own copy of oneDNN to AVX2, where that is faster. Returns whether it did.

    Setting the variable instead would slow PyTorch and TensorFlow down, since they read it too.
    """
    if users_limit() or "avx512f" not in processor_flags():
        return False
    if (LIBRARIES / "libdnnl.so.2").exists():  # an older MindSpore, which is as fast with AVX-512
        return False
    for library in LIBRARIES.glob("libdnnl.so*"):
        with suppress(OSError, AttributeError):
            if ctypes.CDLL(str(library)).dnnl_set_max_cpu_isa(AVX2) == 0:  # refused once an operator has run
                return True
    log.warning(
        "MindSpore's convolutions may be very slow on this processor: import common.frameworks.mindspore "
        "before the first operator runs, or set ONEDNN_MAX_CPU_ISA=AVX2"
    )
    return False
