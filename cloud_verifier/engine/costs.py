"""What a pass of k rows costs on this machine, and so how many hints are worth running."""

from collections.abc import Mapping, Sequence

import numpy as np

_KNOWN_ROWS = 64  # Beyond this, cost is taken to grow in a straight line.


class PassCosts:
    """Cost is a level, which follows load and context quickly, times a shape over rows, which is learnt slowly."""

    def __init__(self, measured: Mapping[int, float]) -> None:
        """`measured` holds seconds by rows, for at least two sizes."""
        rows = sorted(measured)
        seconds = np.minimum.accumulate([measured[count] for count in reversed(rows)])[::-1]  # Noise only adds.
        slope = (seconds[-1] - seconds[0]) / (rows[-1] - rows[0])
        far = seconds[-1] + slope * (_KNOWN_ROWS + 1 - rows[-1])
        self._shape: list[float] = np.interp(range(_KNOWN_ROWS + 1), [*rows, _KNOWN_ROWS + 1], [*seconds, far]).tolist()
        self._level = 1.0
        self._seen = [0] * len(self._shape)

    def seconds(self, rows: int) -> float:
        return self._level * self._shape[min(rows, _KNOWN_ROWS)] * max(1, rows / _KNOWN_ROWS)

    def row_seconds(self, rows: int = 1) -> float:
        """What each of a few more rows adds to a pass of `rows`."""
        return max(0.0, self.seconds(rows + 5) - self.seconds(rows)) / 5

    def observe(self, rows: int, seconds: float) -> None:
        surprise = min(max(seconds / self.seconds(rows), 0.5), 1.5)  # One stall must not rewrite the table.
        size = min(rows, _KNOWN_ROWS)
        self._seen[size] += 1
        self._level *= surprise**0.1
        self._shape[size] *= surprise ** max(0.05, 1 / (2 + self._seen[size]))  # The first figures were few.

    def share(self, rows: int, tokens: float, offers: Sequence[Sequence[float]]) -> list[int]:
        """Say how many hints to take from each offer, for the most expected tokens a second.

        The pass already has `rows` that yield `tokens`. An offer lists the chance that each hint of a chain stands.
        """
        ranked = sorted(((chance, who) for who, offer in enumerate(offers) for chance in offer), reverse=True)
        best, best_rate = 0, tokens / self.seconds(rows)
        for count, (chance, _) in enumerate(ranked, 1):
            tokens += chance
            # A floor on the cost of a row, so that a flat or noisy table does not buy hopeless hints.
            if chance > 0.02 and (rate := tokens / self.seconds(rows + count)) > best_rate:
                best, best_rate = count, rate
        taken = [0] * len(offers)
        for _, who in ranked[:best]:
            taken[who] += 1
        return taken
