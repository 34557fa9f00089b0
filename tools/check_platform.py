"""Check a platform before the first real job. Use this file as a job's boot file, with no flags.

It says what it found, tries the destination, and kills and resumes a few steps on the device. Each line is a
pass, or a failure with its fix. The report is left in the job's output. Exit status: 0 if all passed, else 1.
"""

from __future__ import annotations

import sys
from pathlib import Path

# A platform starts this file by its path, so the project's folder is not on Python's path yet.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import importlib.util
import json
import os
import platform
import re
import secrets
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from common import files
from common.args import parse
from common.checkpoint.manifest import Manifest
from common.checkpoint.stored import StoredRun
from common.errors import JobError
from common.redaction import safe_error_text
from common.run.machine import environment
from common.run.machine.launch import Launch, find_launch, given_accelerator
from common.run.machine.places import Places
from common.run.machine.ranks import Group, join
from common.run.state import State
from common.settings import Settings
from common.storage import open_store

REPORT = "platform-report.log"  # not .txt, which Qizhi leaves out when it copies a job's output
PROBE = Path(__file__).with_name("platform_probe.py")
FRAMEWORKS = ("mindspore", "torch", "tensorflow")
# The probe is one process with places of its own, so it must not see the platform's or a launcher's.
NOT_FOR_THE_PROBE = re.compile(
    r"RANK(_ID|_SIZE|_TABLE_FILE)?$|WORLD_SIZE$|MS_(ROLE|WORKER|SCHED|NODE)|OMPI_|PMIX_|MA_NUM_|VC_|"
    r"DATA_DOWNLOAD_METHOD$|MA_JOB_DIR$"
)
PROBE_SECONDS = 900


class Report:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.has_failed = False

    def check(self, title: str, work: Callable[[], str]) -> bool:
        """`work` returns what it found, or raises an error that says how to fix it."""
        try:
            text, is_passed = work(), True
        except (JobError, OSError) as error:
            text, is_passed = str(error), False
        self.has_failed |= not is_passed
        self.lines.append(f"{'PASS' if is_passed else 'FAIL'}  {title}: {safe_error_text(text)}")
        print(self.lines[-1], flush=True)
        return is_passed


