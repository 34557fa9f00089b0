"""Check a platform before the first real job. Use this file as a job's boot file, with no flags.

It says what it found, and tries the destination. Then it trains a few steps in mixed precision on all of the
job's ranks, with one overflow and one kill. Each line is a pass, a note, or a failure with its fix. The report
is left in the job's output. Run it twice, to learn whether a job finds the results of the one before.
Exit status: 1 if any line is a failure, else 0.
"""

from __future__ import annotations

import sys
from pathlib import Path

# A platform starts this file by its path, so the project's folder is not on Python's path yet.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from common import files, platforms
from common.args import parse
from common.errors import JobError
from common.redaction import safe_error_text
from common.run.check import environment
from common.run.machine.launch import (
    LOOPBACK,
    PER_DEVICE,
    PER_NODE,
    Launch,
    check_device,
    devices_on_node,
    find_launch,
    given_accelerator,
)
from common.run.machine.places import Places
from common.run.machine.ranks import Group, join
from common.run.state import State
from common.settings import Settings, setting

# Neither ends in .txt, which Qizhi leaves out when it copies a job's output.
REPORT = "platform-report.log"
MARK = "platform-check/left/mark.json"  # in a subfolder, as a checkpoint is
PROBE = Path(__file__).with_name("platform_probe.py")
FRAMEWORKS = ("mindspore", "torch", "tensorflow")
# The probe has places and a meeting point of its own, so it must not see the platform's or a launcher's.
NOT_FOR_THE_PROBE = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)$|RANK_(ID|SIZE)$|MS_(ROLE|WORKER|SCHED|NODE)|OMPI_|PMIX_|TORCHELASTIC_|"
    r"MA_NUM_|VC_|DATA_DOWNLOAD_METHOD$|MA_JOB_DIR$"
)
PROBE_SECONDS = 900
UPLOAD_MB = 16
HOW_TO_REUSE = {
    platforms.QIZHI: 'with "reuse last result" (复用上次结果)',
    platforms.MODELARTS: "with the same output path and Predownload set to Yes",
    "": "with the same --train_url",
}


@dataclass
class CheckConfig(Settings):
    framework: Literal["auto", "mindspore", "torch", "tensorflow"] = setting(
        "auto", "The framework to try. With auto, it is the first of these that is installed.", "local"
    )


class Note(str):
    """A finding that is neither a pass nor a failure."""


class Report:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.has_failed = False
        self.is_quiet = False  # on the other ranks, except for a failure

    def check(self, title: str, work: Callable[[], str]) -> bool:
        """`work` returns what it found, or raises an error that says how to fix it."""
        try:
            text = work()
            verdict = "NOTE" if isinstance(text, Note) else "PASS"
        except (JobError, OSError) as error:
            text, verdict, self.has_failed = str(error), "FAIL", True
        self.lines.append(f"{verdict}  {title}: {safe_error_text(text)}")
        if verdict == "FAIL" or not self.is_quiet:
            print(self.lines[-1], flush=True)
        return verdict != "FAIL"


