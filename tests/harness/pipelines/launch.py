"""Run the generated pipelines of one framework in processes of their own."""

import json
import os
import subprocess
import sys

from tests.harness.support import ROOT, free_port

FRAMEWORKS = ("torch", "tf_data", "mindspore", "lightning")


def compare(framework, first, count, ranks=1, project=ROOT):
    """Each pipeline's recipe and faults. `project` is the checkout whose `common` is tried."""
    command = [sys.executable, "-m", "tests.harness.pipelines", framework, str(first), str(count)]
    # Run from the project, so that its `common` comes first. Its `tests` must be left out.
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    if ranks > 1:
        env |= {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    options = {"cwd": project, "text": True, "stdout": subprocess.PIPE}
    jobs = [
        subprocess.Popen(command, env=env | ({"RANK": str(rank)} if ranks > 1 else {}), **options)
        for rank in range(ranks)
    ]
    printed = jobs[0].communicate()[0]
    for job in jobs[1:]:
        job.communicate()
    assert [job.returncode for job in jobs] == [0] * ranks, printed
    return [json.loads(line) for line in printed.splitlines()]
