"""All randomness, as pure functions of a seed. A key is 64 random bits, and stands for one independent draw."""

from collections.abc import Iterable
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from sqs_core.sampling import Floats, Ids

GAMMA = 0x9E3779B97F4A7C15
MULTIPLIERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_MASK = 2**64 - 1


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


def round_key(seed: int, purpose: Purpose, text: int) -> int:
    """Keyed by the hash of the text so far and not by position, so a redraft never reuses a discarded draw."""
    return mix(mix(seed + purpose * GAMMA) ^ text)


def position_key(seed: int, position: int) -> int:
    """The key of a streamed token. The edge knows it for every branch, which is what couples the two ends."""
    return mix(mix(seed + GAMMA) + (position + 1) * GAMMA)


def uniform(key: int) -> float:
    """A draw from [0, 1)."""
    return (key >> 11) / 2**53


def gumbel(key: int, ids: Ids) -> NDArray[np.float64]:
    """Standard Gumbel noise for each of the token ids."""
    z = (ids.astype(np.uint64) + np.uint64(1)) * np.uint64(GAMMA) + np.uint64(key)
    for shift, multiplier in zip((30, 27), MULTIPLIERS, strict=True):
        z ^= z >> np.uint64(shift)
        z *= np.uint64(multiplier)
    z ^= z >> np.uint64(31)
    return np.asarray(-np.log(-np.log(((z >> np.uint64(12)).view(np.int64) + 0.5) / 2**52)))


def draw(weights: Floats, key: int, ids: Ids | None = None) -> int:
    """Draw an id in proportion to its weight: the argmax of ln weight + Gumbel noise. `ids` default to the indices."""
    # The noise lies within (−3.7, 36.8), so a weight this far below the largest cannot win.
    live = np.flatnonzero(weights > weights.max() * 1e-18)
    ids = live if ids is None else ids[live]
    return int(ids[(np.log(weights[live], dtype=np.float64) + gumbel(key, ids)).argmax()])
