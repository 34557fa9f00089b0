import random

import peft
import transformers

from common.frameworks.huggingface import Resumable
from common.run import Run


def sentences(count, seed):
    draw = random.Random(seed)
    rows = [draw.choices(range(16), k=8) for _ in range(count)]
    return [{"input_ids": row, "labels": row} for row in rows]


transformers.set_seed(0)
config = transformers.GPT2Config(
    vocab_size=16, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=2, eos_token_id=2
)
adapter = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), adapter)
arguments = transformers.TrainingArguments(
    "local/trainer",
    per_device_train_batch_size=4,
    learning_rate=0.02,
    num_train_epochs=3,
    eval_strategy="epoch",
    report_to="none",
    use_cpu=True,
    disable_tqdm=True,
)
trainer = transformers.Trainer(model, arguments, train_dataset=sentences(32, 0), eval_dataset=sentences(8, 1))

with Run() as run:
    Resumable(run, trainer).train()
