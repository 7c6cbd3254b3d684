"""One pool of pages for the keys and values of every request.

Layers with the same window are dealt into groups of one size, and a page holds PAGE tokens for one group. So any page
fits any group, and a group with a window needs only a short ring of them.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sqs_core.wire.messages import MAX_ROUND

PAGE = 128  # Tokens.
BLANK = 0  # The page that padding reads, which is never written.
SCRATCH = 1  # The page that padding writes, which is never read.
_RESERVED = 2


@dataclass(frozen=True)
class KvLayout:
    """What one call of attention stores for a token."""

    window: int  # How many tokens a row sees, itself included. 0 is all.
    heads: int
    width: int  # Of a key and a value together.
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class WindowKind:
    """The layers that share a window."""

    window: int
    groups: int
    ring: int  # A group's pages are reused after this many.


@dataclass(eq=False)
class BlockTable:
    """One request's cache."""

    pages: list[NDArray[np.int64]]  # For each kind, [groups, pages so far].
    written: int = 0  # The greatest length that it has had.


class Pool:
    def __init__(self, layers: Sequence[KvLayout], chunk: int) -> None:
        """No pass gives a request more than `chunk` rows of prefill. The pool is empty until `allocate`."""
        ((heads, width, self._dtype),) = {(layer.heads, layer.width, layer.dtype) for layer in layers}
        self._page_shape = PAGE, heads, width
        counts = Counter(layer.window for layer in layers)
        size = min(counts.values())
        self.kinds = [WindowKind(window, -(-count // size), _ring(window, chunk)) for window, count in counts.items()]
        self._places: list[tuple[int, int, torch.device, int]] = []  # Kind, group, device, and plane on that device.
        self._planes = Counter[torch.device]()
        for index, layer in enumerate(layers):
            kind = list(counts).index(layer.window)
            group = sum(other.window == layer.window for other in layers[:index]) % self.kinds[kind].groups
            plane = sum(place[:3] == (kind, group, layer.device) for place in self._places)
            self._places.append((kind, group, layer.device, plane))
            self._planes[layer.device] = max(self._planes[layer.device], plane + 1)
        self.page_bytes = self._planes.total() * PAGE * heads * width * self._dtype.itemsize
        self.layers: list[tuple[int, int, Tensor]] = []  # Kind, group, and storage [pages, PAGE, heads, width].
        self._memory: dict[torch.device, Tensor] = {}  # [planes, pages, PAGE, heads, width]
        self._free: list[int] = []
        self._moves: dict[int, int] = {}  # To and from, each as page × PAGE + place in the page.

    def allocate(self, size: int) -> None:
        """Take `size` bytes, and forget every cache."""
        pages = _RESERVED + size // self.page_bytes
        self._memory = {
            device: _zeros((planes, pages, *self._page_shape), self._dtype, device)
            for device, planes in self._planes.items()
        }
        self.layers = [(kind, group, self._memory[device][plane]) for kind, group, device, plane in self._places]
        self._free = list(reversed(range(_RESERVED, pages)))
        self._moves = {}

    def cache_bytes(self, length: int) -> int:
        pages = -(-length // PAGE)
        return self.page_bytes * sum([kind.groups * min(pages, kind.ring) for kind in self.kinds])

    def open(self) -> BlockTable:
        return BlockTable([np.zeros((kind.groups, 0), np.int64) for kind in self.kinds])

    def grow(self, cache: BlockTable, length: int) -> None:
        if length <= cache.written:
            return
        for index, kind in enumerate(self.kinds):
            if count := kind.groups * (min(-(-length // PAGE), kind.ring) - cache.pages[index].shape[1]):
                if count > len(self._free):
                    raise MemoryError("the KV pool is full")
                taken = np.array([self._free.pop() for _ in range(count)]).reshape(kind.groups, -1)
                cache.pages[index] = np.concatenate([cache.pages[index], taken], axis=1)
        cache.written = length

    def release(self, cache: BlockTable) -> None:
        """Pages are cleared, since a mask does not hide a NaN that another request left there."""
        pages = np.concatenate([table.ravel() for table in cache.pages])
        own = set(pages.tolist())
        self._moves = {new: old for new, old in self._moves.items() if old // PAGE not in own}
        for device, memory in self._memory.items():
            memory.index_fill_(1, torch.from_numpy(pages).to(device), 0)
        self._free += pages[::-1].tolist()
        cache.pages = self.open().pages
        cache.written = 0

    def can_rewind(self, cache: BlockTable, length: int) -> bool:
        """Whether every ring still has the window that ends at `length`."""
        return all(max(0, length - kind.window) >= cache.written - kind.ring * PAGE for kind in self.kinds)

    def copy(self, source: BlockTable, target: BlockTable, length: int) -> None:
        """Give an empty cache the first `length` tokens of another, none of whose rings may have come round."""
        self.apply_moves()
        self.grow(target, length)
        pairs = [np.stack([old[:, : new.shape[1]], new]) for old, new in zip(source.pages, target.pages, strict=True)]
        pages = torch.from_numpy(np.concatenate([pair.reshape(2, -1) for pair in pairs], axis=1))
        for device, memory in self._memory.items():
            sources, targets = pages.to(device).unbind(0)
            memory.index_copy_(1, targets, memory.index_select(1, sources))

    def keep(self, cache: BlockTable, start: int, slots: Iterable[int]) -> None:
        """Move the entries at rising `slots` to `start` and on. It waits for `apply_moves`, which does all at once."""
        for target, source in enumerate(slots, start):
            if source != target:
                for kind, table in zip(self.kinds, cache.pages, strict=True):
                    for group in range(kind.groups):
                        old = table.item(group, source // PAGE % kind.ring) * PAGE + source % PAGE
                        new = table.item(group, target // PAGE % kind.ring) * PAGE + target % PAGE
                        self._moves[new] = self._moves.get(old, old)

    def apply_moves(self) -> None:
        if self._moves:
            moves = torch.from_numpy(np.array([*self._moves.items()]))
            copies = []
            for device, memory in self._memory.items():
                targets, sources = moves.to(device, non_blocking=True).unbind(1)
                copies.append((entries := memory.flatten(1, 2), targets, entries.index_select(1, sources)))
            for entries, targets, moved in copies:  # Memory cannot run out here, and a move made twice would be wrong.
                entries.index_copy_(1, targets, moved)
            self._moves = {}


def _ring(window: int, chunk: int) -> int:
    """A pass writes all its rows before any of them reads its window, and neither end need be at a page's edge."""
    return -(-(window + chunk + MAX_ROUND) // PAGE) + 1 if window else sys.maxsize // PAGE


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # numpy's zeros take no memory until they are written, and torch's take it all at once.
    return torch.from_numpy(np.zeros((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)).view(dtype)
