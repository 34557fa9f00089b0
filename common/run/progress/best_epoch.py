"""Which metric chooses the best epoch, and in which direction. Both are decided once, and stored."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Collection, Iterable

from common.checkpoint.manifest import Manifest, ranking_facts
from common.checkpoint.parts import Scores
from common.checkpoint.record import Record
from common.errors import UserError
from common.report import log, printable

# A name counts by its words, so "val_loss", "mIoU" and "top1_acc" are known. A word of the first list wins.
LOWER_IS_BETTER = (
    *("loss", "losses", "error", "errors", "err", "cost", "mse", "rmse", "msle", "rmsle", "mae", "mape"),
    *("smape", "l1", "l2", "nll", "crossentropy", "perplexity", "ppl", "bpc", "bpb", "fid", "kid", "lpips"),
    *("wer", "cer", "eer", "ece", "brier", "hd", "hausdorff"),
)
HIGHER_IS_BETTER = (
    *("accuracy", "acc", "top1", "top5", "precision", "recall", "f1", "fscore", "hmean", "auc", "auroc"),
    *("ap", "map", "iou", "miou", "jaccard", "dice", "mcc", "r2", "kappa", "bleu", "rouge", "meteor"),
    *("cider", "psnr", "ssim", "reward"),
)
# These describe the training and not the model, so they never become the default monitor.
INCIDENTAL = (
    *("seconds", "second", "sec", "secs", "minutes", "time", "duration", "elapsed", "runtime", "speed"),
    *("throughput", "memory", "lr", "rate", "epoch", "step"),
)
TRAINING = {"train", "training", "tr", "trn", "running"}
VALIDATION = {"val", "valid", "validation", "eval", "dev", "test"}


class BestEpoch:
    """`monitor` and `higher_is_better` are what the script says, if anything."""

    def __init__(self, monitor: str, higher_is_better: bool | None) -> None:
        self.monitor, self.higher_is_better = monitor, higher_is_better
        self.is_script_edited = False  # then it may report other metrics than before
        self._has_told = self._is_direction_unclear = False

    def correct(self, record: Record, kept: Callable[[], Iterable[Manifest]]) -> bool:
        """Rank a stored run's `kept` checkpoints again if its direction was wrong. Returns whether it was."""
        name, stored = record.scores.monitor or self.monitor, record.scores.higher_is_better
        if not name or self.monitor not in ("", name) or (wanted := self._direction(record, name)) == stored:
            return False
        entries = {entry["row"]["epoch"]: entry for entry in record.scores.ranking}
        for each in kept():
            row = next((row for row in record.history if row["epoch"] == each.record.epoch), {})
            if row.get("step") == each.record.step:
                weights = each.record.identity.weights
                entry = {
                    "checkpoint": each.name,
                    "file": weights,
                    **ranking_facts(each.files, weights),
                    "row": row,
                }
                shards = {"shards": each.record.weight_shards} if each.record.weight_shards else {}
                entries.setdefault(row["epoch"], entry | shards)
        record.scores.ranking = [dict(entries[epoch]) for epoch in sorted(entries)]
        self._rank_by(record, name, wanted)
        if stored is not None and record.scores.ranking:
            log.warning(
                f"this run took the {_extreme(stored)} {name} for the best, but the {_extreme(wanted)} is: "
                f"among its kept checkpoints, the best is now epoch {record.best['row']['epoch']}"
            )
        return stored is not None

    def rank(self, record: Record, reported: Collection[str]) -> None:
        """Rank the epoch that just ended. `reported` are the names that the script gave to `epoch_done`."""
        row = record.history[-1]
        name = self.monitor or self._default_monitor(record, reported)
        if name and record.finished and not any(name in each for each in record.history):
            log.warning(
                f"no epoch has reported {name!r}, so no best weights are kept: check Run(monitor=...)"
            )
        if name not in row:
            return
        if row[name] is not None:
            _retire_outdated(record.scores)
        self._rank_by(record, name, self._direction(record, name))
        if record.scores.higher_is_better is not None and not self._has_told:
            self._has_told = True
            extreme = _extreme(record.scores.higher_is_better)
            log.info(f"The best {record.unit} is the one with the {extreme} {printable(name)}.")
        if row[name] is not None:
            record.scores.rank_epoch(_score(record, row[name]), record.identity.weights)
            del record.scores.ranking[record.identity.settings["keep_best"] :]

    def refusal(self, record: Record, reported: Collection[str] = ()) -> UserError | None:
        """Why the next epoch could not be ranked, if it could not."""
        name = self.monitor or record.scores.monitor
        if record.finished or not record.identity.settings["keep_best"] or not name:
            return None
        if name == record.scores.monitor and self._direction(record, name) is None:
            return UserError(
                f"it is not known whether a higher {name} is better: give Run higher_is_better=True or "
                "higher_is_better=False. Then run the same command, which goes on from this epoch."
            )
        if self._is_direction_unclear:
            return UserError(
                f"{name} chooses the best epoch, and higher_is_better does not fit it: give Run a monitor. "
                "Then run the same command, which goes on from this epoch."
            )
        scores = [each for each in reported if known_direction(each) is not None]
        is_mistyped = self.monitor and difflib.get_close_matches(name, scores, cutoff=0.8)
        if is_mistyped and not any(name in row for row in record.history):
            return UserError(
                f"no epoch has reported {name!r}: set Run(monitor=...) to one of {', '.join(reported)}. "
                "Then run the same command, which goes on from this epoch."
            )
        return None

    def _default_monitor(self, record: Record, reported: Collection[str]) -> str:
        """The first metric, but never one of training beside one of validation."""
        row = record.history[-1]
        scores = [name for name in reported if not _is_incidental(name)]
        validated = {frozenset(_words(name) - VALIDATION) for name in scores if _words(name) & VALIDATION}
        others = [name for name in scores if not _is_of_training(name, validated)]
        of_validation = [
            name for name in others if _words(name) & VALIDATION or known_direction(name) is not None
        ]
        is_passed_over = bool(of_validation) and scores[0] not in others
        first = of_validation[0] if is_passed_over else next(iter(scores), "")
        stored = record.scores.monitor
        is_gone = self.is_script_edited and stored not in row
        is_unfit = _is_incidental(stored) or (of_validation and _is_of_training(stored, validated))
        if is_passed_over and self.higher_is_better is not None:
            self._is_direction_unclear = known_direction(first) == (not self.higher_is_better)
        return first if not stored or is_gone or is_unfit else stored

    def _direction(self, record: Record, name: str) -> bool | None:
        stored = record.scores.higher_is_better if name == record.scores.monitor else None
        return next(
            (each for each in (self.higher_is_better, known_direction(name), stored) if each is not None),
            None,
        )

    def _rank_by(self, record: Record, name: str, higher_is_better: bool | None) -> None:
        """A score of another metric is never compared with one of this."""
        scores = record.scores
        scores.monitor, scores.higher_is_better = name, higher_is_better
        scores.ranking = [entry for entry in scores.ranking if entry["row"].get(name) is not None]
        for entry in scores.ranking:
            entry["score"] = _score(record, entry["row"][name])
        scores.ranking.sort(key=lambda entry: -entry["score"])
        del scores.ranking[record.identity.settings["keep_best"] :]


