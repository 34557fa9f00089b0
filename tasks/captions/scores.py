"""Corpus BLEU, by sacrebleu, on the same words that training uses."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from tasks.captions import words
from tasks.captions.data import Photo

RESAMPLES = 1000


def bleu(captions: Sequence[str], photos: Sequence[Photo]) -> dict[str, float]:
    from sacrebleu.metrics import BLEU

    guesses = [" ".join(words.split(caption)) for caption in captions]
    truths = list(zip_longest(*([" ".join(caption) for caption in photo.captions] for photo in photos)))
    meters = {n: BLEU(tokenize="none", smooth_method="none", max_ngram_order=n) for n in (1, 2, 3, 4)}
    return {f"bleu{n}": meter.corpus_score(guesses, truths).score / 100 for n, meter in meters.items()}


def bleu4_interval(captions: Sequence[str], photos: Sequence[Photo]) -> tuple[float, float]:
    """The 95% bootstrap interval of BLEU-4: how far the score depends on which images were drawn."""
    from sacrebleu.metrics import BLEU

    meter = BLEU(tokenize="none", smooth_method="none")
    counts = []
    for caption, photo in zip(captions, photos):
        score = meter.corpus_score(
            [" ".join(words.split(caption))], [[" ".join(each)] for each in photo.captions]
        )
        counts.append([score.sys_len, score.ref_len, *score.counts, *score.totals])
    table, random = np.array(counts), np.random.default_rng(0)
    sums = (table[random.integers(len(table), size=len(table))].sum(0).tolist() for _ in range(RESAMPLES))
    scores = [BLEU.compute_bleu(each[2:6], each[6:], each[0], each[1]).score / 100 for each in sums]
    low, high = np.quantile(scores, [0.025, 0.975])
    return float(low), float(high)


def summary(captions: list[str], photos: Sequence[Photo]) -> dict[str, float]:
    """BLEU, and BLEU with each caption given to another photo: what is left without the picture."""
    half = len(captions) // 2
    shuffled = bleu(captions[half:] + captions[:half], photos)
    low, high = bleu4_interval(captions, photos)
    scores = {**bleu(captions, photos), "bleu4_low": low, "bleu4_high": high}
    return scores | {f"shuffled_{name}": score for name, score in shuffled.items()}
