"""The start of one GGUF file: its metadata, and where its tensors lie.

The `gguf` package's reader makes two arrays of each string, which for a large vocabulary takes seconds and most of a
gigabyte. It also refuses a file with a quantisation newer than itself, which llama.cpp could run.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from sqs_core.checkpoint.files import damaged
from sqs_core.errors import ModelError

_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # struct's codes, by GGUFValueType.
_MAX_VALUES = 2**24  # In a list. The longest are a vocabulary's merges.
_LENGTH = struct.Struct("<Q")


class GgufTensor(NamedTuple):
    shape: tuple[int, ...]  # In numpy's order.
    kind: str  # Such as Q8_0. It is only a number if the `gguf` package does not know it.
    data: memoryview  # Mapped. For such a kind, it runs to the end of the file.


class GgufHeader:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ModelError(f"{path} is missing: download every part of the model into one folder")
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise damaged(path, "it does not start as a GGUF file does")
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._at = 4
        try:
            version = self._number("I")
            if version not in (2, 3):
                kind = "big-endian" if version >> 24 else f"in version {version} of GGUF"
                raise ModelError(f"{path} is {kind}: take an ordinary, little-endian file of version 3")
            tensors, fields = self._numbers("Q", 2)
            self.fields = {self._string(): self._values(self._number("I"), 1)[0] for _ in range(fields)}
            table = {self._string(): self._place() for _ in range(tensors)}
            self.raw = memoryview(self._data)[: self._at]
            start = self._at + -self._at % self.fields.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
            self.tensors = {name: self._tensor(shape, kind, start + at) for name, (shape, kind, at) in table.items()}
        except EOFError as error:
            raise ModelError(f"{path} is truncated ({error}): download it again") from None
        except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
            raise damaged(path, f"{type(error).__name__}: {error}") from None

    def _skip(self, count: int) -> int:
        """Move past so many bytes, and return where they start."""
        start = self._at
        self._at += count
        if self._at > len(self._data):
            raise EOFError(f"it ends at byte {len(self._data):,}, and needs at least {self._at:,}")
        return start

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        start = self._skip(count * struct.calcsize(code))
        return struct.unpack_from(f"<{count}{code}", self._data, start)

    def _number(self, code: str) -> int:
        return int(self._numbers(code, 1)[0])

    def _string(self) -> str:
        (length,) = _LENGTH.unpack_from(self._data, self._skip(_LENGTH.size))
        return self._data[self._skip(length) : self._at].decode()

    def _values(self, kind: int, count: int) -> list[Any]:
        if count > _MAX_VALUES:
            raise ValueError(f"a list of {count:,} values")
        if kind == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        if kind == GGUFValueType.ARRAY:
            return [self._values(self._number("I"), self._number("Q")) for _ in range(count)]
        return list(self._numbers(_NUMBERS[kind], count))

    def _place(self) -> tuple[tuple[int, ...], int, int]:
        """A tensor's shape, kind and offset."""
        return tuple(self._values(GGUFValueType.UINT64, self._number("I"))[::-1]), self._number("I"), self._number("Q")

    def _tensor(self, shape: tuple[int, ...], kind: int, start: int) -> GgufTensor:
        if kind not in GGML_QUANT_SIZES:
            return GgufTensor(shape, f"type {kind}", memoryview(self._data)[start:])
        known = GGMLQuantizationType(kind)
        values, size = GGML_QUANT_SIZES[known]  # Of one block.
        self._at = start
        self._skip(math.prod(shape) // values * size)
        return GgufTensor(shape, known.name, memoryview(self._data)[start : self._at])
