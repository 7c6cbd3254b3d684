"""How each family of models writes tool calls and reasoning, and how its chat template gives the family away."""

from dataclasses import dataclass, replace
from typing import Any

from sqs_core.vocabulary import Vocabulary

NAME = "\0name\0"
ARGUMENTS = "\0arguments\0"  # A JSON object.
PARAMETERS = "\0parameters\0"  # The same, as <parameter> tags.

REASONING_MARKERS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel>thought", "<channel|>"),
)


@dataclass(frozen=True)
class CallFormat:
    signs: tuple[str, ...]  # All are in the family's chat template.
    fields: tuple[dict[str, Any], ...]  # What is read as a call, in the terms of a response template.
    call: str  # What is written for one.
    separator: str | None  # None if an answer holds only one call.
    openings: tuple[str, ...]  # Parts of `before` or, without one, of `call`. In free text, each begins a call.
    before: str = ""
    after: str = ""
    has_short_ids: bool = False  # Its template refuses an id that is not 9 letters or digits.


_OBJECT = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'
_NAMED = {"name": "{name}", "arguments": "{content}"}
_TAGGED = {"open": "<tool_call>", "close": "</tool_call>", "content": "json"}

HERMES = CallFormat(
    ("<tool_call>", "arguments"), (_TAGGED,), f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n", ("<tool_call>",)
)
SMOLLM2 = CallFormat(("named SmolLM,",), (_TAGGED,), _OBJECT, ", ", ("<tool_call>",), "<tool_call>[", "]</tool_call>")
QWEN_XML = CallFormat(
    signs=("<tool_call>", "<function=", "<parameter="),
    fields=(
        {
            "open_pattern": r"(?:<tool_call>\s*)?<function=(?P<name>[^>\n]+)>(?=\s*<)",
            "close_pattern": r"</function>\s*</tool_call>",
            "content": "parameter-tags",
            "transform": _NAMED,
        },
    ),
    call=f"<tool_call>\n<function={NAME}>\n{PARAMETERS}</function>\n</tool_call>",
    separator="\n",
    openings=("<tool_call>", f"<function={NAME}>"),
)
LLAMA3 = CallFormat(
    signs=("<|start_header_id|>ipython", "parameters"),
    fields=(
        {"open": "<|python_tag|>", "content": "json"},
        {"open_pattern": r'(?:;\s*)?(?=\{\s*"(?:name|type)")', "content": "json", "leading": True},
    ),
    call=f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}',
    separator=None,
    openings=(f'"name": "{NAME}", "parameters":',),  # Any less would catch an answer that is plain JSON.
)
MISTRAL_LIST = CallFormat(
    signs=("[TOOL_CALLS]",),
    fields=({"open": "[TOOL_CALLS]", "content": "json"},),
    call=_OBJECT,
    separator=", ",
    openings=("[TOOL_CALLS]",),
    before="[TOOL_CALLS][",
    after="]",
    has_short_ids=True,
)
MISTRAL_ARGS = CallFormat(
    signs=("[TOOL_CALLS]", "[ARGS]"),
    fields=(
        {
            "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]",
            "content": "json",
            "transform": _NAMED,
        },
    ),
    call=f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}",
    separator="",
    openings=("[TOOL_CALLS]",),
    has_short_ids=True,
)
_MISTRAL_SPACED = replace(MISTRAL_LIST, signs=("[TOOL_CALLS] [",), before="[TOOL_CALLS] [")
_FORMATS = (QWEN_XML, HERMES, MISTRAL_ARGS, _MISTRAL_SPACED, MISTRAL_LIST, LLAMA3, SMOLLM2)  # The first match wins.


def tool_template(vocabulary: Vocabulary) -> str:
    """The template for a chat with tools."""
    return vocabulary.tool_template or vocabulary.chat_template or ""


def call_format(vocabulary: Vocabulary) -> CallFormat | None:
    template = tool_template(vocabulary)
    if "<arg_key>" in template:  # GLM has the tags of Hermes, with no JSON between them.
        return None
    return next((each for each in _FORMATS if all(sign in template for sign in each.signs)), None)
