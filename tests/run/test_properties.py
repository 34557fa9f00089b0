import json
import os
import subprocess
import sys

import pytest

from tests.harness.support import ROOT


@pytest.mark.long
@pytest.mark.parametrize("scenario", ["fresh", "continue", "overwrite"])
def test_a_fault_at_every_file_operation(tmp_path, scenario):
    command = [sys.executable, "-m", "tests.harness.faults", tmp_path, scenario, "0"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 80  # operations


def test_parsers_read_or_refuse_any_file(tmp_path):
    command, env = (
        [sys.executable, "-m", "tests.harness.fuzz", tmp_path, "200", "0"],
        {"OPENBLAS_NUM_THREADS": "1"},
    )
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 1000 < int(done.stdout) < 3900  # of 4,200: both outcomes are common


@pytest.mark.long
def test_a_generated_loop_is_identical_or_says_that_it_may_not_be(tmp_path):
    command = [sys.executable, "-m", "tests.harness.loops", tmp_path, "0", "10", "4"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    verdicts = json.loads(done.stdout)
    assert verdicts["identical"] > 15 and verdicts["reported as not exact"] > 0
