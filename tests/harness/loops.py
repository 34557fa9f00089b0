"""Build PyTorch loops from parts, stop each in every way at every kind of point, and judge what it reports.

python -m tests.harness.loops FOLDER FIRST_SEED LOOPS STOPS_A_LOOP. Each start is a fork of this process.
"""

import json
import os
import random
import shutil
import signal
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import torch

from common.run import Run
from common.run.machine.stopping import MARGIN_SECONDS
from common.run.saving import heartbeat
from common.settings import Settings
from common.storage import FolderStore
from tests.programs.generated_loop import BATCH, PARTS, gives_state_everything, train
from tools.compare import outcome
from tools.kills import Trial

STOPS = ("SIGKILL", "SIGKILL once saved", "SIGTERM", "time limit", "step limit")
INSIDE_AN_EPOCH = ("step begins", "after backward", "before step_done", "after step_done")


def start(loop, folder, stop="", at=0, passed_steps=0):
    """One job on an empty disk. Returns its exit status. It lists the points that it passes in a file."""
    shutil.rmtree(folder / "disk", ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status, passed = 70, []

    def point(kind):
        passed.append(kind)
        if len(passed) != at or stop == "step limit":
            return
        if stop == "SIGKILL once saved":  # as on a quick store, and with no word from the script
            run._job.saver.wait()
        if stop == "time limit":
            run._job.stopper.deadline = time.monotonic() + MARGIN_SECONDS
        else:
            os.kill(os.getpid(), signal.SIGTERM if stop == "SIGTERM" else signal.SIGKILL)

    try:
        sys.stdout = sys.stderr = (folder / "said").open("a", buffering=1)
        places = {"output_dir": str(folder / "disk"), "train_url": str(folder / "store")}
        cfg = Settings(epoch_size=3, batch_size=BATCH, save_every_steps=loop["save_every_steps"], **places)
        cfg.stop_after_steps = passed_steps if stop == "step limit" else 0
        with Run(cfg) as run:
            train(loop, run, point)
        (folder / "points").write_text(json.dumps(passed))
        status = 0
    except SystemExit as ending:
        status = ending.code
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def ending(folder):
    """The last checkpoint and the metrics. A mean that the loop keeps for its log is not part of the model."""
    newest = Trial(list, [], FolderStore(folder / "store")).newest()
    digests, rows = outcome(newest)
    rows = [{name: value for name, value in row.items() if name != "smooth_loss"} for row in rows]
    return (digests, rows, newest.record.step), newest.record


def judge(is_identical, record, is_complete):
    if is_complete and not is_identical:
        return "DIFFERENT ALTHOUGH COMPLETE"
    if record.exactness.inexact:
        return "FALSE WARNING" if is_identical else "reported as not exact"
    if is_identical:
        return "identical"
    return "reported as unchecked" if record.exactness.resumes["unchecked"] else "SILENT DIFFERENCE"


def explore(folder, seed, stops):
    """Returns the count of each verdict, and a description of each fault."""
    chance, tally, faults = random.Random(seed), Counter(), []
    loop = {name: chance.choice(ways) if chance.random() < 0.6 else ways[0] for name, ways in PARTS.items()}
    unbroken, broken = folder / "unbroken", folder / "broken"
    shutil.rmtree(unbroken, ignore_errors=True)
    assert start(loop, unbroken) == 0, (loop, (unbroken / "said").read_text())
    expected, points = ending(unbroken)[0], json.loads((unbroken / "points").read_text())
    for _ in range(stops):
        stop, kind = chance.choice(STOPS), chance.choice(sorted(set(points)))
        at = chance.choice([number for number, each in enumerate(points, 1) if each == kind])
        shutil.rmtree(broken, ignore_errors=True)
        passed_steps = max(points[:at].count("before step_done"), 1)
        statuses = start(loop, broken, stop, at, passed_steps), start(loop, broken)
        verdict = "FAILED"
        if statuses[0] in (0, -9, 143) and not statuses[1]:
            found, record = ending(broken)
            verdict = judge(found == expected, record, gives_state_everything(loop))
            was_resumed = record.exactness.inexact or any(record.exactness.resumes.values())
            if stop in ("SIGTERM", "time limit") and kind in INSIDE_AN_EPOCH and was_resumed:
                tally["clean stops inside an epoch"] += 1
                tally["of them compared"] += not record.exactness.resumes["unchecked"]
        tally[verdict] += 1
        if verdict.isupper():
            chosen = {name: way for name, way in loop.items() if way != PARTS[name][0]}
            said = (broken / "said").read_text()
            faults.append(f"{verdict}: seed {seed}, {stop} at point {at} ({kind}), {chosen}\n{said}")
    return tally, faults


def main(folder, first_seed, loops, stops):
    sys.modules["matplotlib"] = sys.modules["tensorboard"] = None
    os.fsync = lambda _: None  # for speed: a killed process loses nothing that it has written
    heartbeat.PAUSE_SECONDS = 0
    torch.set_num_threads(1)
    torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))]).step()  # the first step imports much
    total, all_faults = Counter(), []
    for seed in range(first_seed, first_seed + loops):
        tally, faults = explore(folder, seed, stops)
        total += tally
        all_faults += faults
        print(*faults, sep="\n", end="", file=sys.stderr, flush=True)
    print(json.dumps(total))
    sys.exit(1 if all_faults else 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
