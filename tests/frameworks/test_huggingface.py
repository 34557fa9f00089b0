"""Hugging Face's Trainer, killed and resumed."""

import json
import sys

import pytest

from tests.harness.launchers import run_two
from tests.harness.support import ROOT, ForkedMachine, Machine, runs, start_fork_server
from tools.check_resume import check

pytestmark = pytest.mark.xdist_group("huggingface")

SCRIPT = ROOT / "tests/programs/trainer_user.py"


@pytest.fixture(scope="module")
def server():
    with start_fork_server(
        "common.frameworks.huggingface", "peft", "transformers.models.gpt2.modeling_gpt2"
    ) as server:
        yield server


@pytest.fixture
def machine(server, tmp_path):
    return lambda name, program: ForkedMachine(server, tmp_path / name, SCRIPT, ["--program", program])


def ended(machine, rank=""):
    return json.loads((machine.folder / f"ended{rank}.json").read_text())


def with_arguments(**arguments):
    return {"ARGUMENTS": json.dumps(arguments)}


@pytest.mark.parametrize(
    "program",
    [
        "full",
        "lora",
        "stops_early",
        "masked_words",
        pytest.param("batch_norm_and_workers", marks=pytest.mark.long),
        "renamed_when_saved",
        pytest.param("added_adapter", marks=pytest.mark.long),
        pytest.param("stream", marks=pytest.mark.long),
        pytest.param("seq2seq", marks=pytest.mark.long),
    ],
)
def test_kills_and_a_signal_end_with_the_bits_of_the_stock_trainer(machine, program):
    stock, broken = machine("stock", program), machine("broken", program)
    stock.run("--stock")
    broken.run("--save_every_steps", 3, env={"DIE_AT": "6"}, status=-9)
    broken.wipe()
    said = broken.run(env={"TERMINATE_AT": "9"}, status=143)
    broken.wipe()
    said += broken.run("--stop_after_steps", 2)
    broken.wipe()
    said += broken.run()
    assert "from step 9 of" in said and "from step 11 of" in said and "Resume checked" in said
    assert ended(broken) == ended(stock) and broken.result()["exact"], said
    assert not list(broken.store.rglob("checkpoint-*")) and not list(broken.store.rglob("*.bin"))

    broken.wipe()
    (broken.folder / "ended.json").unlink()
    assert "already finished" in broken.run()
    assert ended(broken) == ended(stock)


def test_the_published_folder_opens_and_the_run_evaluates_and_trains_further(machine):
    import transformers

    full = machine("full", "full")
    full.run()
    best = full.store / "checkpoint/best"
    assert transformers.AutoModelForCausalLM.from_pretrained(best).config.n_embd == 16
    assert transformers.AutoTokenizer.from_pretrained(best).mask_token_id == 1
    assert [row["step"] for row in full.rows()] == [5, 10, 15] and "15/15" in runs("list", full.store)

    said = full.run("--mode=eval", "--ckpt_load_name=checkpoint")
    assert json.loads(said.splitlines()[-1]) == {"eval_loss": full.result()["best"]["eval_loss"]}
    assert "trained on other data" in full.run(env={"DATA_SEED": "5"}, status=2)
    full.run("--ckpt_load_name=checkpoint", "--ckpt_save_name=more", env=with_arguments(num_train_epochs=1))
    rows = full.rows("more")
    assert [row["step"] for row in rows] == [5, 10, 15, 20] and rows[3]["loss"] < rows[0]["loss"]


def test_other_arguments_or_another_base_model_are_another_command(machine):
    lora = machine("lora", "lora")
    assert "about every 300 s" not in lora.run("--stop_after_steps", 6)
    assert "trainer.weight_decay was 0.0" in lora.run(env=with_arguments(weight_decay=0.1), status=2)
    assert "trainer.base_model was" in lora.run(env={"MODEL_SEED": "1"}, status=2)
    assert "auto_find_batch_size" in lora.run(env=with_arguments(auto_find_batch_size=True), status=2)
    assert "learning_rate=run.cfg.lr" in lora.run("--lr", 0.5, status=2)
    lora.run("--stop_after_steps", 1, env=with_arguments(logging_steps=1))

    before = (lora.store / "checkpoint/last/adapter_model.safetensors").read_bytes()
    fork = "--ckpt_load_name=checkpoint", "--ckpt_save_name=fork"
    lora.run(*fork, env=with_arguments(learning_rate=0.0))
    assert lora.result("fork")["step"] == 14
    assert (lora.store / "fork/last/adapter_model.safetensors").read_bytes() == before


@pytest.mark.long
def test_two_ranks(tmp_path):
    stock, broken = (Machine(tmp_path / name, SCRIPT, ["--program=lora"]) for name in ("stock", "broken"))
    run_two(stock, ["--stock"], ["--stock"])
    run_two(broken, *[["--stop_after_steps", 7]] * 2)
    broken.wipe()
    run_two(broken)
    assert ended(broken) == ended(stock) and broken.result()["exact"]
    assert ended(broken, 1)["weights"] == ended(stock)["weights"]


@pytest.mark.campaign
def test_the_lora_example_passes_the_checker(tmp_path):
    flags = "--steps=6", "--eval_steps=3", "--context=16", "--batch_size=2", "--val_samples=4"
    assert check([sys.executable, str(ROOT / "examples/train_hf_lora.py"), *flags], tmp_path) == ""
