"""Corpus BLEU, by sacrebleu, on the same words that training uses."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from common.tasks.captions import words
from common.tasks.captions.data import Photo


def bleu(captions: Sequence[str], photos: Sequence[Photo]) -> dict[str, float]:
    from sacrebleu.metrics import BLEU

    guesses = [" ".join(words.split(caption)) for caption in captions]
    truths = list(zip_longest(*([" ".join(caption) for caption in photo.captions] for photo in photos)))
    meters = {n: BLEU(tokenize="none", smooth_method="none", max_ngram_order=n) for n in (1, 2, 3, 4)}
    return {f"bleu{n}": meter.corpus_score(guesses, truths).score / 100 for n, meter in meters.items()}


def summary(captions: list[str], photos: Sequence[Photo]) -> dict[str, float]:
    """BLEU, and BLEU with each caption given to another photo: what is left without the picture."""
    half = len(captions) // 2
    shuffled = bleu(captions[half:] + captions[:half], photos)
    return {**bleu(captions, photos), **{f"shuffled_{name}": score for name, score in shuffled.items()}}
