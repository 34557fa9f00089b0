"""Small programs on other people's libraries: python libraries.py --program NAME

Each prints the digest of the model that it ends with. Nothing is downloaded.
"""

import argparse
import functools
import random
from pathlib import Path

import tokenizers
import torch
import transformers as hf
from torch import nn
from torch.utils.data import DataLoader

from common.frameworks.generic.in_use import digest_of
from common.frameworks.huggingface import Resumable
from common.frameworks.torch import State
from common.run import Run
from tests.programs.stops import stop_if_told

WORDS = ["[PAD]", "[EOS]", "[UNK]", *"abcdefghijklm"]
SIZES = {
    "vocab_size": 16,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
ARGUMENTS = {"max_steps": 24, "per_device_train_batch_size": 4, "learning_rate": 0.01, "report_to": "none"}
ARGUMENTS |= {"output_dir": "local/trainer", "use_cpu": True, "bf16": False, "disable_tqdm": True}


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", eos_token="[EOS]")


def table(*columns):
    import datasets

    draw = random.Random(0)
    texts = {name: [" " + " ".join(draw.choices(WORDS[3:], k=5)) for _ in range(36)] for name in columns}
    return datasets.Dataset.from_dict(texts)


def llama(**options):
    hf.LlamaForCausalLM(hf.LlamaConfig(attention_dropout=0.1, **SIZES)).save_pretrained("base")
    return hf.AutoModelForCausalLM.from_pretrained("base", **options)


def with_trainer(run, trainer, *others):
    class Stop(hf.TrainerCallback):
        def on_step_end(self, *_, **__):
            stop_if_told(run)

    trainer.add_callback(Stop())
    Resumable(run, trainer, others=others).train()
    return trainer.model


def sft(run, **loading):
    import peft
    import trl

    arguments = trl.SFTConfig(gradient_accumulation_steps=2, **ARGUMENTS)
    adapter = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")
    parts = {"train_dataset": table("text"), "processing_class": tokenizer(), "peft_config": adapter}
    return with_trainer(run, trl.SFTTrainer(llama(**loading), arguments, **parts))


def sft_in_4_bits(run):
    return sft(run, quantization_config=hf.BitsAndBytesConfig(load_in_4bit=True), device_map="cpu")


def dpo(run):
    import trl

    arguments = trl.DPOConfig(sync_ref_model=True, ref_model_sync_steps=2, **ARGUMENTS)
    parts = {"train_dataset": table("prompt", "chosen", "rejected"), "processing_class": tokenizer()}
    trainer = trl.DPOTrainer(llama(), llama(), arguments, **parts)
    return with_trainer(run, trainer, trainer.ref_model)


def sentences(run):
    import sentence_transformers as st
    from sentence_transformers.losses import SoftmaxLoss

    hf.BertModel(hf.BertConfig(**SIZES)).save_pretrained("base")
    tokenizer().save_pretrained("base")
    model = st.SentenceTransformer("base", device="cpu")
    loss, pairs = SoftmaxLoss(model, 64, 2), table("first", "second").add_column("label", [0, 1] * 18)
    arguments = st.SentenceTransformerTrainingArguments(**ARGUMENTS)
    return with_trainer(
        run, st.SentenceTransformerTrainer(model, arguments, pairs, loss=loss), loss.classifier
    )


def loop(run, state, loader, loss_of, optimizer, after_step=int):
    run.resume(state, "random numbers")
    for _ in run.epochs():
        for batch in run.iterate(loader):
            optimizer.zero_grad()
            (loss := loss_of(batch)).backward()
            optimizer.step()
            after_step()
            stop_if_told(run)
            run.step_done(loss=loss)
        run.epoch_done()


def diffusion(run):
    import diffusers
    from diffusers.training_utils import EMAModel

    blocks = {
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
        "block_out_channels": [32],
    }
    net, noising = diffusers.UNet2DModel(4, 1, 1, layers_per_block=1, **blocks), diffusers.DDPMScheduler(10)
    optimizer, average = torch.optim.AdamW(net.parameters()), EMAModel(net.parameters(), use_ema_warmup=True)

    def loss_of(images):
        noise, times = torch.randn_like(images), torch.randint(10, [len(images)])
        return (net(noising.add_noise(images, noise, times), times).sample - noise).square().mean()

    loader = DataLoader(torch.randn(32, 1, 4, 4), 4, shuffle=True)
    after_step = functools.partial(average.step, list(net.parameters()))
    loop(run, State(net, optimizer, average), loader, loss_of, optimizer, after_step)
    average.copy_to(net.parameters())
    return net


def linear_in_4_bits(run):
    import bitsandbytes

    net = nn.Sequential(bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4"), nn.Linear(64, 1)).to("cpu")
    optimizer, loader = (
        torch.optim.Adam(net[1].parameters()),
        DataLoader(torch.randn(32, 64), 4, shuffle=True),
    )
    loop(run, State(net, optimizer), loader, lambda x: (net(x) - 1).square().mean(), optimizer)
    return net


def timm_loader(run):
    import timm.data
    from PIL import Image

    for number in range(32):
        (folder := Path("images", str(number % 2))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(torch.randint(255, (16, 16, 3), dtype=torch.uint8).numpy()).save(
            folder / f"{number}.png"
        )
    options = {"is_training": True, "re_prob": 0.5, "auto_augment": "rand-m5", "device": torch.device("cpu")}
    loader = timm.data.create_loader(timm.data.ImageDataset("images"), (3, 8, 8), 4, num_workers=1, **options)
    net = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    optimizer = torch.optim.Adam(net.parameters())
    loop(
        run, State(net, optimizer), loader, lambda b: nn.functional.cross_entropy(net(b[0]), b[1]), optimizer
    )
    return net


parser = argparse.ArgumentParser()
parser.add_argument("--program")
hf.set_seed(0)
with Run(parser, epoch_size=3) as run:
    model = globals()[run.args.program](run)
print("ended with", digest_of(list(model.parameters())))
