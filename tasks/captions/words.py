"""Captions as words, and words as the numbers that a decoder trains on."""

from __future__ import annotations

import logging
import sys
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import regex

SPECIAL = ("", "<unk>", "<start>", "<end>")
PAD, UNKNOWN, START, END = range(len(SPECIAL))
LEAST_SHARED_WORDS = 0.8
LETTERS = r"[[\p{L}\p{M}\p{N}]--\p{Han}]+"
WORD = regex.compile(rf"(?V1)(\p{{Han}}+)|({LETTERS}(?:['\-]{LETTERS})*)")


def split(text: str) -> list[str]:
    """Lower-case words without punctuation. Chinese is cut by jieba."""
    words: list[str] = []
    for chinese, other in WORD.findall(unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'")):
        words += _jieba().lcut(chinese) if chinese else [other]
    return [sys.intern(word) for word in words]


def vocabulary(captions: Iterable[Sequence[str]], min_count: int, max_size: int) -> list[str]:
    """The special tokens, then the commonest words."""
    counts = Counter(word for caption in captions for word in caption)
    common = sorted((word for word in counts if counts[word] >= min_count), key=lambda w: (-counts[w], w))
    return [*SPECIAL, *common][:max_size]


def continued_vocabulary(earlier: list[str], new: list[str]) -> list[str]:
    """A run keeps its vocabulary through a small change of its captions, such as a bad image's removal."""
    is_alike = len(set(new) & set(earlier)) >= LEAST_SHARED_WORDS * max(len(new), len(earlier))
    # A word that the earlier vocabulary lacks becomes unknown, which only a rare one may.
    has_common_words = set(new[: len(new) // 2]) <= set(earlier)
    return earlier if is_alike and has_common_words else new


def encode(captions: Sequence[Sequence[str]], known: Sequence[str], max_words: int) -> np.ndarray:
    """One padded row for each caption. One that had to be cut has no END, so it teaches no early stop."""
    numbers = {word: number for number, word in enumerate(known)}
    rows = np.full((len(captions), max_words + 2), PAD, np.int32)
    for row, caption in zip(rows, captions):
        ids = [START, *(numbers.get(word, UNKNOWN) for word in caption), END][: len(row)]
        row[: len(ids)] = ids
    return rows


@cache
def _jieba() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import jieba
    jieba.setLogLevel(logging.WARNING)
    return jieba
