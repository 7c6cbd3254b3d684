"""A checkpoint's own multi-token head: one more decoder layer, which takes a hidden state and the token after it.

Its output gives the logits of the token after that, and stands in for the target's next state. So it grows a tree by
one level a step. Of a checkpoint with several such layers, the first serves at every depth.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_layers import MtpLayer

from cloud_verifier.backends.staging import StagedTensors
from cloud_verifier.backends.torch import TorchBackend, loading
from cloud_verifier.backends.torch.layout import Segment
from cloud_verifier.backends.torch.paged import PAGED, Attention
from cloud_verifier.backends.torch.states import HEAD_ROOM, HeadCache
from cloud_verifier.drafts import Guesses
from cloud_verifier.drafts.torch.head import Head, HeadRows, head_device
from sqs_core.checkpoint.config import text_option
from sqs_core.checkpoint.files import weight_files
from sqs_core.errors import ModelError

# From a checkpoint's names to `MtpLayer`'s, by the first prefix that matches. {n} is the number of the target's layers.
_AS_NEXT_LAYER = {
    "model.layers.{n}.embed_tokens.": None,  # A copy of the target's, as is the next.
    "model.layers.{n}.shared_head.head.": None,
    "model.layers.{n}.shared_head.norm.": "post_norm.",
    "model.layers.{n}.enorm.": "enorm.",
    "model.layers.{n}.hnorm.": "hnorm.",
    "model.layers.{n}.eh_proj.": "eh_proj.",
    "model.layers.{n}.": "mtp_block.",
}
_UNDER_MTP: dict[str, str | None] = {
    "mtp.norm.": "post_norm.",
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.fc.": "eh_proj.",
    "mtp.layers.0.": "mtp_block.",
}
_FAMILIES = {
    "deepseek_v3": _AS_NEXT_LAYER,
    "glm4_moe": _AS_NEXT_LAYER,
    "qwen3_5_text": _UNDER_MTP,
    "qwen3_5_moe_text": _UNDER_MTP,
}
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_SCALES = "_scale_inv"  # After a weight's name: a factor for each block of its fp8 values.


class MtpHead(Head):
    optional = True
    scores_paths = False

    def __init__(self, target: TorchBackend, cap: int = 0) -> None:
        """Its weights may take half of the memory that is free, and half of a `cap`."""
        self._layer = _load_layer(target, cap)
        # Not the target's own, whose frequencies may follow the furthest position that it has been given.
        self._rotary = type(target.model.get_decoder().rotary_emb)(self._layer.config).to(head_device(target))
        super().__init__(f"{target.info.model}'s own head", target, self._layer, [-1])

    def rows(self, cache: HeadCache, stop: int, leaves: Sequence[Guesses]) -> HeadRows:
        """Slot i takes state i and token i + 1. The root's slot is followed by those of the guesses."""
        nodes = cache.nodes
        root = stop - 1
        if not nodes:
            start = min(cache.read, root)
            reads = cache.slots(range(start, stop))
            writes = [0] * len(reads)
            if leaves:
                nodes[()] = 0
                writes[-1:] = cache.slots([stop])
            segment = Segment(cache.keys, start, cache.text[start + 1 : stop + 1], root, [1] * len(nodes))
            return HeadRows(segment, reads, writes, [*nodes])
        # A node needs its parent's output, so this step can score only the first new one on the way to each leaf.
        firsts = [next((path for path in _paths_to(leaf) if path not in nodes), ()) for leaf in leaves]
        new = [path for path in dict.fromkeys(firsts) if path][: HEAD_ROOM - len(nodes)]
        start = root + len(nodes)
        for path in new:
            nodes[path] = len(nodes)
        lineage = [sum([1 << nodes[above] for above in _paths_to(path)], 1) for path in new]
        segment = Segment(cache.keys, start, [path[-1] for path in new], root, lineage)
        reads = cache.slots([stop + nodes[path[:-1]] for path in new])
        return HeadRows(segment, reads, cache.slots([stop + nodes[path] for path in new]), new)

    def forward(self, inputs: StagedTensors, states: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        positions = positions[None] + 1  # Those of the tokens.
        angles = self._rotary(states, positions)
        embedded = self._embed(inputs["tokens"])
        hidden: Tensor = self._layer(embedded[None], states[None], angles, None, positions, None, **{PAGED: attention})
        return hidden[0, inputs["wanted"]]


def _paths_to(leaf: Guesses) -> Iterator[Guesses]:
    return (leaf[:depth] for depth in range(1, len(leaf) + 1))


def _load_layer(target: TorchBackend, cap: int) -> Any:
    """transformers' own loader lacks Qwen3.5's head, fp8, and a choice of commit. So only its module is used."""
    model = target.model
    config = copy.deepcopy(model.config.get_text_config())
    if config.model_type not in _FAMILIES:
        raise ModelError(f"only the heads of {', '.join(_FAMILIES)} can run, not that of {config.model_type}")
    config._attn_implementation = PAGED
    count = config.num_hidden_layers
    config.layer_types = ["full_attention"] * count
    decoder = model.get_decoder()
    with torch.device("meta"):  # It is built as the target's last layer is: with experts, if there are any.
        layer = MtpLayer(config, type(decoder.layers[-1]), type(decoder.norm), count - 1)
    device = head_device(target)
    size = sum(weight.numel() for weight in layer.parameters()) * model.dtype.itemsize
    room = loading.free_on(device)
    if 2 * size > min(room, cap or room):
        limit = "--cache-mb" if 0 < cap < room else "the free memory"
        raise ModelError(f"its weights take {size / 2**20:.4g} MiB, which is over half of {limit}")

    checkpoint = target.checkpoint
    folder = checkpoint.with_weights() if checkpoint.is_plain else Path(model.name_or_path)
    renames = {old.format(n=count): new for old, new in _FAMILIES[config.model_type].items()}
    files = [folder / name for name in weight_files(folder, checkpoint.config) if name.endswith(".safetensors")]
    if not (stored := _read(files, renames)):
        raise ModelError("its tensors are not in the checkpoint")
    block = (text_option(checkpoint.config, "quantization_config") or {}).get("weight_block_size")
    buffers = dict(layer.named_buffers())  # A router's bias, which needs all its precision.
    tensors = {
        name: _dequantised(name, stored, block).to(device, None if name in buffers else model.dtype)
        for name in stored
        if not name.endswith(_SCALES)
    }
    report = layer.load_state_dict(_stack_experts(tensors), strict=False, assign=True)
    if odd := report.missing_keys or report.unexpected_keys:
        raise ModelError(f"it {'lacks the' if report.missing_keys else 'has an unknown'} tensor {odd[0]}")
    return layer.eval().requires_grad_(False)


def _read(files: Sequence[Path], renames: dict[str, str | None]) -> dict[str, Tensor]:
    tensors = {}
    for path in files:
        with safe_open(path, framework="pt") as file:
            for name in file.keys():  # noqa: SIM118  Not a dict.
                if (old := next(filter(name.startswith, renames), None)) and (new := renames[old]):
                    tensors[new + name.removeprefix(old)] = file.get_tensor(name)
    return tensors


def _dequantised(name: str, stored: dict[str, Tensor], block: Sequence[int] | None) -> Tensor:
    weight = stored[name]
    if block and (scales := stored.get(name + _SCALES)) is not None:
        scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
        return weight.float() * scales[..., : weight.shape[-2], : weight.shape[-1]]
    if not weight.is_floating_point() or weight.itemsize == 1:
        raise ModelError(f"its tensor {name} is quantised, and not as fp8 in blocks")
    return weight


def _stack_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Most checkpoints have three matrices for each expert, and transformers has two tensors for them all."""
    parts = defaultdict[tuple[str, str], dict[int, Tensor]](dict)
    for found in [*filter(None, map(_EXPERT.fullmatch, tensors))]:
        parts[found[1], found[3]][int(found[2])] = tensors.pop(found[0])

    def stack(experts: str, kind: str) -> Tensor:
        return torch.stack([matrix for _, matrix in sorted(parts.pop((experts, kind)).items())])

    for experts in {experts for experts, _ in parts}:
        tensors[f"{experts}.gate_up_proj"] = torch.cat([stack(experts, "gate"), stack(experts, "up")], 1)
        tensors[f"{experts}.down_proj"] = stack(experts, "down")
    return tensors
