"""The one array that the batched sampler sends to the host, read as `Draws`. It needs no torch."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from cloud_verifier.backends import Rows
from sqs_core.errors import ModelError
from sqs_core.method.sampling import NOT_FINITE, Floats, Ids

# A line for each scored row: its draw, or -1 if its logits are not finite, and p at its proposal. If any row asked
# for a top, there follow its top ids, their log-probabilities, and those of its draw and of its proposal.
# float32 holds every id exactly.
DrawTable = NDArray[np.float32]


class TableDraws:
    def __init__(self, table: DrawTable, first: int, top: int) -> None:
        self._table = table
        self._first = first
        self._top = top

    def token(self, row: int) -> int:
        if (token := self._table.item(self._first + row, 0)) < 0:
            raise ModelError(NOT_FINITE)
        return int(token)

    def probability(self, row: int) -> float:
        self.token(row)
        return self._table.item(self._first + row, 1)

    def logprob(self, row: int, token: int) -> float:
        return self._table.item(self._first + row, -2 if token == self.token(row) else -1)

    def top(self, row: int) -> tuple[Ids, Floats]:
        self.token(row)
        ids, log_probabilities = self._table[self._first + row, 2:-2].reshape(2, -1)[:, : self._top]
        return ids.astype(np.intp), log_probabilities


def with_firsts(batch: Sequence[Rows]) -> Iterator[tuple[Rows, int]]:
    """Each request, with the place of its first scored row among those of the pass."""
    return zip(batch, accumulate([len(rows.parents) for rows in batch], initial=0), strict=False)


def split(table: DrawTable, batch: Sequence[Rows]) -> list[TableDraws]:
    return [TableDraws(table, first, rows.top) for rows, first in with_firsts(batch)]
