"""Start two ranks on loopback, each with a local folder of its own, as two nodes would have."""

import sys
from pathlib import Path

from tests.harness.support import ROOT, free_port

BIN = Path(sys.executable).parent
# Appends the rank to --output_dir, then becomes the script.
OWN_FOLDER = ROOT / "tests" / "harness" / "own_folder.py"


def with_two_ranks(machine, launcher):
    """Returns the ranks' local folders."""
    plain = machine.command
    machine.launcher = [OWN_FOLDER]
    machine.env |= {"GLOO_SOCKET_IFNAME": "lo", "PATH": f"{BIN}:/usr/bin:/bin"}

    def command(*flags):
        if launcher == "msrun":
            words = "--worker_num=2 --local_worker_num=2 --join=True --master_addr=127.0.0.1"
            words += f" --master_port={free_port()}"
        elif launcher == "mpirun":
            options = f"-n 2 --allow-run-as-root --oversubscribe --bind-to none -x MASTER_PORT={free_port()}"
            options += " --mca oob_tcp_if_include lo --mca btl self"
            return ["mpirun", *options.split(), sys.executable, *plain(*flags)]
        else:
            words = f"--nproc-per-node=2 --master-addr=127.0.0.1 --local-addr=127.0.0.1 --master-port={free_port()}"
        return [str(BIN / launcher), *words.split(), *plain(*flags)]

    machine.command = command
    return [machine.local / "0", machine.local / "1"]


def run_two(toy, first=(), second=(), status=0):
    group = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    ranks = [
        toy.start(*flags, env={**group, "RANK": str(rank)}) for rank, flags in enumerate((first, second))
    ]
    return [toy.end(rank, status) for rank in ranks]


def ending_of(said):
    """Of tests/programs/launched.py, which must have stayed exact."""
    line = said.rpartition("ended with ")[2].splitlines()[0]
    assert line.endswith("and exact"), said
    return line
