"""Under a grammar the output has the target's masked distribution, through the real session and engine."""

import re
from collections import Counter
from itertools import product

import numpy as np
import pytest
from scipy.stats import chisquare
from tokenizers import Tokenizer, decoders, models

from cloud_verifier.engine.selection import HintSelector
from edge_runtime.options import Options
from parts.tables import FAST_DRAFT, TableBackend, TableDraft, opening
from parts.trees import BatchedTableBackend
from sqs_bench.simulation.run import simulate_request
from sqs_core.errors import InputError
from sqs_core.method.sampling import Sampling, distribution
from sqs_core.vocabulary import Vocabulary

LETTERS = "abc$"  # The last is the end token.
END = 3
LENGTH = 5
PATTERN = "[ab]([bc][ac]|a[ab]c)[ab]?c?"  # It forces a token in one place, and its longest texts are cut short.
TEXTS = ["".join(text) + "$" for n in range(7) for text in product("abc", repeat=n)]
TEXTS = [text for text in TEXTS if re.fullmatch(PATTERN, text[:-1])]
P = np.array([[0.4, 0.25, 0.2, 0.15], [0.15, 0.2, 0.45, 0.2], [0.25, 0.4, 0.15, 0.2], [0.25] * 4])
Q = np.array([[0.2, 0.45, 0.3, 0.05], [0.6, 0.1, 0.25, 0.05], [0.35, 0.15, 0.45, 0.05], [0.25] * 4])


def tokenizer_json():
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(LETTERS[:END])}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer.to_str()


def chances(sampling, text=""):
    """Each whole answer's chance. Its masks come from `re`, and not from the code under test."""
    if text.endswith("$") or len(text) == LENGTH:
        return {text: 1.0}
    allowed = [any(whole.startswith(text + letter) for whole in TEXTS) for letter in LETTERS]
    step = distribution(np.where(allowed, np.log(P[LETTERS.index(text[-1:] or "a")]), -np.inf), sampling)
    return {
        whole: step[token] * chance
        for token in np.flatnonzero(step)
        for whole, chance in chances(sampling, text + LETTERS[token]).items()
    }


def p_value(scheme, backend=TableBackend, runs=320, **sampling):
    """It is 0 if any answer is impossible."""
    options = Options.given({"temperature": 1, "scheme": scheme, "resolution": 8, **sampling})
    target = backend(lambda text: np.log(P[text[-1]]), Vocabulary(len(LETTERS), "", end_tokens=(END,)))
    target.tokenizer_json = tokenizer_json()
    seen = Counter()
    accepted = 0
    for seed in range(runs):
        opened = opening(len(LETTERS), LENGTH, seed=seed, options=options, grammar=f"start: /{PATTERN}/")
        outcome = simulate_request(opened, options, TableDraft(lambda text: np.log(Q[text[-1]])), target, FAST_DRAFT)
        seen["".join(LETTERS[token] for token in outcome.tokens)] += 1
        accepted += outcome.stats.accepted
    assert accepted > runs / 4
    expected = chances(Sampling(**sampling))
    if not seen.keys() <= expected.keys():
        return 0
    return chisquare([seen[text] for text in expected], [runs * chance for chance in expected.values()]).pvalue


@pytest.mark.parametrize("scheme", ["c-sqs", "coupled"])
def test_the_output_has_the_masked_distribution(scheme):
    assert p_value(scheme) > 1e-3


def test_top_k_and_top_p_come_after_the_mask():
    assert p_value("c-sqs", BatchedTableBackend, runs=100, top_k=2, top_p=0.65) > 1e-3


@pytest.mark.parametrize("scheme", ["c-sqs", "coupled"])
@pytest.mark.parametrize("stays_valid", [False, True])
def test_the_test_catches_a_mask_that_is_off_by_one_row(scheme, stays_valid, monkeypatch):
    """If a row keeps its own mask as well, every answer still fits the grammar, and only their counts are wrong."""

    def add_hints(self, batch, real=HintSelector.add_hints):
        real(self, batch)
        for rows in batch.values():
            if rows.mask is not None:
                shifted = rows.mask[[0, *rows.parents[1:]]]
                both = shifted & rows.mask
                rows.mask = np.where(both, both, rows.mask) if stays_valid else shifted

    monkeypatch.setattr(HintSelector, "add_hints", add_hints)
    if stays_valid:
        assert 0 < p_value(scheme) < 1e-6
    else:
        with pytest.raises(InputError, match="does not fit the grammar"):  # The next job sees the forbidden token.
            p_value(scheme)
