"""The reference sampler, in numpy. It serves backends whose logits come to the host."""

import math
from dataclasses import replace

import numpy as np

from cloud_verifier.backends import Rows
from sqs_core.errors import ModelError
from sqs_core.grammar import apply_mask
from sqs_core.method import noise, verify
from sqs_core.method.sampling import NOT_FINITE, Floats, Ids, Sampling, among_largest, distribution, largest, penalise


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
        log_total = self._log_total(row) if self._rows.normalised else _peak(logits)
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
            self._log_totals[row] = peak + math.log(_weights(logits, peak, 1).sum())
        return self._log_totals[row]

    def _adjusted(self, row: int) -> Floats:
        """The row's logits after the bias, the penalties and the mask."""
        rows = self._rows
        logits: Floats = self._logits[row]
        if rows.sampling.uses_history or rows.sampling.logit_bias:
            history = [*rows.text[: rows.root + 1], *rows.guesses_to(row)] if rows.sampling.uses_history else []
            logits = penalise(logits, rows.sampling, history, rows.prompt_length, np.float64)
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
        ids = among_largest(logits, sampling.top_k, above=-math.inf)
    elif sampling.top_p < 1:
        weights = _weights(logits, peak, temperature)
        # All the lighter tokens together weigh less than what top-p cuts, so float32 is enough for their sum.
        ids = np.flatnonzero(weights >= min(1, 0.99 * (1 - sampling.top_p) * float(weights.sum()) / len(logits)))
        weights[ids] = 0
        heavy = np.exp((logits[ids].astype(np.float64) - peak) / temperature).sum()
        sampling = replace(sampling, top_p=min(1, sampling.top_p * (1 + float(weights.sum()) / heavy)))
    elif sampling.min_p > 0:
        ids = np.flatnonzero(logits >= peak + temperature * (math.log(sampling.min_p) - 1))
    else:
        return noise.draw_from_logits(logits, temperature, key)
    return noise.draw(distribution(logits[ids].astype(np.float64), sampling), key, ids)


def _weights(logits: Floats, peak: float, temperature: float) -> Floats:
    """exp((logits − peak) / temperature) in float32, which is several times quicker than float64."""
    weights: Floats = (logits - peak).astype(np.float32, copy=False)
    with np.errstate(over="ignore"):
        weights /= temperature
    np.exp(weights, out=weights)
    return weights


def _peak(logits: Floats) -> float:
    if not math.isfinite(peak := float(logits.max())):
        raise ModelError(NOT_FINITE)
    return peak
