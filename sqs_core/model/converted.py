"""Writes a GGUF file or a merged adapter as an ordinary checkpoint, for transformers, vLLM and optimum to load."""

import json
import math
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.numpy import save_file

from sqs_core.checkpoint import Checkpoint
from sqs_core.checkpoint.files import stamp
from sqs_core.errors import ModelError
from sqs_core.model.copies import Copies, receipt_path
from sqs_core.model.store import EXPORT_VERSION, cache_folder
from sqs_core.plumbing.terminal import note

_DTYPES = {"fp32": np.dtype(np.float32), "fp16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}
_SHARD_BYTES = 1 << 30  # A shard is held in memory until it is written.


def converted(checkpoint: Checkpoint, precision: str) -> Path:
    """Return a folder in the cache with its config and weights, which are written once."""
    source = checkpoint.source
    copies = Copies(cache_folder() / "checkpoints", checkpoint.model, None if source.snapshot else source)
    origin = [EXPORT_VERSION, checkpoint.stamp(), precision]  # A copy is large, so one in any precision supersedes it.

    def receipt(folder: Path) -> bytes:
        return json.dumps({"origin": origin, "files": folder.is_dir() and stamp(folder)}).encode()

    with copies.lock():
        folder = copies.newest(precision)
        if not folder or receipt_path(folder).read_bytes() != receipt(folder):
            folder = copies.next_folder(precision)
            note(f"Converting {checkpoint.model} to {precision}, once, in {folder}")
            shutil.rmtree(folder, ignore_errors=True)  # A killed conversion leaves a folder with no receipt.
            try:
                folder.mkdir()
                _write(checkpoint, folder, _DTYPES[precision])
                receipt_path(folder).write_bytes(receipt(folder))
            except (OSError, SafetensorError) as error:
                raise ModelError(f"cannot write {folder} ({error}): free some space, or set SQS_CACHE") from None
            finally:
                if not receipt_path(folder).is_file():
                    shutil.rmtree(folder, ignore_errors=True)
        copies.use(folder)
    return folder


def _write(checkpoint: Checkpoint, folder: Path, dtype: np.dtype[np.generic]) -> None:
    weights = checkpoint.weights()
    shards = split_state_dict_into_shards_factory(
        weights,
        get_storage_size=lambda weight: math.prod(weight.shape) * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_SHARD_BYTES,
    )
    for file, names in shards.filename_to_tensors.items():
        tensors = {name: weights[name].read().astype(dtype, order="C", copy=False) for name in names}
        if name := next((name for name in names if not np.isfinite(tensors[name]).all()), ""):
            raise ModelError(f"tensor {name} holds NaN or infinite values in {dtype.name}: the checkpoint is damaged")
        save_file(tensors, folder / file, {"format": "pt"})
    config = checkpoint.config | dict.fromkeys(("dtype", "torch_dtype"), dtype.name)
    index = {"metadata": {}, "weight_map": shards.tensor_to_filename}
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
