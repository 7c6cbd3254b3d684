"""The options of a request, declared once. Typed keywords, flags and the plain fields of HTTP bodies derive from them.

It imports nothing heavy, so that --help stays quick. docs/python.md describes each option.
"""

# ruff: noqa: RUF009 (The fields are descriptors.)

import json
import operator
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast, get_args

from edge_runtime import defaults, schemes
from edge_runtime.schemes import Scheme
from sqs_core.errors import InputError, check_range

if TYPE_CHECKING:
    from sqs_core.method.sparsify import Sparsifier

G = TypeVar("G")
T = TypeVar("T")
JsonMapping = Mapping[str, Any]

_MAX_STOPS = 64
_MAX_STOP_LENGTH = 1024
_MAX_PREDICTION_LENGTH = 2**20  # Characters.
MAX_TOOLS = 128


class OptionError(InputError):
    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


@contextmanager
def blaming(name: str, value: object) -> Iterator[None]:
    """Whatever fails inside is a fault of this option."""
    try:
        yield
    except InputError as error:
        raise OptionError(name, str(error)) from None
    except (TypeError, ValueError, AttributeError, RecursionError):
        raise OptionError(name, f"{name} cannot be {reprlib.repr(value)}") from None


@dataclass(eq=False)
class Parsed(Generic[G, T]):
    """A field that is given as a `G`, or as None for its default, and is read as a `T`. Setting it checks it."""

    default: T
    metavar: str = ""
    help: str = ""  # Of its flag. With none, it has no flag.
    _: KW_ONLY
    parse: Callable[[Any], T] = lambda value: value
    within: tuple[float, float] | None = None
    http: bool = False  # Whether the body of a request to `serve` may have it, under this name.

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.annotation = get_args(owner.__annotations__[name])[0]
        self.scalar = next((kind for kind in (bool, int, float, str) if self.annotation in (kind, kind | None)), None)

    def __get__(self, options: object, owner: object = None) -> T:
        return cast(T, self if options is None else vars(options)[self.name])

    def __set__(self, options: object, value: G | None) -> None:
        # A dataclass takes this object itself for the field's default.
        vars(options)[self.name] = self.default if value is None or value is self else self._checked(value)

    def _checked(self, value: Any) -> T:
        with blaming(self.name, value):
            if self.scalar is int and not isinstance(value, int):
                raise InputError(f"{self.name} must be a whole number, not {reprlib.repr(value)}")
            if self.scalar is str:
                str.encode(value)  # It refuses any other type, and lone surrogates.
            if self.within:
                check_range(self.name, value, *self.within)
            return self.parse(value)


class Keyword(Parsed[T, T]):
    """A field that is read as it was given."""


def _fallback(name: str) -> str:
    if name != "local":
        raise InputError(f"the only fallback is 'local', not {name!r}")
    return name


def _stops(given: str | Sequence[str]) -> tuple[str, ...]:
    stops = (given,) if isinstance(given, str) else tuple(given)
    check_range("the number of stop strings", len(stops), 0, _MAX_STOPS)
    for stop in stops:
        check_range("the length of a stop string", len(stop), 1, _MAX_STOP_LENGTH)
    return stops


def _token_ids(given: Sequence[int]) -> tuple[int, ...]:
    check_range("the number of stop_token_ids", len(given), 0, _MAX_STOPS)
    return tuple(map(operator.index, given))


def _prediction(text: str) -> str:
    check_range("the length of prediction", len(text), 0, _MAX_PREDICTION_LENGTH)
    return text


def _json_object(value: JsonMapping) -> JsonMapping:
    json.dumps({**value}, allow_nan=False, ensure_ascii=False).encode()
    return value


def _tools(tools: Sequence[JsonMapping]) -> Sequence[JsonMapping]:
    check_range("the number of tools", len(tools), 0, MAX_TOOLS)
    names = [_function_name(tool, "each tool") for tool in tools]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two tools are named {repeated[0]!r}")
    if not all(isinstance(tool["function"].get("parameters"), Mapping | None) for tool in tools):
        raise InputError("a tool's parameters must be a JSON schema, as an object")
    return [_json_object(tool) for tool in tools]


def _tool_choice(choice: str | JsonMapping) -> str | JsonMapping:
    if choice not in ("auto", "none", "required"):
        _function_name(choice, "a tool_choice other than auto, none or required")
    return choice


def _function_name(tool: object, what: str) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}} if name:
            return name
    raise InputError(f'{what} must look like {{"type": "function", "function": {{"name": "..."}}}}')


def _sampling(metavar: str, help: str, otherwise: object = "off") -> Keyword[Any]:
    """None leaves the setting to the checkpoint."""
    return Keyword(None, metavar, f"{help} [default: the model's, or {otherwise}]", http=True)


