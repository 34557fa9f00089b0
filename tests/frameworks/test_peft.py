"""Each PEFT method resumes identically and publishes what trained, or is refused before it trains."""

import dataclasses
import json

import peft
import pytest
import torch
import transformers as hf

from common.frameworks.huggingface import Resumable
from common.run import Run
from common.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore")

IDS = torch.randint(16, (16, 6), generator=torch.Generator().manual_seed(0))
STEPS = 4
# What each method needs beyond its defaults, to fit a tiny model.
OPTIONS = {
    "ADALORA": {"total_step": STEPS},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "target_modules": None},
    "C3A": {"block_size": 8},
    "FOURIERFT": {"n_frequency": 8},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MISS": {"r": 8},
    "BONE": {"r": 8},
    "OFT": {"oft_block_size": 4},
    "P_TUNING": {"encoder_hidden_size": 8},
    "PREFIX_TUNING": {"prefix_projection": True, "encoder_hidden_size": 8},
    "PSOFT": {"r": 4},
    "RANDLORA": {"r": 4},
    "ROAD": {"group_size": 4},
    "SHIRA": {"r": 2, "random_seed": 1},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [1, 2]},
    "VBLORA": {"vector_length": 8},
    "WAVEFT": {"n_frequency": 8},
}
# These need further inputs or other adapters, so they are no plain fine-tuning under Trainer.
LEFT_OUT = ("CPT", "MULTITASK_PROMPT_TUNING", "POLY", "XLORA")
KINDS_OF_LORA = {
    "dora": {"use_dora": True},
    "pissa_niter": {"init_lora_weights": "pissa_niter_4"},
    "olora": {"init_lora_weights": "olora"},
    "with_head": {"modules_to_save": ["lm_head"]},
}
METHODS = [each.name for each in peft.PEFT_TYPE_TO_CONFIG_MAPPING if each.name not in LEFT_OUT]
WAYS = ["plain", "two adapters", "bfloat16", "model_init"]
USUAL = [(method, "plain") for method in ("PREFIX_TUNING", "P_TUNING", "ADALORA", "VERA", "pissa_niter")]
USUAL += [("LORA", way) for way in (*WAYS[1:], "unfrozen")]


def config_of(method):
    if method in KINDS_OF_LORA:
        return peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", **KINDS_OF_LORA[method])
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType[method]]
    usual = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"], "num_virtual_tokens": 2}
    names = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: each for name, each in (usual | OPTIONS.get(method, {})).items() if name in names})


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    folder = tmp_path_factory.mktemp("base")
    hf.set_seed(0)
    hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=16, **sizes)).save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("common.run.progress.plots.optional", lambda module, output: None)


def load_base(base, way):
    return hf.AutoModelForCausalLM.from_pretrained(base).to(
        torch.bfloat16 if way == "bfloat16" else torch.float32
    )


def make_model(base, method, way):
    hf.set_seed(1)
    model = peft.get_peft_model(load_base(base, way), config_of(method))
    if way == "two adapters":
        model.add_adapter("second", config_of(method))
        model.set_adapter("second")
    for name, parameter in model.named_parameters() if way in ("model_init", "unfrozen") else ():
        parameter.requires_grad |= name.endswith("model.norm.weight")
    return model


def trainer_of(folder, make, way="plain", **more):
    options = {"max_steps": STEPS, "learning_rate": 0.05, "per_device_train_batch_size": 4, **more}
    arguments = hf.TrainingArguments(
        folder / "trainer", use_cpu=True, disable_tqdm=True, report_to="none", **options
    )
    samples = [{"input_ids": row, "labels": row} for row in IDS]
    model = {"model_init": lambda: make()} if way == "model_init" else {"model": make()}
    return hf.Trainer(args=arguments, train_dataset=samples, eval_dataset=samples[:4], **model)


def train(folder, trainer, others=(), **settings):
    with Run(Settings(train_url=str(folder), **settings)) as run:
        Resumable(run, trainer, others=others).train()
    return trainer.model


def outputs_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS[:2]).logits.float()


