"""Runs the tuned graph over KV caches that it updates in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from sqs_core.errors import InputError
from sqs_core.model import providers, rewrites
from sqs_core.model.bundle import Bundle
from sqs_core.model.cache import Cache, HostCache, capacity_for
from sqs_core.model.device_cache import Copier, DeviceCache
from sqs_core.model.session import open_session

Logits = NDArray[np.float32]

_HIDDEN = -3e4  # Added to a masked attention score. It fits half precision.


@dataclass(frozen=True)
class Feed:
    """Tokens to append to a cache, and how many of the last of them to return logits for.

    ONNX Runtime has other kernels for a lone row. `repeatable` avoids them, which makes the logits the same, bit for
    bit, however the text is cut into passes or packed with others. A pass of one row then runs as two. In a packed
    pass, only attention sees the extra row. A GPU's kernels vary with every shape, so there nothing is padded.

    `visible` [tokens, cache length + tokens] says which entries each token attends to, itself included, and so fixes
    its position. By default that is all before it.
    """

    cache: Cache
    tokens: Sequence[int]
    scored: int
    repeatable: bool = False
    visible: NDArray[np.bool_] | None = None


class Decoder:
    """A loaded bundle, for one thread. A pass takes up to `slots` chains, or with `masked` or `trees` one tree.

    `masked` is the leanest graph for a draft: every pass has a mask, and a sliding window counts cache entries. With
    `trees`, only a feed with `visible` pays for a mask, and a window counts the entries that a row can see.
    """

    def __init__(
        self,
        bundle: Bundle,
        *,
        provider: str = "auto",
        threads: int | None = None,
        context: int | None = None,
        masked: bool = False,
        trees: bool = False,
        slots: int = 1,
        profile: Path | None = None,
    ) -> None:
        self.manifest = manifest = bundle.manifest
        self.provider = providers.choose(provider, manifest)
        self.context = min(context or manifest.context, manifest.context)
        tuned = manifest.layout == "tuned"
        maskable = tuned and self.provider.takes_masks
        self.trees = trees and maskable and self.provider.is_cpu  # A GPU would pay for an `If` in every layer.
        self.slots = slots if tuned else 1
        self._branched = self.trees or self.slots > 1
        self.masked = masked and maskable and not self._branched
        branches = partial(rewrites.add_branches, slots=self.slots, trees=self.trees)
        mask = partial(rewrites.add_mask, rotate_first=not self.provider.takes_positions)
        rewrite = branches if self._branched else mask if self.masked else None
        self.session = open_session(bundle, self.provider, threads, rewrite, profile)
        self._dtype = np.dtype(np.float16 if manifest.precision in providers.HALF_PRECISIONS else np.float32)
        self._binding = self.session.io_binding()
        on_device = tuned and self.provider.holds_caches
        self._copier = Copier(self.provider, 2 * manifest.layers, self._dtype) if on_device else None
        self._pads = self.provider.is_cpu
        self._bound: list[list[Any]] = [[] for _ in range(self.slots)]
        self._idle = [self.open() for _ in range(self.slots - 1)]
        names = [each.name for each in self.session.get_inputs()]
        self._windows = {name: int(name.removeprefix("mask.")) for name in names if name.startswith("mask.")}
        self._width: int = self.session.get_outputs()[0].shape[-1]

    def cache_bytes(self, length: int) -> int:
        m = self.manifest
        return 2 * m.layers * m.kv_heads * m.head_size * self._dtype.itemsize * capacity_for(length, self.context)

    def open(self) -> Cache:
        shape = 2 * self.manifest.layers, self.manifest.kv_heads, self.manifest.head_size, self._dtype
        return DeviceCache(*shape, self._copier) if self._copier else HostCache(*shape)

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
        if any(feed.visible is not None for feed in feeds):
            if len(feeds) > 1 or not (self.masked or self.trees):
                raise ValueError("a tree needs a pass of its own, on a decoder that takes masks")
            if not feeds[0].cache.length and len(feeds[0].tokens) > 1:
                return [self._run_first_tree(feeds[0])]
        try:
            for feed in feeds:
                self._make_room(feed)
            if self.manifest.layout == "tuned":
                logits = self._run_tuned(feeds)
            else:
                logits = _run_traced(self.session, feeds[0].cache, feeds[0].tokens, feeds[0].scored)
        except Exception as error:  # ONNX Runtime has no type of its own for running out of memory.
            if any(sign in str(error) for sign in ("allocate", "bad_alloc", "out of memory")):
                raise MemoryError(str(error)) from error
            raise
        for feed in feeds:
            feed.cache.length += len(feed.tokens)
        ends = np.cumsum([feed.scored for feed in feeds])
        return np.split(logits[: ends[-1], : self.manifest.vocabulary.size], ends[:-1])

    def _run_first_tree(self, feed: Feed) -> Logits:
        """On an empty cache, attention rotates by slot whatever `positions` says. So the first row goes ahead."""
        assert feed.visible is not None
        first = self.run(feed.cache, feed.tokens[:1], int(feed.scored == len(feed.tokens)))
        rest = self.run(feed.cache, feed.tokens[1:], feed.scored - len(first), visible=feed.visible[1:])
        return np.concatenate([first, rest])

    def _make_room(self, feed: Feed) -> None:
        if (length := feed.cache.length + len(feed.tokens)) > self.context:
            raise InputError(f"{length} tokens do not fit a context of {self.context}")
        if (length := length + self._padding(feed)) > feed.cache.capacity:
            feed.cache.resize(capacity_for(length, self.context))

    def _padding(self, feed: Feed) -> bool:
        lone = len(feed.tokens) == 1 and feed.visible is None
        return self._pads and feed.repeatable and lone and feed.cache.length + 1 < self.context

    def _run_tuned(self, feeds: Sequence[Feed]) -> Logits:
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for slot, feed in enumerate(feeds):
            start = feed.cache.length
            self._bind_cache(slot, feed.cache, len(feed.tokens) + self._padding(feed))
            tokens += feed.tokens
            if feed.visible is None:
                positions += range(start, start + len(feed.tokens))
            else:
                positions += (feed.visible.sum(axis=1) - 1).tolist()
            wanted += range(len(tokens) - feed.scored, len(tokens))
        if len(feeds) == 1 and self._padding(feeds[0]):
            tokens.append(0)
            positions.append(positions[0] + 1)
        wanted = wanted or [0]  # The graph cannot return no rows.
        self._bind(tokens=_longs([tokens]), positions=_longs([positions]), wanted=_longs(wanted))
        if self._branched:
            self._bind_branch(feeds)
        elif self.masked:
            mask = np.zeros((1, 1, len(tokens), feeds[0].cache.length + len(tokens)), self._dtype)
            if feeds[0].visible is not None:
                mask[0, 0, ~feeds[0].visible] = _HIDDEN
            self._bind(mask=mask)

        logits = np.empty((1, len(wanted), self._width), np.float32)
        self._binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self.session.run_with_iobinding(self._binding)
        return logits.reshape(len(wanted), -1)

    def _bind_branch(self, feeds: Sequence[Feed]) -> None:
        """The inputs that `rewrites.add_branches` added."""
        visible = feeds[0].visible
        self._bind(plain=np.array(len(feeds) == 1 and visible is None), tree=np.array(visible is not None))
        for name, window in self._windows.items():
            self._bind(**{name: self._mask(visible, window)})
        if self.slots == 1:
            return
        order: list[int] = []
        attended = 0
        for slot, feed in enumerate(feeds):
            rows = [*range(len(order), len(order) + len(feed.tokens))] * (1 + self._padding(feed))
            self._bind(**{f"rows@{slot}": _longs(rows)})
            order += range(attended, attended + len(feed.tokens))
            attended += len(rows)
        self._bind(order=_longs(order))
        for slot in range(len(feeds), self.slots):
            idle = self._idle[slot - 1]
            if not idle.capacity:
                idle.resize(1)
            if self._bound[slot] is not idle.places:
                self._bind_cache(slot, idle, 1)
                self._bind(**{f"rows@{slot}": _longs([0])})

    def _mask(self, visible: NDArray[np.bool_] | None, window: int) -> NDArray[Any]:
        if visible is None:
            return np.zeros((1, 1, 1, 1), self._dtype)  # It must be bound, but no node reads it.
        if 0 < window < visible.shape[1]:
            seen = visible.cumsum(axis=1, dtype=np.int32)
            visible = visible & (seen > seen[:, -1:] - window)
        return np.where(visible, self._dtype.type(0), self._dtype.type(_HIDDEN))[None, None]

    def _bind_cache(self, slot: int, cache: Cache, rows: int) -> None:
        suffix = f"@{slot}" * self._branched
        if self._bound[slot] is not cache.places:
            self._bound[slot] = cache.places
            for index in range(len(cache.places)):
                name = f"{index // 2}.{('key', 'value')[index % 2]}{suffix}"
                cache.bind(self._binding, index, f"past.{name}", f"present.{name}")
        total = np.array([cache.length + rows], np.int32)
        self._bind(**{f"total{suffix}": total, f"last_index{suffix}": total - 1})

    def _bind(self, **inputs: NDArray[Any]) -> None:
        for name, array in inputs.items():
            self._binding.bind_cpu_input(name, array)


def _longs(values: Sequence[Any]) -> NDArray[np.int64]:
    return np.array(values, np.int64)


def _run_traced(session: ort.InferenceSession, cache: Cache, tokens: Sequence[int], scored: int) -> NDArray[np.float32]:
    """A decoder that optimum traced copies its whole past on every pass, which is why tuned graphs exist."""
    assert isinstance(cache, HostCache)
    start = cache.length
    total = cache.length + len(tokens)
    planes = [f"{index // 2}.{('key', 'value')[index % 2]}" for index in range(len(cache.buffer))]
    inputs = {
        "input_ids": np.array([tokens], np.int64),
        "attention_mask": np.ones((1, total), np.int64),
        "position_ids": np.arange(start, total, dtype=np.int64)[None],
        **{f"past_key_values.{name}": plane[None, :, :start] for name, plane in zip(planes, cache.buffer, strict=True)},
    }
    feeds = {each.name: np.ascontiguousarray(inputs[each.name]) for each in session.get_inputs()}
    logits, *present = session.run(["logits", *(f"present.{name}" for name in planes)], feeds)
    for plane, whole in zip(cache.buffer, present, strict=True):
        plane[:, start:total] = whole[0, :, -len(tokens) :]
    return np.asarray(logits[0, len(tokens) - scored :], np.float32)
