"""Brings a chat's messages to the form that templates read, and stands in for a template that knows no tools."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from edge_runtime.keywords import JsonMapping
from edge_runtime.text.formats import ARGUMENTS, NAME, SMOLLM2, CallFormat
from edge_runtime.text.sample import TemplateSamples
from edge_runtime.text.scanner import ID_LENGTH
from sqs_core.errors import InputError

SYSTEM_ROLES = ("system", "developer")
MAX_NESTING = 100  # Levels of JSON. llguidance reads 128, and a grammar wraps a schema in a few.
_TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels"

# SmolLM2's template does not read tools. It was trained to find them in the system message, between these tags.
_TOOLS_GUIDE = """You can call functions to answer a question. These are the tools that you have:
<tools>{tools}</tools>

To call them, write a list of calls in exactly this format, with arguments of the right types, and nothing else:
<tool_call>[
{{"name": "function_name", "arguments": {{"parameter": "value"}}}}
]</tool_call>

If no function is needed, or you have been given its result, answer {manner} instead."""
# SmolLM2 has no format for a result. It copies any tag that one comes in, and repeats its call unless told not to.
_PLAIN_RESULT = "The function returned: {}\nDo not call it again. Tell me the answer {}."
_TAGGED_RESULT = "<tool_response>\n{}\n</tool_response>"
# A model that means to answer in words, and may write only JSON or a call, would otherwise call again and again.
_SCHEMA_GUIDE = "Your final answer must be only JSON that fits this schema:\n{}"


def check_nesting(what: str, value: object, depth: int = 1) -> None:
    if isinstance(value, Mapping | list | tuple):
        if depth > MAX_NESTING:
            raise InputError(f"{what} {_TOO_DEEP}")
        for each in value.values() if isinstance(value, Mapping) else value:
            check_nesting(what, each, depth + 1)


def checked(message: object, samples: TemplateSamples) -> dict[str, Any]:
    """A message of OpenAI's API, as transformers' templates take it."""
    if not isinstance(message, Mapping):
        raise InputError("each message needs a role and a content, both strings")
    result = dict(message)
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
            raise InputError("a message's tool_calls must be a list of objects")
        result["tool_calls"] = [_with_parsed_arguments(call, samples) for call in calls]
    else:
        result.pop("tool_calls", None)  # Some templates take the key alone for a call.
    # As in transformers, reasoning that comes under any of its names is given the two that templates read.
    given = [message[key] for key in ("reasoning_content", "thinking", "reasoning") if message.get(key) is not None]
    if given:
        result = {"thinking": given[0], **result, "reasoning_content": given[0]}
    if (calls or given) and message.get("content") is None:
        result["content"] = ""
    if not all(isinstance(result.get(key), str) for key in ("role", "content")):
        raise InputError("each message needs a role and a content, both strings")
    check_nesting("a message", result)
    return result


def _with_parsed_arguments(call: JsonMapping, samples: TemplateSamples) -> JsonMapping:
    """What a model once wrote badly is shown as it was or, if the template takes only an object, left out."""
    if not isinstance(function := call.get("function"), Mapping):
        return call
    given = function.get("arguments")
    try:
        arguments = (json.loads(given.strip() or "{}", strict=False) if isinstance(given, str) else given) or {}
    except RecursionError:
        raise InputError(f"a message {_TOO_DEEP}") from None
    except ValueError:
        arguments = given
    if not isinstance(arguments, Mapping):
        check_nesting("a message", arguments)
        arguments = given if isinstance(given, str) and samples.shows_text_arguments else {}
    return {**call, "function": {**function, "arguments": arguments}}


def with_one_system_message(messages: Sequence[JsonMapping]) -> list[JsonMapping]:
    """Those at the start are joined. A later one stays in its place, or each would cost an agent its whole cache."""
    turns: list[tuple[JsonMapping, list[str]]] = []
    for message in messages:
        is_rule = message["role"] in SYSTEM_ROLES
        previous = turns[-1][0]["role"] if turns else None
        if (is_rule and previous not in (None, "assistant")) or (message["role"] == "user" and previous == ""):
            turns[-1][1].append(message["content"])
        else:  # A rule that follows an answer begins the user's turn. "" marks it as such.
            role = message["role"] if not is_rule else "" if turns else "system"
            turns.append(({**message, "role": role}, [message["content"]]))
    return [{**first, "role": first["role"] or "user", "content": "\n\n".join(texts)} for first, texts in turns]


def with_single_calls(messages: Sequence[JsonMapping]) -> list[JsonMapping]:
    """Calls that were made together become a message each, followed by its result."""
    written: list[JsonMapping] = []
    waiting: list[JsonMapping] = []  # Calls that are not yet written.
    said: JsonMapping = {}  # What goes with the next of them.
    for message in [*messages, {"role": ""}]:
        due = waiting
        if message["role"] == "tool":
            due = ([call for call in waiting if call.get("id") == message.get("tool_call_id")] or waiting)[:1]
        waiting = [call for call in waiting if not any(call is each for each in due)]
        for call in due:
            written.append({**said, "tool_calls": [call]})
            said = {"role": "assistant", "content": ""}
        if "tool_calls" in message:
            said, waiting = message, message["tool_calls"]
        else:
            written.append(message)
    return written[:-1]


def with_words_as_reasoning(message: JsonMapping) -> JsonMapping:
    """For a template that has one place for whatever comes before a call."""
    if not ("tool_calls" in message and message["content"] and message.get("thinking")):
        return message
    thought = f"{message['thinking']}\n\n{message['content']}"
    return {**message, "content": "", "thinking": thought, "reasoning_content": thought}


def with_text_annotations(tool: JsonMapping) -> JsonMapping:
    """For a template that joins a tool's description, and a parameter's default, to its own text."""
    function = {**tool["function"], "description": tool["function"].get("description") or ""}
    if isinstance(properties := (function.get("parameters") or {}).get("properties"), Mapping):
        properties = {
            key: {**each, "default": _dumped(each["default"])}
            if isinstance(each, Mapping)
            and each.keys() & {"enum", "oneOf"}
            and not isinstance(each.get("default", ""), str)
            else each
            for key, each in properties.items()
        }
        function["parameters"] = {**function["parameters"], "properties": properties}
    return {**tool, "function": function}


def with_short_ids(message: JsonMapping) -> JsonMapping:
    """Calls that another server named get ids that Mistral's templates take."""

    def shortened(holder: JsonMapping, key: str) -> JsonMapping:
        if key not in holder or re.fullmatch(f"[A-Za-z0-9]{{{ID_LENGTH}}}", str(holder[key])):
            return holder
        return {**holder, key: hashlib.sha256(ascii(holder[key]).encode()).hexdigest()[:ID_LENGTH]}

    if "tool_calls" in message:
        return {**message, "tool_calls": [shortened(call, "id") for call in message["tool_calls"]]}
    return shortened(message, "tool_call_id")


