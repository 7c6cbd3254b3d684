"""Merges a LoRA adapter of peft's into the weights of its base."""

import math
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sqs_core.checkpoint.config import is_tied
from sqs_core.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json, reading
from sqs_core.checkpoint.weights import OUTPUT, Array, Weight, Weights, bare_name, embedding_name, is_table, read_file
from sqs_core.errors import ModelError

_USE_PEFT = "merge it with peft's `merge_and_unload`, and save that model"
# With any of these, the model is not its base plus a product for each layer.
_UNMERGEABLE = re.compile(
    r"alora_invocation_tokens|layer_replication|target_parameters|trainable_token_indices|use_\w+|\w+_config"
)
# Except these, which are merged here, or shape only the training.
_MERGEABLE = re.compile(r"use_(rslora|dora)|(astra|corda|eva|loftq|lora_ga|megatron|monteclora|runtime|velora)_config")
# The ways to start a training run that leave the base as it is. Others, such as PiSSA, subtract from it.
_KEEPS_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_PART = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight|(\.bias))?")
# GPT-2 stores these as [inputs, outputs]. peft goes by the layer, whatever fan_in_fan_out says.
_TRANSPOSED = re.compile(r"\.(c_attn|c_proj|c_fc)$")


class Adapter:
    def __init__(self, folder: Path) -> None:
        self._path = folder / ADAPTER_CONFIG
        self._fields = fields = read_json(self._path)
        if (kind := fields.get("peft_type", "LORA")) != "LORA":
            raise ModelError(f"{folder} is an adapter of type {kind}, and only LoRA is merged: {_USE_PEFT}")
        if (task := fields.get("task_type")) not in (None, "CAUSAL_LM"):
            raise ModelError(f"{folder} is an adapter for {task}: choose one for text generation (CAUSAL_LM)")
        refused = [key for key in fields if fields[key] and _UNMERGEABLE.fullmatch(key) and not _MERGEABLE.match(key)]
        if str(fields.get("init_lora_weights")).lower() not in _KEEPS_BASE:
            refused.append("init_lora_weights")
        if refused:
            raise ModelError(f"{refused[0]} = {str(fields[refused[0]])[:60]} in {self._path} is not read: {_USE_PEFT}")
        path = next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()), None)
        if path is None:
            raise ModelError(f"{folder} has no {ADAPTER_WEIGHTS[0]}: copy it there, beside {ADAPTER_CONFIG}")

        self._parts: dict[str, dict[str, Weight]] = {}  # By module, and then "A", "B" and so on.
        self._whole: Weights = {}  # Tensors that replace the base's.
        for key, weight in read_file(path).items():
            name = key.removeprefix("base_model.model.")
            if found := _PART.fullmatch(name):
                self._parts.setdefault(found[1], {})[found[2] + (found[3] or "")] = weight
            else:
                self._whole[name.replace(".base_layer.", ".")] = weight
        if not self._parts and not self._whole:
            raise ModelError(f"{path} holds no tensors: save the adapter again")

    def config(self, base: dict[str, Any]) -> dict[str, Any]:
        """The merged model's. An adapter that was trained with more tokens brings its own embedding."""
        changes: dict[str, Any] = {"tie_word_embeddings": False} if self._unties(base) else {}
        if name := embedding_name(self._whole):
            changes["vocab_size"] = self._whole[name].shape[0]
        inner = base.get("text_config")
        return base | changes | ({"text_config": inner | changes} if isinstance(inner, dict) else {})

    def _unties(self, base: Mapping[str, Any]) -> bool:
        """Whether it gives a tied model an output layer of its own."""
        changed = [*self._whole, *(f"{module}.weight" for module in self._parts)]
        return is_tied(base) and any(map(is_table, changed))

    def merge(self, base: Weights, config: Mapping[str, Any]) -> Weights:
        weights = dict(base)
        names = {bare_name(name): name for name in base}
        embedding = embedding_name(base)
        output = names.setdefault(OUTPUT, OUTPUT)
        tied = is_tied(config) and embedding is not None
        if embedding and tied and self._unties(config):
            weights.setdefault(output, base[embedding])

        def find(name: str) -> str:
            if (found := names.get(bare_name(name))) not in weights:
                raise self._misfit(f"the base has no tensor {name}")
            return str(found)

        for name, weight in self._whole.items():
            target = find(name)
            resizable = int(is_table(name))
            if weight.shape[resizable:] != weights[target].shape[resizable:]:
                raise self._misfit(f"its {name} is {weight.shape}, and the base's is {weights[target].shape}")
            weights[target] = weight
            if embedding and tied and is_table(name) and self._stays_tied(name):
                weights[embedding] = weights[output] = weight
        if embedding and output in weights and weights[output].shape != weights[embedding].shape:
            raise self._misfit("its embedding and its output layer have different numbers of tokens")

        for module, parts in self._parts.items():
            target = find(f"{module}.weight")
            transposed = config.get("model_type") == "gpt2" and bool(_TRANSPOSED.search(module))
            weights[target], scale = self._merged(module, weights[target], parts, transposed)
            if "B.bias" in parts:
                bias = weights[target := find(f"{module}.bias")]
                weights[target] = Weight(bias.shape, partial(_add_bias, bias, parts["B.bias"], scale))
        return weights

    def _stays_tied(self, name: str) -> bool:
        """A module in modules_to_save is a copy, so its twin keeps the base's values."""
        with reading("modules_to_save", self._path):
            copied = name.removesuffix(".weight").endswith(tuple(self._fields.get("modules_to_save") or ()))
        return not copied or bool(self._fields.get("ensure_weight_tying"))

    def _merged(self, module: str, base: Weight, parts: Mapping[str, Weight], transposed: bool) -> tuple[Weight, float]:
        is_embedding = "embedding_A" in parts
        a, b = (parts.get(f"embedding_{name}" if is_embedding else name) for name in "AB")
        magnitude = parts.get("magnitude_vector")
        if not a or not b or bool(magnitude) != bool(self._fields.get("use_dora")):
            raise ModelError(f"the tensors for {module} are not those that {self._path} calls for: save it again")
        with reading("a rank and an alpha", self._path):
            rank = self._option("rank_pattern", module, self._fields.get("r", 8))
            alpha = self._option("alpha_pattern", module, self._fields.get("lora_alpha", 8))
            if a.shape[:1] != (rank,):
                raise ModelError(f"{self._path} gives {module} rank {rank!r}, but its tensor is {a.shape}: mend `r`")
            scale = float(alpha / (math.sqrt(rank) if self._fields.get("use_rslora") else rank))
        transposed = transposed or is_embedding
        shape = base.shape[::-1] if transposed else base.shape
        if (b.shape, a.shape) != ((shape[0], rank), (rank, shape[-1])) or (magnitude and magnitude.shape != shape[:1]):
            raise self._misfit(f"its {module} is {(b.shape[0], a.shape[-1])}, and the base's is {shape}")

        def read() -> Array:
            weight = base.read().T if transposed else base.read()  # [outputs, inputs]
            weight = weight + (b.read() * np.float32(scale)) @ a.read()
            if magnitude:  # DoRA learns the length of each row apart from its direction.
                weight *= (magnitude.read() / np.linalg.norm(weight, axis=1))[:, None]
            return np.ascontiguousarray(weight.T if transposed else weight)

        return Weight(base.shape, read), scale

    def _option(self, patterns: str, module: str, default: Any) -> Any:
        """The first pattern that matches the end of the module's name counts."""
        for pattern, value in (self._fields.get(patterns) or {}).items():
            try:
                if re.match(rf"(.*\.)?({pattern})$", module):
                    return value
            except re.error:
                raise ModelError(f"{pattern!r} in {patterns} of {self._path} is not a regular expression") from None
        return default

    def _misfit(self, cause: str) -> ModelError:
        return ModelError(
            f"the adapter does not fit its base, since {cause}: check base_model_name_or_path in {self._path}"
        )


def _add_bias(base: Weight, bias: Weight, scale: float) -> Array:
    return base.read() + np.float32(scale) * bias.read()
