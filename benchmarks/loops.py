"""Stop many generated loops in every way, and count what they report: python -m benchmarks.loops"""

from __future__ import annotations

import argparse
import importlib
import tempfile
from pathlib import Path

STOPS_A_LOOP = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--first_seed", type=int, default=1000)
    args = parser.parse_args()
    loops = importlib.import_module("tests.harness.loops")  # tests have no types to check
    with tempfile.TemporaryDirectory() as folder:
        loops.main(Path(folder), args.first_seed, args.cases // STOPS_A_LOOP, STOPS_A_LOOP)


if __name__ == "__main__":
    main()
