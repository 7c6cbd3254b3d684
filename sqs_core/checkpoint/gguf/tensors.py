"""A GGUF file's tensors under transformers' names, with the changes of llama.cpp's converter undone."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sqs_core.checkpoint.gguf.config import USE_ORIGINAL
from sqs_core.checkpoint.gguf.file import GgufFile
from sqs_core.checkpoint.weights import Array, Weight, Weights
from sqs_core.errors import ModelError

_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")
_IN_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "model.layers.{}.input_layernorm",
    "attn_q": "model.layers.{}.self_attn.q_proj",
    "attn_k": "model.layers.{}.self_attn.k_proj",
    "attn_v": "model.layers.{}.self_attn.v_proj",
    "attn_output": "model.layers.{}.self_attn.o_proj",
    "ffn_norm": "model.layers.{}.post_attention_layernorm",
    "ffn_gate": "model.layers.{}.mlp.gate_proj",
    "ffn_up": "model.layers.{}.mlp.up_proj",
    "ffn_down": "model.layers.{}.mlp.down_proj",
}
_QWEN3 = _LLAMA | {"attn_q_norm": "model.layers.{}.self_attn.q_norm", "attn_k_norm": "model.layers.{}.self_attn.k_norm"}
_GEMMA3 = _QWEN3 | {
    "post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "ffn_norm": "model.layers.{}.pre_feedforward_layernorm",
    "post_ffw_norm": "model.layers.{}.post_feedforward_layernorm",
}
_PHI3 = _LLAMA | {"attn_qkv": "model.layers.{}.self_attn.qkv_proj", "ffn_up": "model.layers.{}.mlp.gate_up_proj"}
_GPT2 = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "attn_norm": "transformer.h.{}.ln_1",
    "attn_qkv": "transformer.h.{}.attn.c_attn",
    "attn_output": "transformer.h.{}.attn.c_proj",
    "ffn_norm": "transformer.h.{}.ln_2",
    "ffn_up": "transformer.h.{}.mlp.c_fc",
    "ffn_down": "transformer.h.{}.mlp.c_proj",
}
_MODULES = {"gemma3": _GEMMA3, "gpt2": _GPT2, "phi3": _PHI3, "qwen3": _QWEN3}


def read_weights(file: GgufFile, config: Mapping[str, Any]) -> Weights:
    family = file.architecture
    modules = _MODULES.get(family, _LLAMA)
    weights = {}
    for name in file.tensors:
        if name in _IN_CONFIG:
            continue
        if not (found := _NAME.fullmatch(name)) or found[2] not in modules or len(file.shape(name)) > 2:
            raise ModelError(f"{file.path} has a tensor {name}, which is no part of {family}: {USE_ORIGINAL}")
        layer, module, part = found.groups()
        kind = file.tensors[name].kind  # Only fp32 holds what a quantised type dequantises to.
        weight = Weight(file.shape(name), partial(file.read, name), kind if kind in ("F16", "BF16") else "F32")
        if family in ("llama", "smollm3") and module in ("attn_q", "attn_k"):
            if weight.shape[0] % config["head_dim"]:
                raise ModelError(f"{name} in {file.path} is not a whole number of heads: download it again")
            weight = replace(weight, read=partial(_unpermute, weight, config["head_dim"]))
        elif family == "gemma3" and module.endswith("norm"):
            weight = Weight(weight.shape, partial(_less_one, weight))
        elif family == "gpt2" and layer is not None:
            weight = Weight(weight.shape[::-1], partial(_transpose, weight), weight.kind)
        weights[f"{modules[module].format(layer)}.{part}"] = weight
    return weights


def _unpermute(weight: Weight, head_size: int) -> Array:
    """llama.cpp rotates neighbouring channels of a head together. transformers pairs its first half with its second."""
    pairs = weight.read().reshape(weight.shape[0] // head_size, head_size // 2, 2, -1)
    return pairs.swapaxes(1, 2).reshape(weight.shape)


def _less_one(weight: Weight) -> Array:
    """Gemma's norms multiply by 1 + weight, and the file holds that sum."""
    return weight.read() - np.float32(1)


def _transpose(weight: Weight) -> Array:
    return np.ascontiguousarray(weight.read().T)
