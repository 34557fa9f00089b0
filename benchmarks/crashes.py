"""Kill every script at random, with other faults mixed in: python -m benchmarks.crashes --store s3

--small_disk names an empty file system of about 3 GB, such as a tmpfs, that this may fill up.
"""

from __future__ import annotations

import argparse
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.measure import ROOT
from benchmarks.seaweed import seaweed
from common.checkpoint.manifest import MANIFEST, Manifest
from common.errors import JobError, StoreError
from common.storage import FolderStore, downloaded, open_store
from tools.compare import outcome
from tools.kills import MOMENTS, Trial, kill_tree

# Each script on its sample, small enough for a start to take seconds.
TOY = "tests/programs/toy.py"
RECIPES = {
    TOY: "--epoch_size 60 --save_every_steps 7 --pause 0.02",
    "train_lenet_ms.py": "--epoch_size 24 --steps_per_call 1 --save_every_steps 25",
    "train_keras.py": "--epoch_size 24 --batch_size 4 --patience 8 --image_size 32 --save_every_steps 25",
    "train_torch_seg.py": "--epoch_size 4 --batch_size 4 --decoder_channels 16,16 --cutmix 0.5 --num_workers 1 "
    "--save_every_steps 3",
    "train_dbnet_ms.py": "--epoch_size 4 --inner_channels 16 --crop_size 64 --eval_size 64,96 --eval_every 1 "
    "--context_mode pynative --save_every_steps 3",
}
FAULTS = ("", "", "flipped bit", "cut file", "full disk", "outage", "early", "frozen", "old disk")
OUTAGE_SECONDS = 6
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), "1")


class Run:
    """One run of one script, from its first start to its end."""

    def __init__(self, script: str, disk: Path, destination: str, chance: random.Random) -> None:
        flags = [*RECIPES[script].split(), "--store_timeout_seconds=2", f"--train_url={destination}"]
        self.command = [sys.executable, str(ROOT / script), *flags]
        env = os.environ | ONE_THREAD | {"RESUMABLE_TRAINING_CACHE": str(disk / "cache")}
        env["PYTHONPATH"] = str(ROOT)
        self.trial = Trial(
            lambda _: [*self.command, f"--output_dir={disk}/output"],
            [disk / "output", disk / "cache"],
            open_store(destination),
            env=env,
            wipe=self._put_aside,
        )
        self.disk, self.chance = disk, chance
        self.linger = 0.2 if script == TOY else 1.0
        self.safe_step = 0  # no start may begin before this
        self.counts: Counter[str] = Counter()
        self.frozen: psutil.Popen | None = None

    def kill(self, start_up_seconds: float, server: psutil.Process | None, can_fill: bool) -> bool:
        """One start that ends badly. False if it finished instead."""
        trial, chance = self.trial, self.chance
        fault = chance.choice(FAULTS)
        if fault == "frozen":
            self._thaw()
            self._start_and_freeze()
        elif fault == "old disk":
            self._bring_back_old_disk()
        if fault == "full disk" and can_fill:
            return self._fill_disk()
        step, moment, trial.linger = trial.kept_step + 1, chance.choice(MOMENTS), self.linger
        if fault == "outage" and server:
            outage = threading.Timer(chance.uniform(0.5, 1) * start_up_seconds, self._pause, [server])
            outage.start()
        if fault == "early" or (fault == "outage" and server):  # by the clock alone
            step, moment, trial.linger = 0, "any moment", 1.5 * start_up_seconds
        try:
            is_killed = trial.kill_after(step, moment, chance)
        except JobError:
            if not (fault == "outage" and "error: cannot" in trial.output):
                raise
            self._check_start()  # a job that cannot reach its store at the start must fail, and does
            return True
        finally:
            if fault == "outage" and server:
                outage.join()
        self._check_start()
        if is_killed:
            self.counts["SIGKILL"] += 1
            assert trial.kept_step >= self.safe_step, f"the destination went back:\n{trial.output}"
            self.safe_step = trial.kept_step
            if fault in ("flipped bit", "cut file"):
                self._damage(fault)
            elif chance.random() < 0.3:
                self._thaw()
        return is_killed

    def finish(self) -> Manifest:
        """Run to the end. Then the last frozen job thaws, and the oldest disk comes back."""
        self._run_to_end()
        results = self._results()
        self._thaw()
        if self._bring_back_old_disk():
            self._run_to_end()
        assert self._results() == results, f"a finished run was changed:\n{self.trial.output}"
        last = self.trial.newest()
        assert last and last.record.finished and not last.record.exactness.inexact
        return last

    def _run_to_end(self) -> None:
        self.trial.finish()
        self._check_start()

    def _results(self) -> list[str]:
        store = self.trial.store
        keys = [key for key in store.list() if re.search(r"^checkpoint\.|best\.|result\.json|metrics", key)]
        return [store.digest(key) for key in sorted(keys) if "/checkpoints/" not in key]

    def _check_start(self) -> None:
        step, said = self.trial.started_at, self.trial.output
        assert step is None or step >= self.safe_step, f"it began at {step}, not {self.safe_step}:\n{said}"
        self._check_output(said)

    def _check_output(self, said: str) -> None:
        assert not re.search("Traceback|no longer exact|no progress", said), said
        self.counts["resumes checked"] += "Resume checked" in said

    def _put_aside(self, folder: Path) -> None:
        """Wipe the machine, but now and then keep its disk, to bring it back much later."""
        old = self.disk / "old"
        if folder.name == "output" and folder.exists() and not old.exists():
            folder.rename(old)
        shutil.rmtree(folder, ignore_errors=True)

    def _bring_back_old_disk(self) -> bool:
        if not (self.disk / "old").exists():
            return False
        shutil.rmtree(self.disk / "output", ignore_errors=True)
        (self.disk / "old").rename(self.disk / "output")
        self.counts["old disk"] += 1
        return True

    def _start_and_freeze(self) -> None:
        """A job on another machine, which stops responding. The platform then starts the next."""
        shutil.rmtree(self.disk / "frozen", ignore_errors=True)
        env = {**(self.trial.env or {}), "RESUMABLE_TRAINING_CACHE": str(self.disk / "frozen/cache")}
        command = [*self.command, f"--output_dir={self.disk}/frozen/output"]
        job = psutil.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        while job.poll() is None:
            with suppress(StoreError):
                if self.trial.holds(self.trial.kept_step + 1):
                    break
            time.sleep(0.02)
        time.sleep(self.chance.uniform(0, self.linger))
        with suppress(psutil.Error):
            job.suspend()
        self.frozen = job
        self.counts["frozen"] += 1

    def _thaw(self) -> None:
        """The frozen job must stop by itself, unless no later job got as far as claiming the run."""
        if not (job := self.frozen):
            return
        self.frozen = None
        is_replaced = self.trial.jobs()[0].pid != job.pid
        with suppress(psutil.Error):
            job.resume()
        if not is_replaced:
            kill_tree(job)
        said = job.communicate(timeout=600)[0]
        self._check_output(said)
        assert not is_replaced or "has taken over" in said or "Finished" in said, said

    def _damage(self, fault: str) -> None:
        store, whole = self.trial.store, self.trial.checkpoints()
        if len(whole) < 2:
            return  # with none left, the right answer is to fail, which the tests check
        key = f"checkpoint/checkpoints/{whole[0].name}/{self.chance.choice([MANIFEST, *whole[0].files])}"
        with downloaded(store, key) as path:
            content = bytearray(path.read_bytes())
            place = self.chance.randrange(len(content))
            content[place] ^= 1 << self.chance.randrange(8)
            path.write_bytes(content if fault == "flipped bit" else content[:place])
            store.put(path, key)
        self.trial.damaged.add(whole[0].name)
        self.safe_step = self.trial.kills[-1].kept_step = whole[1].record.step
        self.counts[fault] += 1

    def _pause(self, server: psutil.Process) -> None:
        server.suspend()
        time.sleep(OUTAGE_SECONDS * self.linger)
        server.resume()
        self.counts["outage"] += 1

    def _fill_disk(self) -> bool:
        """The job must fail in plain words, and continue on that same disk."""
        ballast, has_ended = self.disk / "ballast", threading.Event()

        def fill() -> None:
            while not has_ended.wait(0.01):
                if any(self.disk.glob(f"output/*/checkpoints/*/{MANIFEST}")) or ballast.exists():
                    with suppress(OSError), ballast.open("ab") as file:
                        os.posix_fallocate(file.fileno(), file.tell(), shutil.disk_usage(self.disk).free)

        filler = threading.Thread(target=fill)
        filler.start()
        try:
            self._run_to_end()
        except JobError:
            said = self.trial.output
            assert "free some disk space" in said and "Traceback" not in said, said
            self._check_start()
            self.counts["full disk"] += 1
            return True
        finally:
            has_ended.set()
            filler.join()
            ballast.unlink(missing_ok=True)
        return False


