"""POST /infill: llama.cpp's route for completion in an editor."""

import re
from dataclasses import dataclass
from functools import reduce
from time import perf_counter
from typing import Annotated, Any

from pydantic import Field

from edge_runtime.endpoint.bodies import Generation, JsonObject, Nested, with_options
from edge_runtime.endpoint.dialects.openai import MAX_PARTS, OpenAiBody
from edge_runtime.endpoint.errors import ErrorReply
from edge_runtime.endpoint.replies import ChoiceState, Reply, event
from edge_runtime.results import Piece
from edge_runtime.text.infill import Infill


class _ExtraFile(Nested):
    text: str
    filename: str = "tmp"


@with_options("max_tokens")
class InfillBody(OpenAiBody):
    ignored = (*OpenAiBody.ignored, "t_max_prompt_ms", "n_cache_reuse")

    input_prefix: str
    input_suffix: str
    input_extra: list[_ExtraFile] = Field([], max_length=MAX_PARTS, fail_fast=True)
    prompt: str = ""  # The start of the middle.
    n_predict: int | None = None
    n_indent: int = Field(0, ge=0, le=1024)
    t_max_predict_ms: float = 0
    samplers: Any = None  # Editors always send llama.cpp's own `infill`, so a refusal would shut them out.
    response_fields: list[Annotated[str, Field(max_length=100)]] = Field([], max_length=64, fail_fast=True)

    def generation(self) -> Generation:
        options = self.options() | {"split_reasoning": False}
        if self.n_predict not in (None, -1):
            options["max_tokens"] = self.n_predict or 1  # 0 only fills the cache, and the token is not sent.
        if options.get("seed") in (2**32 - 1, 2**64 - 1):  # -1 is llama.cpp's word for none.
            options["seed"] = None
        files = tuple((each.filename, each.text) for each in self.input_extra)
        infill = Infill(self.input_prefix, self.input_suffix, self.prompt, files)
        return Generation([infill], options, left_out=("samplers",) if self.samplers else ())


@dataclass
class InfillReply(Reply[InfillBody]):
    _text: str = ""
    _first_token_at: float = 0.0

    def events(self, choice: ChoiceState, piece: Piece) -> str:
        self._first_token_at = self._first_token_at or perf_counter()
        sent = len(self._text)
        self._text += piece.text if self.body.n_predict != 0 else ""
        if (end := self._early_end(sent)) is not None:
            self._text = self._text[:end]
            choice.ended = True
        return event({"content": new, "stop": False}) if self.body.stream and (new := self._text[sent:]) else ""

    def end(self) -> str:
        return event(self._summary(""))

    def fail(self, error: ErrorReply) -> str:
        return event(self.error_body(error))

    def whole(self) -> JsonObject:
        return self._summary(self._text)

    def _early_end(self, sent: int) -> int | None:
        """At the first line that is indented too little or, once the time is up, at the end of a line."""
        body = self.body
        if body.n_indent:
            shallow = re.compile(rf"\n[ \t]{{0,{body.n_indent - 1}}}(?=[^ \t])")
            if found := shallow.search(self._text, max(0, sent - body.n_indent)):
                return found.end()
        if 0 < body.t_max_predict_ms < 1000 * (perf_counter() - self._first_token_at):
            return self._text.find("\n", sent) + 1 or None
        return None

    def _summary(self, content: str) -> JsonObject:
        (choice,) = self.choices
        stats = choice.stats
        word = "" if choice.ended else choice.result.stop_string or ""
        at_limit = choice.ended or choice.result.finish_reason == "length"
        timings = {
            "cache_n": stats.cached_tokens,
            **_timing("prompt", stats.prompt_tokens - stats.cached_tokens, stats.first_token_s),
            **_timing("predicted", stats.tokens, stats.tokens / stats.tokens_per_s if stats.tokens_per_s else 0),
        }
        summary = {
            "content": content,
            "stop": True,
            "stop_type": "limit" if at_limit else "word" if word else "eos",
            "stopping_word": word,
            "model": stats.model,
            "tokens_evaluated": stats.prompt_tokens,
            "tokens_predicted": stats.tokens,
            "tokens_cached": stats.prompt_tokens + stats.tokens - 1,  # What the cache holds afterwards.
            "truncated": False,
            "timings": timings,
            "sqs": self.record.totals(),
        }
        found = {path: reduce(_field, path.split("/"), summary) for path in self.body.response_fields}
        return {path: value for path, value in found.items() if value is not None} if found else summary


def _timing(name: str, tokens: int, seconds: float) -> JsonObject:
    ms = 1000 * seconds
    rates = {"per_token_ms": ms / max(tokens, 1), "per_second": tokens / seconds if seconds else 0}
    return {f"{name}_{key}": value for key, value in {"n": tokens, "ms": ms, **rates}.items()}


def _field(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, dict) else None
