"""A number that the script reports is ranked as it was reported."""

import pytest

SCORES = """
with Run(epoch_size=3) as run:
    run.resume(mean := Mean())
    for epoch in run.epochs():
        for number in run.iterate([1, 2, 3, 4]):
            mean.step(run, number)
            run.step_done(acc=[0.75, 1, 1][epoch])
        run.epoch_done(val_acc=[float(os.environ["FIRST"]), 0.70, 0.90][epoch])
"""


@pytest.mark.parametrize(("first", "is_exact"), [("0.75", False), ("0.5", True)])
def test_a_score_that_once_equalled_a_mean_is_not_replaced(program, first, is_exact):
    machine = program(SCORES)
    machine.env["FIRST"] = first
    machine.run("--save_every_steps", 1, env={"DIE_AT": "7"}, status=-9)
    machine.wipe()
    machine.run()
    assert [row["val_acc"] for row in machine.rows()] == [float(first), 0.70, 0.90]
    assert (machine.result()["best"]["epoch"], machine.result()["exact"]) == (3, is_exact)


@pytest.mark.parametrize(
    ("metrics", "best"),
    [
        ("train_loss=FALLING, val_acc=PEAKED", 2),
        ("loss=FALLING, acc=[0.1, 0.2, 0.3], val_acc=PEAKED", 2),
        ("train_loss=FALLING, accuracy=PEAKED", 2),
        ("accuracy=PEAKED, val_loss=FALLING", 2),
        ("train_loss=FALLING, grad_norm=PEAKED", 3),
    ],
)
def test_a_training_metric_is_not_the_default_monitor(program, metrics, best):
    machine = program(f"""
    FALLING, PEAKED = [3, 2, 1], [0.5, 0.9, 0.5]
    with Run(epoch_size=3) as run:
        train(run, {metrics})
    """)
    machine.run()
    assert machine.result()["best"]["epoch"] == best


def test_a_direction_that_was_meant_for_the_training_metric_is_refused(program):
    machine = program("""
    with Run(epoch_size=2, higher_is_better=False) as run:
        train(run, train_gap=[2, 1], val_acc=[0.5, 0.9])
    """)
    assert "give Run a monitor" in machine.run(status=2)
