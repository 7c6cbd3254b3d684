"""What a pass costs on this machine: flat up to a knee, and then straight."""

from collections.abc import Mapping

import numpy as np

_NOISE = 0.15  # Of one pass's time, as a share of it.
_COMMON_DRIFT = 0.02  # From one pass to the next, a change of load scales all the terms together,
_OWN_DRIFT = 0.01  # and each term moves a little by itself. Both are shares of the pass too.
_HEAVY_CACHE = 5000  # At worst, reading this many cached tokens costs about as much as reading the weights.


class PassCosts:
    """Seconds = a + b·(rows past the knee) + c·(cached tokens). A Kalman filter follows a, b and c."""

    def __init__(self, measured: Mapping[int, float]) -> None:
        """`measured` holds seconds by rows, with empty caches, for at least two sizes."""
        rows = np.array(sorted(measured))
        seconds = np.minimum.accumulate([measured[count] for count in rows[::-1]])[::-1]  # Noise only adds.
        fits = []
        for knee in rows[:-1]:
            terms = np.stack([np.ones(len(rows)), np.maximum(rows - knee, 0)], axis=1) / seconds[:, None]
            line = np.linalg.lstsq(terms, np.ones(len(rows)), rcond=None)[0]
            fits.append((np.square(terms @ line - 1).sum(), int(knee), *line))
        _, self._knee, a, b = min(fits)
        self._least = a / 1000
        self._covariance = np.diag(np.square(0.3 * np.array([a, b, a / _HEAVY_CACHE])))
        self._set(np.array([a, b, 0.0]))

    def seconds(self, rows: int, cached: int = 0) -> float:
        return self._a + self._b * max(0, rows - self._knee) + self._c * cached

    def row_seconds(self, rows: int = 1) -> float:
        """What each of a few more rows adds to a pass of `rows`."""
        return (self.seconds(rows + 5) - self.seconds(rows)) / 5

    def observe(self, rows: int, cached: int, seconds: float) -> None:
        expected = self.seconds(rows, cached)
        surprise = min(max(seconds, expected / 2), 1.5 * expected) - expected  # One stall must not rewrite the line.
        line = np.array([self._a, self._b, self._c])
        terms = np.array([1, max(0, rows - self._knee), cached])
        own = _OWN_DRIFT * expected / np.array([1, rows, max(cached, _HEAVY_CACHE)])
        self._covariance += _COMMON_DRIFT**2 * np.outer(line, line) + np.diag(own * own)
        spread = self._covariance @ terms
        gain = spread / (terms @ spread + (_NOISE * expected) ** 2)
        self._covariance -= np.outer(gain, spread)
        self._set(line + gain * surprise)

    def _set(self, line: np.ndarray) -> None:
        self._a: float
        self._b: float
        self._c: float
        self._a, self._b, self._c = np.maximum(line, [self._least, 0, 0]).tolist()
