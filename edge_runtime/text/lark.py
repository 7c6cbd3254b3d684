"""Writes llguidance's Lark for an answer. A user's text enters it only as a JSON string or a JSON schema."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from edge_runtime.keywords import JsonMapping
from edge_runtime.text.formats import ARGUMENTS, IS_STRING, KEY, NAME, CallFormat, Channels, Tags
from edge_runtime.text.parameters import alternatives, is_quoted, takes_any_text

# It replaces any that a schema brings. With no bound, a model may write only space.
_JSON_STYLE = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,40}", "lenient": True}
_ANY = "(?s:.*)"
_ANY_TEXT = f"/{_ANY}/"
_PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}
_BARE_KEY = r"[A-Za-z0-9_$-][A-Za-z0-9_$.-]*"


class LarkWriter:
    """Each method returns an expression, and adds the rules that it needs. Schemas come relaxed by the sandbox."""

    def __init__(self, markers: Mapping[str, int], end_tokens: Collection[int]) -> None:
        self._markers = markers
        self._end_tokens = end_tokens
        self._tokens = {marker: "" if token in end_tokens else f"<[{token}]>" for marker, token in markers.items()}
        spellings = [NAME, ARGUMENTS, KEY, IS_STRING, *sorted(markers, key=len, reverse=True)]
        self._pieces = re.compile(f"({'|'.join(map(re.escape, spellings))})")
        self._rules: dict[tuple[str, str], str] = {}  # Each name, by the rule's attributes and body.
        self._recursive_rules: dict[str, str] = {}  # Each body, by the rule's name.

    def grammar(self, start: str) -> str:
        rules = [f"{name}{attributes}: {body}\n" for (attributes, body), name in self._rules.items()]
        rules += [f"{name}: {body}\n" for name, body in self._recursive_rules.items()]
        return "".join([f"start: {start}\n", *rules])

    def json(self, schema: JsonMapping) -> str:
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE})}")

    def thinking(self, opening: str, closing: str, after: str) -> str:
        space = r"/\n{1,2}/?"
        return f"{self.literal(opening)} {self.until(closing)} {self.literal(after) or space}"

    def calls(self, form: CallFormat, schemas: Mapping[str, JsonMapping], parallel: bool) -> str:
        spellings = (form.call, *form.spellings)
        call = self._rule(" | ".join(self._call(form, spellings, name, schema) for name, schema in schemas.items()))
        more = f"({self.literal(form.separator)} {call})*" if parallel and form.separator is not None else ""
        return f"{self.literal(form.before)} {call} {more} {self.literal(form.after)}"

    def text_with_calls(
        self, form: CallFormat, schemas: Mapping[str, JsonMapping], thought: tuple[str, str], is_thinking: bool
    ) -> str:
        """Any text, in which a call that has opened must fit its schema. Nothing is held between `thought`'s markers.

        llguidance's lexer cannot follow two readings of a text at once, so each text has only one here.
        """
        turns = []
        for opening in form.openings:
            if form.before:
                rest = replace(form, before=form.before.partition(opening)[2])
                turns.append(f"{self.until(opening)} {self.calls(rest, schemas, parallel=True)}")
            else:
                call = form.call.partition(opening)[2]
                for name, schema in schemas.items():
                    turns.append(f"{self.until(opening, name)} {self._call(form, [call], name, schema)}")
        free = self._up_to_a_marker(*form.openings, thought[0])
        musing = self._up_to_a_marker(thought[1])
        closed = f"{musing} {self.until(thought[1])}"
        unclosed = f"{musing} {_ANY_TEXT}"
        begun = self.until(thought[0])
        answer = f"({free} ({' | '.join(turns)} | {begun} {closed}))* {free} ({_ANY_TEXT} | {begun} {unclosed})"
        return f"{closed} {answer} | {unclosed}" if is_thinking else answer

    def messages_with_calls(
        self, form: CallFormat, schemas: Mapping[str, JsonMapping], channels: Channels, state: str
    ) -> str:
        """Any messages, of which the last is a call or the answer. `state` is that of the prompt's reasoning."""
        if state == "closed":  # The prompt ends inside the answer.
            return _ANY_TEXT
        ending = f"{self.until(channels.thought[1])} {self.literal(channels.next_message)}"
        earlier = f"(({self.literal(channels.thought[0])} | {self.literal(channels.preamble)}) {ending})*"
        last = f"({self.calls(form, schemas, parallel=False)} | {self.literal(channels.final)} {_ANY_TEXT})"
        return f"{ending if state else ''} {earlier} {last}"

    def _rule(self, body: str, attributes: str = "") -> str:
        return self._rules.setdefault((attributes, body), f"rule{len(self._rules)}")

    def literal(self, text: str, slots: Mapping[str, str] | None = None) -> str:
        """A marker that is a token must be that token. An end token is left out: it comes once the grammar ends."""
        known = {**self._tokens, **(slots or {})}
        return " ".join(known.get(piece, _quoted(piece)) for piece in self._pieces.split(text) if piece)

    def until(self, closing: str, name: str = "", pattern: str = _ANY) -> str:
        """A match up to the first `closing`, and with it. A space in a `closing` with no marker is any, or none."""
        if self._pieces.search(closing.replace(NAME, "")):
            lead = self._pieces.split(closing)[0]  # The pattern would swallow it, so they are one lexeme.
            rest = self.literal(closing.removeprefix(lead), {NAME: _quoted(_escaped(name))})
            return f"/{pattern}{_as_pattern(lead)}/ {rest}"
        words = [_quoted(word.replace(NAME, _escaped(name))) for word in closing.split(" ")]
        return self._rule(f"/{pattern}/ " + r" /\s*/ ".join(words), "[lazy]")

    def _up_to_a_marker(self, *reserved: str) -> str:
        """Any text that ends in a marker, or none. No pattern matches a marker, so their tokens are listed."""
        free = {token for marker, token in self._markers.items() if not any(marker in each for each in reserved)}
        tokens = sorted(free.difference(self._end_tokens))
        runs = [[token for _, token in run] for _, run in groupby(enumerate(tokens), lambda pair: pair[1] - pair[0])]
        return self._rule(f"({_ANY_TEXT} <[{','.join(f'{run[0]}-{run[-1]}' for run in runs)}]>)*") if runs else ""

    def _call(self, form: CallFormat, spellings: Sequence[str], name: str, schema: JsonMapping) -> str:
        if tags := form.tags:
            shapes = [self._parameters(tags, shape, schema) for shape in alternatives(schema, schema)]
            arguments = self._rule(" | ".join(shapes))
        elif form.quote:
            arguments = _QuotedNotation(self, form.quote, schema, self._recursive_rules).arguments()
        else:
            arguments = self.json({"type": "object", **schema})
        slots = {NAME: _quoted(_escaped(name)), ARGUMENTS: arguments}
        return f"({' | '.join(self.literal(call, slots) for call in spellings)})"

    def _parameters(self, tags: Tags, shape: JsonMapping, root: JsonMapping) -> str:
        """The declared parameters, in their order. Others are written only where none is declared."""
        if not (declared := _declared(shape)):
            others = shape.get("additionalProperties", True)
            any_one = self._parameter(tags, r'/[^<>"\n]{1,64}/', others, root)
            return f"({any_one})*" if any_one else '""'
        parts = []
        for key, schema in declared.items():
            if parameter := self._parameter(tags, _quoted(key), schema, root):
                parts.append(f"({parameter}){'' if key in shape.get('required', ()) else '?'}")
        return " ".join(parts) or '""'

    def _parameter(self, tags: Tags, key: str, schema: Any, root: JsonMapping) -> str:
        """It is "" if no value fits. A string is bare, as the model has learnt to write it."""
        options = list(alternatives(schema, root))
        is_typed = IS_STRING in tags.opening
        closing = self.literal(tags.padding + tags.closing)
        listed = [value for each in options for value in each.get("enum", ())]
        types = {name for each in options if "enum" not in each for name in each["type"]}
        strings = [f"{_quoted(value)} {closing}" for value in listed if isinstance(value, str) and value]
        strings += [closing] * ("" in listed)
        others = [f"{_quoted(json.dumps(value))} {closing}" for value in listed if not isinstance(value, str)]
        if takes_any_text(options) and not is_quoted(options):
            types.discard("string")
            rivals = [each for each in options if "string" in each["type"]]
            pattern = _sized(rivals) if is_typed or types <= {"null"} else _ANY
            if pattern != _ANY:
                pattern = f"({pattern}{'|null' if types and not is_typed else ''}){_as_pattern(tags.padding)}"
            strings = [self.until(tags.closing, pattern=pattern)]
            if not is_typed:  # Any text includes them, and the lexer cannot follow two readings.
                others, types = [], set()
        if types:
            others.append(f"{self.part(schema, sorted(types), root)} {closing}")
        return " | ".join(
            f"{self.literal(tags.opening + tags.padding, {KEY: key, IS_STRING: _quoted(said)})} "
            f"({' | '.join(values)}) {self.literal(tags.after)}"
            for said, values in (("true", strings), ("false", others))
            if values
        )

    def part(self, schema: Any, types: Sequence[str], root: JsonMapping) -> str:
        """A value of these types, for a `schema` within `root`. Some templates show a past True as Python does."""
        body = {"type": types, "allOf": [schema]}
        if '"$ref"' in json.dumps(schema):  # The value is now the root, so pointers must lead into the old one.
            dumped = json.dumps(body | {"$defs": {"root": root}})
            body = json.loads(re.sub(r'"\$ref": "#(?=[/"])', r"\g<0>/$defs/root", dumped))
        words = [_quoted(word) for name in types for word in _PYTHON_WORDS.get(name, ())]
        return f"({' | '.join([self.json(body), *words])})"


