"""How long a round should be: one more token is worth it if it earns tokens faster than the request does."""

import numpy as np

from edge_runtime.drafting.timing import Timing
from sqs_core.method.lattice import Lattice
from sqs_core.method.sampling import Floats

_FLOOR = 0.3  # The probability that a token is accepted when the draft itself gives it none.
_TYPICAL = 0.78  # A token not yet drafted. It is above the mean, as one that turns out weak need not be sent.
_PRIOR = 6.0  # Tokens' worth of belief in those figures.
_MEMORY = 0.97  # For each round.


def acceptances(logits: Floats, lattice: Lattice) -> dict[int, float]:
    """How likely each token of the lattice is to be accepted. Untempered, so that it works at temperature 0 too."""
    weights = np.exp(logits - logits.max())
    confidence = weights[list(lattice.ids)] / weights.sum()
    return dict(zip(lattice.ids, (_FLOOR + (1 - _FLOOR) * confidence).tolist(), strict=True))


class RoundLength:
    """It learns from verdicts alone. With a fixed `Timing`, its choices are therefore a function of the text."""

    def __init__(self) -> None:
        self._hits = self._expected = 0.0
        self._rounds = 2.0  # These start as if two typical rounds had run.
        self._tokens = 5.4
        self._drafted = self._steps = 6.0

    def probability(self, acceptance: float) -> float:
        return min(0.99, acceptance * (self._hits + _PRIOR) / (self._expected + _PRIOR))

    def worth_drafting(self, reach: float, timing: Timing, free: bool) -> bool:
        """`reach` is the probability that the round so far is accepted. A token is `free` if its step has run."""
        return reach * self.probability(_TYPICAL) > self._rate(timing) * (timing.row + (0 if free else timing.step))

    def worth_sending(self, reach: float, acceptance: float, bits: int, timing: Timing) -> bool:
        return reach * self.probability(acceptance) > self._rate(timing) * (timing.row + bits / 8 * timing.byte)

    def record(self, expected: list[float], accepted: int, steps: int) -> None:
        """Count a verdict on tokens with those acceptances, of which `steps` kept the cloud waiting for the draft."""
        self._hits = self._hits * _MEMORY + accepted
        self._expected = self._expected * _MEMORY + sum(expected[: accepted + 1])
        self._rounds = self._rounds * _MEMORY + 1
        self._tokens = self._tokens * _MEMORY + accepted + 1
        self._drafted = self._drafted * _MEMORY + len(expected)
        self._steps = self._steps * _MEMORY + steps

    def _rate(self, timing: Timing) -> float:
        waiting = self._rounds * (timing.target_pass + timing.round_trip)
        return self._tokens / (waiting + self._drafted * timing.row + self._steps * timing.step)
