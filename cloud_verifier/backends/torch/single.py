"""Runs one request a pass, through a model's own attention. It serves the models that cannot be packed."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from cloud_verifier.backends import Work


@dataclass
class Past:
    cache: Any = None

    def clear(self) -> None:
        self.cache = None

    def bytes_per_token(self) -> int:
        layers = self.cache.layers if self.cache is not None else ()
        return sum(plane[:, :, 0].nbytes for layer in layers for plane in (layer.keys, layer.values))


class SingleRunner:
    """Without `cached`, every pass runs the whole text. That is for recurrent models, whose state cannot roll back."""

    max_requests = 1

    def __init__(self, model: Any, *, cached: bool) -> None:
        self._model, self._cached = model, cached
        parameters = inspect.signature(model.forward).parameters
        self._trims = "logits_to_keep" in parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"  # Renamed within transformers 5.

    def open(self) -> Past:
        return Past()

    def logits(self, batch: Sequence[Work]) -> list[Tensor]:
        (work,) = batch
        options: dict[str, Any] = {"logits_to_keep": max(work.scored, 1)} if self._trims else {}
        past, work.cache.cache, start = work.cache.cache, None, work.start  # A pass that fails leaves no half state.
        if past is None:
            past, start = DynamicCache() if self._cached else None, 0
        elif excess := past.get_seq_length() - start:
            past.crop(-excess)
        if self._cached:
            options[self._cache_name] = past
        tokens = torch.tensor([work.tokens[start:]], device=self._model.device)
        logits = self._model(tokens, use_cache=self._cached, **options).logits[0]
        work.cache.cache = past
        return [logits[len(logits) - work.scored :]]
