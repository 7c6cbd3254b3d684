"""The settings of one request."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from edge_runtime import defaults
from sqs_core.errors import InputError, check_range
from sqs_core.lattice import MAX_RESOLUTION
from sqs_core.sampling import Sampling
from sqs_core.sparsify import Sparsifier
from sqs_core.wire.messages import MAX_ROUND, MAX_VOCABULARY

_MAX_STOPS, _MAX_STOP_LENGTH = 64, 1024


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each is a keyword of `Client.generate`. docs/python.md describes them."""

    scheme: str = defaults.SCHEME
    max_tokens: int | None = None  # As many as the context allows.
    seed: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    raw: bool = False
    template_options: Mapping[str, Any] = field(default_factory=dict)
    fallback: str | None = None

    temperature: float = defaults.TEMPERATURE
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    keep: int = defaults.KEEP
    resolution: int = defaults.RESOLUTION
    budget: int | None = None
    alpha: float = defaults.ALPHA
    eta: float = defaults.ETA
    beta: float = defaults.BETA
    draft_length: int | None = None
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
                cls(**{name: value})
            except InputError:
                raise
            except (TypeError, ValueError, AttributeError):
                raise InputError(f"{name} cannot be {value!r}") from None
        if given.get("scheme", defaults.SCHEME) == "auto" and given.keys() & {"sparsifier", "trace"}:
            given["scheme"] = "c-sqs"  # Hints use neither.
        return cls(**given)

    def __post_init__(self) -> None:
        if self.scheme not in defaults.SCHEMES and ":" not in self.scheme:
            raise InputError(f"the scheme must be {', '.join(defaults.SCHEMES)} or module:Class, not {self.scheme!r}")
        if self.fallback not in (None, "local"):
            raise InputError(f"the only fallback is 'local', not {self.fallback!r}")
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        check_range("the number of stop strings", len(self.stop), 0, _MAX_STOPS)
        for stop in self.stop:
            check_range("the length of a stop string", len(stop), 1, _MAX_STOP_LENGTH)
        for name, low, high in (
            ("max_tokens", 1, 2**31 - 1),
            ("seed", 0, 2**64 - 1),
            ("top_k", 0, 2**24 - 1),
            ("keep", 1, MAX_VOCABULARY),
            ("resolution", 1, MAX_RESOLUTION),
            ("budget", 1, 2**31 - 1),
            ("draft_length", 1, MAX_ROUND),
        ):
            if (value := getattr(self, name)) is not None:
                if not isinstance(value, int):
                    raise InputError(f"{name} must be a whole number, not {value!r}")
                check_range(name, value, low, high)
        check_range("alpha", self.alpha, 0, 1)
        check_range("eta", self.eta, 0, 1)
        check_range("beta", self.beta, -1, 1)
        _ = self.sampling  # It checks its own ranges.

    @property
    def sampling(self) -> Sampling:
        penalties = self.repetition_penalty, self.presence_penalty, self.frequency_penalty
        biases = tuple(sorted((int(token), float(bias)) for token, bias in self.logit_bias.items()))
        return Sampling(self.temperature, self.top_k, self.top_p, self.min_p, *penalties, biases)

    @property
    def clockless(self) -> bool:
        """Whether nothing that can change the text may depend on a clock."""
        return self.seed is not None if self.repeatable is None else self.repeatable
