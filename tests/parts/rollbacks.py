"""Random passes of chains, checked against transformers' logits and the reference sampler."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cloud_verifier.backends import Rows, chain
from cloud_verifier.backends.samplers.reference import LogitDraws
from parts import tiny
from parts.trees import all_logits
from sqs_core.method.lattice import Lattice, Proposal
from sqs_core.method.sampling import Sampling

SETTINGS = (
    Sampling(),
    Sampling(0),
    Sampling(1.5, top_k=200, top_p=0.9, min_p=0.01),
    Sampling(repetition_penalty=3, presence_penalty=1, frequency_penalty=2),
    Sampling(2, logit_bias=((3, 9.0), (200, -4.0))),
)


def check_random_passes(backend, source, passes=40, requests=6, rank=0):
    """Requests join a pass or sit it out, keep some of their guesses, end, and leave their caches to others."""
    rng, model, size = np.random.default_rng(0), tiny.reference(source), backend.info.vocabulary.size

    def tokens(count):
        return rng.integers(12, size=count).tolist()  # So few recur, and are penalised.

    def begin(cache, shared):
        text, sampling = shared + tokens(rng.integers(1, 40)), SETTINGS[rng.integers(len(SETTINGS))]
        return SimpleNamespace(cache=cache, text=text, cached=len(shared), sampling=sampling, prompt=len(text))

    def plan(request):
        rows = Rows(request.cache, request.text, request.cached, request.text[request.cached :], top=size)
        rows.sampling, rows.prompt_length = request.sampling, request.prompt
        if len(rows.tokens) > 20:
            rows.tokens = rows.tokens[:20]
            return rows
        guesses = tokens(rng.choice([0, 0, 1, 3, 9]))
        rows.tokens += guesses
        rows.parents = chain(1 + len(guesses))
        rows.keys = rng.integers(2**64, size=rows.scored, dtype=np.uint64).tolist()
        if rng.random() < 0.3:
            rows.proposals = [Proposal(guess, Lattice((guess, 99), (5, 3))) for guess in guesses]
        if rng.random() < 0.3:
            rows.mask = rng.integers(-(2**31), 2**31, (rows.scored, -(-size // 32)), np.int32)
        return rows

    def check(rows, draws):
        with torch.no_grad():
            logits = model(torch.tensor([[*rows.text[: rows.start], *rows.tokens]])).logits[0, rows.root :]
        expected = LogitDraws(logits.numpy(), rows)
        for row in range(rows.scored):
            np.testing.assert_allclose(all_logits(draws, row), logits[row].log_softmax(0), atol=2e-3)
            assert draws.token(row) == expected.token(row)
            for token in (draws.token(row), *[proposal.token for proposal in rows.proposals[row : row + 1]]):
                assert draws.logprob(row, token) == pytest.approx(expected.logprob(row, token), abs=1e-3)
        for row in range(len(rows.proposals)):
            assert draws.probability(row) == pytest.approx(expected.probability(row), abs=1e-3)

    running, scored = [begin(backend.open(rank), []) for _ in range(requests)], 0
    for _ in range(passes):
        chosen = rng.permutation(requests)[: rng.integers(1, 1 + min(requests, backend.max_requests))]
        batch = [plan(running[index]) for index in chosen]
        for _ in range(1 + (rng.random() < 0.2)):  # A pass may be given again.
            all_draws = backend.run(batch)
        for index, rows, draws in zip(chosen, batch, all_draws, strict=True):
            request = running[index]
            check(rows, draws)
            scored += rows.scored
            request.cached = rows.end
            if rows.scored:
                request.text += [*rows.guesses[: rng.integers(rows.scored)], *tokens(1)]
                request.cached = len(request.text) - 1
            if len(request.text) > 90 or rng.random() < 0.05:
                backend.release(request.cache)
                running[index] = begin(backend.open(rank), [])
            elif rng.random() < 0.1:
                running[index] = begin(request.cache, request.text[: rng.integers(request.cached + 1)])
    for request in running:
        backend.release(request.cache)
    assert scored > passes


def check_a_large_pass(backend, source):
    """It has more rows than are sampled at once."""
    texts = [tiny.some_tokens(80 + seed, seed) for seed in range(4)]
    size = backend.info.vocabulary.size
    batch = [Rows(backend.open(), text, 0, text, chain(75), range(75), top=size) for text in texts]
    for rows, draws in zip(batch, backend.run(batch), strict=True):
        expected = torch.tensor(tiny.reference_logits(source, rows.text)[rows.root :]).log_softmax(1)
        np.testing.assert_allclose([all_logits(draws, row) for row in range(75)], expected, atol=2e-3)
        backend.release(rows.cache)


def one_row(backend, rank=0, token=1):
    """Run a pass of one row in a new cache, and return its greedy token."""
    cache = backend.open(rank)
    try:
        return backend.run([Rows(cache, [token], 0, [token], chain(1), [0], Sampling(0))])[0].token(0)
    finally:
        backend.release(cache)
