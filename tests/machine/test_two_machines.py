"""Two machines and an S3 server, each in a network namespace: make test-two-machines

After each fault, both jobs must go on or end by themselves. Then the platform starts them again on empty disks.
"""

import os
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.harness.launchers import BIN
from tests.harness.namespaces import needs_root, network
from tests.harness.support import ROOT, wait_until

pytestmark = [pytest.mark.campaign, needs_root]
LAUNCHED = [ROOT / "tests/programs/launched.py", "--epoch_size=24"]
PROGRAMS = {
    "data parallel": LAUNCHED,
    "FSDP2": [*LAUNCHED, "--sharded=true"],
    "LeNet": [ROOT / "train_lenet_ms.py", "--epoch_size=24"],
}
SECONDS_TO_END = 300


class Cluster:
    def __init__(self, folder, nodes, program):
        self.folder, self.program, self.starts = folder, program, 0
        *self.nodes, self.server = nodes
        self.env = os.environ | {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "eth0",
            "RESUMABLE_TRAINING_JOB_KEY": "the secret of this test",
            "S3_ENDPOINT": f"http://{self.server.address}:9000",
            "AWS_ENDPOINT_URL": f"http://{self.server.address}:9000",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        serve = self.server.command(
            sys.executable, "-m", "moto.server", "-H", self.server.address, "-p", 9000
        )
        subprocess.Popen(serve, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_until(lambda: self.ask("create_bucket(Bucket='runs')") is not None)

    def ask(self, call):
        code = f"import boto3; print(boto3.client('s3', 'us-east-1').{call})"
        done = subprocess.run(
            self.server.command(sys.executable, "-c", code), env=self.env, capture_output=True
        )
        return None if done.returncode else done.stdout

    def start(self, name):
        self.starts += 1
        self.disks = [self.folder / f"start-{self.starts}-node-{number}" for number in range(2)]
        self.jobs, first, port = [], self.nodes[0].address, 29000 + 20 * self.starts
        for number, (node, disk) in enumerate(zip(self.nodes, self.disks)):
            launcher = "torchrun --nnodes=2 --max-restarts=1 --rdzv-backend=c10d --rdzv-id=job"
            launcher += f" --rdzv-endpoint={first}:{port} --local-addr={node.address}"
            launcher += f" --rdzv-conf=is_host={int(not number)},join_timeout=45,read_timeout=30"
            if "lenet" in str(self.program[0]):
                launcher = "msrun --worker_num=2 --local_worker_num=1 --join=True --cluster_time_out=60"
                launcher += f" --node_rank={number} --master_addr={first} --master_port={port}"
            flags = f"--output_dir={disk}/output", f"--train_url=s3://runs/{name}", "--save_every_seconds=2"
            if name == "broken" and "torchrun" in launcher:
                flags += ("--pause=0.2",)  # so that the faults come before the end
            (disk / "tmp").mkdir(parents=True)
            with (disk / "said.log").open("w") as log:
                command = node.command(*launcher.split(), *self.program, *flags)
                env = self.env | {
                    "TMPDIR": str(disk / "tmp"),
                    "RESUMABLE_TRAINING_CACHE": str(disk / "cache"),
                }
                self.jobs.append(subprocess.Popen(command, env=env, cwd=disk, stdout=log, stderr=log))

    def said(self):
        return "".join(path.read_text(errors="replace") for disk in self.disks for path in disk.glob("*.log"))

    def train_to(self, epoch):
        def is_there():
            assert all(job.poll() is None for job in self.jobs), self.said()
            return any(int(each) >= epoch for each in re.findall(r"epoch (\d+)/\d+  step", self.said()))

        wait_until(is_there, SECONDS_TO_END)

    def wait_for_the_end(self):
        statuses = [job.wait(SECONDS_TO_END) for job in self.jobs]
        for node in self.nodes:
            node.signal_all(signal.SIGKILL)
        return statuses

    def outcome(self, name):
        assert self.wait_for_the_end() == [0, 0], self.said()
        assert "no longer exact" not in self.said() and "Finished at" in self.said()
        weights = "checkpoint.ckpt" if "lenet" in str(self.program[0]) else "checkpoint/metrics.jsonl"
        content = self.ask(f"get_object(Bucket='runs', Key='{name}/{weights}')['Body'].read()")
        assert content
        return content, re.findall("ended with .*", self.said())[-1:]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_run_ends_identical_whatever_happens_to_a_node(tmp_path, program):
    with network(3) as nodes:
        cluster = Cluster(tmp_path, nodes, PROGRAMS[program])
        first, second, server = nodes
        cluster.start("straight")
        expected = cluster.outcome("straight")

        cluster.start("broken")
        cluster.train_to(3)
        second.signal_all(signal.SIGSTOP)
        time.sleep(15)
        second.signal_all(signal.SIGCONT)
        cluster.train_to(6)
        with first.cut_off_from(server), second.cut_off_from(server):
            time.sleep(8)
        second.signal_all(signal.SIGKILL)
        assert "Finished at" not in cluster.said() and cluster.wait_for_the_end()[1]

        cluster.start("broken")
        wait_until(lambda: "  loss " in cluster.said().partition("Continuing")[2], SECONDS_TO_END)
        with second.cut_off_from(first):
            cluster.wait_for_the_end()
        assert "Continuing" in cluster.said() and "Finished at" not in cluster.said()

        cluster.start("broken")
        assert cluster.outcome("broken") == expected
