"""Two ways to tame a layer's outliers before it is quantised. Both leave the model the same.

`smooth` shrinks the largest input channels, as SmoothQuant (Xiao et al.) does, and undoes each factor in the layer that
feeds the channel. `rotate` spreads what is left, by turning inputs and weights through Hadamard blocks.
"""

import math
from dataclasses import replace

import numpy as np

from export.transformer import Block, Linear, Norm, Transformer
from sqs_core.checkpoint.weights import Array

_BLOCK = 64


def smooth(block: Block, gated: bool) -> Block:
    qkv, attention_factors = _shrink_outliers(block.qkv)
    up, mlp_factors = _shrink_outliers(block.up)
    down = block.down
    if gated:  # The values pass through no activation, so they can carry the factors.
        down, factors = _shrink_outliers(down)
        factors = np.concatenate([np.ones_like(factors), factors])
        up = replace(up, weight=up.weight / factors[:, None], bias=None if up.bias is None else up.bias / factors)
    attention_norm = _divided(block.attention_norm, attention_factors)
    mlp_norm = _divided(block.mlp_norm, mlp_factors)
    return replace(block, attention_norm=attention_norm, qkv=qkv, mlp_norm=mlp_norm, up=up, down=down)


def _shrink_outliers(layer: Linear) -> tuple[Linear, Array]:
    assert layer.inputs is not None
    rms = np.sqrt((layer.inputs**2).mean(axis=0))
    factors = np.sqrt(np.maximum(rms / max(2 * np.median(rms), 1e-2 * rms.mean(), 1e-20), 1))
    return Linear(layer.weight * factors, layer.bias, layer.inputs / factors), factors


def _divided(norm: Norm, factors: Array) -> Norm:
    return Norm(norm.gain / factors, None if norm.bias is None else norm.bias / factors)


def hadamard(width: int) -> Array:
    """The orthonormal, symmetric block that rotates vectors of `width`."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < math.gcd(width, _BLOCK):
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(math.sqrt(len(matrix)))


def rotate(layer: Linear, block: Array) -> Linear:
    """The layer that does to rotated inputs what `layer` does to plain ones."""
    assert layer.inputs is not None
    return Linear(_rotated(layer.weight, block), layer.bias, _rotated(layer.inputs, block))


def rotate_values(block: Block, model: Transformer) -> Block:
    """Attention only mixes values, so rotating their weights rotates its output at no cost in the graph."""
    rotation = hadamard(model.head_size)
    v_start = (model.heads + model.kv_heads) * model.head_size
    weight = block.qkv.weight
    bias = block.qkv.bias
    weight = np.concatenate([weight[:v_start], _rotated(weight[v_start:].T, rotation).T])
    if bias is not None:
        bias = np.concatenate([bias[:v_start], _rotated(bias[v_start:], rotation)])
    return replace(block, qkv=Linear(weight, bias, block.qkv.inputs), out=rotate(block.out, rotation))


def _rotated(array: Array, block: Array) -> Array:
    return (array.reshape(-1, len(block)) @ block).reshape(array.shape)
