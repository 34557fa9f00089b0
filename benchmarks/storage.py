"""Upload speed, memory and bytes moved, against SeaweedFS: python -m benchmarks.storage"""

from __future__ import annotations

import os
import shutil
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.measure import python, run
from benchmarks.seaweed import seaweed
from common.storage import open_store
from common.storage.s3 import S3Store
from common.uploader import upload


def upload_speed(folder: Path, url: str) -> None:
    (folder / "big").mkdir()
    with (folder / "big/weights").open("wb") as file:
        file.writelines(os.urandom(1_000_000) for _ in range(500))
    (folder / "empty").mkdir()
    os.environ.pop("AWS_CA_BUNDLE", None)  # rclone refuses it, and loopback needs none
    remote = f":s3,provider=SeaweedFS,env_auth,endpoint='{os.environ['AWS_ENDPOINT_URL']}':benchmark"
    idle = python("-m", "benchmarks.storage", folder / "empty", f"{url}/idle")
    ours, theirs = [], []
    for turn in range(3):
        ours.append(python("-m", "benchmarks.storage", folder / "big", f"{url}/ours{turn}"))
        theirs.append(run("rclone", "copy", folder / "big", f"{remote}/rclone{turn}"))
    assert sum(entry.size for entry in open_store(f"{url}/ours0").list().values()) == 500e6
    our_time, their_time = (statistics.median(cost.seconds for cost in costs) for costs in (ours, theirs))
    print(
        f"500 MB, median of 3: ours {our_time:.2f} s, rclone {their_time:.2f} s: {their_time / our_time:.2f}x as fast"
    )
    print(f"extra memory: {max(cost.peak_mb for cost in ours) - idle.peak_mb:.0f} MB")


def bytes_moved(folder: Path, url: str) -> None:
    import train_lenet_ms

    flags = [f"--output_dir={folder}/local", f"--train_url={url}/lenet", "--keep_last=20", "--epoch_size=1"]
    python("train_lenet_ms.py", *flags, "--save_every_steps=5", "--stop_after_steps=100")
    stored = open_store(f"{url}/lenet").list()
    total = sum(entry.size for entry in stored.values())
    moved: Any = Counter()
    get, put = S3Store._download, S3Store.put

    def counted_get(store: S3Store, key: str, target: Path, is_durable: bool) -> str:
        digest = get(store, key, target, is_durable)
        moved.update({"down": target.stat().st_size, "checkpoints down": key.endswith("weights.ckpt")})
        return digest

    def counted_put(store: S3Store, source: Path, key: str) -> None:
        put(store, source, key)
        moved.update({"up": source.stat().st_size, "files up": 1})

    S3Store._download, S3Store.put = counted_get, counted_put  # type: ignore[assignment]
    count = sum(key.endswith("manifest.json") for key in stored)
    print(f"stored: {count} checkpoints; copying everything is {total:,} bytes")
    for title in ("continuing on an empty machine", "the finished command on an empty machine"):
        shutil.rmtree(folder / "local")
        moved.clear()
        train_lenet_ms.main(flags)
        print(f"{title}: {dict(moved)}")


def main() -> None:
    if sys.argv[1:]:
        upload(sys.argv[1], sys.argv[2])
        return
    with tempfile.TemporaryDirectory() as name, seaweed(Path(name)) as url:
        upload_speed(Path(name), url)
        bytes_moved(Path(name), url)


if __name__ == "__main__":
    main()
