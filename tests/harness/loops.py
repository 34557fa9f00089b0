"""Build PyTorch loops from parts, stop each in every way at every kind of point, and judge what it reports.

python -m tests.harness.loops FOLDER FIRST_SEED LOOPS STOPS_A_LOOP. Each start is a fork of this process.
"""

import copy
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

from common.frameworks.torch import State
from common.run import Run
from common.run.machine.stopping import MARGIN_SECONDS
from common.run.saving import heartbeat
from common.settings import Settings
from common.storage import FolderStore
from tools.compare import outcome
from tools.kills import Trial

# The first of each is the plainest, and is chosen most often.
PARTS = {
    "data": ["loader", "indices", "generator"],
    "prefetch": ["none", "inside", "outside"],
    "accumulate": ["none", "by run", "by index", "by step"],
    "scheduler": [
        *("none", "each step", "after step_done", "epoch start"),
        *("before evaluation", "after evaluation", "after epoch_done"),
    ],
    "leave": ["never", "after an epoch", "inside an epoch", "the epoch only", "by an error"],
    "caught": ["nothing", "a bad batch"],
    "optimizer": ["the same", "another group", "a second one", "a new one"],
    "forgotten": ["nothing", "scheduler", "counter", "generator"],
    "averaged": [False, True],
    "smooth_loss": [False, True],
    "save_every_steps": [0, 3, 4],
}
STOPS = ("SIGKILL", "SIGKILL once saved", "SIGTERM", "time limit")
INSIDE_AN_EPOCH = ("step begins", "after backward", "before step_done", "after step_done")
SAMPLES, BATCH, LAST_STEP = 48, 4, 9


class Count:
    value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def read_ahead(items):
    items = iter(items)
    current = next(items, None)
    while current is not None:
        following = next(items, None)
        yield current
        current = following


def batches_of(loop, run, data):
    """Each item is the list of batches for one pass of the loop's body."""
    if loop["data"] == "indices":
        items = ([data[row]] for row in run.batches(len(data)))
    else:
        source = torch.utils.data.DataLoader(data, BATCH, shuffle=True)
        if loop["data"] == "generator":
            source = lambda: iter(data[torch.randperm(len(data))].split(BATCH))  # noqa: E731
        given = source
        if loop["prefetch"] == "inside":
            given = lambda: read_ahead(source() if callable(source) else source)  # noqa: E731
        is_grouped = loop["accumulate"] == "by run"
        items = run.iterate(given, accumulate=2) if is_grouped else ([each] for each in run.iterate(given))
    return read_ahead(items) if loop["prefetch"] == "outside" else items


def train(loop, run, point):
    torch.manual_seed(1)
    data = torch.randn(SAMPLES, 4)
    net = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6), torch.nn.Dropout(0.2))
    net.append(torch.nn.Linear(6, 4))
    first = net[:3] if loop["optimizer"] == "another group" else net
    optimizer = torch.optim.SGD(first.parameters(), 0.05, momentum=0.9)
    second = torch.optim.Adam(net.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7) if loop["scheduler"] != "none" else None
    averaged = copy.deepcopy(net) if loop["averaged"] else None
    count, generator, smooth = Count(), random.Random(1), 0.0
    kept = {"optimizer": optimizer, "second": second, "scheduler": scheduler, "counter": count}
    others = [each for name, each in kept.items() if each and name != loop["forgotten"]]
    run.resume(State(net, *others, published=averaged))

    def schedule(place):
        if loop["scheduler"] == place:
            scheduler.step()

    for epoch in run.epochs():
        point("epoch begins")
        schedule("epoch start")
        if epoch == 1 and loop["optimizer"] == "another group":
            optimizer.add_param_group({"params": list(net[3].parameters())})
        if epoch and loop["optimizer"] == "a second one":
            optimizer = second
        if epoch and loop["optimizer"] == "a new one":
            optimizer = (
                torch.optim.Adam(net.parameters(), 0.01) if epoch == 1 or optimizer in others else optimizer
            )
        net.train()
        is_leaving = False
        try:
            for group in batches_of(loop, run, data):
                point("step begins")
                if loop["leave"] == "by an error" and run.record.step == LAST_STEP:
                    raise MemoryError
                if loop["caught"] == "a bad batch" and group[0][0, 0] > 1:
                    continue
                count.value += 1
                shift = generator.random() if loop["forgotten"] == "generator" else 1 / count.value
                loss = sum((net(batch) - batch + shift).square().mean() for batch in group)
                loss.backward()
                point("after backward")
                if loop["accumulate"] == "by index" and run.index % 2 == 0:
                    continue
                if loop["accumulate"] != "by step" or run.record.step % 2:
                    optimizer.step()
                    net.zero_grad()
                    schedule("each step")
                for mean, value in zip(averaged.parameters(), net.parameters()) if averaged else ():
                    mean.data.lerp_(value.data, 0.1)
                smooth = 0.9 * smooth + 0.1 * loss.item()
                point("before step_done")
                run.step_done(loss=loss.item(), **({"smooth_loss": smooth} if loop["smooth_loss"] else {}))
                schedule("after step_done")
                point("after step_done")
                if run.record.step == LAST_STEP and loop["leave"] in ("inside an epoch", "the epoch only"):
                    is_leaving = loop["leave"] == "inside an epoch"
                    break
        except MemoryError:
            is_leaving = True
        if is_leaving:
            break
        schedule("before evaluation")
        net.eval()
        errors = []
        for batch in run.watch(data[:8].split(BATCH)):
            point("in evaluation")
            errors.append((net(batch) - batch).square().mean().item())
        schedule("after evaluation")
        point("before epoch_done")
        run.epoch_done(val_loss=sum(errors))
        schedule("after epoch_done")
        point("after epoch_done")
        if epoch == 1 and loop["leave"] == "after an epoch":
            break
    point("after the loop")
    run.load_best(State(net))


def start(loop, folder, stop="", at=0):
    """One job on an empty disk. Returns its exit status. It lists the points that it passes in a file."""
    shutil.rmtree(folder / "disk", ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status, passed = 70, []

    def point(kind):
        passed.append(kind)
        if len(passed) != at:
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


def judge(is_identical, record):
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
        statuses = start(loop, broken, stop, at), start(loop, broken)
        verdict = "FAILED"
        if statuses[0] in (0, -9, 143) and not statuses[1]:
            found, record = ending(broken)
            verdict = judge(found == expected, record)
            was_resumed = record.exactness.inexact or any(record.exactness.resumes.values())
            if "KILL" not in stop and kind in INSIDE_AN_EPOCH and was_resumed:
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
