"""Distributions whose probabilities are whole multiples of 1/ℓ, so that both ends hold the very same one."""

from dataclasses import dataclass

import numpy as np

from sqs_core.method.sampling import Floats, Ids, largest

MAX_RESOLUTION = 1024
MAX_SUPPORT = 128


@dataclass(frozen=True)
class Lattice:
    """q̂(ids[i]) = counts[i] / ℓ. The ids rise, and every count is positive."""

    ids: tuple[int, ...]
    counts: tuple[int, ...]

    @property
    def resolution(self) -> int:
        return sum(self.counts)

    def probability(self, token: int) -> float:
        return self.counts[self.ids.index(token)] / self.resolution

    def sample(self, key: int) -> int:
        """Draw a token with an integer below ℓ."""
        unit = key * self.resolution >> 64
        # Likeliest first, so that under one key lattices which differ in their tails mostly agree.
        for count, token in sorted(zip(self.counts, self.ids, strict=True), reverse=True):
            if (unit := unit - count) < 0:
                return token
        raise AssertionError("a key has 64 bits")


@dataclass(frozen=True)
class Proposal:
    """A drafted token, with the distribution that it was drawn from."""

    token: int
    lattice: Lattice


def quantise(q: Floats, kept: Ids, resolution: int) -> tuple[Lattice, float]:
    """Round q, renormalised over `kept`, to the lattice. Also return c, the mass lost to the limit on support."""
    ids = None
    weights = q
    if len(kept) < len(q):
        ids = np.sort(kept)
        weights = q[ids]
    total = float(weights.sum(dtype=np.float64))
    top = largest(weights, resolution)  # No other entry can get a unit.
    counts = _apportion(weights[top], top, total, resolution)
    clipped = 0.0
    if np.count_nonzero(counts) > MAX_SUPPORT:
        top = top[:MAX_SUPPORT]
        rest = float(weights[top].sum(dtype=np.float64))
        counts = _apportion(weights[top], top, rest, resolution)
        clipped = 1 - rest / total
    top = top[counts > 0]
    counts = counts[counts > 0]
    order = np.argsort(top)
    return Lattice(tuple((top if ids is None else ids[top])[order].tolist()), tuple(counts[order].tolist())), clipped


def _apportion(weights: Floats, ranks: Ids, total: float, units: int) -> Ids:
    """Floor each share, then give the units left to the largest fractions, ties to the lower of `ranks`."""
    shares = weights.astype(np.float64) / total * units
    counts = shares.astype(np.intp)
    counts[np.lexsort((ranks, counts - shares))[: units - counts.sum()]] += 1
    return counts
