"""What OpenAI's three routes share, with the fields that llama.cpp's and vLLM's servers add to them."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BeforeValidator, Field, Strict

from edge_runtime.endpoint.bodies import MAX_CHOICES, Body, JsonObject, Nested, with_options
from edge_runtime.endpoint.errors import ErrorReply, FieldError
from edge_runtime.endpoint.replies import ChoiceState, Reply, event
from edge_runtime.keywords import KEYWORDS
from edge_runtime.results import Logprob, Piece, Result, ToolCall
from edge_runtime.schemes import SCHEMES

MAX_PROMPTS = 32
MAX_PARTS = 4096  # Of one message. pydantic holds the GIL for all of a list.


class TextPart(Nested):
    type: Literal["text"]
    text: str


def joined(parts: Sequence[TextPart]) -> str:
    return "\n".join(part.text for part in parts)


def _as_parts(content: Any) -> Any:
    """A string is one part, and what the assistant once said in refusing is text like any other."""
    if content is None:
        return []
    if not isinstance(content, list):
        return [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [
        {"type": "text", "text": part.get("refusal")}
        if isinstance(part, dict) and part.get("type") == "refusal"
        else part
        for part in content
    ]


AS_PARTS = BeforeValidator(_as_parts)
_AS_STOPS = BeforeValidator(lambda stop: [each for each in (stop if isinstance(stop, list) else [stop]) if each != ""])
TextParts = Annotated[list[TextPart], Field(max_length=MAX_PARTS, fail_fast=True), AS_PARTS]
Verbosity = Literal["low", "medium", "high"]
if TYPE_CHECKING:
    SchemeName = str
else:
    SchemeName = Literal[tuple(SCHEMES)]  # module:Class would run a caller's code.
_Biases = dict[Annotated[int, Strict(False)], Annotated[float, Strict(False)]]


class FunctionSpec(Nested):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None

    def tool(self, name: str | None = None) -> JsonObject:
        """Templates print all of it, so it is the same from every dialect."""
        fields = self.model_dump(include={"name", "description", "parameters"}, exclude_none=True)
        strict = {"strict": True} if self.strict else {}
        return {"type": "function", "function": fields | {"name": name or self.name} | strict}


def allowed(tools: Sequence[JsonObject], names: Sequence[str]) -> list[JsonObject]:
    """The model is shown only those that it may call."""
    if not set(names) <= {tool["function"]["name"] for tool in tools}:
        raise FieldError("tool_choice", "allows a tool that is not in tools")
    return [tool for tool in tools if tool["function"]["name"] in names]


def unless_unlimited(max_tokens: int | None) -> int | None:
    return None if max_tokens == -1 else max_tokens  # llama.cpp's word for no limit.


def with_other_servers_values(options: JsonObject) -> JsonObject:
    options = options | {"max_tokens": unless_unlimited(options.get("max_tokens"))}
    if "seed" in options:  # OpenAI's seeds are signed.
        options["seed"] %= 2**64
    if options.get("top_k") == -1:  # vLLM's word for off.
        options["top_k"] = 0
    return options


class _PredictedContent(Nested):
    type: Literal["content"] = "content"
    content: TextParts


class NamedSchema(Nested):
    name: str | None = None
    description: str | None = None
    schema_: JsonObject | None = Field(default=None, alias="schema")
    strict: bool | None = None  # A schema is enforced either way.

    def for_format(self, kind: str, field: str) -> JsonObject | None:
        if kind == "json_schema" and self.schema_ is None:
            raise FieldError(f"{field}.schema", "is required", "missing_required_parameter")
        return {"json_object": {"type": "object"}, "json_schema": self.schema_}.get(kind)


@with_options(*(name for name, keyword in KEYWORDS.items() if keyword.http and keyword.scalar))
class OpenAiBody(Body):
    synonyms: ClassVar[dict[str, str]] = {
        "repeat_penalty": "repetition_penalty",
        "n_predict": "max_tokens",
        "max_completion_tokens": "max_tokens",
    }
    ignored: ClassVar[tuple[str, ...]] = (
        *("model", "store", "service_tier", "prompt_cache_retention", "prompt_cache_options", "parallel_tool_calls"),
        *("client_metadata", "keep_alive", "cache_prompt", "id_slot", "timings_per_token", "return_progress"),
        *("priority", "request_id"),
    )
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {
        "best_of": (1,),
        "top_logprobs": (0,),
        "suffix": ("",),
        "background": (False,),
        "truncation": ("disabled",),
        "verbosity": ("medium",),
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        **dict.fromkeys(("typical_p", "tfs_z", "length_penalty"), (1,)),
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "n_probs"), (0,)),
        **dict.fromkeys(("repeat_last_n", "top_n_sigma"), (-1,)),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
        "skip_special_tokens": (True,),
    }
    forms: ClassVar[dict[str, str]] = {
        "prompt": f"must be a string or a list of token ids, or up to {MAX_PROMPTS} of those",
        "stop": "must be a string or a list of strings",
        "logit_bias": "must map token ids to numbers",
        "tool_choice": "must be 'auto', 'none', 'required', a function to call or allowed_tools",
    }

    stream_options: JsonObject = Field({})
    chat_template_kwargs: JsonObject = Field({})
    repeat_penalty: float | None = None
    # These differ from the options of the same names.
    scheme: SchemeName | None = None
    prediction: _PredictedContent | None = None
    stop_token_ids: Annotated[list[int], Field(fail_fast=True)] | None = None
    stop: Annotated[list[str], Field(fail_fast=True), _AS_STOPS] | None = None
    logit_bias: Annotated[_Biases, Field(fail_fast=True)] | None = None

    def options(self, verbosity: Verbosity | None = None) -> JsonObject:
        options = with_other_servers_values(super().options())
        options["template_options"] = ({"verbosity": verbosity} if verbosity else {}) | self.chat_template_kwargs
        options["prediction"] = self.prediction and "".join(part.text for part in self.prediction.content)
        if self.repeat_penalty is not None:
            options.setdefault("repetition_penalty", self.repeat_penalty)
        return options


class _ResponseFormat(Nested, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema = NamedSchema()


@with_options("max_tokens")
class ChoicesBody(OpenAiBody):
    """The fields of both chat and text completions."""

    field_names: ClassVar[dict[str, str]] = {
        "json_schema": "response_format",
        "template_options": "chat_template_kwargs",
    }

    max_completion_tokens: int | None = None
    n_predict: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    echo: bool = False
    response_format: _ResponseFormat = _ResponseFormat(type="text")

    def options(self, verbosity: Verbosity | None = None) -> JsonObject:
        options = super().options(verbosity)
        for limit in (self.n_predict, self.max_completion_tokens):
            if limit is not None:
                options["max_tokens"] = unless_unlimited(limit)
        form = self.response_format
        options["json_schema"] = form.json_schema.for_format(form.type, "response_format.json_schema")
        return options


C = TypeVar("C", bound=ChoicesBody)


class ChoicesReply(Reply[C]):
    """A chat or text completion."""

    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def events(self, choice: ChoiceState, piece: Piece) -> str:
        result = piece.result
        marked = piece.origin and self.body.stream_options.get("include_sources")
        token = {"sqs_token": {"origin": piece.origin, "source": piece.source}} if marked else {}
        has_news = piece.text or piece.reasoning or choice.fragments or piece.logprob or result or token
        if not (self.body.stream and has_news):
            return ""
        content = self._content(choice, piece, [piece.logprob] if piece.logprob else None)
        chunk = {"index": choice.index, **content, "finish_reason": result and result.finish_reason}
        return event(self._envelope(self.chunk_kind, [chunk]) | (self.stats_fields() if result else token))

    def end(self) -> str:
        usage = self._envelope(self.chunk_kind, []) | {"usage": self._usage()}
        return (event(usage) if self.body.stream_options.get("include_usage") else "") + "data: [DONE]\n\n"

    def fail(self, error: ErrorReply) -> str:
        return event(self.error_body(error))

    def whole(self) -> JsonObject:
        choices = []
        for choice in self.choices:
            content = self._content(choice, choice.result, choice.result.logprobs)
            choices.append({"index": choice.index, **content, "finish_reason": choice.result.finish_reason})
        body = self._envelope(self.whole_kind, choices) | {"usage": self._usage()}
        return body | self.stats_fields()

    @abstractmethod
    def _content(self, choice: ChoiceState, part: Piece | Result, logprobs: Sequence[Logprob] | None) -> JsonObject:
        """An answer that is not streamed is written as a first chunk would be, if that held all of it."""

    def _envelope(self, kind: str, choices: list[JsonObject]) -> JsonObject:
        name = self.id_prefix + self.record.id
        return {"id": name, "created": self.created, "model": self.model(), "object": kind, "choices": choices}

    def _usage(self) -> JsonObject:
        totals = self.record.totals()
        return {
            "prompt_tokens": totals["prompt_tokens"],
            "completion_tokens": totals["tokens"],
            "total_tokens": totals["prompt_tokens"] + totals["tokens"],
            "prompt_tokens_details": {"cached_tokens": totals["cached_tokens"]},
            "completion_tokens_details": {
                "reasoning_tokens": sum(choice.reasoning_tokens for choice in self.choices),
                "accepted_prediction_tokens": totals["accepted_from"].get("prediction", 0),
            },
        }


def call_entry(call: ToolCall) -> JsonObject:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def finite(logprob: float) -> float:
    return max(-9999.0, logprob)  # OpenAI's stand-in for minus infinity, which JSON lacks.


def logprob_entry(logprob: Logprob) -> JsonObject:
    def fields(each: Logprob) -> JsonObject:
        return {"token": each.text, "bytes": list(each.bytes), "logprob": finite(each.logprob)}

    return fields(logprob) | {"top_logprobs": [fields(each) for each in logprob.top]}
