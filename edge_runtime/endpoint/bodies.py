"""From a request's bytes to its `Generation`, in any dialect. What cannot be honoured is refused by name."""

import json
import reprlib
import secrets
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ValidationError, create_model, model_validator

from edge_runtime.endpoint.errors import FieldError
from edge_runtime.endpoint.store import Caller, ResponseStore
from edge_runtime.keywords import KEYWORDS
from edge_runtime.text.chat import MAX_NESTING
from edge_runtime.text.prompt import Prompt
from sqs_core.plumbing.web.access import RefusedError

JsonObject = dict[str, Any]

MAX_BODY_BYTES = 2**23
MAX_VALUES = 2**18
MAX_MESSAGES = 2**15
MAX_CHOICES = 128

_CALLER_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_COMPLAINTS = {  # In place of pydantic's words, by its kind of error.
    "missing": ("is required", "missing_required_parameter"),
    "model_type": ("must be an object", "invalid_type"),
    "none_required": ("is not supported", "unsupported_parameter"),
    "extra_forbidden": ("is not supported", "unsupported_parameter"),
}


@dataclass(frozen=True)
class Generation:
    """The one form of a conversation: `n` answers to each prompt. Prompts and options are those of the Python API."""

    prompts: Sequence[Prompt]
    options: JsonObject  # None stands for the endpoint's default.
    n: int = 1
    left_out: tuple[str, ...] = ()  # For the log: what clients send unasked, and the answer is made without.


class Nested(BaseModel, strict=True):
    """An object inside a body. Here too a null stands for the default."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and None in given.values()):
            return given
        required = [name for name, field in cls.model_fields.items() if field.is_required()]
        return {name: value for name, value in given.items() if value is not None or name in required}


class Body(BaseModel, strict=True):
    """Every list should fail fast, since pydantic holds the GIL while it collects an error for each item."""

    field_names: ClassVar[dict[str, str]] = {}  # For errors: the field of each option that goes by another name.
    synonyms: ClassVar[dict[str, str]] = {}  # For errors too: the option of each field that is a second name for one.
    ignored: ClassVar[tuple[str, ...]] = ()  # Fields that say nothing about the answer.
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}  # Unsupported fields, and their values that ask for nothing.
    reasons: ClassVar[dict[str, str]] = {}  # Why a field is unsupported.
    forms: ClassVar[dict[str, str]] = {}  # The complaint about a field that has several forms.

    stream: bool = False
    _caller: Caller

    @abstractmethod
    def generation(self) -> Generation: ...

    def options(self) -> JsonObject:
        """The fields that have an option's name. A dialect replaces those that it spells in its own way."""
        return {name: value for name, value in self if name in KEYWORDS and value is not None}

    def fields_of(self, options: JsonObject) -> dict[str, str]:
        """`field_names`, with each second name that this request used."""
        sent = {name: value for name, value in self if name in self.synonyms and value is not None}
        used = (name for name, value in sent.items() if value == options.get(self.synonyms[name]))
        return self.field_names | {self.synonyms[name]: name for name in used}


B = TypeVar("B", bound=Body)


def with_options(*names: str) -> Callable[[type[B]], type[B]]:
    """Give a body a field for each of these options, with the option's own name and type."""
    fields: JsonObject = {name: (KEYWORDS[name].annotation, None) for name in names}
    return lambda kind: create_model(kind.__name__, __base__=kind, **fields)


def by_type(default: str) -> Callable[[object], str]:
    """Tells the members of a union apart by their `type`. Each needs a `Tag` of that name, in angle brackets."""
    return lambda value: f"<{(value.get('type') if isinstance(value, dict) else None) or default}>"


def parse(
    data: bytes, kind: type[Body], key: int = 0, store: ResponseStore | None = None
) -> tuple[Body, Generation, str]:
    """The third is the request's scope within its key. A null stands for the default. It blocks."""
    fields = {name: value for name, value in _json_object(data).items() if value is not None}
    known = {*kind.model_fields, *kind.ignored, *_CALLER_FIELDS, "metadata"}
    for name, value in fields.items():
        neutral = any(_same(value, each) for each in kind.neutral.get(name, ()))
        if not (name in known or neutral):
            ending = f": {kind.reasons[name]}" if name in kind.reasons else ""
            if name in kind.neutral:
                raise FieldError(name, f"is not supported with this value{ending}", "unsupported_value")
            raise FieldError(name, f"is not supported{ending}", "unsupported_parameter")
    try:
        body = kind.model_validate(fields)
    except ValidationError as error:
        raise _field_error(error, kind.forms) from None
    user_id = metadata.get("user_id") if isinstance(metadata := fields.get("metadata"), dict) else None
    labels = json.dumps([*map(fields.get, _CALLER_FIELDS), user_id])
    body._caller = Caller(key, labels, store or ResponseStore())
    return body, body.generation(), secrets.token_hex(16) if fields.get("cache_prompt") is False else labels


def _same(a: object, b: object) -> bool:
    """As JSON values: 1 is 1.0, and is not true."""
    return a == b and isinstance(a, bool) == isinstance(b, bool)


def _json_object(data: bytes) -> JsonObject:
    """The limits are checked on the bytes, since the parser would hold the GIL, and so every stream, to its end."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(unescaped.split(b'"', 4 * MAX_VALUES)[::2])  # A value and its name have 4 quotes.
    brackets = outside_strings.translate(None, _NOT_BRACKETS)
    if outside_strings.count(b",") + len(brackets) // 2 > MAX_VALUES:
        raise RefusedError(400, f"the body is over the limit of {MAX_VALUES} JSON values")
    if (depth := max(accumulate(1 if each in b"[{" else -1 for each in brackets), default=0)) > MAX_NESTING:
        raise RefusedError(400, f"the body is nested {depth} levels deep, and the limit is {MAX_NESTING}")
    try:
        fields = json.loads(data.decode("utf-8-sig"))
    except ValueError as error:
        raise RefusedError(400, f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise RefusedError(400, "the body must be a JSON object")
    return fields


def _field_error(error: ValidationError, forms: dict[str, str]) -> FieldError:
    first = error.errors()[0]
    if (field := str(first["loc"][0])) in forms:
        return FieldError(field, forms[field])
    steps = [step for step in first["loc"] if not str(step).startswith("<")]  # <tag> names a member of a union.
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)[1:]
    given = first["input"]
    if first["type"] == "union_tag_invalid":
        return FieldError(f"{name}.type", f"cannot be {_described(given['type'])}", "unsupported_value")
    if first["type"] in _COMPLAINTS:
        return FieldError(name, *_COMPLAINTS[first["type"]])
    rule = first["msg"].partition(" should ")[2].replace(" after validation", "")
    if first["type"] in ("too_long", "too_short"):  # The rule ends with the count.
        return FieldError(name, f"must {rule}")
    code = "invalid_type" if first["type"].endswith("_type") else "invalid_value"
    complaint = f"must {rule}" if rule else f"is not valid ({first['msg']})"
    return FieldError(name, f"{complaint}, not {_described(given)}", code)


def _described(value: object) -> str:
    return "a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else reprlib.repr(value)
