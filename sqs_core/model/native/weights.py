"""Reads a model's weights back out of an int8 bundle's graph, where the model has Llama's shape."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from sqs_core.checkpoint.weights import Array
from sqs_core.model.bundle import Bundle, Manifest
from sqs_core.model.graph_check import check_graph

_Expectation = tuple[NDArray[Any] | None, type, tuple[int, ...]]

_ROTATION_BLOCK = 64
_HEAD_MULTIPLE = 32  # Half a head must fill whole vectors.


class NoKernelsError(Exception):
    """Why the native pass cannot be used."""


@dataclass(frozen=True)
class Int8Linear:
    levels: NDArray[np.int8]  # [inputs, outputs]
    scales: Array  # [outputs]
    bias: Array | None = None


@dataclass(frozen=True)
class Int8Layer:
    qkv: Int8Linear
    out: Int8Linear
    up: Int8Linear
    down: Int8Linear
    attention_gain: Array
    mlp_gain: Array
    query_gain: Array | None
    key_gain: Array | None
    out_gain: Array | None
    down_gain: Array | None
    cos: Array | None  # [positions, head size / 2]
    sin: Array | None
    scale: float
    window: int
    gelu: bool


@dataclass(frozen=True)
class Int8Weights:
    """The logits of a normed row x are output(rotate(x)) + x @ directions @ amounts."""

    embedding: NDArray[np.float16]  # [tokens, width]
    layers: list[Int8Layer]
    heads: int
    epsilon: float
    output: Int8Linear
    directions: Array  # [width, a few]
    amounts: Array  # [a few, tokens]


def read_weights(bundle: Bundle) -> Int8Weights:
    """The large arrays are views of the bundle's file."""
    manifest = bundle.manifest
    if (manifest.layout, manifest.precision) != ("tuned", "int8"):
        raise NoKernelsError(
            f"the bundle is a {manifest.layout} graph in {manifest.precision}, not a tuned one in int8"
        )
    if manifest.head_size % _HEAD_MULTIPLE:
        raise NoKernelsError(f"the model's head size is not a multiple of {_HEAD_MULTIPLE}")
    weights = _GraphReader(bundle).read()
    for array, dtype, shape in _expected(weights, manifest):
        if array is not None and (array.dtype != dtype or array.shape != shape):
            raise NoKernelsError("the graph's tensors do not have the sizes and types of Llama's shape")
    return weights


