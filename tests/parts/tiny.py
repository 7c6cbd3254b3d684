"""Tiny random-weight checkpoints, saved by transformers itself."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from export.build import build

MERGES = [("D", "E"), ("DE", "F"), ("H", "I"), ("Ġ", "t"), ("h", "e"), ("Ġt", "he")]
SPECIALS = ["<|end|>", "<|im_start|>", "<|im_end|>"]
SIZE = 256 + len(MERGES) + len(SPECIALS)
END = SIZE - 3
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if enable_thinking is false %}(quick){% endif %}<|im_start|>assistant\n"
)

ROTARY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
SHAPES = {
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "gpt_neo": {
        "hidden_size": 64,
        "num_layers": 2,
        "num_heads": 4,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 8,
        "max_position_embeddings": 512,
    },
    "gpt_neox": {name: value for name, value in ROTARY.items() if name != "num_key_value_heads"},
    "gemma3": {},
    "phi3": {**ROTARY, "pad_token_id": None},
    "smollm3": {**ROTARY, "pad_token_id": None, "no_rope_layer_interval": 2},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 1, "state_size": 4},
}


def tokenizer(specials=SPECIALS, swap=None):
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in MERGES)]
    table = {word: index for index, word in enumerate(words)}
    if swap:
        table[swap[0]], table[swap[1]] = table[swap[1]], table[swap[0]]
    made = Tokenizer(models.BPE(table, MERGES))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.add_special_tokens(specials)
    return made


def checkpoint(folder, family="llama", *, noise=0.0, seed=0, words=None, ends=END, template=None, save=None, **config):
    """With the same `seed`, a little `noise` makes a draft that agrees with the noiseless model most of the time."""
    settings = {**SHAPES.get(family, ROTARY), "vocab_size": SIZE, "bos_token_id": END, "eos_token_id": ends, **config}
    dtype = settings.pop("dtype", torch.float32)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        for index, (name, weight) in enumerate(model.named_parameters()):
            own, other = (np.random.default_rng([seed, index, n]).standard_normal(weight.shape) for n in (0, 1))
            values = torch.tensor(own + noise * other)
            is_table = any(part in name for part in ("embed", "wte", "lm_head"))
            is_gain = weight.ndim == 1 and name.endswith("weight")
            weight.copy_(1 + 0.1 * values if is_gain else values * (0.4 if is_table else 0.12))
    model.to(dtype).save_pretrained(folder, **(save or {}))
    (words or tokenizer()).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


def adapter(folder, base, value=1.0):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base), "r": 1}))
    at = "base_model.model.model.layers.0.self_attn.q_proj"
    parts = {f"{at}.lora_A.weight": torch.full((1, 64), value), f"{at}.lora_B.weight": torch.full((64, 1), 0.01)}
    save_file(parts, folder / "adapter_model.safetensors")
    return folder


def bundle(source, precision="fp32", destination=None):
    return build(
        str(source), destination or source.with_name(f"{source.name}-{precision}"), precision, "tuned", lambda *_: None
    )


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def reference(source, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **options)


@torch.no_grad()
def reference_logits(source, tokens):
    return reference(source)(torch.tensor([tokens])).logits[0].numpy()


def greedy(source, tokens, count, **settings):
    ids = torch.tensor([tokens])
    output = reference(source).generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, pad_token_id=0, **settings
    )
    return output[0, len(tokens) :].tolist()


def distances(logits, others):
    """The total variation of each row."""
    p, q = (torch.as_tensor(each).double().softmax(-1) for each in (logits, others))
    return ((p - q).abs().sum(-1) / 2).numpy()


def some_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()