def campaign(
    script: str, args: argparse.Namespace, folder: Path, base: str, server: psutil.Process | None
) -> None:
    chance, disk = random.Random(f"{args.seed}{args.store}{script}"), (args.small_disk or folder) / "disk"
    straight, began = Run(script, disk, str(folder / script), chance), time.monotonic()
    straight.trial.kill_after(1, "any moment", chance)  # only to time a start
    start_up_seconds = time.monotonic() - began
    shutil.rmtree(folder / script)
    shutil.rmtree(disk)
    expected, totals = outcome(straight.finish()), Counter[str]()
    kills = args.toy_kills if script == TOY else args.kills
    while totals["SIGKILL"] < kills:
        shutil.rmtree(disk)
        run = Run(script, disk, f"{base}/{script}-{totals['runs']}", chance)
        while run.counts["SIGKILL"] + totals["SIGKILL"] < kills:
            if not run.kill(start_up_seconds, server, bool(args.small_disk)):
                break
        found = outcome(run.finish())
        totals.update(run.counts, runs=1, identical=int(found == expected))
        if found != expected:
            print(
                next(
                    (rows for rows in zip(found[1], expected[1]) if rows[0] != rows[1]),
                    (found[0], expected[0]),
                )
            )
            print(run.trial.kills)
        store = run.trial.store
        for key in () if isinstance(store, FolderStore) else store.list():
            with suppress(StoreError):
                store.delete(key)
    shutil.rmtree(disk)
    print(f"{script} on {args.store}: {dict(totals)}", flush=True)
    assert totals["identical"] == totals["runs"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--store", choices=["folder", "s3"], default="folder")
    parser.add_argument("--kills", type=int, default=13, help="for each script")
    parser.add_argument("--toy_kills", type=int, default=450, help="for the tests' quick model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small_disk", type=Path)
    parser.add_argument("scripts", nargs="*", default=list(RECIPES))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        base = stack.enter_context(seaweed(Path(name))) if args.store == "s3" else f"{name}/store"
        server = next(iter(psutil.Process().children()), None)
        for script in args.scripts:
            campaign(script, args, Path(name), base, server)


if __name__ == "__main__":
    main()
