"""Runs several requests as one sequence through a transformers model, parting them only at attention."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from cloud_verifier.backends import Work
from sqs_core.model.cache import capacity_for

_NAME = "sqs_packed"
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_UNSUPPORTED_OPTIONS = ("softcap", "s_aux", "alibi", "position_bias")


@dataclass
class KeyValues:
    """One request's cache: for each attention module, keys and values of shape [1, kv heads, capacity, head size]."""

    layers: dict[Any, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def clear(self) -> None:
        self.layers.clear()

    def bytes_per_token(self) -> int:
        return sum(plane[:, :, 0].nbytes for planes in self.layers.values() for plane in planes)


@dataclass
class _Pass:
    batch: Sequence[Work]
    context: int
    masks: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)  # Layers share them.
    windows: set[int | None] = field(default_factory=set)


_current = ContextVar[_Pass]("pass")


class PackedRunner:
    max_requests = 32

    def __init__(self, model: Any, context: int) -> None:
        """Raises NotImplementedError for a model whose attention is more than a softmax over a window."""
        config = model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        rope = str(getattr(config, "rope_parameters", ""))
        # These two rotary schemes look at the longest position in the pass, which would be another request's.
        if not model.is_backend_compatible() or kinds - _PLAIN_LAYERS or "dynamic" in rope or "longrope" in rope:
            raise NotImplementedError
        slides = "sliding_attention" in kinds or not kinds
        self._model, self._context = model, context
        self._window = (getattr(config, "sliding_window", None) or None) if slides else None
        AttentionInterface.register(_NAME, _attend)
        model.set_attn_implementation(_NAME)

    def open(self) -> KeyValues:
        return KeyValues()

    def logits(self, batch: Sequence[Work]) -> list[Tensor]:
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for work in batch:
            tokens += work.tokens[work.start :]
            positions += range(work.start, len(work.tokens))
            wanted += range(len(tokens) - work.scored, len(tokens))
        ids, places = torch.tensor([[tokens], [positions]], device=self._model.device)
        token = _current.set(this := _Pass(batch, self._context))
        try:
            output = self._model(ids, position_ids=places, use_cache=False, logits_to_keep=torch.tensor(wanted or [0]))
        finally:
            _current.reset(token)
        if not this.windows or self._window not in {None, *this.windows}:
            raise NotImplementedError  # The model bypasses this attention, or keeps its window in a mask.
        return list(output.logits[0, : len(wanted)].split([work.scored for work in batch]))


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
    """Each of the three is [1, heads, all rows, head size]. The result is [1, all rows, heads, head size]."""
    if any(options.get(name) is not None for name in _UNSUPPORTED_OPTIONS):
        raise NotImplementedError
    this, window, outputs = _current.get(), options.get("sliding_window"), []
    this.windows.add(window)
    sizes = [len(work.tokens) - work.start for work in this.batch]
    for work, q, k, v in zip(this.batch, *(part.split(sizes, dim=2) for part in (query, key, value)), strict=True):
        start, total = work.start, len(work.tokens)
        first = max(0, start - window + 1) if window else 0
        keys, values = (plane[:, :, first:total] for plane in _stored(work, module, k, v, this.context))
        groups, rows, mask = q.shape[1] // k.shape[1], total - start, None
        if rows > 1 and (mask := this.masks.get(name := (start, total, window, groups, q.device))) is None:
            age = torch.arange(start, total, device=q.device)[:, None] - torch.arange(first, total, device=q.device)
            mask = this.masks[name] = ((age >= 0) & (age < (window or total))).repeat(groups, 1)
        # Heads that share keys go in as extra rows, so that the cache is never repeated for them.
        grouped = q.reshape(1, k.shape[1], groups * rows, -1)
        mixed = scaled_dot_product_attention(grouped, keys, values, mask, scale=options.get("scaling"))
        outputs.append(mixed.reshape(1, q.shape[1], rows, -1))
    return torch.cat(outputs, dim=2).transpose(1, 2).contiguous(), None


def _stored(work: Work, module: Any, key: Tensor, value: Tensor, context: int) -> tuple[Tensor, Tensor]:
    layers, total = work.cache.layers, len(work.tokens)
    old = layers.get(module)
    if old is None or old[0].shape[2] < total:
        grown = [new.new_empty(*new.shape[:2], capacity_for(total, context), new.shape[3]) for new in (key, value)]
        for plane, kept in zip(grown, old or (), strict=False):
            plane[:, :, : work.start] = kept[:, :, : work.start]
        layers[module] = tuple(grown)
    keys, values = layers[module]
    keys[:, :, work.start : total], values[:, :, work.start : total] = key, value
    return keys, values
