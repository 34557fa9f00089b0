"""The cap on MindSpore's oneDNN. The machine's own processor may be any, so most tests describe one."""

import os
import platform
import re
import subprocess
import sys

import pytest

from common.frameworks.mindspore import cpu
from common.run.check import environment
from tests.harness.support import ROOT

# It caps at AVX, which every x86 machine has, so that the cap shows on one without AVX-512.
CONVOLVE = """
import importlib, os, pathlib, sys, numpy as np, mindspore as ms, torch
from common.run.check import environment
environment.CPU_INFO = pathlib.Path(os.devnull)
from common.frameworks.mindspore import cpu, state
environment.CPU_INFO, cpu.AVX2 = pathlib.Path(sys.argv[1]), 0x3
importlib.reload(state)
images = np.ones((4, 8, 64, 64), np.float32)
ms.nn.Conv2d(8, 8, 3)(ms.Tensor(images)).asnumpy()
torch.nn.Conv2d(8, 8, 3)(torch.tensor(images))
print("capped again:", cpu.cap_onednn())
"""
CONVOLVE_HERE = """
import numpy as np, mindspore as ms
import common.frameworks.mindspore
ms.nn.Conv2d(8, 8, 3)(ms.Tensor(np.ones((4, 8, 64, 64), np.float32))).asnumpy()
"""


def run_verbosely(program, *arguments):
    variables = {name: value for name, value in os.environ.items() if name not in cpu.VARIABLES}
    variables["ONEDNN_VERBOSE"] = "1"
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=True)


@pytest.fixture
def cpu_info(tmp_path, monkeypatch):
    for name in cpu.VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(environment, "CPU_INFO", tmp_path / "cpuinfo")
    environment.CPU_INFO.write_text("vendor_id\t: GenuineIntel\nflags\t: avx2 avx512f\n")
    return environment.CPU_INFO


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the cap is for x86")
def test_mindspore_is_capped_and_pytorch_is_not(cpu_info):
    done = run_verbosely(CONVOLVE, cpu_info)
    of_mindspore, of_pytorch = re.findall(r"cpu,isa:(.*)", done.stdout)
    assert of_mindspore == "Intel AVX" != of_pytorch
    assert "capped again: False" in done.stdout and "set ONEDNN_MAX_CPU_ISA=AVX2" in done.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the cap is for x86")
def test_no_convolution_uses_the_reference_code_on_this_processor():
    done = run_verbosely(CONVOLVE_HERE)
    [implementation] = re.findall(r"exec,cpu,convolution,([^,]*)", done.stdout)
    assert "ref" not in implementation


def test_an_older_mindspore_is_left_alone(cpu_info, monkeypatch, tmp_path):
    warnings = []
    monkeypatch.setattr(cpu.log, "warning", warnings.append)
    monkeypatch.setattr(cpu, "LIBRARIES", tmp_path)
    (tmp_path / "libdnnl.so.2").touch()
    assert not cpu.cap_onednn()
    assert not warnings


@pytest.mark.parametrize("name", cpu.VARIABLES)
def test_the_users_value_wins(cpu_info, monkeypatch, name):
    monkeypatch.setenv(name, "ALL")
    assert not cpu.cap_onednn()


@pytest.mark.parametrize("vendor", ["GenuineIntel", "AuthenticAMD"])
def test_other_processors_are_left_alone(cpu_info, vendor):
    cpu_info.write_text(f"vendor_id\t: {vendor}\nflags\t: avx2\n")
    assert not cpu.cap_onednn()
