"""The shape of a target's answers: the grammar that holds one to it, and the parser that takes one apart."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import regex
from tokenizers import Tokenizer

from edge_runtime.options import Options
from edge_runtime.results import Piece
from edge_runtime.text.formats import (
    ARGUMENTS,
    NAME,
    REASONING_MARKERS,
    CallFormat,
    Channels,
    call_format,
    tool_template,
)
from edge_runtime.text.lark import LarkWriter
from edge_runtime.text.output import Detokenizer
from edge_runtime.text.regions import KINDS, REGEX_TIMEOUT_S, Region
from edge_runtime.text.sample import SAMPLE_ARGUMENTS, SAMPLE_NAME, SAMPLE_TOOL, TemplateSamples
from edge_runtime.text.sandbox import sandbox
from edge_runtime.text.scanner import RegionScanner
from edge_runtime.text.schemas import ToolSchema, must_call, tool_schemas
from edge_runtime.text.splitter import Splitter
from sqs_core.errors import InputError, MalformedCallError, ModelError
from sqs_core.grammar import check_size
from sqs_core.vocabulary import BYTE_LEVEL, Vocabulary, control_tokens

_CALL_REACH = 256  # Characters on each side of its name, within which the sample call lies.


class AnswerParser:
    """With no `splitter`, all of the answer is text."""

    def __init__(self, detokenizer: Detokenizer, splitter: Splitter | None = None) -> None:
        self.stops = detokenizer.stops
        self._detokenizer = detokenizer
        self._splitter = splitter
        self._is_complete = False

    @property
    def stopped(self) -> bool:
        """Whether a stop string has come, the one call that the answer may make, or a malformed one."""
        return (self._splitter or self._detokenizer.stops).stopped

    @property
    def note(self) -> str:
        return self._splitter.note if self._splitter else ""

    def check(self) -> None:
        """After `flush`. What has streamed cannot be taken back and given as text."""
        if self._splitter and (name := self._splitter.malformed):
            raise MalformedCallError(f"the model's call of {name!r} turned out malformed: ask again, or make it strict")

    def push(self, token: int, hidden: bool = False) -> Piece:
        """`hidden` is for the end token."""
        self._is_complete = hidden
        if not self._splitter:
            return Piece(text=self._detokenizer.stops.feed(self._detokenizer.push(token, hidden)))
        text = self._detokenizer.push(token, hidden and token not in self._splitter.markers)  # It may close a call.
        return self._splitter.feed(text, token)

    def token_bytes(self, token: int) -> bytes:
        return token_bytes(self._detokenizer.tokenizer, token)

    def flush(self) -> Piece:
        text = self._detokenizer.flush()
        if self._splitter:
            return self._splitter.flush(text, self._is_complete)
        return Piece(text=self._detokenizer.stops.feed(text, final=True))


class AnswerFormat:
    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary, model: str = "the target") -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._model = model
        self._samples = TemplateSamples(tool_template(vocabulary), vocabulary)
        self._controls = {token.content: token.id for token in control_tokens(vocabulary)}
        self._likely_format = call_format(vocabulary)

    def grammar(self, prompt_tokens: Sequence[int], options: Options) -> str:
        """Lark for llguidance, or "" if the answer is free. It blocks."""
        tools = self._tools(options)
        if options.json_schema is None and not any(tool.is_held for tool in tools.values()):
            return ""
        parameters = [tool.parameters if tool.is_held else {} for tool in tools.values()]
        answer_schema, *relaxed = sandbox.run("relax", options.json_schema or {}, *parameters)
        schemas = dict(zip(tools, relaxed, strict=True))
        writer = LarkWriter(self._controls, self._vocabulary.end_tokens)
        state = self._prompt_state(prompt_tokens)
        form = self._written_format if tools else None
        if options.json_schema is None and not must_call(options):
            if not (form and all(self._thought_markers)):  # A strict call is still checked once it is whole.
                return ""
            if self._channels and self._channels.final:
                start = writer.messages_with_calls(form, schemas, self._channels, state)
            else:
                start = writer.text_with_calls(form, schemas, self._thought_markers, state == "open")
        else:
            header = self._channels.final if self._channels and state != "closed" else ""
            choices = [] if must_call(options) else [f"{writer.literal(header)} {writer.json(answer_schema)}"]
            if form:
                parallel = options.parallel_tool_calls and not isinstance(options.tool_choice, Mapping)
                choices.append(writer.calls(form, schemas, parallel))
            elif tools:
                raise InputError("the target's tool calls are not JSON, so no grammar holds them: use tool_choice auto")
            lead = self._call_format.lead if self._call_format and state != "open" else ""
            space = f"{writer.literal(lead)}? " if lead else ""
            start = f"{space}{self._thinking(writer, state)} ({' | '.join(choices)})"
        check_size(grammar := writer.grammar(start))
        return grammar

    def parser(self, prompt_tokens: Sequence[int], options: Options, is_chat: bool) -> AnswerParser:
        context = () if is_chat and not options.continue_final_message else prompt_tokens
        # A model with no chat template is shown a script, and would write the user's next line too.
        stops = [*options.stop, "\nUser:"] if is_chat and not self._vocabulary.chat_template else options.stop
        tools = self._tools(options)
        has_channels = is_chat and self._channels is not None
        splits = options.split_reasoning or options.json_schema is not None or has_channels
        if not (tools or splits):
            return AnswerParser(Detokenizer(self._tokenizer, self._vocabulary, context, stops))
        regions = [region for region in self._regions if tools or has_channels or region.kind != "calls"]
        markers = {token: text for text, token in self._controls.items() if any(r.mentions(text) for r in regions)}
        added = [replace(each, special=False) if each.id in markers else each for each in self._vocabulary.added_tokens]
        printing = Detokenizer(self._tokenizer, replace(self._vocabulary, added_tokens=tuple(added)), context, stops)
        inside = self._reasoning if self._prompt_state(prompt_tokens) == "open" else None
        splitter = Splitter(regions, inside, markers, self._vocabulary.end_tokens, printing.stops, options, splits)
        return AnswerParser(printing, splitter)

    def _tools(self, options: Options) -> dict[str, ToolSchema]:
        if (tools := tool_schemas(options)) and not any(region.kind == "calls" for region in self._regions):
            raise InputError(
                f"{self._model} writes tool calls in an unknown format: "
                "give its tokenizer_config.json a response_template, or leave tools out"
            )
        return tools

    @cached_property
    def _call_format(self) -> CallFormat | None:
        """Many families share a few tags. So a format counts only if it reads the call that the template writes."""
        if not (form := self._likely_format):
            return None
        before, name, after = self._samples.exchange.partition(SAMPLE_NAME)
        if not name:
            return None if any(region.kind == "calls" for region in self._own_regions) else form
        sample = before[-_CALL_REACH:] + name + after[:_CALL_REACH]
        sample = sample.replace(repr(SAMPLE_ARGUMENTS), json.dumps(SAMPLE_ARGUMENTS))  # It may expect JSON text.
        regions = [Region("calls", field) for field in form.fields]
        tools = {SAMPLE_NAME: ToolSchema({}, is_held=False)}
        starts = [found.start() for region in regions for found in region.open.pattern.finditer(sample)]
        spans = (span for at in starts for span in RegionScanner(regions, None, tools).scan(sample[at:], final=True))
        return form if any(json.loads(c.arguments) == SAMPLE_ARGUMENTS for s in spans for c in s.calls) else None

    @property
    def _channels(self) -> Channels | None:
        return self._likely_format.channels if self._likely_format else None

    @cached_property
    def _own_regions(self) -> list[Region]:
        """Those of the checkpoint's response template."""
        try:
            fields = json.loads(self._vocabulary.response_template or '{"fields": {}}')["fields"]
            regions = [Region(KINDS[name], field) for name, field in fields.items() if name in KINDS]
        except (AttributeError, KeyError, TypeError, ValueError, regex.error) as error:
            raise ModelError(f"the target's response_template is not valid ({error!r})") from None
        return [region for region in regions if region.open.is_given]

    @cached_property
    def _regions(self) -> list[Region]:
        """A format that we know comes first: a response template cannot see a tool's schema, and misses some names."""
        form = self._call_format
        regions = [Region("calls", field) for field in form.fields] if form else []
        regions += [region for region in self._own_regions if not (form and region.kind == "calls")]
        if channels := self._channels:
            calls = [region for region in regions if region.kind == "calls"]
            return [*calls, Region("reasoning", channels.reasoning), Region("frame", {"open_pattern": channels.frames})]
        if not any(region.kind == "reasoning" for region in regions):
            known = tool_template(self._vocabulary) + "".join(self._controls)
            opening, closing = next((pair for pair in REASONING_MARKERS if pair[1] in known), REASONING_MARKERS[0])
            regions.append(Region("reasoning", {"open": opening, "close": closing, "leading": True}))
        return regions

    @cached_property
    def _reasoning(self) -> Region:
        return next(region for region in self._regions if region.kind == "reasoning")

    @cached_property
    def _thought_markers(self) -> tuple[str, str]:
        """Each is "" where the response template gives a pattern."""
        if self._channels:
            return self._channels.thought
        return next(iter(self._reasoning.open.literals), ""), next(iter(self._reasoning.close.literals), "")

    @cached_property
    def _written_format(self) -> CallFormat | None:
        """An unknown family's calls are written as its chat template writes one, if that is with JSON."""
        if self._call_format:
            return self._call_format
        sample = self._samples.exchange
        arguments = r"\s*".join(map(re.escape, json.dumps(SAMPLE_ARGUMENTS).split()))
        region = next(region for region in self._regions if region.kind == "calls")
        for opened in region.open.pattern.finditer(sample, timeout=REGEX_TIMEOUT_S):
            closed = region.close.pattern.search(sample, opened.end(), timeout=REGEX_TIMEOUT_S)
            if closed and region.close.is_given:
                call = re.sub(arguments, ARGUMENTS, sample[opened.start() : closed.end()]).replace(SAMPLE_NAME, NAME)
                if NAME in call and ARGUMENTS in call and SAMPLE_TOOL not in call:
                    head = call.partition(NAME)[0]
                    opening = min((each for each in self._controls if each in head), key=head.index, default=head)
                    return CallFormat(signs=(), fields=(), call=call, separator="", openings=(opening,))
        return None

    def _prompt_state(self, prompt_tokens: Sequence[int]) -> str:
        """Whether the answer's own turn has left its reasoning "open" or "closed", or has not begun it: ""."""
        region = self._reasoning
        is_inner = "".join(self._channels.thought).__contains__ if self._channels else region.mentions
        bounds = {token for text, token in self._controls.items() if not is_inner(text)}
        bounds.update(self._vocabulary.end_tokens)
        start = next((at + 1 for at in reversed(range(len(prompt_tokens))) if prompt_tokens[at] in bounds), 0)
        turn = self._tokenizer.decode(list(prompt_tokens[start:]), skip_special_tokens=False)
        openings = list(region.open.pattern.finditer(turn, timeout=REGEX_TIMEOUT_S))
        if openings and not turn[openings[-1].end() :].strip():  # DeepSeek V3.2 has its tools' results in this turn.
            return "open"
        opened = next(iter(openings), None)
        if opened is None and not region.close.is_given:
            return ""
        # With thinking turned off, some templates write only the closing marker.
        closed = region.close.pattern.search(turn, opened.end() if opened else 0, timeout=REGEX_TIMEOUT_S)
        return "closed" if closed else "open" if opened else ""

    def _thinking(self, writer: LarkWriter, state: str) -> str:
        """What may come before the answer proper. Only a model whose template knows of reasoning may begin any."""
        opening, closing = self._thought_markers
        if not closing:
            return ""
        after = self._channels.next_message if self._channels else ""
        if state == "open":
            return writer.thinking("", closing, after)
        reasons = closing in tool_template(self._vocabulary) + (self._vocabulary.response_template or "")
        return f"({writer.thinking(opening, closing, after)})?" if opening and reasons and not state else ""


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """What a token stands for inside a text, which may be part of a character."""
    spelling = tokenizer.id_to_token(token) or ""
    if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
        return bytes.fromhex(spelling[3:5])
    alone = tokenizer.decode([token], skip_special_tokens=False)
    if "\ufffd" in alone and all(character in BYTE_LEVEL for character in spelling):
        return bytes(BYTE_LEVEL[character] for character in spelling)
    twice: str = tokenizer.decode([token, token], skip_special_tokens=False)  # A text's first token may lose a space.
    return twice[len(alone) :].encode()
