"""docs/own-model.md, the example that it describes, and the checker."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.harness.support import ROOT, Machine, assert_survives_kills
from tools import check_resume

pytestmark = pytest.mark.long

PAGE = (ROOT / "docs/own-model.md").read_text()
CODE = dict(re.findall(r"#+ (\w+)\n\n(?:[^`#].*\n|`[^`].*\n|\n)*```python\n((?s:.*?))```", PAGE))


def check(tmp_path, capsys, code, kills=1):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(SystemExit) as ending:
        check_resume.main(["--kills", str(kills), str(tmp_path / "mine.py")])
    return ending.value.code, "".join(capsys.readouterr())


@pytest.mark.campaign
@pytest.mark.parametrize("framework", ["PyTorch", "MindSpore", "Keras"])
def test_ten_lines_add_the_promise(tmp_path, capsys, framework):
    marked = [line for line in CODE[framework].splitlines() if line.endswith("# new")]
    assert len(marked) <= 10 and all(
        line in marked for line in re.findall(r".*\b(?:run|common)\b.*", CODE[framework])
    )
    status, said = check(tmp_path, capsys, CODE[framework])
    assert status == 0 and "continued from step" in said and "Identical" in said


FORGETS_ITS_OPTIMIZER = """
import torch
from common.frameworks.torch import State
from common.run import Run

torch.manual_seed(1)
loader = torch.utils.data.DataLoader(torch.randn(128, 8), 16, shuffle=True)
net = torch.nn.Linear(8, 1)
optimizer = torch.optim.Adam(net.parameters())
with Run(epoch_size=3) as run:
    run.resume(State(net))
    for epoch in run.epochs():
        for batch in run.iterate(loader):
            loss = net(batch).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.step_done(loss=loss)
        run.epoch_done()
"""


@pytest.mark.campaign
def test_the_checker_catches_a_forgotten_optimizer(tmp_path, capsys):
    status, said = check(tmp_path, capsys, FORGETS_ITS_OPTIMIZER)
    assert status == 1 and "first differ in epoch 2." in said and "at step 9, in the weights" in said
    assert "weights.pth/weight, by up to" in said and "a restart loses something" in said


BROKEN_TOY = (ROOT / "tests/programs/broken_toy.py").read_text()


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ("own order", "at step 11, in the data order"),
        ("own noise", "at step 11, in the random numbers"),
        ("lost momentum", "at step 11, in the optimizer"),
        ("decay inside an epoch", "at step 15, in the weights"),  # only a stop inside an epoch shows it
    ],
)
def test_the_checker_names_the_step_and_the_part(tmp_path, capsys, monkeypatch, fault, verdict):
    monkeypatch.setenv("FAULT", fault)
    status, said = check(tmp_path, capsys, BROKEN_TOY, kills=1)
    assert status == 1 and verdict in said and "a restart loses something" in said
    assert "killed at the end of epoch 1" in said and "killed inside epoch 2" in said


def test_the_checker_takes_a_command_that_names_no_script(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    with pytest.raises(SystemExit, match="0"):
        check_resume.main([sys.executable, "-m", "tests.programs.toy"])
    assert "killed inside epoch 2: continued from step 15" in capsys.readouterr().out


@pytest.mark.parametrize("example", ["train_ms_model.py", "train_torch_loader.py"])
def test_an_example_marks_ten_lines_or_fewer(example):
    lines = (ROOT / "examples" / example).read_text().splitlines()
    assert 5 < sum("  # new" in line for line in lines) <= 10
    assert all("  # new" in line for line in lines if re.search(r"\b(run|resumable)\.\w", line))


@pytest.mark.campaign
@pytest.mark.parametrize("example", ["train_ms_model.py", "train_torch_loader.py"])
def test_an_example_passes_the_checker(tmp_path, capsys, example):
    assert check(tmp_path, capsys, (ROOT / "examples" / example).read_text(), kills=3)[0] == 0


def test_the_checker_catches_an_unseeded_shuffle(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FAULT", "unseeded order")
    status, said = check(tmp_path, capsys, BROKEN_TOY, kills=3)
    assert status == 1 and "first differ in epoch 1." in said and "weights.ckpt/w/0" in said
    assert "Even two unbroken runs differ" in said


@pytest.mark.parametrize(
    ("code", "message"), [("print('trained')", "does it use Run"), ("1 / 0", "ZeroDivision")]
)
def test_the_checker_explains_a_script_that_it_cannot_check(tmp_path, capsys, code, message):
    status, said = check(tmp_path, capsys, code)
    assert status == 2 and message in said


def test_the_lightning_example(tmp_path):
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", CODE["Lightning"]], cwd=tmp_path, env=env, check=True)
    assert (
        "checkpoints/epoch=3-step=128.ckpt" in zipfile.ZipFile(tmp_path / "output/safe/logs.zip").namelist()
    )


@pytest.mark.campaign
def test_the_classifier_in_a_bare_copy_survives_kills(tmp_path):
    shutil.copytree(ROOT / "common", tmp_path / "copy/common")
    script = shutil.copy(ROOT / "examples/train_torch_cls.py", tmp_path / "copy")
    straight, killed = (
        Machine(tmp_path / name, script, ["--cutmix", 0.5, "--epoch_size", 2])
        for name in ("straight", "killed")
    )
    straight.env["OMP_NUM_THREADS"] = killed.env["OMP_NUM_THREADS"] = "1"
    straight.run()
    killed.flags += ["--save_every_steps", 9]
    assert_survives_kills(killed.trial(), straight.outcome(), kills=1)
    scores = json.loads(straight.run("--mode", "eval", "--ckpt_load_name", "checkpoint").splitlines()[-1])
    assert scores["accuracy"] == straight.result()["best"]["accuracy"] > 0.9
    shutil.rmtree(tmp_path)
