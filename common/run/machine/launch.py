"""What the launcher or the platform says about this process: its rank, its device, and where ranks meet."""

from __future__ import annotations

import json
import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from common import platforms
from common.errors import UserError
from common.report import log
from common.settings import Settings

DEFAULT_PORT = 29500
LOOPBACK = "127.0.0.1"
DEVICE_FILES = Path("/dev")


class Launch(NamedTuple):
    launcher: str = ""  # such as "msrun", "torchrun", "mpirun" or "srun"
    rank: int = 0
    size: int = 1
    device_id: int = 0  # on this machine
    host: str = LOOPBACK  # rank 0's
    port: int = DEFAULT_PORT


PER_DEVICE, PER_NODE = "one process for each device", "one process for each node"


def find_launch(cfg: Settings) -> Launch:
    """A launcher's variables beat the platform's, since the platform starts the launcher."""
    env, flags = os.environ, cfg.platform_flags
    address = urlsplit(flags.get("init_method", ""))
    host = env.get("MASTER_ADDR") or address.hostname or env.get("VC_WORKER_HOSTS", "").split(",")[0]
    port = _number(env, "MASTER_PORT", default=address.port or DEFAULT_PORT)
    device_id = _number(env, "ASCEND_DEVICE_ID", "DEVICE_ID", "LOCAL_RANK")
    ranks_here = _number(env, "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    if "MS_ROLE" in env:
        rank, size = _number(env, "RANK_ID"), _number(env, "MS_WORKER_NUM", default=1)
        host, port = env.get("MS_SCHED_HOST", ""), _number(env, "MS_SCHED_PORT", default=port)
        found = Launch("msrun", rank, size, _number(env, "DEVICE_ID", default=device_id), host, port)
    elif "RANK" in env and "WORLD_SIZE" in env:
        device_id = _number(env, "LOCAL_RANK", default=device_id)
        found = Launch("torchrun", _number(env, "RANK"), _number(env, "WORLD_SIZE"), device_id, host, port)
    elif "OMPI_COMM_WORLD_SIZE" in env:
        rank, size, device_id = (
            _number(env, f"OMPI_COMM_WORLD_{name}") for name in ("RANK", "SIZE", "LOCAL_RANK")
        )
        if not host and 0 < ranks_here < size:
            raise UserError("the ranks are on several machines: give mpirun -x MASTER_ADDR=HOST_OF_RANK_0.")
        found = Launch("mpirun", rank, size, device_id, host, port)
    elif "RANK_ID" in env:
        rank, size = _number(env, "RANK_ID"), _number(env, "RANK_SIZE", default=1)
        found = Launch(PER_DEVICE, rank, size, device_id, host or _first_host_in_rank_table(), port)
    elif group := _live_group():
        rank, size, host, port = group
        found = Launch("a process group", rank, size, rank % max(count_cards(), 1), host, port)
    elif _number(env, "SLURM_STEP_NUM_TASKS") > 1:
        found = _under_srun(host)
    else:
        node = _number({**env, **flags}, "rank", "VC_TASK_INDEX")
        nodes = _number({**env, **flags}, "world_size", "MA_NUM_HOSTS", default=1)
        found = Launch(PER_NODE if nodes > 1 else "", node, nodes, device_id, host, port)
    if not 0 <= found.rank < found.size:
        raise UserError(f"this process is rank {found.rank} of {found.size}: check the launcher's variables.")
    # Launchers name the machine even if there is only one, and others can reach it by that name.
    is_one_machine = found.size in (1, ranks_here) or _number(env, "MA_NUM_HOSTS", "VC_WORKER_NUM") == 1
    return found._replace(host=LOOPBACK) if is_one_machine or not found.host else found


def _under_srun(host: str) -> Launch:
    env = os.environ
    if _number(env, "SLURM_STEP_NUM_NODES") == 1:
        host = LOOPBACK
    elif not host:
        raise UserError("the tasks are on several nodes: set MASTER_ADDR to the first, in the job script.")
    port = _number(
        env, "MASTER_PORT", default=20000 + _number(env, "SLURM_JOB_ID") % 1000 * 10
    )  # jobs share nodes
    device_id = 0 if count_cards() == 1 else _number(env, "SLURM_LOCALID")  # a task may see only its own
    return Launch(
        "srun", _number(env, "SLURM_PROCID"), _number(env, "SLURM_STEP_NUM_TASKS"), device_id, host, port
    )


def _live_group() -> tuple[int, int, str, int] | None:
    """The rank, the size and where to meet, if the script has started PyTorch's group, as under mp.spawn."""
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and (size := live_size()) > 1):
        return None
    rank, store = distributed.get_rank(), distributed.distributed_c10d._get_default_store()
    with socket.create_server((LOOPBACK, 0)) as unused:  # the first call decides
        store.compare_set(
            f"resumable-training/{rank}", "", f"{socket.gethostname()} {unused.getsockname()[1]}"
        )
    hosts, ports = zip(*(store.get(f"resumable-training/{each}").decode().split() for each in range(size)))
    host = LOOPBACK if len(set(hosts)) == 1 else os.environ.get("MASTER_ADDR", hosts[0])
    return rank, size, host, int(ports[0])


