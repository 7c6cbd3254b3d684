"""The vllm backend on a real vLLM. `make test-vllm` installs one for the CPU, and runs these.

With SQS_RECORD=1 they also rewrite the recording that tests/cloud/test_vllm.py replays.
"""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from cloud_verifier.backends import Work
from cloud_verifier.backends.torch import TorchBackend
from cloud_verifier.backends.vllm import ENGINE, VllmBackend, supervisor
from edge_runtime import Client
from export.store import obtain
from parts import recorded, tiny
from parts.recorded import DRAFT, LENGTH, PROMPT, SEEDED, TARGET
from parts.running import cloud_process, refused, run, serving
from sqs_core.sampling import Sampling

BIN = Path(os.environ.get("SQS_TEST_VLLM", ""), "bin").absolute()
ON_CPU = "--enforce-eager", "--block-size=32"
SCHEMES = "cloud", "coupled", "auto", "qs", "k-sqs", "c-sqs"

pytestmark = pytest.mark.skipif(not os.environ.get("SQS_TEST_VLLM"), reason="run `make test-vllm`")


@pytest.fixture(scope="module", autouse=True)
def _small_engine():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
        patch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="module")
def real():
    """The engine has 24 blocks, so that the tests run it out of them."""
    passes, ask = [], supervisor.Supervisor.ask

    def noted(self, orders):
        passes.append((orders, replies := ask(self, orders)))
        return replies

    options = "--dtype=float32", "--max-model-len=256", "--num-gpu-blocks-override=24", *ON_CPU
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(supervisor.Supervisor, "ask", noted)
        backend = VllmBackend(TARGET, options, engine=[str(BIN / "python"), *ENGINE[1:]])
        backend.passes, backend.first_passes = passes, list(passes)
        yield backend
        backend.engine.close()


def test_rows_are_those_of_transformers_across_rollbacks_repeats_and_lost_caches(real):
    text = tiny.some_tokens(100)
    expected, cache = tiny.reference_logits(TARGET, text), real.open()

    def check(length, start, scored, reused):
        real.run([Work(cache, text[:length], start, scored, Sampling(top_k=20), 1)])
        ((_,), (reply,)) = real.passes[-1]
        assert reply["reused"] == reused and len(reply["rows"]) == scored
        for (ids, logits), row in zip(reply["rows"], expected[length - scored : length], strict=True):
            assert np.allclose(logits, row[ids], atol=2e-3) and np.allclose(logits, -np.sort(-row)[:36], atol=2e-3)

    check(30, 0, 0, 0)
    for _ in range(2):  # A repeated round, across the end of a block.
        check(36, 30, 6, 30)
    real.run([Work(cache, [*text[:60], *[7] * 9], 36, 0, Sampling(), 1)])
    check(64, 60, 4, 60)
    check(65, 64, 1, 64)
    check(34, 32, 2, 32)
    for _ in range(4):
        real.run([Work(real.open(), [9] * 200, 0, 0, Sampling(), 1)])
    check(40, 34, 3, 0)
    real.release(cache)
    check(41, 40, 1, 0)


def test_greedy_text_is_the_torch_backends_for_concurrent_clients_and_a_second_time(real):
    prompts = ["Why is the sky blue?", "Write a haiku about rain.", "What is a prime number?"]
    options = {"temperature": 0, "max_tokens": 24}
    with serving(TorchBackend(TARGET, precision="fp32")) as url, Client(cloud=url) as client:
        expected = {prompt: client.generate(prompt, scheme="cloud", **options).token_ids for prompt in prompts}
    cases = [(prompt, scheme) for scheme in SCHEMES for prompt in prompts]
    with serving(real) as url, Client(DRAFT, url, threads=1) as client, ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda case: client.generate(case[0], scheme=case[1], **options), cases * 2))
    assert [result.token_ids for result in results] == [expected[prompt] for prompt, _ in cases * 2]
    assert max(len(orders) for orders, _ in real.passes) > 1 and sum(result.stats.accepted for result in results) > 100


