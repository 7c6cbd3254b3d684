"""The one description of a decoder that every family is translated into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sqs_core.checkpoint.weights import Array

# From transformers' names to ours.
ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class Linear:
    weight: Array  # [outputs, inputs]
    bias: Array | None = None
    inputs: Array | None = None  # What it is given on a sample: [tokens, inputs]. Quantising needs this.


@dataclass(frozen=True)
class Norm:
    """A LayerNorm if it has a bias, and an RMSNorm if not."""

    gain: Array
    bias: Array | None = None


@dataclass(frozen=True, eq=False)
class Rotary:
    """Rotary positions. Layers that share one of these share its tables."""

    frequencies: Array  # In radians a token. Each turns two channels of a head, and any channels left over do not turn.
    context: int  # The longest text that it holds for.
    amplitude: float = 1.0  # Multiplies the channels that turn.

    def tables(self, length: int) -> tuple[Array, Array]:
        """Cosines and sines [length, frequencies], of angles rounded to float32 as transformers rounds them."""
        angles = np.outer(np.arange(length, dtype=np.float32), self.frequencies.astype(np.float32))
        return np.cos(angles) * np.float32(self.amplitude), np.sin(angles) * np.float32(self.amplitude)


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    qkv: Linear
    out: Linear
    mlp_norm: Norm
    up: Linear  # In a gated block, the gate's rows and then the values'.
    down: Linear
    scale: float  # Multiplies attention scores.
    window: int | None = None  # How many tokens attention sees, the token itself included.
    head_gains: Sequence[Array] = ()  # For Q and then K, if each of their heads has an RMSNorm: [head size].
    rotary: Rotary | None = None
    out_norm: Norm | None = None  # RMSNorms on the outputs of `out` and `down`, before they join the residual stream.
    down_norm: Norm | None = None


@dataclass(frozen=True)
class Transformer:
    """The large tensors are read on demand, so that only one block is in memory at a time."""

    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    vocabulary_size: int  # The rows of the output layer.
    epsilon: float
    activation: str
    gated: bool
    embedding: Callable[[], Array]  # [tokens, width]
    block: Callable[[int], Block]
    final_norm: Norm
    output: Callable[[], Array]  # [tokens, width]
    positions: Array | None = None  # Learned: [context, width].
    wide_stream: bool = False  # Whether the residual stream outgrows the range of half precision.


def stack(*parts: Linear) -> Linear:
    """Join layers that read the same input."""
    biases = [part.bias for part in parts if part.bias is not None]
    return Linear(np.concatenate([part.weight for part in parts]), np.concatenate(biases) if biases else None)
