"""The tuned graph: one for prefill and decoding, with fused attention and logits for the wanted rows only.

Only attention looks across rows. A loader can therefore pack several requests onto the row axis by splitting at
those nodes alone.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from export.outliers import rotate_values, smooth
from export.precision import Linears
from export.transformer import Block, Linear, Norm, Rotary, Transformer
from export.writer import Writer, element_type, integers
from sqs_core.checkpoint.weights import Array

_SHARED_DIRECTIONS = 7


class Graph:
    """Call `embed`, then `block` for each layer, then `output`."""

    def __init__(self, writer: Writer, model: Transformer, precision: str) -> None:
        self._writer = writer
        self._op = writer.op
        self._model = model
        self._linear = Linears(writer, precision)
        self._dtype = self._linear.dtype
        writer.input("tokens", np.int64, [1, "rows"])
        writer.input("positions", np.int64, [1, "rows"])
        writer.input("wanted", np.int64, ["scored"])
        writer.input("last_index", np.int32, [1])
        writer.input("total", np.int32, [1])
        self._stream_dtype = np.float32 if model.wide_stream else self._dtype
        self._tables: dict[Rotary, list[str]] = {}
        # The residual stream is `_stream` + `_update`. The next norm does that addition in its own kernel.
        self._stream = self._update = ""

    def embed(self, table: Array) -> None:
        self._stream = self._lookup(table, "tokens")
        if self._model.positions is not None:
            self._update = self._lookup(self._model.positions, "positions")

    def block(self, index: int, block: Block) -> None:
        if self._linear.quantised:
            block = rotate_values(smooth(block, self._model.gated), self._model)
        qkv = self._linear(self._norm(block.attention_norm), block.qkv)
        if block.head_gains:
            qkv = self._head_norms(qkv, block.head_gains)
        self._set_update(self._linear(self._attention(index, block, qkv), block.out, rotated=True), block.out_norm)
        hidden = self._linear(self._norm(block.mlp_norm), block.up)
        if self._model.gated:
            gate, value = self._writer.node("Split", [hidden], [None, None], axis=-1, num_outputs=2)
            hidden = self._op("Mul", self._activation(gate), value)
        else:
            hidden = self._activation(hidden)
        self._set_update(self._linear(hidden, block.down), block.down_norm)

    def output(self, weight: Array, inputs: Array) -> None:
        """`inputs` is a sample of what the last norm yields before its gain and bias."""
        self._stream = self._op("Gather", self._op("Add", self._stream, self._update), "wanted", axis=1)
        self._update = ""
        norm = self._model.final_norm
        if spare := -len(weight) % self._linear.output_step:  # The decoder drops the logits past the vocabulary.
            weight = np.pad(weight, ((0, spare), (0, 0)), "edge")
        if self._linear.quantised:
            logits = self._quantised_output(norm, weight, inputs)
        else:
            logits = self._linear(self._norm(norm), Linear(weight))
        name = self._writer.output("logits", np.float32, [1, "scored", len(weight)], first=True)
        self._writer.node("Cast", [logits], [name], to=element_type(np.float32))

    def _quantised_output(self, norm: Norm, weight: Array, inputs: Array) -> str:
        """Tokens' rows share a large mean and a few large directions. Those stay in floating point."""
        bias = None if norm.bias is None else weight @ norm.bias
        x = self._norm(Norm(np.ones_like(norm.gain), None if norm.bias is None else np.zeros_like(norm.bias)))
        weight = weight * norm.gain
        mean = weight.mean(axis=0)
        weight -= mean
        sampled = weight[:: 1 + len(weight) // 8192]
        directions = np.linalg.eigh(sampled.T @ sampled)[1][:, -_SHARED_DIRECTIONS:]  # [width, directions]
        amounts = weight @ directions  # [tokens, directions]
        weight -= amounts @ directions.T
        along = self._op("MatMul", x, np.column_stack([mean, directions]).astype(self._dtype))
        shared = self._op("MatMul", along, np.vstack([np.ones(len(weight)), amounts.T]).astype(self._dtype))
        return self._op("Add", self._linear(x, Linear(weight, bias, inputs)), shared)

    def _lookup(self, table: Array, ids: str) -> str:
        stored = np.float16 if self._linear.quantised else self._dtype
        return self._cast(self._op("Gather", table.astype(stored, copy=False), ids), stored, self._stream_dtype)

    def _cast(self, x: str, source: DTypeLike, target: DTypeLike) -> str:
        return x if source == target else self._op("Cast", x, to=element_type(target))

    def _set_update(self, x: str, norm: Norm | None) -> None:
        self._update = self._cast(x, self._dtype, self._stream_dtype)
        if norm is not None:
            gain = norm.gain.astype(self._stream_dtype)
            self._update = self._op(
                "SimplifiedLayerNormalization", self._update, gain, axis=-1, epsilon=self._model.epsilon
            )

    def _norm(self, norm: Norm) -> str:
        return self._cast(self._stream_norm(norm), self._stream_dtype, self._dtype)

    def _stream_norm(self, norm: Norm) -> str:
        weights = [part.astype(self._stream_dtype) for part in (norm.gain, norm.bias) if part is not None]
        op = "SimplifiedLayerNormalization" if norm.bias is None else "LayerNormalization"
        if not self._update:
            return self._op(op, self._stream, *weights, axis=-1, epsilon=self._model.epsilon)
        normed, _, _, self._stream = self._writer.node(
            f"ms.Skip{op}", [self._update, self._stream, *weights], [None, "", "", None], epsilon=self._model.epsilon
        )
        return normed

    def _head_norms(self, qkv: str, gains: Sequence[Array]) -> str:
        model = self._model
        op = self._op
        heads = op("Reshape", qkv, integers(1, -1, model.heads + 2 * model.kv_heads, model.head_size))
        counts = integers(model.heads, model.kv_heads, model.kv_heads)
        *parts, values = self._writer.node("Split", [heads, counts], [None] * 3, axis=2)
        parts = [
            op("SimplifiedLayerNormalization", part, gain.astype(self._dtype), axis=-1, epsilon=model.epsilon)
            for part, gain in zip(parts, gains, strict=True)
        ]
        return op("Reshape", op("Concat", *parts, values, axis=2), integers(1, 0, -1))

    def _attention(self, index: int, block: Block, qkv: str) -> str:
        model = self._model
        writer = self._writer
        shape: list[int | str] = [1, model.kv_heads, "capacity", model.head_size]
        past = [writer.input(f"past.{index}.{part}", self._dtype, shape) for part in ("key", "value")]
        present = [writer.output(f"present.{index}.{part}", self._dtype, shape) for part in ("key", "value")]
        options: dict[str, Any] = {"local_window_size": block.window} if block.window else {}
        tables = self._rotary_tables(block.rotary) if block.rotary else []
        return writer.node(
            "ms.GroupQueryAttention",
            [qkv, "", "", *past, "last_index", "total", *tables],
            [None, *present],
            num_heads=model.heads,
            kv_num_heads=model.kv_heads,
            scale=float(block.scale),
            do_rotary=int(bool(tables)),
            **options,
        )[0]

    def _rotary_tables(self, rotary: Rotary) -> list[str]:
        if rotary not in self._tables:
            tables = rotary.tables(self._model.context)
            self._tables[rotary] = [self._writer.constant(table.astype(self._dtype)) for table in tables]
        return self._tables[rotary]

    def _activation(self, x: str) -> str:
        if self._model.activation == "silu":
            return self._op("ms.QuickGelu", x, alpha=1.0)
        return self._op({"gelu_tanh": "ms.FastGelu", "gelu": "ms.Gelu", "relu": "Relu"}[self._model.activation], x)
