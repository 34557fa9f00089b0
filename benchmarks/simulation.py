"""Many schedules of the ownership protocol: python -m benchmarks.simulation --schedules 100000"""

from __future__ import annotations

import argparse
import importlib
import sys
import time
from collections import Counter
from contextlib import nullcontext


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=100_000)
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--unprotected", action="store_true", help="switch the protection off")
    parser.add_argument("--hasty", action="store_true", help="the manifest does not wait for the shards")
    args = parser.parse_args()
    schedule = importlib.import_module("tests.harness.simulation.schedule")  # tests have no types to check

    events: Counter[str] = Counter()
    violations: Counter[str] = Counter()
    began = time.monotonic()
    with schedule.without_protection() if args.unprotected else nullcontext():
        for seed in range(args.first_seed, args.first_seed + args.schedules):
            try:
                events += schedule.simulate(seed, is_manifest_hasty=args.hasty)
            except schedule.ViolationError as error:
                kind = "an old disk undid a finished run" if error.is_old_disk_case else error.invariant
                if kind not in violations:
                    print(f"{error}\n", flush=True)
                violations[kind] += 1
    print(f"{args.schedules} schedules in {time.monotonic() - began:.0f} s: {dict(events)}")
    print(f"violations: {dict(violations) or 'none'}")
    sys.exit(1 if violations else 0)


if __name__ == "__main__":
    main()
