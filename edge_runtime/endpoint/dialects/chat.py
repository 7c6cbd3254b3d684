"""POST /v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from edge_runtime.endpoint.bodies import MAX_MESSAGES, Generation, JsonObject, Nested, with_options
from edge_runtime.endpoint.dialects import openai
from edge_runtime.endpoint.errors import FieldError
from edge_runtime.endpoint.replies import CallFragment, ChoiceState
from edge_runtime.keywords import MAX_TOOLS
from edge_runtime.results import Logprob, Piece, Result, ToolCall
from sqs_core.wire.messages import MAX_LOGPROBS

_OnlyEmpty = Annotated[None, BeforeValidator(lambda value: value or None)]


class _ChatTool(Nested):
    """It also names a tool in `tool_choice`."""

    type: Literal["function"]
    function: openai.FunctionSpec


class _AllowedSet(Nested):
    mode: Literal["auto", "required"]
    tools: list[_ChatTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class _AllowedTools(Nested):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedSet


class _ChatReasoning(Nested, extra="forbid"):
    """As OpenRouter has it, and as the Responses API does."""

    effort: str | None = None
    enabled: bool | None = None
    exclude: bool | None = None
    summary: str | None = None


class _CalledFunction(Nested):
    name: str
    arguments: str


class _ChatCall(Nested):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class SentMessage(Nested):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: openai.TextParts = Field([])
    refusal: str | None = Field(None, exclude=True)
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Annotated[list[_ChatCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    function_call: _OnlyEmpty = None
    audio: _OnlyEmpty = None
    # DeepSeek's, Mistral's and Kimi's words for continue_final_message.
    prefix: _OnlyEmpty = None
    partial: _OnlyEmpty = None

    def message(self) -> JsonObject:
        role = "system" if self.role == "developer" else self.role
        content = openai.joined(self.content) or self.refusal or ""
        return {"role": role, "content": content} | self.model_dump(exclude={"role", "content"}, exclude_none=True)


@with_options("parallel_tool_calls", "split_reasoning", "reasoning_effort")
@with_options("add_generation_prompt", "continue_final_message")
class ChatBody(openai.ChoicesBody):
    messages: list[SentMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: Annotated[list[_ChatTool], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ChatTool | _AllowedTools | None = None
    reasoning: _ChatReasoning | None = None
    verbosity: openai.Verbosity | None = None

    def generation(self) -> Generation:
        options = self.options(self.verbosity)
        options["logprobs"] = self.top_logprobs if self.logprobs else None
        options["tools"] = tools = [tool.function.tool() for tool in self.tools or ()]
        if isinstance(self.tool_choice, _ChatTool):
            options["tool_choice"] = self.tool_choice.function.tool()
        elif isinstance(self.tool_choice, _AllowedTools):
            choice = self.tool_choice.allowed_tools
            names = [tool.function.name for tool in choice.tools]
            options |= {"tools": openai.allowed(tools, names), "tool_choice": choice.mode}
        if reasoning := self.reasoning:
            effort = "none" if reasoning.enabled is False else reasoning.effort
            options = {"split_reasoning": True, "reasoning_effort": effort} | options
            if reasoning.enabled:
                options["template_options"].setdefault("enable_thinking", True)
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true")
        if self.echo and not options.get("continue_final_message"):
            raise FieldError("echo", "needs continue_final_message in a chat, and repeats that message")
        return Generation([[each.message() for each in self.messages]], options, self.n)


class ChatReply(openai.ChoicesReply[ChatBody]):
    id_prefix = "chatcmpl-"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def _content(self, choice: ChoiceState, part: Piece | Result, logprobs: Sequence[Logprob] | None) -> JsonObject:
        message: JsonObject = {"content": part.text}
        if not choice.begun:
            echo = openai.joined(self.body.messages[-1].content) if self.body.echo else ""
            message = {"role": "assistant", "content": echo + part.text}
        if part.reasoning and not (self.body.reasoning and self.body.reasoning.exclude):
            message["reasoning_content"] = part.reasoning
        if self.body.stream:
            message |= {"tool_calls": list(map(_call_delta, choice.fragments))} if choice.fragments else {}
        elif calls := list(map(openai.call_entry, part.tool_calls)):
            message |= {"content": message["content"] or None, "tool_calls": calls}
        scores = None if logprobs is None else {"content": list(map(openai.logprob_entry, logprobs)), "refusal": None}
        return {"delta" if self.body.stream else "message": message, "logprobs": scores}


def _call_delta(fragment: CallFragment) -> JsonObject:
    """Clients join every string that they are sent, so the id and the name come only once."""
    if fragment.is_first:
        return {"index": fragment.number, **openai.call_entry(ToolCall(fragment.id, fragment.name, fragment.arguments))}
    return {"index": fragment.number, "function": {"arguments": fragment.arguments}}
