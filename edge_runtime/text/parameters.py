"""Arguments that are written one by one as bare text, so that only the tool's schema can tell their types."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from edge_runtime.keywords import JsonMapping
from edge_runtime.text.schemas import ToolSchema

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_TYPE_NAMES = [*_TYPES.values(), "null"]
_CLOSING = "</parameter>"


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


def typed(key: str, text: str, tool: ToolSchema) -> Any:
    """The argument that `text` stands for. Raises ValueError if that can be of no type that the schema allows."""
    root = tool.parameters
    declared = [each["properties"][key] for each in alternatives(root, root) if key in each.get("properties", {})]
    options = list(alternatives({"anyOf": declared or [root.get("additionalProperties") or {}]}, root))
    listed = [value for each in options for value in each.get("enum", ())]
    types = {name for each in options for name in each["type"]}
    if text in listed:
        return text
    with suppress(LookupError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        value = _literal(text)
        if isinstance(value, str):
            fits = value in listed or (tool.is_held and is_quoted(options))
        else:
            fits = _type_of(value) in types or (value is None and "string" not in types)
            fits |= type(value) in (int, float) and ("number" in types or ("integer" in types and value % 1 == 0))
            if takes_any_text(options):  # 3.10 is not how a number is written, so it is text.
                fits &= text in (json.dumps(value), repr(value)) or text.startswith(("[", "{"))
        if fits:
            return value
    if "string" not in types:
        raise ValueError(text)
    return text


def _literal(text: str) -> Any:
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


def tagged_parameters(text: str, root: JsonMapping) -> dict[str, str]:
    """Reads <parameter=key> tags, whose values have no escapes. Raises ValueError where two readings are likely."""
    declared = {key for each in alternatives(root, root) for key in each.get("properties", {})}
    value, *tags = re.split(r"<parameter=([^>\n]+)>", text)
    if value.strip():
        raise ValueError(text)
    found: dict[str, str] = {}
    last = ""
    for key, value in zip(tags[::2], tags[1::2], strict=True):
        is_open = last and not found[last].rstrip().endswith(_CLOSING)
        # An open value holds this tag, unless the model has gone on to another parameter and left out the closing.
        if is_open and (key in found or key not in declared or "<function=" in found[last]):
            found[last] += f"<parameter={key}>{value}"
        elif key in found:
            raise ValueError(text)
        else:
            found[last := key] = value
    return {key: _unframed(value) for key, value in found.items()}


def _unframed(value: str) -> str:
    inner, closing, rest = value.rpartition(_CLOSING)
    if (closing and rest.strip()) or (_CLOSING in inner and re.search("<parameter=|</function>", inner)):
        raise ValueError(value)
    return (inner if closing else value).removeprefix("\n").removesuffix("\n")
