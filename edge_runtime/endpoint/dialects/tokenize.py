"""POST /tokenize, which takes vLLM's fields and llama.cpp's."""

from typing import ClassVar

from pydantic import Field

from edge_runtime.endpoint.bodies import MAX_MESSAGES, Generation, JsonObject
from edge_runtime.endpoint.dialects.chat import ChatBody, SentMessage
from edge_runtime.endpoint.errors import FieldError
from sqs_core.wire.info import Info


class TokenizeBody(ChatBody):
    neutral: ClassVar[dict[str, tuple[object, ...]]] = ChatBody.neutral | {
        "parse_special": (True,),
        "with_pieces": (False,),
        "return_token_strs": (False,),
    }

    messages: list[SentMessage] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    prompt: str | None = None
    add_special_tokens: bool = True
    content: str | None = None
    add_special: bool = False

    def generation(self) -> Generation:
        if [bool(self.messages), self.prompt is not None, self.content is not None].count(True) != 1:
            raise FieldError("prompt", "or content or messages is required, and only one of them")
        if self.messages:
            return super().generation()
        return Generation([self.prompt or self.content or [0]], {"raw": True})  # An empty prompt would be refused.


def reply(body: TokenizeBody, tokens: list[int], info: Info) -> JsonObject:
    if not body.messages:
        start = info.vocabulary.start_tokens
        adds_start = body.add_special if body.prompt is None else body.add_special_tokens
        tokens = [*(start if adds_start else ()), *(tokens[len(start) :] if body.prompt or body.content else ())]
    return {"tokens": tokens, "count": len(tokens), "max_model_len": info.context_length}
