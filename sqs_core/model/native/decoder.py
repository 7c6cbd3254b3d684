"""Packs a bundle's weights for the C kernels, and runs passes on them."""

import ctypes
import mmap
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sqs_core.errors import InputError
from sqs_core.model.bundle import Bundle, Manifest
from sqs_core.model.cache import Cache, HostCache, capacity_for
from sqs_core.model.native import library
from sqs_core.model.native.weights import Int8Layer, Int8Linear, Int8Weights, read_weights
from sqs_core.model.shortlist import SHORTLIST, Shortlist

_LAYER_BITS = 5
_OUTPUT_BITS = 2
# In units of the weights' root mean square: about the step with the least squared error on a normal distribution.
_STEPS = {2: 0.996, 5: 0.188, 8: 0.0}
_PANEL = 32  # A multiple of the kernels' panel on every processor.
_MAX_ROWS = 32  # In one call of the kernels.


class NativeCache(HostCache):
    """bfloat16, in the order of attention.h, where the keys of `_PANEL` slots lie together."""

    def __init__(self, manifest: Manifest, kernels: ctypes.CDLL) -> None:
        super().__init__(2 * manifest.layers, manifest.kv_heads, manifest.head_size, np.dtype(np.uint16))
        self.kernels = kernels
        self.struct = library.CacheStruct()

    def resize(self, capacity: int) -> None:
        length = self.length
        self.length = _whole_panels(length)
        try:
            super().resize(_whole_panels(capacity))
        finally:
            self.length = length
        layers = self._planes // 2
        self.struct = library.CacheStruct(self.buffer.ctypes.data, layers, self._heads, self.capacity, self._head_size)

    def _gather(self, start: int, slots: Sequence[int]) -> None:
        if min(start, *slots) < 0 or max(self.length - 1, *slots) >= self.capacity:
            raise IndexError(f"a slot lies outside a cache of {self.capacity}")
        sources = np.array(slots, np.int32)
        self.kernels.gather(self.struct, start, sources.ctypes.data, len(sources))


