"""The manual's code runs, its links lead somewhere, and the Chinese pages have the same commands."""

import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from common.run import Run
from tests.helpers.support import ROOT

PAGES = [*ROOT.glob("README*.md"), *ROOT.glob("docs/**/*.md")]
CHINESE = sorted(path.relative_to(ROOT).as_posix() for path in PAGES if ".zh-CN" in path.name)
TUTORIALS = {
    "docs/tutorial-qizhi.md": "train_ms_model.py",
    "docs/tutorial-modelarts.md": "train_torch_loader.py",
}


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    found = re.findall(rf"(?s)```{language}\n(.*?)```", read(page))
    return [re.sub(r" +#.*", "", block) for block in found] if language == "sh" else found


def shell(commands, folder):
    """Run commands in a folder that stands for the checkout."""
    for path in (*ROOT.glob("*.py"), ROOT / "examples"):
        (folder / path.name).symlink_to(path)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
    return subprocess.check_output(["sh", "-c", commands], cwd=folder, env=env, text=True)


@pytest.mark.parametrize("page", CHINESE)
def test_a_chinese_page_has_the_same_commands(page):
    english = page.replace(".zh-CN", "")
    for language in ("sh", "python", "text"):
        assert blocks(page, language) == blocks(english, language)
    assert set(re.findall(r"`[^`\n]+`", read(page))) == set(re.findall(r"`[^`\n]+`", read(english)))


def test_every_link_leads_somewhere():
    def anchors(path):
        titles = re.findall(r"(?m)^#+ (.*)", read(path))
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
            path = page.parent / target if target else page
            assert path.exists() and (not anchor or anchor in anchors(path)), (page.name, target, anchor)


def test_troubleshooting_quotes_real_messages():
    source = "".join(read(path) for path in ROOT.glob("common/**/*.py"))
    source = re.sub(r'"\s*\n\s*f?"', "", source)  # a message may be split over lines
    messages = re.findall(r"(?m)^\| `([^`]+)` \|", read("docs/troubleshooting.md"))
    assert len(messages) > 30 and [message for message in messages if message not in source] == []


def test_the_reference_has_every_call_of_run_with_its_arguments_and_an_example():
    page, examples = read("docs/reference.md"), "".join(blocks("docs/reference.md", "python"))
    for name, member in vars(Run).items():
        if name.startswith("_"):
            continue
        assert f"run.{name}" in examples
        documented = re.search(rf"\| `run\.{name}(\(.*?\))?` \|", page)
        arguments = list(inspect.signature(member).parameters)[1:] if inspect.isfunction(member) else []
        assert documented and re.findall(r"(?:[(*]|, )(\w+)", documented[1] or "") == arguments, name


@pytest.mark.parametrize("code", blocks("docs/reference.md", "python"), ids=range(5))
def test_an_example_of_the_reference_resumes_exactly(forked, tmp_path, code):
    (tmp_path / "example.py").write_text(code)
    straight, stopped = (forked(name, tmp_path / "example.py") for name in "ab")
    straight.run()
    if "step_done" in code:
        stopped.run("--stop_after_steps", 7)
        stopped.wipe()
        stopped.run()
        assert stopped.outcome() == straight.outcome()
    else:
        assert "output" in json.loads(
            straight.run("--mode=eval", "--ckpt_load_name=checkpoint").splitlines()[-1]
        )


@pytest.mark.parametrize("page", TUTORIALS)
def test_a_tutorial_quotes_every_changed_line_of_its_example(page):
    example, quoted = read(f"examples/{TUTORIALS[page]}"), blocks(page, "python")
    assert all(block in example for block in quoted)
    assert all(line in "".join(quoted) for line in example.splitlines() if "  # new" in line)


@pytest.mark.long
@pytest.mark.parametrize("page", TUTORIALS)
def test_the_commands_of_a_tutorial(tmp_path, page):
    said = shell("set -e\n" + "".join(blocks(page, "sh")), tmp_path)
    assert re.search("`(Continuing .*?)`", read(page))[1] in said and "Identical" in said


@pytest.mark.long
def test_the_commands_that_go_back_and_fetch(tmp_path):
    said = shell("set -e\n" + "".join(blocks("docs/runs.md", "sh")), tmp_path)
    assert "Going back from step 700 to step 280" in said and (tmp_path / "compare.png").exists()
    assert (tmp_path / "output/train_lenet_ms/fork.mindir").exists()


def test_the_kill_demo_shows_a_resume(tmp_path):
    demo = next(block for block in blocks("README.md", "sh") if "kill -9" in block)
    said = shell(demo.replace(". .venv/bin/activate\n", "").replace("size 30", "size 6"), tmp_path)
    assert re.search(r"Continuing 'checkpoint' from step [1-9]", said), said
    result = json.loads((tmp_path / "output/safe/checkpoint/result.json").read_text())
    assert (result["status"], result["exact"]) == ("finished", True)
