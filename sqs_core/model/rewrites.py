"""The variants of a bundle's graph that are derived at load. All of them change only its attention nodes."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_POSITIONS_INPUT = 9  # GroupQueryAttention takes position ids here, and an attention bias next.


def attention_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    return [node for node in graph.node if node.op_type == "GroupQueryAttention"]


def exclude_self_from_windows(graph: onnx.GraphProto) -> None:
    """A bundle's windows count the token itself, as ONNX Runtime does from 1.24 on and not before."""
    for node in attention_nodes(graph):
        for attribute in node.attribute:
            if attribute.name == "local_window_size":
                attribute.i -= 1


def add_mask(graph: onnx.GraphProto) -> None:
    """Add an input `mask` [1, 1, rows, total] to every attention score, and rotate by `positions`, not by slot."""
    element = graph.input[-1].type.tensor_type.elem_type
    graph.input.append(helper.make_tensor_value_info("mask", element, [1, 1, "rows", "total"]))
    for node in attention_nodes(graph):
        gap = _POSITIONS_INPUT - len(node.input)  # There is none when the node has rotary tables.
        node.input.extend([""] * gap + ["" if gap else "positions", "mask"])


def pack(graph: onnx.GraphProto, slots: int) -> None:
    """Let several requests share the row axis, parting only at attention, where each slot has its own node and cache.

    A slot's inputs and outputs get the suffix `@slot`, and `first@slot` and `stop@slot` name its rows. Idle slots come
    last. Each runs attention on a copy of one row, which `rows` then cuts off, so it adds no row to the matmuls.
    """
    shared = ("tokens", "positions", "wanted", "logits")
    own = {value.name for value in (*graph.input, *graph.output) if value.name not in shared}
    for values in (graph.input, graph.output):
        originals = [value for value in values if value.name in own]
        for value in originals:
            values.remove(value)
            for slot in range(slots):
                shape = [size.dim_value or f"{size.dim_param}@{slot}" for size in value.type.tensor_type.shape.dim]
                element = value.type.tensor_type.elem_type
                values.append(helper.make_tensor_value_info(f"{value.name}@{slot}", element, shape))
    for name in ("rows", *(f"{edge}@{slot}" for slot in range(slots) for edge in ("first", "stop"))):
        graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.INT64, [1]))
    graph.initializer.extend(numpy_helper.from_array(np.array([n], np.int64), f"int{n}") for n in (0, 1))

    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        nodes += _split(node, slots, own) if node.op_type == "GroupQueryAttention" else [node]
    rewritten = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(rewritten.node)


def _split(attention: onnx.NodeProto, slots: int, own: set[str]) -> list[onnx.NodeProto]:
    qkv, mixed, nodes = attention.input[0], attention.output[0], []
    for slot in range(slots):
        nodes.append(helper.make_node("Slice", [qkv, f"first@{slot}", f"stop@{slot}", "int1"], [f"{qkv}@{slot}"]))
        node = onnx.NodeProto()
        node.CopyFrom(attention)
        node.name += f"@{slot}"
        for names in (node.input, node.output):
            names[:] = [f"{name}@{slot}" if name in own or name in (qkv, mixed) else name for name in names]
        nodes.append(node)
    return [
        *nodes,
        helper.make_node("Concat", [f"{mixed}@{slot}" for slot in range(slots)], [f"{mixed}@all"], axis=1),
        helper.make_node("Slice", [f"{mixed}@all", "int0", "rows", "int1"], [mixed]),
    ]
