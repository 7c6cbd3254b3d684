"""The metadata and the tensors of a GGUF file, or of the files over which one is split."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, LlamaFileType, dequantize

from sqs_core.checkpoint.files import gguf_parts
from sqs_core.checkpoint.gguf.header import GgufHeader, GgufTensor
from sqs_core.checkpoint.weights import Array
from sqs_core.errors import ModelError

_REQUIRED = object()
_ROWS = 4096  # Dequantised at a time, since that takes several times the memory of its result.
_SAMPLED_BYTES = 2**16  # Of each tensor, for a fingerprint.
_SAMPLING_KEYS = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}  # Where transformers' name differs.


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.paths = gguf_parts(path)
        self.path = self.paths[0]
        self._headers = [GgufHeader(each) for each in self.paths]
        self._fields = self._headers[0].fields
        self.architecture = str(self.get("general.architecture", "unnamed"))
        self.tensors = {name: tensor for header in self._headers for name, tensor in header.tensors.items()}
        if (count := self.get("split.count", 1) or 1) != len(self.paths):
            raise ModelError(f"{path} is one of {count} parts: name them all like NAME-00001-of-{count!s:0>5}.gguf")

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Turn a failure on metadata of an unexpected kind into a line that names the file."""
        try:
            yield
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"{self.path} has metadata of the wrong kind ({error}): convert it again") from None

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        if key not in self._fields and default is _REQUIRED:
            raise ModelError(f"{self.path} has no {key}: convert the model again with a recent llama.cpp")
        return self._fields.get(key, default)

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

    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    def quantisation(self) -> str:
        """The name that the file gives its mix of types, such as Q4_K_M, or else the type of most of its weights."""
        with suppress(ValueError):
            if (stated := LlamaFileType(self.get("general.file_type", None))) != LlamaFileType.GUESSED:
                return stated.name.partition("_")[2]
        weights = Counter[str]()
        for tensor in self.tensors.values():
            weights[tensor.kind] += math.prod(tensor.shape)
        return max(weights, key=weights.__getitem__)

    def fingerprint(self) -> str:
        """A digest of the metadata and of the start of every tensor. To hash a large model whole would take minutes."""
        digest = hashlib.sha256()
        for header in self._headers:
            digest.update(header.raw)
        for tensor in self.tensors.values():
            digest.update(tensor.data[:_SAMPLED_BYTES])
        return digest.hexdigest()

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensor(name).shape

    def read(self, name: str) -> Array:
        tensor = self._tensor(name)
        values = np.empty(tensor.shape, np.float32).reshape(-1, tensor.shape[-1])
        try:
            kind = GGMLQuantizationType[tensor.kind]
            rows = np.frombuffer(tensor.data, np.uint8).reshape(len(values), -1)
            for start in range(0, len(rows), _ROWS):
                values[start : start + _ROWS] = dequantize(rows[start : start + _ROWS], kind)
        except (KeyError, NotImplementedError):
            raise ModelError(
                f"{self.path} holds {name} as {tensor.kind}, which the `gguf` package cannot read: "
                "try `pip install -U gguf`, or take another quantisation, such as Q8_0"
            ) from None
        return values.reshape(tensor.shape)

    def _tensor(self, name: str) -> GgufTensor:
        if name not in self.tensors:
            raise ModelError(f"{self.path} has no tensor {name}, so it is not a whole model: download it again")
        return self.tensors[name]
