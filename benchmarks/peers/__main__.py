"""The same kills against each framework's own checkpointing: python -m benchmarks.peers (needs torchdata)"""

from __future__ import annotations

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.measure import ROOT
from benchmarks.peers.task import BATCH, SAMPLES, SAVE_EVERY

CONTENDERS = {
    "MindSpore ModelCheckpoint": ("mindspore", "stock"),
    "Ours, MindSpore": ("mindspore", "ours"),
    "Lightning ModelCheckpoint": ("torch", "stock"),
    "Our SaveCheckpoint": ("torch", "callback"),
    "Ours, PyTorch": ("torch", "ours"),
    "Hugging Face Trainer": ("trainer", "stock"),
    "Ours, Trainer": ("trainer", "ours"),
    "Keras BackupAndRestore": ("keras", "stock"),
    "Ours, Keras": ("keras", "ours"),
}
KILLS = (9, 13, 17)  # within an epoch, just after the best epoch's end, and within the next
NARROW, WIDE = 16, 3000  # the wide one has 108 MB of weights and Adam moments
STEPS = SAMPLES // BATCH


def start(contender: tuple[str, str], folder: Path, die_at: int = 0, width: int = NARROW) -> int:
    command = [
        sys.executable,
        "-m",
        f"benchmarks.peers.with_{contender[0]}",
        folder,
        contender[1],
        die_at,
        width,
    ]
    done = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True)
    (folder / "output.txt").write_text(done.stdout + done.stderr)
    return done.returncode


def trace(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "trace.jsonl").read_text().splitlines()]


def facts(folder: Path) -> tuple[dict[str, Any], Counter[int]]:
    """The latest of each note, and the samples behind the final model: steps that a kill undid do not count."""
    notes = {key: value for row in trace(folder) for key, value in row.items()}
    steps = {row["step"]: row["ids"] for row in trace(folder) if "step" in row}
    return notes, Counter(each for ids in steps.values() for each in ids)


def after_damage(contender: tuple[str, str], folder: Path, is_cut: bool) -> str:
    suffixes = (".safetensors",) if contender[0] == "trainer" else (".ckpt", ".pth", ".npz", ".h5", ".zip")
    saves = [path for path in (folder / "saves").rglob("*") if path.suffix in suffixes]
    saves = [path for path in saves if path.parent.name not in ("best", "last")]
    saves = [path for path in saves if "best" not in path.name and "previous" not in path.name]
    newest = max(saves, key=lambda path: path.stat().st_mtime)
    stamp, content, before = newest.stat(), bytearray(newest.read_bytes()), len(trace(folder))
    content[len(content) // 2] ^= 1
    newest.chmod(0o644)
    newest.write_bytes(content[: len(content) // 2] if is_cut else content)
    os.utime(newest, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    if start(contender, folder):
        return "fails"
    first = next(row["step"] for row in trace(folder)[before:] if "step" in row)
    return "unnoticed" if first == KILLS[-1] else "falls back" if first > 1 else "starts over"


def stall(contender: tuple[str, str], folder: Path) -> str:
    """What a save adds to the time between two steps. The least shows it without the machine's noise."""
    assert not start(contender, folder, width=WIDE), (folder / "output.txt").read_text()
    rows = [row for row in trace(folder) if "step" in row]
    gaps = {row["step"]: after["began"] - row["ended"] for row, after in zip(rows, rows[1:])}
    is_by_epoch = contender[1] == "callback"
    saving = [gap for n, gap in gaps.items() if n % SAVE_EVERY == 0 and (n % STEPS == 0) == is_by_epoch]
    others = [gap for n, gap in gaps.items() if n % SAVE_EVERY]
    least = min(saving) - min(others)
    median = statistics.median(saving) - statistics.median(others)
    return f"{1000 * least:.0f} / {1000 * median:.0f} ms"


def measure(contender: tuple[str, str], root: Path) -> list[str]:
    straight, killed = root / "straight", root / "killed"
    assert not start(contender, straight), (straight / "output.txt").read_text()
    for step in KILLS:
        assert start(contender, killed, step) == -9, (killed / "output.txt").read_text()
    shutil.copytree(killed, root / "copy")
    assert not start(contender, killed), (killed / "output.txt").read_text()
    (expected, planned), (found, seen) = facts(straight), facts(killed)
    damages = []
    for is_cut in (True, False):
        shutil.rmtree(killed)
        damages.append(after_damage(contender, shutil.copytree(root / "copy", killed), is_cut))
    return [
        "yes" if found["last"] == expected["last"] else "no",
        f"{sum((seen - planned).values())} / {sum((planned - seen).values())}",
        "not offered" if "best" not in found else "yes" if found["best"] == found.get("epoch 1") else "no",
        " / ".join(damages),
        stall(contender, root / "wide"),
    ]


def main() -> None:
    print(
        "| | Identical | Samples repeated / skipped | Best kept | Newest cut / bit flipped "
        "| Stall: least / median |"
    )
    for name, contender in CONTENDERS.items():
        if not sys.argv[1:] or name in sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                print(f"| {name} | {' | '.join(measure(contender, Path(folder)))} |", flush=True)


if __name__ == "__main__":
    main()
