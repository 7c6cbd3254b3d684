"""What a request gives back."""

from dataclasses import dataclass, field
from typing import Literal

Origin = Literal["accepted", "corrected", "cloud", "local"]

SOURCE_LABELS = {  # Each `Piece.source` in plain words. One that is not here goes by its own name.
    "draft": "the edge's draft",
    "server_draft": "the verifier's draft",
    "text": "repeats in this text",
    "prediction": "the prediction",
    "history": "earlier texts",
    "rows": "earlier passes",
    "grammar": "the schema",
}


@dataclass(kw_only=True)
class Stats:
    prompt_tokens: int = 0
    cached_tokens: int = 0  # Those of them that the verifier did not have to read.
    tokens: int = 0
    passes: int = 0  # Of the target, that gave tokens.
    drafted: int = 0  # Tokens or hints sent.
    verified: int = 0  # Those that a pass ran, the cloud's own hints included.
    accepted: int = 0
    accepted_from: dict[str, int] = field(default_factory=dict)  # By `Piece.source`.
    server_draft_s: float = 0.0  # The time that the verifier's own draft took.
    resampled: int = 0  # Tokens that replaced a rejected one.
    uplink_bits: int = 0  # Proposals or hints alone.
    paper_bits: float = 0.0  # What the paper's formula charges for the same proposals.
    uplink_bytes: int = 0  # All messages.
    downlink_bytes: int = 0
    first_token_s: float = 0.0
    tokens_per_s: float = 0.0  # After the first token, and any that came with it.
    reconnects: int = 0
    model: str = ""  # Whose distribution the text has.
    precision: str = ""
    sampling: dict[str, float] = field(default_factory=dict)  # The settings that were used, by their options' names.
    local_from: int | None = None  # The index of the first token that the draft wrote alone, if any.
    note: str = ""  # Why speculation did not help, or anything else out of the ordinary.


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # A JSON object.


@dataclass(frozen=True)
class CallDelta:
    """The next fragment of a call's arguments. Joined, they are valid JSON only once the `ToolCall` has come."""

    index: int  # Of the call, among the answer's.
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the target itself, before temperature, penalties and any grammar."""

    token_id: int
    text: str
    bytes: tuple[int, ...]  # A token may hold part of a character.
    logprob: float
    top: "tuple[Logprob, ...]" = ()  # The likeliest tokens at its position.


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str
    token_ids: list[int]  # New tokens only. An end token is here, though not in the text.
    finish_reason: Literal["stop", "length", "tool_calls"]
    scheme: str
    seed: int | None  # With the same options, it repeats this text. None if no seed would.
    stats: Stats
    stop_string: str | None = None  # The one that ended the answer, if any did.
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] | None = None  # One for each of `token_ids`.


@dataclass(frozen=True, kw_only=True)
class Piece:
    """One step of a stream: a token, and the text that it completes. The last has the result and no token."""

    text: str
    token_id: int | None = None
    origin: Origin | None = None
    source: str | None = None  # Of an accepted token: draft, text, prediction, history, rows or grammar.
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # Each comes once, whole.
    call_delta: CallDelta | None = None
    logprob: Logprob | None = None
    result: Result | None = None
