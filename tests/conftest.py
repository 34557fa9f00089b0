import compileall
import gc
import os
import re
import signal
import sys
import textwrap

import pytest

from common import files
from common.frameworks.generic.in_use import UNSEEDED_MINDSPORE
from tests.harness import s3_server
from tests.harness.support import DOUBLES, ROOT, ForkedMachine, Machine, start_fork_server

IMPORTS = """\
import json, os, sys, time
import numpy as np
from common.run import Run
from tests.programs.mean import Mean, train
from tests.programs.toy import Toy, settings, setup
"""

# Whatever cloud or platform the tests are started on, they must not find it.
for name in list(os.environ):
    if re.match(r"AWS_|S3_|MA_|RANK_|LOCAL_|DATA_DOWNLOAD|ASCEND_|OMPI_|VC_", name):
        del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["TF_NUM_INTRAOP_THREADS"] = os.environ["TF_NUM_INTEROP_THREADS"] = "1"  # two tests run at once
os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull

# The cores that pytest was started with, before a worker takes its share. Only Linux tells.
ALL_CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def keep_to_own_cores(worker, workers):
    """MindSpore starts a spinning thread for each core that it sees, so jobs that share cores starve.

    Commands inherit this. The shares are equal, because the number of cores changes a run's bits.
    """
    share = max(len(ALL_CORES) // workers, 1)
    first = worker * share % len(ALL_CORES)
    os.sched_setaffinity(0, ALL_CORES[first : first + share])


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        # Where Python may not write bytecode, each of hundreds of starts would compile these again.
        for package in ("common", "tasks", "tools"):
            compileall.compile_dir(ROOT / package, quiet=2)
    elif ALL_CORES:
        keep_to_own_cores(int(config.workerinput["workerid"][2:]), config.workerinput["workercount"])


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The test modules import three frameworks, whose objects the garbage collector need never search."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def all_cores():
    """The commands of this test see every core, so a framework runs several threads."""
    if not ALL_CORES:
        pytest.skip("only Linux lets a process choose its cores")
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, ALL_CORES)
    yield ALL_CORES
    os.sched_setaffinity(0, own)


@pytest.fixture
def toy(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def program(tmp_path):
    """Makes a machine for a program's text, which begins with IMPORTS. More texts are its modules."""

    def make(text, **modules):
        for name, code in {"train": IMPORTS + textwrap.dedent(text), **modules}.items():
            files.write(tmp_path / "project" / f"{name}.py", code.encode())
        return Machine(tmp_path, tmp_path / "project/train.py")

    return make


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The outcome of the toy's default run: 40 samples, batch 4, three epochs."""
    machine = Machine(tmp_path_factory.mktemp("unbroken"))
    machine.run()
    return machine.outcome()


@pytest.fixture(scope="session")
def fork_server():
    with start_fork_server() as server:
        yield server


@pytest.fixture
def forked(fork_server, tmp_path):
    """Makes machines for a PyTorch script, whose jobs start quickly."""
    return lambda name, script, flags=(): ForkedMachine(fork_server, tmp_path / name, script, flags)


@pytest.fixture(scope="session")
def moto_port():
    with s3_server.moto() as port:
        yield port


@pytest.fixture
def bucket(moto_port, monkeypatch):
    bucket = s3_server.Bucket(moto_port)
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value)
    yield bucket
    bucket.close()


@pytest.fixture
def moxing(tmp_path, monkeypatch):
    """The folder that holds the double's buckets."""
    root = tmp_path / "obs"
    (root / "bucket").mkdir(parents=True)
    monkeypatch.setenv("MOXING_ROOT", str(root))
    monkeypatch.setenv("MOXING_FAULTS", str(tmp_path / "faults.json"))
    monkeypatch.syspath_prepend(DOUBLES)
    return root


@pytest.fixture(autouse=True, scope="session")
def signals_are_not_ignored():
    """As they are in a shell's background, or under nohup. Jobs would inherit that, and leave them alone."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(autouse=True, scope="module")
def no_seed_is_left_behind():
    """A run in this process would follow it."""
    yield
    if torch := sys.modules.get("torch"):
        torch.seed()
    if tensorflow := sys.modules.get("tensorflow"):
        tensorflow.random.set_seed(None)
    if mindspore := sys.modules.get("mindspore"):
        mindspore.common.seed._GLOBAL_SEED = None
    if pipelines := sys.modules.get("mindspore.dataset"):
        pipelines.config.set_seed(UNSEEDED_MINDSPORE)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RESUMABLE_TRAINING_CACHE", str(tmp_path / "cache"))
