"""Guesses which token the target will draw, from the draft's logits and the noise that both ends share."""

from collections.abc import Sequence

import numpy as np

from sqs_core.method.noise import gumbel
from sqs_core.method.sampling import Floats, Sampling
from sqs_core.model.shortlist import Shortlist

_GUESSES = 10
_NOISE_WEIGHT = 0.85  # A target is surer than its draft, so the noise decides less than the draft's logits suggest.


def guess(rows: Shortlist, sampling: Sampling, keys: Sequence[int]) -> list[dict[int, float]]:
    """For each row and its noise key, the likeliest choices with their probabilities, the best first."""
    noise = _cap_noise(rows.logits, sampling, gumbel(np.array(keys, np.uint64)[:, None], rows.ids))
    # The target takes the argmax of logit + temperature × noise. Its logits stray from the draft's by about 1 at every
    # temperature, so a plain softmax gives each token's probability of winning.
    scores = rows.logits + _NOISE_WEIGHT * sampling.temperature * noise
    best = (-scores).argsort()[:, :_GUESSES] + np.arange(0, scores.size, scores.shape[1])[:, None]
    weights = np.exp(scores - scores.take(best[:, :1]))
    probabilities = weights.take(best) / np.add.reduce(weights, 1, keepdims=True)
    return [*map(dict, map(zip, rows.ids.take(best).tolist(), probabilities.tolist()))]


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
