"""A small model as the draft, on the paged runner of the torch backend. The target may be on any backend."""

import weakref
from collections import deque
from collections.abc import Sequence

import torch

from cloud_verifier.backends import Backend, BackendOptions
from cloud_verifier.backends.torch import inference, loading, startup
from cloud_verifier.backends.torch.graphs import RUNS_BEFORE_CAPTURE, cuda_recorder
from cloud_verifier.backends.torch.layout import MIN_TREE, Segment
from cloud_verifier.backends.torch.pool import BlockTable, Pool
from cloud_verifier.drafts.model import DEFAULT_MEMORY_SHARE, ModelDraft
from cloud_verifier.drafts.torch.steps import StepRunner
from sqs_core.checkpoint import Checkpoint
from sqs_core.checkpoint.config import context_length, text_option
from sqs_core.drafting.model import DraftFeed, DraftModel, Scores, Visible
from sqs_core.errors import InputError


class _PagedModel(DraftModel):
    """One tree's pages. They go back to the pool once nothing refers to it."""

    masks = True

    def __init__(self, pool: Pool, dropped: deque[BlockTable]) -> None:
        self.cache = pool.open()
        self._pool = pool
        self._dropped = dropped
        weakref.finalize(self, dropped.append, self.cache)  # On any thread, so it must not touch the pool.

    def run(self, tokens: Sequence[int], scored: int, repeatable: bool, visible: Visible) -> Scores:
        raise NotImplementedError("it runs only in a step of its TorchDraft")

    def keep(self, start: int, slots: Sequence[int]) -> None:
        self._pool.keep(self.cache, start, slots)

    def fork(self, length: int) -> DraftModel:
        twin = _PagedModel(self._pool, self._dropped)
        with inference():
            _reclaim(self._pool, self._dropped)
            self._pool.copy(self.cache, twin.cache, length)
        return twin

    def cache_bytes(self, length: int) -> int:
        """With room for the nodes that its next step adds."""
        return self._pool.cache_bytes(length + MIN_TREE)


class TorchDraft(ModelDraft):
    """Making one raises whatever keeps the model off `device`, or from being paged."""

    def __init__(self, name: str, target: Backend, device: torch.device, options: BackendOptions) -> None:
        checkpoint = Checkpoint(name)
        width = text_option(checkpoint.config, "vocab_size")
        tokenizer, vocabulary = checkpoint.tokenizer(width, trust_remote_code=options.trust_remote_code)
        context = min(context_length(checkpoint.config) or target.info.context_length, target.info.context_length)
        super().__init__(checkpoint.name, tokenizer, vocabulary, context, target)
        self.model, _ = loading.load_model(checkpoint, None, device, options.trust_remote_code)
        self.weight_bytes = self.model.get_memory_footprint()
        self.chunk = 128 if device.type == "cpu" else 512
        with inference():
            # With a chunk as long as the context no ring comes round, so a cache can be forked or rewound anywhere.
            self.runner = startup.paged_runner(self.model, context, context)
            wants_graphs = device.type == "cuda" and not options.no_cuda_graphs
            self._graphed = wants_graphs and startup.graphs_work(self.runner, cuda_recorder(device), self.model.dtype)
        self.warm_up = RUNS_BEFORE_CAPTURE if self._graphed else 1
        self._known = vocabulary.size
        offered = vocabulary.size if self._translation else min(vocabulary.size, target.info.vocabulary.size)
        self._steps = StepRunner(self.runner, self.runner.forward, offered)
        self._dropped = deque[BlockTable]()

    def cache_bytes(self, length: int) -> int:
        return self.runner.cache_bytes(length + MIN_TREE)

    def reserve(self, cap: int = 0) -> int:
        device = self.runner.device
        size = cap or int(DEFAULT_MEMORY_SHARE * loading.free_on(device))
        try:
            with inference():
                self.runner.allocate(size, cuda_recorder(device) if self._graphed else None)
        except MemoryError:
            raise InputError(f"the draft's cache of {size >> 20} MiB does not fit {device}: lower --cache-mb") from None
        return super().reserve(size)

    def new_model(self, vocabulary: int, for_hints: bool = True) -> DraftModel:
        return _PagedModel(self.runner.pool, self._dropped)

    def run(self, feeds: Sequence[DraftFeed]) -> list[Scores | str]:
        segments = {}
        with inference():
            _reclaim(self.runner.pool, self._dropped)
            for index, feed in enumerate(feeds):
                segment = self._segment(feed)
                try:
                    self.runner.pool.grow(segment.cache, segment.end)
                except MemoryError:
                    continue
                segments[index] = segment
            results = dict(zip(segments, self._steps([*segments.values()]), strict=True)) if segments else {}
        return [results.get(index, "the memory for the draft's caches is full") for index in range(len(feeds))]

    def _segment(self, feed: DraftFeed) -> Segment:
        assert isinstance(feed.model, _PagedModel)
        root = feed.trunk - 1
        lineage = [1] * (feed.scored - len(feed.paths))
        lineage += [sum([1 << slot - root for slot in path], 1) for path in feed.paths]
        tokens = [token if token < self._known else 0 for token in feed.tokens]  # The target may have special ones.
        return Segment(feed.model.cache, feed.end - len(tokens), tokens, root, lineage)


def _reclaim(pool: Pool, dropped: deque[BlockTable]) -> None:
    while dropped:
        pool.release(dropped.popleft())
