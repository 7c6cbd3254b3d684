"""Finds a checkpoint, on the hub or in a folder, and reads its tensors one at a time."""

import hashlib
import json
import logging
import re
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Importing it teaches numpy, and so safetensors, bfloat16.
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from export.config import UnsupportedError
from sqs_core.errors import ModelError
from sqs_core.model.bundle import sha256

_METADATA = ["*.json", "merges.txt", "*.jinja"]
_WEIGHTS = ["model.safetensors", "model-*.safetensors"]
_FLOATS = ("BF16", "F16", "F32")


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. A missing file reads as an empty one."""
    if not path.is_file():
        return {}
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return fields


def locate(model: str, *, weights: bool = True) -> Path:
    """Return the folder that holds `model`, downloading it if it is a hub id."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        folder = _download(model, _METADATA + _WEIGHTS * weights)
    if not (folder / "config.json").is_file():
        raise ModelError(f"{model} has no config.json, so it is neither a Hugging Face checkpoint nor a bundle")
    return folder


def _download(model: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except errors.HFValidationError:
        raise ModelError(f"{model} is neither a folder nor a Hugging Face model id") from None
    except errors.GatedRepoError:
        raise ModelError(f"{model} is gated: accept its licence on huggingface.co, then run `hf auth login`") from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) in (401, 403, 404):
            raise ModelError(
                f"{model} is not a folder, and the hub has no such model for you: "
                "check the spelling, or run `hf auth login` if it is private"
            ) from None
        raise ModelError(f"{model} is not cached, and the hub is out of reach: check the network") from error


def check_causal(model: str, config: dict[str, Any]) -> None:
    names = [str(name) for name in config.get("architectures") or ()]
    causal = any(re.search("CausalLM|LMHead|ConditionalGeneration|^(GPT2|GPTNeo)Model$", name) for name in names)
    if config.get("is_encoder_decoder") or (names and not causal):
        kind = names[0] if names else config.get("model_type")
        raise ModelError(f"{model} is a {kind}, not a causal language model: choose one for text generation")


def display_name(model: str) -> str:
    """A hub id as it is, and a folder without the path that leads to it."""
    folder = Path(model).expanduser()
    return folder.resolve().name if folder.is_dir() else model


def revision(folder: Path) -> str:
    """Name this version of a checkpoint: the hub's commit, or else a digest of its files."""
    if folder.parent.parent.name.startswith("models--") and re.fullmatch("[0-9a-f]{40}", folder.name):
        return folder.name
    return hashlib.sha256("".join(map(sha256, _files(folder))).encode()).hexdigest()[:40]


def stamp(folder: Path) -> str:
    """Changes whenever a checkpoint's files do, and takes no time to read."""
    facts = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in _files(folder)]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _files(folder: Path) -> list[Path]:
    kinds = (".json", ".txt", ".jinja", ".safetensors", ".onnx", ".onnx_data")
    paths = (path for path in folder.iterdir() if path.suffix in kinds or path.match("pytorch_model*.bin"))
    return sorted(path for path in paths if path.is_file())


class Tensors:
    """The tensors of a checkpoint, sharded or not."""

    def __init__(self, folder: Path) -> None:
        shards = set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
        if (folder / "model.safetensors").exists() or not shards:
            shards = {"model.safetensors"}
        self._places: dict[str, tuple[Path, str]] = {}
        for shard in sorted(shards):
            path = folder / shard
            if not path.is_file():
                raise UnsupportedError(f"{path} is missing, and only safetensors weights can be exported")
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118  Not a dict.
                    # A checkpoint may have been saved with or without the wrapper that holds the output layer.
                    self._places[key.removeprefix("transformer.").removeprefix("model.")] = path, key
        self.unread = set(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str) -> NDArray[np.float32]:
        if name not in self._places:
            raise ModelError(f"the checkpoint has no tensor {name}, which its config.json calls for")
        path, key = self._places[name]
        # Opened afresh for each tensor, so that the pages of those already read leave this process.
        with _open(path) as file:
            if (dtype := file.get_slice(key).get_dtype()) not in _FLOATS:
                raise ModelError(f"tensor {key} is {dtype}, and only bf16, fp16 and fp32 can be exported")
            tensor: NDArray[np.float32] = file.get_tensor(key).astype(np.float32, copy=False)
        if not np.isfinite(tensor).all():
            raise ModelError(f"tensor {key} holds NaN or infinite values: the checkpoint is damaged")
        self.unread.discard(name)
        return tensor


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except SafetensorError as error:
        raise ModelError(f"{path} is damaged ({error}): download it again") from None
