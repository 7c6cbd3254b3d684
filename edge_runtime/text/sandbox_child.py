"""The sandbox's process: [task, *arguments] in, and {"value"} or {"error"} out. It imports nothing of ours."""

import io
import json
import re
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jsonschema_rs
from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment
from llguidance import LLMatcher

_MEMORY_BYTES = 1 << 30
_CPU_SECONDS = 20  # For each task, in case the edge dies before it can kill this process.
_ADDED_CHARACTERS = 1 << 22  # The most that a template may write beyond twice its input.
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
_ANNOTATIONS = ("title", "description", "default", "examples")
# llguidance's lenient mode skips the keywords that it lacks, and yet refuses some values of these.
_BOUNDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern"),
)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


@lru_cache(maxsize=8)
def _compiled(template: str) -> Template:
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    jinja.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    # {% generation %} marks the assistant's words for training. Like {% with %}, it opens a scope and changes no text.
    return jinja.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template))


def render(template: str, variables: dict[str, Any]) -> str:
    """As transformers does."""
    limit = 2 * len(json.dumps(variables)) + _ADDED_CHARACTERS
    text = io.StringIO()
    for part in _compiled(template).generate(variables):
        if text.write(part) and text.tell() > limit:
            _refuse(f"its output is over {limit} characters")
    return text.getvalue()


def relax(*schemas: Any) -> list[Any]:
    """Each schema without what llguidance would refuse. One that could not be checked afterwards is refused here."""
    for schema in schemas:
        _validator(schema)
    return [_rewritten(schema, lambda each: _holdable(_tidy(each))) for schema in schemas]


def check(schema: Any, value: Any) -> str:
    """The place in `schema` of a keyword that `value` breaks, or ""."""
    error = next(_validator(schema).iter_errors(value), None)
    return "/".join(map(str, ["#", *error.schema_path])) if error else ""


def _validator(schema: Any) -> Any:
    tidy = _rewritten(schema, _tidy)
    settings: dict[str, Any] = {"validate_formats": False, "retriever": lambda _: _refuse("no $ref is fetched")}
    try:
        return jsonschema_rs.validator_for(tidy, **settings)
    except ValueError:  # A schema in an older draft's words, such as a list for `items`, seldom names that draft.
        for older in (jsonschema_rs.Draft7Validator, jsonschema_rs.Draft4Validator):
            with suppress(ValueError):
                return older(tidy, **settings)
        raise


def _rewritten(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """`change` is given each schema within, and never a constant or a map of names."""
    if isinstance(schema, list):
        return [_rewritten(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = change(schema)
    for key, value in result.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            result[key] = {name: _rewritten(each, change) for name, each in value.items()}
        elif key not in ("const", "enum", "dependentRequired"):
            result[key] = _rewritten(value, change)
    return result


def _tidy(schema: dict[str, Any]) -> dict[str, Any]:
    """Mends slips that clients take, and the validator does not: a null description, or a class such as [\\w-.]."""
    result = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
    if isinstance(pattern := result.get("pattern"), str):
        result["pattern"] = re.sub(r"(?<!\\)(\\[dsw])-", r"\1\\x2d", pattern)
    return result


def _holdable(schema: dict[str, Any]) -> dict[str, Any]:
    bounds = {"type": schema["type"]} if "type" in schema else {}
    for key in filter(schema.__contains__, _BOUNDS):
        if _compiles(bounds | {key: schema[key]}):
            bounds[key] = schema[key]
    dropped = set(_BOUNDS) - bounds.keys()
    patterns = dict.fromkeys(schema.get("patternProperties", ()), True)
    if patterns and not _compiles({"patternProperties": patterns}):
        dropped |= {"patternProperties", "additionalProperties"}
    return {key: value for key, value in schema.items() if key not in dropped}


def _compiles(schema: dict[str, Any]) -> bool:
    """Bounds that contradict each other are kept, so that the request is refused before it costs anything."""
    error = LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}")
    return not error or "Unsatisfiable" in error


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the edge.
    tasks: dict[str, Callable[..., Any]] = {"render": render, "relax": relax, "check": check}
    for line in sys.stdin:
        if sys.platform != "win32":
            from resource import RLIMIT_AS, RLIMIT_CPU, getrlimit, setrlimit

            for kind, limit in ((RLIMIT_CPU, int(time.process_time()) + _CPU_SECONDS), (RLIMIT_AS, _MEMORY_BYTES)):
                with suppress(ValueError, OSError):  # macOS refuses a limit on memory.
                    setrlimit(kind, (limit, getrlimit(kind)[1]))
        try:
            task, *arguments = json.loads(line)
            answer = {"value": tasks[task](*arguments)}
        except Exception as error:
            answer = {"error": str(getattr(error, "message", error))[:500] or type(error).__name__}
        print(json.dumps(answer), flush=True)
