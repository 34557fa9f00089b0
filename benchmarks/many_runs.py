"""`training-runs list` on 200 LeNet runs in a bucket of SeaweedFS: python -m benchmarks.many_runs"""

from __future__ import annotations

import resource
import tempfile
from pathlib import Path

from benchmarks.measure import python
from benchmarks.seaweed import seaweed
from common.storage import FolderStore, open_store
from common.storage.threads import in_parallel

RUNS = 200


def main() -> None:
    with tempfile.TemporaryDirectory() as work, seaweed(Path(work)) as url:
        local, bucket = FolderStore(Path(work, "run")), open_store(url)
        python("train_lenet_ms.py", "--output_dir", local.root)

        def copy(number: int) -> None:
            for key in local.list():
                bucket.put(local.root / key, f"job-{number}/{key}")

        in_parallel(copy, range(RUNS))
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        cost = python("-m", "tools.runs", "list", url)
        used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
    listed = cost.output.count(" finished ")
    print(
        f"{listed} runs in {cost.seconds:.1f} s, {used:.1f} s of processor time, and {cost.peak_mb:.0f} MB (aim: 150)"
    )


if __name__ == "__main__":
    main()
