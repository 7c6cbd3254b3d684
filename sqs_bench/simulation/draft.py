"""A draft model for a simulation, whose logits are any function of the text."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy

import numpy as np

from sqs_core.drafting.model import Visible
from sqs_core.method.sampling import Floats
from sqs_core.model.shortlist import Shortlist


class SimulatedDraft(ABC):
    """Its cache holds the tokens themselves, so a wrong mask or rollback gives the logits of a wrong text."""

    context = 2**16
    masks = True
    rows = 0  # Run so far, by all the models that it has made.

    def new_model(self, vocabulary: int, for_hints: bool) -> "SimulatedDraft":
        model = copy(self)
        model.start(self, for_hints)
        return model

    def start(self, maker: "SimulatedDraft", for_hints: bool) -> None:
        self.for_hints = for_hints
        self._maker = maker
        self._cache: list[int] = []

    def run(self, tokens: Sequence[int], scored: int, repeatable: bool, visible: Visible) -> Floats | Shortlist:
        self._cache += tokens
        self._maker.rows += len(tokens)
        assert len(self._cache) <= self.context
        if visible is None:
            texts = [self._cache[: len(self._cache) - back] for back in reversed(range(scored))]
        else:
            cache = np.array(self._cache)
            texts = [cache[row].tolist() for row in visible[len(tokens) - scored :]]
        return self.score(texts)

    @abstractmethod
    def score(self, texts: Sequence[Sequence[int]]) -> Floats | Shortlist:
        """A row of logits for each text."""

    def keep(self, start: int, slots: Sequence[int]) -> None:
        self._cache = self._cache[:start] + [self._cache[slot] for slot in slots]

    def fork(self, length: int) -> "SimulatedDraft":
        twin = copy(self)
        twin.keep(length, ())
        return twin

    def cache_bytes(self, length: int) -> int:
        return length
