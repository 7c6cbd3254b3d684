"""Both samplers against the plain definition in sqs_core. These run on the GPU where there is one."""

import numpy as np
import pytest
import torch

from cloud_verifier.backends import Rows, chain
from cloud_verifier.backends.samplers import penalties
from cloud_verifier.backends.samplers.batched import BatchedSampler, exponential_noise
from cloud_verifier.backends.samplers.reference import LogitDraws
from cloud_verifier.backends.samplers.table import split
from parts.trees import DEVICE, random_tree
from sqs_core.errors import ModelError
from sqs_core.method import noise
from sqs_core.method.lattice import Proposal, quantise
from sqs_core.method.sampling import Sampling, distribution, largest, penalise
from sqs_core.method.verify import residual


def batched(logits, batch, sampler=None):
    sampler = sampler or BatchedSampler(logits.shape[1], DEVICE)
    return split(sampler(torch.tensor(logits, device=DEVICE), batch), batch)


def reference(logits, batch):
    parts = np.split(logits, np.cumsum([rows.scored for rows in batch]))
    return [LogitDraws(part, rows) for part, rows in zip(parts, batch, strict=False)]


def random_sampling(rng, size):
    choices = {
        "temperature": [0, 1e-6, 0.3, 0.7, 0.7, 1, 1, 1.5, 20],
        "top_k": [0, 0, 0, 1, 5, 200, size + 7],
        "top_p": [1, 1, 1, 0, 0.5, 0.95],
        "min_p": [0, 0, 0, 0.02, 1],
        "repetition_penalty": [1, 1, 1, 0.8, 1.3],
        "presence_penalty": [0, 0, 0, -0.5, 1.5],
        "frequency_penalty": [0, 0, 0, 0.4],
        "logit_bias": [(), (), (), ((0, 3.0), (9, -100.0))],
    }
    return Sampling(**{name: values[rng.integers(len(values))] for name, values in choices.items()})


