"""Reads a checkpoint's tensors one at a time, and notes which are left."""

from collections.abc import Callable

import numpy as np

from export.transformer import Linear, Norm
from sqs_core.checkpoint.weights import OUTPUT, Array, Weights, bare_name
from sqs_core.errors import ModelError

# Training adds these beside the language model, and transformers leaves them out.
_OTHER_HEADS = ("v_head.", "score.", "multiple_choice_head.")


class Tensors:
    def __init__(self, weights: Weights) -> None:
        self._weights = {bare_name(key): each for key, each in weights.items()}
        self.unread = {name for name in self._weights if not name.startswith(_OTHER_HEADS)}

    def read(self, name: str) -> Array:
        if name not in self._weights:
            raise ModelError(f"the checkpoint has no tensor {name}, which its config.json calls for")
        tensor = self._weights[name].read()
        if not np.isfinite(tensor).all():
            raise ModelError(f"tensor {name} holds NaN or infinite values: the checkpoint is damaged")
        self.unread.discard(name)
        return tensor

    def linear(self, name: str, bias: bool = True) -> Linear:
        return Linear(self.read(f"{name}.weight"), self.read(f"{name}.bias") if bias else None)

    def layer_norm(self, name: str) -> Norm:
        return Norm(self.read(f"{name}.weight"), self.read(f"{name}.bias"))

    def output_layer(self, embedding: str, tied: bool) -> Callable[[], Array]:
        """A stored output layer wins over a config that calls it tied, as in transformers."""
        stored = OUTPUT in self._weights
        if not (tied or stored):
            raise ModelError(f"the checkpoint has no tensor {OUTPUT}, and no tied embedding: save it with its head")
        return lambda: self.read(OUTPUT if stored else embedding)
