"""Cells, run by IPython under the file names that Jupyter's kernel gives them."""

import json
import os
import subprocess
import sys

import pytest

from tests.harness.support import ROOT

KERNEL = """
import sys, zlib
from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import InteractiveShell

class Compiler(CachingCompiler):
    def get_code_name(self, raw_code, code, number):
        return f"/nowhere/{zlib.crc32(raw_code.encode())}.py"

cells, sys.argv = sys.argv[1:], ["ipykernel_launcher.py", "-f", "kernel.json"]
shell = InteractiveShell.instance(compiler_class=Compiler)
for cell in cells:
    shell.run_cell(cell)
"""
DEFINITION = """
from common.run import Run

class Count:
    weights_file = best_file = "count.ckpt"
    value = 0
    def shapes(self): return {}
    def capture(self): return lambda folder, text=str(self.value): (folder / "count.ckpt").write_text(text)
    def restore(self, folder): self.value = int((folder / "count.ckpt").read_text())

def train(gain, **flags):
    with Run(**flags) as run:
        run.resume(count := Count())
        for _ in run.steps(range(3), 10):
            count.value += gain
            run.step_done()
"""


def test_an_edited_cell_continues_the_run_but_is_not_the_finished_one(tmp_path):
    pytest.importorskip("IPython")
    cells = [DEFINITION, "train(1, stop_after_steps=4)", "train(1)  # go on", "train(1)  # go on", "train(2)"]
    paths = os.pathsep.join([str(ROOT), *sys.path])
    env = {"PYTHONPATH": paths, "JPY_SESSION_NAME": "/work/digits.ipynb", "IPYTHONDIR": str(tmp_path)}
    said = subprocess.check_output(
        [sys.executable, "-c", KERNEL, *cells],
        cwd=tmp_path,
        env=os.environ | env,
        text=True,
        stderr=subprocess.STDOUT,
    )
    assert "from step 4 of 10" in said and said.count("is already finished") == 1, said
    assert "finished by another text of digits.ipynb" in said
    assert [path.name for path in (tmp_path / "output").iterdir()] == ["digits"]
    assert json.loads((tmp_path / "output/digits/checkpoint/result.json").read_text())["step"] == 10
    assert (tmp_path / "output/digits/checkpoint.ckpt").read_text() == "10"
