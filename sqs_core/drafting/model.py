"""The draft model with one KV cache, speaking the target's vocabulary."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from sqs_core.errors import ModelError
from sqs_core.method.sampling import NOT_FINITE, Floats
from sqs_core.model.bundle import Bundle
from sqs_core.model.shortlist import Shortlist

if TYPE_CHECKING:
    from sqs_core.model.decoder import Decoder
    from sqs_core.model.hinting import HintDecoder

Visible = NDArray[np.bool_] | None
Scores = Floats | Shortlist  # For each scored row, all logits or only the largest.


class DraftModel(Protocol):
    masks: bool  # Whether `run` can take `visible`.

    def run(self, tokens: Sequence[int], scored: int, repeatable: bool, visible: Visible) -> Scores:
        """As `Decoder.run`. A model for hints gives only each row's likeliest tokens."""

    def keep(self, start: int, slots: Sequence[int]) -> None:
        """As `Cache.keep`."""

    def fork(self, length: int) -> "DraftModel":
        """As `Cache.fork`."""

    def cache_bytes(self, length: int) -> int: ...


class DraftFeed(NamedTuple):
    """One tree's share of a step: the end of its committed text, and then nodes under that."""

    model: DraftModel
    tokens: Sequence[int]
    scored: int  # How many of the last of them need logits.
    repeatable: bool
    trunk: int  # The length of the committed text in the cache, once these have run.
    end: int  # And that of the whole cache.
    paths: Sequence[Sequence[int]] = ()  # For each node, the slots past the trunk that it sees. Its own is the last.

    def run(self) -> Scores:
        return self.model.run(self.tokens, self.scored, self.repeatable, self._visible())

    def _visible(self) -> Visible:
        """None where the cache is one chain, so that the causal mask is all that is needed."""
        if not self.paths or len(self.paths[-1]) == self.end - self.trunk:
            return None
        count = len(self.tokens)
        visible = np.zeros((count, self.end), np.bool_)
        for row in range(count - len(self.paths)):
            visible[row, : self.end - count + row + 1] = True
        visible[count - len(self.paths) :, : self.trunk] = True
        rows = [row for row, path in enumerate(self.paths, count - len(self.paths)) for _ in path]
        visible[rows, [slot for path in self.paths for slot in path]] = True
        return visible


class _CachedDraft(DraftModel):
    """The two models' special tokens may differ, so either may have ids that the other lacks."""

    def __init__(self, decoder: "Decoder | HintDecoder", vocabulary: int) -> None:
        self.masks = decoder.masked
        self._cache_bytes = decoder.cache_bytes
        self._cache = decoder.open()
        self._known = decoder.manifest.vocabulary.size
        self._vocabulary = vocabulary

    def keep(self, start: int, slots: Sequence[int]) -> None:
        self._cache.keep(start, slots)

    def fork(self, length: int) -> DraftModel:
        twin = copy(self)
        twin._cache = self._cache.fork(length)
        return twin

    def cache_bytes(self, length: int) -> int:
        return self._cache_bytes(length)

    def _own(self, tokens: Sequence[int]) -> list[int]:
        return [token if token < self._known else 0 for token in tokens]


class WholeDraft(_CachedDraft):
    def __init__(self, decoder: "Decoder", vocabulary: int) -> None:
        super().__init__(decoder, vocabulary)
        self._decoder = decoder

    def run(self, tokens: Sequence[int], scored: int, repeatable: bool, visible: Visible) -> Floats:
        fed = self._own(tokens)
        logits = _finite(self._decoder.run(self._cache, fed, scored, repeatable=repeatable, visible=visible))
        if self._known < self._vocabulary:
            return np.pad(logits, ((0, 0), (0, self._vocabulary - self._known)), constant_values=-np.inf)
        return logits[:, : self._vocabulary]


class HintDraft(_CachedDraft):
    def __init__(self, decoder: "HintDecoder", vocabulary: int) -> None:
        super().__init__(decoder, vocabulary)
        self._decoder = decoder

    def run(self, tokens: Sequence[int], scored: int, repeatable: bool, visible: Visible) -> Shortlist:
        ids, logits = self._decoder.run(self._cache, self._own(tokens), scored, visible=visible)
        shared = ids < self._vocabulary
        return Shortlist(np.where(shared, ids, 0), np.where(shared, _finite(logits), -np.inf))


class Decoders:
    """Each is imported and loaded when first used, on the draft's thread, so that no token waits for it."""

    def __init__(self, bundle: Bundle, provider: str, threads: int | None, context: int) -> None:
        self._bundle = bundle
        self._settings: dict[str, Any] = {"provider": provider, "threads": threads, "context": context}
        self.loading = False
        self._failures: dict[bool, ModelError] = {}  # By `for_hints`.

    def new_model(self, vocabulary: int, for_hints: bool) -> DraftModel:
        """A bundle that could not be loaded is not read again. Other failures, such as a lack of memory, may pass."""
        if failure := self._failures.get(for_hints):
            raise failure.with_traceback(None)
        self.loading = ("_hints" if for_hints else "_whole") not in vars(self)
        try:
            return HintDraft(self._hints, vocabulary) if for_hints else WholeDraft(self._whole, vocabulary)
        except ModelError as error:
            self._failures[for_hints] = error
            raise
        finally:
            self.loading = False

    @cached_property
    def _whole(self) -> "Decoder":
        from sqs_core.model.decoder import Decoder

        decoder = Decoder(self._bundle, masked=True, **self._settings)
        decoder.run(decoder.open(), [0], 1)  # A first run is slow, and must not be timed as a step.
        return decoder

    @cached_property
    def _hints(self) -> "HintDecoder":
        from sqs_core.model.hinting import open_hint_decoder

        return open_hint_decoder(self._bundle, lambda: self._whole, **self._settings)


def _finite(logits: Floats) -> Floats:
    if logits.size and not np.isfinite(logits.max()):
        raise ModelError(f"in the draft, {NOT_FINITE}")
    return logits
