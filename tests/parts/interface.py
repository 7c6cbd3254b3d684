"""The public interface as lines of facts, so that an addition leaves every frozen line true."""

import dataclasses
import inspect
import re
from typing import Literal, get_args, get_origin

import edge_runtime
from edge_runtime.endpoint.dialects import DIALECTS
from edge_runtime.keywords import Keywords
from edge_runtime.options import Options
from edge_runtime.schemes import SCHEMES
from parts import reference

FROZEN = reference.ROOT / "tests/frozen"
_PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__")


def names():
    """Each name of the Python API, with its bases, fields, methods and parameters."""
    for name in edge_runtime.__all__:
        yield name
        if inspect.isclass(value := getattr(edge_runtime, name)):
            yield from _class(name, value)
        elif callable(value):
            yield from _parameters(name, value)
    yield "options"
    taken = {field.name for field in dataclasses.fields(Options)}
    yield from (f"options {name}: keyword" for name in Keywords.__annotations__ if name in taken)
    yield from (f"options scheme: choice {name}" for name in SCHEMES)


def _class(name, kind):
    for base in kind.__mro__[1:]:
        if base.__name__ in edge_runtime.__all__ or (base.__module__ == "builtins" and base is not object):
            yield f"{name}: is {base.__name__}"
    if not issubclass(kind, BaseException) and not getattr(kind, "_is_protocol", False):
        yield from _parameters(name, kind)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        yield f"{name}.{field.name}: field"
        choices = (get_args(each) for each in (field.type, *get_args(field.type)) if get_origin(each) is Literal)
        yield from (f"{name}.{field.name}: choice {choice}" for each in choices for choice in each)
    for method, function in inspect.getmembers(kind, inspect.isfunction):
        if not method.startswith("_") or method in _PROTOCOLS:
            yield f"{name}.{method}"
            yield f"{name}.{method}: {'awaited' if inspect.iscoroutinefunction(function) else 'called'}"
            yield from _parameters(f"{name}.{method}", function)


def _parameters(owner, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters, 1):
        if each.kind == each.VAR_KEYWORD:
            yield f"{owner}: takes options"
        elif each.kind != each.VAR_POSITIONAL:
            if each.kind != each.KEYWORD_ONLY:
                yield f"{owner} {each.name}: position {place}"
            if each.kind != each.POSITIONAL_ONLY:
                yield f"{owner} {each.name}: keyword"
            if each.default is each.empty:
                yield f"{owner} {each.name}: required"


def fields():
    """Each field that the endpoint's requests may have, at any depth."""
    for route, (body, _) in DIALECTS.items():
        schema = body.model_json_schema()
        yield route
        yield from (f"{route} {name}: required" for name in schema["required"])
        for name, part in schema["properties"].items():
            yield from _fields(f"{route} {name}", part, schema["$defs"])


def _fields(path, schema, definitions):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    yield f"{path}: field"
    yield from (
        f"{path}: choice {each}" for each in ([schema["const"]] if "const" in schema else schema.get("enum", ()))
    )
    for member in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *filter(None, [schema.get("items")])):
        yield from _fields(path, member, definitions)
    for name, part in schema.get("properties", {}).items():
        yield from _fields(f"{path}.{name}", part, definitions)


LISTS = {"flags.txt": reference.facts, "names.txt": names, "fields.txt": fields}


def broken(then, now):
    """The facts that no longer hold, and whatever an older command, function or route has come to require."""
    required = {fact for fact in then ^ now if fact.endswith(": required")}
    owners = {fact: re.sub(r" (argument \d+|\S+): required$", "", fact) for fact in required - then}
    return (then - now - required) | {fact for fact, owner in owners.items() if owner in then}


if __name__ == "__main__":
    for name, facts in LISTS.items():
        lines = "".join(f"{fact}\n" for fact in dict.fromkeys(facts()))
        (FROZEN / name).write_text(lines, encoding="utf-8", newline="\n")
