"""Reads the layers that families have in common, under PyTorch's names."""

from collections.abc import Callable

from export.tensors import Tensors
from export.transformer import Linear, Norm
from sqs_core.checkpoint.weights import OUTPUT, Array
from sqs_core.errors import ModelError


def linear(tensors: Tensors, name: str, bias: bool = True) -> Linear:
    return Linear(tensors.read(f"{name}.weight"), tensors.read(f"{name}.bias") if bias else None)


def layer_norm(tensors: Tensors, name: str) -> Norm:
    return Norm(tensors.read(f"{name}.weight"), tensors.read(f"{name}.bias"))


def output_layer(tensors: Tensors, embedding: str, tied: bool) -> Callable[[], Array]:
    """A stored output layer wins over a config that calls it tied, as in transformers."""
    if not tied and OUTPUT not in tensors:
        raise ModelError(f"the checkpoint has no tensor {OUTPUT}, and no tied embedding: save the model with its head")
    return lambda: tensors.read(OUTPUT if OUTPUT in tensors else embedding)
