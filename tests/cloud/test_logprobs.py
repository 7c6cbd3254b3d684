"""Log-probabilities from a real verifier, against transformers'. parts/rollbacks.py checks them on vLLM."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax

from cloud_verifier.backends import BackendOptions
from cloud_verifier.backends.onnx import OnnxBackend
from cloud_verifier.backends.torch import TorchBackend
from parts import tiny
from parts.peers import verifier
from sqs_core.method.lattice import Lattice, Proposal
from sqs_core.method.sampling import Sampling
from sqs_core.wire import messages as m

PROMPT = tuple(tiny.some_tokens(9))
SIZES = {"tokens": PROMPT, "prompt_length": len(PROMPT), "max_length": len(PROMPT) + 24}


@pytest.fixture(scope="module", params=["onnx", "torch"])
def site(request, pair):
    onnx = request.param == "onnx"
    backend = (
        OnnxBackend(pair.target, threads=1)
        if onnx
        else TorchBackend(BackendOptions(str(pair.source), precision="fp32"))
    )
    with verifier(backend) as made:
        yield made


def check(pair, tokens, entries, alternatives):
    expected = log_softmax(tiny.reference_logits(pair.source, [*PROMPT, *tokens])[len(PROMPT) - 1 : -1], axis=1)
    for token, entry, row in zip(tokens, entries, expected, strict=True):
        assert entry.logprob == pytest.approx(row[token], abs=1e-3)
        ids = [other for other, _ in entry.top]
        values = [value for _, value in entry.top]
        np.testing.assert_allclose(values, row[ids], atol=1e-3)
        np.testing.assert_allclose(values, np.sort(row)[::-1][:alternatives], atol=1e-3)


@pytest.mark.parametrize("alternatives", [0, 20])
def test_a_stream_reports_the_models_own_whatever_shapes_its_draws(site, pair, alternatives):
    sampling = Sampling(1.7, top_p=0.9, frequency_penalty=1, logit_bias=((70, 3.0),))
    grammar = 'start: (/[a-z]/ ", or else ")+'
    opening = site.open(**SIZES, sampling=sampling, grammar=grammar, ignore_eos=False, cloud_hints=True)
    passes = site.connect().passes(replace(opening, logprobs=alternatives))
    tokens = [token for message in passes for token in message.tokens]
    assert len(passes) < len(tokens)
    check(pair, tokens, [entry for message in passes for entry in message.logprobs], alternatives)


def test_a_round_reports_accepted_corrected_and_extra_tokens(site, pair):
    peer = site.connect()
    greedy = peer.text(**SIZES, sampling=Sampling(0))
    peer.hold(**SIZES, sampling=Sampling(0), resolution=1, logprobs=3)
    peer.codec = replace(peer.codec, logprobs=3)
    entries = []
    for proposed, accepted in ((greedy[:3], 3), ([greedy[4], greedy[5] ^ 1, 0], 1), (greedy[6:], 17)):
        proposals = tuple(Proposal(token, Lattice((token,), (1,))) for token in proposed)
        peer.send(m.Draft(len(PROMPT) + len(entries), proposals))
        verdict = peer.codec.decode(peer.receive().data)
        assert verdict.accepted == accepted
        entries += verdict.logprobs
    check(pair, greedy, entries, 3)
