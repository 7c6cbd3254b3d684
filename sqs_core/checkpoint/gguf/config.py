"""A GGUF file's metadata as a config.json."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sqs_core.checkpoint.gguf.file import GgufFile
from sqs_core.errors import ModelError

USE_ORIGINAL = "name the Hugging Face checkpoint that it was made from"

_USE_LLAMA = f"{USE_ORIGINAL}, or serve it with `sqs-cloud --backend llama`"

Fields = dict[str, Any]

_YARN_OPTIONS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}


def check_generates(file: GgufFile) -> None:
    if file.get("general.type", "model") == "adapter":
        raise ModelError(f"{file.path} is an adapter: name peft's folder, or merge it with `llama-export-lora`")
    if not file.option("attention.causal", True) or file.option("pooling_type", 0):
        raise ModelError(f"{file.path} is a model for embeddings: choose one for text generation")


def read_config(file: GgufFile) -> Fields:
    check_generates(file)
    if file.architecture not in _ARCHITECTURES:
        raise ModelError(
            f"{file.path} has the architecture {file.architecture!r}, and GGUF is read only for "
            f"{', '.join(_ARCHITECTURES)}: {_USE_LLAMA}"
        )
    if file.option("expert_count", 0):
        raise ModelError(f"{file.path} is a mixture of experts, which is not read from GGUF: {_USE_LLAMA}")
    model_type, model_class, read = _ARCHITECTURES[file.architecture]
    return {
        "model_type": model_type,
        "architectures": [model_class],
        "vocab_size": file.shape("token_embd.weight")[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        # Null, or transformers would take the ids of the family's first model.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        **read(file),
    }


def _gpt2(file: GgufFile) -> Fields:
    return {
        "n_layer": file.option("block_count"),
        "n_head": file.option("attention.head_count"),
        "n_embd": file.option("embedding_length"),
        "n_inner": file.shape("blk.0.ffn_up.weight")[0],
        "n_positions": file.shape("position_embd.weight")[0],
        "layer_norm_epsilon": file.option("attention.layer_norm_epsilon"),
    }


def _rotary(file: GgufFile) -> Fields:
    """What every family but GPT-2 has."""
    heads = file.option("attention.head_count")
    head_size = file.option("attention.key_length", file.option("embedding_length") // heads)
    rotated = file.option("rope.dimension_count", head_size)
    if rotated != head_size and file.architecture != "phi3":
        raise ModelError(f"{file.path} rotates only {rotated} of a head's {head_size} channels: {USE_ORIGINAL}")
    theta = file.option("rope.freq_base", 10000.0)
    return {
        "num_hidden_layers": file.option("block_count"),
        "hidden_size": file.option("embedding_length"),
        "intermediate_size": file.option("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": file.option("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": file.option("context_length"),
        "rms_norm_eps": file.option("attention.layer_norm_rms_epsilon"),
        "rope_theta": theta,
        "rope_scaling": _rope_scaling(file, theta),
        **({"partial_rotary_factor": rotated / head_size} if rotated != head_size else {}),
    }


def _llama(file: GgufFile) -> Fields:
    biases = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
    return _rotary(file) | {option: True for option, tensor in biases.items() if tensor in file.tensors}


def _smollm3(file: GgufFile) -> Fields:
    usual = [(layer + 1) % 4 != 0 for layer in range(file.option("block_count"))]
    return _llama(file) | {"no_rope_layers": list(map(int, file.option("attention.rope_pattern", usual)))}


def _phi3(file: GgufFile) -> Fields:
    trained = file.option("rope.scaling.original_context_length", file.option("context_length"))
    window = file.option("attention.sliding_window", 0) or None
    return _rotary(file) | {"original_max_position_embeddings": trained, "sliding_window": window}


def _gemma3(file: GgufFile) -> Fields:
    fields = _rotary(file)
    layers = fields["num_hidden_layers"]
    window = file.option("attention.sliding_window", 0)
    slides = file.option("attention.sliding_window_pattern", 6 if window else 1)
    if isinstance(slides, int):
        slides = [(layer + 1) % slides != 0 for layer in range(layers)]
    # The file does not hold this scale. As in llama.cpp, the 27B is known by its depth.
    scalar = fields["hidden_size"] // fields["num_attention_heads"] if layers == 62 else fields["head_dim"]
    return fields | {
        "query_pre_attn_scalar": scalar,
        "sliding_window": window or fields["max_position_embeddings"],
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "rope_local_base_freq": file.option("rope.freq_base_swa", 10000.0),
        "final_logit_softcapping": file.option("final_logit_softcapping", 0) or None,
    }


def _rope_scaling(file: GgufFile, theta: float) -> Fields | None:
    if "rope_freqs.weight" in file.tensors:
        return _llama3_scaling(file, theta)
    if "rope_factors_long.weight" in file.tensors:
        factors = {f"{name}_factor": file.read(f"rope_factors_{name}.weight").tolist() for name in ("short", "long")}
        trained = file.option("rope.scaling.original_context_length")
        return {"rope_type": "longrope", "original_max_position_embeddings": trained, **factors}
    kind = file.option("rope.scaling.type", "linear")
    factor = file.option("rope.scaling.factor", file.option("rope.scale_linear", 0))
    if kind == "none" or (kind == "linear" and factor in (0, 1)):
        return None
    if kind == "linear":
        return {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        raise ModelError(f"{file.path} has rotary scaling of type {kind!r}, which is not read: {USE_ORIGINAL}")
    options = {name: file.option(f"rope.scaling.{key}", None) for key, name in _YARN_OPTIONS.items()}
    return {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": file.option("rope.scaling.original_context_length"),
        **{name: value for name, value in options.items() if value is not None},
    }


def _llama3_scaling(file: GgufFile, theta: float) -> Fields:
    """The file holds only what each frequency is divided by. Find the options that give those divisors."""
    divisors = file.read("rope_freqs.weight")
    factor = float(divisors.max())
    turns = theta ** -(np.arange(len(divisors)) / len(divisors)) / (2 * math.pi)  # For each token.
    low, high = 1.0, 4.0
    for trained in (8192, *(2**power for power in range(4, 21))):
        kept = np.clip((trained * turns - low) / (high - low), 0, 1)
        if np.allclose(divisors * (kept + (1 - kept) / factor), 1, atol=1e-4):
            options = {"factor": factor, "low_freq_factor": low, "high_freq_factor": high}
            return {"rope_type": "llama3", "original_max_position_embeddings": trained, **options}
    raise ModelError(f"{file.path} has rope_freqs that are not Llama 3's scaling: {USE_ORIGINAL}")


# By general.architecture: transformers' model_type and class, and the rest of the config. Mistral is saved as llama.
_ARCHITECTURES: dict[str, tuple[str, str, Callable[[GgufFile], Fields]]] = {
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM", _gemma3),
    "gpt2": ("gpt2", "GPT2LMHeadModel", _gpt2),
    "llama": ("llama", "LlamaForCausalLM", _llama),
    "phi3": ("phi3", "Phi3ForCausalLM", _phi3),
    "qwen2": ("qwen2", "Qwen2ForCausalLM", _rotary),
    "qwen3": ("qwen3", "Qwen3ForCausalLM", _llama),
    "smollm3": ("smollm3", "SmolLM3ForCausalLM", _smollm3),
}