def random_pass(rng, requests, size):
    """Logits, and a tree or a round for each request. Some are masked, and some have the ties of half precision."""
    all_logits, batch = [], []
    for text, sampling in requests:
        scored = int(rng.integers(1, 12))
        logits = rng.choice([0.5, 2, 5]) * rng.standard_normal((scored, size), np.float32)
        logits[:, :20] += 4  # The text is made of these, so penalties change what is drawn.
        if rng.random() < 0.3:
            logits = torch.tensor(logits).bfloat16().float().numpy()
        rows = random_tree(rng, None, text, len(text) - 1, scored, 20, sampling=sampling, prompt_length=5, top=3)
        if rng.random() < 0.3:
            drafts = [distribution(row + rng.standard_normal(size), Sampling()) for row in logits[: scored - 1]]
            lattices = [quantise(q, largest(q, 8), 32)[0] for q in drafts]
            rows.proposals = [Proposal(lattice.sample(int(rng.integers(2**63)) * 2), lattice) for lattice in lattices]
            rows.parents = chain(scored)
            rows.tokens = [text[-1], *(proposal.token for proposal in rows.proposals)]
        if rng.random() < 0.2:
            rows.mask = rng.integers(-(2**31), 2**31, (scored, -(-size // 32)), np.int32)
        all_logits.append(logits)
        batch.append(rows)
    return np.concatenate(all_logits), batch


def by_definition(logits, rows, row):
    """p, and ln weight + noise for every token, with no shortcut."""
    ids = np.arange(len(logits))
    logits = penalise(logits.astype(np.float64), rows.sampling, rows.text + rows.guesses_to(row), rows.prompt_length)
    if rows.mask is not None:
        logits[rows.mask[row, ids // 32] >> ids % 32 & 1 == 0] = -np.inf
    p = distribution(logits, rows.sampling)
    weights = residual(p, rows.proposals[row].lattice) if row < len(rows.proposals) else p
    with np.errstate(divide="ignore"):
        return p, np.log(weights) + noise.gumbel(rows.keys[row], ids)


@pytest.mark.parametrize(("size", "wanted"), [(1001, 10_000), (40_003, 1_000)])
def test_seeded_draws_agree_over_every_setting(size, wanted, monkeypatch):
    monkeypatch.setattr(penalties, "_MAX_SLOTS", 4)
    rng, sampler = np.random.default_rng(size), BatchedSampler(size, DEVICE)
    requests, count, gaps = [], 0, []
    while count < wanted:
        # Requests last several passes and outnumber the sampler's slots, so counts are both updated and rebuilt.
        requests = [*requests[-9:], (rng.integers(20, size=8).tolist(), random_sampling(rng, size))]
        chosen = [requests[index] for index in rng.permutation(len(requests))[: rng.integers(1, 7)]]
        logits, batch = random_pass(rng, chosen, size)
        lines = iter(logits)
        for rows, ours, theirs in zip(batch, batched(logits, batch, sampler), reference(logits, batch), strict=True):
            for row in range(rows.scored):
                p, scores = by_definition(next(lines), rows, row)
                assert theirs.token(row) == scores.argmax()
                if ours.token(row) != theirs.token(row):
                    gaps.append(scores.max() - scores[ours.token(row)])
                if row < len(rows.proposals):
                    assert theirs.probability(row) == p[rows.proposals[row].token]
                    assert ours.probability(row) == pytest.approx(theirs.probability(row), abs=1e-5)
            np.testing.assert_allclose(ours.top(0)[1], theirs.top(0)[1], atol=1e-5)
            count += rows.scored
            rows.text.extend(rng.integers(20, size=2).tolist())
    assert len(gaps) <= 2 and all(gap < 1e-5 for gap in gaps)


def test_penalised_requests_that_take_turns_are_each_counted_once_and_ended_ones_make_room():
    class Text(list):
        def __getitem__(self, span):
            read.extend(tokens := super().__getitem__(span))
            return tokens

    def one_pass(text):
        tables.update([Rows(None, text, 29, [1], chain(1), [0], Sampling(frequency_penalty=1), 10)])

    read, tables, texts = [], penalties.Penalties(8, DEVICE), [Text([1] * 30) for _ in range(40)]
    for text in texts * 3:
        one_pass(text)
    assert len(read) == 40 * 30
    for _ in range(600):
        one_pass([1] * 30)
    assert tables.tables.shape[1] <= 256


def key_whose_first_hash_is(z):
    """Undo SplitMix64's finaliser."""

    def unshift(value, bits):
        return value ^ value >> bits ^ value >> 2 * bits

    z = unshift(z, 31)
    for shift, multiplier in zip((27, 30), reversed(noise.MULTIPLIERS), strict=True):
        z = unshift(z * pow(multiplier, -1, 2**64) % 2**64, shift)
    return (z - noise.GAMMA) % 2**64


def test_the_noise_is_right_out_to_both_ends():
    hashes = [0, 2**63 - 1, 2**63, *(2**bits for bits in range(12, 63)), *(2**64 - 2**bits for bits in range(63))]
    keys = [key_whose_first_hash_is(z) for z in hashes]
    ours = -exponential_noise(torch.tensor(np.array(keys, np.uint64).view(np.int64), device=DEVICE), 2000).cpu().log()
    theirs = np.array([noise.gumbel(key, np.arange(2000)) for key in keys])
    assert theirs.max() > 36.7 and theirs.min() < -3.6
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("sampler", [batched, reference])
@pytest.mark.parametrize(("behind", "wins"), [(30, True), (38, False)])
def test_a_token_far_in_the_tail_wins_when_its_noise_says_so(sampler, behind, wins):
    logits = np.full((1, 40_000), -50, np.float32)
    logits[0, :2] = -behind, 0
    rows = Rows(None, [0], 0, [0], chain(1), [key_whose_first_hash_is(2**64 - 1)])
    assert (sampler(logits, [rows])[0].token(0) == 0) == wins


@pytest.mark.parametrize("sampler", [batched, reference])
def test_the_top_tokens_are_the_models_own(sampler):
    logits = np.log([[0.1, 0.6, 0.3], [0.5, 0.2, 0.3]], dtype=np.float32)
    settings = Sampling(0, logit_bias=((0, 50.0),))
    batch = [Rows(None, [0], 0, [0], chain(1), [0], settings, 1, top=top) for top in (2, 1)]
    (ids, values), (others, _) = (draws.top(0) for draws in sampler(logits, batch))
    assert (ids.tolist(), others.tolist()) == ([1, 2], [0]) and np.exp(values) == pytest.approx([0.6, 0.3])


@pytest.mark.parametrize("sampler", [batched, reference])
@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(), Sampling(top_p=0.5)])
@pytest.mark.parametrize("bad", [[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3])
def test_logits_that_are_not_finite_fail_only_their_own_row(sampler, sampling, bad):
    batch = [Rows(None, [0], 0, [0], chain(1), [0], sampling) for _ in range(2)]
    broken, sound = sampler(np.array([bad, [0, 99, 0]], np.float32), batch)
    assert sound.token(0) == 1
    with pytest.raises(ModelError, match="NaN"):
        broken.token(0)
