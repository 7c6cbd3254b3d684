"""`sqs_core`'s sampling on the model's own device, so that only single numbers travel to the host."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sqs_core.errors import ModelError
from sqs_core.lattice import Lattice
from sqs_core.noise import GAMMA, MULTIPLIERS
from sqs_core.sampling import NOT_FINITE, Sampling


class TorchRows:
    """The twin of `sqs_core.verify.LogitRows`."""

    def __init__(self, logits: Tensor, sampling: Sampling, tokens: Sequence[int], prompt_length: int) -> None:
        logits = (logits.cpu() if logits.is_mps else logits).to(torch.float64, copy=True)  # Apple's GPUs lack float64.
        self._p = _distributions(_penalised(logits, sampling, tokens, prompt_length), sampling)

    def __len__(self) -> int:
        return len(self._p)

    def probability(self, row: int, token: int) -> float:
        value = float(self._p[row, token])
        if math.isnan(value):
            raise ModelError(NOT_FINITE)
        return value

    def draw(self, row: int, key: int, minus: Lattice | None = None) -> int:
        p = self._p[row]
        if minus is not None:
            ids, rest = torch.tensor(minus.ids, device=p.device), p.clone()
            rest[ids] = (rest[ids] - p.new_tensor(minus.counts) / minus.resolution).clamp(min=0)
            p = torch.where(rest.any(), rest, p)
        token = int(torch.where(p.isnan().any(), -1, (p.log() + gumbel(key, len(p), p.device)).argmax()))
        if token < 0:
            raise ModelError(NOT_FINITE)
        return token


def _penalised(logits: Tensor, sampling: Sampling, tokens: Sequence[int], prompt_length: int) -> Tensor:
    if sampling.logit_bias:
        ids, biases = zip(*sampling.logit_bias, strict=True)
        logits[:, list(ids)] += logits.new_tensor(biases)
    if sampling.uses_history:
        text = torch.tensor(tokens, device=logits.device)
        for index, row in enumerate(logits):
            history = text[: len(text) - len(logits) + index + 1]
            seen, penalty = row[history], sampling.repetition_penalty
            row[history] = torch.where(seen < 0, seen * penalty, seen / penalty)
            written = history[prompt_length:]
            counts = torch.zeros_like(row).index_add_(0, written, row.new_ones(len(written)))
            row -= sampling.presence_penalty * counts.clamp(max=1) + sampling.frequency_penalty * counts
    return logits


def _distributions(logits: Tensor, sampling: Sampling) -> Tensor:
    """[rows, vocabulary]. A row whose logits are not finite comes out as NaN."""
    best = logits.amax(dim=1, keepdim=True)
    if sampling.temperature == 0:
        weights = torch.zeros_like(logits).scatter_(1, logits.argmax(dim=1, keepdim=True), 1.0)
    else:
        weights = ((logits - best) / max(sampling.temperature, 1e-30)).exp()
        if 0 < sampling.top_k < logits.shape[1]:
            weights.masked_fill_(logits < logits.topk(sampling.top_k).values[:, -1:], 0)
        if sampling.top_p < 1:
            ranked = weights.sort(descending=True).values
            mass = ranked.cumsum(dim=1)
            last = (mass < sampling.top_p * mass[:, -1:]).sum(dim=1, keepdim=True)
            weights.masked_fill_(weights < ranked.gather(1, last), 0)
        if sampling.min_p > 0:
            weights.masked_fill_(weights < sampling.min_p, 0)
    return torch.where(best.isfinite(), weights / weights.sum(dim=1, keepdim=True), math.nan)


def gumbel(key: int, size: int, device: torch.device) -> Tensor:
    """`sqs_core.noise.gumbel` for all ids. Torch has no uint64 arithmetic, but int64 wraps to the same bits."""
    z = torch.arange(1, size + 1, device=device) * _signed(GAMMA) + _signed(key)
    for shift, multiplier in zip((30, 27), MULTIPLIERS, strict=True):
        z = (z ^ _shifted(z, shift)) * _signed(multiplier)
    return -(-((_shifted(z ^ _shifted(z, 31), 12).double() + 0.5) / 2**52).log()).log()


def _signed(value: int) -> int:
    return value - (value >> 63 << 64)


def _shifted(z: Tensor, bits: int) -> Tensor:
    """A right shift that fills with zeros."""
    return z >> bits & (1 << 64 - bits) - 1
