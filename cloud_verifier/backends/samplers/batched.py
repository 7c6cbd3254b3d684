"""Samples every row of a pass in one step on the model's device, in float32, with one copy back to the host."""

import math
from collections.abc import Sequence
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from cloud_verifier.backends import Rows
from cloud_verifier.backends.samplers.penalties import Penalties
from cloud_verifier.backends.samplers.table import DrawTable, with_firsts
from cloud_verifier.backends.staging import Arrays, StagedTensors, Staging, bucket
from sqs_core.method.lattice import MAX_SUPPORT
from sqs_core.method.noise import GAMMA, MULTIPLIERS
from sqs_core.method.sampling import Sampling
from sqs_core.wire.messages import MAX_ROUND

_VALUES = attrgetter(
    "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
)
BYTES_PER_LOGIT = 54  # About the peak of `sample`.
_GREEDY = Sampling(temperature=0)  # For rows of padding.


class BatchedSampler:
    """A step that no row asks for, such as penalties, is left out of the whole pass."""

    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self._vocabulary = vocabulary
        self._device = device
        self._staging = Staging(device)
        self._penalties: Penalties | None = None  # Its tables are large, so they wait for a request that needs them.

    def __call__(self, logits: Tensor, batch: Sequence[Rows]) -> DrawTable:
        table: DrawTable = self.launch(logits, batch).cpu().numpy()
        return table

    def launch(self, logits: Tensor, batch: Sequence[Rows]) -> Tensor:
        """The table, on the device. `logits` has the batch's scored rows in order, and any rest is padding."""
        count = min(bucket(sum([len(rows.parents) for rows in batch])), len(logits))
        return sample(logits[:count, : self._vocabulary], *self.prepare(batch, count))

    def prepare(self, batch: Sequence[Rows], count: int) -> tuple[StagedTensors, int, int]:
        """The arguments of `sample`, for `count` rows."""
        batch = [rows for rows in batch if rows.parents]
        sizes = [len(rows.parents) for rows in batch]
        sizes.append(count - sum(sizes))
        settings = [rows.sampling for rows in batch] + [_GREEDY]
        keys = [key for rows in batch for key in rows.keys] + [0] * sizes[-1]
        arrays: Arrays = {
            "keys": np.array(keys, np.uint64).view(np.int64),
            "settings": np.array(list(map(_VALUES, settings)), np.float32).repeat(sizes, axis=0),
        }
        if any(rows.proposals for rows in batch):
            arrays |= _proposals(batch, count)
        if any(rows.mask is not None for rows in batch):
            arrays["mask"] = _mask(batch, count, self._vocabulary)
        tables: StagedTensors = {}
        if any(each.uses_history or each.logit_bias for each in settings):
            self._penalties = self._penalties or Penalties(self._vocabulary, self._device)
            arrays["slots"] = np.array([*self._penalties.update(batch), 0], np.int64).repeat(sizes)
            arrays["guesses"] = _guesses(batch, count)
            tables["penalties"] = self._penalties.tables
        ranks = [self._ranks_needed(each) for each in settings]
        if ranked := max(ranks):
            truncated = np.flatnonzero(np.repeat(ranks, sizes))
            arrays["truncated"] = np.resize(truncated, 1 << (len(truncated) - 1).bit_length())  # Some rows twice.
        top = min(max([rows.top for rows in batch], default=0), self._vocabulary)
        return self._staging.upload(arrays) | tables, ranked, top

    def _ranks_needed(self, sampling: Sampling) -> int:
        if sampling.temperature and 0 < sampling.top_k < self._vocabulary:
            return sampling.top_k
        return self._vocabulary if sampling.temperature and sampling.top_p < 1 else 0


def sample(logits: Tensor, inputs: StagedTensors, ranked: int, top: int) -> Tensor:
    """The `DrawTable` of logits [rows, vocabulary]. No row's top-k or top-p reaches past its `ranked` largest."""
    temperature, top_k, top_p, min_p, *penalties = inputs["settings"][:, :, None].unbind(1)  # Each is [rows, 1].
    logits = logits.float()
    logprobs = logits.log_softmax(1) if top else None
    if "slots" in inputs:
        logits = _penalised(logits, inputs, *penalties)
    if "mask" in inputs:
        bits = inputs["mask"][:, :, None] >> torch.arange(32, dtype=torch.int32, device=logits.device) & 1
        logits = logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)
    peak, best = logits.max(1, keepdim=True)
    greedy = temperature == 0
    scaled = (logits - peak).div_(temperature.clamp(min=1e-30))
    weights = scaled.exp()
    if ranked:
        some = inputs["truncated"]
        weights.index_copy_(0, some, _truncated(scaled[some], ranked, top_k[some], top_p[some]))
    weights.masked_fill_(weights < min_p, 0)  # The largest weight is 1.

    probability = torch.zeros_like(peak)
    if "proposed" in inputs:
        total = weights.sum(1, keepdim=True)
        probability = torch.where(greedy, best == inputs["proposed"], weights.gather(1, inputs["proposed"]) / total)
        residual = weights.scatter_add(1, inputs["support"], -total * inputs["q_hat"]).clamp_(min=0)
        weights = torch.where(residual.amax(1, keepdim=True) > 0, residual, weights)
    # ln weight + Gumbel noise is largest where weight / exponential noise is.
    drawn = weights.div_(exponential_noise(inputs["keys"], logits.shape[1])).argmax(1, keepdim=True)
    token = torch.where(greedy, best, drawn)
    columns = [torch.where(peak.isfinite(), token, -1), probability]
    if logprobs is not None:
        likeliest = logprobs.topk(top)
        chosen = torch.cat([token, inputs.get("proposed", token)], dim=1)
        columns += likeliest.indices, likeliest.values, logprobs.gather(1, chosen)
    return torch.cat([column.float() for column in columns], dim=1)


