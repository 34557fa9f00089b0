"""Run scripts as a user does, and read what they leave."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from common.checkpoint.command import Command
from common.checkpoint.parts import Identity
from common.checkpoint.record import Record
from common.storage import FolderStore
from tools.compare import outcome
from tools.kills import Trial

ROOT = Path(__file__).parents[2]
TOY = ROOT / "tests/programs/toy.py"
DOUBLES = ROOT / "tests/doubles"


def empty_record(**command):
    return Record(Identity(Command("", "", {}, "", overwrite=False, **command)))


def real_data(name):
    folder = Path(os.environ.get("RESUMABLE_TRAINING_DATA", ROOT.parent / "shared" / "data"), name)
    if not folder.is_dir():
        pytest.skip(f"the {name} data set is not in {folder.parent}; see docs/internals/development.md")
    return folder


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(is_so, seconds=90):
    deadline = time.monotonic() + seconds
    while not is_so():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def runs(*words, status=0, cwd=ROOT, python=()):
    """All that `training-runs` printed. It must end with this status."""
    command = [sys.executable, *python, "-m", "tools.runs", *map(str, words)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[:1]])}
    done = subprocess.run(
        command, cwd=cwd, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert done.returncode == status and "Traceback" not in done.stdout, done.stdout
    return done.stdout


def snapshot(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("[!.]*") if p.is_file()}


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


class Machine:
    """A working folder whose `local` disk can be wiped, and a `store` folder that outlives it."""

    def __init__(self, folder, script=TOY, flags=()):
        self.folder, self.script, self.flags = folder, script, list(flags)
        self.local, self.store = folder / "local", folder / "store"
        self.places = ["--output_dir", self.local, "--train_url", self.store]
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self.env = {"PYTHONPATH": paths, "RESUMABLE_TRAINING_CACHE": str(folder / "cache")}
        self.launcher = [sys.executable]
        folder.mkdir(parents=True, exist_ok=True)

    def command(self, *flags):
        return [str(word) for word in (*self.launcher, self.script, *self.places, *self.flags, *flags)]

    def start(self, *flags, env=(), **options):
        options = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "start_new_session": True,
            **options,
        }
        return subprocess.Popen(
            self.command(*flags), cwd=self.folder, env=os.environ | self.env | dict(env), text=True, **options
        )

    def run(self, *flags, status=0, **options):
        """All that the command printed. It must end with this status, and with no traceback."""
        return self.end(self.start(*flags, **options), status)

    def end(self, process, status=0):
        try:
            output = process.communicate(timeout=600)[0]
        finally:
            process.kill()
        assert process.returncode == status, output
        assert "Traceback" not in output, output
        return output

    def trial(self, store=None, disks=None, flags=lambda start: ()):
        return Trial(
            lambda start: self.command(*flags(start)),
            disks or [self.local],
            store or FolderStore(self.store),
            env=os.environ | self.env,
            cwd=self.folder,
            timeout=600,
        )

    def other_disk(self, name):
        """Another machine, with the same destination and command."""
        other = Machine(self.folder / name, self.script, self.flags)
        other.store, other.places[-1] = self.store, self.places[-1]
        other.env = self.env | other.env | {"PYTHONPATH": self.env["PYTHONPATH"]}
        return other

    def make_odd(self, **conditions):
        """See tests/harness/odd_machine.py."""
        self.launcher.append(ROOT / "tests/harness/odd_machine.py")
        self.env |= {name: json.dumps(value) for name, value in conditions.items()}

    def wipe(self):
        shutil.rmtree(self.local, ignore_errors=True)

    def checkpoints(self, name="checkpoint", root=None):
        return sorted(((root or self.store) / name / "checkpoints").iterdir())

    def result(self, name="checkpoint"):
        return json.loads((self.store / name / "result.json").read_text())

    def rows(self, name="checkpoint"):
        return [json.loads(line) for line in (self.store / name / "metrics.jsonl").read_text().splitlines()]

    def outcome(self, name="checkpoint"):
        """The digests of the last checkpoint's files, and the metrics: equal only for identical runs."""
        return outcome(Trial(list, [], FolderStore(self.store), name).newest())


def assert_survives_kills(trial, expected, kills=3, seed=0):
    """Kill and wipe; then the end must be `expected`, and each start must have kept the progress."""
    trial.kill_repeatedly(kills, expected[1][-1]["step"], seed)
    assert outcome(trial.finish()) == expected
    resumed = [kill for kill in trial.kills if kill.resumed_step is not None]
    assert resumed, "no kill landed before the end"
    # A request that was on its way at the kill may still land, and keep one checkpoint more.
    assert all(kill.resumed_step >= kill.kept_step > 0 for kill in resumed), trial.kills


def start_fork_server(*modules):
    command, pipe = [sys.executable, "-m", "tests.harness.fork_server", *modules], subprocess.PIPE
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdin=pipe, stdout=pipe, text=True)


class ForkedMachine(Machine):
    """A machine whose jobs start as forks of tests/harness/fork_server.py."""

    def __init__(self, server, folder, script, flags=()):
        super().__init__(folder, script, flags)
        self.server = server

    def run(self, *flags, status=0, env=()):
        said = self.folder / "said"
        start = {"argv": self.command(*flags)[1:], "env": self.env | dict(env), "cwd": str(self.folder)}
        print(json.dumps({**start, "output": str(said)}), file=self.server.stdin, flush=True)
        ending, output = int(self.server.stdout.readline()), said.read_text()
        assert ending == status and "Traceback" not in output, output
        return output


def stop_in_both_ways(machine, terminate_at=3, die_at=17):
    """A SIGTERM, then a SIGKILL, then the rest, each on an empty disk. Returns all that was printed."""
    said = machine.run(env={"TERMINATE_AT": str(terminate_at)}, status=143)
    machine.wipe()
    said += machine.run("--save_every_steps", 5, env={"DIE_AT": str(die_at)}, status=-9)
    machine.wipe()
    return said + machine.run()


def assert_resumes_exactly(straight, broken, **steps):
    said = straight.run() + stop_in_both_ways(broken, **steps)
    assert broken.outcome() == straight.outcome() and "warning:" not in said, said
    assert broken.result()["exact"] and broken.result()["resumes"] == {"checked": 2, "unchecked": 0}, said
    assert said.count("matched the losses and the state") == 2, said
