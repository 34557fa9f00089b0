"""What a job prints and draws while it trains."""

import re
import signal
import time

import pytest
from PIL import Image

from common.run.progress.training_log import TrainingLog
from common.run.state import State
from tests.harness.support import ROOT, Machine, empty_record


def test_each_epochs_line(toy):
    said = toy.run("--val_losses", "2,3,1", "--pause", 0.01)
    lines = [line for line in said.splitlines() if line.startswith("epoch")]
    assert [line.endswith("* new best") for line in lines] == [True, False, True]
    assert all(
        re.search(r"  lr [\d.e-]+  [\d.]+ samples/s  [\d.]+ s  \d:\d\d:\d\d left", line) for line in lines
    )
    assert "lr 0.007  " in lines[0]  # that of the epoch's last step
    assert float(re.search(r"([\d.]+) samples/s", lines[0])[1]) <= 400


def test_tensorboard_has_each_step_once_and_the_curves_mark_restarts(toy, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    straight = Machine(tmp_path / "straight")
    toy.env["TOY_PLOTS"] = straight.env["TOY_PLOTS"] = "1"
    straight.run()
    toy.run("--stop_after_steps", 14)
    toy.run("--die_at", 25, status=-9)
    toy.wipe()
    toy.run()
    events, expected = (EventAccumulator(str(each.store / "checkpoint")).Reload() for each in (toy, straight))
    for tag in ("by_step/loss", "by_step/learning_rate"):
        assert [event.step for event in events.Scalars(tag)] == list(range(1, 31))
        assert [event.value for event in events.Scalars(tag)] == [
            event.value for event in expected.Scalars(tag)
        ]
    assert events.Scalars("by_step/learning_rate")[15].value == pytest.approx(0.005)
    pictures = [Image.open(each.store / "checkpoint/curves.png").tobytes() for each in (toy, straight)]
    assert pictures[0] != pictures[1]


def test_the_curve_of_a_long_run_stays_small():
    record = empty_record()
    log = TrainingLog(record, State())
    for record.position.step in range(1, 200_001):
        log.step_done(is_last=False)
        log.values_read(record.step, {"loss": 1.0})
    assert 1000 < len(record.scores.curve) < 2500 and record.scores.curve[-1]["step"] > 199_000


@pytest.mark.parametrize("script", ["train_lenet_ms.py", "train_keras.py", "train_torch_seg.py"])
def test_ctrl_c_during_the_imports(tmp_path, script):
    machine = Machine(tmp_path, ROOT / script)
    machine.launcher += ["-Ximporttime"]
    job = machine.start(
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )  # even in the background
    next(line for line in job.stdout if line.rstrip().endswith("| common"))
    time.sleep(0.3)
    job.send_signal(signal.SIGINT)
    assert "Interrupted." in machine.end(job, status=130)


def test_the_log_says_each_score_once(toy):
    said = toy.run("--val_losses", "3,1,2")
    assert said.count("val_loss 2.0000") == 1 and "Best: epoch 2" in said
    assert toy.run("--val_losses", "3,1,2").count("val_loss 2.0000") == 1


def test_a_metrics_name_cannot_steer_the_terminal_and_many_make_one_small_picture(program):
    toy = program("""
    del sys.modules["matplotlib"]
    with Run(epoch_size=1) as run:
        train(run, **{"acc\\x1b[2J\\nFinished": [1]}, **{f"iou_{number}": [1] for number in range(1000)})
    """)
    said = toy.run()
    assert "\x1b" not in said and said.count("\nFinished") == 1 and len(toy.rows()[0]) > 1000
    assert Image.open(toy.store / "checkpoint/curves.png").height < 3000


def test_a_warning_steps_around_the_scripts_own_bar(program):
    toy = program("""
    from tqdm import tqdm
    from common.report import log

    for _ in tqdm(range(1)):
        log.warning("look")
    """)
    assert "warning: look" in toy.run().splitlines()
