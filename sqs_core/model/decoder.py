"""Runs a bundle's graph over a KV cache that is updated in place."""

from collections.abc import Sequence

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from sqs_core.errors import InputError
from sqs_core.model.bundle import Bundle
from sqs_core.model.session import open_session

_FIRST_CAPACITY = 128
_HIDDEN = -3e4  # Added to a masked attention score. It fits half precision.


def capacity_for(length: int, context: int) -> int:
    """How many tokens a cache has room for once it holds `length`: a power of two, but no more than `context`."""
    return min(context, max(_FIRST_CAPACITY, 1 << (length - 1).bit_length()))


class Cache:
    """The keys and values of one text. To roll back, lower `length`."""

    def __init__(self, buffer: NDArray[np.floating], binding: ort.IOBinding) -> None:
        self.length = 0
        self.buffer = buffer  # [2 * layers, kv heads, capacity, head size]
        self.binding = binding

    def keep(self, start: int, slots: Sequence[int]) -> None:
        """Keep the first `start` entries, followed by those now at `slots`."""
        self.length = start + len(slots)
        if list(slots) != list(range(start, self.length)):
            self.buffer[:, :, start : self.length] = self.buffer[:, :, slots]

    def free(self) -> None:
        self.length, self.buffer = 0, self.buffer[:, :, :0].copy()

    def grow(self, capacity: int) -> None:
        planes, heads, _, head_size = self.buffer.shape
        grown = np.zeros((planes, heads, capacity, head_size), self.buffer.dtype)
        grown[:, :, : self.length] = self.buffer[:, :, : self.length]
        self.buffer = grown
        for index, plane in enumerate(grown):
            # One buffer is both past and present, so a pass copies nothing.
            place = ("cpu", 0, grown.dtype.type, (1, *plane.shape), plane.ctypes.data)
            name = f"{index // 2}.{('key', 'value')[index % 2]}"
            self.binding.bind_input(f"past.{name}", *place)
            self.binding.bind_output(f"present.{name}", *place)


class Decoder:
    """A loaded bundle. With `masked`, it can also run a tree of tokens."""

    def __init__(
        self, bundle: Bundle, *, threads: int | None = None, context: int | None = None, masked: bool = False
    ) -> None:
        self.manifest = manifest = bundle.manifest
        self.context = min(context or manifest.context, manifest.context)
        self.masked = masked
        self._session = open_session(bundle, threads, masked=masked)
        self._width: int = self._session.get_outputs()[0].shape[-1]
        self._dtype = np.dtype(np.float32 if manifest.precision in ("int8", "fp32") else np.float16)

    def cache_bytes(self, length: int) -> int:
        m = self.manifest
        return 2 * m.layers * m.kv_heads * m.head_size * self._dtype.itemsize * capacity_for(length, self.context)

    def open(self) -> Cache:
        m = self.manifest
        return Cache(np.zeros((2 * m.layers, m.kv_heads, 0, m.head_size), self._dtype), self._session.io_binding())

    def run(
        self,
        cache: Cache,
        tokens: Sequence[int],
        scored: int,
        *,
        repeatable: bool = False,
        visible: NDArray[np.bool_] | None = None,
    ) -> NDArray[np.float32]:
        """Append `tokens` to the cache, and return the logits [scored, vocabulary] after the last `scored` of them.

        `visible` [tokens, cache length + tokens] says which entries each token attends to, itself included, and so
        fixes its position. By default that is all before it.

        ONNX Runtime has other kernels for a lone row. `repeatable` pads one row to two, which makes the logits the
        same, bit for bit, however the text is cut into passes.
        """
        start, count = cache.length, len(tokens)
        if start + count > self.context:
            raise InputError(f"{start + count} tokens do not fit a context of {self.context}")
        if repeatable and count == 1 and visible is None and start + 2 <= self.context:
            tokens = [*tokens, *tokens]
        total = start + len(tokens)
        if total > cache.buffer.shape[2]:
            cache.grow(capacity_for(total, self.context))

        positions = np.arange(start, total) if visible is None else visible.sum(axis=1) - 1
        wanted = np.arange(count - max(scored, 1), count)  # The graph cannot return no rows.
        feeds = {
            "tokens": np.array([tokens], np.int64),
            "positions": positions.astype(np.int64)[None],
            "wanted": wanted.astype(np.int64),
            "last_index": np.array([total - 1], np.int32),
            "total": np.array([total], np.int32),
        }
        if self.masked:
            feeds["mask"] = mask = np.zeros((1, 1, len(tokens), total), self._dtype)
            if visible is not None:
                mask[0, 0, ~visible] = _HIDDEN
        for name, array in feeds.items():
            cache.binding.bind_cpu_input(name, array)
        logits = np.empty((1, len(wanted), self._width), np.float32)
        cache.binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self._session.run_with_iobinding(cache.binding)
        cache.length = start + count
        return logits[0, :scored, : self.manifest.vocabulary.size]
