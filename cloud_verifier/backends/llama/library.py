"""llama.cpp's C interface, as a model and a context. No other module touches ctypes."""

import ctypes
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType

from sqs_core.errors import ModelError
from sqs_core.method.sampling import Floats
from sqs_core.plumbing.terminal import note

SavedState = ctypes.Array[ctypes.c_uint8]

VERSION: str = llama_cpp.__version__
MAX_SEQUENCES = 256
CELL_BLOCK = 256  # A context has a multiple of this many cells.

_ERROR_LEVEL = 4  # Of ggml_log_level.
_GPU, _INTEGRATED_GPU = 1, 2  # Of ggml_backend_dev_type.
_NO_CELLS, _OUT_OF_MEMORY = 1, -2  # From llama_process.
_EXPERTS = r"blk\.({layers})\.ffn_\w+exps"

_errors = deque[str](maxlen=3)  # The latest that it has logged. Its functions return no cause.


class CellsError(MemoryError):
    """A decode found no free cells, and changed nothing."""


def _ggml(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """llama-cpp-python binds none of ggml. Only on Windows does a library not offer its dependencies' functions."""
    libraries = [llama_cpp.llama_cpp._lib]
    if sys.platform == "win32":
        libraries += [ctypes.CDLL(each) for each in ("ggml", "ggml-base")]  # Both are loaded by now.
    library = next(each for each in libraries if hasattr(each, name))
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))


def _on_log(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip())


def _on_abort(text: bytes) -> None:
    """An assertion has failed, and on return llama.cpp would dump core."""
    note(f"error: llama.cpp cannot run this model with these settings: {text.decode(errors='replace')!r}")
    os._exit(1)


def _cause() -> str:
    cause = _errors[0] if _errors else "it gave no cause"
    _errors.clear()
    return repr(cause[:300])  # It may quote the file.


_CALLBACKS = llama_cpp.llama_log_callback(_on_log), ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_on_abort)
llama_cpp.llama_log_set(_CALLBACKS[0], None)
_ggml("ggml_set_abort_callback", ctypes.c_void_p, ctypes.c_void_p)(_CALLBACKS[1])
llama_cpp.llama_backend_init()