class PlatformCheck:
    def __init__(self, cfg: CheckConfig) -> None:
        self.cfg, self.report = cfg, Report()
        self.launch, self.group = Launch(), Group()

    def run(self) -> bool:
        check = self.report.check
        has_ranks = check("ranks", self.meet_ranks)
        check("machine", self.describe_machine)
        if has_ranks and check("platform", self.find_places):
            if self.group.from_rank_0(self.check_places) and check("frameworks", self.choose_framework):
                self.check_training()
            # The ranks wait, or their launcher would end rank 0 before it has uploaded.
            check("report", lambda: str(self.group.from_rank_0(self.leave_report)))
        if self.group.network:
            self.group.network.close()
        return not self.report.has_failed

    def check_places(self) -> bool:
        check = self.report.check
        if self.places.platform == platforms.QIZHI:
            check("c2net", self.describe_c2net)
        check("data", self.find_data)
        if is_reachable := check("destination", self.try_destination):
            check("upload", self.time_upload)
            check("earlier job", self.look_for_mark)
        return is_reachable

    def check_training(self) -> None:
        check = self.report.check
        if check("training", self.train) and not self.group.rank:
            check("devices", self.judge_devices)
            check("overflow", self.judge_overflow)
            check("weights", self.judge_weights)
            check("kill and resume", self.judge_resume)

    # ---- The machine and the places ----

    def describe_machine(self) -> str:
        found = environment.describe(State(), ranks=1)
        return (
            f"Python {platform.python_version()}, NumPy {found['numpy']}, {found['processor']}, "
            f"{found['cores']} cores, GPU or Ascend NPU: {given_accelerator() or 'none'}"
        )

    def meet_ranks(self) -> str:
        self.launch = find_launch(self.cfg)
        if os.environ.get("MS_ROLE") == "MS_SCHED":
            sys.exit(0)  # msrun's scheduler is no rank
        self.group = join(self.launch, self.cfg)
        self.report.is_quiet = self.group.rank > 0
        hosts = [self.group.share(platform.node(), rank) for rank in range(self.group.size)]
        return (
            f"{len(hosts)} on {', '.join(dict.fromkeys(hosts))}; launcher: {self.launch.launcher or 'none'}"
        )

    def find_places(self) -> str:
        self.places = Places(self.cfg, Path(__file__), self.group)
        self.places.settle(self.cfg, {})
        return f"{self.places.platform or 'none'}; local folder {self.places.local.url}"

    def describe_c2net(self) -> str:
        try:
            return f"version {importlib.metadata.version('c2net')}, {os.environ['DATA_DOWNLOAD_METHOD']}"
        except importlib.metadata.PackageNotFoundError:
            return Note("it is not installed, so a job fetches and unpacks its inputs by itself")

    def find_data(self) -> str:
        return self.cfg.data_url or "none is selected, which a training job needs"

    def try_destination(self) -> str:
        self.places.check_reachable()
        store, folder = self.places.stores[-1], _new_folder()
        key, content = f"{folder}/file", secrets.token_bytes(files.MB)
        try:
            store.write(key, content)
            is_listed, is_same = key in store.list(folder), store.read(key) == content
            store.delete(key)
        except JobError as error:
            raise JobError(f"{error}: let this job write, list, read and delete there.") from None
        if not (is_listed and is_same) or store.stat(key):
            raise JobError(f"{store.url} does not show a change at once: give --train_url another place.")
        return f"wrote, listed, read and deleted a file at {store.url}"

    def time_upload(self) -> str:
        store, key = self.places.stores[-1], f"{_new_folder()}/file"
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "file")
            source.write_bytes(secrets.token_bytes(UPLOAD_MB * files.MB))
            began = time.monotonic()
            store.put(source, key)
            seconds = time.monotonic() - began
        store.delete(key)
        speed = f"{UPLOAD_MB} MB in {seconds:.2f} s, which is {UPLOAD_MB / seconds:.1f} MB/s"
        if self.places.is_synced:
            return Note(f"{speed}, but only into the job's folder. The platform takes it from there")
        return speed

    def look_for_mark(self) -> str:
        store = self.places.stores[-1]
        left = store.read(MARK) if store.stat(MARK) else None
        store.write(MARK, json.dumps(time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())).encode())
        if left is None:
            return Note(
                f"nothing of one is here. Run this check again {HOW_TO_REUSE[self.places.platform]}. "
                "If you just did, a new job will not find its checkpoints: give --train_url a place that lasts"
            )
        try:
            return f"found what a check left on {json.loads(left)}, so a new job will find its checkpoints"
        except ValueError:
            raise JobError(
                f"{store.url}/{MARK} has arrived damaged: give --train_url another place."
            ) from None

    def leave_report(self) -> str:
        for store in self.places.stores:
            store.write(REPORT, "\n".join([*self.report.lines, ""]).encode(errors="replace"))
        return f"{self.places.stores[-1].url}/{REPORT}"

    # ---- Training ----

    def choose_framework(self) -> str:
        installed = [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
        if not (allowed := [name for name in installed if self.cfg.framework in ("auto", name)]):
            wanted = (
                "MindSpore, PyTorch or TensorFlow" if self.cfg.framework == "auto" else self.cfg.framework
            )
            raise JobError(f"it is not installed: choose an image with {wanted}.")
        self.framework = allowed[0]
        return f"{', '.join(installed)}; trying {self.framework}"

    def train(self) -> str:
        """Unbroken, and then with a kill and an empty disk. Every rank must call this."""
        store, folder = self.places.stores[-1], _new_folder()
        destination = self.group.share(f"{store.url}/{folder}")
        try:
            self.unbroken = self._probe(destination, "unbroken")
            self._probe(destination, "killed", is_killed=True)
            self.resumed = self._probe(destination, "killed")
        finally:
            with suppress(JobError):
                for key in store.list(folder):
                    store.delete(key)
        found = self.unbroken["environment"]
        precision = "mixed precision" if self.unbroken["has_loss_scale"] else "float32"
        return f"{self.framework} {found[self.framework]} on {found['device']}, in {precision}"

    def judge_devices(self) -> str:
        found = self.unbroken["environment"]
        check_device(found["device"], self.cfg)  # the probe cannot tell that it is on a platform
        if idle := self.unbroken["idle"]:
            return Note(idle)
        if found["device"] == "CPU":
            return Note("the steps ran on the CPU, so no accelerator was tried")
        return "none is idle"

    def judge_overflow(self) -> str:
        if not self.unbroken["has_loss_scale"]:
            return Note(f"not tried, since this {self.framework} has no loss scale on a CPU")
        last_rank = self.unbroken["environment"]["ranks"] - 1
        if (skipped := self.unbroken["skipped_steps"]) != 1:
            raise JobError(
                f"one step overflowed on rank {last_rank}, but {skipped} were skipped: "
                "train with --mix_precision false."
            )
        return f"one step overflowed on rank {last_rank}, and was skipped"

    def judge_weights(self) -> str:
        weights = self.unbroken["weights"]
        if others := [str(rank) for rank, own in enumerate(weights) if own != weights[0]]:
            raise JobError(
                f"those of rank {', '.join(others)} differ from those of rank 0: "
                "train with --mix_precision false, or on one device."
            )
        if len(weights) == 1:
            return Note("the job has one rank, so there is no other to compare with")
        return f"all {len(weights)} ranks ended with the same"

    def judge_resume(self) -> str:
        resumed = self.resumed
        if not resumed["has_resumed"]:
            raise JobError(f"no checkpoint came back from {self.places.stores[-1].url}: check --train_url.")
        is_same = all(resumed[key] == self.unbroken[key] for key in ("weights", "history", "skipped_steps"))
        if resumed["inexact"] or not is_same:
            raise JobError(
                f"the resumed run differs ({resumed['inexact'] or 'in its last bits'}), even with "
                "--deterministic. Runs still resume, but not bit for bit: try a newer version of the framework."
            )
        return "ended identical after a kill and an empty disk"

    def _probe(self, destination: str, name: str, is_killed: bool = False) -> dict[str, Any]:
        """Start this rank's probe on an empty disk, and return what it found."""
        variables = self._variables_for_probe()
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as errors:
            facts = Path(folder, "facts.json")
            task = {"framework": self.framework, "is_killed": is_killed, "facts": str(facts)}
            flags = [f"--output_dir={folder}/disk", f"--train_url={destination}", f"--ckpt_save_name={name}"]
            process = subprocess.Popen(
                [sys.executable, str(PROBE), *flags, f"--device_target={self.cfg.device_target}"],
                env={**variables, "PROBE": json.dumps(task)},
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )

            def wait() -> dict[str, Any]:
                try:
                    status = process.wait(PROBE_SECONDS)
                except subprocess.TimeoutExpired:
                    raise JobError(
                        f"{self.framework} did not finish a few steps: choose another image."
                    ) from None
                if facts.exists() and (is_killed or not status):
                    return dict(json.loads(facts.read_text()))
                errors.seek(0)
                raise JobError(
                    f"{self.framework} cannot train here ({_reason(errors.read())}): "
                    "choose another image, or fix that error."
                )

            try:
                return self.group.together(wait)
            finally:  # another rank's probe may have failed, and this one would wait for it
                process.terminate()

    def _variables_for_probe(self) -> dict[str, str]:
        """The probes meet as a platform's processes do, since a launcher's own meeting point serves only once."""
        launch = self.launch
        variables = {key: value for key, value in os.environ.items() if not NOT_FOR_THE_PROBE.match(key)}
        own: dict[str, object] = {"MASTER_ADDR": launch.host, "MASTER_PORT": self.group.share(_free_port())}
        if launch.launcher in ("", PER_NODE):
            own |= {"VC_TASK_INDEX": launch.rank, "MA_NUM_HOSTS": launch.size}
            own |= {"MA_NUM_GPUS": devices_on_node(self.cfg)}
        else:
            own |= {"RANK_ID": launch.rank, "RANK_SIZE": launch.size, "DEVICE_ID": launch.device_id}
            own |= {"ASCEND_DEVICE_ID": launch.device_id} if "ASCEND_DEVICE_ID" in variables else {}
        if launch.launcher != PER_DEVICE:
            variables.pop("RANK_TABLE_FILE", None)
        return variables | {key: str(value) for key, value in own.items()}


def _new_folder() -> str:
    return f"platform-check-{secrets.token_hex(4)}"


def _free_port() -> int:
    with socket.socket() as unused:
        unused.bind((LOOPBACK, 0))
        return int(unused.getsockname()[1])


def _reason(output: bytes) -> str:
    """The first line that names an error, since a launcher adds its own summary after it."""
    lines = output.decode(errors="replace").strip().splitlines() or ["no message"]
    return next((line for line in lines if re.search(r"(^error|Error): ", line)), lines[-1])


def main(argv: Sequence[str] | None = None) -> None:
    sys.exit(0 if PlatformCheck(parse(CheckConfig, argv, __doc__)).run() else 1)


if __name__ == "__main__":
    main()
