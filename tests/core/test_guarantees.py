"""The four guarantees of docs/method.md, as properties."""

from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from cloud_verifier.engine.costs import PassCosts
from cloud_verifier.engine.engine import Engine
from parts.tables import TableBackend, opening, run_pass
from sqs_core.method import noise
from sqs_core.method.lattice import MAX_SUPPORT, Proposal, quantise
from sqs_core.method.sparsify import Conformal, TopK, dropped_mass
from sqs_core.vocabulary import Vocabulary
from sqs_core.wire.messages import Draft, Mode


@st.composite
def distributions(draw, size=None):
    size = size or draw(st.sampled_from([2, 5, 40, 600]))
    weights = np.random.default_rng(draw(st.integers(0, 2**32))).gamma(draw(st.sampled_from([0.05, 1, 50])), size=size)
    return (weights + 1e-30) / (weights + 1e-30).sum()


unit = st.floats(0, 1)
resolutions = st.sampled_from([1, 2, 7, 100, 1024])
sparsifiers = st.one_of(
    st.builds(TopK, st.none() | st.integers(1, 300)), st.builds(Conformal, unit, unit, st.floats(-0.1, 1))
)


def dense(lattice, size):
    q_hat = np.zeros(size)
    q_hat[list(lattice.ids)] = np.array(lattice.counts) / lattice.resolution
    return q_hat


def tv(p, q):
    return np.abs(p - q).sum() / 2


@given(distributions(), sparsifiers, resolutions)
def test_the_lattice_is_within_its_bound(q, sparsifier, resolution):
    kept = sparsifier.select(q)
    lattice, clipped = quantise(q, kept, resolution)
    sparse = np.zeros_like(q)
    sparse[kept] = q[kept] / q[kept].sum()
    assert lattice.resolution == resolution and len(lattice.ids) <= MAX_SUPPORT and min(lattice.counts) > 0
    assert set(lattice.ids) <= set(kept.tolist()) and list(lattice.ids) == sorted(lattice.ids)
    assert tv(sparse, dense(lattice, len(q))) <= len(kept) / (4 * resolution) + clipped + 1e-9


@given(distributions(), st.sampled_from([1, 7, 100]))
def test_skipping_the_sort_changes_nothing(q, resolution):
    counts = np.floor(q * resolution)
    counts[np.argsort(counts - q * resolution, kind="stable")[: int(resolution - counts.sum())]] += 1
    np.testing.assert_allclose(dense(quantise(q, np.arange(len(q)), resolution)[0], len(q)), counts / resolution)


def rejections_by_the_verifier(p, lattice, runs):
    """Rounds of one token, each drawn as an edge draws it, and sent as a frame to the real engine."""
    backend = TableBackend(lambda text: np.log(p), Vocabulary(len(p), ""))
    engine = Engine(backend, PassCosts({1: 1, 2: 1}))
    opened = opening(len(p), 2 * runs + 1, resolution=lattice.resolution)
    request = engine.admit(replace(opened, mode=Mode.ROUNDS))
    rejections = 0
    for _ in range(runs):
        token = lattice.sample(noise.round_key(opened.seed, noise.Purpose.DRAFT, noise.text_hash(request.tokens)))
        request.take(Draft(len(request.tokens) % 256, (Proposal(token, lattice),)), 0)
        run_pass(engine)
        rejections += request.unsent.pop().accepted == 0
    return rejections


@settings(max_examples=30)
@given(distributions(200), distributions(200), st.sampled_from([0, 0.1, 0.4, 1]), sparsifiers, resolutions)
def test_theorem_1_bounds_the_verifiers_rejections(q, other, mismatch, sparsifier, resolution):
    p, kept = (1 - mismatch) * q + mismatch * other, sparsifier.select(q)
    lattice, clipped = quantise(q, kept, resolution)
    expected = min(1, tv(dense(lattice, len(q)), p))
    assert binomtest(rejections_by_the_verifier(p, lattice, 150), 150, expected).pvalue > 1e-4
    assert expected <= tv(q, p) + dropped_mass(q, kept) + len(kept) / (4 * resolution) + clipped + 1e-9


@given(st.lists(distributions(40), min_size=1, max_size=8), st.integers(1, 40), unit, st.floats(1e-3, 1), unit)
def test_theorem_2_and_the_lemmas_hold_at_every_step(cycle, repeats, alpha, eta, beta):
    sparsifier, total = Conformal(alpha, eta, beta), 0
    for updates, q in enumerate(cycle * repeats, 1):
        before = sparsifier.threshold
        total += dropped_mass(q, sparsifier.select(q))
        assert -eta * (1 - alpha) - 1e-12 <= sparsifier.threshold - before <= eta * alpha + 1e-12
        assert -eta * (1 - alpha) - 1e-12 <= sparsifier.threshold <= 1 + eta * alpha
        assert total / updates <= alpha + (beta + eta * (1 - alpha)) / (eta * updates) + 1e-9
