"""Rotary positions, plain or scaled."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from export.config import Config
from export.transformer import Rotary
from sqs_core.checkpoint.weights import Array
from sqs_core.errors import UnsupportedError

RopeOptions = Mapping[str, Any]

_TRAINED = "original_max_position_embeddings"
# transformers ignores those that the kind of scaling has no use for.
_OPTIONS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor", _TRAINED),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"),
}


def read_rotary(config: Config, head_size: int, *, partial: bool = False, aliases: RopeOptions | None = None) -> Rotary:
    """The rotary positions of a model that has one kind. `aliases` gives a family's own names for kinds of scaling."""
    # transformers 4 wrote rope_theta and rope_scaling, and 5 joins them as rope_parameters.
    joined = config.get("rope_parameters", {})
    name = "rope_scaling" if config.get("rope_scaling", None) else "rope_parameters"
    options = {"rope_theta": config.get("rope_theta", 10000.0), **(config.get("rope_scaling", None) or joined)}
    if _TRAINED in config:
        options[_TRAINED] = config.get(_TRAINED, None)
    if partial:
        share = options.pop("partial_rotary_factor", config.get("partial_rotary_factor", 1))
        turned = int(head_size * share)
        if turned not in (head_size, *range(16, head_size, 16)):
            raise UnsupportedError(
                f"partial_rotary_factor = {share} must give a multiple of 16 of {head_size} channels"
            )
        head_size = turned
    else:
        config.one_of("partial_rotary_factor", [1], 1)
    if aliases and _kind(options) in aliases:
        options["rope_type"] = aliases[_kind(options)]
    return scaled_rotary(config, name, options, head_size)


def scaled_rotary(config: Config, name: str, options: RopeOptions, size: int) -> Rotary:
    """Turn `size` channels of each head as `options` say. `name` is the field of `config` to blame for them."""
    context = config.get("max_position_embeddings", 2048)
    options = {_TRAINED: context} | {key: value for key, value in options.items() if value is not None}
    if _kind(options) not in _KINDS or options.get("partial_rotary_factor", 1) != 1 or set(options) - _OPTIONS:
        raise config.refusal(name)
    with np.errstate(all="ignore"):
        exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
        plain = np.asarray(1 / np.float32(options["rope_theta"]) ** exponents, np.float32)
        try:
            rotary = _KINDS[_kind(options)](plain, options, context)
        except KeyError as error:
            raise ValueError(f"{name} has no {error.args[0]}") from None
    if not np.isfinite(rotary.frequencies).all():
        raise ValueError(f"rope_theta and the factors in {name} must be positive")
    return rotary


def _kind(options: RopeOptions) -> Any:
    return options.get("rope_type", options.get("type", "default"))


def _unscaled(plain: Array, options: RopeOptions, context: int) -> Rotary:
    return Rotary(plain, context)


def _linear(plain: Array, options: RopeOptions, context: int) -> Rotary:
    return Rotary(plain / options["factor"], context)


def _llama3(plain: Array, options: RopeOptions, context: int) -> Rotary:
    """High frequencies are left as they are, low ones are scaled, and those between are blended."""
    low = options["low_freq_factor"]
    kept = np.clip((options[_TRAINED] * plain / (2 * math.pi) - low) / (options["high_freq_factor"] - low), 0, 1)
    return Rotary(kept * plain + (1 - kept) * (plain / options["factor"]), context)


def _yarn(plain: Array, options: RopeOptions, context: int) -> Rotary:
    """YaRN (Peng et al.) blends by a frequency's index, and sharpens attention to make up for the longer text."""
    trained = options[_TRAINED]
    factor = options.get("factor", context / trained)

    def index_with(turns: float) -> float:
        """The index of the frequency that makes this many turns over the trained length."""
        return len(plain) * math.log(trained / (2 * math.pi * turns)) / math.log(options["rope_theta"])

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = index_with(options.get("beta_fast") or 32)
    last = index_with(options.get("beta_slow") or 1)
    if options.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * len(plain) - 1)
    scaled = np.clip((np.arange(len(plain), dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)
    amplitude = sharpening(1)
    if options.get("mscale") and options.get("mscale_all_dim"):
        amplitude = sharpening(options["mscale"]) / sharpening(options["mscale_all_dim"])
    # Qwen's instructions add the factor to a config, and leave max_position_embeddings at the trained length.
    context = max(context, int(factor * trained))
    return Rotary(scaled * (plain / factor) + (1 - scaled) * plain, context, options.get("attention_factor", amplitude))


def _longrope(plain: Array, options: RopeOptions, context: int) -> Rotary:
    """Past the trained length, transformers reads the whole text again with the long factors.

    A cache cannot follow that, so the context ends there.
    """
    trained = options[_TRAINED]
    factors = options["short_factor"]
    if len(factors) != len(plain):
        raise ValueError(f"short_factor must have {len(plain)} numbers, not {len(factors)}")
    amplitude = math.sqrt(1 + math.log(max(options.get("factor", context / trained), 1)) / math.log(trained))
    if factors != options["long_factor"]:
        context = min(context, trained)
    frequencies = np.asarray(plain / np.array(factors, np.float32), np.float32)
    return Rotary(frequencies, context, options.get("attention_factor", amplitude))


_KINDS: dict[str, Callable[[Array, RopeOptions, int], Rotary]] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # It begins to scale only past the context.
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "yarn": _yarn,
}
