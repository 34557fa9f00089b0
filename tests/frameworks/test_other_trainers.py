"""A plain accelerate loop, and the hook for mmengine."""

import pytest

from tests.harness.launchers import run_two
from tests.harness.support import ROOT, Machine

pytestmark = pytest.mark.xdist_group("forked")

ACCELERATE = ROOT / "tests/programs/accelerate_user.py"


@pytest.mark.parametrize("kind", ["plain", "stateful", "seedable", "stream"])
def test_accelerate(forked, kind):
    straight, broken = (forked(name, ACCELERATE, ["--kind", kind]) for name in ("straight", "broken"))
    straight.run()
    assert [row["step"] for row in straight.rows()] == [4, 8, 12]  # the tenth batch of an epoch is a step too
    broken.run("--save_every_steps", 3, env={"DIE_AT": "7"}, status=-9)
    broken.wipe()
    assert "from step 6" in broken.run()
    assert broken.outcome() == straight.outcome() and broken.result()["exact"]


@pytest.mark.campaign
@pytest.mark.parametrize("kind", ["plain", "stateful"])
def test_accelerate_on_two_ranks(tmp_path, kind):
    straight, broken = (
        Machine(tmp_path / name, ACCELERATE, ["--kind", kind]) for name in ("straight", "broken")
    )
    run_two(straight)
    run_two(broken, *[["--stop_after_steps", 3]] * 2)
    broken.wipe()
    run_two(broken)
    assert broken.outcome() == straight.outcome() and broken.result()["exact"]
    assert broken.result()["step"] == 6


@pytest.mark.long
def test_mmengine(tmp_path):
    pytest.importorskip("mmengine")
    straight, broken = (
        Machine(tmp_path / name, ROOT / "examples/train_mmengine.py") for name in ("straight", "broken")
    )
    straight.run()
    broken.run("--stop_after_steps", 41)
    broken.wipe()
    broken.run()
    assert broken.outcome() == straight.outcome() and broken.result()["exact"]
    assert broken.result()["best"]["val/accuracy"] > 0.7
