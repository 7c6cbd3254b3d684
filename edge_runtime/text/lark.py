"""Writes llguidance's Lark for an answer. A user's text enters it only as a JSON string or a JSON schema."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from edge_runtime.keywords import JsonMapping
from edge_runtime.text.formats import ARGUMENTS, NAME, PARAMETERS, CallFormat
from edge_runtime.text.parameters import alternatives, is_quoted, takes_any_text

# It replaces any that a schema brings. With no bound, a model may write only space.
_JSON_STYLE = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,40}", "lenient": True}
_ANY_TEXT = "/(?s:.*)/"


class LarkWriter:
    """Each method returns an expression, and adds the rules that it needs. Schemas come relaxed by the sandbox."""

    def __init__(self, markers: Mapping[str, int], end_tokens: Collection[int]) -> None:
        self._markers = markers
        self._end_tokens = end_tokens
        spellings = [NAME, ARGUMENTS, PARAMETERS, *sorted(markers, key=len, reverse=True)]
        self._pieces = re.compile(f"({'|'.join(map(re.escape, spellings))})")
        self._rules: dict[tuple[str, str], str] = {}  # Each name, by the rule's attributes and body.

    def grammar(self, start: str) -> str:
        rules = [f"{name}{attributes}: {body}\n" for (attributes, body), name in self._rules.items()]
        return "".join([f"start: {start}\n", *rules])

    def json(self, schema: JsonMapping) -> str:
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE})}")

    def thinking(self, opening: str, closing: str) -> str:
        return f"{self._literal(opening)} {self._until(closing)} /\\n{{1,2}}/?"

    def calls(self, form: CallFormat, schemas: Mapping[str, JsonMapping], parallel: bool) -> str:
        call = self._rule(" | ".join(self._call(form.call, name, schema) for name, schema in schemas.items()))
        more = f"({self._literal(form.separator)} {call})*" if parallel and form.separator is not None else ""
        return f"{self._literal(form.before)} {call} {more} {self._literal(form.after)}"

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
                turns.append(f"{self._until(opening)} {self.calls(rest, schemas, parallel=True)}")
            else:
                call = form.call.partition(opening)[2]
                turns += [f"{self._until(opening, name)} {self._call(call, name, schemas[name])}" for name in schemas]
        free = self._up_to_a_marker(*form.openings, thought[0])
        musing = self._up_to_a_marker(thought[1])
        closed = f"{musing} {self._until(thought[1])}"
        unclosed = f"{musing} {_ANY_TEXT}"
        begun = self._until(thought[0])
        answer = f"({free} ({' | '.join(turns)} | {begun} {closed}))* {free} ({_ANY_TEXT} | {begun} {unclosed})"
        return f"{closed} {answer} | {unclosed}" if is_thinking else answer

    def _rule(self, body: str, attributes: str = "") -> str:
        return self._rules.setdefault((attributes, body), f"rule{len(self._rules)}")

    def _literal(self, text: str, slots: Mapping[str, str] | None = None) -> str:
        """A marker that is a token must be that token."""
        known = {**{marker: f"<[{token}]>" for marker, token in self._markers.items()}, **(slots or {})}
        return " ".join(known.get(piece, _quoted(piece)) for piece in self._pieces.split(text) if piece)

    def _until(self, closing: str, name: str = "", text: str = _ANY_TEXT) -> str:
        """`text` up to the first `closing`, and with it. A space in a `closing` with no marker is any, or none."""
        if self._pieces.search(closing.replace(NAME, "")):
            return f"{text} {self._literal(closing, {NAME: _quoted(_escaped(name))})}"
        words = [_quoted(word.replace(NAME, _escaped(name))) for word in closing.split(" ")]
        return self._rule(f"{text} " + r" /\s*/ ".join(words), "[lazy]")

    def _up_to_a_marker(self, *reserved: str) -> str:
        """Any text that ends in a marker, or none. No pattern matches a marker, so their tokens are listed."""
        free = {token for marker, token in self._markers.items() if not any(marker in each for each in reserved)}
        tokens = sorted(free.difference(self._end_tokens))
        runs = [[token for _, token in run] for _, run in groupby(enumerate(tokens), lambda pair: pair[1] - pair[0])]
        return self._rule(f"({_ANY_TEXT} <[{','.join(f'{run[0]}-{run[-1]}' for run in runs)}]>)*") if runs else ""

    def _call(self, call: str, name: str, schema: JsonMapping) -> str:
        slots = {NAME: _quoted(_escaped(name))}
        if PARAMETERS in call:
            shapes = [self._parameters(shape, schema) for shape in alternatives(schema, schema)]
            slots[PARAMETERS] = self._rule(" | ".join(shapes))
        else:
            slots[ARGUMENTS] = self.json({"type": "object", **schema})
        return self._literal(call, slots)

    def _parameters(self, shape: JsonMapping, root: JsonMapping) -> str:
        """The declared parameters, in their order. Others are written only where none is declared."""
        required = shape.get("required", [])
        others = shape.get("additionalProperties", True)
        declared = shape["properties"] | {key: others or True for key in required if key not in shape["properties"]}
        if not declared:
            return '""' if others is False else f'("<parameter=" {self._until("</parameter>")} "\\n")*'
        parts = []
        for key, schema in declared.items():
            opening = _quoted(f"<parameter={key}>\n")
            if value := self._value(schema, root):
                parts.append(f'({opening} ({value}) "\\n"){"" if key in required else "?"}')
        return " ".join(parts)

    def _value(self, schema: Any, root: JsonMapping) -> str:
        """With its closing tag, or "" if no value fits. A string is bare, as the model has learnt to write it."""
        options = list(alternatives(schema, root))
        if takes_any_text(options) and not is_quoted(options):
            first, *others = [each for each in options if each["type"] != ["null"]]
            if others or {*first["type"]} - {"string", "null"} or not first.keys() & {"minLength", "maxLength"}:
                return self._until("</parameter>")
            null = "|null" if any("null" in each["type"] for each in options) else ""
            length = f"{int(first.get('minLength', 0))},{int(first['maxLength']) if 'maxLength' in first else ''}"
            return self._until("</parameter>", text=f"/(?s:(.{{{length}}}{null})\\n)/")
        listed = [value for each in options for value in each.get("enum", ())]
        choices = [_quoted(value if isinstance(value, str) else json.dumps(value)) for value in listed]
        if types := sorted({name for each in options if "enum" not in each for name in each["type"]}):
            body = {"type": types, "allOf": [schema]}
            if '"$ref"' in json.dumps(schema):  # The value is now the root, so pointers must lead into the old one.
                dumped = json.dumps(body | {"$defs": {"root": root}})
                body = json.loads(re.sub(r'"\$ref": "#(?=[/"])', r"\g<0>/$defs/root", dumped))
            choices.append(self.json(body))
        return " | ".join(f'{choice} "\\n</parameter>"' for choice in choices)


def _escaped(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark takes no raw DEL.
