"""Llama, and models of its shape such as SmolLM2: rotary positions, RMSNorm and a gated MLP."""

from collections.abc import Callable, Sequence

from export.config import Config
from export.families.rotary import read_rotary
from export.tensors import Tensors
from export.transformer import ACTIVATIONS, Block, Linear, Norm, Rotary, Transformer, stack


def read(config: Config, tensors: Tensors) -> Transformer:
    bias = config.get("attention_bias", False)
    return describe(config, tensors, qkv_bias=bias, out_bias=bias, mlp_bias=config.get("mlp_bias", False))


def describe(
    config: Config,
    tensors: Tensors,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
    head_norms: bool = False,
    fused: bool = False,
    activation_option: str = "hidden_act",
    windows: Sequence[int | None] = (),
    rotaries: Sequence[Rotary | None] = (),
) -> Transformer:
    """The shape that Llama's relatives share, with the ways in which they differ.

    `windows` and `rotaries` have an entry for each layer. A `fused` checkpoint stores Q, K and V as one tensor, and
    the MLP's gate and values as another.
    """
    layers = config.get("num_hidden_layers")
    heads = config.get("num_attention_heads")
    size = head_size(config)
    rotaries = rotaries or [read_rotary(config, size)] * layers
    context = min(rotary.context for rotary in rotaries if rotary)
    windows = [window if window and window < context else None for window in windows or [None] * layers]
    # Some configs spell out what their family does anyway.
    config.allow("attention_bias", qkv_bias)
    config.allow("mlp_bias", mlp_bias)
    config.allow("layer_types", ["sliding_attention" if window else "full_attention" for window in windows])
    config.allow("use_sliding_window", any(windows))

    def joined(at: str, parts: Sequence[str], bias: bool) -> Linear:
        return stack(*(tensors.linear(f"{at}.{part}_proj", bias) for part in parts))

    def block(index: int) -> Block:
        at = f"layers.{index}"
        return Block(
            attention_norm=Norm(tensors.read(f"{at}.input_layernorm.weight")),
            qkv=joined(f"{at}.self_attn", ["qkv"] if fused else ["q", "k", "v"], qkv_bias),
            out=tensors.linear(f"{at}.self_attn.o_proj", out_bias),
            mlp_norm=Norm(tensors.read(f"{at}.post_attention_layernorm.weight")),
            up=joined(f"{at}.mlp", ["gate_up"] if fused else ["gate", "up"], mlp_bias),
            down=tensors.linear(f"{at}.mlp.down_proj", mlp_bias),
            scale=size**-0.5,
            window=windows[index],
            rotary=rotaries[index],
            head_gains=[tensors.read(f"{at}.self_attn.{part}_norm.weight") for part in "qk" if head_norms],
        )

    return Transformer(
        layers=layers,
        heads=heads,
        kv_heads=config.get("num_key_value_heads", heads),
        head_size=size,
        context=context,
        vocabulary_size=config.get("vocab_size"),
        epsilon=config.get("rms_norm_eps", 1e-6),
        activation=ACTIVATIONS[config.one_of(activation_option, ACTIVATIONS, "silu")],
        gated=True,
        embedding=lambda: tensors.read("embed_tokens.weight"),
        block=block,
        final_norm=Norm(tensors.read("norm.weight")),
        output=tensors.output_layer("embed_tokens.weight", config.get("tie_word_embeddings", False)),
    )


def head_size(config: Config) -> int:
    return int(config.get("head_dim", config.get("hidden_size") // config.get("num_attention_heads")))


def sliding_layers(config: Config, by_default: Callable[[int], bool]) -> list[bool]:
    """Whether each layer has a window. Configs from before layer_types leave that to a rule on the layer's index."""
    layers = config.get("num_hidden_layers")
    if (kinds := config.get("layer_types", None)) is None:
        return [by_default(layer) for layer in range(layers)]
    if len(kinds) != layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise config.refusal("layer_types")
    return [kind == "sliding_attention" for kind in kinds]
