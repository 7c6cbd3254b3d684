"""A DFlash drafter: a few layers that guess a whole block of tokens in one step.

The block is the text's last token and then mask tokens, all of which see each other. They also see a key and a value
for every earlier token, which each layer makes straight from the target's hidden states.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel, Qwen3Config

from cloud_verifier.backends.staging import StagedTensors
from cloud_verifier.backends.torch import TorchBackend
from cloud_verifier.backends.torch.layout import Segment
from cloud_verifier.backends.torch.paged import PAGED, Attention
from cloud_verifier.backends.torch.states import HEAD_ROOM, HeadCache
from cloud_verifier.drafts import ANY_TOKEN, FULL_STEP, Guesses
from cloud_verifier.drafts.torch.head import Head, HeadRows, head_device
from sqs_core.checkpoint import Checkpoint
from sqs_core.errors import ModelError

# DFlash's authors publish the same network under a config of Qwen3's, with these fields and two other tensor names.
_QWEN3_FIELDS = (
    "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim hidden_act "
    "rms_norm_eps rope_parameters max_position_embeddings layer_types"
)
_RENAMES = {r"^fc\.": "encoder.fc.", r"^hidden_norm\.": "encoder.output_norm_enc."}
_CAUSAL_FLAGS = "is_causal", "causal_head"


class DFlashHead(Head):
    def __init__(self, name: str, target: TorchBackend) -> None:
        checkpoint = Checkpoint(name)
        config = _read_config(checkpoint.config)
        _check_fit(config, checkpoint.config, target)
        self._model = _load(checkpoint, config, target)
        self._block = config.block_size
        self._mask_token = config.mask_token_id
        self.depth = self._block - 1
        self.max_rows = FULL_STEP // self._block  # The engine counts one row for each request.
        # The target's pass does the encoding, which leaves a fraction of the states to keep.
        encoder = self._model.encoder
        self._model.encoder = nn.Identity()
        layers = [layer + 1 for layer in config.target_layer_ids]
        super().__init__(checkpoint.name, target, nn.ModuleList([self._model, encoder]), layers, encoder)

    def rows(self, cache: HeadCache, stop: int, leaves: Sequence[Guesses]) -> HeadRows:
        """A row for each new state, and then the block, which the next step overwrites."""
        reads = cache.slots(range(cache.read, stop))
        block = [cache.text[stop], *[self._mask_token] * self.depth] if leaves else []
        segment = Segment(cache.keys, cache.read, [0] * len(reads) + block, stop, [2 ** len(block) - 1] * len(block))
        scored = [(ANY_TOKEN,) * ahead for ahead in range(len(block) - 1)]
        return HeadRows(segment, reads + [0] * len(block), [0] * len(segment.tokens), scored)

    def forward(self, inputs: StagedTensors, states: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """The model is given every row as context, and the wanted ones as its block. `attend` sorts them out again."""
        wanted = inputs["wanted"]
        count = len(states)
        in_block = inputs["reads"] == 0
        queries = (in_block.cumsum(0) - 1).clamp(0, len(wanted) - 1)  # Those of the other rows go unused.
        keys = torch.where(in_block, count + queries, torch.arange(count, device=states.device))

        def attend(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
            if window := options.get("sliding_window"):  # This one does not count a row itself.
                options = options | {"sliding_window": window + 1}
            return attention(query[:, :, queries], key[:, :, keys], value[:, :, keys], options)[:, wanted]

        hidden: Tensor = self._model(
            noise_embeds=self._embed(inputs["tokens"][wanted])[None],
            context_hidden_states=states[None],
            position_ids=torch.cat([positions, positions[wanted]])[None],
            attention_mask=dict.fromkeys(self._model.config.layer_types),
            **{PAGED: attend},
        ).last_hidden_state[0]
        return hidden


def _read_config(fields: dict[str, Any]) -> Any:
    if fields.get("model_type") == MuseGlimmerAssistantConfig.model_type:
        return MuseGlimmerAssistantConfig.from_dict(fields)
    if fields.get("model_type") != "qwen3":
        raise ModelError(f"its layers are {fields.get('model_type')}'s, and only qwen3's can run")
    stated = fields | (fields.get("dflash_config") or {})
    if any(map(stated.get, _CAUSAL_FLAGS)) or "sliding_attention" in (stated.get("layer_types") or ()):
        raise ModelError("it has causal layers, and only blocks that see both ways can run")
    own = {name: stated.get(name) for name in ("block_size", "mask_token_id", "target_layer_ids")}
    if missing := [name for name, value in own.items() if value is None]:
        raise ModelError(f"its config.json has no {missing[0]}")
    qwen3 = Qwen3Config.from_dict(fields)
    return MuseGlimmerAssistantConfig(**own, **{name: getattr(qwen3, name) for name in _QWEN3_FIELDS.split()})


def _check_fit(config: Any, fields: dict[str, Any], target: TorchBackend) -> None:
    theirs = target.model.config.get_text_config()
    for what, stated, actual in [
        ("a hidden size of", config.hidden_size, theirs.hidden_size),
        ("a depth of", fields.get("num_target_layers"), theirs.num_hidden_layers),
        ("a vocabulary of", fields.get("vocab_size"), theirs.vocab_size),
    ]:
        if stated not in (None, actual):
            raise ModelError(f"it was made for a target with {what} {stated}, not {actual}")
    if absent := [layer for layer in config.target_layer_ids if not 0 <= layer < theirs.num_hidden_layers]:
        raise ModelError(f"it reads layer {absent[0]}, and the target has {theirs.num_hidden_layers}")
    if not 0 <= config.mask_token_id < theirs.vocab_size:
        raise ModelError(f"its mask token is {config.mask_token_id}, and the target has {theirs.vocab_size} tokens")
    if not 3 <= config.block_size <= HEAD_ROOM:
        raise ModelError(f"its block has {config.block_size} tokens, and only 3 to {HEAD_ROOM} can run")


def _load(checkpoint: Checkpoint, config: Any, target: TorchBackend) -> Any:
    model, report = MuseGlimmerAssistantModel.from_pretrained(
        checkpoint.with_weights(),
        config=config,
        dtype=target.model.dtype,
        device_map=head_device(target),
        attn_implementation=PAGED,
        key_mapping=_RENAMES,
        output_loading_info=True,
    )
    if odd := sorted(report["missing_keys"] or report["unexpected_keys"]):
        raise ModelError(f"it {'lacks the' if report['missing_keys'] else 'has an unknown'} tensor {odd[0]}")
    return model
