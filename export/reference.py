"""The model in plain fp32 numpy, run on a sample one layer at a time."""

import math
from dataclasses import replace

import numpy as np

from export.transformer import Block, Linear, Norm, Rotary, Transformer
from sqs_core.checkpoint.weights import Array


class Forward:
    """Call `embed`, then `block` for each layer, then `output`."""

    def __init__(self, model: Transformer, tokens: list[int]) -> None:
        self._model = model
        self._tokens = tokens
        self._stream: Array = np.empty(0, np.float32)  # [tokens, width]

    def embed(self, table: Array) -> None:
        self._stream = table[self._tokens]
        if self._model.positions is not None:
            self._stream += self._model.positions[: len(self._tokens)]

    def block(self, block: Block) -> Block:
        """Return the block with the inputs that each of its layers was given."""
        qkv = replace(block.qkv, inputs=self._norm(block.attention_norm))
        out = replace(block.out, inputs=self._attention(_apply(qkv), block))
        self._update(_apply(out), block.out_norm)
        up = replace(block.up, inputs=self._norm(block.mlp_norm))
        if self._model.gated:
            gate, value = np.split(_apply(up), 2, axis=1)
            down = replace(block.down, inputs=self._activation(gate) * value)
        else:
            down = replace(block.down, inputs=self._activation(_apply(up)))
        self._update(_apply(down), block.down_norm)
        return replace(block, qkv=qkv, out=out, up=up, down=down)

    def output(self, weight: Array) -> Array:
        return _apply(Linear(weight, inputs=self._norm(self._model.final_norm)))

    def standardised(self, norm: Norm) -> Array:
        """The residual stream after `norm`, but before its gain and bias."""
        x = self._stream if norm.bias is None else self._stream - self._stream.mean(axis=1, keepdims=True)
        return self._scaled(x)

    def _update(self, x: Array, norm: Norm | None) -> None:
        self._stream += x if norm is None else self._scaled(x) * norm.gain

    def _scaled(self, x: Array) -> Array:
        return np.asarray(x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + np.float32(self._model.epsilon)))

    def _norm(self, norm: Norm) -> Array:
        x = self.standardised(norm) * norm.gain
        return x if norm.bias is None else x + norm.bias

    def _attention(self, qkv: Array, block: Block) -> Array:
        model = self._model
        length = len(qkv)
        heads = qkv.reshape(length, -1, model.head_size).transpose(1, 0, 2)  # [heads, tokens, head size]
        q, k, v = np.split(heads, [model.heads, model.heads + model.kv_heads])
        if block.head_gains:
            q, k = (self._scaled(part) * gain for part, gain in zip((q, k), block.head_gains, strict=True))
        if block.rotary:
            q = _rotate(q, block.rotary)
            k = _rotate(k, block.rotary)
        k, v = (np.repeat(part, model.heads // model.kv_heads, axis=0) for part in (k, v))
        age = np.arange(length)[:, None] - np.arange(length)
        scores = q @ k.transpose(0, 2, 1) * np.float32(block.scale)
        scores[:, (age < 0) | (age >= (block.window or length))] = -np.inf
        mixed: Array = softmax(scores) @ v
        return mixed.transpose(1, 0, 2).reshape(length, -1)

    def _activation(self, x: Array) -> Array:
        match self._model.activation:
            case "silu":
                gate = (1 + np.tanh(x / 2)) / 2
            case "gelu_tanh":
                gate = (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2
            case "gelu":
                gate = (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2
            case _:
                gate = x > 0
        return np.asarray(x * gate, np.float32)


def softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def _apply(layer: Linear) -> Array:
    assert layer.inputs is not None
    product = layer.inputs @ layer.weight.T
    return product if layer.bias is None else product + layer.bias


def _rotate(x: Array, rotary: Rotary) -> Array:
    cos, sin = rotary.tables(x.shape[1])
    a, b, rest = np.split(x, [cos.shape[1], 2 * cos.shape[1]], axis=-1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)
