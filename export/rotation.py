"""Rotates a layer's inputs and weights by Hadamard blocks, which spreads outliers and leaves the product the same."""

import math
from dataclasses import replace

import numpy as np

from export.transformer import Block, Linear, Transformer
from sqs_core.checkpoint.weights import Array

_BLOCK = 64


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
