"""What config.json and generation_config.json say of any model, whatever runs it."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sqs_core.checkpoint.files import read_json
from sqs_core.errors import InputError, ModelError
from sqs_core.method.sampling import Sampling

_log = logging.getLogger(__name__)

GENERATION_CONFIG = "generation_config.json"
_SAMPLING_NAMES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_TIED_BY_DEFAULT = ("gpt2", "gpt_neo", "gemma", "gemma2", "gemma3", "gemma3_text", "smollm3", "cohere", "cohere2")


def check_causal(model: str, config: Mapping[str, Any]) -> None:
    """A model saved with no head, such as a LlamaModel, passes: its output layer may be its embedding."""
    listed = config.get("architectures") or []
    names = [str(name) for name in (listed if isinstance(listed, list) else [listed])]
    causal = any(re.search("CausalLM|LMHead|ConditionalGeneration|^(?!.*(?i:bert)).*Model$", name) for name in names)
    if config.get("use_bidirectional_attention") is True:
        raise ModelError(f"{model} sets use_bidirectional_attention, so it is not a causal language model")
    if config.get("is_encoder_decoder") or (names and not causal):
        kind = names[0] if names else config.get("model_type")
        raise ModelError(f"{model} is a {kind}, not a causal language model: choose one for text generation")


def text_option(config: Mapping[str, Any], name: str) -> Any:
    """A vision-language model keeps the options of its language model under `text_config`."""
    inner = config.get("text_config")
    return inner.get(name) if config.get(name) is None and isinstance(inner, dict) else config.get(name)


def context_length(config: Mapping[str, Any]) -> int | None:
    return next(filter(None, (text_option(config, name) for name in _CONTEXT_NAMES)), None)


def is_tied(config: Mapping[str, Any]) -> bool:
    """Whether the output layer is the embedding."""
    stated = text_option(config, "tie_word_embeddings")
    return config.get("model_type") in _TIED_BY_DEFAULT if stated is None else bool(stated)


def quantisation(config: Mapping[str, Any]) -> str:
    """The method by which the weights are quantised, or ""."""
    settings = text_option(config, "quantization_config")
    return str(settings.get("quant_method", "quantised")) if settings else ""


def token_id(config: Mapping[str, Any], name: str) -> int:
    """The id of a special token such as "bos_token", or -1 if there is none or there are several."""
    index = text_option(config, f"{name}_id")
    if not isinstance(index, int | list | None):
        raise ModelError(f"{name}_id in config.json must be a whole number")
    return index if isinstance(index, int) else -1


def end_tokens(folder: Path, config: Mapping[str, Any]) -> list[int]:
    generation = read_json(folder / GENERATION_CONFIG)
    stated = generation.get("eos_token_id", text_option(config, "eos_token_id"))
    ends = [end for end in (stated if isinstance(stated, list) else [stated]) if end is not None]
    if not all(isinstance(end, int) for end in ends):
        path = folder / (GENERATION_CONFIG if "eos_token_id" in generation else "config.json")
        raise ModelError(f"eos_token_id in {path} must be a whole number or a list of them")
    return ends


def sampling_settings(stated: Mapping[str, Any], origin: Path) -> dict[str, float]:
    """The sound settings among those of a generation config, by the names of `Sampling`.

    `do_sample: false` means greedy, as in transformers. Where it is absent, what is stated applies, as in vLLM.
    """
    settings: dict[str, Any] = {}
    for name in _SAMPLING_NAMES:
        value: Any = stated.get(name)
        if value is None:
            continue
        try:
            if type(value) not in (int, float) or (name == "top_k" and value % 1):
                raise InputError(f"{name} cannot be {value!r:.40}")
            value = max(0, int(value)) if name == "top_k" else value  # vLLM and llama.cpp turn it off with -1.
            Sampling(**{name: value})
            settings[name] = value
        except InputError as error:
            _log.warning("warning: a setting in %r is ignored: %s", str(origin), error)
    if not isinstance(stated.get("do_sample"), bool | None):
        _log.warning("warning: a setting in %r is ignored: do_sample must be true or false", str(origin))
    return settings | ({"temperature": 0} if stated.get("do_sample") is False else {})
