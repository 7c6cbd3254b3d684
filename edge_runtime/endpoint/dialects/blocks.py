"""A reply that is a list of blocks, written one at a time, as in the Responses and Messages APIs."""

from abc import abstractmethod
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal

from edge_runtime.endpoint.bodies import B, JsonObject
from edge_runtime.endpoint.replies import CallFragment, ChoiceState, Reply, event
from edge_runtime.results import Piece

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class BlockReply(Reply[B]):
    """It is built up by its events. One that is not streamed is the same, with the events left unsent."""

    _blocks: list[JsonObject] = field(default_factory=list)  # The finished ones.
    _kind: BlockKind | None = None  # Of the block that is being written,
    _texts: list[str] = field(default_factory=list)  # and its text or arguments so far.
    _events: list[str] = field(default_factory=list)
    _event_count: int = 0

    def events(self, choice: ChoiceState, piece: Piece) -> str:
        if not self._event_count and self.body.stream:
            self._start()
        continuing = list(takewhile(lambda fragment: not fragment.is_first, choice.fragments))
        for fragment in continuing:
            self._write_call(fragment)
        self._write("reasoning", piece.reasoning)
        self._write("text", piece.text)
        for fragment in choice.fragments[len(continuing) :]:
            if fragment.is_first:
                self._begin("call", fragment)
            self._write_call(fragment)
        if result := piece.result:
            is_complete = result.finish_reason != "length"
            if is_complete and not (result.text or result.tool_calls):  # An agent would take no text as "go on".
                self._begin("text")
            self._end_block(is_complete)
        return self._take_events()

    def keep_alive(self) -> str:
        """An event, since some clients' timeouts take no notice of a comment."""
        self._ping() if self._event_count else self._start()
        return self._take_events()

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _ping(self) -> None: ...

    @abstractmethod
    def _open(self, kind: BlockKind, call: CallFragment | None) -> None: ...

    @abstractmethod
    def _extend(self, kind: BlockKind, text: str) -> None: ...

    @abstractmethod
    def _close(self, kind: BlockKind, text: str, is_complete: bool) -> JsonObject:
        """Return the finished block."""

    def _write(self, kind: BlockKind, text: str) -> None:
        if text:
            if self._kind != kind:
                self._begin(kind)
            self._texts.append(text)
            self._extend(kind, text)

    def _write_call(self, fragment: CallFragment) -> None:
        self._write("call", fragment.arguments)
        if fragment.is_last:
            self._end_block(True)

    def _begin(self, kind: BlockKind, call: CallFragment | None = None) -> None:
        self._end_block(True)
        self._kind = kind
        self._texts = []
        self._open(kind, call)

    def _end_block(self, is_complete: bool) -> None:
        """A call that was cut off is never closed, since agents run a call as soon as it is."""
        if self._kind and (is_complete or self._kind != "call"):
            self._blocks.append(self._close(self._kind, "".join(self._texts), is_complete))
        self._kind = None

    def _send(self, kind: str, /, **fields: object) -> None:
        if self.body.stream:
            self._event_count += 1
            self._events.append(event({"type": kind, **fields}, named=True))

    def _take_events(self) -> str:
        events = "".join(self._events)
        self._events.clear()
        return events
