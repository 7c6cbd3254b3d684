"""Readers that turn a call's arguments, in any family's notation, into JSON while they are being written.

A reader's fragments join to the start of what `serialised` gives for the whole, wherever the text is cut. They never
include the last bracket. `feed` raises one of MALFORMED where it cannot go on.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import regex

from edge_runtime.keywords import JsonMapping
from edge_runtime.text.formats import Tags
from edge_runtime.text.parameters import alternatives, is_verbatim, literal, parameter_options, typed
from edge_runtime.text.schemas import ToolSchema

BREAK = "\udfff"  # Spoils a marker that ordinary tokens spell. No decoder emits a lone surrogate.
MALFORMED = (AttributeError, LookupError, RecursionError, SyntaxError, TypeError, ValueError, regex.error)

_END = "\ud800"  # Follows the last of the text.
_LONGEST_WAIT = 512  # Characters that a reader may hold. It bounds what is read again for each token.
_ESCAPE = r"\\[^u]|\\u[dD][89abAB]\w\w\\u\w{4}|\\u(?![dD][89abAB])\w{4}"  # A surrogate pair is read as one.
_QUOTED_RUNS = {quote: regex.compile(rf"(?:[^{quote}\\]++|{_ESCAPE})*+") for quote in "\"'"}
_WORD = regex.compile(r'[^\[\]{},:"]*')
_ENVELOPE = regex.compile(
    r'\s*\[?\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?P<name>[^"\\]*)"\s*,\s*'
    r'"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


def serialised(value: Any) -> str:
    """Raises ValueError for what JSON in UTF-8 cannot carry: NaN, an infinity, or half of a surrogate pair."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).replace(BREAK, "").encode().decode()


class ArgumentReader(Protocol):
    name: str  # Of the tool. It is known before the first fragment.

    def feed(self, text: str) -> Iterator[str]: ...


class JsonReader:
    """JSON, or with `settings` a looser kind: bare keys, and strings between other delimiters, with no escapes."""

    def __init__(self, settings: JsonMapping, name: str = "", tool: ToolSchema | None = None) -> None:
        """With a `tool`, its schema decides whether a bare 3.10 is a number."""
        self.name = name
        self._tool = tool
        self._has_bare_keys = settings.get("unquoted_keys", False)
        self._delimiters = {'"': '"', "'": "'", **dict(settings.get("string_delims", ()))}
        self._rest = ""
        self._brackets: list[str] = []  # That are open.
        self._last_bracket = ""
        self._closing = ""  # Of the string that is being read.
        self._key: list[str] = []  # The latest, without its quotes.
        self._in_key = False

    def read(self, text: str) -> Any:
        """The value of a whole text."""
        fragments = list(self.feed(text))
        if self._tool and self._brackets == ["{"] and not self._closing:  # The call's own closing marker has come.
            fragments += self.feed("}")
        if self._rest.strip() and not (self._brackets or self._closing or self._last_bracket):
            fragments.append(self._word(self._take(len(self._rest))))
        return json.loads("".join([*fragments, self._last_bracket, self._rest]))

    def feed(self, text: str) -> Iterator[str]:
        self._rest += text
        while not self._last_bracket and (fragment := self._string() if self._closing else self._token()):
            yield fragment
        if len(self._rest.strip()) > _LONGEST_WAIT:
            raise ValueError(self._rest)

    def _take(self, count: int) -> str:
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken

    def _token(self) -> str:
        """The next token outside a string, or "" if it is not yet whole."""
        self._rest = rest = self._rest.lstrip()
        if any(len(rest) < len(opening) and opening.startswith(rest) for opening in self._delimiters):
            return ""
        if rest.startswith(",") and not self._tool:  # Python allows one before a bracket, where JSON has none.
            if not (following := rest[1:].lstrip()):
                self._rest = ","
                return ""
            if following[0] in "]}":
                self._rest = following
                return self._token()
        if opening := next((each for each in self._delimiters if rest.startswith(each)), ""):
            self._closing = self._delimiters[self._take(len(opening))]
            self._key = [] if self._in_key else self._key
            return '"'
        if size := len(_WORD.findall(rest, endpos=_LONGEST_WAIT)[0]):
            return "" if size in (len(rest), _LONGEST_WAIT) else self._word(self._take(size))
        mark = self._take(1)
        if mark in "{[":
            self._brackets.append(mark)
        elif mark in "}]" and self._brackets.pop() and not self._brackets:
            self._last_bracket = mark
            return ""
        self._in_key = mark in "{," and self._brackets[-1:] == ["{"]
        return f"{mark} " if mark in ",:" else mark

    def _word(self, word: str) -> str:
        word = word.strip()
        if self._in_key and self._has_bare_keys:
            self._key = [serialised(word)[1:-1]]
            return serialised(word)
        value = literal(word)
        if self._tool and len(self._brackets) == 1:
            value = typed(json.loads(f'"{"".join(self._key)}"'), word, self._tool, is_string=False)
        return serialised(value)

    def _string(self) -> str:
        closing = self._closing
        if closing in _QUOTED_RUNS:
            found = _QUOTED_RUNS[closing].match(self._rest)
            run = self._take(found.end() if found else 0)
            run = regex.sub(r'\\.|"', lambda m: {"\\'": "'", '"': '\\"'}.get(m[0], m[0]), run)
            text = json.loads(f'"{run}"', strict=False)
        else:
            found = regex.search(regex.escape(closing), self._rest, partial=True)
            text = self._take(found.start() if found else len(self._rest))
        fragment = serialised(text)[1:-1]
        if self._in_key:
            self._key.append(fragment)
        if not self._rest.startswith(closing):
            return fragment
        self._take(len(closing))
        self._closing = ""
        return f'{fragment}"'


