"""Loads the backend that the flags ask for, or the fastest that can serve the model."""

import logging
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from packaging.version import Version

from cloud_verifier.backends import Backend, BackendOptions
from sqs_core.checkpoint.source import find, names_gguf
from sqs_core.errors import InputError, ModelError, UnsupportedError
from sqs_core.model.bundle import is_bundle

_log = logging.getLogger(__name__)

# Each is a module here with a `load(options)`. Beside it are the packages that it imports, and the extra that has them.
BACKENDS: dict[str, tuple[tuple[str, ...], str]] = {
    "onnx": ((), ""),
    "torch": (("torch", "transformers", "accelerate"), "cloud"),
    "vllm": ((), "vllm"),  # Only its engine's process imports vLLM.
    "llama": (("llama_cpp",), "llama"),
}
_LLAMA_OPTIONS = "gpu_layers", "n_cpu_moe", "cache_type"
_MIN_TRANSFORMERS = Version("5.27")  # As in the extra `cloud`.
_NVIDIA_DEVICE = Path("/dev/nvidiactl")


def load(options: BackendOptions) -> Backend:
    bundled = is_bundle(Path(options.model).expanduser())
    if bundled and options.backend not in ("auto", "onnx"):
        raise InputError(f"{options.model} is a bundle, which only --backend onnx can serve")
    if options.engine_options and options.backend != "vllm":
        raise InputError(f"unexpected {options.engine_options[0]!r}: only --backend vllm takes options after --")
    for_llama = suits_llama(options)
    llama_flags = [f"--{name.replace('_', '-')}" for name in _LLAMA_OPTIONS if getattr(options, name) is not None]
    if options.backend == "llama" or (for_llama and (llama_flags or not _missing("llama"))):
        return _load("llama", options)
    if llama_flags:
        raise InputError(f"{llama_flags[0]} is only for the llama backend, which serves a GGUF file as it is")
    if options.backend != "auto":
        return _load(options.backend, options)
    if for_llama:
        with suppress(ModelError):  # An export may have outlived its file.
            _advise_llama(options.model)
    if bundled or suits_onnx(options):
        try:
            return _load("onnx", options)
        except UnsupportedError as error:
            if missing := _missing("torch"):
                raise ModelError(f"{error}, and {missing}") from None
    return _load("torch", options)


def _load(name: str, options: BackendOptions) -> Backend:
    if missing := _missing(name):
        raise ModelError(missing)
    backend: Backend = import_module(f"cloud_verifier.backends.{name}").load(options)
    if options.device is None and " on cpu" in backend.info.runtime and _NVIDIA_DEVICE.exists():
        advice = "check that the driver's libraries are on LD_LIBRARY_PATH and that the backend is built for CUDA"
        _log.warning(
            "serving from the CPU beside a GPU", extra={"fields": {"advice": f"{advice}, or pass --device cpu"}}
        )
    return backend


def _missing(name: str) -> str:
    """What to install for a backend, or ""."""
    packages, extra = BACKENDS[name]
    if name == "torch" and find_spec("vllm") and Version(version("transformers")) < _MIN_TRANSFORMERS:
        return f"the torch backend needs transformers {_MIN_TRANSFORMERS}, too new for vLLM: pass --backend vllm"
    if all(map(find_spec, packages)):
        return ""
    return f'the {name} backend needs {", ".join(packages)}: run `pip install ".[{extra}]"` in the sqs-sd checkout'


def suits_llama(options: BackendOptions) -> bool:
    """Whether `auto` would take it, if it is installed."""
    return options.backend == "auto" and not options.precision and names_gguf(options.model)


def _advise_llama(model: str) -> None:
    from sqs_core.checkpoint.gguf.file import GgufFile  # The `gguf` package is slow to import.

    file = GgufFile(find(model).path)
    size = sum(path.stat().st_size for path in file.paths)
    saving = f"{size / 1e9:.3g} GB as it is, and {4 * file.parameters() / 1e9:.3g} GB in fp32"
    _log.warning("unpacking the file", extra={"fields": {"memory": saving, "advice": _missing("llama")}})


def suits_onnx(options: BackendOptions) -> bool:
    if options.precision in ("int8", "int4", "bf16"):
        return options.precision != "bf16"
    if options.device is not None or _missing("torch"):
        return options.device in (None, "cpu")
    import torch

    return not torch.cuda.is_available()
