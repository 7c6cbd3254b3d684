"""The vllm backend on a real vLLM. `make test-vllm` installs one for the CPU, and runs these.

A CPU has vLLM's model runner V1. GPUs have V2, whose Triton kernels run here in Triton's interpreter.
"""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from cloud_verifier.backends import BackendOptions
from cloud_verifier.backends.torch import TorchBackend
from cloud_verifier.backends.vllm import ENGINE, VllmBackend
from edge_runtime import Client, ModelError
from parts import tiny
from parts.rollbacks import check_a_large_pass, check_random_passes, one_row
from parts.running import PATIENCE, ROOT, cloud_process, descendants, holding, refused, run, serving, succeeded, until

BIN = Path(os.environ.get("SQS_TEST_VLLM", ""), "bin").absolute()
TARGET, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES = "cloud", "coupled", "auto", "qs", "k-sqs", "c-sqs"
EAGER = "--enforce-eager"
# On a CPU, --enforce-eager skips the warm-up in which V1 makes a pipeline's buffers.
TRACED = '--compilation-config={"mode": 2, "backend": "eager"}'
GATED = "--worker-cls=parts.vllm_worker.GatedWorker"

pytestmark = pytest.mark.skipif(not os.environ.get("SQS_TEST_VLLM"), reason="run `make test-vllm`")


@pytest.fixture(scope="module", autouse=True)
def _small_engine():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
        patch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # A lone worker then lives in the engine core, as on a GPU.
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


def checkpoint(folder, family="llama", **config):
    """vLLM's attention for the CPU needs heads of 32 or more."""
    return tiny.checkpoint(folder / "target", family, hidden_size=128, head_dim=32, **config)


@contextmanager
def started(model, *options, runner="V1", gate=""):
    path = [ROOT / "tests", *([ROOT / "tests/parts/interpreted_triton"] if runner == "V2" else [])]
    settings = [f"PYTHONPATH={os.pathsep.join(map(str, path))}", f"SQS_TEST_GATE={gate}"]
    command = ["env", *settings, f"VLLM_USE_V2_MODEL_RUNNER={int(runner == 'V2')}", str(BIN / "python"), *ENGINE[1:]]
    flags = "--block-size=32", *options
    backend = VllmBackend(BackendOptions(str(model), precision="fp32", engine_options=flags), command)
    try:
        yield backend
    finally:
        backend.engine.close()


@pytest.mark.parametrize(
    ("runner", "family", "config"),
    [
        ("V1", "gemma3_text", {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}),
        ("V2", "mistral", {"sliding_window": 16}),
    ],
    ids=["V1-gemma3", "V2-mistral"],
)
def test_draws_are_the_references_across_rollbacks_and_reused_caches(tmp_path, runner, family, config):
    """There are more caches than the runner has slots, and so few blocks that each is used again."""
    source = checkpoint(tmp_path, family, **config)
    with started(source, EAGER, "--max-num-seqs=4", "--num-gpu-blocks-override=26", runner=runner) as backend:
        check_random_passes(backend, source, passes=60)
        check_a_large_pass(backend, source)


@pytest.mark.parametrize("runner", ["V1", "V2"])
def test_a_multimodal_models_positions_follow_its_text(tmp_path, runner):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    source = checkpoint(tmp_path, "qwen2", rope_parameters=rope)
    with started(source, EAGER, "--worker-cls=parts.vllm_worker.MropeWorker", runner=runner) as backend:
        check_random_passes(backend, source, passes=15)


def test_a_real_models_text_is_the_torch_backends_with_no_top_k_and_with_penalties():
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.5, "logit_bias": {28: 3.0}}
    settings = [{"temperature": 0}, {"seed": 1, "temperature": 1.2}, {"seed": 2, "temperature": 0.9, **penalties}]
    cases = [{"scheme": scheme, "max_tokens": 12, **each} for scheme in SCHEMES for each in settings]

    def answers(backend):
        with serving(backend) as url, Client(DRAFT, url, threads=1) as client, ThreadPoolExecutor(6) as pool:
            return list(pool.map(lambda case: client.generate("Why is the sky blue?", **case), cases))

    expected = answers(TorchBackend(BackendOptions(TARGET, precision="fp32")))
    with started(TARGET, EAGER, "--max-model-len=256") as backend:
        results = answers(backend)
    assert [each.token_ids for each in results] == [each.token_ids for each in expected]
    assert sum(each.stats.accepted for each in results) > 30


def test_the_verifiers_own_draft_runs_beside_it_and_changes_no_token(tmp_path):
    source, prompt = checkpoint(tmp_path), tiny.some_tokens(9)
    draft = tiny.bundle(source, "int8").folder
    flags = "--backend=vllm", "--precision=fp32", f"--draft={draft}", "--", EAGER, "--block-size=32"
    with cloud_process(source, *flags, name=BIN / "sqs-cloud") as server, Client("", server.url) as client:
        result = client.generate(prompt, temperature=0, max_tokens=100, ignore_eos=True)
    assert result.token_ids == tiny.greedy(source, prompt, 100) and result.stats.accepted_from["server_draft"]


