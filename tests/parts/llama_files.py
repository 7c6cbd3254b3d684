"""Tiny random GGUF files of each kind of cache that llama.cpp has, with the tiny checkpoints' tokenizer."""

import gguf
import numpy as np

from parts import ggufs, tiny

WIDTH, HIDDEN, HEAD, LAYERS, WINDOW = 64, 128, 32, 2, 16
ATTENTION = {"attn_q": (WIDTH, WIDTH), "attn_k": (HEAD, WIDTH), "attn_v": (HEAD, WIDTH), "attn_output": (WIDTH, WIDTH)}
HEAD_NORMS = {"attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}
MLP = {"ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
EXPERTS = {"ffn_gate_inp": (4, WIDTH)} | {f"{name}_exps": (4, *shape) for name, shape in MLP.items()}
STATE = {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.time_step_rank": 4}


def _norms(*names):
    return dict.fromkeys(["attn_norm", *names], (WIDTH,))


_DELTA_NET = {
    "attn_qkv": (128, WIDTH),
    "attn_gate": (64, WIDTH),
    "ssm_conv1d": (128, 4),
    "ssm_dt.bias": (4,),
    "ssm_a.": (4,),
    "ssm_beta": (4, WIDTH),
    "ssm_alpha": (4, WIDTH),
    "ssm_norm": (16,),
    "ssm_out": (WIDTH, 64),
}
_MAMBA = {
    "ssm_in": (256, WIDTH),
    "ssm_conv1d": (128, 4),
    "ssm_conv1d.bias": (128,),
    "ssm_x": (36, 128),
    "ssm_dt": (128, 4),
    "ssm_dt.bias": (128,),
    "ssm_a.": (128, 16),
    "ssm_d.": (128,),
    "ssm_out": (WIDTH, 128),
}
_CONVOLUTION = {"shortconv.conv.weight": (WIDTH, 3), "shortconv.in_proj.weight": (3 * WIDTH, WIDTH)}
_CONVOLUTION["shortconv.out_proj.weight"] = WIDTH, WIDTH

# The architecture, its own options, and the tensors of each layer.
KINDS = {
    "dense": ("llama", {}, [_norms("ffn_norm") | ATTENTION | MLP] * 2),
    "experts": ("llama", {"expert_count": 4, "expert_used_count": 2}, [_norms("ffn_norm") | ATTENTION | EXPERTS] * 2),
    "window": (
        "gemma3",
        {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2},
        [_norms("ffn_norm", "post_attention_norm", "post_ffw_norm") | ATTENTION | HEAD_NORMS | MLP] * 2,
    ),
    "hybrid": (  # llama.cpp keeps snapshots of its state,
        "qwen35",
        STATE
        | {"ssm.inner_size": 64, "ssm.group_count": 2, "full_attention_interval": 2}
        | {"rope.dimension_sections": [6, 5, 5, 0]},
        [
            _norms("post_attention_norm") | _DELTA_NET | MLP,
            _norms("post_attention_norm") | ATTENTION | {"attn_q": (2 * WIDTH, WIDTH)} | HEAD_NORMS | MLP,
        ],
    ),
    "recurrent": ("mamba", STATE | {"ssm.inner_size": 128}, [_norms() | _MAMBA] * 2),  # and none of this one's.
    "hybrid with a window": (
        "lfm2",
        {"shortconv.l_cache": 3, "attention.head_count_kv": [0, 1], "attention.sliding_window": WINDOW},
        [_norms("ffn_norm") | _CONVOLUTION | MLP, _norms("ffn_norm") | ATTENTION | HEAD_NORMS | MLP],
    ),
}


def write(path, kind="dense", *, stored="F32", noise=0.0, metadata=None, per_file=0):
    """With a little `noise`, it is a draft that mostly agrees with the noiseless model."""
    architecture, own, layers = KINDS[kind]
    options = {
        "block_count": LAYERS,
        "context_length": 2048,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "attention.head_count": WIDTH // HEAD,
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    fields = {f"{architecture}.{key}": value for key, value in (options | own).items()}
    fields |= ggufs.vocabulary(tiny.TEMPLATE) | (metadata or {})
    table = len(fields["tokenizer.ggml.tokens"]), WIDTH
    shapes = {
        "token_embd": table,
        "output": table,
        "token_embd_norm" if architecture == "lfm2" else "output_norm": (WIDTH,),
    }
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    for index, layer in enumerate(layers):
        for name, shape in layer.items():
            shapes[f"blk.{index}." + (name.rstrip(".") if "." in name else f"{name}.weight")] = shape

    tensors = {}
    for index, (name, shape) in enumerate(shapes.items()):
        values, other = (np.random.default_rng([index, n]).standard_normal(shape, np.float32) for n in (0, 1))
        values += noise * other
        if "norm" in name:
            values = 1 + 0.1 * values
        elif name.endswith("ssm_a"):
            values = -0.1 * np.exp(values)  # The state decays slowly, so a wrong one shows.
        else:
            values *= 0.4 if shape == table or "conv" in name.split(".")[-2] else 0.12
        is_matrix = len(shape) > 1 and shape[-1] % 32 == 0
        tensors[name] = values, gguf.GGMLQuantizationType[stored if is_matrix else "F32"]
    return ggufs.save(path, architecture, fields, tensors, per_file)
