"""Machines with networks of their own, joined by a switch. None of them can reach this machine's network."""

import os
import secrets
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest

needs_root = pytest.mark.skipif(
    bool(os.geteuid()) or not shutil.which("ip"), reason="it needs root and iproute2"
)


class Node:
    def __init__(self, name, address):
        self.name, self.address = name, address

    def command(self, *words):
        return ["nsenter", f"--net=/run/netns/{self.name}", *map(str, words)]  # Slurm needs /sys as it is

    def ip(self, words):
        subprocess.check_call(["ip", "-n", self.name, *words.split()])

    def signal_all(self, number):
        for pid in subprocess.check_output(["ip", "netns", "pids", self.name]).split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), number)

    @contextmanager
    def cut_off_from(self, other):
        """The other's packets get no answer, and no refusal either."""
        self.ip(f"neighbour replace {other.address} lladdr 02:00:00:00:00:99 dev eth0 nud permanent")
        yield
        self.ip(f"neighbour delete {other.address} dev eth0")


@contextmanager
def network(count):
    prefix = f"test-{secrets.token_hex(3)}"
    switch, *nodes = (Node(f"{prefix}-{number}", f"10.77.0.{number}") for number in range(count + 1))
    with ExitStack() as cleanup:
        for node in (switch, *nodes):
            subprocess.check_call(["ip", "netns", "add", node.name])
            cleanup.callback(subprocess.call, ["ip", "netns", "delete", node.name])
            cleanup.callback(node.signal_all, signal.SIGKILL)
            node.ip("link set lo up")
        switch.ip("link add bridge0 up type bridge")
        for number, node in enumerate(nodes):
            switch.ip(f"link add port{number} up master bridge0 type veth peer name eth0 netns {node.name}")
            node.ip(f"address add {node.address}/24 dev eth0")
            node.ip("link set eth0 up")
        yield nodes
