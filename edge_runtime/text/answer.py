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
from edge_runtime.text.formats import ARGUMENTS, NAME, REASONING_MARKERS, CallFormat, call_format, tool_template
from edge_runtime.text.lark import LarkWriter
from edge_runtime.text.output import Detokenizer
from edge_runtime.text.regions import KINDS, REGEX_TIMEOUT_S, Region
from edge_runtime.text.sample import SAMPLE_ARGUMENTS, SAMPLE_NAME, SAMPLE_TOOL, TemplateSamples
from edge_runtime.text.sandbox import sandbox
from edge_runtime.text.schemas import ToolSchema, must_call, tool_schemas
from edge_runtime.text.splitter import Splitter
from sqs_core.errors import InputError, ModelError
from sqs_core.grammar import check_size
from sqs_core.vocabulary import BYTE_LEVEL, Vocabulary, control_tokens


class AnswerParser:
    """With no `splitter`, all of the answer is text."""

    def __init__(self, detokenizer: Detokenizer, splitter: Splitter | None = None) -> None:
        self.stops = detokenizer.stops
        self._detokenizer = detokenizer
        self._splitter = splitter
        self._is_complete = False

    @property
    def stopped(self) -> bool:
        """Whether a stop string has come, or the one call that the answer may make."""
        return (self._splitter or self._detokenizer.stops).stopped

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
    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._controls = {token.content: token.id for token in control_tokens(vocabulary)}
        self._call_format = call_format(vocabulary)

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
            start = writer.text_with_calls(form, schemas, self._thought_markers, state == "open")
        else:
            choices = [] if must_call(options) else [writer.json(answer_schema)]
            if form:
                parallel = options.parallel_tool_calls and not isinstance(options.tool_choice, Mapping)
                choices.append(writer.calls(form, schemas, parallel))
            elif tools:
                raise InputError("the target's tool calls are not JSON, so no grammar holds them: use tool_choice auto")
            start = f"{self._thinking(writer, state)} ({' | '.join(choices)})"
        check_size(grammar := writer.grammar(start))
        return grammar

    def parser(self, prompt_tokens: Sequence[int], options: Options, is_chat: bool) -> AnswerParser:
        context = () if is_chat and not options.continue_final_message else prompt_tokens
        # A model with no chat template is shown a script, and would write the user's next line too.
        stops = [*options.stop, "\nUser:"] if is_chat and not self._vocabulary.chat_template else options.stop
        tools = self._tools(options)
        if not (tools or options.split_reasoning or options.json_schema is not None):
            return AnswerParser(Detokenizer(self._tokenizer, self._vocabulary, context, stops))
        regions = [region for region in self._regions if tools or region.kind != "calls"]
        markers = {token: text for text, token in self._controls.items() if any(r.mentions(text) for r in regions)}
        added = [replace(each, special=False) if each.id in markers else each for each in self._vocabulary.added_tokens]
        printing = Detokenizer(self._tokenizer, replace(self._vocabulary, added_tokens=tuple(added)), context, stops)
        inside = self._reasoning if self._prompt_state(prompt_tokens) == "open" else None
        splitter = Splitter(regions, inside, markers, self._vocabulary.end_tokens, printing.stops, options)
        return AnswerParser(printing, splitter)

    def _tools(self, options: Options) -> dict[str, ToolSchema]:
        if (tools := tool_schemas(options)) and not any(region.kind == "calls" for region in self._regions):
            raise InputError(
                "the target writes tool calls in an unknown format: "
                "give its tokenizer_config.json a response_template, or leave tools out"
            )
        return tools

    @cached_property
    def _regions(self) -> list[Region]:
        """The checkpoint's own response template has the first word on each kind of region."""
        try:
            fields = json.loads(self._vocabulary.response_template or '{"fields": {}}')["fields"]
            regions = [Region(KINDS[name], field) for name, field in fields.items() if name in KINDS]
        except (AttributeError, KeyError, TypeError, ValueError, regex.error) as error:
            raise ModelError(f"the target's response_template is not valid ({error!r})") from None
        regions = [region for region in regions if region.open.is_given]
        kinds = {region.kind for region in regions}
        if "calls" not in kinds and self._call_format:
            regions += [Region("calls", field) for field in self._call_format.fields]
        if "reasoning" not in kinds:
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
        return next(iter(self._reasoning.open.literals), ""), next(iter(self._reasoning.close.literals), "")

    @cached_property
    def _written_format(self) -> CallFormat | None:
        """An unknown family's calls are written as its chat template writes one, if that is with JSON."""
        if self._call_format:
            return self._call_format
        sample = TemplateSamples(tool_template(self._vocabulary), self._vocabulary).exchange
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
        bounds = {token for text, token in self._controls.items() if not region.mentions(text)}
        bounds.update(self._vocabulary.end_tokens)
        start = next((at + 1 for at in reversed(range(len(prompt_tokens))) if prompt_tokens[at] in bounds), 0)
        turn = self._tokenizer.decode(list(prompt_tokens[start:]), skip_special_tokens=False)
        if not (opened := region.open.pattern.search(turn, timeout=REGEX_TIMEOUT_S)):
            return ""
        return "closed" if region.close.pattern.search(turn, opened.end(), timeout=REGEX_TIMEOUT_S) else "open"

    def _thinking(self, writer: LarkWriter, state: str) -> str:
        """What may come before the answer proper. Only a model whose template knows of reasoning may begin any."""
        opening, closing = self._thought_markers
        if not closing:
            return ""
        if state == "open":
            return writer.thinking("", closing)
        reasons = closing in tool_template(self._vocabulary) + (self._vocabulary.response_template or "")
        return f"({writer.thinking(opening, closing)})?" if opening and reasons and not state else ""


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
