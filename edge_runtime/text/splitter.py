"""Splits an answer's text, as it streams, into what it says, what it thinks and what it calls."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from edge_runtime.options import Options
from edge_runtime.results import CallDelta, Piece, ToolCall
from edge_runtime.text.arguments import BREAK
from edge_runtime.text.output import StopMatcher
from edge_runtime.text.regions import Region
from edge_runtime.text.scanner import RegionScanner, Span
from edge_runtime.text.schemas import tool_schemas

_RAW_MARKUP = "the model wrote a call or a marker that cannot be read, and the text has it as it was written"


class Splitter:
    def __init__(
        self,
        regions: Sequence[Region],
        inside: Region | None,
        markers: Mapping[int, str],
        end_tokens: Collection[int],
        stops: StopMatcher,
        options: Options,
        splits_reasoning: bool,
    ) -> None:
        """`markers` are the control tokens that the regions use. Such a marker counts only when it is that token."""
        self.markers = markers
        self.note = ""
        self.malformed = ""  # The name in a call that began to stream, and proved to be no call.
        self._ends = [markers[token] for token in end_tokens if token in markers]
        self._one_call = not options.parallel_tool_calls
        self._splits = splits_reasoning
        self._spellings = re.compile("|".join(map(re.escape, markers.values())) or "(?!)")
        self._longest_marker = max(map(len, markers.values()), default=1)
        self._due: Counter[str] = Counter()  # Control tokens whose text has yet to come.
        self._tail = ""  # The last characters, in which a marker may have begun.
        tools = tool_schemas(options)
        self._answer = RegionScanner(regions, inside, tools, options.stream_calls)
        self._thought = RegionScanner([region for region in regions if region.kind == "calls"], None, tools)
        self._undecided: list[Span] = []  # Calls with which the reasoning so far ends, and the space between them.
        self._stops = stops
        self._text = _Trimmed(stops, trims=inside is not None and self._splits)
        self._reasoning = _Trimmed(StopMatcher((), stops.unprinted), trims=True) if self._splits else self._text
        self._calls = _CallStream(options.stream_calls)

    @property
    def stopped(self) -> bool:
        return self._stops.stopped or (self._one_call and self._calls.count > 0) or bool(self.malformed)

    def feed(self, text: str, token: int) -> Piece:
        """`token` is the one that has just come, whose text may come later."""
        if token in self.markers:
            self._due[self.markers[token]] += 1
        self._scan(text, final=False)
        return self._piece()

    def flush(self, text: str, is_complete: bool) -> Piece:
        """Calls that end unclosed reasoning are meant, if it was the model that ended the answer there."""
        self._scan(text, final=False)
        was_malformed = self.malformed
        self._scan("", final=True, is_complete=is_complete)
        self.malformed = self.malformed if is_complete else was_malformed  # Or it was only cut off.
        self._think("", final=True)
        if is_complete:
            self._call([call for span in self._undecided for call in span.calls])
        else:
            self._dismiss()
        self._text.close(with_space=not self._calls.has_begun)
        return self._piece()

    def _scan(self, text: str, final: bool, is_complete: bool = False) -> None:
        for span in self._answer.scan(self._break_lookalikes(text), final, is_complete):
            if self.stopped:
                break
            if span.kind == "reasoning":
                self._think(span.text, final=False)
            elif span.kind == "delimiter":
                self._think("", final=True)
                self._dismiss()
                self._text.trims |= self._splits
                self._text.write("" if self._splits else self._printed(span.text))
            elif span.kind == "fragment":
                self._calls.write(span.calls[0], span.text)
            elif span.kind == "broken":
                self.malformed = span.calls[0].name
            elif span.calls:
                self._call(span.calls)
            else:
                if span.kind == "calls" or self._spellings.search(self._without_ends(span.text)):
                    self.note = _RAW_MARKUP
                self._text.write(self._printed(span.text))

    def _think(self, text: str, final: bool) -> None:
        for span in self._thought.scan(text, final):
            is_blank = not self._printed(span.text).encode(errors="ignore").strip()  # A placeholder is no word.
            self._undecided.append(span)
            if not span.calls and not (is_blank and self._undecided[0].calls):
                self._dismiss()

    def _dismiss(self) -> None:
        """The undecided calls were only rehearsed."""
        self._reasoning.write(self._printed("".join(span.text for span in self._undecided)))
        self._undecided = []

    def _call(self, calls: Sequence[ToolCall]) -> None:
        if calls and not self.stopped:
            for call in calls[:1] if self._one_call else calls:
                self._calls.finish(call)
            self._text.trims = True

    def _piece(self) -> Piece:
        delta, calls = self._calls.take()
        return Piece(text=self._text.take(), reasoning=self._reasoning.take(), tool_calls=calls, call_delta=delta)

    def _break_lookalikes(self, text: str) -> str:
        joined = self._tail + text
        done = len(self._tail)
        parts = []
        for found in self._spellings.finditer(joined):
            if found.end() <= len(self._tail):
                continue
            if self._due[found[0]]:
                self._due[found[0]] -= 1
            else:
                parts.append(joined[done : found.end() - 1])
                done = found.end() - 1
        self._tail = joined[-self._longest_marker :]
        return BREAK.join([*parts, joined[done:]])

    def _printed(self, text: str) -> str:
        return self._without_ends(text).replace(BREAK, "")

    def _without_ends(self, text: str) -> str:
        for marker in self._ends:
            text = text.replace(marker, "")
        return text


class _CallStream:
    """Shares calls out among pieces. A piece has one delta, so a second call that ends within it comes with none."""

    def __init__(self, streams: bool) -> None:
        self.count = 0  # Finished.
        self._streams = streams
        self._finished: list[ToolCall] = []
        self._last_delta: CallDelta | None = None  # Of the first of those.
        self._open: ToolCall | None = None
        self._unsent = ""
        self._sent = 0  # Characters of the open call's arguments.

    @property
    def has_begun(self) -> bool:
        return bool(self.count or self._open)

    def write(self, call: ToolCall, fragment: str) -> None:
        self._open = call
        self._unsent += fragment

    def finish(self, call: ToolCall) -> None:
        if self._streams and not self._finished:
            self._last_delta = CallDelta(self.count, call.id, call.name, call.arguments[self._sent :])
        self._finished.append(call)
        self.count += 1
        self._open = None
        self._unsent = ""
        self._sent = 0

    def take(self) -> tuple[CallDelta | None, tuple[ToolCall, ...]]:
        delta, calls = self._last_delta, tuple(self._finished)
        self._last_delta = None
        self._finished = []
        if not delta and self._open and self._unsent:
            delta = CallDelta(self.count, self._open.id, self._open.name, self._unsent)
            self._sent += len(self._unsent)
            self._unsent = ""
        return delta, calls


class _Trimmed:
    """A stream that may drop the space at its start, is then cut by `stops`, and holds back the space at its end."""

    def __init__(self, stops: StopMatcher, trims: bool) -> None:
        self.trims = trims
        self._stops = stops
        self._has_begun = False
        self._ready = ""
        self._spaces: list[str] = []

    def write(self, text: str) -> None:
        if self._has_begun:
            self._add(self._stops.feed(text))
        else:
            self._spaces.append(text)
            if text.strip():
                self._begin()

    def close(self, with_space: bool) -> None:
        if not self._has_begun:
            self._begin()
        self._add(self._stops.feed("", final=True))
        self._ready += "".join(self._spaces) if with_space else ""
        self._spaces = []

    def take(self) -> str:
        text, self._ready = self._ready, ""
        return text

    def _begin(self) -> None:
        text, self._spaces = "".join(self._spaces), []
        self._has_begun = True
        self.write(text.lstrip() if self.trims else text)

    def _add(self, text: str) -> None:
        if words := text.rstrip():
            self._ready += "".join(self._spaces) + words
            self._spaces = []
        self._spaces.append(text[len(words) :])
