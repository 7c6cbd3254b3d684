"""Shrinks a layer's largest input channels before they are quantised, as SmoothQuant (Xiao et al.) does.

Each factor is undone in the layer that feeds the channel, so the model is the same and the graph gains no operator.
"""

from dataclasses import replace

import numpy as np

from export.transformer import Block, Linear, Norm
from sqs_core.checkpoint.weights import Array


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
