"""Which metric chooses the best epoch, and in which direction."""

from __future__ import annotations

import re
from collections.abc import Collection

from common.checkpoint.record import Record
from common.report import log

LOWER_IS_BETTER = {"loss", "error", "err", "mse", "rmse", "mae", "mape", "nll", "perplexity", "ppl"}
LOWER_IS_BETTER |= {"fid", "kid", "lpips", "wer", "cer", "eer"}


class BestEpoch:
    def __init__(self, higher_is_better: bool | None) -> None:
        self.higher_is_better = higher_is_better
        self._said: set[str] = set()

    def rank(self, record: Record, monitor: str, reported: Collection[str]) -> None:
        """Rank the epoch that just ended. `reported` are the names that the script gave to `epoch_done`."""
        row = record.history[-1]
        name = monitor or next(iter(reported), "")
        if name not in row:
            if reported or record.finished:
                self._warn_if_never_seen(record, name)
            return
        record.monitor = name
        sign = 1 if self._is_higher_better(name) else -1
        if name not in self._said:
            self._said.add(name)
            log.info(f"The best epoch is the one with the {'highest' if sign > 0 else 'lowest'} {name}.")
        for entry in record.ranking:  # they may have been ranked by another metric, or in the other direction
            if entry["row"].get(name) is not None:
                entry["score"] = sign * entry["row"][name]
        if row[name] is not None:
            record.rank_epoch(sign * row[name])

    def _is_higher_better(self, name: str) -> bool:
        if self.higher_is_better is not None:
            return self.higher_is_better
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())
        return not (name.endswith("loss") or LOWER_IS_BETTER & set(words))

    def _warn_if_never_seen(self, record: Record, name: str) -> None:
        if not name or f"no {name}" in self._said or any(name in row for row in record.history):
            return
        self._said.add(f"no {name}")
        names = ", ".join(each for each in record.history[-1] if each not in ("epoch", "step"))
        log.warning(
            f"no epoch has reported {name!r} so far, so no best weights are kept: "
            f"set Run(monitor=...) to one of these: {names or 'the names given to epoch_done'}"
        )