def known_direction(name: str) -> bool | None:
    """Whether a higher value of this metric is better. None if the name does not tell."""
    words = _words(name)
    if words & {"neg", "negative"}:
        return None
    if words.intersection(LOWER_IS_BETTER) or name.lower().endswith("loss"):
        return False
    return True if words.intersection(HIGHER_IS_BETTER) else None


def _retire_outdated(scores: Scores) -> None:
    """The first epoch after an edit is ranked. The best before it stays, but only as a checkpoint."""
    outdated = [entry for entry in scores.ranking if entry.get("is_outdated")]
    scores.retired = [*scores.retired, *filter(None, (entry["checkpoint"] for entry in outdated[:1]))]
    scores.ranking = [entry for entry in scores.ranking if entry not in outdated]


def _is_of_training(name: str, validated: Collection[frozenset[str]]) -> bool:
    """By its words, or if it is the plain loss or the twin of a validation metric, given by its other words."""
    words = frozenset(_words(name))
    is_twin = words in validated or (name == "loss" and bool(validated))
    return not words & VALIDATION and (bool(words & TRAINING) or is_twin)


def _is_incidental(name: str) -> bool:
    words = _words(name)
    is_other_rate = "rate" in words and "learning" not in words
    return known_direction(name) is None and bool(words.intersection(INCIDENTAL)) and not is_other_rate


def _words(name: str) -> set[str]:
    """Each word with and without its digits, so that "top1" and "hd95" both count."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower()
    return {*re.findall(r"[a-z]+", spaced), *re.findall(r"[a-z]+\d+", spaced)}


def _score(record: Record, value: float) -> float:
    return -value if record.scores.higher_is_better is False else value


def _extreme(higher_is_better: bool | None) -> str:
    return "highest" if higher_is_better else "lowest"
