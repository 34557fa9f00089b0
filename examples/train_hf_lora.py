"""Fine-tune a language model with LoRA, under Hugging Face's Trainer.

The lines that end in "# new" make it resumable. Copy it beside common/. It needs the huggingface extra.

python train_hf_lora.py
python train_hf_lora.py --model models/distilgpt2 --text notes.txt --steps 2000 --train_url obs://bucket/lora

--model is a name on the hub, or a local folder for a job with no internet.
Without --text, it learns from the part of Python's manual that comes with Python.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
    set_seed,
)

from common.frameworks.huggingface import Resumable  # new
from common.run import Run  # new


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--eval_steps", type=int, default=20)
    parser.add_argument("--batch_size", type=int, default=4, help="on each device")
    parser.add_argument("--lr", type=float, default=0.002)
    parser.add_argument("--lora_rank", type=int, default=8)
    parser.add_argument("--context", type=int, default=64, help="the tokens in a sample")
    parser.add_argument("--val_samples", type=int, default=16, help="held out from the end of the text")
    parser.add_argument("--seed", type=int, default=1)
    return parser.parse_known_args()[0]  # new: this leaves flags such as --train_url to Run


def make_trainer(args: argparse.Namespace) -> Trainer:
    set_seed(args.seed)  # before the adapter gets its first weights
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model)
    adapter = LoraConfig(
        r=args.lora_rank, lora_alpha=2 * args.lora_rank, lora_dropout=0.05, task_type="CAUSAL_LM"
    )

    text = args.text.read_text(encoding="utf-8") if args.text else "".join(topics.values())
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.context, args.context)]
    if len(samples) <= args.val_samples:
        raise SystemExit(f"the text has only {len(samples)} samples: lower --val_samples or --context.")

    arguments = TrainingArguments(
        "output/train_hf_lora",
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.lr,
        eval_strategy="steps",
        eval_steps=args.eval_steps,
        seed=args.seed,
        dataloader_pin_memory=False,
        report_to="none",
    )
    return Trainer(
        get_peft_model(model, adapter),
        arguments,
        default_data_collator,
        train_dataset=samples[: -args.val_samples],
        eval_dataset=samples[-args.val_samples :],
        processing_class=tokenizer,
    )


def main() -> None:
    args = parse_flags()
    trainer = make_trainer(args)
    with Run(args, free=["model", "text"]) as run:  # new
        Resumable(run, trainer, data=args.text or "").train()  # new: it was trainer.train()


if __name__ == "__main__":
    main()
