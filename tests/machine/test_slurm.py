"""The manual's job script, pre-empted on a real Slurm: make test-slurm

It needs root, and Debian's slurmctld, slurmd, slurm-client and munge. All of it runs in a network namespace.
"""

import os
import re
import shutil
import subprocess
from contextlib import suppress

import pytest

from tests.harness.launchers import BIN, ending_of
from tests.harness.namespaces import needs_root, network
from tests.harness.support import ROOT, wait_until

pytestmark = [
    pytest.mark.campaign,
    needs_root,
    pytest.mark.skipif(not shutil.which("slurmctld"), reason="no Slurm"),
]
CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={0}/socket,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/controller.pid
SlurmdPidFile={0}/node.pid
ReturnToService=2
SchedulerParameters=sched_interval=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 State=UNKNOWN
PartitionName=all Nodes=ALL Default=YES State=UP
"""
PROGRAM = f"{ROOT}/tests/programs/launched.py --epoch_size 8 --pause 0.2"
LAUNCHERS = {
    "srun": "srun python",
    "torchrun": "srun --ntasks 1 --cpus-per-task 2 torchrun --nproc-per-node 2 --master-addr 127.0.0.1",
}


@pytest.fixture
def slurm(tmp_path):
    """Runs a command of Slurm, and returns what it prints."""
    (tmp_path / "slurm.conf").write_text(CONFIGURATION.format(tmp_path))
    env = os.environ | {"SLURM_CONF": str(tmp_path / "slurm.conf"), "PATH": f"{BIN}:{os.environ['PATH']}"}
    env |= {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with network(1) as (node,):

        def run(*words):
            return subprocess.check_output(node.command(*words), env=env, cwd=tmp_path, text=True)

        run("mungekey", "-c", "-k", tmp_path / "key")
        files = [f"--{name}-file={tmp_path / name}" for name in ("key", "pid", "seed")]
        for words in (
            ["munged", "-F", "-f", f"--socket={tmp_path / 'socket'}", *files],
            ["slurmctld", "-D"],
            ["slurmd", "-D", "-N", "localhost"],
        ):
            with (tmp_path / f"{words[0]}.log").open("w") as log:
                subprocess.Popen(node.command(*words), env=env, stdout=log, stderr=log)
            wait_until((tmp_path / "socket").exists)
        wait_until(lambda: "idle" in run("sinfo"))
        yield run


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_job_that_is_preempted_three_times_ends_identical(slurm, tmp_path, launcher):
    (manual,) = re.findall(r"(?s)```sh\n(#!/bin/bash.*?)```", (ROOT / "docs/clusters.md").read_text())

    def submit(name):
        places = f"--train_url {name} --output_dir {name}-disk$SLURM_RESTART_COUNT"
        text = re.sub(r"(?m)^srun .*", f"{LAUNCHERS[launcher]} {PROGRAM} {places} &", manual)
        (tmp_path / f"{name}.sh").write_text(re.sub(r"#SBATCH --gpus.*\n", "", text))
        return slurm("sbatch", "--parsable", f"--output={name}.out", f"{name}.sh").strip()

    def said(name):
        with suppress(FileNotFoundError):
            return (tmp_path / f"{name}.out").read_text()
        return ""

    def wait_for(words):
        wait_until(lambda: words in said("broken"), 300)

    submit("straight")
    wait_until(lambda: "ended with" in said("straight"), 300)
    job = submit("broken")
    # The warning before the time limit, and two pre-emptions, which send SIGTERM to every process.
    warning, requeue = ["scancel", "--batch", "--signal=USR1", job], ["scontrol", "requeue", job]
    for step, command in ((10, warning), (30, requeue), (50, requeue)):
        wait_for(f"step {step}\n")
        slurm(*command)
    wait_for("ended with")
    assert ending_of(said("broken")) == ending_of(said("straight"))
    resumed = [int(step) for step in re.findall(r"Continuing 'checkpoint' from step (\d+)", said("broken"))]
    assert len(resumed) == 3 and all(kept >= step for kept, step in zip(resumed, (10, 30, 50))), said(
        "broken"
    )
