"""A GGUF file as the verifier's draft, in llama.cpp, on the devices of a target that runs there."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from cloud_verifier.backends import Backend, BackendOptions, Rows
from cloud_verifier.backends.llama import LlamaBackend, LlamaCache
from cloud_verifier.drafts.model import ModelDraft
from sqs_core.drafting.model import DraftFeed, DraftModel, Visible
from sqs_core.errors import ModelError
from sqs_core.method.sampling import NOT_FINITE
from sqs_core.model.shortlist import Shortlist, shortlist
from sqs_core.wire.messages import MAX_ROUND, Open


class LlamaDraft(ModelDraft):
    def __init__(self, name: str, target: Backend, options: BackendOptions) -> None:
        device = "cpu" if options.gpu_layers == 0 else options.device
        own = BackendOptions(name, device=device, threads=options.threads, context=target.info.context_length)
        self.backend = backend = LlamaBackend(own, as_draft=True)
        info = backend.info
        tokenizer = Tokenizer.from_str(backend.tokenizer_json)
        super().__init__(info.model, tokenizer, info.vocabulary, info.context_length, target)
        self.weight_bytes = backend.model.size
        self.chunk = backend.chunk
        self.unused: list[LlamaCache] = []  # Of models that are gone. The collector may run on any thread.
        self._forgets = bool(backend.model.window or backend.model.has_state)

    def cache_bytes(self, length: int) -> int:
        return self.backend.cache_bytes(length + 2 * MAX_ROUND)  # With the rows of a step.

    def reserve(self, cap: int = 0) -> int:
        size = self.backend.reserve(cap)
        while self.backend.cache_bytes(self._context) > size:
            self._context //= 2
        if not self.backend.takes_trees(1, False):
            self.max_leaves = 1
        return super().reserve(size)

    def open(self, opening: Open, scope: Hashable) -> Any:
        """A cache that cannot go back would read a shared start again, in a step that was planned to be short."""
        return super().open(opening, object() if self._forgets else scope)

    def release(self, cache: Any, park: bool) -> None:
        super().release(cache, park and not self._forgets)

    def new_model(self, vocabulary: int, for_hints: bool = True) -> "LlamaDraftModel":
        return LlamaDraftModel(self, vocabulary, self.backend.open())

    def run(self, feeds: Sequence[DraftFeed]) -> list[Shortlist]:
        self.free_unused()
        return [feed.model.step(feed) for feed in feeds if isinstance(feed.model, LlamaDraftModel)]

    def free_unused(self) -> None:
        while self.unused:
            self.backend.release(self.unused.pop())


class LlamaDraftModel(DraftModel):
    """llama.cpp keeps only the committed text. Each step runs its leaves' paths again, from that text's last token."""

    def __init__(self, draft: LlamaDraft, vocabulary: int, cache: LlamaCache) -> None:
        self.masks = draft.max_leaves > 1
        self._draft = draft
        self._vocabulary = vocabulary
        self._cache = cache
        self._tokens: list[int] = []  # By slot.
        self._cached = 0
        weakref.finalize(self, draft.unused.append, cache)

    def run(self, tokens: Sequence[int], scored: int, repeatable: bool, visible: Visible) -> Shortlist:
        raise NotImplementedError("a mask does not say where the committed text ends, so `step` takes the whole feed")

    def step(self, feed: DraftFeed) -> Shortlist:
        backend = self._draft.backend
        known = backend.info.vocabulary.size  # The two models' special tokens may differ.
        self._tokens += [token if token < known else 0 for token in feed.tokens]
        root = feed.trunk - 1
        above = {slot: parent for path in feed.paths for parent, slot in zip([root, *path], path, strict=False)}
        row_of = {slot: row for row, slot in enumerate([root, *above])}
        tokens = [*self._tokens[self._cached : feed.trunk], *(self._tokens[slot] for slot in above)]
        parents = [-1, *(row_of[parent] for parent in above.values())]
        if backend.model.has_state and not above:  # Its state is saved only before guesses.
            tokens.append(0)
            parents.append(0)
        rows = Rows(self._cache, self._tokens, self._cached, tokens, parents)
        (logits,) = backend.score([rows])
        backend.keep(rows, ())
        self._cached = root

        wanted = [row_of[path[-1]] for path in feed.paths]
        best = shortlist(logits[[0] * (feed.scored - len(wanted)) + wanted, : self._vocabulary])
        if not np.isfinite(best.logits[:, 0]).all():
            raise ModelError(f"in the draft, {NOT_FINITE}")
        return best

    def keep(self, start: int, slots: Sequence[int]) -> None:
        self._tokens[start:] = [self._tokens[slot] for slot in slots]
        self._cached = min(self._cached, max(0, start - 1))

    def fork(self, length: int) -> "LlamaDraftModel":
        self._draft.free_unused()
        cached = min(self._cached, length - 1)
        twin = LlamaDraftModel(self._draft, self._vocabulary, self._draft.backend.fork(self._cache, cached))
        twin._tokens = self._tokens[:length]
        twin._cached = cached
        return twin

    def cache_bytes(self, length: int) -> int:
        return self._draft.cache_bytes(length)
