import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from parts import tiny
from sqs_core.errors import ModelError
from sqs_core.model.decoder import Decoder

TEXT = tiny.some_tokens(40)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CASES = {
    "gpt2": ("gpt2", {}),
    "gpt2 unscaled": ("gpt2", {"scale_attn_weights": False, "activation_function": "relu", "n_inner": 96}),
    "gpt2 by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
    "gpt-neo": ("gpt_neo", {"activation_function": "gelu"}),
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama 3": ("llama", {"rope_parameters": {**LLAMA3, "original_max_position_embeddings": 64, "rope_theta": 5e5}}),
    "llama, linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "mistral, no window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen2, windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "bf16 in shards": ("llama", {"dtype": torch.bfloat16, "save": {"max_shard_size": "60KB"}}),
    "fp16": ("gpt2", {"dtype": torch.float16}),
}


def stepwise(bundle):
    decoder = Decoder(bundle)
    cache = decoder.open()
    return np.concatenate([decoder.run(cache, TEXT[:20], 20), *(decoder.run(cache, [token], 1) for token in TEXT[20:])])


@pytest.mark.parametrize("name", CASES)
def test_graphs_match_transformers(name, tmp_path):
    family, config = CASES[name]
    source = tiny.checkpoint(tmp_path / "model", family, **config)
    expected, exact = tiny.reference_logits(source, TEXT), tiny.bundle(source)
    assert tiny.distances(stepwise(exact), expected).max() < 1e-4
    assert exact.manifest.distance < 1e-4
    # Logits and not only probabilities must be near, since the repetition penalty depends on their sign.
    assert np.abs(stepwise(tiny.bundle(source, "int8")) - expected).mean() < 0.1 * expected.std()


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
@pytest.mark.parametrize(("precision", "bound"), [("fp16", 0.02), ("int4", 0.5)])
def test_half_precision_graphs_run_on_the_cpu_too(family, precision, bound, tmp_path):
    source = tiny.checkpoint(tmp_path / "model", family)
    assert tiny.distances(stepwise(tiny.bundle(source, precision)), tiny.reference_logits(source, TEXT)).mean() < bound


def test_the_config_of_transformers_4_reads_the_same(tmp_path):
    source = tiny.checkpoint(tmp_path / "model", **CASES["llama 3"][1])
    expected = tiny.reference_logits(source, TEXT)
    old = {**LLAMA3, "original_max_position_embeddings": 64}
    tiny.edit_config(source, rope_parameters=None, rope_scaling=old, rope_theta=5e5)
    assert tiny.distances(stepwise(tiny.bundle(source)), expected).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "option", "value"),
    [
        ("llama", "rope_scaling", {"rope_type": "yarn", "factor": 4.0}),
        ("llama", "rope_parameters", {"rope_type": "default", "partial_rotary_factor": 0.5}),
        ("llama", "rope_interleaved", True),
        ("llama", "hidden_act", "mish"),
        ("llama", "sliding_window", 16),
        ("llama", "attn_logit_softcapping", 30.0),
        ("llama", "quantization_config", {"quant_method": "gptq"}),
        ("llama", "is_causal", False),
        ("llama", "model_type", "falcon"),
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "pruned_heads", {"0": [1]}),
        ("gpt_neo", "activation_function", "tanh"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(family, option, value, tmp_path):
    tiny.edit_config(source := tiny.checkpoint(tmp_path / "model", family), **{option: value})
    with pytest.raises(ModelError, match=option):
        tiny.bundle(source)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda t: t.update({"model.layers.0.mlp.up_proj.bias": torch.ones(128)}), "no use for tensor layers.0.mlp"),
        (lambda t: t.pop("model.norm.weight"), "no tensor norm.weight"),
        (lambda t: t["model.norm.weight"].fill_(float("nan")), "NaN"),
        (lambda t: t.update({"model.norm.weight": torch.ones(64, dtype=torch.int8)}), "is I8"),
        (lambda t: t.update({"model.layers.1.mlp.down_proj.weight": torch.ones(64, 5)}), "layer 1"),
    ],
)
def test_weights_that_do_not_fit_are_named(change, complaint, tmp_path):
    path = tiny.checkpoint(tmp_path / "model") / "model.safetensors"
    change(tensors := {name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file(tensors, path)
    with pytest.raises(ModelError, match=complaint):
        tiny.bundle(path.parent)
    assert [each.name for each in tmp_path.iterdir() if each.is_dir()] == ["model"]


def test_a_tokenizer_in_two_files(tmp_path):
    source = tiny.checkpoint(tmp_path / "model", ends=None)
    (source / "tokenizer.json").unlink()
    tiny.tokenizer().model.save(str(source))
    assert tiny.bundle(source).tokenizer().encode("DEF the é").ids == tiny.tokenizer().encode("DEF the é").ids
