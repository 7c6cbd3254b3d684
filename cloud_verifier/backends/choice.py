"""Loads the backend that the flags ask for, or the fastest that can serve the model."""

import os
from importlib.util import find_spec
from pathlib import Path

from cloud_verifier.backends import Backend, BackendOptions
from sqs_core.errors import InputError, ModelError, UnsupportedError
from sqs_core.model.bundle import is_bundle

_VLLM_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_INSTALL = 'install it with `pip install ".[cloud]"` in the sqs-sd checkout'


def load(target: BackendOptions) -> Backend:
    bundled = is_bundle(Path(target.model).expanduser())
    if bundled and target.backend not in ("auto", "onnx"):
        raise InputError(f"{target.model} is a bundle, which only --backend onnx can serve")
    if target.backend == "vllm":
        return _vllm(target)
    if target.engine_options:
        raise InputError(f"unexpected {target.engine_options[0]!r}: only --backend vllm takes options after --")
    if target.backend == "onnx" or bundled:
        return _onnx(target)
    if target.backend == "auto" and _suits_onnx(target):
        try:
            return _onnx(target)
        except UnsupportedError as error:
            if not _has_torch():
                raise ModelError(f"{error}, so it needs the torch backend: {_INSTALL}") from None
    return _torch(target)


def _has_torch() -> bool:
    return all(find_spec(name) for name in ("torch", "transformers", "accelerate"))


def _suits_onnx(target: BackendOptions) -> bool:
    if target.precision in ("int8", "int4", "bf16"):
        return target.precision != "bf16"
    if target.device is not None or not _has_torch():
        return target.device in (None, "cpu")
    import torch

    return not torch.cuda.is_available()


def _onnx(target: BackendOptions) -> Backend:
    from cloud_verifier.backends.onnx import OnnxBackend
    from sqs_core.model.store import obtain

    if target.precision == "bf16":
        raise InputError("the onnx backend has no bf16: use --backend torch")
    bundle = obtain(target.model, target.precision, target.device or "auto", traced=target.backend == "onnx")
    return OnnxBackend(bundle, **target.placement)


def _torch(target: BackendOptions) -> Backend:
    if not _has_torch():
        raise ModelError(f"the torch backend needs torch, transformers and accelerate: {_INSTALL}")
    from cloud_verifier.backends.torch import TorchBackend

    return TorchBackend(
        target.model,
        precision=target.precision,
        trust_remote_code=target.trust_remote_code,
        cuda_graphs=not target.no_cuda_graphs,
        **target.placement,
    )


def _vllm(target: BackendOptions) -> Backend:
    from cloud_verifier.backends.vllm import VllmBackend

    if target.device:
        raise InputError("vLLM takes no --device: choose its GPUs with CUDA_VISIBLE_DEVICES")
    if target.precision not in (None, *_VLLM_DTYPES):
        raise InputError(f"for {target.precision} on vLLM, name a quantised checkpoint, or pass `-- --quantization`")
    options = [f"--dtype={_VLLM_DTYPES[target.precision]}"] if target.precision else []
    options += [f"--max-model-len={target.context}"] if target.context else []
    options += ["--trust-remote-code"] if target.trust_remote_code else []
    options += target.engine_options
    if target.threads:  # The engine's process inherits these.
        os.environ.update(OMP_NUM_THREADS=str(target.threads), VLLM_CPU_OMP_THREADS_BIND="nobind")
    return VllmBackend(target.model, options, max_batch=target.max_batch, timeout_s=target.engine_timeout)