@dataclass(frozen=True, kw_only=True)
class Keywords:
    """`Options` adds the checks that need the sampler or the protocol's limits."""

    scheme: Parsed[str | Scheme, Scheme] = Parsed(
        schemes.AUTO, "S", f"{', '.join(schemes.SCHEMES)}, or module:Class.", parse=schemes.scheme_named
    )
    max_tokens: Keyword[int | None] = Keyword(None, within=(1, 2**31 - 1))  # As many as the context allows.
    fallback: Keyword[str | None] = Keyword(
        None, "local", "Let the draft carry on if the cloud is out of reach.", parse=_fallback
    )
    token_timeout: Keyword[float | None] = Keyword(
        None, "SECONDS", "Give up when no token comes for this long. [default: never]", within=(0.01, 86400)
    )
    seed: Keyword[int | None] = Keyword(None, "N", "Makes the text repeatable.", within=(0, 2**64 - 1), http=True)
    # Whether the seed must fix the text. If one is given, it must.
    repeatable: Keyword[bool | None] = Keyword(None, http=True)
    stop: Parsed[str | Sequence[str], tuple[str, ...]] = Parsed(
        (), "TEXT", "End the answer before this text. Repeatable.", parse=_stops, http=True
    )
    stop_token_ids: Keyword[Sequence[int]] = Keyword((), parse=_token_ids)
    min_tokens: Keyword[int] = Keyword(0, within=(0, 2**31 - 1), http=True)
    ignore_eos: Keyword[bool] = Keyword(False, help="Go on past end tokens.", http=True)
    prediction: Keyword[str] = Keyword("", "FILE", "Text that the answer may largely repeat.", parse=_prediction)
    cache_scope: Keyword[str] = Keyword("")  # The account's own.
    logprobs: Keyword[int | None] = Keyword(None)

    raw: Keyword[bool] = Keyword(False, help="Do not apply the target's chat template.")
    template_options: Keyword[JsonMapping] = Keyword({}, "NAME=VALUE", "For the chat template. Repeatable.")
    add_generation_prompt: Keyword[bool | None] = Keyword(None)
    continue_final_message: Keyword[bool] = Keyword(False)
    split_reasoning: Keyword[bool] = Keyword(False, help="Keep the model's thinking apart from its answer.")
    reasoning_effort: Keyword[str | None] = Keyword(
        None, "LEVEL", "For the chat template, such as none, low, medium or high."
    )
    tools: Keyword[Sequence[JsonMapping]] = Keyword((), parse=_tools)
    tool_choice: Keyword[str | JsonMapping] = Keyword("auto", parse=_tool_choice)
    parallel_tool_calls: Keyword[bool] = Keyword(True)
    stream_calls: Keyword[bool] = Keyword(False, http=True)
    json_schema: Keyword[JsonMapping | None] = Keyword(
        None, "FILE", "Hold the answer to a JSON Schema.", parse=_json_object
    )

    temperature: Keyword[float | None] = _sampling("T", "0 is greedy.", defaults.TEMPERATURE)
    top_k: Keyword[int | None] = _sampling("K", "Draw only from the target's K likeliest tokens.")
    top_p: Keyword[float | None] = _sampling("P", "Draw only from its likeliest tokens that make up P.")
    min_p: Keyword[float | None] = _sampling("P", "Draw only from tokens at least P times as likely as its likeliest.")
    repetition_penalty: Keyword[float | None] = _sampling("R", "Divides the logits of tokens in the prompt or answer.")
    presence_penalty: Keyword[float | None] = Keyword(
        None, "X", "Taken from the logits of tokens in the answer.", http=True
    )
    frequency_penalty: Keyword[float | None] = Keyword(
        None, "X", "The same, for each time that a token occurs.", http=True
    )
    logit_bias: Keyword[Mapping[int, float]] = Keyword(
        {}, "ID=BIAS", "Added to a token's logit. Repeatable.", http=True
    )

    keep: Keyword[int] = Keyword(defaults.KEEP, "K", "k-sqs: how many tokens to describe.")
    alpha: Keyword[float] = Keyword(defaults.ALPHA, "A", "c-sqs: the mean mass to leave out.", within=(0, 1))
    eta: Keyword[float] = Keyword(defaults.ETA, "E", "c-sqs: how fast the threshold adapts.", within=(0, 1))
    beta: Keyword[float] = Keyword(defaults.BETA, "B", "c-sqs: the first threshold.", within=(-1, 1))
    resolution: Keyword[int] = Keyword(defaults.RESOLUTION, "L", "SQS: probabilities are multiples of 1/L.")
    budget: Keyword[int | None] = Keyword(
        None, "BITS", f"SQS: a round's. [default: {defaults.BUDGET}; none with --draft-length]", within=(1, 2**31 - 1)
    )
    draft_length: Keyword[int | None] = Keyword(None, "N", "SQS: tokens in each round. [default: it adapts]")
    sparsifier: Keyword["Sparsifier | None"] = Keyword(None)  # In place of the scheme's own.
    trace: Keyword[Callable[[dict[str, Any]], object] | None] = Keyword(
        None, "FILE", "SQS: write a JSON line for each drafted token."
    )

    def __post_init__(self) -> None:
        if self.scheme is schemes.AUTO and (self.sparsifier is not None or self.trace is not None):
            object.__setattr__(self, "scheme", schemes.C_SQS)  # Hints use neither.


KEYWORDS: dict[str, Parsed[Any, Any]] = {name: vars(Keywords)[name] for name in Keywords.__annotations__}
