"""A folder's weights, in safetensors or PyTorch's format, sharded or not."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Importing it teaches numpy, and so safetensors, bfloat16.
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from sqs_core.checkpoint.config import is_tied
from sqs_core.checkpoint.files import damaged, weight_files
from sqs_core.checkpoint.pickled import read_pickled
from sqs_core.errors import ModelError

Array = NDArray[np.float32]

OUTPUT = "lm_head.weight"
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|embed_in|word_embeddings)\.weight$")
_FLOATS = ("BF16", "F16", "F32", "F64")


@dataclass(frozen=True)
class Weight:
    """A tensor that stays on disk until it is read."""

    shape: tuple[int, ...]
    read: Callable[[], Array]
    kind: str = "F32"  # The type that holds its values, by safetensors' name.


Weights = dict[str, Weight]  # By transformers' names.


def read_folder(folder: Path, config: Mapping[str, Any]) -> Weights:
    names = weight_files(folder, config)
    if not names:
        raise ModelError(f"{folder} has neither model.safetensors nor pytorch_model.bin: download its weights")
    weights = {key: weight for name in names for key, weight in read_file(folder / name).items()}
    if is_tied(config) and OUTPUT in weights and not embedding_name(weights):
        is_gpt = config.get("model_type") in ("gpt2", "gpt_neo")
        weights["transformer.wte.weight" if is_gpt else "model.embed_tokens.weight"] = weights.pop(OUTPUT)
    return weights


def count_parameters(weights: Weights) -> int:
    return sum(math.prod(weight.shape) for weight in weights.values())


def embedding_name(weights: Weights) -> str | None:
    return next(filter(_EMBEDDING.search, weights), None)


def bare_name(name: str) -> str:
    """A checkpoint may have been saved with or without the wrappers round its language model."""
    return re.sub(r"^((transformer|model|language_model)\.)+", "", name)


def is_table(name: str) -> bool:
    """Whether a tensor is the embedding or the output layer."""
    return name.endswith(OUTPUT) or bool(_EMBEDDING.search(name))


def read_file(path: Path) -> Weights:
    if not path.is_file():
        raise ModelError(f"{path} is missing: download it again")
    if path.suffix != ".safetensors":
        return {key: _weight(key, *stored) for key, stored in read_pickled(path).items()}
    with _open(path) as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118  Not a dict.
        return {
            key: _weight(key, tuple(each.get_shape()), partial(_read_safetensor, path, key), each.get_dtype())
            for key, each in slices.items()
        }


def _weight(key: str, shape: tuple[int, ...], read: Callable[[], Array], kind: str) -> Weight:
    def refuse() -> Array:
        raise ModelError(f"tensor {key} is {kind}, and only bf16, fp16, fp32 and fp64 can be read")

    return Weight(shape, read if kind in _FLOATS else refuse, kind)


def _read_safetensor(path: Path, key: str) -> Array:
    # Opened afresh for each tensor, so that the pages of those already read leave this process.
    with _open(path) as file:
        tensor: Array = file.get_tensor(key).astype(np.float32, copy=False)
    return tensor


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except SafetensorError as error:
        raise damaged(path, str(error)) from None
