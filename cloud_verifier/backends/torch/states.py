"""Keeps the target's hidden states on the device for a head, and the head's own keys and values beside them.

Both hang on the target's cache, so they are parked, reused, evicted and charged with it, and never leave its scope.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cloud_verifier.backends import Rows
from cloud_verifier.backends.staging import Staging
from cloud_verifier.backends.torch.graphs import Recorder
from cloud_verifier.backends.torch.layout import MIN_TREE
from cloud_verifier.backends.torch.paged import PagedNetwork
from cloud_verifier.backends.torch.pool import PAGE, BlockTable, KvLayout, Pool

HEAD_ROOM = MIN_TREE  # Slots past the end of a text that a head may fill.


@dataclass(eq=False)
class HeadCache:
    states: BlockTable  # Slot i has what the target made of token i.
    keys: BlockTable  # The head's own KV cache. Its slot i may depend on token i + 1.
    text: Sequence[int] = ()  # Of the request that last had it.
    read: int = 0  # How many of the states the head has read.
    nodes: dict[tuple[int, ...], int] = field(default_factory=dict)  # The guesses run since the last pass, numbered.

    def slots(self, positions: Iterable[int]) -> list[int]:
        """Where those states lie in the pool. Slot 0 is nobody's, and takes what padding writes."""
        (pages,) = self.states.pages
        return [pages.item(position // PAGE) * PAGE + position % PAGE for position in positions]

    def rewind(self, read: int) -> None:
        self.read = min(self.read, max(0, read))
        self.nodes.clear()


class HiddenStates:
    """From its making until `close`, every pass of `model` stores a state for each of its rows.

    That is `encode` of the hidden states at `layers`, side by side. As in transformers, layer 0 is the embedding, and
    the last comes after the final norm.
    """

    def __init__(
        self, model: Any, layers: Sequence[int], encode: Callable[[Tensor], Tensor], width: int, head: PagedNetwork
    ) -> None:
        self._layers = list(layers)
        self._encode = encode
        self._head = head
        self._pool = Pool([KvLayout(0, 1, width, model.dtype, head.device)], 0)
        self._staging = Staging(head.device)
        self._caches: dict[Any, HeadCache] = {}  # By the target's.
        self._hooks = [
            model.register_forward_pre_hook(self._ask, with_kwargs=True),
            model.register_forward_hook(self._store),
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.allocate(0, None)

    def cache_bytes(self, length: int) -> int:
        return self._pool.cache_bytes(length + HEAD_ROOM) + self._head.pool.cache_bytes(length + HEAD_ROOM)

    def allocate(self, size: int, recorder: Recorder | None) -> None:
        """Take `size` bytes, and forget every cache. The recorder is for the head's steps."""
        pages = size // (self._pool.cache_bytes(PAGE) + self._head.pool.cache_bytes(PAGE))
        self._pool.allocate(self._pool.cache_bytes(pages * PAGE))
        self._head.allocate(self._head.pool.cache_bytes(pages * PAGE), recorder)
        self._caches.clear()

    def cache(self, target_cache: Any, text: Sequence[int], start: int, end: int) -> HeadCache:
        """What goes with a cache of the target's that holds `start` tokens of `text`, with room for `end` states."""
        if (cache := self._caches.get(target_cache)) is None:
            cache = self._caches[target_cache] = HeadCache(self._pool.open(), self._head.pool.open())
        if cache.text is not text:  # It was parked, and the two texts may differ from token `start` on.
            cache.text = text
            cache.rewind(start - 1)
        self._pool.apply_moves()
        self._pool.grow(cache.states, end)
        return cache

    def prepare(self, batch: Sequence[Rows], count: int) -> None:
        """Say where the next pass's states go. It runs `count` rows, padding included."""
        slots = []
        for rows in batch:
            cache = self.cache(rows.cache, rows.text, rows.start, rows.end)
            cache.rewind(rows.start)
            slots += cache.slots(range(rows.start, rows.end))
        self._slots = self._staging.upload({"slots": np.array(slots + [0] * (count - len(slots)), np.int64)})["slots"]

    def keep(self, rows: Rows, path: Sequence[int]) -> None:
        self._pool.keep(self._caches[rows.cache].states, root := rows.root, [root + row for row in path])

    def release(self, target_cache: Any) -> None:
        if cache := self._caches.pop(target_cache, None):
            self._pool.release(cache.states)
            self._head.pool.release(cache.keys)

    @property
    def storage(self) -> Tensor:
        """[slots, width]"""
        ((_, _, pages),) = self._pool.layers
        return pages.flatten(0, 2)

    def _ask(self, model: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return arguments, options | {"output_hidden_states": self._layers}

    def _store(self, model: Any, arguments: Any, output: Any) -> None:
        """A model that had to rerun its text has more rows than the pass, which are the last."""
        storage = self.storage
        states = [output.hidden_states[layer][0, -len(self._slots) :].to(storage) for layer in self._layers]
        storage.index_copy_(0, self._slots, self._encode(torch.cat(states, 1)))
