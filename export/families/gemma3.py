"""Gemma 3: a norm on both sides of attention and of the MLP, and windowed layers with rotary positions of their own."""

from dataclasses import replace

import numpy as np

from export.config import Config
from export.families.llama import describe, head_size, sliding_layers
from export.families.rotary import scaled_rotary
from export.tensors import Tensors
from export.transformer import Block, Norm, Rotary, Transformer
from sqs_core.checkpoint.weights import Array

# The configs of the checkpoints that see images leave out every option that has its default value.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def read_multimodal(config: Config, tensors: Tensors) -> Transformer:
    """The language model alone."""
    tensors.unread -= {name for name in tensors.unread if name.startswith(("vision_tower.", "multi_modal_projector."))}
    return read_text(config.section("text_config"), tensors)


def read_text(config: Config, tensors: Tensors) -> Transformer:
    config.set_defaults(**_DEFAULTS)
    pattern = config.get("sliding_window_pattern", 6)
    sliding = sliding_layers(config, lambda layer: (layer + 1) % pattern != 0)
    window = config.get("sliding_window", None)
    local = _rotary(config, "sliding_attention", config.get("rope_local_base_freq", 1e4), scaled=False)
    full = _rotary(config, "full_attention", config.get("rope_theta", 1e6), scaled=True)
    bias = config.get("attention_bias", False)
    scale = config.get("query_pre_attn_scalar") ** -0.5
    embedding_scale = np.float32(config.get("hidden_size") ** 0.5)
    llama = describe(
        config,
        tensors,
        qkv_bias=bias,
        out_bias=bias,
        head_norms=True,
        activation_option="hidden_activation",
        windows=[window if slides else None for slides in sliding],
        rotaries=[local if slides else full for slides in sliding],
    )

    def block(index: int) -> Block:
        at = f"layers.{index}"
        plain = llama.block(index)
        return replace(
            plain,
            attention_norm=_norm(plain.attention_norm.gain),
            out_norm=_norm(tensors.read(f"{at}.post_attention_layernorm.weight")),
            mlp_norm=_norm(tensors.read(f"{at}.pre_feedforward_layernorm.weight")),
            down_norm=_norm(tensors.read(f"{at}.post_feedforward_layernorm.weight")),
            head_gains=[_norm(stored).gain for stored in plain.head_gains],
            scale=scale,
        )

    return replace(
        llama,
        embedding=lambda: llama.embedding() * embedding_scale,
        block=block,
        final_norm=_norm(llama.final_norm.gain),
        wide_stream=True,
    )


def _norm(stored: Array) -> Norm:
    """Gemma stores each gain less 1."""
    return Norm(stored + 1)


def _rotary(config: Config, layer_type: str, theta: float, *, scaled: bool) -> Rotary:
    """transformers 5 keeps each type of layer's options apart. The rope_scaling of 4 is for full attention only."""
    by_type = dict(config.get("rope_parameters", {}))
    if not set(by_type) <= {"sliding_attention", "full_attention"}:
        raise config.refusal("rope_parameters")
    scaling = config.get("rope_scaling", {}) if scaled else {}
    options = {"rope_theta": theta, **(by_type.get(layer_type) or {}), **scaling}
    return scaled_rotary(config, "rope_scaling" if scaling else "rope_parameters", options, head_size(config))
