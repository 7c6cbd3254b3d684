"""The metadata and the tensors of a GGUF file, or of the files over which one is split."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFEndian, GGUFReader, ReaderTensor, dequantize
from numpy.typing import DTypeLike, NDArray

from sqs_core.checkpoint.files import damaged, gguf_parts
from sqs_core.checkpoint.weights import Array
from sqs_core.errors import ModelError

_REQUIRED = object()
_ROWS = 4096  # Dequantised at a time, since that takes several times the memory of its result.
_SAMPLING_KEYS = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}  # Where transformers' name differs.


class GgufFile:
    def __init__(self, path: Path) -> None:
        paths = gguf_parts(path)
        self.path = paths[0]
        readers = [_open(each) for each in paths]
        self._fields = readers[0].fields
        self.architecture = str(self.get("general.architecture", "unnamed"))
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        if (count := self.get("split.count", 1) or 1) != len(paths):
            raise ModelError(f"{path} is one of {count} parts: name them all like NAME-00001-of-{count!s:0>5}.gguf")

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Turn a failure on metadata of an unexpected kind into a line that names the file."""
        try:
            yield
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"{self.path} has metadata of the wrong kind ({error}): convert it again") from None

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        if key not in self._fields:
            if default is _REQUIRED:
                raise ModelError(f"{self.path} has no {key}: convert the model again with a recent llama.cpp")
            return default
        try:
            return self._fields[key].contents()
        except UnicodeDecodeError:
            raise damaged(self.path, f"{key} is not UTF-8") from None

    def option(self, key: str, default: Any = _REQUIRED) -> Any:
        """A key under the name of the architecture."""
        return self.get(f"{self.architecture}.{key}", default)

    def generation_config(self) -> dict[str, Any]:
        """The sampling settings. A float is stored in 32 bits, so 0.7 is rounded back from 0.699999988."""
        prefix = "general.sampling."
        stated = {key.removeprefix(prefix): self.get(key) for key in self._fields if key.startswith(prefix)}
        return {
            _SAMPLING_KEYS.get(key, key): round(value, 6) if isinstance(value, float) else value
            for key, value in stated.items()
        }

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(map(int, reversed(self._tensor(name).shape)))

    def read(self, name: str) -> Array:
        tensor = self._tensor(name)
        rows = np.atleast_2d(tensor.data)
        values = np.empty((len(rows), self.shape(name)[-1]), np.float32)
        try:
            for start in range(0, len(rows), _ROWS):
                values[start : start + _ROWS] = dequantize(rows[start : start + _ROWS], tensor.tensor_type)
        except NotImplementedError:
            raise ModelError(
                f"{self.path} holds {name} as {tensor.tensor_type.name}, which the `gguf` package cannot read: "
                "take another quantisation, such as Q8_0"
            ) from None
        return values.reshape(self.shape(name))

    def _tensor(self, name: str) -> ReaderTensor:
        if name not in self.tensors:
            raise ModelError(f"{self.path} has no tensor {name}, so it is not a whole model: download it again")
        return self.tensors[name]


class _BoundedReader(GGUFReader):
    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        """The package's own reads past the end in silence, and takes several times as long over a vocabulary."""
        kind = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        if (end := int(offset) + int(count) * kind.itemsize) > len(self.data):
            raise EOFError(f"it ends at byte {len(self.data):,}, and needs at least {end:,}")
        return np.frombuffer(self.data, kind, int(count), int(offset))


def _open(path: Path) -> GGUFReader:
    if not path.is_file():
        raise ModelError(f"{path} is missing: download every part of the model into one folder")
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise damaged(path, "it does not start as a GGUF file does")
    try:
        reader = _BoundedReader(path)
    except EOFError as error:
        raise ModelError(f"{path} is truncated ({error}): download it again") from None
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        if re.search("GGMLQuantizationType|version", str(error)):
            raise ModelError(f"the `gguf` package cannot read {path} ({error}): try `pip install -U gguf`") from None
        raise damaged(path, str(error)) from None
    if reader.endianess != GGUFEndian.LITTLE:
        raise ModelError(f"{path} is big-endian: take the ordinary, little-endian file")
    return reader
