"""Random trees of rows, and a table model whose draws come from the batched sampler."""

import numpy as np
import torch

from cloud_verifier.backends import Rows
from cloud_verifier.backends.samplers.batched import BatchedSampler
from cloud_verifier.backends.samplers.table import split
from parts.tables import TableBackend

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def random_tree(rng, cache, text, start, scored, vocabulary, **fields):
    """The rest of `text` from `start`, and under its last token a tree that makes `scored` rows in all."""
    parents = [-1] + [int(rng.integers(max(0, row - 3), row)) for row in range(1, scored)]
    tokens = [*text[start:], *rng.integers(vocabulary, size=scored - 1).tolist()]
    keys = rng.integers(2**64, size=scored, dtype=np.uint64).tolist()
    return Rows(cache, text, start, tokens, parents, keys, **fields)


def path_to(rows, row):
    return [*path_to(rows, rows.parents[row]), row] if row >= 0 else []


def all_logits(draws, row):
    """The log-probabilities of a row whose `top` was the whole vocabulary."""
    ids, values = draws.top(row)
    return values[ids.argsort()]


class BatchedTableBackend(TableBackend):
    def __init__(self, table, vocabulary):
        super().__init__(table, vocabulary)
        self.sampler = BatchedSampler(vocabulary.size, DEVICE)

    def run(self, batch):
        logits = [row for rows in batch for row in self.logits(rows)] or [np.zeros(self.info.vocabulary.size)]
        return split(self.sampler(torch.tensor(np.array(logits), device=DEVICE), batch), batch)


def assert_shortlists_match(scores, expected):
    """`expected` gives all logits after a tuple of guesses."""
    assert not scores.failure
    for guesses, ids, logits in zip(scores.scored, *scores.shortlist, strict=True):
        whole = expected(guesses)
        np.testing.assert_allclose(logits, whole[ids], atol=1e-3)
        np.testing.assert_allclose(logits, whole.topk(64).values, atol=1e-3)
