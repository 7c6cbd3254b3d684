"""Loads a bundle's graph into ONNX Runtime, adapted to that runtime and to the caller."""

import onnx
import onnxruntime as ort

from sqs_core.errors import ModelError
from sqs_core.model.bundle import Bundle

_BIAS_INPUT = 10  # Where GroupQueryAttention takes its attention bias.


def runtime() -> str:
    return f"onnxruntime {ort.__version__}"


def open_session(bundle: Bundle, threads: int | None, *, masked: bool = False) -> ort.InferenceSession:
    """With `masked`, the graph gains a `mask` input [1, 1, rows, total] that is added to every attention score."""
    model = onnx.load(bundle.checked("graph"), load_external_data=False)
    weights = bundle.checked("weights")
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = weights.name
    attention = [node for node in model.graph.node if node.op_type == "GroupQueryAttention"]
    if tuple(map(int, ort.__version__.split(".")[:2])) < (1, 24):
        _exclude_self_from_windows(attention)
    if masked:
        _add_mask(model.graph, attention)

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 4  # Failures arrive as exceptions.
    # The graph is fused as written. Further rewriting slows the load, and could differ between derived graphs.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights.parent))
    # Threads may spin between the operators of a pass, but not while the caller waits on the network.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise ModelError(f"{runtime()} cannot load {bundle.folder}: {error}") from error


def _exclude_self_from_windows(attention: list[onnx.NodeProto]) -> None:
    """A bundle's windows count the token itself, as ONNX Runtime does from 1.24 on."""
    for node in attention:
        for attribute in node.attribute:
            if attribute.name == "local_window_size":
                attribute.i -= 1


def _add_mask(graph: onnx.GraphProto, attention: list[onnx.NodeProto]) -> None:
    element = graph.input[-1].type.tensor_type.elem_type
    graph.input.append(onnx.helper.make_tensor_value_info("mask", element, [1, 1, "rows", "total"]))
    for node in attention:
        node.input.extend([""] * (_BIAS_INPUT - len(node.input)) + ["mask"])
