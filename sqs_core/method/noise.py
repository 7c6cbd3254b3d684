"""All randomness, as pure functions of a seed. A key is 64 random bits, and stands for one independent draw."""

import math
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import partial

import numpy as np
from numpy.typing import NDArray

from sqs_core.method.sampling import Floats, Ids

GAMMA = 0x9E3779B97F4A7C15
MULTIPLIERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_MASK = 2**64 - 1
_HIGH_HASH = np.uint64(2**64 - 2**56)  # One id in 256 has a hash this high.
_HIGH_NOISE = 5.55  # The noise of all the others is below this.
_BLOCK = 24576  # Ids hashed at a time, so that the work stays in the processor's cache.
_KEY_BLOCK = 256
_GAMMA = np.uint64(GAMMA)
_STEPS = np.arange(1, _BLOCK + 1, dtype=np.uint64) * _GAMMA
_ROUNDS = [(np.uint64(shift), np.uint64(multiplier)) for shift, multiplier in zip((30, 27), MULTIPLIERS, strict=True)]


class Purpose(IntEnum):
    """The three draws of a round, which must be independent of each other."""

    DRAFT = 2
    ACCEPT = 3
    RESAMPLE = 4


def mix(z: int) -> int:
    """SplitMix64's finaliser."""
    z &= _MASK
    z = (z ^ z >> 30) * MULTIPLIERS[0] & _MASK
    z = (z ^ z >> 27) * MULTIPLIERS[1] & _MASK
    return z ^ z >> 31


def text_hash(tokens: Iterable[int], before: int = GAMMA) -> int:
    """Hash a text, or extend the hash of what came `before` it."""
    for token in tokens:
        before = mix(before + (token + 1) * GAMMA)
    return before


def round_key(seed: int, purpose: Purpose, prefix_hash: int) -> int:
    """Keyed by the hash of the text so far and not by position, so a redraft never reuses a discarded draw."""
    return mix(mix(seed + purpose * GAMMA) ^ prefix_hash)


def position_key(seed: int, position: int) -> int:
    """The key of a streamed token. The edge knows it for every branch, which is what couples the two ends."""
    return mix(mix(seed + GAMMA) + (position + 1) * GAMMA)


def position_keys(seed: int, first: int, count: int) -> list[int]:
    """`position_key` at `count` positions from `first` on."""
    keys: list[int] = _hashes(mix(seed + GAMMA), np.arange(first, first + count)).tolist()
    return keys


class PositionKeys(dict[int, int]):
    """`position_key` by position. It makes a block at a time, and holds only those near the latest that was asked."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __missing__(self, position: int) -> int:
        first = max(0, position - _KEY_BLOCK // 4)
        self.clear()
        self.update(enumerate(position_keys(self._seed, first, _KEY_BLOCK), first))
        return self[position]


def uniform(key: int) -> float:
    """A draw from [0, 1)."""
    return (key >> 11) / 2**53


def gumbel(key: int | NDArray[np.uint64], ids: Ids) -> NDArray[np.float64]:
    """Standard Gumbel noise for each of the token ids. An array of keys is broadcast against them."""
    return np.asarray(-np.log(-np.log(((_hashes(key, ids) >> np.uint64(12)).view(np.int64) + 0.5) / 2**52)))


def draw(weights: Floats, key: int, ids: Ids | None = None) -> int:
    """Draw an id in proportion to its weight: the argmax of ln weight + Gumbel noise. `ids` default to the indices."""
    # The noise lies within (−3.7, 36.8), so a weight this far below the largest cannot win.
    live = weights > weights.max() * 1e-18
    if ids is None and np.count_nonzero(live) > _BLOCK:
        with np.errstate(divide="ignore"):
            winner, least = _best_of_high_noise(key, weights, int(weights.argmax()), partial(np.log, dtype=np.float64))
        live &= weights >= math.exp(least)
        live[winner] = True
    places = np.flatnonzero(live)
    ids = places if ids is None else ids[places]
    return int(ids[(np.log(weights[places], dtype=np.float64) + gumbel(key, ids)).argmax()])


def draw_from_logits(logits: Floats, temperature: float, key: int) -> int:
    """`draw` from softmax(logits / temperature), without working that out. The largest logit must be finite."""
    peak = logits.item(best := int(logits.argmax()))

    def log_weights(some: Floats) -> Floats:
        return (some.astype(np.float64) - peak) / temperature

    winner, least = _best_of_high_noise(key, logits, best, log_weights)
    live = logits >= peak + temperature * least
    live[winner] = True
    ids = np.flatnonzero(live)
    return int(ids[(log_weights(logits[ids]) + gumbel(key, ids)).argmax()])


def _best_of_high_noise(
    key: int, values: Floats, best: int, log_weights: Callable[[Floats], Floats]
) -> tuple[int, float]:
    """Only an id with high noise or a high weight can win, so most need no logarithm.

    Return the winner among the ids with high noise and `best`, and the least ln weight that could beat it.
    """
    high = np.empty(len(values), np.bool_)
    scratch = np.empty((2, _BLOCK), np.uint64)
    for first in range(0, len(values), _BLOCK):
        z, spare = scratch[:, : len(values) - first]
        np.add(_STEPS[: len(z)], np.uint64(key + first * GAMMA & _MASK), out=z)
        np.greater_equal(_scramble(z, spare), _HIGH_HASH, out=high[first : first + _BLOCK])
    high[best] = True
    ids = np.flatnonzero(high)
    scores = log_weights(values[ids]) + gumbel(key, ids)
    return int(ids[scores.argmax()]), float(scores.max()) - _HIGH_NOISE


def _hashes(key: int | NDArray[np.uint64], counters: Ids) -> NDArray[np.uint64]:
    """mix(key + (counter + 1)·γ) for each counter."""
    z = (counters.astype(np.uint64) + np.uint64(1)) * _GAMMA + np.uint64(key)
    _scramble(z, np.empty_like(z))
    z ^= z >> np.uint64(31)
    return z


def _scramble(z: NDArray[np.uint64], spare: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """`mix` in place, less its last step, which leaves the high bits as they are."""
    for shift, multiplier in _ROUNDS:
        z ^= np.right_shift(z, shift, out=spare)
        z *= multiplier
    return z
