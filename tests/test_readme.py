"""The README's commands."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT


def commands(page):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"))
    return [re.sub(r" +#.*", "", block) for block in blocks]


def test_the_chinese_page_has_the_same_commands():
    assert commands("README.zh-CN.md") == commands("README.md")


def test_the_kill_demo_shows_a_resume(tmp_path):
    demo = commands("README.md")[1].replace(". .venv/bin/activate\n", "").replace("size 30", "size 6")
    (tmp_path / "train_lenet_ms.py").symlink_to(ROOT / "train_lenet_ms.py")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    said = subprocess.check_output(
        ["sh", "-c", demo], cwd=tmp_path, env=os.environ | {"PATH": path}, text=True
    )
    assert re.search(r"Continuing 'checkpoint' from step [1-9]", said), said
    result = json.loads((tmp_path / "output/safe/checkpoint/result.json").read_text())
    assert (result["status"], result["exact"]) == ("finished", True)
