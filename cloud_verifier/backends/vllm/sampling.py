"""From the logits of a pass to a worker's reply. It needs no vLLM."""

import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from cloud_verifier.backends import Rows
from cloud_verifier.backends.samplers.batched import BatchedSampler
from cloud_verifier.backends.staging import bucket
from cloud_verifier.backends.vllm.messages import OUT_OF_MEMORY, Pass, encode_reply

_log = logging.getLogger(__name__)

# vLLM gives nearly all spare memory to its KV cache, and each logit takes the sampler's `BYTES_PER_LOGIT`.
MAX_SAMPLED_ROWS = 256


class PassSampler:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sampler: BatchedSampler | None = None  # Only the verifier knows the vocabulary.

    def reply(self, work: Pass, logits: Callable[[slice], Tensor]) -> bytes:
        """`logits` computes those of some of the pass's scored rows. It is called once for each of `groups`."""
        self._sampler = self._sampler or BatchedSampler(work.vocabulary, self._device)
        tables = []
        fits = True
        for group, span in groups(work.batch):
            scores = logits(span)  # Other workers wait on this call, so it is made whatever has failed.
            count = len(scores)
            try:
                # The sampler keeps buffers for each number of rows that it sees.
                if padding := bucket(count) - count:
                    scores = torch.nn.functional.pad(scores, (0, 0, 0, padding))
                tables.append(self._sampler(scores, group)[:count])
            except (MemoryError, torch.OutOfMemoryError):
                _log.warning("no memory to sample %d rows: lower --gpu-memory-utilization", count)
                fits = False
        return encode_reply(np.concatenate(tables or [np.empty((0, 2), np.float32)])) if fits else OUT_OF_MEMORY


def groups(batch: Sequence[Rows]) -> Iterator[tuple[list[Rows], slice]]:
    """The requests to sample together, and where their rows lie among the scored rows of the pass."""
    group: list[Rows] = []
    first = last = 0
    for rows in batch:
        if group and last + rows.scored - first > MAX_SAMPLED_ROWS:
            yield group, slice(first, last)
            group = []
            first = last
        if rows.scored:
            group.append(rows)
            last += rows.scored
    if group:
        yield group, slice(first, last)
