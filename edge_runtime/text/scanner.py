"""Finds the regions of a text as it streams. The outcome does not depend on where the text is cut."""

import re
import secrets
import string
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import regex

from edge_runtime.results import ToolCall
from edge_runtime.text.arguments import MALFORMED, ArgumentReader, serialised
from edge_runtime.text.regions import REGEX_TIMEOUT_S, Delimiter, Region, RegionKind
from edge_runtime.text.schemas import ToolSchema
from sqs_core.errors import ModelError

ID_LENGTH = 9  # Letters and digits, as Mistral's templates demand.
_LONGEST_DELIMITER = 512  # Characters. It bounds what is searched again for each token.
_BARE_JSON = frozenset(" \t\r\n,:+-.0123456789Etruefalsn")


class Span(NamedTuple):
    """A delimiter is one of reasoning. A fragment is of its call's arguments, and the call then ends whole or broken.

    A span of calls that has none is a call that does not parse, and of which no fragment was given.
    """

    kind: Literal[RegionKind, "delimiter", "fragment", "broken"]
    text: str
    calls: Sequence[ToolCall] = ()


class RegionScanner:
    def __init__(
        self, regions: Sequence[Region], inside: Region | None, tools: Mapping[str, ToolSchema], streams: bool = False
    ) -> None:
        self._streams = streams
        self._reader: ArgumentReader | None = None
        self._streamed: ToolCall | None = None  # With no arguments.
        self._fragments: list[str] = []
        self._elided = ""  # The bracket of a list, whose earlier calls have ended.
        self._regions = regions
        self._tools = tools
        self._buffer = ""  # Text whose region is not yet known.
        self._region = inside
        self._captures: dict[str, str] = {}
        self._opening = "..." if inside else ""  # The prompt has it.
        self._body: list[str] = []  # Of a call, or of the frame between regions.
        self._is_framed = any(region.kind == "text" for region in regions)
        self._json: _JsonScanner | None = None
        self._spans: list[Span] = []
        self._has_words = False
        self._is_complete = False

    def scan(self, text: str, final: bool, is_complete: bool = False) -> list[Span]:
        """The spans that `text` settles. `is_complete` says that it was the model that ended the answer."""
        self._is_complete = is_complete
        self._buffer += text
        self._spans = []
        try:
            while self._continue(self._region, final) if self._region else self._open(final):
                pass
        except TimeoutError:
            raise ModelError(f"a pattern of the target's response template took over {REGEX_TIMEOUT_S} s") from None
        if final:
            self._add_text("".join(self._body))
            self._body = []
        return [span for span in self._spans if span.text]

    def _add_text(self, text: str) -> None:
        self._spans.append(Span("text", text))
        self._has_words |= bool(text.strip())

    def _take(self, count: int) -> str:
        taken = self._buffer[:count]
        self._buffer = self._buffer[count:]
        return taken

    def _find(self, delimiter: Delimiter, final: bool, anchored: bool = False) -> tuple[int, "regex.Match[str] | None"]:
        """Where it starts or may yet start, and its match once no more text can change that."""
        size = len(self._buffer)
        look = delimiter.pattern.match if anchored else delimiter.pattern.search
        start = size - len(self._buffer.lstrip()) if anchored else 0
        found = look(self._buffer, start, partial=not final, timeout=REGEX_TIMEOUT_S)
        if not found:
            return size, None
        if found.partial or (found.end() == size and delimiter.can_grow and not final):
            return max(found.start(), size - _LONGEST_DELIMITER), None
        return found.start(), found

    def _last_tags(self, delimiter: Delimiter, anchored: bool = False) -> "regex.Match[str] | None":
        """The first of several closing tags will do, if the model ends its turn with it."""
        look = delimiter.pattern.match if anchored else delimiter.pattern.search
        found = look(self._buffer, partial=True, timeout=REGEX_TIMEOUT_S) if self._is_complete else None
        return found if found and found[0].rstrip().endswith(">") else None

    def _open(self, final: bool) -> bool:
        watched = [each for each in self._regions if not (each.is_leading and self._has_words)]
        starts = [(*self._find(each.open, final, each.is_leading), each) for each in watched]
        start, found, region = min(  # On a tie, one that is not settled comes first, and then the longest.
            starts,
            key=lambda each: (each[0], each[1] is not None, -each[1].end() if each[1] else 0),
            default=(len(self._buffer), None, None),
        )
        (self._body.append if self._is_framed else self._add_text)(self._take(start))
        if not found or not region:
            return False
        if region.kind == "frame":
            self._take(len(found[0]))
            return True
        self._region = region
        self._captures = {key: value for key, value in found.groupdict().items() if value is not None}
        self._opening = self._take(len(found[0]))
        self._body = []
        self._json = _JsonScanner() if region.kind == "calls" and region.is_json else None
        if region.kind == "calls" and self._streams:
            self._reader = region.reader(self._captures, self._tools)
        if region.kind == "reasoning":
            self._spans.append(Span("delimiter", self._opening))
        return True

    def _continue(self, region: Region, final: bool) -> bool:
        """Take the region's text. Return whether it has ended."""
        if self._json:
            return self._continue_json(region, self._json, final)
        start, found = self._find(region.close, final)
        if region.kind == "calls" and not found and (found := self._last_tags(region.close)):
            start = found.start()
        if region.kind == "calls":
            self._add_to_call(self._take(start))
        else:
            self._spans.append(Span(region.kind, self._take(start)))
        if not found and not final:
            return False
        closing = self._take(len(found[0])) if found else ""
        if region.kind == "calls":
            self._captures |= {key: value for key, value in (found.groupdict() if found else {}).items() if value}
            self._end_call(region, closing, is_whole=found is not None)
        elif region.kind == "reasoning":
            self._spans.append(Span("delimiter", closing))
        return self._leave(is_empty=not (self._opening or start or closing))

    def _continue_json(self, region: Region, scanner: "_JsonScanner", final: bool) -> bool:
        """The value is followed to its end, as one of its strings may hold the closing marker."""
        self._add_to_call(self._take(scanner.scan(self._buffer)))
        if scanner.is_between_items:
            if self._streamed:  # The next call can stream only once this one has ended.
                self._body[-1] = f"{self._body[-1][:-1]}]"
                self._end_call(region, "", is_whole=True)
                self._opening = ""
                self._elided = "["
                self._reader = region.reader(self._captures, self._tools)
            else:
                self._reader = None
            return True
        if not scanner.has_ended and not final:
            return False
        is_whole = scanner.is_whole
        closing = ""
        if is_whole and region.close.is_given:
            self._body.append(self._take(len(self._buffer) - len(self._buffer.lstrip())))
            start, found = self._find(region.close, final, anchored=True)
            if not found and not start and not final:
                return False
            found = found or self._last_tags(region.close, anchored=True)
            closing = self._take(len(found[0])) if found else ""
            is_whole = found is not None or (self._is_complete and not self._buffer)
        is_empty = not (self._opening or any(self._body))
        self._end_call(region, closing, is_whole)
        return self._leave(is_empty)

    def _leave(self, is_empty: bool) -> bool:
        self._region = None
        if is_empty and any(each.open.pattern.match(self._buffer, timeout=REGEX_TIMEOUT_S) for each in self._regions):
            self._add_text(self._take(1))  # Or an empty delimiter would open here for ever.
            return bool(self._buffer)
        return True

    def _add_to_call(self, text: str) -> None:
        self._body.append(text)
        if not (reader := self._reader):
            return
        try:
            for fragment in filter(None, reader.feed(_without_placeholders(text))):
                self._streamed = self._streamed or ToolCall(_new_id(), reader.name, "")
                self._fragments.append(fragment)
                self._spans.append(Span("fragment", fragment, [self._streamed]))
        except MALFORMED:
            self._reader = None  # The whole call decides.

    def _end_call(self, region: Region, closing: str, is_whole: bool) -> None:
        body = "".join(self._body)
        try:
            whole = self._elided + _without_placeholders(body)
            found = region.calls(whole, self._captures, self._tools) if is_whole else []
            calls = [ToolCall(_new_id(), name, serialised(arguments)) for name, arguments in found]
        except MALFORMED:
            calls = []
        text = self._opening + body + closing
        if streamed := self._streamed:
            # They differ where a key comes twice.
            if calls and calls[0].name == streamed.name and calls[0].arguments.startswith("".join(self._fragments)):
                self._spans.append(Span("calls", text, [replace(calls[0], id=streamed.id), *calls[1:]]))
            else:
                self._spans.append(Span("broken", text, [streamed]))
        elif calls or self._opening:
            self._spans.append(Span("calls", text, calls))
            self._has_words |= not calls
        else:
            self._add_text(text)
        self._body = []
        self._fragments = []
        self._reader = self._streamed = None
        self._elided = ""


