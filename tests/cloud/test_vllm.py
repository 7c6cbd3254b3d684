"""The vllm backend, with a stand-in for vLLM in its engine's process. tests/whole has the real one."""

import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch

from cloud_verifier.backends import BackendOptions, Rows, chain
from cloud_verifier.backends.samplers.batched import BatchedSampler
from cloud_verifier.backends.vllm import VllmBackend, facts
from cloud_verifier.backends.vllm.messages import PassDecoder, PassEncoder, VerifierCache, decode_reply
from cloud_verifier.backends.vllm.sampling import PassSampler
from edge_runtime import Client, ModelError
from parts import tiny
from parts.rollbacks import check_a_large_pass, check_random_passes, one_row
from parts.running import PATIENCE, ROOT, fetch, holding, refused, run, serving, until
from sqs_core.method.sampling import Sampling

STAND_IN = sys.executable, str(ROOT / "tests/parts/vllm_standin.py")
PROMPT = tiny.some_tokens(9)
SEEDED = {"seed": 1, "max_tokens": 24, "ignore_eos": True}
PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.5, "logit_bias": {5: 4.0}}


@contextmanager
def standing_in(pair, *options, source=None, **settings):
    options = f"--bundle={pair.target.folder}", *options
    backend = VllmBackend(BackendOptions(str(source or pair.source), engine_options=options, **settings), STAND_IN)
    try:
        yield backend
    finally:
        backend.engine.close()


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("gate")


@pytest.fixture(scope="module")
def backend(pair, gate):
    with standing_in(pair, "--ranks=2", "--stages=2", f"--gate={gate}") as made:
        yield made


@pytest.mark.parametrize("rank", [0, 1])
def test_draws_are_the_references_across_rollbacks_and_reused_caches(backend, pair, rank):
    check_random_passes(backend, pair.source, rank=rank)


def test_a_pass_may_have_more_rows_than_are_sampled_at_once(backend, pair):
    check_a_large_pass(backend, pair.source)


