"""POST /v1/completions."""

import codecs
from collections.abc import Sequence
from typing import Annotated

from pydantic import BeforeValidator, Field

from edge_runtime.endpoint.bodies import MAX_CHOICES, Generation, JsonObject
from edge_runtime.endpoint.dialects.openai import MAX_PROMPTS, ChoicesBody, ChoicesReply, finite
from edge_runtime.endpoint.errors import FieldError
from edge_runtime.endpoint.replies import ChoiceState
from edge_runtime.results import Logprob, Piece, Result
from edge_runtime.text.infill import Infill
from edge_runtime.text.prompt import Prompt
from sqs_core.wire.messages import MAX_LOGPROBS

_AS_BATCH = BeforeValidator(lambda one: one if isinstance(one, list) and int not in map(type, one[:1]) else [one])
_FALSE_AS_NONE = BeforeValidator(lambda count: None if count is False else count)
_TextOrIds = str | Annotated[list[int], Field(min_length=1, fail_fast=True)]


class CompletionBody(ChoicesBody):
    prompt: Annotated[list[_TextOrIds], Field(min_length=1, max_length=MAX_PROMPTS, fail_fast=True), _AS_BATCH]
    logprobs: Annotated[Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None, _FALSE_AS_NONE] = None
    suffix: str = ""

    def generation(self) -> Generation:
        if self.echo and self.logprobs is not None:
            raise FieldError("echo", "is not supported with logprobs: the prompt is not scored", "unsupported_value")
        if self.n * len(self.prompt) > MAX_CHOICES:
            raise FieldError("n", f"times the number of prompts must be at most {MAX_CHOICES}")
        prompts: Sequence[Prompt] = self.prompt
        if self.suffix:
            prompts = [Infill(prefix, self.suffix) for prefix in self.prompt if isinstance(prefix, str)]
        if len(prompts) < len(self.prompt):
            raise FieldError("suffix", "needs a prompt that is text, not token ids")
        # A completion has no field for reasoning, which would be lost if it were split out.
        return Generation(prompts, self.options() | {"raw": True, "split_reasoning": False}, self.n)


class CompletionReply(ChoicesReply[CompletionBody]):
    id_prefix = "cmpl-"
    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    def _echo(self, choice: ChoiceState) -> str:
        prompt = self.body.prompt[choice.index // self.body.n] if self.body.echo else ""
        if isinstance(prompt, str):
            return prompt
        if target := self.targets.current:
            return str(target.tokenizer.decode(prompt, skip_special_tokens=False))
        raise FieldError("echo", "of token ids needs the verifier's tokenizer, and the draft is answering alone")

    def _content(self, choice: ChoiceState, part: Piece | Result, logprobs: Sequence[Logprob] | None) -> JsonObject:
        if not choice.begun:
            self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
            self._characters = 0  # In the choice's tokens so far.
        text = part.text if choice.begun else self._echo(choice) + part.text
        return {"text": text, "logprobs": None if logprobs is None else self._scores(logprobs)}

    def _scores(self, logprobs: Sequence[Logprob]) -> JsonObject:
        offsets = []
        for each in logprobs:  # A token may hold part of a character.
            offsets.append(self._characters)
            self._characters += len(self._decoder.decode(bytes(each.bytes)))
        return {
            "tokens": [_spelling(each) for each in logprobs],
            "token_logprobs": [finite(each.logprob) for each in logprobs],
            "top_logprobs": [{_spelling(top): finite(top.logprob) for top in (*each.top, each)} for each in logprobs],
            "text_offset": offsets,
        }


def _spelling(logprob: Logprob) -> str:
    """Parts of characters are spelt as OpenAI spells them, so that each is a key of its own."""
    try:
        return bytes(logprob.bytes).decode() or logprob.text
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.bytes)