class _QuotedNotation:
    """Arguments as Gemma writes them. What it leaves out of a schema is checked once the call is whole."""

    def __init__(self, writer: LarkWriter, quote: str, root: JsonMapping, rules: dict[str, str]) -> None:
        self._writer = writer
        self._quote = quote
        self._root = root
        self._rules = rules
        self._names: dict[str, str] = {}  # Of each schema's rule, by its JSON. A schema may refer to itself.
        self._pending: list[tuple[str, Any]] = []

    def arguments(self) -> str:
        shapes = [self._object(shape) for shape in alternatives(self._root, self._root)]
        while self._pending:
            name, schema = self._pending.pop()
            self._rules[name] = " | ".join(self._choices(schema))
        return self._add(" | ".join(shapes))

    def _add(self, body: str) -> str:
        self._rules[name := f"value{len(self._rules)}"] = body
        return name

    def _value(self, schema: Any) -> str:
        """It is "" if no value fits."""
        if not any(alternatives(schema, self._root)):
            return ""
        if (key := json.dumps(schema)) not in self._names:
            self._names[key] = self._add("")
            self._pending.append((self._names[key], schema))
        return self._names[key]

    def _choices(self, schema: Any) -> list[str]:
        options = list(alternatives(schema, self._root))
        open_options = [each for each in options if "enum" not in each]
        choices = [self._constant(value) for each in options for value in each.get("enum", ())]
        choices += [self._object(each) for each in open_options if "object" in each["type"]]
        choices += [self._array(each) for each in open_options if "array" in each["type"]]
        types = {name for each in open_options for name in each["type"]} - {"object", "array"}
        strings = [{**each, "type": ["string"]} for each in open_options if "string" in each["type"]]
        if strings and not is_quoted(strings):
            types.remove("string")
            choices.append(
                f"{self._writer.literal(self._quote)} {self._writer.until(self._quote, '', _sized(strings))}"
            )
        return [*choices, self._writer.part(schema, sorted(types), self._root)] if types else choices or ['"null"']

    def _constant(self, value: Any) -> str:
        if not isinstance(value, str):
            return _quoted(json.dumps(value, ensure_ascii=False, separators=(",", ":")))
        quote = self._writer.literal(self._quote)
        return f"{quote} {_quoted(value) if value else ''} {quote}"

    def _object(self, shape: JsonMapping) -> str:
        if not (declared := _declared(shape)):
            value = self._value(shape.get("additionalProperties", True))
            item = f'(/{_BARE_KEY}/ | {self._value({"type": "string"})}) ":" {value}'
            return f'"{{" ({item} ("," {item})*)? "}}"' if value else '"{" "}"'
        first, later = '""', ""  # The items from some key on, where none has come before and where one has.
        for key in sorted(declared, key=str.lower, reverse=True):
            if value := self._value(declared[key]):
                item = f'{_quoted(key) if re.fullmatch(_BARE_KEY, key) else self._constant(key)} ":" {value}'
                is_required = key in shape.get("required", ())
                first = self._add(f"{item} {later}" if is_required else f"{item} {later} | {first}")
                later = self._add(f'("," {item}){"" if is_required else "?"} {later}')
        return f'"{{" {first} "}}"'

    def _array(self, shape: JsonMapping) -> str:
        others = shape.get("items", True)
        fixed = shape.get("prefixItems", [])
        if isinstance(others, list):  # An older draft's words.
            fixed, others = others, shape.get("additionalItems", True)
        least = int(shape.get("minItems", 0))
        most = int(shape["maxItems"]) if "maxItems" in shape else None
        items = list(takewhile(bool, map(self._value, fixed[:most])))
        rest = ""
        if len(items) == len(fixed) and most != len(items) and (value := self._value(others)):
            items = items or [value]
            if most != len(items):
                rest = f'("," {value}){{{max(least - len(items), 0)},{"" if most is None else most - len(items)}}}'
        for index, item in reversed(list(enumerate(items))):
            rest = self._add(f"({'' if index == 0 else _quoted(',')} {item} {rest}){'' if index < least else '?'}")
        return f'"[" {rest} "]"'


def _declared(shape: JsonMapping) -> dict[str, Any]:
    """The schema of each key that an object's `shape` names."""
    others = shape.get("additionalProperties", True)
    named: dict[str, Any] = shape.get("properties", {})
    return named | {key: others or True for key in shape.get("required", ()) if key not in named}


def _sized(strings: Sequence[JsonMapping]) -> str:
    """A pattern for a string of one of these schemas."""
    first, *others = strings
    if others or not first.keys() & {"minLength", "maxLength"}:
        return _ANY
    return f"(?s:.{{{int(first.get('minLength', 0))},{int(first['maxLength']) if 'maxLength' in first else ''}}})"


def _as_pattern(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


def _escaped(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark takes no raw DEL.
