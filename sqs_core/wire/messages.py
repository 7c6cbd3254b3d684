"""The messages of a request, and their limits."""

from dataclasses import dataclass
from enum import IntEnum

from sqs_core.method.lattice import Proposal
from sqs_core.method.sampling import Sampling
from sqs_core.wire.errors import ProtocolError

VERSION = 2
SUBPROTOCOL = "sqs.2"  # Both ends of a WebSocket must agree on it.
REASON_HEADER = "Sqs-Reason"  # Why an HTTP request was refused. WebSocket clients often cannot read the body.
MAX_VOCABULARY = 2**19
MAX_TEXT = 2**18  # Tokens in a prompt and its answer together.
MAX_PREDICTION = 2**16  # Tokens.
MAX_GRAMMAR = 256 * 1024  # Bytes.
MAX_LOGPROBS = 20  # Alternatives to each token.
MAX_FRAME = 640 * 1024  # Bytes.
MAX_ROUND = 32  # Drafted tokens in a round, and hints in a pass.
MAX_HINTS = 64  # In a frame.
HINT_MEMORY = 255  # How far back a hint's parent may lie.
CONFIDENCES = 16
MAX_HELD_MS = 1023
MAX_DRAFT_US = 2**24 - 1
MAX_REASON = 1024  # Bytes.


def version_mismatch(edge: int = VERSION, verifier: int = VERSION) -> str:
    older = "the edge" if edge < verifier else "the verifier"
    return f"the edge speaks protocol {edge} and the verifier protocol {verifier}: upgrade sqs-sd on {older}"


class Mode(IntEnum):
    STREAM = 0  # The cloud never waits, and takes hints if there are any.
    ROUNDS = 1  # The cloud waits for each round.
    EITHER = 2  # The verifier picks, and says which in `Ready`. This one picks STREAM.


class Finish(IntEnum):
    NO = 0
    STOP = 1
    LENGTH = 2


class Source(IntEnum):
    """Where a hint came from."""

    DRAFT = 0  # The edge.
    TEXT = 1  # A match in this request's prompt or answer.
    PREDICTION = 2
    HISTORY = 3  # A match in an earlier text of the same key and scope.
    ROWS = 4  # The target's own likeliest tokens, from rows that it has scored.
    GRAMMAR = 5  # The only token that the grammar allows.
    SERVER_DRAFT = 6  # A draft model that runs inside the verifier.
    OTHER = 7


@dataclass(frozen=True)
class Open:
    """Starts a request, or resumes it on any verifier with the same target."""

    request_id: int
    target: int
    mode: Mode
    seed: int
    vocabulary: int
    resolution: int
    max_length: int  # Of the whole text, prompt included.
    prompt_length: int
    tokens: tuple[int, ...]  # The prompt, then all committed so far.
    sampling: Sampling
    repeatable: bool = False
    ignore_eos: bool = False
    digest: int = 0  # `Info.digest` as the edge knows it, or 0 for no check.
    scope: int = 0  # Requests of one key share caches and hint memory only within a scope. 0 is the socket's own.
    cloud_hints: bool = False  # Whether the verifier may add hints of its own to a stream.
    full_stats: bool = False  # Whether to send `Cached`, `draft_us`, and sources past GRAMMAR, which else go as ROWS.
    grammar: str = ""  # In llguidance's Lark. It holds for the tokens after the prompt.
    logprobs: int | None = None  # Report each token's log-probability, and this many of the likeliest tokens.


@dataclass(frozen=True)
class Draft:
    """A round, or part of one."""

    position: int  # Of its first proposal in the whole text, modulo 256.
    proposals: tuple[Proposal, ...]
    last: bool = True


@dataclass(frozen=True)
class Hint:
    parent: int  # How many hints ago its parent was sent, or 0 if it follows the frame's anchor.
    token: int
    confidence: int  # The probability that it follows its parent is about (confidence + 0.5) / 16.


@dataclass(frozen=True)
class Hints:
    anchor: int  # The length of the committed text as the edge knows it, modulo 256.
    hints: tuple[Hint, ...]


@dataclass(frozen=True)
class Alone:
    """No more rounds will come: stream the rest."""


@dataclass(frozen=True)
class Cancel:
    """End the request, and keep the socket."""


@dataclass(frozen=True)
class Prediction:
    """Text that the caller expects in the answer, as a source of the cloud's hints."""

    tokens: tuple[int, ...]


@dataclass(frozen=True)
class Ready:
    mode: Mode
    pass_us: int  # What a pass of one row takes.
    row_us: int  # What each further row adds.


@dataclass(frozen=True)
class Cached:
    """How many of the Open's tokens an earlier request had left in the cache. It comes just before the first token."""

    tokens: int


@dataclass(frozen=True)
class TokenLogprobs:
    """From the model's own distribution, before any setting or mask."""

    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # (token, log-probability), the likeliest first.


@dataclass(frozen=True)
class Verdict:
    """The first `accepted` tokens of the round are accepted, and `token` follows them."""

    accepted: int
    token: int
    finish: Finish = Finish.NO
    logprobs: tuple[TokenLogprobs, ...] = ()  # If the Open asked: of the accepted tokens, and then of `token`.


@dataclass(frozen=True)
class Tokens:
    """What one pass of a stream committed."""

    tokens: tuple[int, ...]
    taken: int = 0  # Hints that the pass ran.
    frames: int = 0  # Hints frames received so far, modulo 256.
    held_ms: int = 0  # How long ago the last of them arrived.
    finish: Finish = Finish.NO
    sources: tuple[Source, ...] = ()  # Of each token but the last, which the pass drew.
    logprobs: tuple[TokenLogprobs, ...] = ()  # Of each token, if the Open asked.
    draft_us: int = 0  # What the steps of the verifier's draft took that served this pass.


@dataclass(frozen=True)
class Failure:
    code: int
    reason: str
    retry_ms: int = 0

    @classmethod
    def of(cls, error: ProtocolError) -> "Failure":
        return cls(error.code, str(error), int(1000 * error.retry_after))


Uplink = Open | Draft | Hints | Alone | Cancel | Prediction
Downlink = Ready | Cached | Verdict | Tokens | Failure
Message = Uplink | Downlink
