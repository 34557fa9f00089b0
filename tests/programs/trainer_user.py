"""Programs around Hugging Face's Trainer: python trainer_user.py --program NAME [--stock]

Each writes the digest of the model that it ends with, and Trainer's log, to ended.json.
DIE_AT kills it during that step, once what it saved is uploaded. TERMINATE_AT sends it a SIGTERM there.
"""

import argparse
import hashlib
import json
import os
import random
import signal
from pathlib import Path

import peft
import tokenizers
import torch
import transformers as hf

from common.frameworks.huggingface import Resumable
from common.run import Run

WORDS = ["[PAD]", "[MASK]", "[UNK]", *"abcdefghijklm"]


def make_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "[UNK]"))
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", mask_token="[MASK]")


def sentences(count, seed):
    draw = random.Random(seed)
    return [{"input_ids": draw.choices(range(3, 16), k=draw.randint(4, 12))} for _ in range(count)]


def gpt():
    config = hf.GPT2Config(vocab_size=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=2, eos_token_id=2)
    return hf.GPT2LMHeadModel(config)


class Noisy(torch.utils.data.Dataset):
    def __init__(self, count):
        self.images = torch.randn(count, 3, 8, 8)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return {"pixel_values": self.images[index] + torch.randn(3, 8, 8), "labels": index % 2}


class Stream(torch.utils.data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(sentences(20, self.epoch))


class Faults(hf.TrainerCallback):
    run = None

    def on_step_end(self, args, state, control, **_):
        if str(state.global_step) == os.environ.get("DIE_AT"):
            self.run.wait_until_saved()
            os.killpg(0, signal.SIGKILL)
        if str(state.global_step) == os.environ.get("TERMINATE_AT"):
            os.kill(os.getpid(), signal.SIGTERM)


def full():
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch", "num_train_epochs": 3}
    return {"model": gpt()}, {**options, "eval_on_start": True, "save_strategy": "epoch"}


def lora():
    config = peft.LoraConfig(
        r=2,
        target_modules=["c_attn", "c_fc", "c_proj"],
        lora_dropout=0.1,
        fan_in_fan_out=True,
        task_type="CAUSAL_LM",
    )
    options = {"max_steps": 14, "eval_strategy": "steps", "eval_steps": 4, "save_steps": 4}
    return {"model": peft.get_peft_model(gpt(), config)}, {**options, "load_best_model_at_end": True}


def stops_early():
    scores = {2: 0.1, 4: 0.9}

    def compute_metrics(_):
        return {"quality": scores.get(trainer.state.global_step, 0.2)}

    parts = {"model": gpt(), "compute_metrics": compute_metrics, "callbacks": [hf.EarlyStoppingCallback(4)]}
    options = {"max_steps": 30, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    return parts, {**options, "load_best_model_at_end": True, "metric_for_best_model": "quality"}


def masked_words():
    config = hf.BertConfig(
        vocab_size=16, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    collator = hf.DataCollatorForLanguageModeling(make_tokenizer(), mlm_probability=0.4)
    is_4 = hf.__version__.startswith("4")
    grouping = {"group_by_length": True} if is_4 else {"train_sampling_strategy": "group_by_length"}
    return {"model": hf.BertForMaskedLM(config), "data_collator": collator}, {"max_steps": 14, **grouping}


def batch_norm_and_workers():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    adapter = peft.LoraConfig(r=2, target_modules=["convolution"], modules_to_save=["classifier"])
    model = peft.get_peft_model(hf.ResNetForImageClassification(config), adapter)
    parts = {"model": model, "train_dataset": Noisy(36), "data_collator": hf.default_data_collator}
    return parts, {"max_steps": 14, "dataloader_num_workers": 1, "remove_unused_columns": False}


def renamed_when_saved():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = hf.ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    hf.ViTForImageClassification(config).save_pretrained("base")
    parts = {"model": hf.ViTForImageClassification.from_pretrained("base"), "train_dataset": Noisy(36)}
    return {**parts, "data_collator": hf.default_data_collator}, {"max_steps": 14}


def added_adapter():
    model = gpt()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    model.transformer.ln_f.requires_grad_()
    return {"model": model}, {"max_steps": 14}


def stream():
    return {"model": gpt(), "train_dataset": Stream()}, {"max_steps": 14}


def seq2seq():
    config = hf.T5Config(
        vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    pairs = [{**row, "labels": row["input_ids"][::-1]} for row in sentences(36, 0)]
    parts = {
        "model": hf.T5ForConditionalGeneration(config),
        "train_dataset": pairs,
        "eval_dataset": pairs[:4],
    }
    parts["data_collator"] = hf.DataCollatorForSeq2Seq(make_tokenizer())
    parts["compute_metrics"] = lambda found: {"accuracy": (found.predictions == 5).mean()}
    options = {"max_steps": 14, "eval_strategy": "steps", "eval_steps": 7}
    return parts, {**options, "predict_with_generate": True, "generation_max_length": 4}


parser = argparse.ArgumentParser()
parser.add_argument("--program")
parser.add_argument("--stock", action="store_true")
flags = parser.parse_known_args()[0]

hf.set_seed(int(os.environ.get("MODEL_SEED", 0)))
parts, options = globals()[flags.program]()
usual = {"per_device_train_batch_size": 4, "learning_rate": 0.02, "logging_steps": 4, "report_to": "none"}
usual["use_cpu"] = True
options = {**usual, **options, **json.loads(os.environ.get("ARGUMENTS", "{}"))}
is_seq2seq = flags.program == "seq2seq"
arguments = (hf.Seq2SeqTrainingArguments if is_seq2seq else hf.TrainingArguments)(
    "local/trainer", disable_tqdm=True, **options
)
usual = {
    "train_dataset": sentences(36, int(os.environ.get("DATA_SEED", 0))),
    "eval_dataset": sentences(8, 1),
    "processing_class": make_tokenizer(),
}
usual["data_collator"] = hf.DataCollatorForLanguageModeling(make_tokenizer(), mlm=False)
trainer = (hf.Seq2SeqTrainer if is_seq2seq else hf.Trainer)(args=arguments, **{**usual, **parts})
trainer.add_callback(Faults())

if flags.stock:
    trainer.train()
else:
    with Run(argparse.Namespace(program=flags.program)) as Faults.run:
        Resumable(Faults.run, trainer).train()

weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in trainer.model.state_dict().values())
losses = [[row["step"], row.get("loss"), row.get("eval_loss")] for row in trainer.state.log_history]
ended = {"weights": hashlib.sha256(weights).hexdigest(), "log": [row for row in losses if row[1] or row[2]]}
Path(f"ended{arguments.process_index or ''}.json").write_text(json.dumps(ended))
