"""Models that are functions from a text to logits, dressed as a draft and as a backend."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from cloud_verifier.backends import Work
from sqs_core.model.vocabulary import Vocabulary
from sqs_core.sampling import Floats
from sqs_core.verify import LogitRows, Rows
from sqs_core.wire.info import Info

Table = Callable[[Sequence[int]], Floats]


class TableDraft:
    """Its cache holds the tokens themselves, so a wrong mask or rollback gives the logits of a wrong text."""

    def __init__(self, table: Table, context: int = 2**16, masks: bool = True) -> None:
        self.context, self.masks = context, masks
        self.rows = 0  # Run so far.
        self._table = table
        self._cache: list[int] = []

    def run(self, tokens: Sequence[int], scored: int, repeatable: bool, visible: NDArray[np.bool_] | None) -> Floats:
        self._cache += tokens
        self.rows += len(tokens)
        assert len(self._cache) <= self.context
        if visible is None:
            texts = [self._cache[: len(self._cache) - back] for back in reversed(range(scored))]
        else:
            texts = [np.array(self._cache)[row].tolist() for row in visible[len(tokens) - scored :]]
        return np.array([self._table(text) for text in texts], np.float32)

    def keep(self, start: int, slots: Sequence[int]) -> None:
        self._cache[start:] = [self._cache[slot] for slot in slots]


class TableBackend:
    tokenizer_json = ""
    max_requests = 8
    chunk = 64
    available = True

    def __init__(self, table: Table, vocabulary: Vocabulary, context: int = 2**16) -> None:
        self.info = Info("table", "fp64", "numpy", context, "0" * 16, vocabulary)
        self._table = table

    def cache_budget(self) -> int:
        return 2**30

    def cache_bytes(self, length: int) -> int:
        return length

    def open(self) -> list[int]:
        return []

    def release(self, cache: list[int]) -> None:
        cache.clear()

    def run(self, batch: Sequence[Work]) -> list[Rows]:
        rows: list[Rows] = []
        for work in batch:
            cache = work.cache
            cache[work.start :] = work.tokens[work.start :]
            logits = np.array([self._table(cache[: len(cache) - back]) for back in reversed(range(work.scored))])
            rows.append(LogitRows(logits, work.sampling, work.tokens, work.prompt_length))
        return rows


def made_up_pair(size: int, disagreement: float) -> tuple[Table, Table]:
    """A draft and a target. Some positions are near certain and some wide open, and the draft adds noise to both."""

    def logits(text: Sequence[int], noise: float) -> Floats:
        generator = np.random.default_rng(hash(tuple(text)) % 2**63)
        falling = -np.log(np.arange(1, size + 1)) * (1.2 + generator.exponential(2))
        return np.asarray(generator.permutation(falling) + noise * generator.standard_normal(size))

    return lambda text: logits(text, disagreement), lambda text: logits(text, 0)
