"""How far to believe a draft's probabilities, for its own texts and for those that borrow them.

The noise belongs to the position, so what was drafted after a slightly wrong text is often still right. A text with no
forecast of its own therefore borrows that of a text which ends alike.
"""

from collections.abc import Mapping

from sqs_core.wire.messages import MAX_VOCABULARY

_PRIOR_HITS = 8.0  # The weight of what is assumed of a draft before it has a record.
_DECAY = 0.98  # How much of that record survives each scored token.

Ending = int


class Trust:
    """Its `value` is the hits seen over the hits that a draft's probabilities promised."""

    __slots__ = "_hits", "_prior", "_promised", "value"

    def __init__(self, prior: float) -> None:
        self.value = self._prior = prior
        self._hits = self._promised = 0.0

    def score(self, probabilities: Mapping[int, float], token: int) -> None:
        self._hits = self._hits * _DECAY + (token in probabilities)
        self._promised = self._promised * _DECAY + sum(probabilities.values())
        self.value = (self._hits + self._prior * _PRIOR_HITS) / (self._promised + _PRIOR_HITS)


def endings(length: int, last: int) -> tuple[Ending, Ending, Ending]:
    """The ways to end alike, the closest first: in length and last token, in that token, in length."""
    return length * MAX_VOCABULARY + last, last, -length


def borrowed_trust() -> tuple[Trust, Trust, Trust]:
    """For each of the `endings`."""
    return Trust(0.7), Trust(0.4), Trust(0.2)
