"""The options of a request as a caller writes them, for type checkers and editors. None stands for the default."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from sqs_core.method.sparsify import Sparsifier


class Keywords(TypedDict, total=False):
    scheme: str | None
    max_tokens: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    raw: bool | None
    template_options: Mapping[str, Any] | None
    fallback: str | None
    token_timeout: float | None
    prediction: str | None
    cache_scope: str | None

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    json_schema: Mapping[str, Any] | None
    split_reasoning: bool | None
    reasoning_effort: str | None
    logprobs: int | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None

    keep: int | None
    resolution: int | None
    budget: int | None
    alpha: float | None
    eta: float | None
    beta: float | None
    draft_length: int | None
    sparsifier: Sparsifier | None
    trace: Callable[[dict[str, Any]], object] | None
    repeatable: bool | None
