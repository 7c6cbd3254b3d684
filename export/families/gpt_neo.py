"""GPT-Neo: like GPT-2, but its attention is unscaled, and in some layers sees only a window."""

from export.config import Config
from export.families.gpt2 import describe
from export.tensors import Tensors
from export.transformer import Block, Transformer, stack


def read(config: Config, tensors: Tensors) -> Transformer:
    heads = config.get("num_heads", 16)
    layers = config.get("num_layers", 24)
    window = config.get("window_size", 256)
    patterns = config.get("attention_types", [[["global", "local"], 12]])
    kinds = config.get("attention_layers", [kind for pattern, times in patterns for kind in pattern * times])
    if len(kinds) != layers or not set(kinds) <= {"global", "local"}:
        raise config.refusal("attention_types")

    def block(index: int) -> Block:
        at = f"h.{index}"
        return Block(
            attention_norm=tensors.layer_norm(f"{at}.ln_1"),
            qkv=stack(*(tensors.linear(f"{at}.attn.attention.{part}_proj", bias=False) for part in "qkv")),
            out=tensors.linear(f"{at}.attn.attention.out_proj"),
            mlp_norm=tensors.layer_norm(f"{at}.ln_2"),
            up=tensors.linear(f"{at}.mlp.c_fc"),
            down=tensors.linear(f"{at}.mlp.c_proj"),
            scale=1.0,
            window=window if kinds[index] == "local" else None,
        )

    size = config.get("hidden_size", 2048) // heads
    return describe(config, tensors, block, layers, heads, size, config.get("max_position_embeddings", 2048))
