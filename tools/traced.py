"""Run a training script, and note what each step used: python traced.py SCRIPT [FLAGS]

The checker starts scripts through this file. It steers it with these variables:

TRACE_FILE    gets a line of JSON for each step
TRACE_STATE   if set, each line also has the digests of the weights and of the other state
TRACE_HALT    "step 12" or "epoch 1": once that is done and saved, create TRACE_FILE.halted and wait to be killed
              "signal 12": create that file in step 12, and get a SIGTERM
"""

from __future__ import annotations

import importlib
import json
import os
import random
import runpy
import signal
import sys
import time
from pathlib import Path
from typing import Any


def trace(package: str) -> None:
    """Wrap the methods of Run. The package may be a copy of common/ under another name."""
    run_class = importlib.import_module(f"{package}.run").Run
    digest_of = importlib.import_module(f"{package}.frameworks.generic.in_use").digest_of
    step_done, epoch_done = run_class.step_done, run_class.epoch_done
    batches, iterate, load = run_class.batches, run_class.iterate, run_class.load
    path = Path(os.environ["TRACE_FILE"])
    rows: list[Any] = []  # of this epoch, not yet used
    loaded: list[str] = []  # the digests of the batches since the last step

    def traced_batches(run: Any, *args: Any, **options: Any) -> Any:
        given = batches(run, *args, **options)
        rows[:] = given.tolist()
        return given

    def noting(method: Any) -> Any:
        return lambda run, *args, **options: map(note, method(run, *args, **options))

    def note(batch: Any) -> Any:
        loaded.append(digest_of(batch))
        return batch

    def traced_step_done(run: Any, **values: Any) -> None:
        before = run.record.step
        line = {
            "epoch": run.record.epoch + 1,
            "batches": digest_of(loaded),
            "random": digest_of(generators()),
        }
        line["losses"] = digest_of([value for name, value in values.items() if "loss" in name.lower()])
        loaded.clear()
        if os.environ.get("TRACE_STATE") and run.group.rank == 0:
            line.update(digests_of_state(run))
        halt_if_due(run, "signal", before + 1)
        step_done(run, **values)
        line.update(step=run.record.step, steps=run.record.step - before)
        line["order"] = digest_of([rows.pop(0) for _ in range(min(line["steps"], len(rows)))])
        if run.group.rank == 0:
            with path.open("a") as file:
                print(json.dumps(line), file=file)
        halt_if_due(run, "step", run.record.step)

    def traced_epoch_done(run: Any, *args: Any, **metrics: Any) -> None:
        epoch_done(run, *args, **metrics)
        halt_if_due(run, "epoch", run.record.epoch)

    def halt_if_due(run: Any, unit: str, count: int) -> None:
        wanted_unit, _, wanted_count = os.environ.get("TRACE_HALT", "").partition(" ")
        if unit == wanted_unit and count >= int(wanted_count) and run.group.rank == 0:
            if unit != "signal":
                run.wait_until_saved()
            Path(f"{path}.halted").touch()
            if unit == "signal":
                os.kill(os.getpid(), signal.SIGTERM)
            else:
                time.sleep(3600)

    run_class.step_done, run_class.epoch_done = traced_step_done, traced_epoch_done
    run_class.batches, run_class.iterate, run_class.load = traced_batches, noting(iterate), noting(load)


def generators() -> list[Any]:
    """The state of PyTorch's and Python's global generators."""
    torch = sys.modules.get("torch")
    return [torch.get_rng_state(), random.getstate()] if torch and "keras" not in sys.modules else []


def digests_of_state(run: Any) -> dict[str, str]:
    run._boundaries.start_writing()  # a digest may take the room of a copy that is not yet written
    found = run._job.check.digests.take(patience=3600)
    is_weights = {name: "weights" in name or "buffers" in name for name in found}
    return {
        "weights": ascii([found[name] for name in found if is_weights[name]]),
        "optimizer": ascii([found[name] for name in found if not is_weights[name]]),
    }


def main() -> None:
    del sys.argv[0]
    script = Path(sys.argv[0]).resolve()
    sys.path[0] = str(script.parent)
    copies = sorted(path.parts[-3] for path in script.parent.glob("*/run/loop.py"))
    trace(copies[0] if copies else "common")
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