def with_tools_guide(messages: Sequence[JsonMapping], tools: Sequence[JsonMapping], as_json: bool) -> list[JsonMapping]:
    return _guided(
        messages, _TOOLS_GUIDE.format(tools=_dumped(tools), manner="in JSON" if as_json else "in plain words")
    )


def with_schema_guide(messages: Sequence[JsonMapping], schema: JsonMapping) -> list[JsonMapping]:
    return _guided(messages, _SCHEMA_GUIDE.format(_dumped(schema)))


def _guided(messages: Sequence[JsonMapping], guide: str) -> list[JsonMapping]:
    if messages and messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{guide}"}, *messages[1:]]
    return [{"role": "system", "content": guide}, *messages]


def with_calls_as_text(messages: Sequence[JsonMapping], form: CallFormat, as_json: bool) -> list[JsonMapping]:
    """Calls join the assistant's words, and results become the user's, whose turns in a row are made one."""
    written: list[JsonMapping] = []
    follows_result = False
    manner = "in JSON" if as_json else "in words"
    for message in messages:
        role = "user" if message["role"] == "tool" else message["role"]
        content = message["content"]
        if message["role"] == "tool":
            content = (_PLAIN_RESULT if form is SMOLLM2 else _TAGGED_RESULT).format(content, manner)
        if calls := message.get("tool_calls"):
            listed = (form.separator or "").join(_written(call, form) for call in calls)
            content = "\n".join(filter(None, [content, form.before + listed + form.after]))
        if follows_result and role == "user":
            content = f"{written.pop()['content']}\n{content}"
        follows_result = message["role"] == "tool"
        kept = {key: value for key, value in message.items() if key not in ("tool_calls", "tool_call_id")}
        written.append({**kept, "role": role, "content": content})
    return written


def _written(call: JsonMapping, form: CallFormat) -> str:
    function = call.get("function", call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError("each of a message's tool_calls needs a function with a name")
    named = form.call.replace(NAME, _dumped(function["name"])[1:-1])
    return named.replace(ARGUMENTS, _dumped(function.get("arguments", {})))


def _dumped(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"tools and their calls must be JSON values: {error}") from None
