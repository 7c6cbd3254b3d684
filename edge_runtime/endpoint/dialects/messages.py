"""The body of POST /v1/messages: Anthropic's Messages API."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from edge_runtime.endpoint.bodies import MAX_MESSAGES, Body, Generation, JsonObject, Nested, by_type, with_options
from edge_runtime.endpoint.dialects.openai import (
    AS_PARTS,
    MAX_PARTS,
    SchemeName,
    TextPart,
    TextParts,
    call_entry,
    joined,
    with_other_servers_values,
)
from edge_runtime.endpoint.errors import FieldError
from edge_runtime.keywords import MAX_TOOLS
from edge_runtime.results import ToolCall

# Claude Code's first system block is for Anthropic's servers. It can change on every turn, and so spoil the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class _ThinkingBlock(Nested):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""  # What another server has redacted is lost to any model but its own.


class _ToolUseBlock(Nested):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class _ToolReference(Nested):
    tool_name: str


_ResultPart = Annotated[
    Annotated[TextPart, Tag("<text>")] | Annotated[_ToolReference, Tag("<tool_reference>")],
    Discriminator(by_type("text")),
]


class _ToolResultBlock(Nested):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_ResultPart], Field(max_length=MAX_PARTS, fail_fast=True), AS_PARTS] = Field([])
    is_error: bool | None = None


_ContentBlock = Annotated[
    Annotated[TextPart, Tag("<text>")]
    | Annotated[_ThinkingBlock, Tag("<thinking>")]
    | Annotated[_ThinkingBlock, Tag("<redacted_thinking>")]
    | Annotated[_ToolUseBlock, Tag("<tool_use>")]
    | Annotated[_ToolResultBlock, Tag("<tool_result>")],
    Discriminator(by_type("text")),
]
_BLOCKS_OF = {"user": TextPart | _ToolResultBlock, "assistant": TextPart | _ThinkingBlock | _ToolUseBlock}


class _OutputFormat(Nested):
    type: Literal["json_schema"]
    schema_: JsonObject = Field(alias="schema")


class _OutputConfig(Nested, extra="forbid"):
    effort: str | None = None
    format: _OutputFormat | None = None


class _BlockMessage(Nested):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_ContentBlock], Field(max_length=MAX_PARTS, fail_fast=True), AS_PARTS] = Field([])
    clear_at: Literal["never", "next_user_message"] | None = None
    output_config: _OutputConfig | None = None


class _ClientTool(Nested):
    name: str
    description: str | None = None
    input_schema: JsonObject
    strict: bool | None = None
    defer_loading: bool | None = None
    input_examples: Annotated[list[JsonObject], Field(fail_fast=True)] | None = None

    def function(self) -> JsonObject:
        examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples or ()]
        description = "\n".join([self.description or "", *examples]) if examples else self.description
        fields = {"name": self.name, "description": description, "parameters": self.input_schema}
        return {name: value for name, value in (fields | {"strict": self.strict or None}).items() if value is not None}


class _ServerTool(Nested):
    """One that Anthropic would run. It is left out."""

    type: str = Field(pattern=r"^(web_search|web_fetch|tool_search_tool_(regex|bm25))(_[0-9]{8})?$")


def _tool_kind(tool: object) -> str:
    tag = by_type("custom")(tool)
    return "<server>" if tag.startswith(("<web_", "<tool_search")) else tag


_MessagesTool = Annotated[
    Annotated[_ClientTool, Tag("<custom>")] | Annotated[_ServerTool, Tag("<server>")], Discriminator(_tool_kind)
]


class _ToolUseChoice(Nested):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Nested):
    """`budget_tokens` is only a target in that API too, and `display` cannot change the answer."""

    type: Literal["enabled", "adaptive", "disabled"]


@with_options("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "ignore_eos", "stream_calls")
class MessagesBody(Body):
    field_names: ClassVar[dict[str, str]] = {
        "json_schema": "output_config.format",
        "stop": "stop_sequences",
        "reasoning_effort": "output_config.effort",
    }
    ignored = (
        *("model", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics", "betas"),
        *("billing_policy", "server_timeout_minutes", "fallbacks", "fallback_credit_token"),
    )
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {
        "context_management": ({}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
    }

    messages: list[_BlockMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: TextParts = Field([])
    stop_sequences: Annotated[list[str], Field(fail_fast=True)] | None = None
    tools: list[_MessagesTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: _ToolUseChoice = _ToolUseChoice(type="auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _OutputFormat | None = None  # Its name while it was in beta.
    chat_template_kwargs: JsonObject = Field({})
    scheme: SchemeName | None = None

    def generation(self) -> Generation:
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise FieldError("tool_choice.name", "is required", "missing_required_parameter")
        form = self.output_config.format or self.output_format
        configs = [self.output_config, *(each.output_config for each in self.messages)]
        effort = next((each.effort for each in reversed(configs) if each and each.effort), None)
        thinks = self.thinking and self.thinking.type != "disabled"
        left_out = tuple(tool.type for tool in self.tools if isinstance(tool, _ServerTool))
        messages = list(self._chat())
        options = with_other_servers_values(self.options()) | {
            "stop": self.stop_sequences and [each for each in self.stop_sequences if each],
            "tools": self._tools(defers=not any(each.startswith("tool_search") for each in left_out)),
            "tool_choice": _TOOL_CHOICES.get(choice.type) or {"type": "function", "function": {"name": choice.name}},
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "json_schema": form and form.schema_,
            "split_reasoning": True,
            "reasoning_effort": "none" if self.thinking and not thinks else effort,
            "template_options": ({"enable_thinking": True} if thinks else {}) | self.chat_template_kwargs,
            "continue_final_message": self.messages[-1].role == "assistant" and not messages[-1]["tool_calls"],
        }
        return Generation([messages], options, left_out=left_out)

    def _tools(self, defers: bool) -> list[JsonObject]:
        """A deferred tool is shown only where a result refers to it, so that loading one keeps the cache."""
        return [
            {"type": "function", "function": tool.function()}
            | ({"defer_loading": True} if defers and tool.defer_loading and tool.name != self.tool_choice.name else {})
            for tool in self.tools
            if isinstance(tool, _ClientTool)
        ]

    def _chat(self) -> Iterator[JsonObject]:
        if rules := [part for part in self.system if not part.text.startswith(_BILLING_HEADER) and part.text]:
            yield {"role": "system", "content": joined(rules)}
        unloaded = {tool.name: tool for tool in self.tools if isinstance(tool, _ClientTool) and tool.defer_loading}
        for role, run in groupby(self._shown(), lambda message: message.role):
            blocks = [block for message in run for block in message.content]
            texts = [block for block in blocks if isinstance(block, TextPart)]
            if role == "assistant":
                yield {"role": role, "content": joined(texts), **_thinking_and_calls(blocks)}
                continue
            results = [_result(block, unloaded) for block in blocks if isinstance(block, _ToolResultBlock)]
            yield from results
            if texts or (role == "user" and not results):
                yield {"role": role, "content": joined(texts)}

    def _shown(self) -> Iterator[_BlockMessage]:
        last_user = max((at for at, each in enumerate(self.messages) if each.role == "user"), default=0)
        for at, message in enumerate(self.messages):
            for number, block in enumerate(message.content):
                if not isinstance(block, _BLOCKS_OF.get(message.role, TextPart)):
                    raise FieldError(f"messages[{at}].content[{number}].type", f"does not suit the role {message.role}")
            if message.clear_at != "next_user_message" or at >= last_user:
                yield message


def _thinking_and_calls(blocks: Sequence[_ContentBlock]) -> JsonObject:
    uses = [block for block in blocks if isinstance(block, _ToolUseBlock)]
    calls = [call_entry(ToolCall(use.id, use.name, json.dumps(use.input, ensure_ascii=False))) for use in uses]
    thinking = "\n".join(block.thinking for block in blocks if isinstance(block, _ThinkingBlock) and block.thinking)
    return ({"reasoning_content": thinking} if thinking else {}) | {"tool_calls": calls}


def _result(block: _ToolResultBlock, unloaded: dict[str, _ClientTool]) -> JsonObject:
    """Each of `unloaded` is taken out and spelt in full at its first reference."""
    lines = []
    for part in block.content:
        if isinstance(part, TextPart):
            lines.append(part.text)
        elif tool := unloaded.pop(part.tool_name, None):
            lines.append(f"<function>{json.dumps(tool.function(), ensure_ascii=False)}</function>")
        else:
            lines.append(part.tool_name)
    content = ("Error: " if block.is_error else "") + "\n".join(lines)
    return {"role": "tool", "content": content, "tool_call_id": block.tool_use_id}