def test_blocks_that_run_out_are_a_memory_error_until_some_are_released(backend):
    def filling():
        return Rows(backend.open(), [1], 0, [1] * 400)

    held = [filling() for _ in range(backend.reserve() // backend.cache_bytes(400))]
    for rows in held:
        backend.run([rows])
    with pytest.raises(MemoryError):
        backend.run([last := filling()])
    backend.release(held.pop().cache)
    assert len(backend.run([last])) == 1
    for rows in (*held, last):
        backend.release(rows.cache)


@pytest.mark.parametrize(
    ("start", "count", "parents"), [(1, 1, ()), (0, 0, ()), (0, 513, ()), (0, 3, (-1, 0, 0))], ids=str
)
def test_rows_that_would_harm_the_engine_never_reach_it(backend, start, count, parents):
    with pytest.raises(ValueError):
        backend.run([Rows(backend.open(), [1, 1], start, [1] * count, parents, range(len(parents)))])
    assert one_row(backend) >= 0


def test_a_pass_is_padded_to_the_next_cuda_graph(backend):
    assert [backend.padded(rows) for rows in (1, 3, 4, 8, 9)] == [1, 4, 4, 8, 9]


def test_a_message_does_not_grow_with_the_text_and_has_the_settings_once():
    sampling, sizes = Sampling(repetition_penalty=2, logit_bias=tuple((token, 1.0) for token in range(500))), []
    for length in (33, 33_333):
        encoder, decoder, cache, text = PassEncoder(1000, 10_000, 10), PassDecoder(), VerifierCache(0), [7] * length
        first = decoder.decode(encoder.encode([Rows(cache, text, 0, text[:-1], sampling=sampling)])).batch[0]
        message = encoder.encode([Rows(cache, text, length - 1, [7, 8], chain(2), [0, 2**64 - 1], sampling)])
        (rows,) = decoder.decode(message).batch
        assert (rows.sampling, rows.keys, rows.text[:length]) == (sampling, [0, 2**64 - 1], text)
        assert rows.text is first.text
        sizes.append(len(message))
    assert sizes[0] == sizes[1] < 200


def test_a_sampler_out_of_memory_is_a_memory_error_in_the_verifier(monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(BatchedSampler, "__call__", full)
    work = PassDecoder().decode(PassEncoder(8, 4, 4).encode([Rows(VerifierCache(0), [1], 0, [1], chain(1), [0])]))
    with pytest.raises(MemoryError):
        decode_reply(PassSampler(torch.device("cpu")).reply(work, torch.zeros(1, 8).__getitem__))


def test_seeded_text_is_another_backends_with_no_top_k_and_with_penalties(backend, pair, client):
    schemes = "cloud", "coupled", "auto", "qs", "k-sqs", "c-sqs"
    cases = [{"scheme": scheme, **SEEDED, **extra} for scheme in schemes for extra in ({}, PENALTIES)]
    with serving(backend) as url, Client(pair.draft, url, threads=1) as ours, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: ours.generate(PROMPT, **case), cases))
    assert [each.token_ids for each in results] == [client.generate(PROMPT, **case).token_ids for case in cases]
    assert sum(each.stats.accepted for each in results)


def test_every_stage_of_every_rank_has_a_pass_in_flight_at_once(backend, pair, gate):
    expected = tiny.greedy(pair.source, PROMPT, 5)
    with serving(backend) as url, Client(cloud=url) as client, ThreadPoolExecutor(4) as pool:
        with holding(gate / "entered") as entered:
            options = {"scheme": "cloud", "temperature": 0, "max_tokens": 5}
            answers = [pool.submit(client.generate, PROMPT, **options) for _ in range(4)]
            until(lambda: entered() == ["0", "0", "1", "1"])
        assert [answer.result(PATIENCE).token_ids for answer in answers] == [expected] * 4


def test_ranks_in_lockstep_idle_for_each_other_and_share_a_step_when_they_can(pair, tmp_path):
    with standing_in(pair, "--ranks=2", "--lockstep", f"--gate={tmp_path}") as backend:
        with ThreadPoolExecutor(3) as pool, holding(tmp_path / "entered") as entered:
            answers = [pool.submit(one_row, backend, 0)]
            until(lambda: entered() == ["0", "1-idle"])
            answers += [pool.submit(one_row, backend, rank) for rank in (0, 1)]
            until(lambda: len(backend.engine.connection._in_flight) == 3)
            (tmp_path / "hold").unlink()
            assert [answer.result(PATIENCE) for answer in answers] == tiny.greedy(pair.source, [1], 1) * 3
            (tmp_path / "hold").touch()
        assert entered() == ["0", "0", "1", "1-idle"]


def test_an_engine_that_cannot_roll_back_is_refused_at_start_up(pair):
    with pytest.raises(ModelError, match="cannot roll back"), standing_in(pair, "--cannot-roll-back"):
        pass


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["down", "slow"])
def test_the_edge_resumes_once_the_engine_is_back(pair, client, fault):
    options = {"scheme": "coupled", **SEEDED, **PENALTIES}
    with standing_in(pair, engine_timeout=5) as backend, serving(backend) as url:
        start, first = backend.start, backend.engine.process

        def failing(batch):
            if batch[0].start > len(PROMPT) and first.poll() is None:
                first.send_signal(fault)
            return start(batch)

        backend.start = failing
        with Client(pair.draft, url, threads=1, patience=PATIENCE) as ours:
            result = ours.generate(PROMPT, **options)
        assert result.stats.reconnects and backend.engine.process is not first
    assert result.token_ids == client.generate(PROMPT, **options).token_ids


def test_a_restart_loses_the_caches_and_must_bring_back_the_same_model(pair, tmp_path, caplog):
    source, options = shutil.copytree(pair.source, tmp_path / "target"), {"scheme": "cloud", "temperature": 0}
    with standing_in(pair, source=source) as backend, serving(backend) as url, Client(cloud=url) as client:
        before, first = client.generate(PROMPT, max_tokens=2, **options), backend.engine.connection
        backend.engine.process.kill()
        until(lambda: backend.engine.connection is not first)
        after = client.generate(PROMPT, max_tokens=9, **options)
        assert (before.stats.reconnects, after.stats.reconnects) == (0, 1)
        assert after.token_ids == tiny.greedy(source, PROMPT, 9)

        tiny.edit_config(source, rms_norm_eps=0.5)
        backend.engine.process.kill()
        until(lambda: any("another model" in str(getattr(each, "fields", "")) for each in caplog.records))
        assert "restarting" in fetch(f"{url}/health").text
        assert [fetch(f"{url}/{route}").status for route in ("health", "v1/generate")] == [503, 503]


def test_it_has_the_checkpoints_own_precision_and_sampling_settings(pair, tmp_path):
    source = shutil.copytree(pair.source, tmp_path / "target")
    (source / "generation_config.json").write_text('{"top_k": 20}')
    with standing_in(pair, source=source) as backend:
        assert "--dtype=float32" in backend.engine.process.args and backend.info.sampling == {"top_k": 20}


@pytest.mark.parametrize("release", ["0.31.2", "0.320.0", "1.0.0"])
def test_another_release_of_vllm_is_refused(monkeypatch, release):
    monkeypatch.setattr(facts, "version", lambda _: release)
    with pytest.raises(ModelError, match=f"not {release}: run `pip install"):
        facts.check_version()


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
