"""These run on the GPU where there is one, and on the CPU elsewhere."""

import numpy as np
import pytest
import torch

from cloud_verifier.backends import Work
from cloud_verifier.backends.choice import Target, load
from cloud_verifier.backends.torch import TorchBackend
from cloud_verifier.backends.torch.rows import TorchRows, gumbel
from edge_runtime import Client, InputError, ModelError
from parts import tiny
from parts.running import run, serving, succeeded
from sqs_core import noise
from sqs_core.lattice import Lattice
from sqs_core.sampling import Sampling
from sqs_core.verify import LogitRows

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def test_the_devices_noise_is_sqs_cores():
    for key in (0, 2**63, 2**64 - 1, noise.position_key(42, 7)):
        np.testing.assert_allclose(gumbel(key, 152000, DEVICE).cpu(), noise.gumbel(key, np.arange(152000)), atol=1e-12)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(0),
        Sampling(1e-6),
        Sampling(0.7, top_k=9),
        Sampling(1.3, top_p=0.8, min_p=0.05),
        Sampling(1, 0, 1, 0, 1.3, 0.5, 0.2, ((3, 2.0), (9, -100.0))),
    ],
)
def test_the_devices_sampling_is_sqs_cores(sampling):
    rng = np.random.default_rng(0)
    logits, text = (2 * rng.standard_normal((6, 50))).astype(np.float32), rng.integers(50, size=30).tolist()
    ours, theirs = (
        TorchRows(torch.tensor(logits, device=DEVICE), sampling, text, 10),
        LogitRows(logits, sampling, text, 10),
    )
    for row in range(6):
        np.testing.assert_allclose([ours.probability(row, x) for x in range(50)], theirs.distribution(row), atol=1e-12)
        for minus in (None, Lattice((int(logits[row].argmax()),), (1,)), Lattice((1, 7), (2, 3))):
            assert [ours.draw(row, key, minus) for key in range(20)] == [
                theirs.draw(row, key, minus) for key in range(20)
            ]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_are_an_error(value):
    rows = TorchRows(torch.tensor([[0, value, 1]], device=DEVICE), Sampling(0), [0], 1)
    for read in (rows.probability, rows.draw):
        with pytest.raises(ModelError, match="NaN"):
            read(0, 0)


@pytest.mark.parametrize(
    ("family", "config", "packs"),
    [
        ("llama", {}, True),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, None),
        ("mistral", {"sliding_window": 12}, True),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}, True),
        ("gpt_neox", {}, True),
        ("gpt_neo", {}, False),
        ("gemma2", {"head_dim": 16, "sliding_window": 12}, False),
        ("mamba", {}, False),
    ],
)
def test_requests_in_company_get_the_logits_of_transformers(family, config, packs, tmp_path):
    source = tiny.checkpoint(tmp_path / "model", family, **config)
    backend = TorchBackend(str(source), precision="fp32")
    assert packs in (None, backend.max_requests > 1)
    texts = [tiny.some_tokens(140, seed) for seed in range(min(3, backend.max_requests))]
    caches, expected = [backend.open() for _ in texts], [tiny.reference_logits(source, text) for text in texts]
    backend.run(
        [
            Work(c, [*t[: 120 - n], 0, 0], 0, 0, Sampling(), 1)
            for n, (c, t) in enumerate(zip(caches, texts, strict=True))
        ]
    )
    starts = [120 - n for n in range(len(texts))]
    for stop in (121, 132, 133):  # The cache doubles on the way.
        batch = [Work(c, t[:stop], s, stop - s, Sampling(), 1) for c, t, s in zip(caches, texts, starts, strict=True)]
        for rows, logits, start in zip(backend.run(batch), expected, starts, strict=True):
            assert tiny.distances(rows._p.log().cpu(), logits[start:stop]).max() < 1e-3
        starts = [stop] * len(texts)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_serves_and_says_so(pair, precision):
    with serving(TorchBackend(str(pair.source), precision=precision)) as url, Client(pair.draft, url) as client:
        stats = client.generate("Hi", scheme="c-sqs", seed=1, max_tokens=40, ignore_eos=True).stats
    assert stats.precision == precision and stats.accepted > 10


def test_running_out_of_memory_is_a_memory_error(pair):
    backend = TorchBackend(str(pair.source))

    def exhausted(*_):
        raise torch.OutOfMemoryError

    backend.model.register_forward_pre_hook(exhausted)
    with pytest.raises(MemoryError):
        backend.run([Work(backend.open(), [1], 0, 1, Sampling(), 1)])


def test_remote_code_runs_only_on_request(tmp_path):
    source = tiny.checkpoint(tmp_path / "model")
    (source / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    tiny.edit_config(
        source, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    )
    with pytest.raises(ModelError, match="--trust-remote-code"):
        load(Target(str(source)))
    assert not (tmp_path / "ran").exists()
    assert load(Target(str(source), trust_remote_code=True)).info.model == "model" and (tmp_path / "ran").exists()


def test_auto_takes_onnx_on_a_cpu_and_torch_where_there_is_no_tuned_graph(pair, tmp_path):
    assert load(Target(str(pair.source), device="cpu")).info.runtime.startswith("onnxruntime")
    assert load(Target(str(tiny.checkpoint(tmp_path / "m", "gpt_neox")), device="cpu")).info.runtime.startswith("torch")
    with pytest.raises(InputError, match="sees no cuda:99"):
        load(Target(str(pair.source), backend="torch", device="cuda:99"))


def test_the_gpu_benchmark_runs():
    table = succeeded(run("python", "-m", "sqs_bench.gpu", "--tiny")).splitlines()[3:]
    assert len(table) == 5 and all(float(row.split("|")[2]) > 0 for row in table[1:])
