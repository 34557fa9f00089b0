"""Describe what a job runs on. Most of it decides the last bits of every sum."""

from __future__ import annotations

import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.frameworks.generic import in_use
from common.report import log
from common.run.state import State

CPU_INFO = Path("/proc/cpuinfo")
LIBRARIES = ("numpy", "PIL", "cv2")
VECTOR_INSTRUCTIONS = ("amx_tile", "avx512f", "avx2", "sve")  # the widest first
NEVER_DECIDING = ("python", "cores")  # the cores matter only through the threads
CPU_ONLY = ("processor", "threads")


def describe(state: State, ranks: int) -> dict[str, Any]:
    """The State has the last word, since only it knows its device."""
    frameworks = in_use.versions(*in_use.FRAMEWORKS)
    found: dict[str, Any] = {"python": platform.python_version()}
    found |= frameworks | in_use.versions(*LIBRARIES)
    found |= {"device": "CPU", "processor": _processor(), "cores": cores(), "ranks": ranks}
    if frameworks:
        found["threads"] = cores()
    return found | state.environment()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_deterministic(environment: dict[str, Any]) -> bool:
    """Whether a step that is repeated gives the same bits."""
    return bool(environment.get("deterministic", environment["device"] == "CPU"))


def tell_if_bits_repeat(environment: dict[str, Any], option: str) -> None:
    if environment["device"] == "CPU":
        return
    if is_deterministic(environment):
        log.info("The kernels are deterministic, so a resume on the same kind of device gives the same bits.")
    else:
        log.info(
            "A resume restores everything, but this device's kernels round differently in each run, so the last "
            f"bits will differ. For the same bits, give {option}, which may be slower."
        )


def deciding_part(environment: dict[str, Any]) -> dict[str, Any]:
    """The items that must stay the same for a run to stay exact."""
    ignored = NEVER_DECIDING if environment.get("device") == "CPU" else (*NEVER_DECIDING, *CPU_ONLY)
    return {name: value for name, value in environment.items() if name not in ignored}


def processor_flags() -> list[str]:
    """The sets of instructions that the CPU has. Only Linux tells."""
    facts = _first_core()
    return (facts.get("flags") or facts.get("Features", "")).split()


def _processor() -> str:
    flags = processor_flags()
    widest = next((name for name in VECTOR_INSTRUCTIONS if name in flags), "")
    model = _first_core().get("model name") or platform.machine()
    return f"{model} with {widest}" if widest else model


def _first_core() -> dict[str, str]:
    facts = {}
    with suppress(OSError):
        for line in CPU_INFO.read_text(errors="replace").partition("\n\n")[0].splitlines():
            name, _, value = line.partition(":")
            facts[name.strip()] = value.strip()
    return facts
