"""POST /v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from edge_runtime.endpoint.bodies import MAX_MESSAGES, Generation, JsonObject, with_options
from edge_runtime.endpoint.dialects import openai
from edge_runtime.endpoint.errors import FieldError
from edge_runtime.endpoint.replies import ChoiceState
from edge_runtime.keywords import MAX_TOOLS
from edge_runtime.results import Logprob, Piece
from sqs_core.wire.messages import MAX_LOGPROBS

_OnlyEmpty = Annotated[None, BeforeValidator(lambda value: value or None)]


class _ChatTool(BaseModel, strict=True):
    """It also names a tool in `tool_choice`."""

    type: Literal["function"]
    function: openai.FunctionSpec


class _CalledFunction(BaseModel, strict=True):
    name: str
    arguments: str


class _ChatCall(BaseModel, strict=True):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class _SentMessage(BaseModel, strict=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: openai.TextParts = []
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
    messages: list[_SentMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: Annotated[list[_ChatTool], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ChatTool | None = None
    verbosity: openai.Verbosity | None = None

    def generation(self) -> Generation:
        options = self.options(self.verbosity) | {"logprobs": self.top_logprobs if self.logprobs else None}
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true")
        if self.echo and not options.get("continue_final_message"):
            raise FieldError("echo", "needs continue_final_message in a chat, and repeats that message")
        return Generation([[each.message() for each in self.messages]], options, self.n)


class ChatReply(openai.ChoicesReply[ChatBody]):
    id_prefix = "chatcmpl-"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def _echo(self) -> str:
        return openai.joined(self.body.messages[-1].content) if self.body.echo else ""

    def _whole_choice(self, choice: ChoiceState) -> JsonObject:
        result = choice.result
        text = self._echo() + result.text
        message: JsonObject = {"role": "assistant", "content": text}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            message |= {"content": text or None, "tool_calls": list(map(openai.call_entry, result.tool_calls))}
        return {"message": message, "logprobs": _logprobs(result.logprobs)}

    def _chunk(self, choice: ChoiceState, piece: Piece) -> JsonObject:
        delta: JsonObject = {"content": piece.text}
        if not choice.begun:
            delta = {"role": "assistant", "content": self._echo() + piece.text}
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            numbered = enumerate(piece.tool_calls, choice.calls - len(piece.tool_calls))
            delta["tool_calls"] = [{"index": index, **openai.call_entry(each)} for index, each in numbered]
        return {"delta": delta, "logprobs": _logprobs([piece.logprob] if piece.logprob else None)}


def _logprobs(logprobs: Sequence[Logprob] | None) -> JsonObject | None:
    return None if logprobs is None else {"content": list(map(openai.logprob_entry, logprobs)), "refusal": None}
