"""docs/new-model.md, the example that it describes, and the checker."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT, Machine, assert_survives_kills
from tools import check_resume

PAGE = (ROOT / "docs/new-model.md").read_text()
CODE = dict(re.findall(r"#+ (\w+)\n\n(?:[^`#].*\n|`[^`].*\n|\n)*```python\n((?s:.*?))```", PAGE))


def check(tmp_path, capsys, code, kills=1):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(SystemExit) as ending:
        check_resume.main(["--kills", str(kills), str(tmp_path / "mine.py")])
    return ending.value.code, "".join(capsys.readouterr())


@pytest.mark.parametrize("framework", ["PyTorch", "MindSpore", "Keras"])
def test_ten_lines_add_the_promise(tmp_path, capsys, framework):
    marked = [line for line in CODE[framework].splitlines() if line.endswith("# new")]
    assert len(marked) <= 10 and all(
        line in marked for line in re.findall(r".*\b(?:run|common)\b.*", CODE[framework])
    )
    status, said = check(tmp_path, capsys, CODE[framework])
    assert status == 0 and "continued from step" in said and "Identical" in said


def test_the_checker_catches_a_forgotten_optimizer(tmp_path, capsys):
    status, said = check(tmp_path, capsys, CODE["PyTorch"].replace("net, optimizer, scheduler))", "net))"))
    step = int(re.search(r"continued from step (\d+)", said)[1])
    assert status == 1 and f"first differ in epoch {step // 32 + 1}." in said
    assert "weights.pth/0.weight, by up to" in said and "a restart loses something" in said


def test_the_checker_catches_an_unseeded_shuffle(tmp_path, capsys):
    code = (ROOT / "tests/toy.py").read_text()
    code = code.replace("time.sleep(cfg.pause)", "indices = np.random.default_rng().permutation(40)[:4]")
    status, said = check(tmp_path, capsys, code, kills=3)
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