class NativeDecoder:
    """A `HintDecoder`. It raises `NoKernelsError` where the model or the machine does not suit the kernels.

    The layers' weights are rounded to 5 `bits`, or with 8 are the bundle's own. Whatever the cuts and the threads, a
    chain gives the same results.
    """

    masked = True

    def __init__(self, bundle: Bundle, threads: int = 1, context: int | None = None, bits: int = _LAYER_BITS) -> None:
        weights = read_weights(bundle)
        self.manifest = manifest = bundle.manifest
        self.context = min(context or manifest.context, manifest.context)
        self.description = f"native kernels, {bits}-bit layers, {threads} thread{'s' * (threads > 1)}"
        self._kernels = library.load_library()
        self._embedding = weights.embedding
        self._arrays: list[NDArray[Any]] = []  # All that the structs point to.
        self._team = library.TeamStruct(threads=threads)
        self._pool = ThreadPoolExecutor(threads, "draft-kernels")

        output = _padded(weights.output)
        linears = [each for layer in weights.layers for each in (layer.qkv, layer.out, layer.up, layer.down)]
        packed_bits = bits * sum(each.levels.size for each in linears) + _OUTPUT_BITS * output.levels.size
        self._unused = _allocate(packed_bits // 8)
        layers = (library.LayerStruct * manifest.layers)(*(self._layer(layer, bits) for layer in weights.layers))
        self._output = self._output_layer(weights, output)
        widest_input = max(len(each.levels) for each in linears)
        widest_output = max(len(each.scales) for each in (*linears, output))
        self._model = library.ModelStruct(
            layers=layers,
            team=ctypes.pointer(self._team),
            quantised=library.QuantisedStruct(self._scratch(widest_input), self._scratch(1), self._scratch(1)),
            wide=self._scratch(widest_output),
            narrow=self._scratch(widest_input),
            heads=weights.heads,
            epsilon=weights.epsilon,
        )

    def cache_bytes(self, length: int) -> int:
        m = self.manifest
        return 2 * m.layers * m.kv_heads * m.head_size * 2 * _whole_panels(capacity_for(length, self.context))

    def open(self) -> NativeCache:
        return NativeCache(self.manifest, self._kernels)

    def run(
        self, cache: Cache, tokens: Sequence[int], scored: int, *, visible: NDArray[np.bool_] | None = None
    ) -> Shortlist:
        # The kernels check nothing, so every size is checked here.
        total = cache.length + len(tokens)
        if total > self.context:
            raise InputError(f"{total} tokens do not fit a context of {self.context}")
        if not isinstance(cache, NativeCache) or cache.kernels is not self._kernels:
            raise ValueError("the cache is another decoder's")
        if not 0 <= cache.length <= cache.capacity:
            raise ValueError(f"a cache of {cache.capacity} cannot hold {cache.length} tokens")
        if not 0 <= scored <= len(tokens) or (visible is not None and visible.shape != (len(tokens), total)):
            raise ValueError(f"`scored` or `visible` does not suit {len(tokens)} tokens after {cache.length}")
        if total > cache.capacity:
            cache.resize(capacity_for(total, self.context))
        stream = self._embedding[list(tokens)].astype(np.float32)
        with self._assisted():
            for first in range(0, len(tokens), _MAX_ROWS):
                rows = slice(first, first + _MAX_ROWS)
                self._forward(cache, stream[rows], None if visible is None else visible[rows])
            return self._shortlist(stream[len(tokens) - scored :])

    def _forward(self, cache: NativeCache, stream: NDArray[np.float32], visible: NDArray[np.bool_] | None) -> None:
        rows = len(stream)
        total = cache.length + rows
        if visible is not None:
            visible = np.ascontiguousarray(visible[:, :total], np.bool_)
        mask = None if visible is None else visible.ctypes.data
        scratch = np.empty((rows * (self._model.heads + 1), _whole_panels(total)), np.float32)
        self._kernels.forward(self._model, cache.struct, stream.ctypes.data, rows, total, mask, scratch.ctypes.data)
        cache.length = total

    def _shortlist(self, stream: NDArray[np.float32]) -> Shortlist:
        count = min(SHORTLIST, self._output.vocabulary)
        ids = np.empty((len(stream), count), np.int64)
        logits = np.empty((len(stream), count), np.float32)
        for first in range(0, len(stream), _MAX_ROWS):
            rows = stream[first : first + _MAX_ROWS]
            results = ids[first:].ctypes.data, logits[first:].ctypes.data
            self._kernels.shortlist(self._model, self._output, rows.ctypes.data, len(rows), count, *results)
        return Shortlist(ids, logits)

    @contextmanager
    def _assisted(self) -> Iterator[None]:
        """The other threads spin during a pass, and sleep between passes."""
        self._team.open = 1
        try:
            for _ in range(self._team.threads - 1):
                self._pool.submit(self._kernels.assist, self._team)
            yield
        finally:
            self._team.open = 0

    def _layer(self, layer: Int8Layer, bits: int) -> library.LayerStruct:
        linears = (self._pack(each, bits) for each in (layer.qkv, layer.out, layer.up, layer.down))
        gains = layer.attention_gain, layer.mlp_gain, layer.query_gain, layer.key_gain, layer.out_gain, layer.down_gain
        addresses = map(self._address, (*gains, layer.cos, layer.sin))
        return library.LayerStruct(*linears, *addresses, layer.scale, layer.window, layer.gelu)

    def _output_layer(self, weights: Int8Weights, output: Int8Linear) -> library.OutputStruct:
        padding = len(output.scales) - weights.amounts.shape[1]
        return library.OutputStruct(
            rough=self._pack(output, _OUTPUT_BITS),
            levels=self._address(output.levels.T),
            scales=self._address(output.scales),
            directions=self._address(weights.directions.T),
            amounts=self._address(np.pad(weights.amounts, ((0, 0), (0, padding)))),
            rank=len(weights.amounts),
            vocabulary=min(self.manifest.vocabulary.size, len(weights.output.scales)),
        )

    def _pack(self, linear: Int8Linear, bits: int) -> library.LinearStruct:
        """Weights lie in the order in which a pass reads them, so prefetching runs on into the next layer."""
        packed, self._unused = np.split(self._unused, [linear.levels.size * bits // 8])
        addresses = map(self._address, (packed, linear.scales.copy(), linear.bias))
        struct = library.LinearStruct(*addresses, *linear.levels.shape, bits)
        self._kernels.pack(struct, linear.levels.ctypes.data, _STEPS[bits])
        return struct

    def _scratch(self, width: int) -> int | None:
        return self._address(_allocate(_MAX_ROWS * width * 4, huge=False))

    def _address(self, array: NDArray[Any] | None) -> int | None:
        if array is None:
            return None
        self._arrays.append(np.ascontiguousarray(array))
        return self._arrays[-1].ctypes.data


def _whole_panels(count: int) -> int:
    return -(-count // _PANEL) * _PANEL


def _padded(linear: Int8Linear) -> Int8Linear:
    if not (padding := -len(linear.scales) % _PANEL):
        return linear
    return Int8Linear(np.pad(linear.levels, ((0, 0), (0, padding))), np.pad(linear.scales, (0, padding)))


def _allocate(size: int, huge: bool = True) -> NDArray[np.uint8]:
    """Zeros that start on a page. Huge pages make reading them faster by a fifth."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if huge and sys.platform == "linux":
        with suppress(OSError):  # The kernel may be built without them.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
