"""Runs one request a pass, through a model's own attention and cache. It serves the models that cannot be paged."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from cloud_verifier.backends import Rows

_SAMPLE = 4  # Tokens run to learn a cache's size. They fill a convolution's state, and no window.


@dataclass(eq=False)
class Past:
    cache: Any = None
    length: int = 0


class SingleRunner:
    """Recurrent and sliding layers can take back only the pass that they have just run, which `keep` does at once.

    Without `cached`, every pass runs the whole text. That is for models whose state transformers cannot roll back.
    """

    def __init__(self, model: Any, *, cached: bool) -> None:
        self._model = model
        self._cached = cached
        parameters = inspect.signature(model.forward).parameters
        self._trims = "logits_to_keep" in parameters
        self._takes_positions = "position_ids" in parameters
        self._cache_name = next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")
        # Mamba 1's parallel scan starts from zero whatever the cache holds, so later tokens must go one at a time.
        self.stepwise = hasattr(inspect.getmodule(model), "mamba_selective_scan")
        self._logits(Rows(past := Past(), (), 0, [0] * _SAMPLE))
        layers = past.cache.layers if cached else ()
        self._rewinds = all(type(layer) is DynamicLayer for layer in layers)
        planes = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        self._token_bytes = _bytes(planes) // _SAMPLE
        states = [getattr(layer, name, {}) for layer in layers for name in ("conv_states", "recurrent_states")]
        self._state_bytes = _bytes([state for each in states for state in each.values()])

    def cache_bytes(self, length: int) -> int:
        return self._state_bytes + self._token_bytes * length

    def open(self) -> Past:
        return Past()

    def release(self, past: Past) -> None:
        past.cache = None

    def can_rewind(self, past: Past, length: int) -> bool:
        return self._rewinds or length == past.length

    def start(self, batch: Sequence[Rows]) -> Callable[[], Tensor]:
        (rows,) = batch
        return partial(self._logits, rows)

    def _logits(self, rows: Rows) -> Tensor:
        past: Past = rows.cache
        cache = past.cache if past.cache is not None and self.can_rewind(past, rows.start) else None
        past.cache = None  # A pass that fails must not leave a partly updated cache.
        tokens = rows.tokens if cache is not None else [*rows.text[: rows.start], *rows.tokens]
        options: dict[str, Any] = {"logits_to_keep": max(rows.scored, 1)} if self._trims else {}
        if self._cached:
            steps = len(tokens) if self.stepwise and cache is not None else max(rows.scored - 1, 0)
            if cache is None:
                cache = DynamicCache(config=self._model.config)
            elif past.length > rows.start:
                cache.crop(rows.start - past.length)
            cache.activate_past_recording(recurrent_states_to_keep=steps)
            options[self._cache_name] = cache
        ids, positions = torch.tensor([[tokens], [range(rows.end - len(tokens), rows.end)]], device=self._model.device)
        if self._takes_positions:  # Left to itself, Bamba counts from 0 in every pass.
            options["position_ids"] = positions
        output = self._model(ids, use_cache=self._cached, **options)
        past.cache = cache
        past.length = rows.end
        if not rows.scored:
            self.keep(rows, ())
        logits: Tensor = output.logits[0, -max(rows.scored, 1) :]
        return logits

    @torch.inference_mode()
    def keep(self, rows: Rows, path: Sequence[int]) -> None:
        past: Past = rows.cache
        if past.cache is not None:
            past.cache.crop(len(path) - rows.scored)  # Even 0 drops what was recorded for a rollback.
            past.length = rows.root + len(path)


def _bytes(tensors: Sequence[Tensor | None]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
