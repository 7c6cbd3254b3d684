"""What every dialect's reply is made from: one stream of pieces, for one choice after another."""

import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Generic, NamedTuple

from edge_runtime.endpoint.bodies import B, JsonObject
from edge_runtime.endpoint.errors import ErrorReply
from edge_runtime.endpoint.monitoring import RequestRecord
from edge_runtime.results import Piece, Result, Stats
from edge_runtime.target import TargetCache


class CallFragment(NamedTuple):
    number: int  # Of the call, from 0.
    id: str
    name: str
    arguments: str  # Never empty in a call's first fragment: clients take no arguments for an empty object.
    is_first: bool
    is_last: bool  # The call is whole, and may be run.


@dataclass
class ChoiceState:
    """One answer, as far as it has come."""

    index: int
    stats: Stats  # Filled in as the answer goes.
    begun: bool = False  # Whether any event has been made of it.
    ended: bool = False  # A dialect sets it to end the answer by a rule of its own. No result comes then.
    tokens: int = 0
    reasoning_tokens: int = 0  # Up to the last that gave reasoning.
    fragments: list[CallFragment] = field(default_factory=list)  # Of the latest piece.
    result: Result = field(init=False)  # From its last piece on.
    _open: list[CallFragment] = field(default_factory=list)  # Those so far of a call that is not yet whole.
    _calls: int = 0

    def take(self, piece: Piece) -> None:
        self.tokens += piece.token_id is not None
        if piece.reasoning:
            self.reasoning_tokens = self.tokens
        if piece.result:
            self.result = piece.result
        self.fragments = list(self._fragments(piece))

    def spoil_open_call(self) -> None:
        """LangChain closes whatever JSON is left open, and would run half an edit. A stray bracket it cannot mend."""
        if self._open:
            sent = re.sub(r"\\.", "", "".join(each.arguments for each in self._open))
            spoiler = ' "' * (sent.count('"') % 2) + "]" * (sent.count("[") + 1)  # The space is for a last backslash.
            self.fragments.append(self._fragment(self._open[0].id, self._open[0].name, spoiler, is_last=False))

    def _fragments(self, piece: Piece) -> Iterator[CallFragment]:
        """Whether or not a call streamed, its last fragment is whatever has not been sent of it."""
        for call in piece.tool_calls:
            sent = "".join(each.arguments for each in self._open)
            yield self._fragment(call.id, call.name, call.arguments[len(sent) :], is_last=True)
        delta = piece.call_delta
        if delta and delta.arguments and all(call.id != delta.id for call in piece.tool_calls):
            yield self._fragment(delta.id, delta.name, delta.arguments, is_last=False)

    def _fragment(self, call_id: str, name: str, arguments: str, is_last: bool) -> CallFragment:
        self._open.append(fragment := CallFragment(self._calls, call_id, name, arguments, not self._open, is_last))
        if is_last:
            self._open = []
            self._calls += 1
        return fragment


@dataclass
class Reply(ABC, Generic[B]):
    """`events`, `end` and `fail` return server-sent events. If the body asks for no stream, `whole` is sent instead."""

    spoils_cut_calls: ClassVar[bool] = True

    body: B
    options: JsonObject
    record: RequestRecord
    targets: TargetCache
    model: Callable[[], str]  # A request may find that the target has changed.
    created: int = field(default_factory=lambda: int(time.time()))
    choices: list[ChoiceState] = field(default_factory=list)

    def next_choice(self) -> ChoiceState:
        self.record.stats.append(stats := Stats())
        self.choices.append(ChoiceState(len(self.choices), stats))
        return self.choices[-1]

    def add(self, piece: Piece) -> str:
        choice = self.choices[-1]
        choice.take(piece)
        if piece.result and self.spoils_cut_calls:
            choice.spoil_open_call()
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

    def keep_alive(self) -> str:
        """What a stream sends while it has nothing to say."""
        return ": keep-alive\n\n"

    @staticmethod
    def error_body(error: ErrorReply) -> JsonObject:
        """OpenAI's shape, unless a dialect has its own."""
        kind = "invalid_request_error" if error.status < 500 else "server_error"
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}

    def stats_fields(self) -> JsonObject:
        """Of all the choices so far. The model is named again, since the draft may have answered alone."""
        first = self.choices[0].result
        seed = first.seed if all(choice.result.seed is not None for choice in self.choices) else None
        return {"model": first.stats.model, "sqs": {"scheme": first.scheme, "seed": seed, **self.record.totals()}}


def event(data: JsonObject, named: bool = False) -> str:
    return (f"event: {data['type']}\n" if named else "") + f"data: {json.dumps(data)}\n\n"
