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
        return super().generation() if self.messages else Generation([self.prompt or self.content or ""], {"raw": True})


def reply(body: TokenizeBody, tokens: list[int], info: Info) -> JsonObject:
    if not (body.messages or (body.add_special if body.prompt is None else body.add_special_tokens)):
        tokens = tokens[len(info.vocabulary.start_tokens) :]
    return {"tokens": tokens, "count": len(tokens), "max_model_len": info.context_length}
