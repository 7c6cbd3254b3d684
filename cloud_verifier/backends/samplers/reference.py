"""The reference sampler, in numpy. It serves backends whose logits come to the host."""

import math
from dataclasses import replace

import numpy as np

from cloud_verifier.backends import Rows
from sqs_core.errors import ModelError
from sqs_core.grammar import apply_mask
from sqs_core.method import noise, verify
from sqs_core.method.sampling import NOT_FINITE, Floats, Ids, Sampling, distribution, largest, penalise


class LogitDraws:
    """The `Draws` of logits [scored, vocabulary]. It works in float64, and only on the rows that are read."""

    def __init__(self, logits: Floats, rows: Rows) -> None:
        self._logits = logits
        self._rows = rows
        self._latest: tuple[int, Floats] | None = None  # A rejected proposal's row is read twice.
        self._log_totals: dict[int, float] = {}

    def token(self, row: int) -> int:
        rows = self._rows
        if row < len(rows.proposals):
            return noise.draw(verify.residual(self.distribution(row), rows.proposals[row].lattice), rows.keys[row])
        return _draw(self._adjusted(row), rows.sampling, rows.keys[row])

    def probability(self, row: int) -> float:
        return float(self.distribution(row)[self._rows.proposals[row].token])

    def top(self, row: int) -> tuple[Ids, Floats]:
        logits = self._logits[row]
        log_total = self._log_total(row)
        ids = largest(logits, self._rows.top, above=-math.inf)
        return ids, logits[ids].astype(np.float64) - log_total

    def logprob(self, row: int, token: int) -> float:
        return float(self._logits[row][token]) - self._log_total(row)

    def distribution(self, row: int) -> Floats:
        if self._latest is None or self._latest[0] != row:
            self._latest = row, distribution(self._adjusted(row).astype(np.float64, copy=False), self._rows.sampling)
        return self._latest[1]

    def _log_total(self, row: int) -> float:
        if row not in self._log_totals:
            logits = self._logits[row]
            peak = _peak(logits)
            self._log_totals[row] = peak + math.log(np.exp(logits - peak).sum())  # float64 would be far slower.
        return self._log_totals[row]

    def _adjusted(self, row: int) -> Floats:
        """The row's logits after the bias, the penalties and the mask."""
        rows = self._rows
        logits: Floats = self._logits[row]
        if rows.sampling.uses_history or rows.sampling.logit_bias:
            history = [*rows.text[: rows.root + 1], *rows.guesses_to(row)] if rows.sampling.uses_history else []
            logits = penalise(logits.astype(np.float64), rows.sampling, history, rows.prompt_length)
        if rows.mask is not None:
            logits = apply_mask(logits, rows.mask[row])
        return logits


def _draw(logits: Floats, sampling: Sampling, key: int) -> int:
    """`noise.draw` from `distribution(logits, sampling)`, leaving out early the tokens that cannot be drawn."""
    peak = _peak(logits)
    if sampling.temperature == 0:
        return int(logits.argmax())
    temperature = max(sampling.temperature, 1e-30)
    if 0 < sampling.top_k < len(logits):
        ids = np.flatnonzero(logits >= np.partition(logits, -sampling.top_k)[-sampling.top_k])
    elif sampling.top_p < 1:
        weights = np.subtract(logits, peak, dtype=np.float64)
        weights /= temperature
        total = np.exp(weights, out=weights).sum()
        # All the lighter tokens together weigh less than what top-p cuts.
        ids = np.flatnonzero(weights >= min(1, (1 - sampling.top_p) * total / len(logits)))
        sampling = replace(sampling, top_p=min(1, sampling.top_p * total / weights[ids].sum()))
    elif sampling.min_p > 0:
        ids = np.flatnonzero(logits >= peak + temperature * (math.log(sampling.min_p) - 1))
    else:
        return noise.draw_from_logits(logits, temperature, key)
    return noise.draw(distribution(logits[ids].astype(np.float64), sampling), key, ids)


def _peak(logits: Floats) -> float:
    if not math.isfinite(peak := float(logits.max())):
        raise ModelError(NOT_FINITE)
    return peak
