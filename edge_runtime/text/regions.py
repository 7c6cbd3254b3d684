"""The regions of an answer, as the fields of a transformers response template give them, and the calls in one."""

import ast
import json
from collections.abc import Mapping
from itertools import permutations
from typing import Any, Literal

import regex

from edge_runtime.keywords import JsonMapping
from edge_runtime.text.arguments import ArgumentReader, EnvelopeReader, JsonReader, TagReader
from edge_runtime.text.formats import Tags
from edge_runtime.text.parameters import python_value, typed
from edge_runtime.text.schemas import ToolSchema

RegionKind = Literal["text", "reasoning", "calls", "frame"]  # A frame is only its opening, and is left out.

REGEX_TIMEOUT_S = 1  # A response template's patterns come from the verifier.
KINDS: dict[str, RegionKind] = {
    "content": "text",
    "reasoning_content": "reasoning",
    "reasoning": "reasoning",
    "thinking": "reasoning",
    "tool_calls": "calls",
}


class Delimiter:
    """A field's `open` or `close`: a literal, a list of them, or a pattern."""

    def __init__(self, field: JsonMapping, key: str) -> None:
        given = field.get(key, ())
        self.literals: list[str] = [given] if isinstance(given, str) else list(given)
        escaped = "|".join(map(regex.escape, sorted(self.literals, key=len, reverse=True)))
        # The parser trims the space round a region itself.
        source = regex.sub(r"^\\s\*(?![?+])", "", field.get(f"{key}_pattern", escaped))
        self.pattern = regex.compile(source or r"\Z", regex.DOTALL)
        self.is_given = bool(source)
        # Whether a match that ends with the text so far may get longer. A pattern for a row of tags cannot.
        if self.literals:
            self.can_grow = any(a.startswith(b) for a, b in permutations(self.literals, 2))
        else:
            self.can_grow = not regex.fullmatch(r"(?:[\w</>]|\\s\*)*>", source)


class Region:
    def __init__(self, kind: RegionKind, field: JsonMapping) -> None:
        self.kind = kind
        self.open = Delimiter(field, "open")
        self.close = Delimiter(field, "close")
        self.is_leading = bool(field.get("leading"))  # Our own key: it opens only before any text.
        self.is_json = field.get("content") == "json" and not field.get("content_args")
        self._field = field
        self._spelling = json.dumps(field, ensure_ascii=False, default=vars).replace("\\", "")

    def mentions(self, marker: str) -> bool:
        return marker in self._spelling

    def reader(self, captures: JsonMapping, tools: Mapping[str, ToolSchema]) -> ArgumentReader | None:
        """For a call that has just opened, or None if it can be read only once it is whole."""
        content = self._field.get("content")
        if "name" not in captures:
            return EnvelopeReader(tools) if self.is_json else None
        if (name := captures["name"]) not in tools or '"arguments": "{content}"' not in self._spelling:
            return None
        if isinstance(content, Tags):
            return TagReader(content, name, tools[name])
        settings = self._field.get("content_args", {})
        return JsonReader(settings, name, tools[name] if settings else None) if content == "json" else None

    def calls(self, body: str, captures: JsonMapping, tools: Mapping[str, ToolSchema]) -> list[tuple[str, JsonMapping]]:
        """Each call's name and arguments. It raises whatever it meets, unless all of `body` is calls of `tools`."""
        field = self._field
        reader = None if self.is_json else self.reader(captures, tools)
        if isinstance(reader, TagReader | JsonReader):  # These need the tool's schema.
            value: Any = reader.read(body)
        else:
            value = _parse(body, field.get("content", "text"), field.get("content_args", {}))
        if field.get("transform_each"):
            value = [_transform(field["transform"], {**captures, **each}) for each in value]
        elif "transform" in field:
            value = _transform(field["transform"], {**captures, "content": value})
        return [self._call(each, tools) for each in (value if isinstance(value, list) else [value])]

    def _call(self, value: JsonMapping, tools: Mapping[str, ToolSchema]) -> tuple[str, JsonMapping]:
        call = value["function"] if isinstance(value.get("function"), dict) else value
        tool = tools[call["name"]]
        is_empty = call.keys() <= {"name", "type", "id"}  # Any other key may hold the arguments, or be one.
        arguments = call.get("arguments", call.get("parameters", {} if is_empty else None))
        if isinstance(arguments, str):
            arguments = json.loads(arguments, strict=False)
        is_bare = self._field.get("content") in ("xml-inline", "kv-lines")
        is_bare &= "value_parser_by" not in self._field.get("content_args", {})
        return call["name"], {
            key: typed(key, each, tool) if is_bare and isinstance(each, str) else each
            for key, each in arguments.items()
        }


