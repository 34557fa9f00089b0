"""The loop stands at the items that it was handed. If that is in doubt, it is saved only between epochs."""

import json
import re

import pytest

# ITEMS says where its numbers come from, SKIPPED has those that it passes over, and LAST_STEP ends an epoch.
LOOP = """
import queue, threading

def in_a_thread(items):
    waiting = queue.Queue(2)
    threading.Thread(target=lambda: [waiting.put(each) for each in (*items, None)], daemon=True).start()
    while (item := waiting.get()) is not None:
        yield item

ITEMS = {
    "rows": lambda: run.batches(10),
    "blocks": lambda: run.blocks(10, 1),
    "items": lambda: run.iterate(range(10)),
    "rows in a thread": lambda: in_a_thread(run.batches(10)),
    "items in a thread": lambda: in_a_thread(run.iterate(range(10))),
}

with Run(epoch_size=2, batch_size=1) as run:
    run.resume(mean := Mean(), data="numbers")
    for epoch in run.epochs():
        for item in ITEMS[os.environ["ITEMS"]]():
            if str(run.index) in os.environ.get("SKIPPED", ""):
                continue
            run.step_done(loss=mean.step(run, np.ravel(item)[0]))
            if str(run.record.step) == os.environ.get("LAST_STEP"):
                break
        run.epoch_done()
print("ended", run.record.step, mean.value)
"""


@pytest.mark.parametrize(
    ("loop", "stop"),
    [
        ({"ITEMS": "rows", "SKIPPED": "0"}, 13),
        ({"ITEMS": "items", "SKIPPED": "4 9"}, 3),
        ({"ITEMS": "blocks", "SKIPPED": "2 6"}, 12),
        ({"ITEMS": "rows in a thread", "LAST_STEP": "15"}, 14),
        ({"ITEMS": "items in a thread", "LAST_STEP": "15"}, 14),
    ],
    ids=str,
)
@pytest.mark.parametrize("by_signal", [False, True])
def test_a_loop_that_skips_or_reads_ahead_ends_as_unbroken(program, loop, stop, by_signal):
    machine = program(LOOP)
    machine.env |= loop
    expected = machine.run("--train_url=", "--output_dir", "unbroken").splitlines()[-1]
    if by_signal:
        machine.run(env={"TERMINATE_AT": str(stop)}, status=143)
    else:
        machine.run("--stop_after_steps", stop)
    machine.wipe()
    assert machine.run().splitlines()[-1] == expected and machine.result()["exact"]


def test_an_array_for_one_step_is_refused(program):
    machine = program("""
    with Run(epoch_size=1, batch_size=1) as run:
        run.resume(Mean())
        for epoch in run.epochs():
            for _ in run.batches(10):
                run.step_done(loss=1.0, class_iou=np.ones(2))
            run.epoch_done()
    """)
    assert "an array of 2 numbers for one step" in machine.run(status=2)


def test_the_fraction_ahead_counts_steps_of_a_loader(program):
    machine = program("""
    import torch
    with Run(epoch_size=1) as run:
        run.resume(Mean())
        for epoch in run.epochs():
            for _ in run.iterate(torch.utils.data.DataLoader(range(512), 16)):
                assert run.fraction(1) == (run.record.step + 1) / 32
                run.step_done()
            run.epoch_done()
    """)
    machine.run()
    assert machine.result()["step"] == 32


@pytest.mark.xdist_group("forked")
@pytest.mark.parametrize("steps", [0, 20])
def test_another_batch_size_goes_on_from_the_same_sample(program, forked, steps):
    script = program("""
    import torch
    with Run(epoch_size=1, batch_size=16, steps=0) as run:
        run.resume(Mean())
        for epoch in run.epochs():
            loader = torch.utils.data.DataLoader(range(512), run.cfg.batch_size)
            for batch in run.iterate(loader, run.cfg.steps):
                print("sample", int(batch[0]))
                run.step_done()
            run.epoch_done()
    """).script
    machine = forked("machine", script, ["--steps", steps])
    machine.run("--stop_after_steps", 8)
    manifest = json.loads((machine.checkpoints()[-1] / "manifest.json").read_text())
    assert manifest["sample"] == 8  # in batches, as earlier releases read it
    said = machine.run("--ckpt_load_name", "checkpoint", "--batch_size", 32)
    assert re.findall(r"sample (\d+)", said) == [str(sample) for sample in range(128, 512, 32)]
    assert machine.result()["step"] == 20 and said.count("no longer exact") == 1


def test_a_restart_that_takes_fewer_steps_is_not_exact(program):
    machine = program("""
    class Buffered:
        # Its state leaves out the two items that it has read ahead.
        read = 0

        def state_dict(self):
            return {"read": self.read}

        def load_state_dict(self, state):
            self.read = state["read"]

        def __iter__(self):
            for number in range(self.read, 20):
                self.read = number + 3
                yield number

    with Run(epoch_size=1) as run:
        run.resume(mean := Mean())
        for epoch in run.epochs():
            for number in run.iterate(Buffered()):
                run.step_done(loss=mean.step(run, number))
            run.epoch_done()
    """)
    machine.run(env={"TERMINATE_AT": "17"}, status=143)
    machine.run()
    assert machine.result()["step"] < 20 and not machine.result()["exact"]
