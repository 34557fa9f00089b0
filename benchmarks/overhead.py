"""What saving and the resume check take of an unbroken run: python -m benchmarks.overhead lenet|large

The training thread's waits count by the clock. Each background thread counts by its processor time, as if
training had waited for that too. The end of the job is a fixed cost, and is shown apart.
"""

from __future__ import annotations

import argparse
import functools
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.measure import DATA
from benchmarks.peers import long_epoch
from common.run.boundaries import Boundaries
from common.run.check.resume import ResumeCheck
from common.run.saving.saver import Saver

SAVING, CHECK, PLOTS, WATCHING = "saving", "the resume check", "curves and events", "status file and watchdog"


class Meter:
    def __init__(self) -> None:
        self.waited: dict[str, float] = defaultdict(float)
        self.background: dict[str, float] = defaultdict(float)
        self.saves = 0
        self.began = self.ended = self.used_before = self.used = 0.0
        self._inside = threading.local()
        self._threads: list[threading.Thread] = []

    def install(self) -> None:
        self._wrap(Boundaries, "_copy", SAVING)
        self._wrap(Saver, "_plot", PLOTS)
        for method in ("step_done", "values_read", "saved"):
            self._wrap(ResumeCheck, method, CHECK)
        begin, finish, commit, run = Saver.begin, Saver.finish, Saver._commit, threading.Thread.run

        def beginning(saver: Saver, shards: Any) -> None:
            begin(saver, shards)
            self.began, self.used_before = time.monotonic(), time.process_time()

        def finishing(saver: Saver) -> None:
            self.ended, self.used = time.monotonic(), time.process_time() - self.used_before
            finish(saver)

        def committing(*given: Any) -> None:
            self.saves += 1
            commit(*given)

        def running(thread: Any) -> None:
            is_ours = getattr(thread._target, "__module__", "").startswith("common.")
            self._threads += [thread] if is_ours else []
            run(thread)
            if is_ours:
                kind = WATCHING if thread.name in ("heartbeat", "watchdog") else SAVING
                self.background[kind] += time.thread_time()

        patches = {"begin": beginning, "finish": finishing, "_commit": committing}
        for name, patch in patches.items():
            setattr(Saver, name, patch)
        threading.Thread.run = running  # type: ignore[assignment]

    def report(self) -> None:
        wall, ending = self.ended - self.began, time.monotonic() - self.ended
        for thread in self._threads:
            thread.join()
        print(
            f"{wall:.1f} s of training, {self.used:.1f} processor seconds in all threads, {self.saves} saves"
        )
        print(
            "| | Training waited | Processor seconds in the background | Both, of the time | Of the processor time |"
        )
        for kind in (SAVING, CHECK, WATCHING, PLOTS):
            waited, background = self.waited[kind], self.background[kind]
            shares = f"{(waited + background) / wall:.2%} | {(waited + background) / self.used:.2%}"
            print(f"| {kind} | {waited:.2f} s | {background:.2f} s | {shares} |")
        print(
            f"The end of the job took {ending:.1f} s more. Its save and upload are among the background seconds."
        )

    def _wrap(self, owner: type, method: str, kind: str) -> None:
        original = getattr(owner, method)

        @functools.wraps(original)
        def timed(*given: Any, **options: Any) -> Any:
            if self.ended > 0 or vars(self._inside).get("kind"):
                return original(*given, **options)
            self._inside.kind, began, used = kind, time.monotonic(), time.thread_time()
            try:
                return original(*given, **options)
            finally:
                self._inside.kind = ""
                if threading.current_thread() is threading.main_thread():
                    self.waited[kind] += time.monotonic() - began
                else:  # in a thread whose whole time will count as saving
                    self.background[kind] += time.thread_time() - used
                    self.background[SAVING] -= time.thread_time() - used

        setattr(owner, method, timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["lenet", "large"])
    parser.add_argument("--epochs", type=int, default=5, help="of LeNet, on all of MNIST")
    parser.add_argument("--minutes", type=float, default=20, help="of the large model")
    parser.add_argument("--megabytes", type=int, default=500, help="of its weights and optimizer")
    args = parser.parse_args()
    meter = Meter()
    meter.install()
    with tempfile.TemporaryDirectory() as work:
        if args.model == "large":
            long_epoch.ours(Path(work), args.megabytes, f"--max_minutes={args.minutes}")
        else:
            import train_lenet_ms

            places = [f"--output_dir={work}/disk", f"--train_url={work}/store"]
            train_lenet_ms.main([f"--data_url={DATA / 'mnist'}", f"--epoch_size={args.epochs}", *places])
        meter.report()


if __name__ == "__main__":
    main()
