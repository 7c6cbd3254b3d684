"""A checkpoint's files: their text, and whether they have changed."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqs_core.errors import InputError, ModelError
from sqs_core.plumbing.terminal import decode_text

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
ADAPTER_CONFIG = "adapter_config.json"
# Each in the order in which transformers or peft looks for them.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_GGUF_PART = re.compile(r"(.*)-\d{5}(-of-(\d{5})\.gguf)", re.IGNORECASE)
_LFS_POINTER = b"version https://git-lfs"
_SUFFIXES = (".json", ".txt", ".jinja", ".model", ".safetensors", ".onnx", ".onnx_data")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except InputError as error:
        raise ModelError(str(error)) from None


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. A missing file reads as an empty one."""
    if not path.is_file():
        return {}
    try:
        fields = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return fields


@contextmanager
def reading(what: str, path: Path) -> Iterator[None]:
    """Turn a failure on JSON of an unexpected shape into a line that names the file."""
    try:
        yield
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise ModelError(f"{path} does not give {what} in a form that transformers writes") from None


def damaged(path: Path, cause: str) -> ModelError:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return ModelError(f"{path} is only a Git LFS pointer: run `git lfs pull` in its folder")
    return ModelError(f"{path} is damaged ({cause[:200]}): download it again")


def weight_files(folder: Path, config: Mapping[str, Any]) -> list[str]:
    """The files that transformers would load, if the folder has them or an index of them."""
    stated = config.get("transformers_weights")
    for name in (str(stated),) if stated else WEIGHTS:
        if name.endswith(".json") and (folder / name).is_file():
            with reading("a file for each tensor", folder / name):
                return sorted(set(map(str, read_json(folder / name)["weight_map"].values())))
        if stated or (folder / name).is_file():
            return [name]
    return []


def gguf_parts(path: Path) -> list[Path]:
    """All the files of the model of which `path` is one."""
    if not (found := _GGUF_PART.fullmatch(path.name)):
        return [path]
    return [path.with_name(f"{found[1]}-{n + 1:05}{found[2]}") for n in range(int(found[3]))] or [path]


def gguf_stem(name: str) -> str:
    return found[1] if (found := _GGUF_PART.fullmatch(name)) else re.sub(r"(?i)\.gguf$", "", name)


def model_files(folder: Path) -> list[Path]:
    paths = (path for path in folder.iterdir() if path.suffix in _SUFFIXES or path.match("*_model*.bin"))
    return sorted(path for path in (*paths, folder / TOOL_TEMPLATE) if path.is_file())


def digest(paths: list[Path]) -> str:
    return hashlib.sha256("".join(map(sha256, paths)).encode()).hexdigest()[:40]


def stamp(folder: Path) -> str:
    """Changes whenever a checkpoint's files do, and takes no time to read."""
    return stamp_files(model_files(folder))


def stamp_files(paths: list[Path]) -> str:
    """A folder counts by its name alone, which for a snapshot of the hub is a commit."""
    facts = [
        (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else str(path)
        for path in paths
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
