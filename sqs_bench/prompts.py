"""Prompts for the benchmarks. Those in the package are model-written."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

from sqs_core.errors import InputError
from sqs_core.terminal.files import decode_text


@dataclass(frozen=True)
class Prompt:
    text: str
    kind: str
    raw: bool


def read_prompts(path: Path | None, kinds: Collection[str], count: int | None) -> list[Prompt]:
    """Read plain text, one raw prompt a line, or JSON Lines. `count` of them are taken from each kind in turn."""
    path = path or Path(__file__).with_name("prompts.jsonl")
    lines = [(n, line.strip()) for n, line in enumerate(decode_text(path.read_bytes(), str(path)).split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line]
    if not lines:
        raise InputError(f"{path} holds no prompts")
    if path.suffix.lower() in (".jsonl", ".json", ".ndjson") or lines[0][1].startswith('{"'):
        prompts = [_parse(line, f"{path}, line {number}") for number, line in lines]
    else:
        prompts = [Prompt(line, "text", raw=True) for _, line in lines]
    by_kind: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        by_kind.setdefault(prompt.kind, []).append(prompt)
    if unknown := set(kinds) - by_kind.keys():
        raise InputError(f"{path.name} has no prompts of kind {min(unknown)!r}, only {', '.join(by_kind)}")
    groups = [group for kind, group in by_kind.items() if not kinds or kind in kinds]
    return list(islice((prompt for turn in zip_longest(*groups) for prompt in turn if prompt), count))


def _parse(line: str, place: str) -> Prompt:
    try:
        fields = json.loads(line)
    except ValueError as error:
        raise InputError(f"{place} is not one JSON object: {error}") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("prompt"), str) or not fields["prompt"].strip():
        raise InputError(f'{place} needs an object with a "prompt" string')
    if not isinstance(raw := fields.get("raw") or False, bool):
        raise InputError(f'{place}: "raw" must be true or false, not {raw!r}')
    return Prompt(fields["prompt"], str(fields.get("kind") or "text"), raw)
