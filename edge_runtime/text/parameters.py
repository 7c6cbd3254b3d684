"""Arguments that are written one by one as bare text, so that only the tool's schema can tell their types."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import regex

from edge_runtime.keywords import JsonMapping
from edge_runtime.text.schemas import ToolSchema

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_TYPE_NAMES = [*_TYPES.values(), "null"]
# How a value of each type starts, where a string is allowed too.
_STARTS = {
    "array": r"\[",
    "object": r"\{",
    "number": r"[-\d]",
    "integer": r"[-\d]",
    "boolean": r"(?i:true|false)\Z",
    "null": r"(?:null|None)\Z",
}


def alternatives(schema: Any, root: JsonMapping) -> Iterator[dict[str, Any]]:
    """Flat schemas, each with a list for `type`. Together they admit what `schema` does, and maybe more."""
    pending: list[dict[str, Any]] = [{"allOf": [schema]}]
    followed = set()
    while pending:
        each = pending.pop()
        if reference := each.pop("$ref", None):
            if reference not in followed:
                followed.add(reference)
                pending += _merged(each, _resolved(reference, root))
        elif parts := each.pop("allOf", None):
            pending += _merged({**each, "allOf": parts[1:]}, parts[0])
        elif branches := [*each.pop("anyOf", ()), *each.pop("oneOf", ())]:
            pending += [merged for branch in branches for merged in _merged(each, branch)]
        else:
            if "const" in each:
                each["enum"] = [each["const"]]
            given = each.get("type") or [*map(_type_of, each.get("enum", ()))]
            yield {**each, "type": [name for name in _TYPE_NAMES if name in given] or _TYPE_NAMES}


def _merged(first: JsonMapping, second: Any) -> list[dict[str, Any]]:
    """One schema for both, or none if nothing fits `second`."""
    if not isinstance(second, Mapping):
        return [] if second is False else [dict(first)]
    both = {**first, **second, "properties": {**first.get("properties", {}), **second.get("properties", {})}}
    lists = [key for key in ("required", "allOf") if key in first and key in second]
    return [both | {key: [*first[key], *second[key]] for key in lists}]


def _resolved(reference: str, root: Any) -> Any:
    """What a JSON pointer into `root` names. Any other reference admits everything."""
    base, *steps = unquote(reference).split("/")
    with suppress(LookupError, TypeError, ValueError):
        for step in steps:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
        return root if base == "#" else True
    return True


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def takes_any_text(options: Sequence[JsonMapping]) -> bool:
    return any("string" in each["type"] and "enum" not in each for each in options)


def is_quoted(options: Sequence[JsonMapping]) -> bool:
    """Whether a grammar has the value written as a JSON string, the only form in which it can hold these keywords."""
    return all(each["type"] == ["string"] and each.keys() & {"pattern", "format"} for each in options)


def parameter_options(key: str, tool: ToolSchema) -> list[dict[str, Any]]:
    root = tool.parameters
    declared = [each["properties"][key] for each in alternatives(root, root) if key in each.get("properties", {})]
    return list(alternatives({"anyOf": declared or [root.get("additionalProperties") or {}]}, root))


def typed(key: str, text: str, tool: ToolSchema, is_string: bool | None = None) -> Any:
    """The argument that `text` stands for. Raises ValueError if that can be of no type that the schema allows.

    `is_string` is what the model said of it, if its format has a way to. That counts where the schema allows both.
    """
    options = parameter_options(key, tool)
    listed = [value for each in options for value in each.get("enum", ())]
    types = {name for each in options for name in each["type"]}
    if (text in listed and is_string is not False) or (is_string and takes_any_text(options)):
        return text
    with suppress(LookupError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        value = literal(text)
        if isinstance(value, str):
            fits = value in listed or (tool.is_held and is_quoted(options))
            fits |= is_string is False and "string" in types
        else:
            fits = _type_of(value) in types or (value is None and ("string" not in types or is_string is False))
            fits |= type(value) in (int, float) and ("number" in types or ("integer" in types and value % 1 == 0))
            if takes_any_text(options) and is_string is None:  # 3.10 is not how a number is written, so it is text.
                fits &= text in (json.dumps(value), repr(value)) or text.startswith(("[", "{"))
        if fits:
            return value
    if "string" not in types:
        raise ValueError(text)
    return text


def is_verbatim(start: str, options: Sequence[JsonMapping], tool: ToolSchema, is_string: bool | None) -> bool:
    """Whether `typed` leaves as it is every text that begins with `start`."""
    if not takes_any_text(options):
        return False
    if is_string is not None:
        return is_string
    others = [_STARTS[name] for each in options for name in each["type"] if name != "string"]
    if any("enum" in each for each in options) or (tool.is_held and is_quoted(options)):
        others.append(r'\s*"')
    return not any(regex.match(each, start, partial=True) for each in others)


def literal(text: str) -> Any:
    """JSON, or a value as Python prints it, which is how some templates show past calls."""
    try:
        return json.loads(text, strict=False, parse_constant=int)  # int refuses NaN and Infinity.
    except ValueError:
        if not re.match(r"\s*([\[{]|(True|False|None)\s*$)", text):
            raise
        return json.loads(json.dumps(python_value(ast.parse(text.strip(), mode="eval"))))


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant({"true": True, "false": False, "null": None}[node.id])


def python_value(node: ast.AST) -> Any:
    return ast.literal_eval(_JsonConstants().visit(node))
