"""Tiny heads in the forms in which they are published, and judges of their logits that share no code with ours."""

import copy
import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, scaled_dot_product_attention, silu
from transformers.generation.candidate_generator import DFlashTokenCandidateGenerator, MTPCandidateGenerator

from parts import tiny

WIDTH = tiny.ROTARY["hidden_size"]
FULL, SLIDING = "full_attention", "sliding_attention"
ROUTED = {"n_routed_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
HYBRID = {
    "layer_types": ["linear_attention", FULL, FULL],
    "head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
OWN_HEADS = {
    "deepseek_v3": {
        **ROUTED,
        **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "v_head_dim", "qk_nope_head_dim"], 16),
        "qk_rope_head_dim": 8,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
    },
    "glm4_moe": {**ROUTED, "head_dim": 16, "first_k_dense_replace": 1},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": {
        **HYBRID,
        **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
        "num_experts": 3,
        "num_experts_per_tok": 2,
    },
}


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors = {name: tensor.contiguous() for name, tensor in change(tensors).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def with_own_head(folder, family):
    """A target of two layers. A third, as transformers saves it, becomes its head's."""
    tiny.checkpoint(folder, family, num_hidden_layers=3, **OWN_HEADS[family])
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 2}
    random = torch.Generator().manual_seed(0)
    extras = [1 + 0.3 * torch.randn(WIDTH, generator=random) for _ in range(3)]
    extras.append(0.1 * torch.randn(WIDTH, 2 * WIDTH, generator=random))
    if family.startswith("qwen"):
        names = [f"mtp.{name}.weight" for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")]
        config |= {"layer_types": config["layer_types"][:2], "mtp_num_hidden_layers": 1}
        if family == "qwen3_5_text":  # As published, inside a model that also sees.
            config = {"model_type": "qwen3_5", "text_config": config}

        def rename(name):
            name = re.sub(r"^model\.(language_model\.)?layers\.2\.", "mtp.layers.0.", name)
            return re.sub(r"^model\.(?!language)", "model.language_model.", name)
    else:
        names = [f"model.layers.2.{name}.weight" for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
        names += ["model.layers.2.embed_tokens.weight", "model.layers.2.shared_head.head.weight"]
        extras += [torch.zeros(tiny.SIZE, WIDTH) for _ in range(2)]
        config["num_nextn_predict_layers"] = 1
        rename = str

    def change(tensors):
        biases = {name: torch.rand(3, generator=random) for name in tensors if name.endswith("correction_bias")}
        renamed = {rename(name): tensor for name, tensor in (tensors | biases).items()}
        return renamed | dict(zip(names, extras, strict=True))

    edit_tensors(folder, change)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def dflash(folder, **changes):
    """As transformers saves one. It reads both layers of a tiny target, the second after the final norm."""
    sizes = tiny.ROTARY | {"head_dim": 16, "block_size": 10, "mask_token_id": 3, "target_layer_ids": [0, 1]}
    sizes |= {"layer_types": [SLIDING, FULL], "sliding_window": 12, "initializer_range": 0.12}
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    torch.manual_seed(0)
    config = transformers.MuseGlimmerAssistantConfig(**sizes | ids | changes)
    transformers.MuseGlimmerAssistantModel(config).save_pretrained(folder)
    return folder


def as_its_authors_publish(folder):
    """Rewrite a drafter with no sliding layers under a config of Qwen3's."""
    config = json.loads((folder / "config.json").read_text())
    own = {name: config.pop(name) for name in ("mask_token_id", "target_layer_ids")}
    config |= {"model_type": "qwen3", "architectures": ["DFlashDraftModel"], "dflash_config": own}
    config |= {"num_target_layers": 2, "vocab_size": tiny.SIZE, "sliding_window": None}
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    (folder / "config.json").write_text(json.dumps(config))
    names = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}
    edit_tensors(folder, lambda tensors: {names.get(name, name): tensor for name, tensor in tensors.items()})
    return folder


@torch.no_grad()
def candidate_logits(generator, target, text):
    """What one of transformers' generators drafts after it has read all of `text` at once."""
    ids = torch.tensor([text])
    outputs = target(ids[:, :-1], use_cache=False, **generator.model_kwargs_overrides)
    inputs = {"position_ids": torch.arange(len(text))[None], "attention_mask": None}
    return generator.get_candidates(ids, inputs, outputs, False, 0)[1][0]


class DFlashJudge:
    def __init__(self, source, drafter):
        self.target = tiny.reference(source)
        self.drafter = transformers.MuseGlimmerAssistantModel.from_pretrained(drafter)
        self.latest = None, None

    def __call__(self, text, guesses):
        if self.latest[0] != text:
            tables = self.target.get_input_embeddings(), self.target.get_output_embeddings()
            settings = transformers.GenerationConfig(max_length=10**4)
            generator = DFlashTokenCandidateGenerator(self.drafter, *tables, settings)
            self.latest = list(text), candidate_logits(generator, self.target, text)
        return self.latest[1][len(guesses)]


class ChainedJudge:
    """Each output of the head stands in for the target's next state, as in vLLM and SGLang."""

    def __init__(self, source):
        self.target = tiny.reference(source)
        self.latest = None, None

    @torch.no_grad()
    def __call__(self, text, guesses):
        if self.latest[0] != text:
            self.latest = list(text), self.target.get_decoder()(torch.tensor([text[:-1]])).last_hidden_state[0]
        states = self.latest[1]
        for depth in range(len(guesses) + 1):
            states = torch.cat([states, self.head(states, torch.tensor([*text[1:], *guesses[:depth]]))[-1:]])
        return self.target.lm_head(states[-1])


class MtpJudge(ChainedJudge):
    """transformers' generator drafts one token. Its module gives the deeper ones."""

    def __init__(self, source):
        super().__init__(source)
        self.target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\."]  # It knows only the real sizes.
        self.generator = MTPCandidateGenerator(self.target, transformers.GenerationConfig(), {})

    def __call__(self, text, guesses):
        if guesses:
            return super().__call__(text, guesses)
        generator = copy.copy(self.generator)
        generator.mtp_cache = copy.deepcopy(generator.mtp_cache)
        return candidate_logits(generator, self.target, text)[0]

    def head(self, states, tokens):
        positions = torch.arange(1, len(tokens) + 1)[None]
        return self.generator.mtp_model.forward_layer(0, states[None], positions, None, tokens[None])[0]


class Qwen35Judge(ChainedJudge):
    """The steps of vLLM's Qwen3_5MultiTokenPredictor, on the checkpoint's own tensors."""

    def __init__(self, source):
        super().__init__(source)
        self.tensors = load_file(source / "model.safetensors")

    def head(self, states, tokens):
        embedded = self.norm("pre_fc_norm_embedding", self.target.get_input_embeddings()(tokens))
        x = self.linear("fc", torch.cat([embedded, self.norm("pre_fc_norm_hidden", states)], 1))
        x = x + self.attention("layers.0.self_attn", self.norm("layers.0.input_layernorm", x))
        return self.norm("norm", x + self.mlp("layers.0.mlp", self.norm("layers.0.post_attention_layernorm", x)))

    def linear(self, name, x):
        return linear(x, self.tensors[f"mtp.{name}.weight"])

    def norm(self, name, x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * (1 + self.tensors[f"mtp.{name}.weight"])

    def attention(self, name, x):
        """Heads of 16, whose first 8 turn. Each query is followed by the gate of its output."""
        query, gate = self.linear(f"{name}.q_proj", x).view(len(x), -1, 2, 16).unbind(2)
        key, value = (self.linear(f"{name}.{kind}_proj", x).view(len(x), -1, 16) for kind in "kv")
        turns = torch.polar(torch.ones(1), torch.arange(len(x))[:, None, None] * 1e4 ** (-torch.arange(4) / 4))

        def rotated(part):
            turned = torch.complex(part[..., :4], part[..., 4:8]) * turns
            return torch.cat([turned.real, turned.imag, part[..., 8:]], 2)

        parts = rotated(self.norm(f"{name}.q_norm", query)), rotated(self.norm(f"{name}.k_norm", key)), value
        mixed = scaled_dot_product_attention(*(part.transpose(0, 1) for part in parts), is_causal=True, enable_gqa=True)
        return self.linear(f"{name}.o_proj", (mixed.transpose(0, 1) * gate.sigmoid()).flatten(1))

    def mlp(self, name, x):
        if f"mtp.{name}.gate.weight" not in self.tensors:
            gate, up = (self.linear(f"{name}.{kind}_proj", x) for kind in ("gate", "up"))
            return self.linear(f"{name}.down_proj", silu(gate) * up)
        scores = self.linear(f"{name}.gate", x)
        shares = scores.scatter(1, scores.argmin(1, keepdim=True), -torch.inf).softmax(1)  # Two experts of three.
        routed = sum(shares[:, [index]] * self.mlp(f"{name}.experts.{index}", x) for index in range(3))
        return routed + self.linear(f"{name}.shared_expert_gate", x).sigmoid() * self.mlp(f"{name}.shared_expert", x)
