"""POST /v1/completions."""

import codecs
from collections.abc import Sequence
from typing import Annotated

from pydantic import BeforeValidator, Field

from edge_runtime.endpoint.bodies import MAX_CHOICES, Generation, JsonObject
from edge_runtime.endpoint.dialects.openai import MAX_PROMPTS, ChoicesBody, ChoicesReply, finite
from edge_runtime.endpoint.errors import FieldError
from edge_runtime.endpoint.replies import ChoiceState
from edge_runtime.results import Logprob, Piece
from sqs_core.wire.messages import MAX_LOGPROBS

_AS_BATCH = BeforeValidator(lambda one: one if isinstance(one, list) and int not in map(type, one[:1]) else [one])
_FALSE_AS_NONE = BeforeValidator(lambda count: None if count is False else count)
_TextOrIds = str | Annotated[list[int], Field(min_length=1, fail_fast=True)]


class CompletionBody(ChoicesBody):
    prompt: Annotated[list[_TextOrIds], Field(min_length=1, max_length=MAX_PROMPTS, fail_fast=True), _AS_BATCH]
    logprobs: Annotated[Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None, _FALSE_AS_NONE] = None

    def generation(self) -> Generation:
        if self.echo and self.logprobs is not None:
            raise FieldError("echo", "is not supported with logprobs: the prompt is not scored", "unsupported_value")
        if self.n * len(self.prompt) > MAX_CHOICES:
            raise FieldError("n", f"times the number of prompts must be at most {MAX_CHOICES}")
        # A completion has no field for reasoning, which would be lost if it were split out.
        return Generation(self.prompt, self.options() | {"raw": True, "split_reasoning": False}, self.n)


class CompletionReply(ChoicesReply[CompletionBody]):
    id_prefix = "cmpl-"
    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    _offsets: "_TextOffsets"  # Of the choice that is being streamed.

    def _echo(self, choice: ChoiceState) -> str:
        prompt = self.body.prompt[choice.index // self.body.n] if self.body.echo else ""
        if isinstance(prompt, str):
            return prompt
        if target := self.targets.current:
            return str(target.tokenizer.decode(prompt, skip_special_tokens=False))
        raise FieldError("echo", "of token ids needs the verifier's tokenizer, and the draft is answering alone")

    def _whole_choice(self, choice: ChoiceState) -> JsonObject:
        result = choice.result
        return {"text": self._echo(choice) + result.text, "logprobs": _logprobs(result.logprobs, _TextOffsets())}

    def _chunk(self, choice: ChoiceState, piece: Piece) -> JsonObject:
        if not choice.begun:
            self._offsets = _TextOffsets()
        text = piece.text if choice.begun else self._echo(choice) + piece.text
        return {"text": text, "logprobs": _logprobs([piece.logprob] if piece.logprob else None, self._offsets)}


class _TextOffsets:
    """Where each token starts in the answer, in characters. A token may hold part of one."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def advance(self, logprob: Logprob) -> int:
        start = self._length
        self._length += len(self._decoder.decode(bytes(logprob.bytes)))
        return start


def _logprobs(logprobs: Sequence[Logprob] | None, offsets: _TextOffsets) -> JsonObject | None:
    if logprobs is None:
        return None
    return {
        "tokens": [_spelling(each) for each in logprobs],
        "token_logprobs": [finite(each.logprob) for each in logprobs],
        "top_logprobs": [{_spelling(top): finite(top.logprob) for top in (*each.top, each)} for each in logprobs],
        "text_offset": [offsets.advance(each) for each in logprobs],
    }


def _spelling(logprob: Logprob) -> str:
    """Parts of characters are spelt as OpenAI spells them, so that each is a key of its own."""
    try:
        return bytes(logprob.bytes).decode() or logprob.text
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.bytes)
