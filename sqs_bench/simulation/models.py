"""Models that are functions from a text to logits, dressed as a draft and as a backend."""

from collections.abc import Callable, Sequence
from copy import copy

import numpy as np

from cloud_verifier.backends import Backend, Rows
from cloud_verifier.backends.samplers.reference import LogitDraws
from sqs_core.drafting.model import Visible
from sqs_core.method.sampling import Floats
from sqs_core.method.verify import Draws
from sqs_core.model.shortlist import Shortlist, shortlist
from sqs_core.model.vocabulary import Vocabulary
from sqs_core.wire.info import Info

Table = Callable[[Sequence[int]], Floats]


class TableDraft:
    """Its cache holds the tokens themselves, so a wrong mask or rollback gives the logits of a wrong text."""

    def __init__(self, table: Table, context: int = 2**16, masks: bool = True, row_limit: int | None = None) -> None:
        self.context = context
        self.masks = masks
        self.row_limit = row_limit
        self.rows = 0  # Run so far.
        self._table = table
        self._cache: list[int] = []
        self._for_hints = False

    def new_model(self, vocabulary: int, for_hints: bool) -> "TableDraft":
        """It serves one tree at a time."""
        self._cache = []
        self._for_hints = for_hints
        return self

    def run(self, tokens: Sequence[int], scored: int, repeatable: bool, visible: Visible) -> Floats | Shortlist:
        self._cache += tokens
        self.rows += len(tokens)
        assert len(self._cache) <= self.context
        if visible is None:
            texts = [self._cache[: len(self._cache) - back] for back in reversed(range(scored))]
        else:
            texts = [np.array(self._cache)[row].tolist() for row in visible[len(tokens) - scored :]]
        return self.score(texts)

    def score(self, texts: Sequence[Sequence[int]]) -> Floats | Shortlist:
        logits = np.array([self._table(text) for text in texts], np.float32)
        return shortlist(logits) if self._for_hints and texts else logits

    def keep(self, start: int, slots: Sequence[int]) -> None:
        self._cache = self._cache[:start] + [self._cache[slot] for slot in slots]

    def fork(self, length: int) -> "TableDraft":
        twin = copy(self)
        twin.keep(length, ())
        return twin

    def cache_bytes(self, length: int) -> int:
        return length


class TableBackend(Backend):
    """Its cache, too, holds the tokens themselves."""

    tokenizer_json = ""
    max_requests = 8
    max_rows = 1024
    chunk = 64

    def __init__(self, table: Table, vocabulary: Vocabulary, context: int = 2**16, trees: bool = True) -> None:
        self.info = Info("table", "fp64", "numpy", context, "0" * 16, vocabulary)
        self._table = table
        self._trees = trees

    def reserve(self, cap: int = 0) -> int:
        return cap or 2**30

    def cache_bytes(self, length: int) -> int:
        return length

    def open(self, rank: int = 0) -> list[int]:
        return []

    def release(self, cache: list[int]) -> None:
        cache.clear()

    def takes_trees(self, requests: int, repeatable: bool) -> bool:
        return self._trees

    def run(self, batch: Sequence[Rows]) -> Sequence[Draws]:
        return [LogitDraws(self.logits(rows), rows) for rows in batch]

    def logits(self, rows: Rows) -> Floats:
        rows.cache[rows.start :] = rows.tokens
        trunk = rows.cache[: rows.root + 1]
        return np.array([self._table(trunk + rows.guesses_to(row)) for row in range(rows.scored)])

    def keep(self, rows: Rows, path: Sequence[int]) -> None:
        rows.cache[rows.root :] = [rows.cache[rows.root + row] for row in path]


def made_up_pair(size: int, disagreement: float) -> tuple[Table, Table]:
    """A draft and a target. Some positions are near certain and some wide open, and the draft adds noise to both."""

    def logits(text: Sequence[int], noise: float) -> Floats:
        generator = np.random.default_rng(hash(tuple(text)) % 2**63)
        falling = -np.log(np.arange(1, size + 1)) * (1.2 + generator.exponential(2))
        return np.asarray(generator.permutation(falling) + noise * generator.standard_normal(size))

    return lambda text: logits(text, disagreement), lambda text: logits(text, 0)
