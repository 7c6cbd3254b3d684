"""A head: a draft that reads the target's hidden states, and uses the target's embedding and output layer."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cloud_verifier.backends import Rows, chain
from cloud_verifier.backends.staging import StagedTensors
from cloud_verifier.backends.torch import TorchBackend, inference
from cloud_verifier.backends.torch.graphs import RUNS_BEFORE_CAPTURE
from cloud_verifier.backends.torch.layout import Segment, Shape
from cloud_verifier.backends.torch.paged import Attention, AttentionTrace, PagedNetwork
from cloud_verifier.backends.torch.states import HEAD_ROOM, HeadCache, HiddenStates
from cloud_verifier.drafts import FULL_STEP, DraftRows, DraftScores, Guesses, OnDevice, ServerDraft
from cloud_verifier.drafts.torch.steps import StepRunner
from sqs_core.errors import ModelError
from sqs_core.model.shortlist import Shortlist
from sqs_core.wire.messages import Open


class HeadRows(NamedTuple):
    """One request's share of a head's step."""

    segment: Segment
    reads: list[int]  # For each row, the slot of the state that it takes in,
    writes: list[int]  # and of the one that its output stands in for. 0 is none.
    scored: Sequence[Guesses] = ()  # What the last of its scored rows follow.


@dataclass
class _Reader:
    cache: HeadCache | None = None  # As of its request's last step.


class Head(ServerDraft):
    """A subclass lays out a request's rows, and runs its network. Its caches are part of the target's."""

    def __init__(
        self,
        name: str,
        target: TorchBackend,
        modules: nn.Module,
        layers: Sequence[int],
        encode: Callable[[Tensor], Tensor] = lambda states: states,
    ) -> None:
        """`layers` and `encode` are as for `HiddenStates`. If the head cannot run, the target is left as it was."""
        self.name = name
        self.weight_bytes = sum(weight.nbytes for weight in modules.parameters())
        self.chunk = max(128, target.chunk)
        self.warm_up = RUNS_BEFORE_CAPTURE if target.model.device.type == "cuda" else 1
        self._target = target
        self._modules = modules
        self._embedding = target.model.get_input_embeddings()
        self._output = target.model.get_output_embeddings()
        device = head_device(target)
        width = self._output.in_features
        context = target.info.context_length
        with inference():
            zero = torch.zeros(1, dtype=torch.long, device=device)
            state = torch.zeros(1, width, dtype=target.model.dtype, device=device)
            self.forward(defaultdict(lambda: zero), state, zero, trace := AttentionTrace(context))
        # With a chunk as long as the context no ring comes round, so a cache can be rewound anywhere.
        self.network = PagedNetwork(trace.layers, context + HEAD_ROOM, device)
        self._steps = StepRunner(self.network, self._logits, target.info.vocabulary.size)
        target.states = self._states = HiddenStates(target.model, layers, encode, width, self.network)
        try:
            self._try_out()
        except Exception:
            self.close()
            raise

    @abstractmethod
    def rows(self, cache: HeadCache, stop: int, leaves: Sequence[Guesses]) -> HeadRows:
        """Those that read the states up to `stop`, and then score what they can of `leaves`."""

    @abstractmethod
    def forward(self, inputs: StagedTensors, states: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """From `states` [rows, width] to the last hidden states of the wanted rows."""

    def project(self, hidden: Tensor) -> Tensor:
        """To logits over the target's vocabulary. A head with a smaller one of its own would spread its logits here."""
        logits: Tensor = self._output(hidden)
        return logits

    def cache_bytes(self, length: int) -> int:
        return 0

    def reserve(self, cap: int = 0) -> int:
        return 0

    def open(self, opening: Open, scope: Hashable) -> _Reader:
        return _Reader()

    def release(self, cache: _Reader, park: bool) -> None:
        if cache.cache and not park:  # A step may have failed halfway.
            cache.cache.rewind(0)

    def close(self) -> None:
        self._states.close()
        self._target.states = None
        self._modules.to("meta")  # At once: the target is about to measure what is free.

    def step(self, batch: Sequence[DraftRows], on_device: OnDevice) -> list[DraftScores]:
        shares: dict[DraftRows, HeadRows] = {}
        scores = {}
        reads: list[int] = []
        writes: list[int] = []
        with inference():
            for rows in batch:
                known = len(rows.text) - 1  # The target has yet to run the last token.
                cache = rows.cache.cache = self._states.cache(rows.target_cache, rows.text, known, known + HEAD_ROOM)
                stop = min(known, cache.read + self.chunk)
                if len(reads) < FULL_STEP and (stop == known or not rows.leaves):
                    share = self.rows(cache, stop, (rows.leaves or [()]) if stop == known else ())
                    cache.read = stop
                    if share.reads:
                        shares[rows] = share
                        reads += share.reads
                        writes += share.writes
                scores[rows] = DraftScores(known - cache.read)
            segments = [share.segment for share in shares.values()]
            with on_device():
                results = self._steps(segments, reads=reads, writes=writes) if shares else []
        for (rows, share), result in zip(shares.items(), results, strict=True):
            scores[rows] = _report(scores[rows].unread, share, result)
        return [*scores.values()]

    def _embed(self, tokens: Tensor) -> Tensor:
        """Some embeddings end with a norm, without which heads are trained."""
        table = self._embedding.weight
        if hasattr(self._embedding, "embed_norm"):
            return nn.functional.embedding(tokens.to(table.device), table).to(tokens.device)
        embedded: Tensor = self._embedding(tokens.to(table.device)).to(tokens.device)
        return embedded

    def _logits(self, shape: Shape, inputs: StagedTensors) -> Tensor:
        attention = self.network.attention(shape, inputs)
        storage = self._states.storage
        hidden = self.forward(inputs, storage.index_select(0, inputs["reads"]), attention.positions, attention)
        storage.index_copy_(0, inputs["writes"][inputs["wanted"]], hidden)
        return self.project(hidden)

    def _try_out(self) -> None:
        target = self._target
        text = [1, 2, 3]
        target.reserve(target.cache_bytes(len(text)))
        rows = Rows(target.open(), text, 0, text[:-1], chain(1), [0])
        target.run([rows])
        (scores,) = self.step([DraftRows(_Reader(), rows.cache, text, [()])], nullcontext)
        target.release(rows.cache)
        if scores.failure:
            raise ModelError(scores.failure)


def head_device(target: TorchBackend) -> torch.device:
    device: torch.device = target.model.get_output_embeddings().weight.device
    return device


def _report(unread: int, share: HeadRows, result: Shortlist | str) -> DraftScores:
    if isinstance(result, str):
        return DraftScores(unread, failure=result)
    first = len(result.ids) - len(share.scored)
    return DraftScores(unread, len(share.reads), share.scored, Shortlist(result.ids[first:], result.logits[first:]))
