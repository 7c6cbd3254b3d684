"""How a linear layer is written at each precision."""

from typing import Any

import numpy as np

from export.outliers import hadamard, rotate
from export.rounding import round_weights
from export.transformer import Linear
from export.writer import Writer, integers
from sqs_core.errors import UnsupportedError

_INT8_LIMIT = 63  # AVX2 adds pairs of uint8 × int8 products in 16 bits: 2 × 255 × 63 still fits.
_INT4_GROUP = 32


class Linears:
    """Writes x @ weight.T + bias, for x of shape [1, rows, inputs]."""

    def __init__(self, writer: Writer, precision: str) -> None:
        self.dtype: type[np.floating[Any]] = np.float32 if precision in ("int8", "fp32") else np.float16
        self.quantised = precision.startswith("int")
        self.output_step = 8 if precision == "int4" else 1  # CUDA's quick int4 kernel takes outputs in eights.
        self._writer = writer
        self._product = {"int8": self._int8, "int4": self._int4}.get(precision, self._float)
        self._rotations: dict[int, str] = {}

    def __call__(self, x: str, layer: Linear, *, rotated: bool = False) -> str:
        if self.quantised and not rotated:
            x, layer = self._rotate(x, layer)
        y = self._product(x, layer)
        return y if layer.bias is None else self._writer.op("Add", y, layer.bias.astype(self.dtype))

    def _float(self, x: str, layer: Linear) -> str:
        return self._writer.op("MatMul", x, layer.weight.T.astype(self.dtype, copy=False))

    def _rotate(self, x: str, layer: Linear) -> tuple[str, Linear]:
        op = self._writer.op
        width = layer.weight.shape[1]
        size = len(block := hadamard(width))
        if size not in self._rotations:
            self._rotations[size] = self._writer.constant(block.astype(self.dtype))
        rotated = op("MatMul", op("Reshape", x, integers(-1, size)), self._rotations[size])
        return op("Reshape", rotated, integers(1, -1, width)), rotate(layer, block)

    def _int8(self, x: str, layer: Linear) -> str:
        op = self._writer.op
        weight = layer.weight
        inputs = layer.inputs
        assert inputs is not None
        step = np.maximum(np.abs(weight).max(axis=1), np.float32(1e-30)) / _INT8_LIMIT  # [outputs]
        levels = round_weights(weight, step[:, None], (-_INT8_LIMIT, _INT8_LIMIT), inputs)
        # Each row has its own scale, so a token's result does not depend on the rows beside it.
        peak = op("ReduceMax", op("Abs", x), integers(-1))  # [1, rows, 1]
        zero_point = np.array(128, np.uint8)
        x = op("QuantizeLinear", op("Div", x, peak), np.array(1 / 127, np.float32), zero_point)
        return op("ms.MatMulIntegerToFloat", x, levels.T, peak, step / 127, zero_point)

    def _int4(self, x: str, layer: Linear) -> str:
        if (width := layer.weight.shape[1]) % _INT4_GROUP:
            raise UnsupportedError(f"int4 needs layers whose width is a multiple of {_INT4_GROUP}, not {width}")
        weight = layer.weight
        inputs = layer.inputs
        assert inputs is not None
        groups = weight.reshape(len(weight), -1, _INT4_GROUP)
        # The largest magnitude maps to −8, the one level that has no opposite.
        extreme = np.take_along_axis(groups, np.abs(groups).argmax(axis=2)[..., None], axis=2)[..., 0]
        step = np.where(extreme == 0, np.float32(1), extreme / -8)
        levels = (round_weights(weight, step, (-8, 7), inputs) + 8).astype(np.uint8).reshape(groups.shape)
        packed = levels[..., 0::2] | levels[..., 1::2] << 4
        shape = {"K": width, "N": len(weight), "bits": 4, "block_size": _INT4_GROUP}
        return self._writer.op("ms.MatMulNBits", x, packed, step.astype(self.dtype), **shape)