def exponential_noise(keys: Tensor, size: int) -> Tensor:
    """exp(−`sqs_core.method.noise.gumbel`), as [keys, size]. Torch has no uint64 arithmetic, but int64 wraps alike."""
    z = torch.arange(1, size + 1, device=keys.device) * _signed(GAMMA) + keys[:, None]
    for shift, multiplier in zip((30, 27), MULTIPLIERS, strict=True):
        z = _xor_shifted(z, shift).mul_(_signed(multiplier))
    # The winning noise has u next to 1, where float32 is coarse. Read as signed, the upper half gives u − 1 instead.
    u = _xor_shifted(z, 31).bitwise_right_shift_(11).bitwise_or_(1).float().mul_(2.0**-53)
    return torch.where(u < 0, u.log1p(), u.abs().log_()).neg_()


def _penalised(
    logits: Tensor, inputs: StagedTensors, repetition: Tensor, presence: Tensor, frequency: Tensor
) -> Tensor:
    biases, counts = inputs["penalties"].index_select(1, inputs["slots"]).unbind(0)
    guesses = inputs["guesses"]
    counts = counts.scatter_add(1, guesses.clamp(min=0), (guesses >= 0).float())
    logits = logits + biases
    logits = torch.where(counts > 0, torch.where(logits < 0, logits * repetition, logits / repetition), logits)
    written = counts.floor_()
    return logits - presence * written.clamp(max=1) - frequency * written


def _truncated(scaled: Tensor, ranked: int, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The weights exp(`scaled`) after top-k and then top-p. Both keep every tie with their last token."""
    order = scaled.topk(ranked).values
    kth = order.gather(1, (top_k.long() - 1).clamp(0, ranked - 1))
    weights = scaled.exp().masked_fill_((scaled < kth) & (top_k > 0) & (top_k <= ranked), 0)
    last = (order.exp().cumsum(1) < top_p * weights.sum(1, keepdim=True)).sum(1, keepdim=True)
    return weights.masked_fill_((scaled < order.gather(1, last.clamp(max=ranked - 1))) & (top_p < 1), 0)


def _xor_shifted(z: Tensor, bits: int) -> Tensor:
    """z ^= z >> bits in place, with a shift that fills with zeros."""
    return z.bitwise_xor_((z >> bits).bitwise_and_((1 << 64 - bits) - 1))


def _signed(value: int) -> int:
    return value - (value >> 63 << 64)


def _proposals(batch: Sequence[Rows], count: int) -> Arrays:
    proposed = np.zeros((count, 1), np.int64)
    support = np.zeros((count, MAX_SUPPORT), np.int64)
    q_hat = np.zeros((count, MAX_SUPPORT), np.float32)
    for rows, first in with_firsts(batch):
        for row, proposal in enumerate(rows.proposals, first):
            lattice = proposal.lattice
            proposed[row] = proposal.token
            support[row, : len(lattice.ids)] = lattice.ids
            q_hat[row, : len(lattice.ids)] = lattice.counts
    return {"proposed": proposed, "support": support, "q_hat": q_hat / q_hat.sum(axis=1, keepdims=True).clip(min=1)}


def _mask(batch: Sequence[Rows], count: int, vocabulary: int) -> np.ndarray:
    mask = np.full((count, -(-vocabulary // 32)), -1, np.int32)
    for rows, first in with_firsts(batch):
        if rows.mask is not None:
            mask[first : first + rows.scored] = rows.mask
    return mask


def _guesses(batch: Sequence[Rows], count: int) -> np.ndarray:
    """[rows, MAX_ROUND]: the guessed tokens above each row, which its penalties count too. The rest is -1."""
    guesses = np.full((count, MAX_ROUND), -1, np.int64)
    for rows, first in with_firsts(batch):
        if rows.sampling.uses_history:
            for row in range(1, rows.scored):
                path = rows.guesses_to(row)
                guesses[first + row, : len(path)] = path
    return guesses
