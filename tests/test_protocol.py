import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("scenario", ["fresh", "continue", "overwrite"])
def test_a_fault_at_every_file_operation(tmp_path, scenario):
    command = [sys.executable, "-m", "tests.faults", tmp_path, scenario, "0"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 80  # operations
