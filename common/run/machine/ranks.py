"""The ranks of one job, and the few things that they must agree on. They may share no disk."""

from __future__ import annotations

import json
import math
import socket
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from common import files
from common.errors import JobError, UserError, error_with_status
from common.frameworks.generic import in_use
from common.run.machine.launch import Launch, devices_on_node, find_launch
from common.run.machine.network import JOIN_SECONDS, Network
from common.settings import Settings
from common.storage.threads import in_background

T = TypeVar("T")

CHUNK_BYTES = 16 * files.MB
HEARTBEAT_SECONDS = 2


@dataclass
class Group:
    """This process's place among the ranks. Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1
    network: Network | None = None
    device: str = ""  # its name, if a framework's `setup` chose it

    def gather(self, values: Sequence[float] | np.ndarray) -> np.ndarray:
        """Every rank's numbers, exactly, stacked along a new first axis."""
        own = np.ascontiguousarray(values, np.float64)
        joined = bytearray(self._join_bytes(own.tobytes()))
        return np.frombuffer(joined, np.float64).reshape(self.size, *own.shape)

    def share(self, value: T, source: int = 0) -> T:
        """One rank's JSON value, on every rank."""
        if self.size == 1:
            return value
        return json.loads(self._join_bytes(json.dumps(value).encode() if self.rank == source else b""))

    def is_same(self, value: Any) -> bool:
        """Whether every rank has this JSON value."""
        return bool(self.gather([value == self.share(value)]).all())

    def share_files(self, paths: Sequence[Path], folder: Path, sender: int = 0) -> None:
        """Copy one rank's files into a folder on each other rank."""
        sizes = self.share([(path.name, path.stat().st_size) for path in paths], sender)
        for index, (name, size) in enumerate(sizes):
            with paths[index].open("rb") if self.rank == sender else (folder / name).open("wb") as file:
                for _ in range(0, size, CHUNK_BYTES):
                    chunk = self._join_bytes(file.read(CHUNK_BYTES) if self.rank == sender else b"")
                    if self.rank != sender:
                        file.write(chunk)

    def share_folder(self, source: Path | None, target: Path, sender: int = 0) -> None:
        """Copy a folder of one rank, with its subfolders, to `target` on each other rank."""
        paths = sorted(path for path in source.rglob("*") if path.is_file()) if source else []
        folders = sorted({path.parent.relative_to(source).as_posix() for path in paths}) if source else []
        for folder in self.share(folders, sender):
            (target / folder).mkdir(parents=True, exist_ok=True)
            inside = [path for path in paths if source and path.parent == source / folder]
            self.share_files(inside, target / folder, sender)

    def together(self, work: Callable[[], T], minutes: float = math.inf) -> T:
        """Run each rank's `work` and wait for all. If one fails, all do. `work` may take long."""
        if self.size == 1:
            return work()
        deadline = time.monotonic() + 60 * minutes
        future = in_background(work)
        while True:  # in rounds, so that a failure on any rank is noticed soon
            wait([future], HEARTBEAT_SECONDS)
            is_done = future.done()
            error = future.exception() if is_done else None
            done, failed, late = self.gather([is_done, error is not None, time.monotonic() > deadline]).T
            if failed.any():
                status, text = self.share((getattr(error, "status", 1), str(error)), int(failed.argmax()))
                raise error or error_with_status(text, status)
            if done.all():
                return future.result()
            if late.any():
                raise JobError(
                    f"rank {done.argmin()} is not ready after {minutes:g} minutes: raise --prepare_minutes."
                )

    def from_rank_0(self, work: Callable[[], Any], minutes: float = math.inf) -> Any:
        """Have rank 0 do the work, and give its JSON result, or its error, to every rank."""
        return self.share(self.together(lambda: work() if self.rank == 0 else None, minutes))

    def is_first_on_node(self, folder: str) -> bool:
        """Whether this is the lowest rank among those that see this machine's `folder`."""
        nodes = self.gather([zlib.crc32(f"{socket.gethostname()}:{folder}".encode())])[:, 0].tolist()
        return bool(nodes.index(nodes[self.rank]) == self.rank)

    def _join_bytes(self, content: bytes) -> bytes:
        return self.network.all_gather(content) if self.network else content


def join(launch: Launch, cfg: Settings, device: str = "") -> Group:
    """Meet the job's other ranks, if it has any."""
    if launch.size == 1:
        return Group(device=device)
    network = Network(launch, wait_seconds=max(60 * cfg.prepare_minutes, JOIN_SECONDS))
    return Group(launch.rank, launch.size, network, device)


def idle_devices(group: Group, cfg: Settings, used: int, seen: int) -> str:
    """What to say if the job leaves devices idle, from each rank's count of those that it uses and sees."""
    seen = max(seen, devices_on_node(cfg)) if used else 0
    ranks = group.gather([zlib.crc32(socket.gethostname().encode()), used, seen])
    busy = int(ranks[:, 1].sum())
    given = int(sum({node: count for node, _, count in ranks}.values()))
    if busy >= given:
        return ""
    return (
        f"this job uses {busy} of its {given} devices, and the others are idle: start one process for each "
        "with torchrun or msrun, and give Run the framework's setup. In Keras, use its strategy"
    )


def join_without_setup(cfg: Settings) -> Group:
    """For a script that starts its framework itself. Its processes must not each act as rank 0."""
    launch = find_launch(cfg)
    if launch.size > 1 and not in_use.has_process_group():
        raise UserError(
            f"this is one of {launch.size} processes, and nothing averages their gradients: give Run the "
            "framework's setup, or start the framework's process group before Run."
        )
    return join(launch, cfg)
