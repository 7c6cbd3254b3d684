"""Runs a draft's rows over its paged cache, and brings back only each scored row's likeliest tokens."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from cloud_verifier.backends.staging import StagedTensors
from cloud_verifier.backends.torch.layout import Segment, Shape
from cloud_verifier.backends.torch.paged import PagedNetwork
from sqs_core.method.sampling import NOT_FINITE
from sqs_core.model.shortlist import SHORTLIST, Shortlist


class StepRunner:
    def __init__(
        self, network: PagedNetwork, forward: Callable[[Shape, StagedTensors], Tensor], vocabulary: int
    ) -> None:
        """`forward` gives the logits of the wanted rows. Only tokens below `vocabulary` are offered."""
        self._network = network
        self._forward = forward
        self._vocabulary = vocabulary
        self._tables: dict[int, Tensor] = {}  # [scored, 2, shortlist]: ids and logits. float32 holds every id exactly.

    def __call__(self, batch: Sequence[Segment], **columns: list[int]) -> list[Shortlist | str]:
        """For each segment, the shortlists of its scored rows, or why it has none."""
        shape, inputs = self._network.stage(batch, **columns)
        count = min(SHORTLIST, self._vocabulary)
        if (table := self._tables.get(shape.scored)) is None:
            table = self._tables[shape.scored] = torch.empty(shape.scored, 2, count, device=self._network.device)

        def step() -> None:
            logits, ids = self._forward(shape, inputs)[:, : self._vocabulary].topk(count)
            table.copy_(torch.stack([ids.float(), logits.float()], 1))

        self._network.graphs.run(shape, step)
        host = table.cpu().numpy()
        all_ids = host[:, 0].astype(np.int64)
        all_logits = host[:, 1].copy()  # On a CPU, the next step would overwrite them.
        finite = np.isfinite(all_logits[:, 0]).tolist()  # A NaN counts as the largest.
        results: list[Shortlist | str] = []
        stop = 0
        for segment in batch:
            rows = slice(stop, stop := stop + len(segment.lineage))
            shortlist = Shortlist(all_ids[rows], all_logits[rows])
            results.append(shortlist if all(finite[rows]) else f"in the draft, {NOT_FINITE}")
        return results