class Gpu(NamedTuple):
    handle: int
    name: str  # Such as CUDA0.

    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        read = _ggml("ggml_backend_dev_memory", None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
        read(self.handle, ctypes.byref(free), ctypes.byref(total))
        return free.value


def present_gpus() -> list[Gpu]:
    """As in llama.cpp, an integrated one counts only where there is no other."""
    get = _ggml("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)
    kind = _ggml("ggml_backend_dev_type", ctypes.c_int, ctypes.c_void_p)
    name = _ggml("ggml_backend_dev_name", ctypes.c_char_p, ctypes.c_void_p)
    devices = [get(index) for index in range(_ggml("ggml_backend_dev_count", ctypes.c_size_t)())]
    chosen = [each for each in devices if kind(each) == _GPU] or [e for e in devices if kind(e) == _INTEGRATED_GPU]
    return [Gpu(each, name(each).decode()) for each in chosen]


class LlamaModel:
    """A file's weights, which are mapped where they stay on the CPU."""

    def __init__(self, paths: Sequence[Path], gpus: Sequence[Gpu], gpu_layers: int | None, cpu_moe_layers: int) -> None:
        self.path = paths[0]
        self.gpus = gpus
        settings = llama_cpp.llama_model_default_params()
        settings.n_gpu_layers = -1 if gpu_layers is None else gpu_layers
        devices = (ctypes.c_void_p * (len(gpus) + 1))(*(gpu.handle for gpu in gpus))  # Both lists end with nulls.
        settings.devices = ctypes.addressof(devices)
        layers = "|".join(map(str, range(cpu_moe_layers)))
        pattern = ctypes.create_string_buffer(_EXPERTS.format(layers=layers).encode())
        host = _ggml("ggml_backend_cpu_buffer_type", ctypes.c_void_p)()
        overrides = (ctypes.c_void_p * 4)(ctypes.addressof(pattern), host)
        if cpu_moe_layers:
            settings.tensor_buft_overrides = ctypes.addressof(overrides)
        settings.progress_callback = llama_cpp.llama_progress_callback(lambda *_: True)  # Or it logs a dot at a time.
        self._settings = settings, devices, pattern, overrides  # The model keeps pointers to them.

        _errors.clear()
        names = (ctypes.c_char_p * len(paths))(*map(os.fsencode, paths))
        self.handle = handle = llama_cpp.llama_model_load_from_splits(names, len(paths), settings)
        if not handle:
            advice = ". If the GPU is too small, pass --gpu-layers or --n-cpu-moe" if gpus else ""
            raise ModelError(f"llama-cpp-python {VERSION} cannot load {self.path}: {_cause()}{advice}")
        weakref.finalize(self, llama_cpp.llama_model_free, handle).atexit = False
        if llama_cpp.llama_model_has_encoder(handle) or llama_cpp.llama_model_is_diffusion(handle):
            raise _not_causal(self.path)

        self._vocabulary = llama_cpp.llama_model_get_vocab(handle)
        self.width: int = llama_cpp.llama_vocab_n_tokens(self._vocabulary)
        self.size: int = llama_cpp.llama_model_size(handle)  # Bytes.
        self.context_length: int = llama_cpp.llama_model_n_ctx_train(handle)
        self.window: int = llama_cpp.llama_model_n_swa(handle)  # 0 if no layer slides.
        self.has_state: bool = llama_cpp.llama_model_is_recurrent(handle) or llama_cpp.llama_model_is_hybrid(handle)
        count = ctypes.c_int32()
        suppressed = llama_cpp.llama_vocab_get_suppress_tokens(self._vocabulary, ctypes.byref(count))
        self.suppressed_tokens: list[int] = suppressed[: count.value]  # The file says never to draw these.

    def tokenize(self, text: str) -> list[int]:
        """As a raw prompt: with the start token, if the model has one."""
        data = text.encode()
        tokens = (ctypes.c_int32 * (3 * len(data) + 8))()  # A space may become the three bytes of SentencePiece's.
        count = llama_cpp.llama_tokenize(self._vocabulary, data, len(data), tokens, len(tokens), True, False)
        return list(tokens[:count])


class Entry(NamedTuple):
    """One row of a batch. It sees the entries of its first sequence, up to its own position."""

    token: int
    position: int
    sequences: Sequence[int]
    scored: bool = False


@dataclass(frozen=True)
class ContextSettings:
    cache_type: str
    threads: int
    max_rows: int  # In one decode.
    cells: int = CELL_BLOCK
    sequences: int = 1
    max_scored: int = 0  # 0 allows every row.
    snapshots: int = 0  # Rows by which a recurrent state can be rolled back, where its architecture has the means.
    whole_windows: bool = False  # Sliding layers get a cell for every token, in place of a ring.


class Context:
    """One pool of cells, each with the keys and values of a token. Numbered sequences own them, and may share them."""

    def __init__(self, model: LlamaModel, settings: ContextSettings) -> None:
        self.model = model
        self.settings = settings
        fields = llama_cpp.llama_context_default_params()
        fields.n_ctx = settings.cells
        fields.n_seq_max = settings.sequences
        fields.n_batch = fields.n_ubatch = settings.max_rows
        fields.n_outputs_max = settings.max_scored
        fields.n_rs_seq = settings.snapshots
        fields.type_k = fields.type_v = GGMLQuantizationType[settings.cache_type.upper()]
        fields.n_threads = fields.n_threads_batch = settings.threads
        fields.kv_unified = True
        fields.swa_full = settings.whole_windows
        _errors.clear()
        self._handle = handle = llama_cpp.llama_init_from_model(model.handle, fields)
        if not handle:
            raise ModelError(
                f"llama.cpp cannot make a cache of {settings.cells} tokens in {settings.cache_type}: {_cause()}. "
                "Try another --cache-type, or a lower --cache-mb"
            )
        self._batch = llama_cpp.llama_batch_ext_init(handle)
        weakref.finalize(self, _free_context, handle, self._batch, model).atexit = False  # A pass may still be running.
        self._memory = llama_cpp.llama_get_memory(handle)
        self.snapshots: int = llama_cpp.llama_n_rs_seq(handle)
        if not (self._memory and llama_cpp.llama_get_causal_attn(handle)):
            raise _not_causal(model.path)

    def decode(self, entries: Sequence[Entry]) -> Floats:
        """Return the logits [scored, width]. After any error but CellsError, the sequences are in no known state."""
        if len(entries) > self.settings.max_rows:  # llama.cpp would end the process.
            raise ValueError(f"{len(entries)} rows are more than a pass takes")
        batch = self._batch
        _errors.clear()
        llama_cpp.llama_batch_ext_clear(batch)
        for token, position, (first, *others), scored in entries:
            index = llama_cpp.llama_batch_ext_add_token(batch, first, token)
            if index < 0 or not all(llama_cpp.llama_batch_ext_add_seq(batch, index, other) for other in others):
                raise ModelError(f"llama.cpp refused a row with the token {token}")
            llama_cpp.llama_batch_ext_set_pos(batch, index, ctypes.byref(ctypes.c_int32(position)))
            llama_cpp.llama_batch_ext_set_output_logits(batch, index, scored)
        if status := llama_cpp.llama_process(self._handle, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch):
            failure = ModelError(f"llama.cpp failed to run a pass, with status {status}: {_cause()}")
            raise {_NO_CELLS: CellsError(), _OUT_OF_MEMORY: MemoryError()}.get(status, failure)
        llama_cpp.llama_synchronize(self._handle)
        logits = np.empty((sum(entry.scored for entry in entries), self.model.width), np.float32)
        if len(logits):
            if not (source := llama_cpp.llama_get_logits(self._handle)):
                raise _not_causal(self.model.path)
            ctypes.memmove(logits.ctypes.data, source, logits.nbytes)
            logits[:, self.model.suppressed_tokens] = -np.inf
        return logits

    def remove(self, sequence: int, start: int = 0) -> bool:
        """Drop its positions from `start` on. Return False, and change nothing, if a state cannot go back there."""
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, sequence, start, -1))

    def share(self, source: int, destination: int, start: int = 0, end: int = -1) -> None:
        """Add the cells of `source` at these positions to `destination`. It moves no data."""
        llama_cpp.llama_memory_seq_cp(self._memory, source, destination, start, end)

    def first_position(self, sequence: int) -> int:
        """Sliding layers forget the earliest. It is -1 for an empty sequence."""
        return int(llama_cpp.llama_memory_seq_pos_min(self._memory, sequence))

    def save(self, sequence: int, *, partial: bool) -> SavedState:
        """Copy it to the host. `partial` leaves out the layers that attend to the whole text."""
        size: int = llama_cpp.llama_state_seq_get_size_ext(self._handle, sequence, partial)
        state = (ctypes.c_uint8 * size)()
        if not llama_cpp.llama_state_seq_get_data_ext(self._handle, state, len(state), sequence, partial):
            raise ModelError(f"llama.cpp failed to save a cache: {_cause()}")
        return state

    def restore(self, sequence: int, state: SavedState, *, partial: bool) -> bool:
        """Return False if there was no room. The sequence is then in no known state."""
        return bool(llama_cpp.llama_state_seq_set_data_ext(self._handle, state, len(state), sequence, partial))


def _not_causal(path: Path) -> ModelError:
    return ModelError(f"{path} does not write a text token by token: choose a model for text generation")


def _free_context(handle: Any, batch: Any, model: LlamaModel) -> None:
    """It holds `model`, which must outlive the context."""
    llama_cpp.llama_batch_ext_free(batch)
    llama_cpp.llama_free(handle)
