"""The output has the target's distribution: by enumeration, and by chi-squared tests that are shown to have teeth."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
from scipy.stats import chisquare
from tokenizers import Tokenizer, models

from cloud_verifier.backends import Rows, chain
from cloud_verifier.backends.samplers import batched
from cloud_verifier.backends.samplers.reference import LogitDraws
from cloud_verifier.engine.rounds import Rounds
from edge_runtime.drafting.rounds import RoundDrafter
from parts.tables import TableBackend, converse
from parts.trees import BatchedTableBackend
from sqs_core.drafting.translation import Translation
from sqs_core.method import noise, verify
from sqs_core.method.lattice import Lattice, Proposal, quantise
from sqs_core.method.sampling import Sampling, distribution, penalise
from sqs_core.method.sparsify import Conformal, TopK
from sqs_core.vocabulary import Vocabulary
from sqs_core.wire.codec import Codec
from sqs_core.wire.messages import Draft

SIZE, LENGTH, RUNS = 3, 3, 1500
P = np.array([[0.5, 0.3, 0.2], [0.15, 0.25, 0.6], [0.3, 0.55, 0.15]])
Q = np.array([[0.12, 0.3, 0.58], [0.94, 0.05, 0.01], [0.36, 0.2, 0.44]])  # Ranked the other way round.


def target(text):
    return np.log(P[text[-1]])


def draft(text):
    return np.log(Q[text[-1]])


@pytest.mark.parametrize("sparsifier", [TopK(), TopK(1), TopK(2), Conformal(0.1, 0.1, 0.2)])
@pytest.mark.parametrize("resolution", [1, 3, 10])
def test_every_outcome_of_a_round_adds_up_to_p(sparsifier, resolution, monkeypatch):
    """The integer draw and a fine grid of acceptance draws are enumerated, and the residual is taken whole."""
    p, q, grid = P[0], Q[0], 4200  # Every p/q̂ here is a multiple of 1/grid.
    lattice, _ = quantise(q, sparsifier.select(q), resolution)
    codec, total, seen = Codec(SIZE, resolution), np.zeros(SIZE), []
    monkeypatch.setattr(noise, "draw", lambda weights, key: seen.append(weights / weights.sum()) or -1)
    for unit in range(resolution):
        token = lattice.sample((2 * unit + 1) * 2**63 // resolution)
        proposals = codec.decode(codec.encode(Draft(0, (Proposal(token, lattice),)))).proposals
        draws = LogitDraws(np.log(p)[None], Rows(None, [0], 0, [0], chain(1), [0], proposals=proposals))
        for step in range(grid):
            monkeypatch.setattr(noise, "uniform", lambda key, u=(step + 0.5) / grid: u)
            (outcome,) = verify.verify_round(draws, 1, proposals, 0, 0)
            total += (seen[-1] if outcome == -1 else np.eye(SIZE)[outcome]) / (resolution * grid)
    np.testing.assert_allclose(total, p, atol=1e-9)


def least_p_value(runs=RUNS, sampling=None, **settings):
    """Test each position, and whole texts too, against the target."""
    sampling, exact = sampling or {}, {}
    rule = Sampling(**{**sampling, "logit_bias": tuple(sampling.get("logit_bias", {}).items())})
    for text in product(range(SIZE), repeat=LENGTH):
        before = [[0, *text[:n]] for n in range(LENGTH)]
        steps = [distribution(penalise(target(each), rule, each, 1), rule) for each in before]
        exact[text] = np.prod([step[token] for step, token in zip(steps, text, strict=True)])
    settings = {"resolution": 4, **sampling, **settings}
    texts = [tuple(converse(draft, target, SIZE, LENGTH, seed=seed, **settings).tokens) for seed in range(runs)]
    assert all(exact[text] > 0 for text in texts)
    values = []
    for part in [slice(None), *(slice(n, n + 1) for n in range(LENGTH))]:
        seen, expected = Counter(text[part] for text in texts), Counter()
        for text, chance in exact.items():
            expected[text[part]] += chance * runs
        cells = [cell for cell, count in expected.items() if count > 0]
        values.append(chisquare([seen[cell] for cell in cells], [expected[cell] for cell in cells]).pvalue)
    return min(values)


# A sampler sees only rows and proposals, so one scheme of rounds and one of hints try the batched one.
@pytest.mark.parametrize(
    "settings",
    [
        {"scheme": "qs", "draft_length": 2, "backend": BatchedTableBackend},
        {"scheme": "coupled", "backend": BatchedTableBackend},
        {"scheme": "qs", "draft_length": 2},
        {"scheme": "k-sqs", "keep": 2, "repeatable": True},
        {"scheme": "c-sqs", "alpha": 0.2, "eta": 0.3, "beta": 0.3},
        {"scheme": "qs", "draft_length": 3, "budget": 14},
        {"scheme": "coupled"},
        {"scheme": "cloud"},
    ],
    ids=lambda settings: "-".join([*settings, settings["scheme"]][1:]),
)
def test_every_scheme_gives_the_targets_distribution(settings):
    assert least_p_value(**settings) > 1e-3


@pytest.mark.parametrize("scheme", ["c-sqs", "coupled"])
@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1.6, "top_k": 2, "logit_bias": {2: 1.0}, "frequency_penalty": 0.5},
        {"top_p": 0.9, "min_p": 0.3, "repetition_penalty": 1.5, "presence_penalty": -0.4},
    ],
    ids=["top-k", "top-p"],
)
@pytest.mark.parametrize("backend", [TableBackend, BatchedTableBackend], ids=["numpy", "batched"])
def test_so_does_every_sampling_setting(scheme, sampling, backend):
    assert least_p_value(800, sampling, scheme=scheme, backend=backend) > 1e-3


@pytest.mark.parametrize("scheme", ["qs", "c-sqs", "coupled"])
def test_so_does_a_draft_that_splits_text_differently(scheme):
    """The target writes a, b and ab. The draft has ba in place of ab, and other ids."""
    own = Tokenizer(models.BPE({"ba": 0, "b": 1, "a": 2}, [("b", "a")]))
    theirs = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    translation = Translation(own, Vocabulary(SIZE, ""), theirs, Vocabulary(SIZE, ""))
    settings = {"scheme": scheme, "translation": translation} | ({"draft_length": 2} if scheme == "qs" else {})
    assert converse(draft, target, SIZE, 40, **settings).stats.accepted > 5
    assert least_p_value(500, **settings) > 1e-3


def drafting_from_the_unquantised_q(patch):
    def draw(self, node, lattice):
        q = distribution(node.logits, Sampling())[list(lattice.ids)]
        fine = Lattice(lattice.ids, tuple((q * 1e6).astype(int).tolist()))
        return node.child(fine.sample(noise.round_key(self._opening.seed, noise.Purpose.DRAFT, node.prefix_hash)))

    patch.setattr(RoundDrafter, "_draw", draw)


def a_wrong_residual(patch):
    patch.setattr(verify, "residual", lambda p, q_hat: p)


def a_batched_sampler_that_forgets_q_hat(patch):
    proposals = batched._proposals
    patch.setattr(batched, "_proposals", lambda *args: (made := proposals(*args)) | {"q_hat": 0 * made["q_hat"]})


def shared_randomness(patch):
    patch.setattr("sqs_core.method.verify.Purpose", type("Purpose", (), {"ACCEPT": noise.Purpose.DRAFT, "RESAMPLE": 4}))


def a_round_trimmed_by_looking_ahead(patch):
    score = Rounds.score

    def trimming(self, rows):
        if len(self.proposals) > 1 and len(self.proposals[1].lattice.ids) > 1:  # The second q̂ looks unsure.
            self.proposals = []
        score(self, rows)

    patch.setattr(Rounds, "score", trimming)


def a_redraft_that_reuses_a_draw(patch):
    """Keyed by its place in the round, the next round starts from the draw that was just rejected."""

    def draw(self, node, lattice):
        return node.child(lattice.sample(noise.round_key(self._opening.seed, noise.Purpose.DRAFT, len(node.path()))))

    patch.setattr(RoundDrafter, "_draw", draw)


@pytest.mark.parametrize(
    ("plant", "settings"),
    [
        (drafting_from_the_unquantised_q, {"resolution": 2}),
        (a_wrong_residual, {}),
        (a_batched_sampler_that_forgets_q_hat, {"backend": BatchedTableBackend}),
        (shared_randomness, {}),
        (a_round_trimmed_by_looking_ahead, {}),
        (a_redraft_that_reuses_a_draw, {}),
    ],
)
def test_the_test_catches_a_planted_fault(plant, settings, monkeypatch):
    """On a third of the runs that the real code gets."""
    plant(monkeypatch)
    assert least_p_value(RUNS // 3, scheme="qs", draft_length=2, **settings) < 1e-6
