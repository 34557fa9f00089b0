"""What needs a GPU, in about ten minutes: python -m benchmarks.gpu

For each workload, it prints what a Run and deterministic kernels add to a step, and whether a job that is
killed ends with the bits of an unbroken one. Without a GPU, it runs on the CPU.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import gpu_segmentation
from benchmarks.gpu_workloads import WORKLOADS
from benchmarks.measure import ROOT
from common.errors import JobError
from tools.check_resume import check

SCRIPT = ROOT / "benchmarks/gpu_workloads.py"


def speed(workload: str, folder: Path) -> dict[str, float]:
    command = [
        sys.executable,
        str(SCRIPT),
        f"--workload={workload}",
        f"--output_dir={folder}",
        "--timed=true",
    ]
    said = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True)
    return dict(json.loads(next(line for line in said.splitlines() if line.startswith("{"))))


def exactness(workload: str, folder: Path) -> str:
    folder.mkdir()
    try:
        problem = check(
            [sys.executable, str(SCRIPT), f"--workload={workload}", "--deterministic=true"], folder, 1
        )
    except JobError as error:
        problem = str(error).strip().splitlines()[-1]
    return problem.partition("\n")[0] or "identical"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--at_once", type=int, default=4, help="jobs side by side, while nothing is timed")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(args.at_once) as pool:
        times = [speed(each, Path(work, f"timed-{each}")) for each in args.workloads]
        verdicts = list(pool.map(lambda each: exactness(each, Path(work, each)), args.workloads))
    print("| Workload | A bare step | In a Run | With deterministic kernels | After kills |")
    for workload, seconds, verdict in zip(args.workloads, times, verdicts):
        ratios = " | ".join(f"{seconds[way] / seconds['bare']:.2f}×" for way in ("run", "deterministic"))
        print(f"| {workload} | {1000 * seconds['bare']:.1f} ms | {ratios} | {verdict} |")
    gpu_segmentation.main()


if __name__ == "__main__":
    main()
