"""Prompts for the benchmarks. Those in the package are model-written."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from itertools import zip_longest
from pathlib import Path
from typing import Any

from edge_runtime.options import Options
from sqs_core.errors import InputError
from sqs_core.method.sampling import Sampling
from sqs_core.plumbing.terminal import decode_text, note

_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_KEYS = ("prompt", "kind", "raw", "prediction", "json_schema", "tools")
_FORMAT = 'one {"prompt": "..."} a line, in a file named *.jsonl'


@dataclass(frozen=True)
class BenchPrompt:
    text: str
    kind: str
    raw: bool
    prediction: str = ""
    json_schema: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The client's keywords that, with the text, decide the answer."""
        return {"raw": self.raw, "json_schema": self.json_schema, "tools": self.tools}


def full_sampling(temperature: float) -> dict[str, Any]:
    """Every sampling option, so that none comes from the checkpoint's generation_config.json."""
    return asdict(Sampling(temperature)) | {"logit_bias": {}}


def any_schema(prompts: Iterable[BenchPrompt]) -> bool:
    return any(prompt.json_schema is not None for prompt in prompts)


def read_prompts(
    path: Path | None, kinds: Collection[str], count: int | None, usual: int | None = None
) -> list[BenchPrompt]:
    """The prompts that `choose_prompts` takes from a file."""
    prompts = read_all_prompts(path)
    return [prompts[index] for index in choose_prompts(prompts, kinds, count, usual)]


def read_all_prompts(path: Path | None) -> list[BenchPrompt]:
    """In file order. The file's name alone decides how it is read: as JSON Lines, or as one raw prompt a line."""
    path = path or Path(__file__).with_name("prompts.jsonl")
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise InputError(f"{path} is a table, which is not read: save {_FORMAT}")
    text = decode_text(path.read_bytes(), str(path))
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise InputError(f"{path} holds no prompts")
    if path.suffix.lower() in _JSON_SUFFIXES:
        if isinstance(array := _json_or_none(text), list) and array:
            return [_prompt(item, f"{path}, item {number}") for number, item in enumerate(array, 1)]
        return [_parse(line, f"{path}, line {number}") for number, line in lines.items()]
    first = next(iter(lines.values()))
    if any(isinstance(_json_or_none(part), dict | list) for part in (first, text)):
        raise InputError(f"{path} holds JSON, but only a file named *.jsonl or *.json is read as that: rename it")
    if "prompt" in (cell.strip(' "').lower() for cell in first.replace("\t", ",").replace(";", ",").split(",")):
        raise InputError(f"{path} starts with a table's header, and tables are not read: save {_FORMAT}")
    return [BenchPrompt(line, "text", raw=True) for line in lines.values()]


def choose_prompts(
    prompts: Sequence[BenchPrompt], kinds: Collection[str], count: int | None, usual: int | None = None
) -> list[int]:
    """The indices of `count` prompts, taken from each kind in turn. With no `count`, up to `usual` or else all."""
    by_kind: dict[str, list[int]] = {}
    for index, prompt in enumerate(prompts):
        by_kind.setdefault(prompt.kind, []).append(index)
    if unknown := set(kinds) - by_kind.keys():
        raise InputError(f"there are no prompts of kind {min(unknown)!r}, only {', '.join(by_kind)}")
    groups = [group for kind, group in by_kind.items() if not kinds or kind in kinds]
    chosen = [index for turn in zip_longest(*groups) for index in turn if index is not None]
    if count and count > len(chosen):
        note(f"warning: --count asks for {count} prompts, and there are only {len(chosen)}: each is run once")
    return chosen[: count or usual]


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _parse(line: str, place: str) -> BenchPrompt:
    try:
        return _prompt(json.loads(line), place)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{place} is not one JSON object: {error}") from None


def _prompt(item: object, place: str) -> BenchPrompt:
    """Other keys, such as a source, are ignored, unless one looks like a misspelling of ours."""
    if not isinstance(item, dict):
        raise InputError(f'{place} needs an object with a "prompt" string')
    for key in item.keys() - _KEYS:
        if meant := get_close_matches(key.strip().lower(), [name for name in _KEYS if name not in item], 1, 0.85):
            raise InputError(f'{place} has the key {key!r}: spell it "{meant[0]}"')
    if not isinstance(item.get("prompt"), str) or not item["prompt"].strip():
        raise InputError(f'{place} needs an object with a "prompt" string')
    if not isinstance(raw := item.get("raw") or False, bool):
        raise InputError(f'{place}: "raw" must be true or false, not {raw!r}')
    if not isinstance(prediction := item.get("prediction") or "", str):
        raise InputError(f'{place}: "prediction" must be a string')
    kind = str(item.get("kind") or "text")
    prompt = BenchPrompt(item["prompt"], kind, raw, prediction, item.get("json_schema"), item.get("tools"))
    try:
        Options.given(prompt.options)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    return prompt
