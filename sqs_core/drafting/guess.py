"""Guesses which token the target will draw, from the draft's logits and the noise that both ends share."""

from collections.abc import Sequence

import numpy as np

from sqs_core.method.noise import gumbel
from sqs_core.method.sampling import Floats, Sampling
from sqs_core.model.shortlist import Shortlist

_GUESSES = 10
_LOGIT_ERROR = 1.0  # How far the target's logits stray from the draft's.
_NOISE_WEIGHT = 0.85  # A target is surer than its draft, so the noise decides less than the draft's logits suggest.


def guess(rows: Shortlist, sampling: Sampling, keys: Sequence[int]) -> list[dict[int, float]]:
    """For each row and its noise key, the likeliest choices with their probabilities, the best first."""
    noise = _cap_noise(rows.logits, sampling, gumbel(np.array(keys, np.uint64)[:, None], rows.ids))
    # The target takes the argmax of logit + temperature × noise, so the error is the same at every temperature.
    scores = rows.logits + _NOISE_WEIGHT * sampling.temperature * noise
    probabilities = np.exp((scores - scores.max(axis=1, keepdims=True)) / _LOGIT_ERROR)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    best = np.arange(len(keys))[:, None], np.argsort(-probabilities, axis=1)[:, :_GUESSES]
    return [
        dict(zip(*row, strict=True)) for row in zip(rows.ids[best].tolist(), probabilities[best].tolist(), strict=True)
    ]


def _cap_noise(ranked: Floats, sampling: Sampling, noise: Floats) -> Floats:
    """Keep the noise from lifting the tokens that the target's top-k, top-p or min-p would cut."""
    if sampling.top_k == 1 or sampling.temperature == 0:
        return np.zeros_like(noise)
    if not (sampling.top_k or sampling.min_p or sampling.top_p < 1):
        return noise
    weights = np.exp((ranked.astype(np.float64) - ranked.max(axis=1, keepdims=True)) / sampling.temperature)
    before = np.cumsum(weights, axis=1) - weights
    cut = (weights < sampling.min_p) | (before > sampling.top_p * weights.sum(axis=1, keepdims=True))
    cut[:, sampling.top_k or cut.shape[1] :] = True
    return np.where(cut, np.minimum(noise, 0.5), noise)
