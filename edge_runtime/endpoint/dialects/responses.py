"""POST /v1/responses. Nothing is stored."""

import json
import secrets
import time
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Discriminator, Field, Tag

from edge_runtime.endpoint.bodies import MAX_MESSAGES, Generation, JsonObject, with_options
from edge_runtime.endpoint.dialects import openai
from edge_runtime.endpoint.dialects.openai import joined
from edge_runtime.endpoint.errors import ErrorReply, FieldError
from edge_runtime.endpoint.replies import ChoiceState, Reply, stats_fields
from edge_runtime.keywords import MAX_TOOLS
from edge_runtime.results import Piece, ToolCall
from sqs_core.wire.messages import MAX_LOGPROBS

STATELESS = "this endpoint stores nothing, so send the whole conversation in input"

_ItemKind = Literal["message", "reasoning"]
_ECHOED = {"instructions", "max_output_tokens", "tools", "tool_choice", "top_logprobs", "reasoning"}


class _ItemPart(openai.TextPart):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]  # type: ignore[assignment]


_ItemParts = Annotated[list[_ItemPart], Field(max_length=openai.MAX_PARTS, fail_fast=True), openai.AS_PARTS]


class _MessageItem(BaseModel, strict=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: _ItemParts


class _ReasoningItem(BaseModel, strict=True):
    content: _ItemParts = []
    summary: _ItemParts = []
    encrypted_content: str | None = None


class _CallItem(BaseModel, strict=True):
    call_id: str
    name: str
    arguments: str


class _CallOutputItem(BaseModel, strict=True):
    call_id: str
    output: _ItemParts


_InputItem = Annotated[
    Annotated[_MessageItem, Tag("<message>")]
    | Annotated[_ReasoningItem, Tag("<reasoning>")]
    | Annotated[_CallItem, Tag("<function_call>")]
    | Annotated[_CallOutputItem, Tag("<function_call_output>")],
    Discriminator(lambda item: f"<{item.get('type') or 'message'}>" if isinstance(item, dict) else "<message>"),
]
_AS_ITEMS = BeforeValidator(lambda items: [{"role": "user", "content": items}] if isinstance(items, str) else items)


class _FunctionType(BaseModel, strict=True):
    type: Literal["function"]

    def nested(self) -> JsonObject:
        return {"type": "function", "function": self.model_dump(exclude={"type"}, exclude_none=True)}


class _FlatTool(openai.FunctionSpec, _FunctionType):
    """`type` is checked first, so that a built-in tool is refused for what it is."""


class _FlatToolChoice(_FunctionType):
    name: str


class _TextFormat(openai.NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class _TextSettings(BaseModel, strict=True, extra="forbid"):
    format: _TextFormat | None = None
    verbosity: openai.Verbosity | None = None


class _ReasoningSettings(BaseModel, strict=True, extra="forbid"):
    effort: str | None = None
    # The reasoning comes whole, in place of a summary.
    summary: str | None = None
    generate_summary: str | None = None


@with_options("parallel_tool_calls")
class ResponsesBody(openai.OpenAiBody):
    field_names: ClassVar[dict[str, str]] = {
        "json_schema": "text.format",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
        "logprobs": "top_logprobs",
    }
    reasons: ClassVar[dict[str, str]] = dict.fromkeys(
        ("previous_response_id", "conversation", "prompt", "store", "background", "context_management"), STATELESS
    )

    input: Annotated[list[_InputItem], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True), _AS_ITEMS]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[_FlatTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | _FlatToolChoice = "auto"
    text: _TextSettings = _TextSettings()
    reasoning: _ReasoningSettings = _ReasoningSettings()
    include: list[str] = Field([], fail_fast=True)
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    metadata: JsonObject = Field({})

    def generation(self) -> Generation:
        form = self.text.format
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        options = self.options(self.text.verbosity) | {
            "max_tokens": self.max_output_tokens,
            "tools": [tool.nested() for tool in self.tools],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.nested(),
            "json_schema": form and form.for_format(form.type, "text.format"),
            "split_reasoning": True,
            "reasoning_effort": self.reasoning.effort,
            "logprobs": self.top_logprobs if wants_logprobs else None,
        }
        return Generation([self._messages()], options)

    def _messages(self) -> list[JsonObject]:
        turns: list[JsonObject | _AssistantTurn] = []
        if self.instructions:
            turns.append({"role": "system", "content": self.instructions})
        for index, item in enumerate(self.input):
            if isinstance(item, _ReasoningItem) and item.encrypted_content and not (item.content or item.summary):
                raise FieldError(f"input[{index}].encrypted_content", "cannot be read: send the reasoning as content")
            if isinstance(item, _CallOutputItem):
                turns.append({"role": "tool", "content": joined(item.output), "tool_call_id": item.call_id})
            elif isinstance(item, _MessageItem) and item.role != "assistant":
                turns.append({"role": "user" if item.role == "user" else "system", "content": joined(item.content)})
            else:
                if not (turns and isinstance(turn := turns[-1], _AssistantTurn) and turn.goes_on_with(item)):
                    turns.append(turn := _AssistantTurn())
                turn.add(item)
        return [each.message() if isinstance(each, _AssistantTurn) else each for each in turns]


class _AssistantTurn:
    """A run of the assistant's reasoning, text and calls, which a chat has as one message."""

    def __init__(self) -> None:
        self._reasoning: list[_ItemPart] = []
        self._text: list[_ItemPart] = []
        self._calls: list[JsonObject] = []

    def goes_on_with(self, item: _MessageItem | _ReasoningItem | _CallItem) -> bool:
        """Reasoning comes first in a turn, and only calls can stand between two of its texts."""
        if isinstance(item, _ReasoningItem):
            return not (self._text or self._calls)
        return isinstance(item, _CallItem) or bool(self._calls) or not self._text

    def add(self, item: _MessageItem | _ReasoningItem | _CallItem) -> None:
        if isinstance(item, _ReasoningItem):
            self._reasoning += item.content or item.summary
        elif isinstance(item, _MessageItem):
            self._text += item.content
        else:
            self._calls.append(openai.call_entry(ToolCall(item.call_id, item.name, item.arguments)))

    def message(self) -> JsonObject:
        reasoning = {"reasoning_content": text} if (text := joined(self._reasoning)) else {}
        return {"role": "assistant", "content": joined(self._text), **reasoning, "tool_calls": self._calls}


@dataclass
class ResponsesReply(Reply[ResponsesBody]):
    """It is built up by its events. One that is not streamed is the same, with the events left unsent."""

    _output: list[JsonObject] = field(default_factory=list)  # Finished items.
    _item: JsonObject = field(default_factory=dict)  # The message or reasoning that is being written, if any,
    _part: JsonObject = field(default_factory=dict)  # its one part,
    _texts: list[str] = field(default_factory=list)  # and that part's text so far.
    _logprobs: list[JsonObject] = field(default_factory=list)  # Of tokens whose text is still held back.
    _outcome: JsonObject = field(default_factory=dict)
    _event_count: int = 0
    _events: list[str] = field(default_factory=list)

    def whole(self) -> JsonObject:
        body = self.body
        form = body.text.format.model_dump(by_alias=True, exclude_none=True) if body.text.format else {"type": "text"}
        return {
            "id": f"resp_{self.request_id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model(),
            "output": self._output,
            **body.model_dump(include=_ECHOED),
            "parallel_tool_calls": self.options.get("parallel_tool_calls", True),
            **{name: self.options.get(name) for name in ("temperature", "top_p")},
            "text": {"format": form, "verbosity": body.text.verbosity},
            "metadata": body.metadata,
            "store": False,
            "truncation": "disabled",
            **dict.fromkeys(("previous_response_id", "error", "incomplete_details", "usage")),
            "status": "in_progress",
            **self._outcome,
        }

    def events(self, choice: ChoiceState, piece: Piece) -> str:
        if self.body.stream and not choice.begun:
            self._emit("created", response=self.whole())
            self._emit("in_progress", response=self.whole())
        if piece.logprob:
            self._logprobs.append(openai.logprob_entry(piece.logprob))
        if piece.reasoning:
            self._write("reasoning", piece.reasoning)
        if piece.text:
            self._write("message", piece.text)
        if piece.reasoning or piece.text or piece.tool_calls:
            self._logprobs = []
        for call in piece.tool_calls:
            self._call(call)
        if piece.result:
            self._finish(choice)
        return self._take_events()

    def end(self) -> str:
        self._emit(self._outcome["status"], response=self.whole())
        return self._take_events()

    def fail(self, error: ErrorReply) -> str:
        self._close("incomplete")
        self._outcome = {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        # The event's type has its fields at the top, while the openai client raises only for those under "error".
        fields = {"code": error.code, "message": error.message, "param": error.param}
        self._append("error", fields | self.error_body(error))
        return self.end()

    def _write(self, kind: _ItemKind, text: str) -> None:
        if self._item.get("type") != kind:
            self._begin(kind)
        self._texts.append(text)
        if kind == "message":
            self._part["logprobs"] += self._logprobs
            self._emit_of_part("output_text.delta", delta=text, logprobs=self._logprobs)
        else:
            self._emit_of_part("reasoning_text.delta", delta=text)

    def _begin(self, kind: _ItemKind) -> None:
        self._close("completed")
        self._texts = []
        if kind == "message":
            self._item = self._add_item("msg", type=kind, role="assistant", content=[])
            self._part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        else:
            self._item = self._add_item("rs", type=kind, summary=[], content=[])
            self._part = {"type": "reasoning_text", "text": ""}
        self._emit_of_part("content_part.added", part=self._part)

    def _close(self, status: str) -> None:
        if self._item:
            part = self._part | {"text": "".join(self._texts)}
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            self._emit_of_part(f"{part['type']}.done", **whole)
            self._emit_of_part("content_part.done", part=part)
            self._commit(self._item | {"content": [part], "status": status})
            self._item = {}

    def _call(self, call: ToolCall) -> None:
        self._close("completed")
        item = self._add_item("fc", type="function_call", call_id=call.id, name=call.name, arguments="")
        place = {"item_id": item["id"], "output_index": len(self._output)}
        self._emit("function_call_arguments.delta", **place, delta=call.arguments)
        self._emit("function_call_arguments.done", **place, name=call.name, arguments=call.arguments)
        self._commit(item | {"arguments": call.arguments, "status": "completed"})

    def _add_item(self, id_prefix: str, **fields: object) -> JsonObject:
        item = {"id": f"{id_prefix}_{secrets.token_hex(12)}", **fields, "status": "in_progress"}
        self._emit("output_item.added", output_index=len(self._output), item=item)
        return item

    def _commit(self, item: JsonObject) -> None:
        self._emit("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _finish(self, choice: ChoiceState) -> None:
        result = choice.result
        cut_short = result.finish_reason == "length"
        status = "incomplete" if cut_short else "completed"
        if not (result.text or result.tool_calls or cut_short):  # An agent would take no message as "go on".
            self._begin("message")
        self._close(status)
        stats = result.stats
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},  # The verifier does not say.
            "output_tokens": stats.tokens,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.tokens,
        }
        ending: JsonObject = {"completed_at": int(time.time())}
        if cut_short:
            ending = {"incomplete_details": {"reason": "max_output_tokens"}}
        used = {name: stats.sampling[name] for name in ("temperature", "top_p")}
        self._outcome = {"status": status, "usage": usage, **used, **ending, **stats_fields(result)}

    def _emit_of_part(self, kind: str, /, **fields: object) -> None:
        self._emit(kind, item_id=self._item["id"], output_index=len(self._output), content_index=0, **fields)

    def _emit(self, kind: str, /, **fields: object) -> None:
        self._append(f"response.{kind}", fields)

    def _append(self, kind: str, fields: JsonObject) -> None:
        if self.body.stream:
            event = {"type": kind, "sequence_number": self._event_count, **fields}
            self._event_count += 1
            self._events.append(f"event: {kind}\ndata: {json.dumps(event)}\n\n")

    def _take_events(self) -> str:
        events = "".join(self._events)
        self._events.clear()
        return events
