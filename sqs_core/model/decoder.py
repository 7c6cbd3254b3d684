"""Runs the tuned graph over KV caches that it updates in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sqs_core.errors import InputError
from sqs_core.model import providers, rewrites
from sqs_core.model.bundle import Bundle
from sqs_core.model.cache import Cache, DeviceCache, HostCache, Place, capacity_for
from sqs_core.model.session import open_session
from sqs_core.model.traced import run_traced

Logits = NDArray[np.float32]

_HIDDEN = -3e4  # Added to a masked attention score. It fits half precision.


@dataclass(frozen=True)
class Feed:
    """Tokens to append to a cache, and how many of the last of them to return logits for.

    ONNX Runtime has other kernels for a lone row. `repeatable` pads one row to two, which makes the logits the same,
    bit for bit, however the text is cut into passes or packed with others.

    `visible` [tokens, cache length + tokens] says which entries each token attends to, itself included, and so fixes
    its position. By default that is all before it.
    """

    cache: Cache
    tokens: Sequence[int]
    scored: int
    repeatable: bool = False
    visible: NDArray[np.bool_] | None = None


class Decoder:
    """A loaded bundle, for one thread. It takes up to `slots` feeds a pass, or with `masked` one that may be a tree."""

    def __init__(
        self,
        bundle: Bundle,
        *,
        provider: str = "auto",
        threads: int | None = None,
        context: int | None = None,
        masked: bool = False,
        slots: int = 1,
        profile: Path | None = None,
    ) -> None:
        self.manifest = manifest = bundle.manifest
        self.provider = providers.choose(provider, manifest)
        self.context = min(context or manifest.context, manifest.context)
        tuned = manifest.layout == "tuned"
        self.masked = masked and tuned and self.provider.short_name == "cpu"  # No other provider takes a mask.
        self.slots = slots if tuned else 1
        rewrite = partial(rewrites.pack, slots=slots) if self.slots > 1 else rewrites.add_mask if self.masked else None
        self.session = open_session(bundle, self.provider, threads, rewrite, profile)
        self._dtype = np.dtype(np.float16 if manifest.precision in providers.HALF_PRECISIONS else np.float32)
        self._binding = self.session.io_binding()
        self._bound: list[list[Place]] = [[] for _ in range(self.slots)]
        self._idle = [self.open() for _ in range(self.slots - 1)]
        self._width: int = self.session.get_outputs()[0].shape[-1]

    def cache_bytes(self, length: int) -> int:
        m = self.manifest
        return 2 * m.layers * m.kv_heads * m.head_size * self._dtype.itemsize * capacity_for(length, self.context)

    def open(self) -> Cache:
        shape = 2 * self.manifest.layers, self.manifest.kv_heads, self.manifest.head_size, self._dtype
        on_cuda = self.provider.short_name == "cuda" and self.manifest.layout == "tuned"
        return DeviceCache(*shape, ("cuda", self.provider.device)) if on_cuda else HostCache(*shape)

    def run(
        self,
        cache: Cache,
        tokens: Sequence[int],
        scored: int,
        *,
        repeatable: bool = False,
        visible: NDArray[np.bool_] | None = None,
    ) -> Logits:
        """Run one feed, and return its logits [scored, vocabulary]."""
        return self.run_packed([Feed(cache, tokens, scored, repeatable, visible)])[0]

    def run_packed(self, feeds: Sequence[Feed]) -> list[Logits]:
        try:
            for feed in feeds:
                self._make_room(feed)
            if self.manifest.layout == "tuned":
                logits = self._run_tuned(feeds)
            else:
                logits = run_traced(self.session, feeds[0].cache, feeds[0].tokens, feeds[0].scored)
        except Exception as error:  # ONNX Runtime has no type of its own for running out of memory.
            if any(sign in str(error) for sign in ("allocate", "bad_alloc", "out of memory")):
                raise MemoryError(str(error)) from error
            raise
        for feed in feeds:
            feed.cache.length += len(feed.tokens)
        ends = np.cumsum([feed.scored for feed in feeds])
        return np.split(logits[: ends[-1], : self.manifest.vocabulary.size], ends[:-1])

    def _make_room(self, feed: Feed) -> None:
        if (length := feed.cache.length + len(feed.tokens)) > self.context:
            raise InputError(f"{length} tokens do not fit a context of {self.context}")
        if (length := length + self._padding(feed)) > feed.cache.capacity:
            feed.cache.resize(capacity_for(length, self.context))

    def _padding(self, feed: Feed) -> bool:
        return (
            feed.repeatable and len(feed.tokens) == 1 and feed.visible is None and feed.cache.length + 1 < self.context
        )

    def _run_tuned(self, feeds: Sequence[Feed]) -> Logits:
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        inputs: dict[str, NDArray[Any]] = {}
        for slot, feed in enumerate(feeds):
            first, start, rows = len(tokens), feed.cache.length, len(feed.tokens) + self._padding(feed)
            tokens += [*feed.tokens, 0][:rows]
            positions += range(start, start + rows) if feed.visible is None else (feed.visible.sum(axis=1) - 1).tolist()
            wanted += range(first + len(feed.tokens) - feed.scored, first + len(feed.tokens))
            inputs |= self._slot(slot, feed.cache, first, rows)
        for slot in range(len(feeds), self.slots):
            if not (idle := self._idle[slot - 1]).capacity:
                idle.resize(1)
            inputs |= self._slot(slot, idle, 0, 1)
        wanted = wanted or [0]  # The graph cannot return no rows.
        inputs |= {"tokens": _longs([tokens]), "positions": _longs([positions]), "wanted": _longs(wanted)}
        if self.slots > 1:
            inputs["rows"] = _longs([len(tokens)])
        if self.masked:
            inputs["mask"] = mask = np.zeros((1, 1, len(tokens), feeds[0].cache.length + len(tokens)), self._dtype)
            if feeds[0].visible is not None:
                mask[0, 0, ~feeds[0].visible] = _HIDDEN

        for name, array in inputs.items():
            self._binding.bind_cpu_input(name, array)
        logits = np.empty((1, len(wanted), self._width), np.float32)
        self._binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self.session.run_with_iobinding(self._binding)
        return logits.reshape(len(wanted), -1)

    def _slot(self, slot: int, cache: Cache, first: int, rows: int) -> dict[str, NDArray[Any]]:
        """Bind a cache to a slot, and return the slot's other inputs."""
        suffix = f"@{slot}" * (self.slots > 1)
        if self._bound[slot] is not cache.places:
            self._bound[slot] = cache.places
            for index, place in enumerate(cache.places):
                name = f"{index // 2}.{('key', 'value')[index % 2]}{suffix}"
                self._binding.bind_input(f"past.{name}", *place)
                self._binding.bind_output(f"present.{name}", *place)
        total = np.array([cache.length + rows], np.int32)
        span = {f"first{suffix}": _longs([first]), f"stop{suffix}": _longs([first + rows])} if suffix else {}
        return {f"total{suffix}": total, f"last_index{suffix}": total - 1, **span}


def _longs(values: Sequence[Any]) -> NDArray[np.int64]:
    return np.array(values, np.int64)
