"""The schemes, in one table. No other module compares their names. It imports nothing heavy, so --help stays quick."""

from dataclasses import dataclass
from typing import Literal

from sqs_core.errors import InputError


@dataclass(frozen=True)
class Scheme:
    name: str
    mode: Literal["STREAM", "ROUNDS"] | None  # What it asks of the verifier, if it uses one.
    drafter: Literal["hints", "rounds", "local"] | None
    reads: tuple[str, ...] = ()  # Those of its options that some scheme ignores.
    sparsifier: str = "conformal"  # Or top-k, dense or module:Class.
    cloud_hints: bool = False  # Whether the verifier adds hints of its own. If so, it gains even with no draft.

    @property
    def uses_cloud(self) -> bool:
        return self.mode is not None

    @property
    def uses_draft(self) -> bool:
        return self.drafter is not None

    @property
    def needs_draft(self) -> bool:
        """Whether the text depends on the draft. If not, a draft that fails costs only speed."""
        return self.drafter in ("rounds", "local")


_SQS = ("resolution", "budget", "draft_length", "trace")
_CONFORMAL = (*_SQS, "alpha", "eta", "beta")

_TABLE = (
    AUTO := Scheme("auto", "STREAM", "hints", ("prediction",), cloud_hints=True),
    COUPLED := Scheme("coupled", "STREAM", "hints"),
    C_SQS := Scheme("c-sqs", "ROUNDS", "rounds", _CONFORMAL),
    Scheme("k-sqs", "ROUNDS", "rounds", (*_SQS, "keep"), "top-k"),
    Scheme("qs", "ROUNDS", "rounds", _SQS, "dense"),
    CLOUD := Scheme("cloud", "STREAM", None),
    LOCAL := Scheme("local", None, "local"),
)
SCHEMES = {scheme.name: scheme for scheme in _TABLE}


def scheme_named(name: str | Scheme) -> Scheme:
    """A scheme of the table, or rounds with the sparsifier `module:Class`."""
    if isinstance(name, Scheme):
        return name
    if ":" in name:
        return Scheme(name, "ROUNDS", "rounds", _SQS, name)
    if name not in SCHEMES:
        raise InputError(f"the scheme must be {', '.join(SCHEMES)} or module:Class, not {name!r}")
    return SCHEMES[name]


def reported(scheme: Scheme, all_local: bool) -> Scheme:
    """What a result calls the scheme that wrote it."""
    return LOCAL if all_local else COUPLED if scheme is AUTO else scheme
