"""Writes a checkpoint's tuned graph, reading its weights once."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from export.config import Config
from export.families import FAMILIES
from export.graph import Graph
from export.reference import Forward
from export.tensors import Tensors
from export.writer import Writer
from sqs_core.checkpoint.weights import Array, Weights
from sqs_core.errors import ModelError, UnsupportedError

Progress = Callable[[str, int, int], None]  # What is under way, steps done, steps in all.

# Masks and rotary tables that older checkpoints stored beside their weights.
_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$")


def check_family(fields: Mapping[str, Any]) -> None:
    """Refuse an unsupported family or a quantised checkpoint before any weights are downloaded."""
    if not isinstance(family := fields.get("model_type"), str) or family not in FAMILIES:
        raise UnsupportedError(f"model_type {family!r} has no tuned graph ({', '.join(FAMILIES)} do)")
    Config(fields).one_of("quantization_config", [None], None)


class TunedExport:
    def __init__(self, fields: Mapping[str, Any], weights: Weights) -> None:
        config = Config(fields)
        self._tensors = Tensors(weights)
        try:
            self.model = model = FAMILIES[fields["model_type"]](config, self._tensors)
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise ModelError(f"config.json holds a value of the wrong kind: {error}") from None
        config.refuse_unread()
        if model.head_size % (step := 16 if model.positions is None else 8):
            raise UnsupportedError(f"the tuned graph needs a head size in steps of {step}, not {model.head_size}")

    def write(
        self, stage: Path, precision: str, calibration: list[int], sample: list[int], progress: Progress
    ) -> Array:
        """Return the fp32 logits of `sample`, computed layer by layer while the graph is written."""
        model = self.model
        steps = self.model.layers + 2
        with (stage / "weights.bin").open("wb") as weights:
            graph = Graph(writer := Writer(weights), model, precision)
            calibrating = Forward(model, calibration)
            reference = Forward(model, sample)
            table = model.embedding()
            for consumer in (graph, calibrating, reference):
                consumer.embed(table)
            for index in range(model.layers):
                progress(f"layer {index + 1} of {model.layers}", index, steps)
                block = model.block(index)
                try:
                    reference.block(block)
                except ValueError as error:
                    raise ModelError(f"the tensors of layer {index} do not have the shapes in config.json") from error
                graph.block(index, calibrating.block(block))
            progress("output layer", steps - 2, steps)
            table = model.output()
            graph.output(table, calibrating.standardised(model.final_norm))
        if unused := sorted(name for name in self._tensors.unread if not _BUFFERS.search(name)):
            raise UnsupportedError(f"the tuned graph has no use for tensor {unused[0]}, so its output would differ")
        (stage / "graph.onnx").write_bytes(writer.model().SerializeToString())
        progress("checking against fp32", steps - 1, steps)
        return reference.output(table)
