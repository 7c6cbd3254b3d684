"""Reads the body of an OpenAI request. What cannot be honoured is refused by name, never ignored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from edge_runtime import defaults
from edge_runtime.text.prompt import Prompt
from sqs_core.errors import InputError

_NUMBER = (int, float)
# Passed on as options of the same name.
_OPTIONS: dict[str, tuple[type, ...]] = {
    "max_tokens": (int,),
    "seed": (int,),
    "top_k": (int,),
    "temperature": _NUMBER,
    "top_p": _NUMBER,
    "min_p": _NUMBER,
    "repetition_penalty": _NUMBER,
    "presence_penalty": _NUMBER,
    "frequency_penalty": _NUMBER,
    "ignore_eos": (bool,),
    "scheme": (str,),
    "stop": (str, list),
    "logit_bias": (dict,),
}
# Accepted only with a value that asks for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "echo": (False,),
    "suffix": ("",),
    "store": (False,),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}
# These say nothing about the answer.
_LABELS = ("model", "user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_MAX_PROMPTS = 32


class FieldError(InputError):
    def __init__(self, name: str, complaint: str) -> None:
        super().__init__(f"{name[:100]} {complaint}")
        self.name = name[:100]


@dataclass(frozen=True)
class Completion:
    prompts: list[Prompt]
    options: dict[str, Any]
    stream: bool
    include_usage: bool


def read(body: object, *, chat: bool) -> Completion:
    if not isinstance(body, dict):
        raise InputError("the body must be a JSON object")
    fields = {name: value for name, value in body.items() if value is not None and name not in _LABELS}
    prompts = [_messages(fields.pop("messages", None))] if chat else _prompts(fields.pop("prompt", None))
    stream = _take(fields, "stream", (bool,)) or False
    include_usage = bool((_take(fields, "stream_options", (dict,)) or {}).get("include_usage"))
    options = {name: _take(fields, name, kinds) for name, kinds in _OPTIONS.items() if name in fields}
    if "max_completion_tokens" in fields:
        options["max_tokens"] = _take(fields, "max_completion_tokens", (int,))
    if "chat_template_kwargs" in fields:
        options["template_options"] = _take(fields, "chat_template_kwargs", (dict,))
    for name, value in fields.items():
        if not any(type(value) is type(neutral) and value == neutral for neutral in _NEUTRAL.get(name, ())):
            raise FieldError(name, "is not supported with this value" if name in _NEUTRAL else "is not supported")
    return Completion(prompts, _converted(options) | {"raw": not chat}, stream, include_usage)


def _take(fields: dict[str, Any], name: str, kinds: tuple[type, ...]) -> Any:
    if name in fields and type(fields[name]) not in kinds:
        raise FieldError(name, f"must be of type {' or '.join(kind.__name__ for kind in kinds)}")
    return fields.pop(name, None)


def _converted(options: dict[str, Any]) -> dict[str, Any]:
    if options.get("scheme", defaults.SCHEME) not in defaults.SCHEMES:  # module:Class would let a caller run code.
        raise FieldError("scheme", f"must be one of {', '.join(defaults.SCHEMES)}")
    if "seed" in options:
        options["seed"] %= 2**64  # OpenAI's seeds are signed.
    if options.get("top_k") == -1:  # vLLM's word for off.
        options["top_k"] = 0
    if "stop" in options:
        stops = [options["stop"]] if isinstance(options["stop"], str) else options["stop"]
        if not all(isinstance(stop, str) for stop in stops):
            raise FieldError("stop", "must be a string or a list of strings")
        options["stop"] = [stop for stop in stops if stop]
    if "logit_bias" in options:
        try:
            options["logit_bias"] = {int(token): float(bias) for token, bias in options["logit_bias"].items()}
        except (TypeError, ValueError, OverflowError):
            raise FieldError("logit_bias", "must map token ids to numbers") from None
    return options


def _prompts(value: object) -> list[Prompt]:
    def is_one(prompt: object) -> bool:
        return isinstance(prompt, str) or (isinstance(prompt, list) and {type(token) for token in prompt} == {int})

    prompts = [value] if is_one(value) else value
    if not isinstance(prompts, list) or not 0 < len(prompts) <= _MAX_PROMPTS or not all(map(is_one, prompts)):
        raise FieldError("prompt", f"must be a string or a list of token ids, or up to {_MAX_PROMPTS} of those")
    return prompts


def _messages(value: object) -> Prompt:
    if not isinstance(value, list) or not value or not all(isinstance(message, dict) for message in value):
        raise FieldError("messages", "must be a list of one or more objects")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(value)]


def _message(message: Mapping[str, Any], name: str) -> dict[str, str]:
    if not isinstance(role := message.get("role"), str) or role not in _ROLES:
        raise FieldError(f"{name}.role", f"must be one of {', '.join(_ROLES)}: tools are not supported")
    for feature in ("tool_calls", "function_call", "audio"):
        if message.get(feature):
            raise FieldError(f"{name}.{feature}", "is not supported")
    if isinstance(content := message.get("content") or "", str):
        return {"role": _ROLES[role], "content": content}
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise FieldError(f"{name}.content", "must be a string or a list of parts")
    for part in content:
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise FieldError(
                f"{name}.content", f"has a part of type {str(part.get('type'))[:40]}: only text is supported"
            )
    return {"role": _ROLES[role], "content": "\n".join(part["text"] for part in content)}
