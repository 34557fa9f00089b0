"""The files that each rank stores by itself, because no rank could hold them all.

They lie only at the destination, as NAME/shards/SET/RANK/FILE. A set is written once, and becomes part of a
checkpoint when a manifest names it. That manifest is written only after the whole set has arrived.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from common.checkpoint.manifest import DamagedError, FileFacts, Manifest
from common.storage import FolderStore, Store, open_store

SHARD_KEY = re.compile(r"[^/]+/shards/(\d{6,})-(\d{6,})/\d+/.+")

Shards = dict[str, FileFacts]  # by "SET/RANK/FILE"


class ShardSource(NamedTuple):
    """Where any rank finds some shards."""

    url: str
    run_name: str
    shards: Shards


class Retention(NamedTuple):
    """A set that is older than `limit` and is not `named` will never be read again."""

    limit: tuple[int, int]  # a generation and a count
    named: Collection[str]


def set_name(generation: int, count: int) -> str:
    return f"{generation:06d}-{count:06d}"


def key_of(run_name: str, shard: str) -> str:
    return f"{run_name}/shards/{shard}"


def put_all(source: FolderStore, store: Store, run_name: str, folder: str) -> Shards:
    """Send one rank's files. `folder` is "SET/RANK", in `source` as at the destination."""
    sent = {}
    for shard, entry in source.list(folder).items():
        sent[shard] = {"size": entry.size, "sha256": source.digest(shard)}
        store.put(source.root / shard, key_of(run_name, shard))
    return sent


def fetchers(source: ShardSource, folder: Path, timeout: float = 30) -> dict[str, Callable[[], Path]]:
    """For `State.use_shards`: by "RANK/FILE", a function that downloads that file once, and verifies it."""
    url, run_name, wanted = source
    open_once = cache(lambda: open_store(url, timeout))

    @cache
    def fetch(shard: str) -> Path:
        store, key = open_once(), key_of(run_name, shard)
        if not store.stat(key) or store.fetch(key, folder / key) != wanted[shard]["sha256"]:
            raise DamagedError(shard)
        return folder / key

    return {shard.partition("/")[2]: partial(fetch, shard) for shard in wanted}


def retention(newest: Manifest, kept: Iterable[Manifest]) -> Retention:
    """`newest` must be complete at the destination. Later sets may be waiting for their manifest."""
    ages = [_age(shard) for shard in newest.record.commit.shards]
    named = {shard.partition("/")[0] for each in (newest, *kept) for shard in _named_by(each)}
    return Retention(max([(newest.record.commit.generation, 0), *ages]), sorted(named))


def unwanted(keys: Iterable[str], keep: Retention) -> list[str]:
    shards = {key: key.split("/", 2)[2] for key in keys if SHARD_KEY.fullmatch(key)}
    limit = tuple(keep.limit)
    return [
        key for key, each in shards.items() if _age(each) < limit and each.partition("/")[0] not in keep.named
    ]


def _named_by(manifest: Manifest) -> Mapping[str, FileFacts]:
    best = (entry.get("shards", {}) for entry in manifest.record.scores.ranking)
    return {shard: facts for each in (manifest.record.commit.shards, *best) for shard, facts in each.items()}


def _age(shard: str) -> tuple[int, int]:
    generation, count = shard.partition("/")[0].split("-")
    return int(generation), int(count)
