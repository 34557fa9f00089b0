"""Compare generated data pipelines with and without us: python -m benchmarks.pipelines"""

from __future__ import annotations

import argparse
import importlib
import sys
from collections import Counter
from pathlib import Path


def main() -> None:
    launch = importlib.import_module("tests.harness.pipelines.launch")  # tests have no types to check
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frameworks", nargs="+", choices=launch.FRAMEWORKS, default=launch.FRAMEWORKS)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--first", type=int, default=1000)
    parser.add_argument(
        "--project", type=Path, default=launch.ROOT, help="a folder with another release's common/"
    )
    args = parser.parse_args()
    has_faults = False
    for framework in args.frameworks:
        ranks = 2 if framework in ("torch", "mindspore") else 1
        results = launch.compare(framework, args.first, args.count, ranks, args.project)
        wrong = [each for each in results if each["faults"]]
        print(f"{framework}: {len(results) - len(wrong)} of {len(results)} keep their meaning.", flush=True)
        kinds = Counter(fault.partition(":")[0] for each in wrong for fault in each["faults"])
        for kind, count in kinds.most_common():
            example = next(each for each in wrong if any(fault.startswith(kind) for fault in each["faults"]))
            print(f"  {count} differ in '{kind}', such as number {example['number']}: {example['recipe']}")
        has_faults |= bool(wrong)
    sys.exit(has_faults)


if __name__ == "__main__":
    main()
