"""The manual's code runs, its links lead somewhere, and the Chinese pages have the same commands."""

import inspect
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from common.run import Run
from tests.harness.launchers import with_two_ranks
from tests.harness.support import ROOT, Machine, runs

PAGES = [ROOT / "CHANGELOG.md", *ROOT.glob("README*.md"), *ROOT.glob("docs/**/*.md")]
CHINESE = sorted(path.relative_to(ROOT).as_posix() for path in PAGES if ".zh-CN" in path.name)
TUTORIALS = {
    "docs/qizhi.md": "train_ms_model.py",
    "docs/modelarts.md": "train_torch_loader.py",
}

# The manual's short snippets stand in a script that already has these names.
PYTORCH_SCRIPT = """
import torch
torch.manual_seed(1)
model = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
criterion = torch.nn.MSELoss()
samples = torch.utils.data.TensorDataset(torch.randn(80, 8), torch.randn(80, 1))
loader = torch.utils.data.DataLoader(samples, 16, shuffle=True)
"""
STEPS_SCRIPT = f"""{PYTORCH_SCRIPT}
from common.frameworks.torch import State
from common.run import Run
def evaluate():
    return {{"error": model[1].weight.abs().mean().item()}}
with Run() as run:
    run.resume(State(model, optimizer))
"""
FOLDS_SCRIPT = """
import torch
from common.frameworks.torch import State
from common.run import Run
x = y = torch.linspace(0, 2, 256).reshape(32, 8)
halves = torch.arange(32).reshape(2, 16)
folds = [halves, halves.flip(0)]
def make_model():
    model = torch.nn.Linear(8, 1)
    return model, torch.optim.Adam(model.parameters())
def evaluate(model, rows):
    return model(x[rows]).square().mean().item()
def train_one_epoch(run, model, optimizer, rows):
    for indices in run.batches(len(rows), 4):
        optimizer.zero_grad()
        model(x[rows[indices]]).square().mean().backward()
        optimizer.step()
        run.step_done()
"""
LANGUAGE_MODEL = """
import torch
import transformers
transformers.set_seed(1)
config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
model = transformers.GPT2LMHeadModel(config)
samples = [{"input_ids": row, "labels": row} for row in torch.randint(16, (40, 8))]
"""
TRAINER_SCRIPT = f"""{LANGUAGE_MODEL}
arguments = transformers.TrainingArguments("out", report_to="none", dataloader_pin_memory=False)
trainer = transformers.Trainer(model, arguments, train_dataset=samples)
"""
ACCELERATE_SCRIPT = f"""{LANGUAGE_MODEL}
from accelerate import Accelerator
from common.frameworks.torch import State
from common.run import Run
accelerator = Accelerator(gradient_accumulation_steps=2)
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4)
loader = torch.utils.data.DataLoader(samples, 4, shuffle=True)
"""


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    found = re.findall(rf"(?s)```{language}\n(.*?)```", read(page))
    return [re.sub(r" +#.*", "", block) for block in found] if language == "sh" else found


def block_with(page, words, language="python"):
    (found,) = (block for block in blocks(page, language) if words in block)
    return found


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


@pytest.mark.parametrize("page", CHINESE)
def test_a_chinese_paragraph_is_one_line(page):
    """A line break inside a Chinese sentence renders as a space."""
    prose = re.sub(r"(?s)```.*?```", "", read(page))
    assert re.findall(r"(?m)^.+\n(?!\||- |\d+\. ).+", prose) == []


def test_the_code_names_only_pages_that_exist():
    sources = [*ROOT.glob("*.py"), *ROOT.glob("examples/*.*")]
    for package in ("benchmarks", "common", "tasks", "tools"):
        sources += ROOT.glob(f"{package}/**/*.py")
    named = {page for path in sources for page in re.findall(r"docs/[\w/.-]+\.md", read(path))}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_every_link_leads_somewhere():
    def anchors(path):
        titles = re.findall(r"(?m)^#+ (.*)", read(path))
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
            path = page.parent / target if target else page
            if not path.exists() or (anchor and anchor not in anchors(path)):
                broken.append((page.name, target, anchor))
    assert broken == []


def test_troubleshooting_quotes_real_messages():
    source = "".join(read(path) for path in ROOT.glob("common/**/*.py"))
    source = re.sub(r'"\s*\n\s*f?"', "", source)  # a message may be split over lines
    messages = re.findall(r"(?m)^\| `([^`]+)` \|", read("docs/troubleshooting.md"))
    assert len(messages) > 20 and [message for message in messages if message not in source] == []


def test_the_reference_has_every_call_of_run_with_its_arguments():
    page = read("docs/reference/calls.md")
    for name, member in vars(Run).items():
        if name.startswith("_"):
            continue
        documented = re.search(rf"\| `run\.{name}(\(.*?\))?` \|", page)
        arguments = list(inspect.signature(member).parameters)[1:] if inspect.isfunction(member) else []
        assert documented and re.findall(r"(?:[(*]|, )(\w+)", documented[1] or "") == arguments, name


