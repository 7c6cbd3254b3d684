"""Loads a checkpoint with transformers, onto the devices present."""

import pickle
import sys
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

from sqs_core.checkpoint import Checkpoint
from sqs_core.checkpoint.config import quantisation
from sqs_core.checkpoint.weights import count_parameters
from sqs_core.errors import InputError, ModelError
from sqs_core.model.converted import converted
from sqs_core.model.memory import BYTES_PER_WEIGHT, free_memory, too_large

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def choose_device(wanted: str | None) -> torch.device:
    try:
        device = torch.device(wanted or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise InputError(f"--device must be cpu, cuda, cuda:N or another of torch's, not {wanted!r}") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"torch {torch.__version__} sees no {device}: check the driver, or pass --device cpu")
    return device


def own_precision(checkpoint: Checkpoint, device: torch.device) -> str:
    """One that holds the checkpoint's values, and that the device computes in well."""
    precision = checkpoint.precision() if device.type == "cuda" else "fp32"
    if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "fp16" if quantisation(checkpoint.config) else "fp32"  # fp16 lacks bf16's range.
    return precision


def load_model(
    checkpoint: Checkpoint, wanted: str | None, device: torch.device, trust_remote_code: bool
) -> tuple[Any, str]:
    """Return the model and its precision."""
    name = checkpoint.model
    config = checkpoint.config
    if wanted not in (None, *DTYPES):
        raise InputError(f"for {wanted}, use --backend onnx or a quantised checkpoint: torch has {', '.join(DTYPES)}")
    known = config.get("model_type") in transformers.CONFIG_MAPPING
    if config.get("auto_map") and not (known or trust_remote_code):
        raise ModelError(f"{name} needs code from its own repository: read it, then pass --trust-remote-code")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    snapshot = checkpoint.source.snapshot
    source = name if snapshot else checkpoint.folder
    common = {"revision": snapshot.commit if snapshot else "main", "trust_remote_code": trust_remote_code}
    loader = _loader(config)
    free = free_on(device)
    try:
        if quantisation(config):  # Its size is known only once it has loaded.
            parameters = 0
        elif checkpoint.is_plain:
            with torch.device("meta"):
                settings = AutoConfig.from_pretrained(source, **common)
                parameters = loader.from_config(settings, trust_remote_code=trust_remote_code).num_parameters()
        else:
            parameters = count_parameters(checkpoint.weights())
        # A GPU's precision is read from the weights, so a model that fits in none is refused before their download.
        never_fits = device.type == "cuda" and 2 * parameters > free
        precision = wanted or ("bf16" if never_fits else own_precision(checkpoint, device))
        if (size := parameters * BYTES_PER_WEIGHT[precision]) > free:
            raise _too_large(name, size, precision, free, device)
        loaded: Any = loader.from_pretrained(
            source if checkpoint.is_plain else converted(checkpoint, precision),
            dtype=DTYPES[precision],
            device_map="auto" if device == torch.device("cuda") else device,  # Plain cuda spreads it over every GPU.
            output_loading_info=True,
            **common,
        )
    except ModelError:
        raise
    except pickle.UnpicklingError:  # torch's own message advises loading it unsafely.
        raise ModelError(
            f"a .bin file of {name} is damaged, or holds more than tensors and could run code, so it was not loaded. "
            "Get the model as safetensors"
        ) from None
    except Exception as error:  # Each quantiser and file format has errors of its own.
        raise ModelError(f"transformers cannot load {name}: {error}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{name} has no tensor {missing[0]}, and transformers would fill it with random values")
    if device.type == "cuda" and not all(weight.is_cuda for weight in model.parameters()):  # accelerate spilled some.
        raise _too_large(name, model.get_memory_footprint(), precision, free, device)
    return model, precision


def _loader(config: dict[str, Any]) -> Any:
    """A vision-language model is loaded whole, and then given only text."""
    kind = config.get("model_type")
    sees = kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    causal = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return AutoModelForImageTextToText if sees and not causal else AutoModelForCausalLM


def free_on(device: torch.device) -> int:
    if device.type != "cuda":
        return free_memory() if device.type in ("cpu", "mps") else sys.maxsize  # Another maker's GPU is not asked.
    gpus = range(torch.cuda.device_count()) if device.index is None else [device.index]
    return sum(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)


def _too_large(name: str, size: float, precision: str, free: int, device: torch.device) -> ModelError:
    advice = "Pass --precision bf16, which takes half" if precision == "fp32" else "Take a smaller or quantised model"
    place = "the GPU" if device.type == "cuda" else "this machine's memory"
    return too_large(name, size, precision, free, place, advice)
