"""A small character-level GPT that trains by steps, with no epochs.

The lines that end in "# new" make it resumable. Copy it beside common/.

python train_torch_gpt.py
python train_torch_gpt.py --text input.txt --steps 5000 --layers 6 --width 384 --train_url obs://bucket/gpt
torchrun --nproc_per_node 2 train_torch_gpt.py --sharded

Without --text, it learns from the part of Python's manual that comes with Python.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler

from common.frameworks.torch import State, device, parallel, set_learning_rate, setup  # new
from common.run import Run  # new

HEAD_WIDTH = 32
WARMUP_SHARE = 0.05
VAL_SHARE = 0.05
MAX_VAL_WINDOWS = 256


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--eval_every", type=int, default=100, help="in steps")
    parser.add_argument("--batch_size", type=int, default=16, help="on each device")
    parser.add_argument("--lr", type=float, default=0.005, help="the highest learning rate")
    parser.add_argument("--context", type=int, default=64, help="the characters that the model sees")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=64, help=f"a multiple of {HEAD_WIDTH}")
    parser.add_argument("--dropout", type=float, default=0.05)
    parser.add_argument(
        "--sharded", action="store_true", help="under torchrun: spread the model over the ranks"
    )
    return parser.parse_known_args()[0]  # new: this leaves flags such as --train_url to Run


class Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # (batch, time, width)
        heads = self.to_heads(x).unflatten(2, (3, -1, HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4)  # each is (batch, head, time, HEAD_WIDTH)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.from_heads(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(x))


class GPT(nn.Module):
    def __init__(self, characters: int, args: argparse.Namespace) -> None:
        super().__init__()
        self.characters = nn.Embedding(characters, args.width)
        self.positions = nn.Embedding(args.context, args.width)
        self.blocks = nn.ModuleList(Block(args.width, args.dropout) for _ in range(args.layers))
        self.norm = nn.LayerNorm(args.width)
        self.head = nn.Linear(args.width, characters)

    def forward(self, codes: torch.Tensor) -> torch.Tensor:  # (batch, time) to (batch, time, characters)
        x = self.characters(codes) + self.positions(torch.arange(codes.shape[1], device=codes.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def shard(model: GPT, place: torch.device) -> nn.Module:
    """Each rank keeps a part of each layer, and fetches the rest only while that layer runs."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard  # from PyTorch 2.6 on

    mesh = init_device_mesh(place.type, (torch.distributed.get_world_size(),))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    return model


def loss_of(model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
    """Each character of a window is predicted from those before it."""
    return functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def learning_rate(highest: float, fraction: float) -> float:
    """A short warm-up, and then a cosine."""
    return highest * min(fraction / WARMUP_SHARE, 1) * (0.55 + 0.45 * math.cos(math.pi * fraction))


def main() -> None:
    args = parse_flags()
    text = args.text.read_text(encoding="utf-8") if args.text else "".join(topics.values())
    alphabet = {character: code for code, character in enumerate(sorted(set(text)))}
    codes = torch.tensor([alphabet[character] for character in text])
    val_size = max(int(VAL_SHARE * len(codes)), args.context + 1)
    train_windows = codes[:-val_size].unfold(0, args.context + 1, args.context)
    val_windows = codes[-val_size:].unfold(0, args.context + 1, args.context)[:MAX_VAL_WINDOWS]

    with Run(args, setup, free=["text", "sharded"]) as run:  # new
        place = device(run.cfg)  # new
        sampler = DistributedSampler(train_windows, run.group.size, run.group.rank)  # new
        loader = DataLoader(train_windows, args.batch_size, sampler=sampler)
        torch.manual_seed(run.cfg.seed)
        model = GPT(len(alphabet), args).to(place)
        trained = shard(model, place) if args.sharded and run.group.size > 1 else parallel(model)  # new
        optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99))
        run.resume(State(model, optimizer), data=args.text or f"{len(text)} characters")  # new

        @torch.no_grad()
        def evaluate() -> dict[str, float]:
            model.eval()
            batches = val_windows.to(place).split(args.batch_size)
            total = sum(loss_of(model, batch).item() * len(batch) for batch in batches)
            model.train()
            return {"val_loss": total / len(val_windows)}

        for windows in run.steps(loader, args.steps, args.eval_every, evaluate):  # new
            set_learning_rate(optimizer, learning_rate(args.lr, run.fraction(ahead=1)))  # new
            loss = loss_of(trained, windows.to(place))
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            run.step_done(loss=loss)  # new


if __name__ == "__main__":
    main()