def _parse(text: str, parser: str, settings: JsonMapping) -> Any:
    match parser:
        case "text":
            return text.strip() if settings.get("strip", True) else text
        case "int" | "float":
            return int(text) if parser == "int" else float(text)
        case "bool":
            return text.strip().lower() in ("true", "1")
        case "json":
            return _loose_json(text, settings)
        case "xml-inline":
            return _tags(text, settings)
        case "kv-lines":
            lines = (line.partition(settings.get("kv_sep", ":")) for line in text.split(settings.get("line_sep", "\n")))
            return {
                key.strip(): _value(_parse(value, "text", settings), settings.get("value_parser"))
                for key, separator, value in lines
                if separator
            }
        case "python-call-list":
            return _python_calls(text)
    raise ValueError(parser)


def _value(text: str, parser: JsonMapping | None) -> Any:
    return _parse(text, parser.get("name", "text"), parser.get("args", {})) if parser else text


def _loose_json(text: str, settings: JsonMapping) -> Any:
    is_loose = settings.get("unquoted_keys") or settings.get("string_delims")
    try:
        return JsonReader(settings).read(text) if is_loose else json.loads(text, strict=False)
    except (LookupError, ValueError):
        if settings.get("allow_non_json"):
            return _parse(text, "text", settings)
        raise


def _tags(text: str, settings: JsonMapping) -> dict[str, Any]:
    choice = settings.get("value_parser_by")
    found: dict[str, list[Any]] = {}
    for tag in regex.finditer(settings["tag_pattern"], text, flags=regex.DOTALL, timeout=REGEX_TIMEOUT_S):
        parser = (choice and choice["parsers"].get(tag[choice["group"]])) or settings.get("value_parser")
        found.setdefault(tag["key"], []).append(_value(tag["value"], parser))
    rest = regex.sub(settings["tag_pattern"], "", text, flags=regex.DOTALL, timeout=REGEX_TIMEOUT_S)
    if regex.search(r"\w", regex.sub(r"</?[\w:]+>", "", rest)):  # Words outside the tags may be an argument.
        raise ValueError(text)
    merges = settings.get("merge_duplicates")
    return {key: values if merges and len(values) > 1 else values[-1] for key, values in found.items()}


def _python_calls(text: str) -> list[JsonMapping]:
    calls: list[JsonMapping] = []
    listing: Any = ast.parse(text.strip(), mode="eval").body
    for call in listing.elts:
        if call.args or not all(each.arg for each in call.keywords):
            raise ValueError(text)
        arguments = {each.arg: python_value(each.value) for each in call.keywords}
        calls.append({"name": ast.unparse(call.func).replace(" ", ""), "arguments": arguments})
    return calls


def _transform(shape: Any, scope: JsonMapping) -> Any:
    """Fill each string of `shape` that is a placeholder, such as "{content.name}"."""
    if isinstance(shape, dict):
        return {key: _transform(each, scope) for key, each in shape.items()}
    if isinstance(shape, list):
        return [_transform(each, scope) for each in shape]
    if not isinstance(shape, str) or not regex.fullmatch(r"\{\w+(\.\w+)*\}", shape):
        return shape
    for key in shape[1:-1].split("."):
        scope = scope[key]
    return scope
