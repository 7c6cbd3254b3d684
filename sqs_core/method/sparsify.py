"""Which tokens of the draft's distribution q are worth describing to the cloud."""

from typing import Protocol, runtime_checkable

import numpy as np

from sqs_core.errors import InputError
from sqs_core.method.sampling import Floats, Ids, largest


@runtime_checkable
class Sparsifier(Protocol):
    """Chooses the support of each drafted token's distribution. No choice can change the output's distribution.

    After each verdict the edge calls `commit` and then `rollback`, so that any state follows the committed text.
    A sparsifier may have a `threshold` attribute, which traces record before each selection.
    """

    def select(self, q: Floats) -> Ids:
        """Return the ids to keep from q [vocabulary], in any order. Changes of state are tentative."""

    def commit(self, count: int) -> None:
        """The oldest `count` tentative selections were made at positions that are now part of the text."""

    def rollback(self) -> None:
        """Forget every selection that is still tentative."""


class TopK:
    """K-SQS: keep the K largest. With no K, keep everything, which is QS."""

    def __init__(self, keep: int | None = None) -> None:
        self._keep = keep

    def select(self, q: Floats) -> Ids:
        return np.arange(len(q)) if self._keep is None else largest(q, self._keep)

    def commit(self, count: int) -> None:
        """It has no state."""

    def rollback(self) -> None:
        """It has no state."""


class Conformal:
    """C-SQS: keep all at or above a threshold β, which moves so that the mean dropped mass tends to α."""

    def __init__(self, alpha: float, eta: float, beta: float) -> None:
        self._alpha = alpha
        self._eta = eta
        self._betas = [beta]  # The committed β, then its value after each tentative selection.

    @property
    def threshold(self) -> float:
        return self._betas[-1]

    def select(self, q: Floats) -> Ids:
        ids = np.flatnonzero(q >= self.threshold)
        if len(ids) == 0:
            ids = np.array([q.argmax()])
        # Below zero β keeps everything. It must not be clamped there: the bound on dropped mass is a telescoping sum.
        self._betas.append(min(1.0, self.threshold - self._eta * (dropped_mass(q, ids) - self._alpha)))
        return ids

    def commit(self, count: int) -> None:
        del self._betas[:count]

    def rollback(self) -> None:
        del self._betas[1:]


def dropped_mass(q: Floats, ids: Ids) -> float:
    return 0.0 if len(ids) == len(q) else max(0.0, 1 - float(q[ids].sum(dtype=np.float64)))


def checked_select(sparsifier: Sparsifier, q: Floats) -> Ids:
    """Call a sparsifier, and check the answer of one that is not ours."""
    if isinstance(sparsifier, TopK | Conformal):
        return sparsifier.select(q)
    name = type(sparsifier).__name__
    q.flags.writeable = False
    ids = np.unique(sparsifier.select(q))
    if len(ids) == 0 or ids.dtype.kind not in "iu" or ids[0] < 0 or ids[-1] >= len(q):
        raise InputError(f"{name}.select must return one or more token ids from 0 to {len(q) - 1}")
    if not q[ids].any():
        raise InputError(f"{name}.select kept only tokens whose probability is zero")
    return ids.astype(np.intp)
