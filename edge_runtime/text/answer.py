"""The shape of a target's answers: the grammar that holds one to it, and the parser that takes one apart."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import regex
from tokenizers import Tokenizer

from edge_runtime.text.formats import (
    ARGUMENTS,
    NAME,
    REASONING_MARKERS,
    CallFormat,
    call_format,
    tool_template,
)
from edge_runtime.text.lark import LarkWriter
from edge_runtime.text.output import Detokenizer
from edge_runtime.text.regions import KINDS, REGEX_TIMEOUT_S, Json, Region
from edge_runtime.text.sample import SAMPLE_ARGUMENTS, SAMPLE_NAME, SAMPLE_TOOL, sample_exchange
from edge_runtime.text.splitter import Delta, Splitter
from sqs_core.errors import InputError, ModelError
from sqs_core.model.vocabulary import Vocabulary, control_tokens

__all__ = ["AnswerFormat", "AnswerParser", "Delta", "token_bytes"]

ToolChoice = str | Json | None

_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
# Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class AnswerParser:
    """With no `splitter`, all of the answer is text."""

    def __init__(self, detokenizer: Detokenizer, splitter: Splitter | None = None) -> None:
        self._detokenizer = detokenizer
        self._splitter = splitter

    @property
    def stopped(self) -> bool:
        """Whether a stop string has come, or the one call that the answer may make."""
        return self._detokenizer.stopped or (self._splitter is not None and self._splitter.stopped)

    def push(self, token: int, hidden: bool = False) -> Delta:
        if not self._splitter:
            return Delta(self._detokenizer.push(token, hidden))
        text = self._detokenizer.push(token, hidden and token not in self._splitter.markers)  # It may close a call.
        return self._splitter.feed(text, token)

    def token_bytes(self, token: int) -> bytes:
        return token_bytes(self._detokenizer.tokenizer, token)

    def flush(self) -> Delta:
        text = self._detokenizer.flush()
        return self._splitter.feed(text, final=True) if self._splitter else Delta(text)


class AnswerFormat:
    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._controls = {token.content: token.id for token in control_tokens(vocabulary)}
        self._call_format = call_format(vocabulary)

    def grammar(
        self,
        prompt_tokens: Sequence[int],
        *,
        tools: Sequence[Json] | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        json_schema: Json | None = None,
    ) -> str:
        """Lark for llguidance, or "" if the answer is free."""
        schemas = self._schemas(tools, tool_choice)
        must_call = tool_choice not in (None, "auto", "none")
        if not must_call and json_schema is None:
            return ""
        writer = LarkWriter(self._controls)
        choices = [] if must_call else [writer.json(json_schema)]
        if schemas:
            parallel = parallel_tool_calls and not isinstance(tool_choice, Mapping)
            choices.append(writer.calls(self._written_format, schemas, parallel))
        return writer.grammar(f"{self._thinking(writer, prompt_tokens)} ({' | '.join(choices)})")

    def parser(
        self,
        prompt_tokens: Sequence[int],
        context: Sequence[int],
        stops: Sequence[str],
        *,
        tools: Sequence[Json] | None = None,
        tool_choice: ToolChoice = "auto",
        split_reasoning: bool = False,
        parallel_tool_calls: bool = True,
    ) -> AnswerParser:
        """`context` and `stops` are the Detokenizer's."""
        schemas = self._schemas(tools, tool_choice)
        if not schemas and not split_reasoning:
            return AnswerParser(Detokenizer(self._tokenizer, self._vocabulary, context, stops))
        regions = [region for region in self._regions if schemas or region.kind != "calls"]
        markers = {token: text for text, token in self._controls.items() if any(r.mentions(text) for r in regions)}
        splitter = Splitter(
            regions,
            self._reasoning if self._prompt_state(prompt_tokens) == "open" else None,
            markers=markers,
            unprinted=[markers[token] for token in self._vocabulary.end_tokens if token in markers],
            schemas=schemas,
            split_reasoning=split_reasoning,
            one_call=not parallel_tool_calls,
        )
        added = [replace(each, special=False) if each.id in markers else each for each in self._vocabulary.added_tokens]
        printing = replace(self._vocabulary, added_tokens=tuple(added))
        return AnswerParser(Detokenizer(self._tokenizer, printing, context, stops), splitter)

    def _schemas(self, tools: Sequence[Json] | None, tool_choice: ToolChoice) -> dict[str, Json]:
        """The parameters of each tool that may be called, by its name."""
        functions = [tool["function"] for tool in tools or () if tool_choice != "none"]
        if isinstance(tool_choice, Mapping):
            functions = [each for each in functions if each["name"] == tool_choice["function"]["name"]]
        if not functions and tool_choice not in (None, "auto", "none"):
            raise InputError("tool_choice asks for a tool that is not in tools")
        if functions and not any(region.kind == "calls" for region in self._regions):
            raise InputError(
                "the target writes tool calls in an unknown format: "
                "give its tokenizer_config.json a response_template, or leave tools out"
            )
        return {each["name"]: each.get("parameters") or _NO_PARAMETERS for each in functions}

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
    def _written_format(self) -> CallFormat:
        """An unknown family's calls are written as its chat template writes one, if that is with JSON."""
        if self._call_format:
            return self._call_format
        named = tuple((self._vocabulary.special_tokens or {}).items())
        sample = sample_exchange(tool_template(self._vocabulary), named)
        arguments = r"\s*".join(map(re.escape, json.dumps(SAMPLE_ARGUMENTS).split()))
        region = next(region for region in self._regions if region.kind == "calls")
        for opened in region.open.pattern.finditer(sample, timeout=REGEX_TIMEOUT_S):
            closed = region.close.pattern.search(sample, opened.end(), timeout=REGEX_TIMEOUT_S)
            if closed and region.close.is_given:
                call = re.sub(arguments, ARGUMENTS, sample[opened.start() : closed.end()]).replace(SAMPLE_NAME, NAME)
                if NAME in call and ARGUMENTS in call and SAMPLE_TOOL not in call:
                    return CallFormat(signs=(), fields=(), call=call, separator="")
        raise InputError("the target's tool calls are not JSON, so no grammar holds them: use tool_choice auto alone")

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

    def _thinking(self, writer: LarkWriter, prompt_tokens: Sequence[int]) -> str:
        """What may come before the answer proper. Only a model whose template knows of reasoning may begin any."""
        state = self._prompt_state(prompt_tokens)
        opening = next(iter(self._reasoning.open.literals), "")
        closing = next(iter(self._reasoning.close.literals), "")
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
    if "\ufffd" in alone and all(character in _BYTES for character in spelling):
        return bytes(_BYTES[character] for character in spelling)
    twice: str = tokenizer.decode([token, token], skip_special_tokens=False)  # A text's first token may lose a space.
    return twice[len(alone) :].encode()
