import numpy as np
import pytest
import torch
import transformers as hf
from scipy.stats import chisquare

from sqs_core.errors import InputError, ModelError
from sqs_core.method import noise
from sqs_core.method.lattice import Lattice, quantise
from sqs_core.method.sampling import Sampling, distribution, largest, penalise
from sqs_core.method.sparsify import Conformal
from sqs_core.method.verify import residual


@pytest.mark.parametrize("seed", range(20))
def test_settings_apply_as_in_transformers(seed):
    rng = np.random.default_rng(seed)
    logits, history = 3 * rng.standard_normal(200), rng.integers(200, size=30).tolist()
    t, k, p, least = float(rng.uniform(0.2, 2)), int(rng.integers(1, 60)), float(rng.uniform(0.3, 1)), 0.03
    sampling = Sampling(t, k, p, least, repetition_penalty=1.3, logit_bias=((7, 4.0),))
    steps = [
        hf.SequenceBiasLogitsProcessor([[[7], 4.0]]),
        hf.RepetitionPenaltyLogitsProcessor(1.3),
        hf.TemperatureLogitsWarper(t),
        hf.TopKLogitsWarper(k),
        hf.TopPLogitsWarper(p),
        hf.MinPLogitsWarper(least),
    ]
    expected = hf.LogitsProcessorList(steps)(torch.tensor([history]), torch.tensor(logits[None])).softmax(1)[0]
    np.testing.assert_allclose(distribution(penalise(logits, sampling, history, 30), sampling), expected, atol=1e-9)


def test_presence_and_frequency_count_new_tokens_only():
    sampling = Sampling(presence_penalty=0.5, frequency_penalty=0.25)
    assert penalise(np.zeros(4), sampling, [3, 0, 0, 1], prompt_length=1).tolist() == [-1, -0.75, 0, 0]


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-6])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_tiny_temperature_is_greedy(temperature, dtype):
    assert distribution(np.array([1, 30, -np.inf, 29.9], dtype), Sampling(temperature)).tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("logits", [[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_an_error(logits, temperature):
    with pytest.raises(ModelError, match="NaN or infinite"):
        distribution(np.array(logits), Sampling(temperature))


@pytest.mark.parametrize("name", ["temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty"])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -3])
def test_a_setting_out_of_range_is_named(name, value):
    with pytest.raises(InputError, match=name):
        Sampling(**{name: value})


@pytest.mark.parametrize(
    ("seed", "position", "token", "expected"),
    [(0, 0, 0, -0.6807578025137786), (42, 7, 1000, 0.5999075062109082), (2**64 - 1, 4095, 151935, 1.238679565234821)],
)
def test_the_noise_has_its_published_values(seed, position, token, expected):
    assert noise.gumbel(noise.position_key(seed, position), np.array([token]))[0] == pytest.approx(expected, abs=1e-14)


@pytest.mark.parametrize("seed", [0, 42, 2**64 - 1])
def test_keys_made_together_are_those_made_alone(seed):
    assert noise.position_keys(seed, 4090, 9) == [noise.position_key(seed, n) for n in range(4090, 4099)]


def test_draws_follow_the_weights():
    weights = np.array([5, 0, 1, 3, 1.0])
    counts = np.bincount([noise.draw(weights, noise.position_key(1, n)) for n in range(5000)])
    assert counts[1] == 0
    assert chisquare(counts[weights > 0], 500 * weights[weights > 0]).pvalue > 1e-3


def test_ties_go_to_the_lower_id():
    q = np.full(6, 1 / 6)
    assert largest(q, 2).tolist() == [0, 1]
    assert quantise(q, np.array([5, 3, 1]), 4)[0] == Lattice((1, 3, 5), (2, 1, 1))


def test_an_empty_residual_falls_back_on_p():
    assert residual(np.array([0.5, 0.5]), Lattice((0, 1), (1, 1))).tolist() == [0.5, 0.5]


def test_beta_keeps_only_the_updates_that_were_committed():
    sparsifier = Conformal(alpha=0.1, eta=0.5, beta=0.3)
    for q in ([0.8, 0.2], [0.5, 0.5], [0.9, 0.1]):
        sparsifier.select(np.array(q))
    sparsifier.commit(2)
    sparsifier.rollback()
    assert sparsifier.threshold == pytest.approx(0.3 - 0.5 * (0.2 - 0.1) - 0.5 * (0 - 0.1))


def test_beta_may_fall_below_zero_and_then_keeps_everything():
    sparsifier, q = Conformal(alpha=0, eta=1, beta=0.3), np.array([0.25, 0.25, 0.25, 0.25, 0])
    assert sparsifier.select(q).tolist() == [0]
    assert sparsifier.threshold == pytest.approx(-0.45)
    assert len(sparsifier.select(q)) == 5