@pytest.mark.parametrize("runner", ["V1", "V2"])
def test_a_pass_runs_on_the_first_stage_while_another_is_on_the_second(tmp_path, runner):
    source = checkpoint(tmp_path)
    with started(source, "--pipeline-parallel-size=2", TRACED, GATED, runner=runner, gate=tmp_path) as backend:
        with ThreadPoolExecutor(2) as pool, holding(tmp_path / "ran") as ran:
            answers = [pool.submit(one_row, backend, token=1)]
            until(lambda: ran() == ["0.0", "0.1"])
            answers.append(pool.submit(one_row, backend, token=2))
            until(lambda: ran() == ["0.0", "0.0", "0.1"])
            assert backend.stages == 2 and not answers[0].done()
        assert [[each.result(PATIENCE)] for each in answers] == [tiny.greedy(source, [token], 1) for token in (1, 2)]
        check_random_passes(backend, source, passes=15)


def test_data_parallel_ranks_are_in_a_pass_at_once(tmp_path):
    source = checkpoint(tmp_path)
    with started(source, "--data-parallel-size=2", EAGER, GATED, gate=tmp_path) as backend:
        with ThreadPoolExecutor(2) as pool, holding(tmp_path / "ran") as ran:
            answers = [pool.submit(one_row, backend, rank) for rank in (0, 1)]
            until(lambda: ran() == ["0.0", "1.0"])
        assert [each.result(PATIENCE) for each in answers] == tiny.greedy(source, [1], 1) * 2
        check_random_passes(backend, source, passes=10, rank=1)


def test_ranks_that_share_experts_run_alone_and_together(tmp_path):
    source = checkpoint(tmp_path, "mixtral")
    with started(source, "--data-parallel-size=2", EAGER, "--worker-cls=parts.vllm_worker.ExpertWorker") as backend:
        check_random_passes(backend, source, passes=10, rank=1)
        with ThreadPoolExecutor(2) as pool:
            answers = pool.map(lambda rank: [one_row(backend, rank, token) for token in range(20)], (0, 1))
            assert list(answers) == [[tiny.greedy(source, [token], 1)[0] for token in range(20)]] * 2


def test_on_two_workers_the_edge_resumes_when_one_is_killed_and_none_outlives_the_verifier(tmp_path):
    source, prompt = checkpoint(tmp_path), tiny.some_tokens(9)
    flags = "--backend=vllm", "--precision=fp32", "--", EAGER, "--block-size=32", "--tensor-parallel-size=2"
    with cloud_process(source, *flags, name=BIN / "sqs-cloud") as server:
        with Client(source, server.url, patience=600) as client:
            stream = client.stream(prompt, scheme="c-sqs", temperature=0, max_tokens=200, ignore_eos=True)
            next(stream)
            family = psutil.Process(server.pid).children(recursive=True)
            descendants(server.pid, "Worker_TP1").pop().kill()
            result = list(stream)[-1].result
        assert result.token_ids == tiny.greedy(source, prompt, 200) and result.stats.reconnects
        family += psutil.Process(server.pid).children(recursive=True)
        server.send_signal(signal.SIGKILL)
    until(lambda: all(each.info["status"] == "zombie" for each in psutil.process_iter(["status"]) if each in family))


def test_a_quantised_checkpoint_is_named_in_the_precision(tmp_path):
    source = checkpoint(tmp_path)
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    tiny.edit_config(source, quantization_config=awq, dtype="bfloat16")
    script = f"from {ENGINE[-1]} import *; print(precision(configure({str(source)!r}, '', [])))"
    named = succeeded(run(BIN / "python", "-c", script)).splitlines()[-1]
    assert "awq" in named and named.endswith(" weights, bf16")


def test_the_torch_backend_is_refused_on_vllms_transformers(tmp_path):
    refused(run(BIN / "sqs-cloud", checkpoint(tmp_path), "--port=0", "--backend=torch"), "--backend vllm")


def test_a_model_with_recurrent_layers_is_refused(tmp_path):
    source = tiny.checkpoint(tmp_path / "target", "mamba")
    with pytest.raises(ModelError, match="only causal attention"), started(source, EAGER):
        pass


@pytest.mark.parametrize("option", ["--no-such-option", "--enable-prefix-caching", "--enable-lora"])
def test_an_option_that_cannot_be_passed_on_is_named(option):
    refused(run(BIN / "sqs-cloud", TARGET, "--port=0", "--backend=vllm", "--", option), option)