def test_sampled_text_is_the_torch_backends_under_the_same_top_k(real):
    options, texts = {"raw": True, "max_tokens": LENGTH, "ignore_eos": True}, []
    for backend in (TorchBackend(TARGET, precision="fp32"), real):
        with serving(backend) as url, Client(DRAFT, url, threads=1) as client:
            top_k = 0 if backend is real else real.info.max_top_k
            texts.append([client.generate(PROMPT, scheme=s, top_k=top_k, **SEEDED, **options).text for s in SCHEMES])
    assert texts[0] == texts[1]
    if os.environ.get("SQS_RECORD"):
        record(real, options)


def record(real, options):
    prompt, kept = obtain(DRAFT).tokenizer().encode(PROMPT).ids, list(real.first_passes)
    with serving(real) as url, Client(DRAFT, url, threads=1) as client:
        real.passes.clear()
        client.generate(prompt, scheme="c-sqs", temperature=0, **options)
        client.generate(prompt, scheme="cloud", **SEEDED, **options)
    lines = [json.dumps(each, separators=(",", ":")) for each in (real.engine.facts, *kept, *real.passes)]
    recorded.RECORDING.write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize(
    ("parallel", "worker"),
    [
        (["--tensor-parallel-size=2", "--enforce-eager"], "Worker_TP1"),
        (["--data-parallel-size=2", "--enforce-eager"], "EngineCore_DP1"),
        # On a CPU, --enforce-eager skips the warm-up in which vLLM makes a pipeline's buffers.
        (["--pipeline-parallel-size=2", '--compilation-config={"mode": 2, "backend": "eager"}'], "Worker_PP1"),
    ],
)
def test_parallel_options_reach_the_engine(tmp_path, parallel, worker):
    source = tiny.checkpoint(tmp_path / "target", hidden_size=128, num_attention_heads=4, num_key_value_heads=2)
    prompt, flags = tiny.some_tokens(9), ("--backend=vllm", "--precision=fp32", "--", "--block-size=32", *parallel)
    options = {"scheme": "c-sqs", "temperature": 0, "max_tokens": 40, "ignore_eos": True}
    with cloud_process(source, *flags, name=BIN / "sqs-cloud") as server, Client(source, server.url) as client:
        with ThreadPoolExecutor(3) as pool:
            texts = list(pool.map(lambda _: client.generate(prompt, **options).token_ids, range(3)))
        assert texts == [tiny.greedy(source, prompt, 40)] * 3
        assert worker in "".join(server.log)


def test_the_edge_resumes_when_vllm_is_killed_and_no_process_outlives_the_verifier(tmp_path):
    source = tiny.checkpoint(tmp_path / "target", hidden_size=128, num_attention_heads=4, num_key_value_heads=2)
    prompt, flags = tiny.some_tokens(9), ("--backend=vllm", "--precision=fp32", "--", *ON_CPU)
    with cloud_process(source, *flags, name=BIN / "sqs-cloud") as server:
        with Client(source, server.url, patience=300) as client:
            stream = client.stream(prompt, scheme="c-sqs", temperature=0, max_tokens=200, ignore_eos=True)
            next(stream)
            psutil.Process(server.pid).children(recursive=True)[-1].kill()
            result = list(stream)[-1].result
        assert result.token_ids == tiny.greedy(source, prompt, 200) and result.stats.reconnects
        family = psutil.Process(server.pid).children(recursive=True)
        server.send_signal(signal.SIGKILL)
    _, alive = psutil.wait_procs(family, timeout=60)
    assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("option", ["--no-such-option", "--enable-prefix-caching"])
def test_an_option_that_cannot_be_passed_on_is_named(option):
    refused(run(BIN / "sqs-cloud", TARGET, "--port=0", "--backend=vllm", "--", option), option)
