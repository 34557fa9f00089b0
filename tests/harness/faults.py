"""Fail a small run at each of its file operations in turn, start it again, and check what it ends with.

python -m tests.harness.faults FOLDER SCENARIO SEED. Each start is a fork of this process, which has no threads.
"""

import errno
import itertools
import json
import os
import random
import shutil
import signal
import sys
import traceback
from pathlib import Path

from common import uploader
from common.run.saving import heartbeat
from common.run.saving.saver import Saver
from common.storage import FolderStore
from tests.harness.support import snapshot
from tests.programs import toy
from tools.compare import outcome
from tools.kills import Trial

CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
FLAGS = ["--batch_size=20", "--keep_last=1", "--val_losses=2,1,3"]
OLD_RUN = ["--lr=0.02", "--note=checkpoint/old.txt"]
NOT_REACHED = 99
RESULT = "checkpoint/result.json"


def start(folder, flags, fault=None, at=0):
    """Returns the exit status, the output, and the last step that the destination was seen to hold."""
    if not (child := os.fork()):
        status = 70
        try:
            status = run_child(folder, flags, fault, at)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    said = (folder.parent / "said").read_text()
    return status, said, max([0, *(int(line[5:]) for line in said.splitlines() if line.startswith("safe "))])


def run_child(folder, flags, fault, at):
    sys.stdout = sys.stderr = (folder.parent / "said").open("w", buffering=1)
    signal.alarm(60)
    counter, release = itertools.count(1), Saver.start_writing

    def before(event, args):
        is_write = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        is_change = (is_write or event in CHANGES) and str(args[0]).startswith(str(folder))
        if is_change and not (event == "os.mkdir" and os.path.isdir(args[0])) and next(counter) == at:
            print(f"fault at {event} {args[0]}")
            if is_write and not args[2] & os.O_APPEND:
                Path(args[0]).write_bytes(b'{"tor')  # a write that got partway
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def release_and_settle(saver, *args):
        """One thing at a time, so that the operations come in the same order at each start."""
        release(saver, *args)
        saver.wait()
        if saver.manager.newest and not saver.failure:
            print(f"safe {saver.manager.newest.record.step}")

    Saver.start_writing, uploader.FIRST_PAUSE_SECONDS = release_and_settle, 0.001
    heartbeat.PAUSE_SECONDS = 0
    os.fsync = lambda _: None  # for speed: a killed process loses nothing that it has written
    sys.addaudithook(before)
    try:
        toy.main([f"--output_dir={folder}/disk", f"--train_url={folder}/store", *FLAGS, *flags])
    except SystemExit as ending:
        return ending.code
    return NOT_REACHED if next(counter) <= at else 0


def ending(folder):
    trial = Trial(list, [], FolderStore(folder / "store"))
    files = snapshot(folder / "store")
    kept = {name.split("/")[2] for name in files if "/checkpoints/" in name}
    results = {
        name: text for name, text in files.items() if "/checkpoints/" not in name and "log" not in name
    }
    results[RESULT] = json.loads(results[RESULT]) | {"resumes": None}
    return outcome(trial.newest()), results, len(kept)


def main(root, scenario, seed):
    chance, folder, before = random.Random(seed), root / "case", root / "before"
    flags = ["--overwrite=true"] if scenario == "overwrite" else []
    before.mkdir()
    if scenario != "fresh":
        assert start(before, OLD_RUN if scenario == "overwrite" else ["--stop_after_steps=3"])[0] == 0
    if scenario == "continue":
        shutil.rmtree(before / "disk")
    shutil.copytree(before, folder)
    assert start(folder, flags)[0] == 0
    expected = ending(folder)

    for at in itertools.count(1):
        fault = chance.choice(["kill", "kill", "full disk"])
        shutil.rmtree(folder)
        shutil.copytree(before, folder)
        status, said, safe = start(folder, flags, fault, at)
        if status == NOT_REACHED:
            return at - 1
        case = f"{fault} at operation {at}:\n{said}"
        assert status in ((-9,) if fault == "kill" else (0, 1, 2)) and "Traceback" not in said, case
        held = Trial(list, [], FolderStore(folder / "store")).newest()
        assert held or (scenario == "fresh" and not safe), f"no complete checkpoint is left after {case}"
        if status:
            if chance.random() < 0.5:
                shutil.rmtree(folder / "disk", ignore_errors=True)
                case += "(wiped)\n"
            status, said, _ = start(folder, flags)
            case += said
            steps = [
                int(line.split("step ")[1].split(",")[0])
                for line in said.splitlines()
                if "Continuing" in line
            ]
            assert status == 0 and ("already finished" in said or max([0, *steps]) >= safe), case
        found = ending(folder)
        assert found == expected, f"{case}\n{found[1:]}\n{expected[1:]}"


if __name__ == "__main__":
    print(main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])))
