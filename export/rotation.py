"""Turns a layer's inputs and weights alike by Hadamard blocks. The product stays, and outliers spread out."""

import math
from dataclasses import replace

import numpy as np

from export.transformer import Array, Block, Linear, Transformer

_BLOCK = 64


def hadamard(width: int) -> Array:
    """The orthonormal, symmetric block that turns vectors of `width`."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < math.gcd(width, _BLOCK):
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(math.sqrt(len(matrix)))


def rotate(layer: Linear, block: Array) -> Linear:
    """The layer that does to turned inputs what `layer` does to plain ones."""
    assert layer.inputs is not None
    return Linear(_turned(layer.weight, block), layer.bias, _turned(layer.inputs, block))


def rotate_values(block: Block, model: Transformer) -> Block:
    """Attention only mixes values, so turning their weights turns its output at no cost in the graph."""
    turn, first = hadamard(model.head_size), (model.heads + model.kv_heads) * model.head_size
    weight, bias = block.qkv.weight, block.qkv.bias
    weight = np.concatenate([weight[:first], _turned(weight[first:].T, turn).T])
    if bias is not None:
        bias = np.concatenate([bias[:first], _turned(bias[first:], turn)])
    return replace(block, qkv=Linear(weight, bias, block.qkv.inputs), out=rotate(block.out, turn))


def _turned(array: Array, block: Array) -> Array:
    return (array.reshape(-1, len(block)) @ block).reshape(array.shape)