def _expected(weights: Int8Weights, manifest: Manifest) -> Iterator[_Expectation]:
    """Each array with the type and shape that the kernels take on trust."""

    def linear(layer: Int8Linear, inputs: int, outputs: int) -> Iterator[_Expectation]:
        yield layer.levels, np.int8, (inputs, outputs)
        yield layer.scales, np.float32, (outputs,)
        yield layer.bias, np.float32, (outputs,)

    tokens, width = weights.embedding.shape
    size = manifest.head_size
    for layer in weights.layers:
        inner = len(layer.down.levels)
        yield from linear(layer.qkv, width, (weights.heads + 2 * manifest.kv_heads) * size)
        yield from linear(layer.out, weights.heads * size, width)
        yield from linear(layer.up, width, 2 * inner)
        yield from linear(layer.down, inner, width)
        for gain in (layer.attention_gain, layer.mlp_gain, layer.out_gain, layer.down_gain):
            yield gain, np.float32, (width,)
        yield from ((gain, np.float32, (size,)) for gain in (layer.query_gain, layer.key_gain))
        yield from ((table, np.float32, (manifest.context, size // 2)) for table in (layer.cos, layer.sin))
    yield from linear(weights.output, width, tokens)
    yield weights.directions, np.float32, (width, len(weights.amounts))
    yield weights.amounts, np.float32, (len(weights.amounts), tokens)


class _GraphReader:
    """Takes the nodes in the order that `export.graph` writes them. Any other node is a refusal."""

    def __init__(self, bundle: Bundle) -> None:
        graph = onnx.load(bundle.checked("graph"), load_external_data=False).graph
        check_graph(bundle, graph)
        self._manifest = bundle.manifest
        self._nodes: deque[onnx.NodeProto] = deque(graph.node)
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._file = np.memmap(bundle.checked("weights"), mode="r").view(np.ndarray)

    def read(self) -> Int8Weights:
        embedding = self._constant(self._take("Gather", "Cast"), 0)
        attention = next(node for node in self._nodes if node.op_type == "GroupQueryAttention")
        layers = [self._layer(first=not index) for index in range(self._manifest.layers)]
        self._take("Add", "Gather")
        norm = self._take("SimplifiedLayerNormalization")  # Its gain is folded into the output layer.
        directions = self._constant(self._take("MatMul"), 1)
        amounts = self._constant(self._take("MatMul"), 1)
        output = self._linear()
        self._take("Add", "Cast")
        if self._nodes or output.bias is not None:
            raise self._other_shape()
        heads = _attribute(attention, "num_heads")
        return Int8Weights(embedding, layers, heads, _attribute(norm, "epsilon"), output, directions, amounts)

    def _layer(self, first: bool) -> Int8Layer:
        attention_gain = self._constant(self._take("Skip" * (not first) + "SimplifiedLayerNormalization"), -1)
        qkv = self._linear()
        query_gain = key_gain = None
        if self._nodes[0].op_type == "Reshape":
            self._take("Reshape", "Split")
            query_gain = self._constant(self._take("SimplifiedLayerNormalization"), 1)
            key_gain = self._constant(self._take("SimplifiedLayerNormalization", "Concat", "Reshape"), 1)
        attention = self._take("GroupQueryAttention")
        cos = sin = None
        if _attribute(attention, "do_rotary"):
            cos, sin = (self._constant(attention, index)[: self._manifest.context] for index in (7, 8))
        out = self._linear(rotates=False)
        out_gain = self._output_gain()
        mlp_gain = self._constant(self._take("SkipSimplifiedLayerNormalization"), -1)
        up = self._linear()
        self._take("Split")
        gelu = self._nodes[0].op_type == "FastGelu"
        self._take("FastGelu" if gelu else "QuickGelu", "Mul")
        down = self._linear()
        gains = attention_gain, mlp_gain, query_gain, key_gain, out_gain, self._output_gain()
        scale = _attribute(attention, "scale")
        window = _attribute(attention, "local_window_size")
        return Int8Layer(qkv, out, up, down, *gains, cos, sin, scale, window, gelu)

    def _output_gain(self) -> Array | None:
        """Gemma norms a block's output before it joins the stream."""
        normed = self._nodes[0].op_type == "SimplifiedLayerNormalization"
        return self._constant(self._take("SimplifiedLayerNormalization"), 1) if normed else None

    def _linear(self, rotates: bool = True) -> Int8Linear:
        if rotates:
            self._take("Reshape", "MatMul", "Reshape")
        self._take("Abs", "ReduceMax", "Div", "QuantizeLinear")
        product = self._take("MatMulIntegerToFloat")
        levels = self._constant(product, 1)
        if len(levels) % _ROTATION_BLOCK:
            raise NoKernelsError(f"the model's layers are not a multiple of {_ROTATION_BLOCK} wide")
        biased = self._nodes[0].op_type == "Add" and self._nodes[0].input[1] in self._tensors
        bias = self._constant(self._take("Add"), 1) if biased else None
        # The graph's scales include the 1/127 of its activations.
        return Int8Linear(levels, self._constant(product, 3) * np.float32(127), bias)

    def _take(self, *ops: str) -> onnx.NodeProto:
        """Consume a node of each type, and return the first."""
        nodes = [self._nodes.popleft() for _ in ops if self._nodes]
        if tuple(node.op_type for node in nodes) != ops:
            raise self._other_shape()
        return nodes[0]

    def _constant(self, node: onnx.NodeProto, index: int) -> NDArray[Any]:
        tensor = self._tensors[node.input[index]]
        if not tensor.external_data:
            return numpy_helper.to_array(tensor)
        place = {entry.key: entry.value for entry in tensor.external_data}
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return self._file[int(place["offset"]) :][: int(place["length"])].view(dtype).reshape(tensor.dims)

    def _other_shape(self) -> NoKernelsError:
        return NoKernelsError(f"a {self._manifest.family} model does not have Llama's shape")


def _attribute(node: onnx.NodeProto, name: str) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), 0)
