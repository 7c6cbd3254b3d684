"""The vllm backend, with its engine's process played by replies that were recorded from a real vLLM."""

import json
import signal
import sys
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cloud_verifier.backends import Work
from cloud_verifier.backends.vllm import MAX_TOP_K, VllmBackend, engine
from cloud_verifier.engine.request import read_open
from edge_runtime import Client, InputError, ModelError, ProtocolError
from edge_runtime.options import Options
from edge_runtime.pairing import Pairing
from parts import recorded
from parts.recorded import DRAFT, LENGTH, PROMPT, SEEDED, TARGET
from parts.running import fetch, refused, run, serving, succeeded, until
from sqs_core.lattice import Lattice
from sqs_core.sampling import Sampling
from sqs_core.verify import LogitRows, Top, TopRows
from sqs_core.wire.codec import Codec

FIXED = {"raw": True, "max_tokens": LENGTH, "ignore_eos": True}
GREEDY, SAMPLED = " red, green, and blue. These colours are", " red, blue, and green. The Pythagore"


@contextmanager
def replayed(**options):
    backend = VllmBackend(TARGET, engine=[sys.executable, recorded.__file__], **options)
    try:
        with serving(backend) as url, Client(DRAFT, url, threads=1) as client:
            yield backend, url, client
    finally:
        backend.engine.close()


@pytest.fixture(scope="module")
def served():
    with replayed() as parts:
        yield parts


@pytest.mark.real
@pytest.mark.parametrize("scheme", ["cloud", "coupled", "auto", "qs", "k-sqs", "c-sqs"])
def test_greedy_text_is_the_recorded_engines(served, scheme):
    result = served[2].generate(PROMPT, scheme=scheme, temperature=0, **FIXED)
    assert result.text == GREEDY and not result.stats.imposed_top_k
    assert result.stats.accepted or "qs" not in scheme


@pytest.mark.real
def test_a_request_with_no_top_k_gets_the_announced_one_and_is_told(served):
    _, url, client = served
    assert json.loads(fetch(f"{url}/v1/info").text)["max_top_k"] == MAX_TOP_K
    result = client.generate(PROMPT, scheme="coupled", **SEEDED, **FIXED)
    assert (result.text, result.stats.imposed_top_k) == (SAMPLED, MAX_TOP_K)
    assert not client.generate(PROMPT, top_k=5, **FIXED).stats.imposed_top_k
    done = run("sqs-edge", "generate", PROMPT, "--raw", "--scheme=cloud", "--max-tokens=2", "--cloud", url)
    assert succeeded(done) and f"top-k {MAX_TOP_K}" in done.err


@pytest.mark.real
@pytest.mark.parametrize(
    "setting",
    [{"top_k": MAX_TOP_K + 1}, {"repetition_penalty": 1.1}, {"frequency_penalty": 0.1}, {"logit_bias": {5: 1.0}}],
)
def test_both_ends_refuse_what_the_top_rows_cannot_honour(served, setting):
    backend, _, client = served
    with pytest.raises(InputError, match=f"only the top {MAX_TOP_K}"):
        client.generate(PROMPT, **setting)
    unaware = Pairing(replace(backend.info, max_top_k=0), None)
    for options in ({"top_k": 5} | setting, {}):
        frame = Codec(backend.info.vocabulary.size).encode(unaware.opening([1], Options.given(options)))
        with pytest.raises(ProtocolError, match=f"only the top {MAX_TOP_K}"):
            read_open(frame, backend.info)


@pytest.mark.real
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["down", "slow"])
def test_the_edge_resumes_once_the_engine_is_back(fault):
    with replayed(timeout_s=3) as (backend, _, client):
        ask, first = backend.engine.ask, backend.engine.process

        def failing(orders):
            if orders[0]["start"] and backend.engine.process is first and first.returncode is None:
                first.send_signal(fault)
            return ask(orders)

        backend.engine.ask = failing
        result = client.generate(PROMPT, scheme="coupled", **SEEDED, **FIXED)
        assert result.text == SAMPLED and result.stats.reconnects and backend.engine.process is not first