def assert_stops_and_resumes(straight, stopped):
    straight.run()
    stopped.run("--stop_after_steps", 7)
    stopped.wipe()
    assert "Continuing 'checkpoint' from step 7" in stopped.run()
    assert stopped.outcome() == straight.outcome()


@pytest.mark.parametrize(
    ("page", "words", "script"),
    [
        pytest.param("README.md", "run.iterate", PYTORCH_SCRIPT, id="loop"),
        pytest.param("README.md", "trainer", TRAINER_SCRIPT, id="trainer"),
        pytest.param("docs/own-model.md", "accumulate=4", STEPS_SCRIPT, id="steps"),
        pytest.param(
            "docs/own-model.md", "accelerator", ACCELERATE_SCRIPT, id="accelerate", marks=pytest.mark.long
        ),
        pytest.param("docs/reference/calls.md", "class Slope", "", id="own state"),
    ],
)
def test_a_snippet_resumes_exactly(forked, tmp_path, page, words, script):
    indent = "    " if script == STEPS_SCRIPT else ""
    (tmp_path / "example.py").write_text(script + textwrap.indent(block_with(page, words), indent))
    assert_stops_and_resumes(*(forked(name, tmp_path / "example.py") for name in "ab"))


def test_the_folds_of_the_manual_survive_a_stop(forked, tmp_path):
    (tmp_path / "folds.py").write_text(
        FOLDS_SCRIPT + block_with("docs/own-model.md", "folds") + "print(scores)"
    )
    straight, stopped = (forked(name, tmp_path / "folds.py") for name in "ab")
    scores = straight.run().splitlines()[-1]
    stopped.run("--stop_after_steps", 2)
    stopped.wipe()
    assert stopped.run().splitlines()[-1] == scores and len(set(json.loads(scores))) == 2


def test_both_pages_give_the_same_lines_for_trainer():
    assert block_with("docs/own-model.md", "Resumable(run, trainer)") == block_with("README.md", "trainer")


@pytest.mark.long
def test_the_sharded_program_resumes_exactly_and_its_weights_are_joined(tmp_path):
    (tmp_path / "sharded.py").write_text(block_with("docs/own-model.md", "fully_shard"))
    machines = [Machine(tmp_path / name, tmp_path / "sharded.py") for name in "ab"]
    for machine in machines:
        with_two_ranks(machine, "torchrun")
    assert_stops_and_resumes(*machines)
    runs("pull", machines[1].store, "checkpoint", tmp_path / "weights")
    assert torch.load(tmp_path / "weights/checkpoint.pth")["state_dict"]["weight"].shape == (8, 8)


@pytest.mark.parametrize("page", TUTORIALS)
def test_a_tutorial_quotes_every_changed_line_of_its_example(page):
    example, quoted = read(f"examples/{TUTORIALS[page]}"), blocks(page, "python")
    assert all(block in example for block in quoted)
    assert all(line in "".join(quoted) for line in example.splitlines() if "  # new" in line)


@pytest.mark.campaign
@pytest.mark.parametrize("page", TUTORIALS)
def test_the_commands_of_a_tutorial(tmp_path, page):
    said = shell("set -e\n" + "".join(blocks(page, "sh")), tmp_path)
    assert re.search("`(Continuing .*?)`", read(page))[1] in said and "Identical" in said


@pytest.mark.campaign
def test_the_commands_that_go_back_and_fetch(tmp_path):
    said = shell("set -e\n" + "".join(blocks("docs/runs.md", "sh")), tmp_path)
    assert "Going back from step 700 to step 280" in said and (tmp_path / "compare.png").exists()
    assert (tmp_path / "output/train_lenet_ms/fork.mindir").exists()


@pytest.mark.long
def test_the_commands_that_train_further(tmp_path):
    shell("set -e\n" + block_with("docs/resuming.md", "--ckpt_load_name", "sh"), tmp_path)
    result = json.loads((tmp_path / "output/train_lenet_ms/second/result.json").read_text())
    assert (result["status"], result["epoch"]) == ("finished", 5)


@pytest.mark.long
def test_the_kill_demo_shows_a_resume(tmp_path):
    demo = next(block for block in blocks("README.md", "sh") if "kill -9" in block)
    said = shell(demo.replace(". .venv/bin/activate\n", "").replace("size 30", "size 6"), tmp_path)
    assert re.search(r"Continuing 'checkpoint' from step [1-9]", said), said
    result = json.loads((tmp_path / "output/safe/checkpoint/result.json").read_text())
    assert (result["status"], result["exact"]) == ("finished", True)
