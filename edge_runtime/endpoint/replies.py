"""What every dialect's reply is made from: one stream of pieces, each with the number of its choice."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Generic

from edge_runtime.endpoint.bodies import B, JsonObject
from edge_runtime.endpoint.errors import ErrorReply
from edge_runtime.results import Piece, Result
from edge_runtime.target import TargetCache


@dataclass
class ChoiceState:
    """One answer, as far as it has come."""

    index: int
    begun: bool = False  # Whether any event has been made of it.
    tokens: int = 0
    reasoning_tokens: int = 0  # Up to the last that gave reasoning.
    calls: int = 0
    result: Result = field(init=False)  # From its last piece on.


@dataclass
class Reply(ABC, Generic[B]):
    """`events`, `end` and `fail` return server-sent events. If the body asks for no stream, `whole` is sent instead."""

    body: B
    options: JsonObject
    request_id: str
    targets: TargetCache
    model: Callable[[], str]  # A request may find that the target has changed.
    created: int = field(default_factory=lambda: int(time.time()))
    choices: list[ChoiceState] = field(default_factory=list)

    def add(self, index: int, piece: Piece) -> str:
        """Choices come one after another."""
        if index == len(self.choices):
            self.choices.append(ChoiceState(index))
        choice = self.choices[index]
        choice.tokens += piece.token_id is not None
        choice.calls += len(piece.tool_calls)
        if piece.reasoning:
            choice.reasoning_tokens = choice.tokens
        if piece.result:
            choice.result = piece.result
        events = self.events(choice, piece)
        choice.begun |= bool(events)
        return events

    @abstractmethod
    def events(self, choice: ChoiceState, piece: Piece) -> str: ...

    @abstractmethod
    def end(self) -> str: ...

    @abstractmethod
    def fail(self, error: ErrorReply) -> str: ...

    @abstractmethod
    def whole(self) -> JsonObject: ...

    @staticmethod
    def error_body(error: ErrorReply) -> JsonObject:
        """OpenAI's shape, unless a dialect has its own."""
        kind = "invalid_request_error" if error.status < 500 else "server_error"
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def stats_fields(result: Result) -> JsonObject:
    """The model is named again, since the draft may have answered alone."""
    return {"model": result.stats.model, "sqs": {"scheme": result.scheme, "seed": result.seed, **asdict(result.stats)}}
