"""The body of POST /v1/responses."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, TypeAdapter

from edge_runtime.endpoint.bodies import (
    MAX_BODY_BYTES,
    MAX_MESSAGES,
    Generation,
    JsonObject,
    Nested,
    by_type,
    with_options,
)
from edge_runtime.endpoint.dialects import openai
from edge_runtime.endpoint.dialects.openai import joined
from edge_runtime.endpoint.errors import FieldError, NotStoredError
from edge_runtime.endpoint.store import StoredResponse
from edge_runtime.keywords import MAX_TOOLS
from edge_runtime.results import ToolCall
from sqs_core.wire.messages import MAX_LOGPROBS

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_([0-9]{1,6})")
_KEEPS_REASONING = {"preserve_thinking": True, "clear_thinking": False}  # Templates read one name or the other.


def item_id(prefix: str, request_id: str, number: int) -> str:
    """It names the item's response, so that only responses need be stored."""
    return f"{prefix}_{request_id}_{number}"


class _ItemPart(openai.TextPart):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]  # type: ignore[assignment]


_ItemParts = Annotated[list[_ItemPart], Field(max_length=openai.MAX_PARTS, fail_fast=True), openai.AS_PARTS]


class _MessageItem(Nested):
    role: Literal["system", "developer", "user", "assistant"]
    content: _ItemParts


class _ReasoningItem(Nested):
    type: Literal["reasoning"]
    content: _ItemParts = Field([])
    summary: _ItemParts = Field([])
    encrypted_content: str | None = None


class _CallItem(Nested):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class _CallOutputItem(Nested):
    type: Literal["function_call_output"]
    call_id: str
    output: _ItemParts


class _ItemReference(Nested):
    id: str


def _item_kind(item: object) -> str:
    is_bare_id = isinstance(item, dict) and "id" in item and "role" not in item
    return by_type("item_reference" if is_bare_id else "message")(item)


_InputItem = Annotated[
    Annotated[_MessageItem, Tag("<message>")]
    | Annotated[_ReasoningItem, Tag("<reasoning>")]
    | Annotated[_CallItem, Tag("<function_call>")]
    | Annotated[_CallOutputItem, Tag("<function_call_output>")]
    | Annotated[_ItemReference, Tag("<item_reference>")],
    Discriminator(_item_kind),
]
_ITEMS = TypeAdapter(list[_InputItem])
_AS_ITEMS = BeforeValidator(lambda items: [{"role": "user", "content": items}] if isinstance(items, str) else items)


class _FunctionType(Nested):
    type: Literal["function"]


class _FlatTool(openai.FunctionSpec, _FunctionType):
    """`type` is checked first, so that a built-in tool is refused for what it is."""


