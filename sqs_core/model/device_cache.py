"""KV caches in a GPU's memory. ONNX Runtime has no call that copies part of a tensor, so two small graphs do that."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import TensorProto, helper

from sqs_core.model.cache import Cache
from sqs_core.model.providers import Provider
from sqs_core.model.rewrites import DEVICE_OPSET
from sqs_core.model.session import start_session

_IR_VERSION = 9


def copy_graph(planes: int, dtype: np.dtype[Any], in_place: bool) -> onnx.ModelProto:
    """Each plane `new.N` is the entries `sources` of `old.N`, or `in_place` is `old.N` with those at `targets`."""
    element = helper.np_dtype_to_tensor_dtype(dtype)
    graph = onnx.GraphProto(name="copy")
    graph.input.append(helper.make_tensor_value_info("sources", TensorProto.INT64, [None]))
    if in_place:
        graph.input.append(helper.make_tensor_value_info("targets", TensorProto.INT64, [None] * 4))
    for index in range(planes):
        old, moved, new = (f"{name}.{index}" for name in ("old", "moved", "new"))
        graph.input.append(helper.make_tensor_value_info(old, element, [None] * 4))
        graph.output.append(helper.make_tensor_value_info(new, element, [None] * 4))
        graph.node.append(helper.make_node("Gather", [old, "sources"], [moved if in_place else new], axis=2))
        if in_place:
            graph.node.append(helper.make_node("ScatterElements", [old, "targets", moved], [new], axis=2))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", DEVICE_OPSET)], ir_version=_IR_VERSION)


class Copier:
    """It serves all the caches of one decoder. One run handles every plane."""

    def __init__(self, provider: Provider, planes: int, dtype: np.dtype[Any]) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        self._device = provider.short_name, provider.device
        self._select = start_session(copy_graph(planes, dtype, in_place=False), options, provider)
        self._move = start_session(copy_graph(planes, dtype, in_place=True), options, provider)

    def select(self, planes: Sequence[ort.OrtValue], sources: NDArray[np.int64]) -> list[ort.OrtValue]:
        """New planes on the device."""
        binding = self._select.io_binding()
        binding.bind_cpu_input("sources", sources)
        for index, plane in enumerate(planes):
            binding.bind_ortvalue_input(f"old.{index}", plane)
            binding.bind_output(f"new.{index}", *self._device)
        self._select.run_with_iobinding(binding)
        binding.clear_binding_inputs()  # The outputs keep the binding alive, and it would keep the old planes.
        return list(binding.get_outputs())

    def move(self, planes: Sequence[ort.OrtValue], sources: NDArray[np.int64], targets: NDArray[np.int64]) -> None:
        """`targets` is [1, kv heads, sources, head size]. All sources are read before any target is written."""
        binding = self._move.io_binding()
        binding.bind_cpu_input("sources", sources)
        binding.bind_cpu_input("targets", targets)
        for index, plane in enumerate(planes):
            binding.bind_ortvalue_input(f"old.{index}", plane)
            binding.bind_ortvalue_output(f"new.{index}", plane)
        self._move.run_with_iobinding(binding)


class DeviceCache(Cache):
    """Its entries never pass through the host."""

    def __init__(self, planes: int, heads: int, head_size: int, dtype: np.dtype[Any], copier: Copier) -> None:
        super().__init__(planes, heads, head_size, dtype)
        self._copier = copier

    def resize(self, capacity: int) -> None:
        planes = self.places
        if not self.length:
            zeros = np.zeros((1, self._heads, 1, self._head_size), self._dtype)
            planes = [ort.OrtValue.ortvalue_from_numpy(zeros)] * self._planes
        sources = np.arange(capacity, dtype=np.int64)
        sources[self.length :] = 0  # A kernel may read a whole tile, so the spare entries must be finite.
        self.places = self._copier.select(planes, sources) if capacity else []
        self.capacity = capacity

    def bind(self, binding: ort.IOBinding, plane: int, past: str, present: str) -> None:
        binding.bind_ortvalue_input(past, self.places[plane])
        binding.bind_ortvalue_output(present, self.places[plane])

    def _gather(self, start: int, slots: Sequence[int]) -> None:
        targets = np.arange(start, self.length, dtype=np.int64)[:, None]
        self._copier.move(
            self.places, np.array(slots, np.int64), np.tile(targets, (1, self._heads, 1, self._head_size))
        )