def live_size() -> int:
    """The ranks of PyTorch's process group, or 0 if there is none."""
    distributed = sys.modules.get("torch.distributed")
    return distributed.get_world_size() if distributed and distributed.is_initialized() else 0


def devices_on_node(cfg: Settings) -> int:
    """How many devices ModelArts gave to a process that it started once for the node."""
    return _number({**os.environ, **cfg.platform_flags}, "MA_NUM_GPUS", "num_gpus", default=1)


def given_accelerator() -> str:
    """ "Ascend" or "GPU" if this machine has one for the job, whether or not a framework can use it."""
    env = os.environ
    if any(DEVICE_FILES.glob("davinci[0-9]*")) or env.get("ASCEND_DEVICE_ID") or env.get("RANK_TABLE_FILE"):
        return "Ascend"
    is_promised = platforms.current() and _number(env, "MA_NUM_GPUS") > 0
    is_hidden = env.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return "GPU" if (is_promised or any(DEVICE_FILES.glob("nvidia[0-9]*"))) and not is_hidden else ""


def count_cards() -> int:
    """The GPUs or NPUs that this process may use, for a framework that cannot tell."""
    if visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES"):
        return len(visible.split(","))
    return len([*DEVICE_FILES.glob("davinci[0-9]*"), *DEVICE_FILES.glob("nvidia[0-9]*")])


def check_device(device: str, cfg: Settings) -> None:
    """A job must not spend an accelerator's quota on the CPU. On one's own computer, that is only a warning."""
    kind = "CPU" if device == "CPU" else "Ascend" if "ascend" in device.lower() else "GPU"
    if cfg.device_target not in ("auto", kind):
        raise UserError(
            f"--device_target is {cfg.device_target}, but the script has put its model on the {device}: "
            "give Run the framework's setup and use its device, or use --device_target auto."
        )
    given = {"Ascend": "an Ascend NPU", "GPU": "a GPU"}.get(given_accelerator())
    if platforms.current() == platforms.QIZHI:  # it has cards of many makers, and no job without one
        given = given or "an accelerator"
    if device != "CPU" or cfg.device_target == "CPU" or not given:
        return
    problem = f"this job was given {given}, but would run on the CPU"
    advice = "choose an image whose framework supports that device, or set --device_target CPU"
    if "Ascend" in given or platforms.current():
        raise UserError(f"{problem}: {advice}.")
    log.warning(f"{problem}: {advice}")


def _number(values: Mapping[str, str], *names: str, default: int = 0) -> int:
    """The value of the first of these names that is set."""
    for name in (name for name in names if values.get(name)):
        try:
            return int(values[name])
        except ValueError:
            raise UserError(f"{name} is {values[name]!r}: make it a whole number, or unset it.") from None
    return default


def _first_host_in_rank_table() -> str:
    if not (path := os.environ.get("RANK_TABLE_FILE")):
        return ""
    try:
        servers = json.loads(Path(path).read_bytes()).get("server_list", [])
        if len(servers) < 2:
            return ""
        first = next(each for each in servers if any(int(d["rank_id"]) == 0 for d in each["device"]))
        return str(first.get("container_ip") or first.get("host_ip") or first["server_id"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError, StopIteration):
        raise UserError(f"cannot find rank 0's machine in the rank table {path}: set MASTER_ADDR.") from None
