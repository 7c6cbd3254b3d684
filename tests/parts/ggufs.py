"""Writes a tiny checkpoint as a GGUF file, with the `gguf` package's own writer and table of names."""

import json

import gguf
import numpy as np
import transformers
from safetensors.numpy import load_file

from parts import tiny

ARCHITECTURES = {"gemma3_text": "gemma3", "mistral": "llama"}


def write(source, path, *, kind="F32", architecture=None, metadata=None, extra=None, per_file=0):
    """`metadata` overrides keys, and None drops one. `extra` adds tensors."""
    config = transformers.AutoConfig.from_pretrained(source)
    family = ARCHITECTURES.get(config.model_type, config.model_type)
    template = json.loads((source / "tokenizer_config.json").read_text())["chat_template"]
    fields = {f"{family}.{key}": value for key, value in options(config).items()} | vocabulary(template)
    tensors = {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    for name, tensor in load_file(source / "model.safetensors").items():
        if family in ("llama", "smollm3") and ("q_proj" in name or "k_proj" in name):
            size = fields[f"{family}.attention.key_length"]
            head, channel = np.divmod(np.arange(len(tensor)), size)
            tensor = tensor[head * size + channel // 2 + channel % 2 * size // 2]
        if family == "gemma3" and "norm" in name:
            tensor = tensor + 1
        if family == "gpt2" and ".h." in name:
            tensor = np.ascontiguousarray(tensor.T)
        stored = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
        tensors[names.get_name(name, (".weight", ".bias"))] = tensor, stored
    for name, tensor in (extra or {}).items():
        tensors[name] = np.asarray(tensor, np.float32), gguf.GGMLQuantizationType.F32
    return save(path, architecture or family, fields | (metadata or {}), tensors, per_file)


def save(path, architecture, fields, tensors, per_file=0):
    """Each tensor comes with the type in which to store it."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=per_file)
    for key, value in fields.items():
        if isinstance(value, list):
            writer.add_array(key, value)
        elif value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, (tensor, stored) in tensors.items():
        writer.add_tensor(name, gguf.quantize(tensor, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def options(config):
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope)
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    is_named = rope.get("rope_type") in ("linear", "yarn")  # The other kinds are stored as tensors.
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": getattr(config, "num_key_value_heads", None),
        "attention.key_length": size,
        "attention.layer_norm_epsilon": getattr(config, "layer_norm_epsilon", None),
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", None),
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "attention.rope_pattern": list(map(bool, getattr(config, "no_rope_layers", []))) or None,
        "rope.dimension_count": int(size * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": rope.get("rope_theta"),
        "rope.scaling.type": rope["rope_type"] if is_named else None,
        "rope.scaling.factor": rope["factor"] if is_named else None,
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
    }


def vocabulary(template=None):
    ids = tiny.tokenizer().get_vocab()
    tokens = sorted(ids, key=ids.get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in tiny.SPECIALS else 1 for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tiny.MERGES],
        "tokenizer.ggml.eos_token_id": tiny.END,
        "tokenizer.chat_template": template,
    }
