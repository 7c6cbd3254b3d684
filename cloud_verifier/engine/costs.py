"""What a pass costs on this machine: flat up to a knee, and then straight."""

from collections.abc import Mapping, Sequence

import numpy as np

_NOISE = 0.15  # Of one pass's time, as a share of it.
_COMMON_DRIFT = 0.02  # From one pass to the next, a change of load scales all the terms together,
_OWN_DRIFT = 0.01  # and each term moves a little by itself. Both are shares of the pass too.
_RELAXATION = 0.005  # For each pass that a draft sits out.
_REQUEST_TOKENS = 2000  # In a step, each further request costs about as much as reading this many cached tokens.
_HEAVY_CACHE = 5000  # At worst, reading this many cached tokens costs about as much as reading the weights.


class PassCosts:
    """Seconds = a + b·(rows past the knee) + c·(cached tokens). A Kalman filter follows a, b and c."""

    def __init__(self, measured: Mapping[int, float], decode_graphs: bool = False) -> None:
        """`measured` holds seconds by rows, with empty caches, for at least two sizes.

        With `decode_graphs`, a pass of one row for each request lies below the line, by `decode_saving`.
        """
        one, two = sorted(measured)[:2]
        self.decode_saving = max(0.0, measured[two] - measured[one]) if decode_graphs else 0.0
        measured = {**measured, one: measured[one] + self.decode_saving}
        rows = np.array(sorted(measured))
        seconds = np.minimum.accumulate([measured[count] for count in rows[::-1]])[::-1]  # Noise only adds.
        fits = []
        for knee in rows[:-1]:
            terms = np.stack([np.ones(len(rows)), np.maximum(rows - knee, 0)], axis=1) / seconds[:, None]
            line = np.linalg.lstsq(terms, np.ones(len(rows)), rcond=None)[0]
            fits.append((np.square(terms @ line - 1).sum(), int(knee), *line))
        _, self._knee, a, b = min(fits)
        self._line = [float(a), max(float(b), 0), 0]
        self._measured = self._line.copy()
        self._min_seconds = self._line[0] / 1000
        # It is updated between passes, where plain floats are many times quicker than numpy.
        self._covariance: list[list[float]] = np.diag(np.square(0.3 * np.array([a, b, a / _HEAVY_CACHE]))).tolist()

    def seconds(self, rows: int, cached: int = 0) -> float:
        a, b, c = self._line
        return a + b * max(0, rows - self._knee) + c * cached

    def row_seconds(self, rows: int = 1) -> float:
        """What each of a few more rows adds to a pass of `rows`."""
        return (self.seconds(rows + 5) - self.seconds(rows)) / 5

    def relax(self, share: float) -> None:
        """Move towards the costs that were measured at start-up."""
        self._line = [now + share * (then - now) for now, then in zip(self._line, self._measured, strict=True)]

    def observe(self, rows: int, cached: int, seconds: float) -> None:
        expected = self.seconds(rows, cached)
        surprise = min(max(seconds, expected / 2), 1.5 * expected) - expected  # One stall must not rewrite the line.
        line = self._line
        covariance = self._covariance
        for i, size in enumerate((1, rows, max(cached, _HEAVY_CACHE))):
            covariance[i][i] += (_OWN_DRIFT * expected / size) ** 2
            for j in range(3):
                covariance[i][j] += _COMMON_DRIFT**2 * line[i] * line[j]
        past_knee = max(0, rows - self._knee)
        spread = [a + b * past_knee + c * cached for a, b, c in covariance]
        variance = spread[0] + spread[1] * past_knee + spread[2] * cached + (_NOISE * expected) ** 2
        for i, floor in enumerate((self._min_seconds, 0, 0)):
            line[i] = max(floor, line[i] + spread[i] / variance * surprise)
            for j in range(3):
                covariance[i][j] -= spread[i] * spread[j] / variance


class DraftCosts:
    """The same for a step of the verifier's draft, whose requests have texts of `lengths`."""

    def __init__(self, measured: Mapping[int, float], reading_row_s: float) -> None:
        self._costs = PassCosts(measured)
        self._reading_row_s = reading_row_s
        self._rows = 1  # In the latest step.

    def seconds(self, rows: int, lengths: Sequence[int]) -> float:
        return self._costs.seconds(rows, _load(lengths))

    def row_seconds(self) -> float:
        return self._costs.row_seconds(self._rows)

    def request_seconds(self, length: int) -> float:
        """What a request adds to a step, besides its rows."""
        return self._costs.seconds(0, length) - self._costs.seconds(0)

    def reading_seconds(self, tokens: int) -> float:
        return tokens * self._reading_row_s

    def observe(self, rows: int, lengths: Sequence[int], seconds: float) -> None:
        self._rows = rows
        self._costs.observe(rows, _load(lengths), seconds)

    def relax(self) -> None:
        """Costs are learnt only from steps, so without this a slow spell would stop them for good."""
        self._costs.relax(_RELAXATION)


def _load(lengths: Sequence[int]) -> int:
    return sum(lengths) + _REQUEST_TOKENS * max(0, len(lengths) - 1)
