"""Loading and serving with the torch backend. These run on the GPU where there is one, and on the CPU elsewhere."""

import pytest
import torch
import transformers

from cloud_verifier.backends import BackendOptions, Rows, chain
from cloud_verifier.backends.choice import load
from cloud_verifier.backends.torch import TorchBackend, loading
from edge_runtime import Client, InputError, ModelError
from parts import tiny
from parts.running import ROOT, run, serving, succeeded
from sqs_core.checkpoint import Checkpoint


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_serves_and_says_so(pair, precision):
    with (
        serving(TorchBackend(BackendOptions(str(pair.source), precision=precision))) as url,
        Client(pair.draft, url) as client,
    ):
        stats = client.generate("Hi", scheme="c-sqs", seed=1, max_tokens=40, ignore_eos=True).stats
    assert stats.precision == precision and stats.accepted > 10


def test_running_out_of_memory_is_a_memory_error(pair):
    backend = TorchBackend(BackendOptions(str(pair.source), no_cuda_graphs=True))

    def exhausted(*_):
        raise torch.OutOfMemoryError

    backend.model.register_forward_pre_hook(exhausted)
    with pytest.raises(MemoryError):
        backend.run([Rows(backend.open(), [1], 0, [1], chain(1), [0])])


def test_a_model_that_spills_to_the_cpu_is_refused(pair, monkeypatch):
    loaded = tiny.reference(pair.source), {"missing_keys": []}
    monkeypatch.setattr(loading, "free_on", lambda device: 10**9)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: loaded)
    with pytest.raises(ModelError, match="too large for the GPU"):
        loading.load_model(Checkpoint(str(pair.source)), "fp32", torch.device("cuda"), False)


def test_a_cache_that_cannot_be_had_names_the_flag(pair):
    with pytest.raises(InputError, match="lower --cache-mb"):
        TorchBackend(BackendOptions(str(pair.source))).reserve(2**55)


@pytest.mark.parametrize("nested", [False, True])
def test_a_quantised_checkpoint_names_its_method(pair, tmp_path, nested, monkeypatch):
    """No quantiser runs here, so the weights are plain and only the config is AWQ's."""
    source, settings = tiny.checkpoint(tmp_path / "m"), {"quantization_config": {"quant_method": "awq", "bits": 4}}
    model = tiny.reference(source)
    tiny.edit_config(source, **({"text_config": settings} if nested else settings))
    monkeypatch.setattr(loading, "load_model", lambda *_: (model, "fp32"))
    assert TorchBackend(BackendOptions(str(source), device="cpu")).info.precision == "awq weights, fp32"


TEXT = {**tiny.ROTARY, "vocab_size": tiny.SIZE, "bos_token_id": tiny.END, "eos_token_id": tiny.END}
EYES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("family", "text", "vision"),
    [
        ("llava", {"model_type": "llama"}, {**EYES, "model_type": "clip_vision_model"}),
        ("gemma3", {"head_dim": 16, "sliding_window": 12}, EYES),
        (
            "qwen2_5_vl",
            {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
            {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64},
        ),
    ],
)
def test_a_vision_language_model_is_served_for_text(pair, tmp_path, family, text, vision):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, text_config=TEXT | text | {"initializer_range": 0.3}, vision_config=vision
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save(str(tmp_path / "tokenizer.json"))
    prompt = tiny.some_tokens(20)
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)[0, 20:].tolist()
    backend = load(BackendOptions(str(tmp_path), precision="fp32"))
    with serving(backend) as url, Client(pair.draft, url) as client:
        assert client.generate(prompt, scheme="c-sqs", temperature=0, max_tokens=12).token_ids == expected
    assert backend.max_requests > 1 and backend.info.vocabulary.end_tokens == (tiny.END,)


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
        load(BackendOptions(str(source)))
    assert not (tmp_path / "ran").exists()
    assert (
        load(BackendOptions(str(source), trust_remote_code=True)).info.model == "model" and (tmp_path / "ran").exists()
    )


def test_auto_takes_onnx_on_a_cpu_and_torch_where_there_is_no_tuned_graph(pair, tmp_path):
    assert load(BackendOptions(str(pair.source), device="cpu")).info.runtime.startswith("onnxruntime")
    assert load(BackendOptions(str(tiny.checkpoint(tmp_path / "m", "gpt_neox")), device="cpu")).info.runtime.startswith(
        "torch"
    )
    with pytest.raises(InputError, match="sees no cuda:99"):
        load(BackendOptions(str(pair.source), backend="torch", device="cuda:99"))


def test_the_gpu_benchmark_runs():
    table = succeeded(run("python", "-m", "parts.gpu_timing", "--tiny", cwd=ROOT / "tests")).splitlines()[3:]
    assert len(table) >= 5 and all(float(row.split("|")[2]) > 0 for row in table[1:])
