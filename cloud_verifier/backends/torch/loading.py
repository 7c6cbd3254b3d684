"""Loads a checkpoint with transformers, onto the devices present."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from export.checkpoint import check_causal, locate, read_json
from sqs_core.errors import InputError, ModelError

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def choose_device(wanted: str | None) -> torch.device:
    try:
        device = torch.device(wanted or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise InputError(f"--device must be cpu, cuda, cuda:N or another of torch's, not {wanted!r}") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"torch {torch.__version__} sees no {device}: check the driver, or pass --device cpu")
    return device


def choose_precision(wanted: str | None, device: torch.device) -> str:
    if wanted is None and device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if wanted not in (None, *DTYPES):
        raise InputError(f"for {wanted}, use --backend onnx or a quantised checkpoint: torch has {', '.join(DTYPES)}")
    return wanted or "fp32"


def load_model(name: str, precision: str, device: torch.device, trust_remote_code: bool) -> tuple[Any, Path]:
    """Return the model, and the folder with its other files."""
    folder = locate(name, weights=False)
    check_causal(name, config := read_json(folder / "config.json"))
    known = config.get("model_type") in transformers.CONFIG_MAPPING
    if config.get("auto_map") and not (known or trust_remote_code):
        raise ModelError(f"{name} needs code from its own repository: read it, then pass --trust-remote-code")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder if Path(name).expanduser().is_dir() else name,
            dtype=DTYPES[precision],
            device_map="auto" if device == torch.device("cuda") else device,  # Plain cuda spreads it over every GPU.
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    except Exception as error:  # Each quantiser and file format has errors of its own.
        raise ModelError(f"transformers cannot load {name}: {error}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{name} has no tensor {missing[0]}, and transformers would make one up")
    return model, folder


def converted_tokenizer(name: str, folder: Path, trust_remote_code: bool) -> Tokenizer | None:
    """For a checkpoint that has only SentencePiece's file."""
    if any((folder / file).is_file() for file in ("tokenizer.json", "merges.txt")):
        return None
    try:
        converted: Tokenizer = AutoTokenizer.from_pretrained(
            name, trust_remote_code=trust_remote_code
        ).backend_tokenizer
    except Exception as error:
        raise ModelError(f"transformers cannot make a tokenizer.json for {name}: {error}") from error
    return converted