class _Namespace(Nested):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[_FlatTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class _HostedTool(Nested):
    """One that OpenAI would run, and that clients offer unasked. It is left out."""

    type: str = Field(pattern=r"^(web_search(_preview)?|image_generation|tool_search)(_[0-9_]{10})?$")


def _tool_kind(tool: object) -> str:
    tag = by_type("function")(tool)
    return "<hosted>" if tag.startswith(("<web_search", "<image_generation", "<tool_search")) else tag


_ResponsesTool = Annotated[
    Annotated[_FlatTool, Tag("<function>")]
    | Annotated[_Namespace, Tag("<namespace>")]
    | Annotated[_HostedTool, Tag("<hosted>")],
    Discriminator(_tool_kind),
]


class _FlatToolChoice(_FunctionType):
    name: str
    namespace: str | None = None


class _FlatAllowedTools(Nested):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[_FlatToolChoice | _HostedTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class _TextFormat(openai.NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class _TextSettings(Nested, extra="forbid"):
    format: _TextFormat | None = None
    verbosity: openai.Verbosity | None = None


class _ReasoningSettings(Nested, extra="forbid"):
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None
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
    # max_tool_calls counts only hosted tools.
    ignored = (*openai.OpenAiBody.ignored, "max_tool_calls", "access_programs", "background_options", "storage_routing")
    neutral: ClassVar[dict[str, tuple[object, ...]]] = openai.OpenAiBody.neutral | {"context_management": ([],)}
    reasons: ClassVar[dict[str, str]] = {"conversation": "use previous_response_id"}

    input: Annotated[list[_InputItem], Field(max_length=MAX_MESSAGES, fail_fast=True), _AS_ITEMS]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: list[_ResponsesTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | _FlatToolChoice | _FlatAllowedTools = "auto"
    text: _TextSettings = _TextSettings()
    reasoning: _ReasoningSettings = _ReasoningSettings()
    include: list[str] = Field([], fail_fast=True)
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    metadata: JsonObject = Field({})

    _whole_input: bytes = b""  # As it will be stored.

    def generation(self) -> Generation:
        form = self.text.format
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        options = self.options(self.text.verbosity) | self._tool_options()
        options |= {
            "max_tokens": openai.unless_unlimited(self.max_output_tokens),
            "json_schema": form and form.for_format(form.type, "text.format"),
            "split_reasoning": True,
            "reasoning_effort": self.reasoning.effort,
            "logprobs": self.top_logprobs if wants_logprobs else None,
        }
        if self.reasoning.context == "all_turns":
            options["template_options"] = _KEEPS_REASONING | options["template_options"]
        if not (items := list(self._items())):
            raise FieldError("input", "must have an item, unless previous_response_id is given")
        if self.store:
            self._whole_input = json.dumps([item.model_dump() for item in items]).encode()
        left_out = tuple(tool.type for tool in self.tools if isinstance(tool, _HostedTool))
        return Generation([self._messages(items)], options, left_out=left_out)

    @property
    def own_tools(self) -> list[_FlatTool | _Namespace]:
        return [tool for tool in self.tools if not isinstance(tool, _HostedTool)]

    def function_named(self, name: str) -> JsonObject:
        """The `name`, and any `namespace`, of the function that the model knows by this name."""
        space, own = next(place for place, shown in self._shown_names.items() if shown == name)
        return {"name": own, "namespace": space} if space else {"name": own}

    def keep(self, response: JsonObject) -> None:
        if self.store:
            output = tuple(json.dumps(item).encode() for item in response["output"])
            entry = StoredResponse(self._caller.labels, json.dumps(response).encode(), self._whole_input, output)
            self._caller.store.put(self._caller.key, response["id"], entry)

    def _functions(self) -> Iterator[tuple[str | None, openai.FunctionSpec]]:
        """Each with its namespace. Templates know of none, so it goes in the description, and in full only once."""
        for tool in self.own_tools:
            if isinstance(tool, _FlatTool):
                yield None, tool
                continue
            for number, function in enumerate(tool.tools):
                label = f"{tool.name}: {tool.description}" if tool.description and not number else tool.name
                yield tool.name, function.model_copy(update={"description": f"[{label}] {function.description or ''}"})

    @cached_property
    def _shown_names(self) -> dict[tuple[str | None, str], str]:
        """By namespace and name. Prompts call a function by its own name, so it keeps that unless another has it."""
        places = [(space, function.name) for space, function in self._functions()]
        uses = Counter(name for _, name in places)
        return {(space, name): f"{space}__{name}" if space and uses[name] > 1 else name for space, name in places}

    def _shown_name(self, function: _CallItem | _FlatToolChoice) -> str:
        return self._shown_names.get((function.namespace, function.name), function.name)

    def _tool_options(self) -> JsonObject:
        tools = [spec.tool(self._shown_names[space, spec.name]) for space, spec in self._functions()]
        if isinstance(choice := self.tool_choice, _FlatAllowedTools):
            names = [self._shown_name(each) for each in choice.tools if isinstance(each, _FlatToolChoice)]
            return {"tools": openai.allowed(tools, names), "tool_choice": choice.mode}
        forced = choice if isinstance(choice, str) else openai.FunctionSpec(name=self._shown_name(choice)).tool()
        return {"tools": tools, "tool_choice": forced}

    def _items(self) -> Iterator[Any]:
        """The whole conversation, with what is stored in place of each reference to it."""
        room = MAX_BODY_BYTES  # Or a small body could stand for any amount of text.

        def recalled(*items: bytes) -> list[Any]:
            nonlocal room
            if (room := room - sum(map(len, items))) < 0:
                raise FieldError("input", f"refers to more than the limit of {MAX_BODY_BYTES} bytes of stored items")
            return _ITEMS.validate_python([each for text in items for each in _listed(json.loads(text))])

        if (name := self.previous_response_id) is not None:
            if not (previous := self._caller.recall(name)):
                raise NotStoredError("previous_response_id", "previous_response_not_found")
            yield from recalled(previous.input, *previous.output)
        for index, item in enumerate(self.input):
            if isinstance(item, _ReasoningItem) and item.encrypted_content and not (item.content or item.summary):
                raise FieldError(f"input[{index}].encrypted_content", "cannot be read: send the reasoning as content")
            if not isinstance(item, _ItemReference):
                yield item
                continue
            named = _ITEM_ID.fullmatch(item.id)
            if not (named and (holder := self._caller.recall(f"resp_{named[1]}")) and holder.output[int(named[2]) :]):
                raise NotStoredError(f"input[{index}].id", "item_not_found")
            yield from recalled(holder.output[int(named[2])])

    def _messages(self, items: Sequence[Any]) -> list[JsonObject]:
        turns: list[JsonObject | _AssistantTurn] = []
        if self.instructions:
            turns.append({"role": "system", "content": self.instructions})
        asked = [at for at, item in enumerate(items) if isinstance(item, _MessageItem) and item.role == "user"]
        reasons_from = asked[-1] if asked and self.reasoning.context == "current_turn" else 0
        for at, item in enumerate(items):
            if isinstance(item, _CallOutputItem):
                turns.append({"role": "tool", "content": joined(item.output), "tool_call_id": item.call_id})
            elif isinstance(item, _MessageItem) and item.role != "assistant":
                turns.append({"role": "user" if item.role == "user" else "system", "content": joined(item.content)})
            elif at >= reasons_from or not isinstance(item, _ReasoningItem):
                if not (turns and isinstance(turn := turns[-1], _AssistantTurn) and turn.goes_on_with(item)):
                    turns.append(turn := _AssistantTurn())
                is_call = isinstance(item, _CallItem)
                turn.add(ToolCall(item.call_id, self._shown_name(item), item.arguments) if is_call else item)
        return [each.message() if isinstance(each, _AssistantTurn) else each for each in turns]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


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

    def add(self, item: _MessageItem | _ReasoningItem | ToolCall) -> None:
        if isinstance(item, _ReasoningItem):
            self._reasoning += item.content or item.summary
        elif isinstance(item, _MessageItem):
            self._text += item.content
        else:
            self._calls.append(openai.call_entry(item))

    def message(self) -> JsonObject:
        reasoning = {"reasoning_content": text} if (text := joined(self._reasoning)) else {}
        return {"role": "assistant", "content": joined(self._text), **reasoning, "tool_calls": self._calls}
