"""Reads the tensors in a file of `torch.save`, with no torch.

Such a file is a pickle, which may name any function to be called. Here no name is ever imported: the few that a plain
state dict needs stand for functions that only note where a tensor lies, and any other ends the reading.
"""

import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from sqs_core.checkpoint.files import damaged
from sqs_core.errors import ModelError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # It opens the files of torch before 1.6, which are not zip archives.
# By torch's class of storage: the type's name in safetensors, and numpy's type.
_STORAGES: dict[str, tuple[str, Any]] = {
    "DoubleStorage": ("F64", np.float64),
    "FloatStorage": ("F32", np.float32),
    "HalfStorage": ("F16", np.float16),
    "BFloat16Storage": ("BF16", ml_dtypes.bfloat16),
    "LongStorage": ("I64", np.int64),
    "IntStorage": ("I32", np.int32),
    "ShortStorage": ("I16", np.int16),
    "CharStorage": ("I8", np.int8),
    "ByteStorage": ("U8", np.uint8),
    "BoolStorage": ("BOOL", np.bool_),
}
_DTYPES = dict(_STORAGES.values())


class _Storage(NamedTuple):
    key: str
    kind: str
    size: int  # In bytes.


class _View(NamedTuple):
    """Offset and strides count elements."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


# A tensor's shape, what reads it, and its type's name in safetensors.
StoredTensor = tuple[tuple[int, ...], Callable[[], NDArray[np.float32]], str]


def _read_view(path: Path, start: int, view: _View) -> NDArray[np.float32]:
    """`start` is where its storage lies in the file."""
    storage, offset, shape, strides = view
    dtype = np.dtype(_DTYPES[storage.kind])
    step = dtype.itemsize
    try:
        if math.prod(shape) * step > storage.size:
            raise ValueError("a tensor is larger than its storage")
        data = np.memmap(path, mode="r", offset=start, shape=storage.size)
        # numpy checks that the view stays inside the buffer.
        tensor = np.ndarray(shape, dtype, data, offset * step, [stride * step for stride in strides])
    except (ValueError, OverflowError) as error:
        raise damaged(path, str(error)) from None
    return tensor.astype(np.float32, order="C")


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, encoding="utf-8")
        self._path = path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        """A pickle can set attributes on what it is given, so each function is made for it alone."""
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch", _ if name in _STORAGES:
                return _STORAGES[name][0]
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _View(
                    storage, int(offset), tuple(map(int, shape)), tuple(map(int, strides))
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
        raise ModelError(
            f"{self._path} holds more than tensors: it calls for {f'{module}.{name}'[:80]!r}, which could run code, "
            "so it was not loaded. Get the model as safetensors"
        )

    def persistent_load(self, identity: Any) -> _Storage:
        _, kind, key, _, count, *view = identity
        if any(view):
            raise ValueError("a storage is a view of another")
        storage = _Storage(str(key), kind, int(count) * np.dtype(_DTYPES[kind]).itemsize)
        return self.storages.setdefault(storage.key, storage)


def read_pickled(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        try:
            state, starts = _read_zip(file, path) if is_zip else _read_legacy(file, path)
            if not isinstance(state, dict) or not all(isinstance(view, _View) for view in state.values()):
                raise ModelError(f"{path} is not a state dict of tensors: save the model with `save_pretrained`")
            return {
                str(name): (view.shape, partial(_read_view, path, starts[view.storage.key], view), view.storage.kind)
                for name, view in state.items()
            }
        except ModelError:
            raise
        except Exception as error:  # A damaged pickle can raise any error.
            raise damaged(path, str(error) or type(error).__name__) from None


def _read_zip(file: IO[bytes], path: Path) -> tuple[Any, dict[str, int]]:
    """Return what was saved, and where each storage starts."""
    archive = zipfile.ZipFile(file)
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
        raise ModelError(f"{path} is big-endian: save the model as safetensors")
    with archive.open(members["data.pkl"]) as listing:
        state = (unpickler := _Unpickler(listing, path)).load()
    starts = {}
    for key, storage in unpickler.storages.items():
        info = members[f"data/{key}"]
        if info.compress_type != zipfile.ZIP_STORED or info.file_size < storage.size:
            raise ValueError("a storage is compressed or short")
        file.seek(info.header_offset + 26)  # A member's header ends with the lengths of two fields that follow it.
        starts[key] = sum(struct.unpack("<HH", file.read(4))) + file.tell()
    return state, starts


def _read_legacy(file: IO[bytes], path: Path) -> tuple[Any, dict[str, int]]:
    """Five pickles, and then each storage after its length."""
    if _Unpickler(file, path).load() != _LEGACY_MAGIC:
        raise ValueError("torch did not write it")
    _version, _system = (_Unpickler(file, path).load() for _ in range(2))
    state = (unpickler := _Unpickler(file, path)).load()
    keys = _Unpickler(file, path).load()
    starts = {}
    end = file.tell()
    for key in keys:
        starts[key] = end + 8
        end = starts[key] + unpickler.storages[key].size
    if end > path.stat().st_size:
        raise ValueError("it is cut short")
    return state, starts