@pytest.mark.real
def test_a_cache_from_before_a_restart_is_rebuilt_by_resuming():
    with replayed() as (backend, _, client):
        before = client.generate(PROMPT, scheme="cloud", temperature=0, **FIXED | {"max_tokens": 2})
        backend.engine.process.kill()
        until(lambda: backend.engine.restarts and backend.available)
        after = client.generate(PROMPT, scheme="cloud", temperature=0, **FIXED)
        assert (before.stats.reconnects, after.stats.reconnects, after.text) == (0, 1, GREEDY)


@pytest.mark.real
def test_a_verifier_whose_engine_will_not_start_sends_requests_elsewhere():
    with replayed() as (backend, url, _):
        backend.engine._command = [sys.executable, "-c", ""]
        backend.engine.process.kill()
        until(lambda: "restarting" in fetch(f"{url}/health").text)
        assert [fetch(f"{url}/{route}").status for route in ("health", "v1/generate")] == [503, 503]


@pytest.mark.real
def test_ties_that_run_past_the_reply_are_fetched(served, monkeypatch):
    logits = np.full(served[0].info.vocabulary.size, -9.0)
    logits[1000:1100] = 1

    def ask(orders):
        ids = np.argsort(-logits)[: orders[0]["width"]]
        return [{"rows": [(ids.tolist(), logits[ids].tolist())]}]

    monkeypatch.setattr(served[0].engine, "ask", ask)
    (rows,) = served[0].run([Work(served[0].open(), [1], 0, 1, Sampling(top_k=2), 1)])
    assert [rows.probability(0, token) for token in range(1000, 1100)] == pytest.approx([0.01] * 100)


@given(st.integers(0, 2**32), st.integers(1, 12), st.sampled_from([0, 0.5, 2]), st.floats(0.3, 1), st.floats(0, 0.3))
def test_top_rows_that_settle_top_k_equal_whole_rows(seed, top_k, temperature, top_p, min_p):
    random, sampling = np.random.default_rng(seed), Sampling(temperature, top_k, top_p, min_p)
    logits = random.normal(size=64).round(1)  # It has ties, and ids from 60 up are padding.
    ranked = np.lexsort((random.random(64), -logits))
    tops = (Top.of(ranked[:width], logits[ranked[:width]], 60) for width in range(1, 65))
    top = next(top for top in tops if top.settles(top_k if temperature else 1))
    ours, whole = TopRows([top], sampling), LogitRows(logits[None, :60], sampling, [1], 1)
    assert [ours.probability(0, token) for token in range(60)] == pytest.approx(whole.distribution(0).tolist())
    q_hat = Lattice(tuple(sorted({int(logits[:60].argmax()), int(logits[:60].argmin())})), (7, 1))
    for key in range(20):
        assert (ours.draw(0, key), ours.draw(0, key, q_hat)) == (whole.draw(0, key), whole.draw(0, key, q_hat))


@pytest.mark.parametrize("release", ["0.31.2", "0.320.0", "1.0.0"])
def test_another_release_of_vllm_is_refused(monkeypatch, release):
    monkeypatch.setattr(engine, "version", lambda _: release)
    with pytest.raises(ModelError, match=f"not {release}: run `pip install"):
        engine.check_version()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        pytest.param(
            ["--backend=vllm"], "needs vLLM", marks=pytest.mark.skipif(bool(find_spec("vllm")), reason="it is here")
        ),
        (["--backend=vllm", "--precision=int8"], "quantised checkpoint"),
        (["--backend=vllm", "--device=cuda"], "CUDA_VISIBLE_DEVICES"),
        (["--backend=vllm", "--cache-mb=99"], "--gpu-memory-utilization"),
        (["--", "--tensor-parallel-size=2"], "only --backend vllm"),
    ],
)
def test_mistakes_are_named(pair, flags, words):
    refused(run("sqs-cloud", pair.source, "--port=0", *flags), words)
