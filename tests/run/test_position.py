"""The loop stands at the items that it was handed. If that is in doubt, it is saved only between epochs."""

import pytest

LOOP = """
import queue, threading

def in_a_thread(items):
    waiting = queue.Queue(2)
    threading.Thread(target=lambda: [waiting.put(each) for each in (*items, None)], daemon=True).start()
    while (item := waiting.get()) is not None:
        yield item

with Run(epoch_size=2, batch_size=1) as run:
    run.resume(mean := Mean(), data="numbers")
    for epoch in run.epochs():
        for item in {items}:
            number = int(np.ravel(item)[0])
            if {skipped}:
                continue
            run.step_done(loss=mean.step(run, number){more})
            if run.record.step == {last_step}:
                break
        run.epoch_done()
print("ended", run.record.step, mean.value)
"""


def loop(items, skipped="False", more="", last_step=0):
    return "import numpy as np" + LOOP.format(items=items, skipped=skipped, more=more, last_step=last_step)


@pytest.mark.parametrize(
    ("text", "stop"),
    [
        (loop("run.batches(11)", skipped="run.index == 0"), 13),
        (loop("run.iterate(range(10))", skipped="number in (4, 9)"), 3),
        (loop("in_a_thread(run.batches(10))", last_step=15), 14),
        (loop("in_a_thread(run.iterate(range(10)))", last_step=15), 14),
        (loop("run.blocks(10, 1)", skipped="number % 4 == 2"), 12),
    ],
    ids=["first row skipped", "items skipped", "rows in a thread", "items in a thread", "blocks skipped"],
)
@pytest.mark.parametrize("by_signal", [False, True])
def test_a_loop_that_skips_or_reads_ahead_ends_as_unbroken(program, text, stop, by_signal):
    machine = program(text)
    expected = machine.run("--train_url=", "--output_dir", "unbroken").splitlines()[-1]
    if by_signal:
        machine.run(env={"TERMINATE_AT": str(stop)}, status=143)
    else:
        machine.run("--stop_after_steps", stop)
    machine.wipe()
    assert machine.run().splitlines()[-1] == expected and machine.result()["exact"]


def test_an_array_for_one_step_is_refused(program):
    machine = program(loop("run.batches(10)", more=", class_iou=np.ones(2)"))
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