class PlatformCheck:
    def __init__(self, cfg: Settings) -> None:
        self.cfg, self.report = cfg, Report()
        self.launch, self.group = Launch(), Group()

    def run(self) -> bool:
        check = self.report.check
        check("machine", self.describe_machine)
        has_places = check("ranks", self.meet_ranks) and check("platform", self.find_places)
        if self.group.network:
            self.group.network.close()
        if not has_places or self.launch.rank:
            return not self.report.has_failed
        check("data", self.find_data)
        is_reachable = check("destination", self.try_destination)
        frameworks = [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
        if check("frameworks", lambda: self.choose(frameworks)) and is_reachable:
            check("kill and resume", lambda: self.kill_and_resume(frameworks[0]))
        check("report", self.leave_report)
        return not self.report.has_failed

    def describe_machine(self) -> str:
        found = environment.describe(State(), ranks=1)
        return (
            f"Python {platform.python_version()}, NumPy {found['numpy']}, {found['processor']}, "
            f"{found['cores']} cores, accelerator: {given_accelerator() or 'none'}"
        )

    def meet_ranks(self) -> str:
        self.launch = find_launch(self.cfg)
        if os.environ.get("MS_ROLE") == "MS_SCHED":
            sys.exit(0)  # msrun's scheduler is no rank
        self.group = join(self.launch, self.cfg)
        hosts = [self.group.share(platform.node(), rank) for rank in range(self.group.size)]
        return (
            f"{len(hosts)} on {', '.join(dict.fromkeys(hosts))}; launcher: {self.launch.launcher or 'none'}"
        )

    def find_places(self) -> str:
        self.places = Places(self.cfg, Path(__file__), self.group)
        self.places.settle(self.cfg, {})
        return f"{self.places.platform or 'none'}; local folder {self.places.local.url}"

    def find_data(self) -> str:
        return self.cfg.data_url or "none is selected, which a training job needs"

    def try_destination(self) -> str:
        self.places.check_reachable()
        store, folder = self.places.stores[-1], f"platform-check-{secrets.token_hex(4)}"
        key, content, began = f"{folder}/file", secrets.token_bytes(files.MB), time.monotonic()
        try:
            store.write(key, content)
            is_listed, is_same = key in store.list(folder), store.read(key) == content
            store.delete(key)
        except JobError as error:
            raise JobError(f"{error}: let this job write, list, read and delete there.") from None
        if not (is_listed and is_same) or store.stat(key):
            raise JobError(f"{store.url} does not show a change at once: give --train_url another place.")
        synced = "; the platform copies this folder away" if self.places.is_synced else ""
        return (
            f"wrote, listed, read and deleted 1 MB at {store.url} in {time.monotonic() - began:.1f} s{synced}"
        )

    def choose(self, frameworks: Sequence[str]) -> str:
        if not frameworks:
            raise JobError("none is installed: choose an image with MindSpore, PyTorch or TensorFlow.")
        return f"{', '.join(frameworks)}; trying {frameworks[0]}"

    def kill_and_resume(self, framework: str) -> str:
        store, folder = self.places.stores[-1], f"platform-check-{secrets.token_hex(4)}"
        destination = f"{store.url}/{folder}"
        try:
            unbroken = self._probe(framework, destination, "unbroken")
            self._probe(framework, destination, "killed", is_killed=True)
            resumed = self._probe(framework, destination, "killed")
        finally:
            with suppress(JobError):
                for key in store.list(folder):
                    store.delete(key)
        found = resumed.record.environment
        device = found["device"]
        if device == "CPU" and given_accelerator() and self.cfg.device_target != "CPU":
            raise JobError(
                f"{framework} runs on the CPU: choose an image that supports {given_accelerator()}."
            )
        if resumed.record.inexact or resumed.record.history != unbroken.record.history:
            raise JobError(
                f"on {device}, the resumed run differs ({resumed.record.inexact or 'in its last bits'}), even with "
                "--deterministic. Runs still resume, but not bit for bit: try a newer version of the framework."
            )
        return f"{framework} {found[framework]} on {device} ended identical after a kill and an empty disk"

    def leave_report(self) -> str:
        for store in self.places.stores:
            store.write(REPORT, "\n".join([*self.report.lines, ""]).encode(errors="replace"))
        return f"{self.places.stores[-1].url}/{REPORT}"

    def _probe(self, framework: str, destination: str, name: str, is_killed: bool = False) -> Manifest:
        """Start the probe on an empty disk, and return its newest checkpoint."""
        variables = {key: value for key, value in os.environ.items() if not NOT_FOR_THE_PROBE.match(key)}
        variables["PROBE"] = json.dumps({"framework": framework, "is_killed": is_killed})
        with tempfile.TemporaryDirectory() as disk:
            flags = [f"--output_dir={disk}", f"--train_url={destination}", f"--ckpt_save_name={name}"]
            command = [sys.executable, str(PROBE), *flags, f"--device_target={self.cfg.device_target}"]
            try:
                done = subprocess.run(command, env=variables, capture_output=True, timeout=PROBE_SECONDS)
            except subprocess.TimeoutExpired:
                raise JobError(f"{framework} did not finish a few steps: choose another image.") from None
        if done.returncode != (-9 if is_killed else 0):
            last_line = ["no message", *done.stderr.decode(errors="replace").strip().splitlines()][-1]
            raise JobError(
                f"{framework} cannot train here ({last_line}): choose another image, or fix that error."
            )
        place = StoredRun(open_store(destination), name).scan()
        if not (complete := place.all_complete()):
            raise JobError(f"no checkpoint reached {destination}: check --train_url.")
        return place.with_history(complete[0])


def main(argv: Sequence[str] | None = None) -> None:
    sys.exit(0 if PlatformCheck(parse(Settings, argv, __doc__)).run() else 1)


if __name__ == "__main__":
    main()
