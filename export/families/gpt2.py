"""GPT-2: learned positions, and linear layers stored transposed."""

from collections.abc import Callable

from export.config import Config
from export.tensors import Tensors
from export.transformer import ACTIVATIONS, Block, Linear, Transformer


def read(config: Config, tensors: Tensors) -> Transformer:
    heads = config.get("n_head", 12)
    size = config.get("n_embd", 768) // heads
    scale = size**-0.5 if config.get("scale_attn_weights", True) else 1.0
    by_layer = config.get("scale_attn_by_inverse_layer_idx", False)
    config.get("reorder_and_upcast_attn", False)  # It only guards half precision against overflow.

    def transposed(name: str) -> Linear:
        layer = tensors.linear(name)
        return Linear(layer.weight.T, layer.bias)

    def block(index: int) -> Block:
        at = f"h.{index}"
        return Block(
            attention_norm=tensors.layer_norm(f"{at}.ln_1"),
            qkv=transposed(f"{at}.attn.c_attn"),
            out=transposed(f"{at}.attn.c_proj"),
            mlp_norm=tensors.layer_norm(f"{at}.ln_2"),
            up=transposed(f"{at}.mlp.c_fc"),
            down=transposed(f"{at}.mlp.c_proj"),
            scale=scale / (index + 1) if by_layer else scale,
        )

    return describe(config, tensors, block, config.get("n_layer", 12), heads, size, config.get("n_positions", 1024))


def describe(
    config: Config, tensors: Tensors, block: Callable[[int], Block], layers: int, heads: int, size: int, context: int
) -> Transformer:
    """All but the blocks, which is what GPT-Neo has too. `size` is a head's."""
    return Transformer(
        layers=layers,
        heads=heads,
        kv_heads=heads,
        head_size=size,
        context=context,
        vocabulary_size=config.get("vocab_size", 50257),
        epsilon=config.get("layer_norm_epsilon", 1e-5),
        activation=ACTIVATIONS[config.one_of("activation_function", ACTIVATIONS, "gelu_new")],
        gated=False,
        embedding=lambda: tensors.read("wte.weight"),
        block=block,
        final_norm=tensors.layer_norm("ln_f"),
        output=tensors.output_layer("wte.weight", config.get("tie_word_embeddings", True)),
        positions=tensors.read("wpe.weight"),
    )