class EnvelopeReader:
    """A JSON object that names the tool, and then has the arguments. In any other order, it gives no fragment."""

    def __init__(self, tools: Mapping[str, ToolSchema]) -> None:
        self.name = ""
        self._tools = tools
        self._head = ""
        self._arguments = JsonReader({})

    def feed(self, text: str) -> Iterator[str]:
        if not self.name:
            self._head += text
            if not (found := _ENVELOPE.match(self._head, endpos=_LONGEST_WAIT)):
                self._head = self._head[:_LONGEST_WAIT]
                return
            if found["name"] not in self._tools:
                raise ValueError(found["name"])
            self.name = found["name"]
            text = self._head[found.end() :]
        yield from self._arguments.feed(text)


class TagReader:
    """Arguments in tags, whose values have no escapes. It raises ValueError where two readings are likely."""

    def __init__(self, tags: Tags, name: str, tool: ToolSchema) -> None:
        self.name = name
        self._tags = tags
        self._tool = tool
        root = tool.parameters
        self._declared = {key for each in alternatives(root, root) for key in each.get("properties", {})}
        closed = rf"(?:{regex.escape(tags.padding)})?(?P<closed>{regex.escape(tags.closing)})\s{{0,{_LONGEST_WAIT}}}"
        self._boundary = regex.compile(f"(?:{closed}|(?:{regex.escape(tags.after)})?)(?:{tags.pattern}|{_END})")
        self._arguments: dict[str, Any] = {}
        self._rest = ""
        self._has_begun = False
        self._value: _TaggedValue | None = None

    def read(self, text: str) -> dict[str, Any]:
        """The arguments of a whole call."""
        list(self.feed(text + _END))
        return self._arguments

    def feed(self, text: str) -> Iterator[str]:
        if not self._has_begun:
            self._has_begun = True
            yield "{"
        rest = self._rest + text
        while (found := self._boundary.search(rest, partial=True)) and not found.partial:
            yield self._write(rest[: found.start()])
            yield self._write(found[0]) if self._is_quoted(found) else self._turn(found)
            rest = rest[found.end() :]
        held = found.start() if found else len(rest)
        self._rest = rest[held:]
        yield self._write(rest[:held])

    def _write(self, text: str) -> str:
        if not self._value and text.strip():
            raise ValueError(text)
        return self._value.write(text) if self._value else ""

    def _is_quoted(self, tag: "regex.Match[str]") -> bool:
        """An open value holds a tag, unless the model has gone on to another parameter and left out the closing."""
        if not self._value or tag["closed"] or not (key := tag["key"]):
            return False
        is_new = key in self._declared and key != self._value.key and key not in self._arguments
        return not is_new or bool(regex.search(self._tags.markup, self._value.text))

    def _turn(self, tag: "regex.Match[str]") -> str:
        """End one value, and begin the next if there is one."""
        fragment = ""
        if value := self._value:
            text = value.text
            if self._tags.closing in text and (not tag["closed"] or regex.search(self._tags.markup, text)):
                raise ValueError(text)
            self._arguments[value.key], fragment = value.finish()
        elif tag["closed"]:
            raise ValueError(tag[0])
        if not (key := tag["key"]):
            return fragment
        if key in self._arguments:
            raise ValueError(key)
        is_string = {"true": True, "false": False}.get(tag.groupdict().get("string") or "")
        self._value = _TaggedValue(key, is_string, self._tool, self._tags.padding)
        return f"{fragment}{', ' if self._arguments else ''}{serialised(key)}: "


class _TaggedValue:
    """It streams once its start shows that it is a string, or that it is an array or an object."""

    def __init__(self, key: str, is_string: bool | None, tool: ToolSchema, padding: str) -> None:
        self.key = key
        self._is_string = is_string
        self._tool = tool
        self._padding = padding
        self._options = parameter_options(key, tool)
        self._parts: list[str] = []
        self._start: str | None = ""  # None once no more text can tell how to stream it.
        self._fragments: list[str] = []
        self._is_verbatim = False
        self._json: JsonReader | None = None

    @property
    def text(self) -> str:
        return "".join(self._parts).removeprefix(self._padding)

    def write(self, text: str) -> str:
        self._parts.append(text)
        if self._is_verbatim:
            fragment = serialised(text)[1:-1]
        elif self._json:
            fragment = self._nested(self._json, text)
        else:
            fragment = self._begin(text)
        self._fragments.append(fragment)
        return fragment

    def finish(self) -> tuple[Any, str]:
        """The value, and the rest of its JSON."""
        value = typed(self.key, self.text, self._tool, self._is_string)
        whole, sent = serialised(value), "".join(self._fragments)
        return value, whole[len(sent) :] if whole.startswith(sent) else ""

    def _begin(self, text: str) -> str:
        if self._start is None:
            return ""
        self._start += text
        if not (start := self._start.removeprefix(self._padding)):
            return ""
        if len(start) > len("false"):
            self._start = None
        if is_verbatim(start, self._options, self._tool, self._is_string):
            self._is_verbatim = True
            return serialised(start)[:-1]
        if start[0] in "[{" and not any("string" in each["type"] for each in self._options):
            self._json = JsonReader({})
            return self._nested(self._json, start)
        return ""

    def _nested(self, reader: JsonReader, text: str) -> str:
        """Python's notation is wider than the reader's, so the whole may yet be good where the reader gives up."""
        try:
            return "".join(reader.feed(text))
        except MALFORMED:
            self._json = self._start = None
            return ""
