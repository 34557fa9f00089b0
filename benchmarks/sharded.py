"""Two ranks with a sharded state on a real S3 server: python -m benchmarks.sharded

It measures the bytes that each rank moves, its extra memory, and the stall beside that of `dcp.async_save`.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks import measure
from benchmarks.seaweed import seaweed
from common.frameworks.torch import State, setup
from common.run import Run
from common.storage.s3 import S3Store

WIDTH = 2048
LAYER_BYTES = 12 * WIDTH * WIDTH  # with Adam's two moments
SAVES = 4


def count_bytes() -> Counter[str]:
    moved: Counter[str] = Counter()
    put, fetch = S3Store.put, S3Store.fetch

    def counted_put(store: S3Store, source: Path, key: str) -> None:
        moved["sent"] += source.stat().st_size
        put(store, source, key)

    def counted_fetch(store: S3Store, key: str, target: Path) -> str:
        digest = fetch(store, key, target)
        moved["fetched"] += target.stat().st_size
        return digest

    for name, method in (("put", counted_put), ("fetch", counted_fetch)):
        setattr(S3Store, name, method)
    return moved


def watch_memory() -> list[int]:
    samples, process = [], psutil.Process()

    def sample() -> None:
        while True:
            samples.append(process.memory_info().rss)
            time.sleep(0.01)

    threading.Thread(target=sample, daemon=True).start()
    return samples


def one_rank() -> None:
    moved = count_bytes()
    with Run(setup=setup, layers=0, epoch_size=2, batch_size=1, save_every_steps=2, keep_last=1) as run:
        cfg: Any = run.cfg
        size, rank = cfg.layers * LAYER_BYTES, run.group.rank
        net = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(cfg.layers)))
        fully_shard(net, mesh=init_device_mesh("cpu", (run.group.size,)))
        optimizer = torch.optim.Adam(net.parameters())
        began = time.monotonic()
        if run.resume(State(net, optimizer)):
            seconds = time.monotonic() - began
            print(
                f"= rank {rank} fetched {moved['fetched'] / size:.2f}x the state, and resumed in {seconds:.1f} s"
            )
            return
        for parameter in net.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        before, memory = psutil.Process().memory_info().rss, watch_memory()
        waits, deliveries = [], []
        for _ in run.batches(4 * (SAVES + 1))[: 2 * SAVES]:
            run.group.gather([0])
            waits.append(measure.seconds(run.step_done))
            deliveries.append(measure.seconds(run.wait_until_saved))
        checks, stalls, saves = waits[2::2], waits[1::2], deliveries[1::2]  # every second step saves
        run.group.gather([0])
        extra, sent = max(memory) - before, moved["sent"] / SAVES
        theirs = [async_save_stall(net, optimizer, run.scratch / str(number)) for number in range(SAVES)]
        ours, peer = statistics.median(stalls[1:]), statistics.median(theirs[1:])
        print(
            f"= rank {rank}, state {size / 1e9:.2f} GB: sent {sent / size:.2f}x, extra memory {extra / size:.2f}x, "
            f"stall {ours:.2f} s, {ours / peer:.2f}x that of dcp.async_save ({peer:.2f} s); "
            f"first stall {stalls[0]:.2f} s against {theirs[0]:.2f} s; delivery {statistics.median(saves):.1f} s; "
            f"the resume check at the next step {statistics.median(checks):.2f} s"
        )


def async_save_stall(net: torch.nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> float:
    torch.distributed.barrier()
    began = time.monotonic()
    saving = checkpoint.async_save(dict(zip("mo", get_state_dict(net, optimizer))), checkpoint_id=folder)
    stall = time.monotonic() - began
    saving.result()
    return stall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--state_mb", type=int, default=1000)
    layers = round(parser.parse_args().state_mb * 1e6 / LAYER_BYTES)
    with tempfile.TemporaryDirectory() as server, seaweed(Path(server)) as url:
        for _ in ("save", "restart"):
            with tempfile.TemporaryDirectory() as disk:
                launcher = "-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --local-addr=127.0.0.1"
                flags = f"--layers={layers}", f"--output_dir={disk}", f"--train_url={url}/job"
                said = measure.python(*launcher.split(), "-m", "benchmarks.sharded", *flags).output
            print(*(line[2:] for line in said.splitlines() if line.startswith("= ")), sep="\n")


if __name__ == "__main__":
    one_rank() if any(word.startswith("--layers") for word in sys.argv) else main()