@pytest.mark.parametrize(
    ("method", "way"),
    [
        *USUAL,
        *(
            pytest.param(method, way, marks=pytest.mark.campaign)
            for method in (*METHODS, *KINDS_OF_LORA)
            for way in WAYS
            if (method, way) not in USUAL
        ),
    ],
)
def test_it_resumes_and_publishes_what_trained(tmp_path, base, method, way):
    def make():
        return make_model(base, method, way)

    try:
        stock = trainer_of(tmp_path, make, way, save_strategy="no")
        stock.train()
    except Exception as error:
        pytest.skip(f"the stock Trainer cannot train this: {error!r}")
    expected, store = outputs_of(stock.model), tmp_path / "store"
    train(store, trainer_of(tmp_path, make, way), stop_after_steps=2)
    for _ in range(2):  # the second finds it finished
        assert torch.equal(outputs_of(train(store, trainer_of(tmp_path, make, way))), expected)
    assert json.loads((store / "checkpoint/result.json").read_text())["exact"]
    hf.set_seed(2)
    opened = peft.PeftModel.from_pretrained(load_base(base, way), store / "checkpoint/last")
    torch.testing.assert_close(outputs_of(opened), expected, rtol=0, atol=0.02 if way == "bfloat16" else 1e-5)


def test_the_best_weights_are_those_that_trained(tmp_path, base):
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trainer_of(tmp_path, lambda: make_model(base, "PREFIX_TUNING", "plain"), **options)
    train(tmp_path / "store", trainer)
    best = json.loads((tmp_path / "store/checkpoint/result.json").read_text())["best"]
    assert best["step"] < STEPS and trainer.evaluate()["eval_loss"] == best["eval_loss"]


def test_transformers_opens_an_adapter_with_its_statistics(tmp_path):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    hf.ResNetForImageClassification(config).save_pretrained(tmp_path / "base")
    images = torch.randn(8, 3, 8, 8) + 2
    model = hf.ResNetForImageClassification.from_pretrained(tmp_path / "base")
    trainer = trainer_of(
        tmp_path, lambda: peft.get_peft_model(model, peft.LoraConfig(target_modules=["convolution"]))
    )
    trainer.train_dataset = [{"pixel_values": image, "labels": 0} for image in images]
    expected = train(tmp_path / "store", trainer).eval()(pixel_values=images).logits
    opened = hf.AutoModelForImageClassification.from_pretrained(tmp_path / "store/checkpoint/last")
    torch.testing.assert_close(opened.eval()(pixel_values=images).logits, expected)


def test_adapters_that_are_active_together_are_refused(tmp_path, base, capsys):
    model = make_model(base, "LORA", "two adapters")
    model.base_model.set_adapter(["default", "second"])
    with pytest.raises(SystemExit):
        train(tmp_path / "store", trainer_of(tmp_path, lambda: model))
    assert "train one at a time" in capsys.readouterr().err


def test_a_module_beside_the_model_comes_back(tmp_path, base):
    def ends_with(store, **settings):
        trainer, beside = trainer_of(tmp_path, lambda: load_base(base, "plain")), torch.nn.BatchNorm1d(1)
        compute_loss = trainer.compute_loss

        def scaled_loss(*args, **options):
            loss = compute_loss(*args, **options)
            beside(torch.stack([loss, 2 * loss]).detach()[:, None])
            return loss * beside.running_mean.item()

        trainer.compute_loss = scaled_loss
        return outputs_of(train(tmp_path / store, trainer, [beside], **settings))

    ends_with("broken", stop_after_steps=2)
    assert torch.equal(ends_with("broken"), ends_with("straight"))


def test_a_run_shows_only_the_settings_that_it_used(tmp_path, base, capsys):
    def trainer(steps):
        options = {"max_steps": steps, "eval_strategy": "steps", "eval_steps": 2, "learning_rate": 0.0}
        return trainer_of(tmp_path, lambda: load_base(base, "plain"), **options)

    store = tmp_path / "store"
    train(store, trainer(4))
    assert capsys.readouterr().out.count("step 2/4") == 0  # Trainer has printed that evaluation
    assert "step 2/4" in (store / "checkpoint/train.log").read_text()
    names = [line.partition(":")[0] for line in (store / "checkpoint/config.yaml").read_text().splitlines()]
    assert "trainer.learning_rate" in names and not {"epoch_size", "batch_size", "lr"} & set(names)
    train(store, trainer(2), ckpt_load_name="checkpoint", ckpt_save_name="more")
    result = json.loads((store / "more/result.json").read_text())
    assert (result["evaluations"], result["best"]["step"]) == (3, 2) and "epoch" not in result
