"""The settings of one request, and the `Open` that they make."""

import hashlib
import json
import reprlib
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from edge_runtime import defaults, schemes
from sqs_core.errors import InputError, check_range
from sqs_core.method.lattice import MAX_RESOLUTION
from sqs_core.method.sampling import Sampling
from sqs_core.method.sparsify import Conformal, Sparsifier, TopK
from sqs_core.wire.info import Info
from sqs_core.wire.messages import MAX_LOGPROBS, MAX_ROUND, MAX_TEXT, MAX_VOCABULARY, Mode, Open

_MAX_STOPS = 64
_MAX_STOP_LENGTH = 1024
_MAX_PREDICTION_LENGTH = 2**20  # Characters.
_MAX_TOOLS = 128


class OptionError(InputError):
    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


def _ranged(default: float | None, low: float, high: float) -> Any:
    return field(default=default, metadata={"low": low, "high": high})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each is a keyword of `Client.generate`. docs/python.md describes them."""

    scheme: schemes.Scheme = schemes.AUTO
    max_tokens: int | None = _ranged(None, 1, 2**31 - 1)  # As many as the context allows.
    seed: int | None = _ranged(None, 0, 2**64 - 1)
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    raw: bool = False
    template_options: Mapping[str, Any] = field(default_factory=dict)
    fallback: str | None = None
    token_timeout: float | None = _ranged(None, 0.01, 86400)
    prediction: str = ""
    cache_scope: str = ""

    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    json_schema: Mapping[str, Any] | None = None
    split_reasoning: bool = False
    reasoning_effort: str | None = None
    logprobs: int | None = _ranged(None, 0, MAX_LOGPROBS)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    temperature: float = defaults.TEMPERATURE
    top_k: int = _ranged(0, 0, 2**24 - 1)
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    keep: int = _ranged(defaults.KEEP, 1, MAX_VOCABULARY)
    resolution: int = _ranged(defaults.RESOLUTION, 1, MAX_RESOLUTION)
    budget: int | None = _ranged(None, 1, 2**31 - 1)
    alpha: float = _ranged(defaults.ALPHA, 0, 1)
    eta: float = _ranged(defaults.ETA, 0, 1)
    beta: float = _ranged(defaults.BETA, -1, 1)
    draft_length: int | None = _ranged(None, 1, MAX_ROUND)
    sparsifier: Sparsifier | None = None  # In place of the scheme's own. It keeps its state between requests.
    trace: Callable[[dict[str, Any]], None] | None = None
    repeatable: bool | None = None  # Whether a seed must fix the text, at some cost in speed. By default it must.

    @classmethod
    def given(cls, options: Mapping[str, Any]) -> "Options":
        """None stands for the default."""
        if unknown := options.keys() - {each.name for each in fields(cls)}:
            raise InputError(f"there is no option {min(unknown)!r}: docs/python.md lists them")
        given = {name: value for name, value in options.items() if value is not None}
        for name, value in given.items():  # One at a time, so that the error can name it.
            try:
                given[name] = schemes.scheme_named(value) if name == "scheme" else value
                cls(**{name: given[name]})
            except InputError as error:
                raise OptionError(name, str(error)) from None
            except (TypeError, ValueError, AttributeError, RecursionError):
                raise OptionError(name, f"{name} cannot be {reprlib.repr(value)}") from None
        if given.get("scheme", schemes.AUTO) is schemes.AUTO and given.keys() & {"sparsifier", "trace"}:
            given["scheme"] = schemes.C_SQS  # Hints use neither.
        made = cls(**given)
        if made.logprobs is not None and (made.fallback or not made.scheme.uses_cloud):
            raise OptionError("logprobs", "logprobs are the target's, so the draft cannot write alone with them")
        return made

    def __post_init__(self) -> None:
        if self.fallback not in (None, "local"):
            raise InputError(f"the only fallback is 'local', not {self.fallback!r}")
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        check_range("the number of stop strings", len(self.stop), 0, _MAX_STOPS)
        for stop in self.stop:
            check_range("the length of a stop string", len(stop), 1, _MAX_STOP_LENGTH)
        for each in fields(self):
            if each.metadata and (value := getattr(self, each.name)) is not None:
                if each.type in (int, int | None) and not isinstance(value, int):
                    raise InputError(f"{each.name} must be a whole number, not {value!r}")
                check_range(each.name, value, **each.metadata)
        check_range("the length of prediction", len(self.prediction), 0, _MAX_PREDICTION_LENGTH)
        (self.prediction + self.cache_scope).encode()  # Both must be text.
        _ = self.sampling  # It checks its own ranges.
        self._check_tools()
        if not isinstance(self.json_schema, Mapping | None) or not isinstance(self.reasoning_effort, str | None):
            raise TypeError
        if self.tools or self.json_schema:
            json.dumps([self.tools, self.json_schema], allow_nan=False, ensure_ascii=False).encode()

    def _check_tools(self) -> None:
        check_range("the number of tools", len(self.tools), 0, _MAX_TOOLS)
        names = [_function_name(tool, "each tool") for tool in self.tools]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"two tools are named {repeated[0]!r}")
        if not all(isinstance(tool["function"].get("parameters"), Mapping | None) for tool in self.tools):
            raise InputError("a tool's parameters must be a JSON schema, as an object")
        if self.tool_choice not in ("auto", "none", "required"):
            _function_name(self.tool_choice, "a tool_choice other than auto, none or required")

    @property
    def sampling(self) -> Sampling:
        penalties = self.repetition_penalty, self.presence_penalty, self.frequency_penalty
        biases = tuple(sorted((int(token), float(bias)) for token, bias in self.logit_bias.items()))
        return Sampling(self.temperature, self.top_k, self.top_p, self.min_p, *penalties, biases)

    @property
    def must_repeat(self) -> bool:
        """Whether the text must repeat, so that nothing which can change it may depend on a clock."""
        return self.seed is not None if self.repeatable is None else self.repeatable

    def chosen_sparsifier(self) -> Sparsifier:
        if self.sparsifier is not None:
            return self.sparsifier
        if (kind := self.scheme.sparsifier) == "conformal":
            return Conformal(self.alpha, self.eta, self.beta)
        return _imported(kind) if ":" in kind else TopK(None if kind == "dense" else self.keep)

    def opening(self, info: Info, prompt: Sequence[int], *, grammar: str = "", check: bool = False) -> Open:
        """With `check`, the verifier's info must still be `info`."""
        if grammar and "grammar" not in info.features:
            name = "tool_choice" if self.json_schema is None else "json_schema"
            raise OptionError(name, f"this {name} needs a grammar, which the verifier lacks: upgrade sqs-sd there")
        if self.logprobs is not None and "logprobs" not in info.features:
            raise OptionError("logprobs", "the verifier does not report logprobs: upgrade sqs-sd there")
        sampling = self.sampling
        if sampling.logit_bias and (token := sampling.logit_bias[-1][0]) >= info.vocabulary.size:
            raise InputError(f"logit_bias names token {token}, and the model's ids end at {info.vocabulary.size - 1}")
        scope = int.from_bytes(hashlib.sha256(self.cache_scope.encode()).digest()[:8], "big")
        return Open(
            request_id=secrets.randbits(128),
            target=int(info.target, 16),
            mode=Mode[self.scheme.mode or "STREAM"],
            seed=secrets.randbits(53) if self.seed is None else self.seed,  # JSON keeps 53 bits exactly.
            vocabulary=info.vocabulary.size,
            resolution=self.resolution,
            max_length=min(len(prompt) + (self.max_tokens or MAX_TEXT), info.context_length),
            prompt_length=len(prompt),
            tokens=tuple(prompt),
            sampling=sampling,
            repeatable=self.must_repeat or (self.temperature == 0 and self.repeatable is None),
            ignore_eos=self.ignore_eos,
            digest=int(info.digest or "0", 16) if check else 0,
            scope=scope if self.cache_scope else 0,
            cloud_hints=self.scheme.cloud_hints,
            grammar=grammar,
            logprobs=self.logprobs,
        )


def _function_name(tool: object, what: str) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}} if name:
            return name
    raise InputError(f'{what} must look like {{"type": "function", "function": {{"name": "..."}}}}')


def _imported(name: str) -> Sparsifier:
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        made = resolve_name(name)()
    except Exception as error:  # Whatever the user's module raises.
        raise InputError(f"cannot load the sparsifier {name}: {type(error).__name__}: {error}") from error
    if not isinstance(made, Sparsifier):
        raise InputError(f"{name} is not a sparsifier: it needs the methods select, commit and rollback")
    return made