class _JsonScanner:
    """Finds the end of a JSON object or array, or the first character that cannot be in one."""

    def __init__(self) -> None:
        self.has_ended = False
        self.is_whole = False
        self.is_between_items = False  # Of an array that is the whole value. A scan pauses there, after the comma.
        self._is_array = False
        self._depth = 0
        self._in_string = False
        self._is_escaped = False

    def scan(self, text: str) -> int:
        """How many characters belong to the value."""
        self.is_between_items = False
        for index, character in enumerate(text):
            if self.has_ended or not self._accept(character):
                self.has_ended = True
                return index
            if character == "," and self._is_array and self._depth == 1 and not self._in_string:
                self.is_between_items = True
                return index + 1
        return len(text)

    def _accept(self, character: str) -> bool:
        if self._in_string:
            self._in_string = self._is_escaped or character != '"'
            self._is_escaped = not self._is_escaped and character == "\\"
        elif character in "{[":
            self._is_array |= character == "[" and not self._depth
            self._depth += 1
        elif not self._depth:
            return character.isspace()
        elif character in "}]":
            self._depth -= 1
            self.has_ended = self.is_whole = not self._depth
        elif character == '"':
            self._in_string = True
        else:
            return character in _BARE_JSON
        return True


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))


def _without_placeholders(text: str) -> str:
    """Those of stop strings."""
    return re.sub("[\ud800-\udffe]", "", text)
