"""From logits to the distribution that a token is drawn from. Draft and target use the same settings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sqs_core.errors import ModelError, check_range

Floats = NDArray[np.floating[Any]]
Ids = NDArray[np.intp]

MAX_BIASES = 1024
_GROUP = 64  # Values that one maximum stands for, in a search for the largest.
NOT_FINITE = "the model gave NaN or infinite logits: its weights are damaged, or its precision is too low"


@dataclass(frozen=True)
class Sampling:
    """The settings apply in the order of transformers: bias, penalties, temperature, top-k, top-p, min-p."""

    temperature: float = 1.0
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # Looks at the prompt too.
    presence_penalty: float = 0.0  # This and the next look at new tokens only.
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # (id, bias), by rising id.

    def __post_init__(self) -> None:
        check_range("temperature", self.temperature, 0, 100)
        check_range("top_k", self.top_k, 0, 2**24 - 1)
        check_range("top_p", self.top_p, 0, 1)
        check_range("min_p", self.min_p, 0, 1)
        check_range("repetition_penalty", self.repetition_penalty, 0.01, 100)
        check_range("presence_penalty", self.presence_penalty, -2, 2)
        check_range("frequency_penalty", self.frequency_penalty, -2, 2)
        check_range("the number of logit_bias entries", len(self.logit_bias), 0, MAX_BIASES)
        previous = -1
        for token, bias in self.logit_bias:
            check_range("a logit_bias token id", token, previous + 1, 2**24 - 1)
            check_range("a logit_bias value", bias, -100, 100)
            previous = token

    @property
    def uses_history(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


def penalise(
    logits: Floats, sampling: Sampling, history: Sequence[int], prompt_length: int, dtype: DTypeLike | None = None
) -> Floats:
    """Apply the bias and the penalties, in `dtype`. `history` is every token before this position."""
    if not (sampling.uses_history or sampling.logit_bias):
        return logits
    logits = np.array(logits, dtype)
    for token, bias in sampling.logit_bias:
        logits[token] += bias
    if (penalty := sampling.repetition_penalty) != 1:
        seen = np.array(history, np.intp)  # A token that recurs is given the same value again.
        logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    written, counts = np.unique(np.array(history[prompt_length:], np.intp), return_counts=True)
    logits[written] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    return logits


def distribution(logits: Floats, sampling: Sampling) -> Floats:
    """The probabilities [vocabulary] that follow from penalised logits, in the logits' own dtype."""
    best = int(logits.argmax())  # A NaN counts as the largest.
    if not math.isfinite(logits[best]):
        raise ModelError(NOT_FINITE)
    if sampling.temperature == 0:
        certain = np.zeros_like(logits)
        certain[best] = 1
        return certain
    weights: Floats = logits - logits[best]
    with np.errstate(over="ignore"):
        weights /= max(sampling.temperature, 1e-30)
    np.exp(weights, out=weights)
    if 0 < sampling.top_k < len(logits):
        weights[logits < np.partition(logits, -sampling.top_k)[-sampling.top_k]] = 0
    if sampling.top_p < 1:
        ranked = np.sort(weights)[::-1]
        mass = np.cumsum(ranked, dtype=np.float64)
        weights[weights < ranked[np.searchsorted(mass, sampling.top_p * mass[-1])]] = 0
    if sampling.min_p > 0:
        weights[weights < sampling.min_p] = 0  # The largest weight is 1.
    weights /= weights.sum()
    return weights


def largest(values: Floats, count: int, above: float = 0) -> Ids:
    """The indices of the `count` largest values that exceed `above`, largest first, ties to the lower index."""
    indices = among_largest(values, count, above)
    return indices[np.argsort(-values[indices], kind="stable")[:count]]


def among_largest(values: Floats, count: int, above: float) -> Ids:
    """In order, the indices of the values that exceed `above` and are no less than the `count`th largest."""
    least = above
    if (groups := len(values) // _GROUP) > count:  # So many groups' maxima reach this, and so at least as many values.
        least = np.partition(values[: groups * _GROUP].reshape(_GROUP, groups).max(axis=0), -count)[-count]
    indices = np.flatnonzero(values >= least if least > above else values > above)
    if len(indices) > count:
        some = values[indices]
        indices = indices[some >= np.partition(some, -count)[-count]]
    return indices
