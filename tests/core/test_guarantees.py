"""The four guarantees of docs/method.md, as properties."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sqs_core.lattice import MAX_SUPPORT, quantise
from sqs_core.sparsify import Conformal, TopK, dropped_mass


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


@given(st.lists(st.tuples(distributions(200), distributions(200)), min_size=1, max_size=6), sparsifiers, resolutions)
def test_theorem_1_bounds_the_expected_rejections(steps, sparsifier, resolution):
    rejections = bound = 0
    for q, p in steps:
        kept = sparsifier.select(q)
        lattice, clipped = quantise(q, kept, resolution)
        rejections += sum(lattice.probability(x) * max(0, 1 - p[x] / lattice.probability(x)) for x in lattice.ids)
        bound += tv(q, p) + dropped_mass(q, kept) + len(kept) / (4 * resolution) + clipped
    assert rejections <= bound + 1e-9


@given(st.lists(distributions(40), min_size=1, max_size=8), st.integers(1, 40), unit, st.floats(1e-3, 1), unit)
def test_theorem_2_and_the_lemmas_hold_at_every_step(cycle, repeats, alpha, eta, beta):
    sparsifier, total = Conformal(alpha, eta, beta), 0
    for updates, q in enumerate(cycle * repeats, 1):
        before = sparsifier.threshold
        total += dropped_mass(q, sparsifier.select(q))
        assert -eta * (1 - alpha) - 1e-12 <= sparsifier.threshold - before <= eta * alpha + 1e-12
        assert -eta * (1 - alpha) - 1e-12 <= sparsifier.threshold <= 1 + eta * alpha
        assert total / updates <= alpha + (beta + eta * (1 - alpha)) / (eta * updates) + 1e-9
