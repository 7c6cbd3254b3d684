"""Llama, and models of its shape such as SmolLM2: rotary positions, RMSNorm and a gated MLP."""

import numpy as np

from export.checkpoint import Tensors
from export.config import Config
from export.families.layers import linear, output_layer
from export.transformer import ACTIVATIONS, Array, Block, Norm, Transformer, stack


def read(config: Config, tensors: Tensors) -> Transformer:
    heads = config.get("num_attention_heads")
    head_size = config.get("head_dim", config.get("hidden_size") // heads)
    attention_bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)

    def block(index: int) -> Block:
        at = f"layers.{index}"
        return Block(
            attention_norm=Norm(tensors.read(f"{at}.input_layernorm.weight")),
            qkv=stack(*(linear(tensors, f"{at}.self_attn.{part}_proj", attention_bias) for part in "qkv")),
            out=linear(tensors, f"{at}.self_attn.o_proj", attention_bias),
            mlp_norm=Norm(tensors.read(f"{at}.post_attention_layernorm.weight")),
            up=stack(*(linear(tensors, f"{at}.mlp.{part}_proj", mlp_bias) for part in ("gate", "up"))),
            down=linear(tensors, f"{at}.mlp.down_proj", mlp_bias),
            scale=head_size**-0.5,
        )

    return Transformer(
        layers=config.get("num_hidden_layers"),
        heads=heads,
        kv_heads=config.get("num_key_value_heads", heads),
        head_size=head_size,
        context=config.get("max_position_embeddings", 2048),
        epsilon=config.get("rms_norm_eps", 1e-6),
        activation=ACTIVATIONS[config.one_of("hidden_act", ACTIVATIONS, "silu")],
        gated=True,
        embedding=lambda: tensors.read("embed_tokens.weight"),
        block=block,
        final_norm=Norm(tensors.read("norm.weight")),
        output=output_layer(tensors, "embed_tokens.weight", config.get("tie_word_embeddings", False)),
        frequencies=_frequencies(config, head_size),
    )


def _frequencies(config: Config, head_size: int) -> Array:
    # transformers 4 wrote rope_theta and rope_scaling, and 5 joins them as rope_parameters.
    name = "rope_scaling" if config.get("rope_scaling", None) else "rope_parameters"
    rope = dict(config.get(name, {}))
    theta = rope.pop("rope_theta", config.get("rope_theta", 10000.0))
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    config.one_of("partial_rotary_factor", [1], 1)
    if kind != "default" or rope.pop("partial_rotary_factor", 1) != 1 or rope:
        raise config.refusal(name)
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    return (1 / np.float32(theta) ** exponents).astype(np.float32)
