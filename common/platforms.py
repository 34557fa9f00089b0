"""Which platform a job runs on, and the flags that platforms and launchers add to its command."""

import os

QIZHI, MODELARTS = "Qizhi", "ModelArts"
LARGE_DISK = "/cache"

# These say where a process stands among the ranks, or which model it was given. They are read everywhere.
_READ_FLAGS = ("ckpt_url", "init_method", "local-rank", "local_rank", "num_gpus", "rank", "world_size")
_PLATFORM_FLAGS = (
    *("model_url", "multi_data_url", "output_url", "pretrain_url", "result_url"),
    *("grampus_code_file_name", "grampus_code_url"),
)


def current() -> str:
    """The platform's name, or nothing on any other machine."""
    if "DATA_DOWNLOAD_METHOD" in os.environ:  # first, since Qizhi runs some of its jobs on ModelArts
        return QIZHI
    return MODELARTS if "MA_JOB_DIR" in os.environ else ""


def large_disk() -> str:
    """The platform's folder for large temporary files, if it has one. The system's own is small there."""
    return LARGE_DISK if current() and os.access(LARGE_DISK, os.W_OK) else ""


def added_flags() -> tuple[str, ...]:
    """The flags that may arrive here although no user wrote them."""
    return (*_READ_FLAGS, *_PLATFORM_FLAGS) if current() else _READ_FLAGS
