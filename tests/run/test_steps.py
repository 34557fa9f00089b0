"""A run that counts steps, and has no epochs."""

import json
import re
import sys

import pytest

from tests.harness.support import ROOT, runs
from tools.check_resume import check

pytestmark = pytest.mark.xdist_group("forked")

SCRIPT = ROOT / "tests/programs/by_steps.py"


def test_kills_and_stops_change_nothing_and_all_speaks_of_steps(forked):
    straight, broken = forked("straight", SCRIPT), forked("broken", SCRIPT)
    straight.run()
    assert [row["step"] for row in straight.rows()] == [10, 20, 25]
    assert [row["fraction"] for row in straight.rows()] == pytest.approx([4.5 / 25, 14.5 / 25, 22 / 25])

    said = broken.run("--stop_after_steps", 10)
    assert re.search(r"stopped +- +10/25", runs("list", broken.store))
    for kill in ({"DIE_AT": "17"}, {"DIE_IN_EVALUATION": "20"}, {"DIE_IN_EVALUATION": "25"}):
        broken.wipe()
        said += broken.run("--save_every_steps", 3, env=kill, status=-9)
    broken.wipe()
    said += broken.run()
    assert broken.outcome() == straight.outcome() and broken.result()["exact"]
    assert "step 20/25" in said and not re.search(r"epoch \d", said)
    assert json.loads(runs("list", broken.store, "--json"))[0]["steps"] == 25


def test_stopping_early_evaluating_and_training_further(forked):
    machine = forked("machine", SCRIPT)
    machine.run("--enough", 20)
    result = machine.result()
    assert (result["status"], result["step"], "warning" in result) == ("finished", 20, False)
    said = machine.run("--mode=eval", "--ckpt_load_name=checkpoint")
    assert list(json.loads(said.splitlines()[-1])) == ["val_loss"]
    machine.run("--ckpt_load_name=checkpoint", "--ckpt_save_name=more", "--total", 12)
    assert [row["step"] for row in machine.rows("more")] == [10, 20, 30, 32]
    assert machine.rows("more")[2]["fraction"] == pytest.approx(4.5 / 12)


def test_a_fork_needs_a_total_beyond_its_step(forked):
    machine = forked("machine", SCRIPT)
    machine.run("--stop_after_steps", 13)
    fork = "--ckpt_load_name=checkpoint", "--ckpt_save_name=fork"
    assert "already trained 13 steps" in machine.run(*fork, "--total", 12, status=2)
    machine.run(*fork, "--total", 15)
    assert [row["step"] for row in machine.rows("fork")] == [10, 15]


@pytest.mark.campaign
def test_the_gpt_example_passes_the_checker(tmp_path):
    command = [sys.executable, str(ROOT / "examples/train_torch_gpt.py"), "--steps=30", "--eval_every=12"]
    assert check(command, tmp_path) == ""
