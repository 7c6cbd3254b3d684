"""The three forms in which a model comes. Each gives a config, weights and text as transformers has them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from sqs_core.checkpoint import config, files
from sqs_core.checkpoint.files import TOOL_TEMPLATE, read_json, read_text, reading
from sqs_core.checkpoint.lora import Adapter
from sqs_core.checkpoint.source import Location, find
from sqs_core.checkpoint.tokenizer import TextSetup, convert_tokenizer, read_tokenizer
from sqs_core.checkpoint.tokenizer_config import STANDARD_NAMES, TokenizerConfig
from sqs_core.checkpoint.weights import Weights, read_folder
from sqs_core.errors import ModelError

_FILES = {"default": "chat_template.jinja", "tool_use": TOOL_TEMPLATE}
# AutoTokenizer reads only the first. The processors of vision-language models wrote the others.
_HOLDERS = ("tokenizer_config.json", "chat_template.json", "processor_config.json")


class Format(Protocol):
    sources: list[Location]
    config: dict[str, Any]

    def weights(self) -> Weights: ...

    def sampling(self) -> dict[str, float]: ...

    def text(self, width: int, trust_remote_code: bool) -> TextSetup: ...


def open_format(source: Location) -> Format:
    if source.is_gguf:
        from sqs_core.checkpoint.gguf import Gguf  # The `gguf` package is slow to import.

        return Gguf(source)
    return Merged(source) if source.is_adapter else Plain(source)


class Plain:
    """A folder as transformers saves it."""

    def __init__(self, source: Location) -> None:
        if not source.has_config:
            raise ModelError(
                f"{source.model} has no config.json, {files.ADAPTER_CONFIG} or GGUF file, "
                "so it is neither a model nor a bundle"
            )
        self.sources = [source]
        self.config = files.read_json(source.path / "config.json")
        config.check_causal(source.model, self.config)

    def with_weights(self) -> Path:
        (source,) = self.sources
        if snapshot := source.snapshot:  # Of several forms, only the one that transformers would load.
            snapshot.download([name for name in files.WEIGHTS if name in snapshot.names][:1])
            snapshot.download(files.weight_files(source.path, self.config) or files.WEIGHTS[:1])
        return source.path

    def weights(self) -> Weights:
        return read_folder(self.with_weights(), self.config)

    def sampling(self) -> dict[str, float]:
        return _read_sampling(self.sources[0])

    def text(self, width: int, trust_remote_code: bool) -> TextSetup:
        return _read_text(self.sources[0], self.config, width, trust_remote_code)


class Merged:
    """A LoRA adapter on its base."""

    def __init__(self, source: Location) -> None:
        self._adapter = Adapter(source.path)
        name, branch = source.base()
        try:
            base = find(name, branch)
        except ModelError as error:
            raise ModelError(f"the base of {source.model} is missing ({error}): {source.mend_base}") from None
        if base.is_adapter and not base.has_config:
            raise ModelError(f"the base of {source.model} is an adapter itself: {source.mend_base}")
        self._base: Format = open_format(base) if base.is_gguf else Plain(base)
        if method := config.quantisation(self._base.config):
            raise ModelError(f"the base {name} is quantised ({method}): {source.mend_base} in full precision")
        self.sources = [source, base]
        self.config = self._adapter.config(self._base.config)

    def weights(self) -> Weights:
        return self._adapter.merge(self._base.weights(), self._base.config)

    def sampling(self) -> dict[str, float]:
        return _read_sampling(self.sources[0]) or self._base.sampling()

    def text(self, width: int, trust_remote_code: bool) -> TextSetup:
        """What the adapter's folder has of tokenizer, templates and end tokens comes before the base's."""
        own, base = self.sources
        if not own.has_tokenizer:
            text = self._base.text(width, trust_remote_code)
            ends = config.end_tokens(own.path, {}) or text.ends
            return replace(text, ends=ends, templates=read_templates(own.path) or text.templates)
        text = _read_text(own, self.config, width, trust_remote_code)
        ends = config.end_tokens(own.path, {}) or config.end_tokens(base.path, self.config)
        return replace(text, ends=text.ends + ends, templates=text.templates or read_templates(base.path))


def _read_sampling(source: Location) -> dict[str, float]:
    path = source.path / config.GENERATION_CONFIG
    return config.sampling_settings(files.read_json(path), path)


def _read_text(source: Location, fields: dict[str, Any], width: int, trust_remote_code: bool) -> TextSetup:
    folder = source.path
    settings = TokenizerConfig(folder, fields)
    named = {name: token.content for name, token in settings.named.items()}
    if (tokenizer := read_tokenizer(folder, settings)) is None:
        place, commit = (source.model, source.snapshot.commit) if source.snapshot else (str(folder), None)
        tokenizer, named = convert_tokenizer(place, commit, trust_remote_code)
    tokenizer.no_truncation()
    tokenizer.no_padding()

    ids = tokenizer.get_vocab()
    if not ids:
        raise ModelError(f"the tokenizer in {folder} has no tokens: download it again")
    size = min(width, max(ids.values()) + 1)
    for name in STANDARD_NAMES:
        # A tokenizer class may have a default token that this model has no row for.
        if name not in settings.fields and ids.get(named.get(name, ""), size) >= size:
            named.pop(name, None)
            index = config.token_id(fields, name)
            if 0 <= index < size and (token := tokenizer.id_to_token(index)):
                named[name] = token
    ends = [*config.end_tokens(folder, fields), ids.get(named.get("eos_token", ""), -1)]
    return TextSetup(tokenizer, named, ends, read_templates(folder), read_response_template(folder))


def read_templates(folder: Path) -> dict[str, str]:
    """The chat templates by name. One with no name is "default"."""
    if templates := {name: read_text(folder / file) for name, file in _FILES.items() if (folder / file).is_file()}:
        return templates
    for name in _HOLDERS:
        given = read_json(folder / name).get("chat_template")
        with reading("chat_template", folder / name):
            if isinstance(given, list):
                given = {entry["name"]: entry["template"] for entry in given}
            named = given if isinstance(given, dict) else {"default": given}
            if not all(isinstance(named.get(key), str | None) for key in _FILES):
                raise TypeError
        if templates := {key: str(named[key]) for key in _FILES if named.get(key)}:
            return templates
    return {}


def read_response_template(folder: Path) -> str | None:
    """As JSON. transformers does not read `response_schema`, its forerunner."""
    template = read_json(folder / "tokenizer_config.json").get("response_template")
    return json.dumps(template, ensure_ascii=False) if template else None
