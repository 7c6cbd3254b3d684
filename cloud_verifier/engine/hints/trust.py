"""How far to believe a draft's probabilities, for its own texts and for those that borrow them.

The noise belongs to the position, so what was drafted after a slightly wrong text is often still right. A text with no
forecast of its own therefore borrows that of a text which ends alike.
"""

from collections.abc import Mapping
from dataclasses import dataclass

_PRIOR_HITS = 8.0  # The weight of what is assumed of a draft before it has a record.
_DECAY = 0.98  # How much of that record survives each scored token.
_ANY = -1  # In place of a position or a token.

Ending = tuple[int, int]


@dataclass(slots=True)
class Trust:
    """Hits seen over the hits that a draft's probabilities promised."""

    prior: float
    hits: float = 0.0
    promised: float = 0.0

    @property
    def value(self) -> float:
        return (self.hits + self.prior * _PRIOR_HITS) / (self.promised + _PRIOR_HITS)

    def score(self, probabilities: Mapping[int, float], token: int) -> None:
        self.hits = self.hits * _DECAY + (token in probabilities)
        self.promised = self.promised * _DECAY + sum(probabilities.values())


def endings(length: int, last: int) -> tuple[Ending, Ending, Ending]:
    """The ways in which two texts can end alike, the closest first."""
    return (length, last), (_ANY, last), (length, _ANY)


def borrowed_trust() -> tuple[Trust, Trust, Trust]:
    """For each of the `endings`."""
    return Trust(0.7), Trust(0.4), Trust(0.2)
