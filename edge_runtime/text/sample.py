"""Learns what a chat template does with tools and system messages, by giving it some."""

from contextlib import suppress
from functools import cached_property

from edge_runtime.keywords import JsonMapping
from edge_runtime.text.sandbox import TaskRefusedError, sandbox
from sqs_core.vocabulary import Vocabulary

SAMPLE_TOOL = "sample_description"
SAMPLE_NAME = "sample_function"
SAMPLE_ARGUMENTS = {"sample_key": "sample_value"}
SAMPLE_RESULT = "sample_result"

_USER = {"role": "user", "content": "Hello."}


class TemplateSamples:
    def __init__(self, template: str, vocabulary: Vocabulary) -> None:
        self.template = template
        self._variables = {**(vocabulary.special_tokens or {}), "add_generation_prompt": True}

    @cached_property
    def exchange(self) -> str:
        """A tool, a call and its result, as far as the template shows them. Some refuse a result, yet show tools."""
        return self._with_tool(_exchange(SAMPLE_ARGUMENTS)) or self._with_tool([_USER])

    @cached_property
    def shows_text_arguments(self) -> bool:
        """A template that shows no call at all is given calls as text."""
        return SAMPLE_NAME not in self.exchange or "sample_text" in self._with_tool(_exchange("sample_text"))

    @cached_property
    def shows_parallel_calls(self) -> bool:
        user, said, result = _exchange(SAMPLE_ARGUMENTS)
        other = {**said["tool_calls"][0], "id": "sample456"}
        both = {**said, "tool_calls": [*said["tool_calls"], other]}
        text = self._with_tool([user, both, result, {**result, "tool_call_id": other["id"]}])
        return text.count("sample_value") > 1 or "sample_value" not in self.exchange

    @cached_property
    def takes_words_and_reasoning_with_a_call(self) -> bool:
        user, said, result = _exchange(SAMPLE_ARGUMENTS)
        return bool(self._with_tool([user, {**said, "content": "Well.", "thinking": "Hm."}, result]))

    @cached_property
    def shows_a_developer_message(self) -> bool:
        messages = [{"role": "developer", "content": "sample_rule"}, _USER]
        return not self.template or "sample_rule" in self._rendered({"messages": messages})

    @cached_property
    def shows_every_system_message(self) -> bool:
        first, second, late = ({"role": "system", "content": f"sample_rule {number}"} for number in range(3))
        messages = [first, second, _USER, {"role": "assistant", "content": "Hi."}, late, _USER]
        return not self.template or self._rendered({"messages": messages}).count("sample_rule") >= 3

    def _with_tool(self, messages: list[JsonMapping]) -> str:
        text = {"type": "string", "description": "Text."}
        parameters = {"type": "object", "properties": {"text": text}, "required": []}
        function = {"name": "offered", "description": SAMPLE_TOOL, "parameters": parameters}
        return self._rendered({"messages": messages, "tools": [{"type": "function", "function": function}]})

    def _rendered(self, variables: JsonMapping) -> str:
        with suppress(TaskRefusedError):
            return str(sandbox.run("render", self.template, {**self._variables, **variables}))
        return ""


def _exchange(arguments: object) -> list[JsonMapping]:
    call = {"id": "sample123", "type": "function", "function": {"name": SAMPLE_NAME, "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": SAMPLE_RESULT}
    return [_USER, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
