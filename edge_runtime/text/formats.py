"""How each family of models writes tool calls and reasoning, and how its chat template gives the family away."""

from dataclasses import dataclass, replace
from typing import Any

from sqs_core.vocabulary import Vocabulary

NAME = "\0name\0"
ARGUMENTS = "\0arguments\0"  # A JSON object, unless the format has `tags` or a `quote`.
KEY = "\0key\0"
IS_STRING = "\0is_string\0"  # true or false.

REASONING_MARKERS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel>thought", "<channel|>"),
)


@dataclass(frozen=True)
class Tags:
    """Each argument is written as `opening`, `padding`, a value with no quotes, `padding`, `closing` and `after`."""

    opening: str
    closing: str
    pattern: str  # Reads an opening, with the groups `key` and, if it has that, `string`.
    markup: str  # A pattern. A value with a match is quoting a call, or has run on into the next part of this one.
    padding: str = ""
    after: str = "\n"


@dataclass(frozen=True)
class Channels:
    """A family's own markers round reasoning and text. No client knows them, so a chat's text never has them."""

    reasoning: dict[str, Any]  # In the terms of a response template.
    frames: str  # A pattern for the other markers.
    thought: tuple[str, str]  # What is written round reasoning.
    # Where each part of an answer is a message: the headers of words before a call and of the last words, and what
    # leads from one message to the next.
    preamble: str = ""
    final: str = ""
    next_message: str = ""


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
    needs_text_annotations: bool = False  # Its template fails on a tool with no description, or a default of 1.
    spellings: tuple[str, ...] = ()  # Other ways to write `call`.
    lead: str = ""  # Space with which the model may begin.
    tags: Tags | None = None
    quote: str = ""  # It stands round each string, which has no escapes. Keys are bare, and sorted.
    channels: Channels | None = None
    turn: tuple[str, str] | None = None  # An end of turn, and the start of the next, which its template may leave out.


_OBJECT = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'
_NAMED = {"name": "{name}", "arguments": "{content}"}
_TAGGED = {"open": "<tool_call>", "close": "</tool_call>", "content": "json"}

HERMES = CallFormat(
    ("<tool_call>", "arguments"), (_TAGGED,), f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n", ("<tool_call>",)
)
SMOLLM2 = CallFormat(("named SmolLM,",), (_TAGGED,), _OBJECT, ", ", ("<tool_call>",), "<tool_call>[", "]</tool_call>")
_QWEN_TAGS = Tags(
    opening=f"<parameter={KEY}>",
    closing="</parameter>",
    pattern=r"<parameter=(?P<key>[^>\n]{1,256})>",
    markup="<parameter=|</?function[=>]",
    padding="\n",
)
QWEN_XML = CallFormat(
    signs=("<tool_call>", "<function=", "<parameter="),
    fields=(
        {
            "open_pattern": r"(?:<tool_call>\s*)?<function=(?P<name>[^>\n]+)>(?=\s*<)",
            "close_pattern": r"</function>\s*</tool_call>",
            "content": _QWEN_TAGS,
            "transform": _NAMED,
        },
    ),
    call=f"<tool_call>\n<function={NAME}>\n{ARGUMENTS}</function>\n</tool_call>",
    separator="\n",
    openings=("<tool_call>", f"<function={NAME}>"),
    tags=_QWEN_TAGS,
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
_GEMMA_QUOTE = '<|"|>'
GEMMA4 = CallFormat(
    signs=("<|tool_call>call:", _GEMMA_QUOTE),
    fields=(
        {
            "open_pattern": r"(?:<\|tool_call>\s*)?call:(?P<name>[\w.:/-]{1,256})(?=\{)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [[_GEMMA_QUOTE, _GEMMA_QUOTE]]},
            "transform": _NAMED,
        },
    ),
    call=f"<|tool_call>call:{NAME}{ARGUMENTS}<tool_call|>",
    separator="",
    openings=("<|tool_call>",),
    quote=_GEMMA_QUOTE,
    channels=Channels(
        reasoning={"open": "<|channel>thought", "close": "<channel|>"},
        frames=r"<\|channel>|<channel\|>",
        thought=("<|channel>thought", "<channel|>"),
    ),
    turn=("<turn|>\n", "<|turn>model\n"),
)

# gpt-oss names a call's recipient before or after its channel, and at times garbles the rest of a header.
_HEADER_START = r"(?:<\|start\|>|<\|channel\|>)"
_HEADER = r"(?:(?!<\|(?:message|end|call|return)\|>)[^\n]){0,200}"
HARMONY = CallFormat(
    signs=("<|start|>assistant", "<|channel|>", "<|message|>", "<|call|>"),
    fields=(
        {
            "open_pattern": rf"(?:{_HEADER_START}{_HEADER} to=(?!assistant\b)(?:functions\.)?| to=functions\.)"
            rf"(?P<name>[^\s<]++){_HEADER}<\|message\|>",
            "close": ["<|call|>", "<|end|>", "<|return|>"],
            "content": "json",
            "transform": _NAMED,
        },
    ),
    call=f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    spellings=(
        f"<|channel|>analysis to=functions.{NAME} <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
        f" to=functions.{NAME}<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>",
    ),
    separator=None,
    openings=(),
    needs_text_annotations=True,
    channels=Channels(
        reasoning={
            "open_pattern": rf"(?:{_HEADER_START}{_HEADER})?<\|channel\|>analysis[^<\n]{{0,200}}<\|message\|>",
            "close_pattern": rf"<\|end\|>|(?={_HEADER_START})",
        },
        frames=rf"{_HEADER_START}{_HEADER}(?:<\|message\|>|<\|end\|>|\Z)|<\|end\|>|<\|constrain\|>",
        thought=("<|channel|>analysis<|message|>", "<|end|>"),
        preamble="<|channel|>commentary<|message|>",
        final="<|channel|>final<|message|>",
        next_message="<|start|>assistant",
    ),
)


def _glm(sign: str, space: str) -> CallFormat:
    tags = Tags(
        opening=f"<arg_key>{KEY}</arg_key>{space}<arg_value>",
        closing="</arg_value>",
        pattern=r"<arg_key>(?P<key>[^<\n]{1,256})</arg_key>\s{0,16}<arg_value>",
        markup="<arg_key>|<arg_value>|<tool_call>",
        after=space,
    )
    named = r"<tool_call>\s*(?P<name>[^\s<]{1,256})(?=\s*<)|(?P<name>[A-Za-z0-9_-]{1,64})(?=\n?<arg_key>)"
    field = {"open_pattern": named, "close": "</tool_call>", "content": tags, "transform": _NAMED}
    call = f"<tool_call>{NAME}{space}{ARGUMENTS}</tool_call>"
    return CallFormat(("<tool_call>", sign), (field,), call, space, ("<tool_call>",), lead=space, tags=tags)


_DSML = "\uff5cDSML\uff5c"  # A token, though the tags round it are ordinary text.


def _dsml(block: str, space: str = "") -> CallFormat:
    mark = _DSML + space
    tags = Tags(
        opening=f'<{mark}parameter name="{KEY}" string="{IS_STRING}">',
        closing=f"</{mark}parameter>",
        pattern=rf'<{mark}parameter name="(?P<key>[^"\n]{{1,256}})"(?: string="(?P<string>true|false)")?>',
        markup=f"<{_DSML}",
    )
    opening = f"<{mark}{block}>"
    closing = f"</{mark}{block}>"
    named = rf'(?:{opening}\s*)?<{mark}invoke name="(?P<name>[^"\n]{{1,256}})">'
    field = {"close_pattern": rf"</{mark}invoke>\s*(?:{closing}|(?=<{mark}invoke))", "transform": _NAMED}
    fields = (
        {**field, "open_pattern": rf"{named}(?=\s*<)", "content": tags},
        {**field, "open_pattern": rf"{named}(?=\s*\{{)", "content": "json"},
    )
    call = f'<{mark}invoke name="{NAME}">\n{ARGUMENTS}</{mark}invoke>\n'
    signs = (_DSML, f"{space}{block}>")
    return CallFormat(signs, fields, call, "", (opening,), f"{opening}\n", closing, lead="\n\n", tags=tags)


def _deepseek_json() -> CallFormat:
    names = ("calls begin", "call begin", "sep", "call end", "calls end")
    first, begin, separator, end, last = (f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581") for name in names)
    field = {
        "open_pattern": rf"(?:{first}\s*)?{begin}(?P<name>[^\s<]{{1,256}}){separator}",
        "close_pattern": rf"{end}\s*(?:{last}|(?={begin}))",
        "content": "json",
        "transform": _NAMED,
    }
    call = f"{begin}{NAME}{separator}{ARGUMENTS}{end}"
    return CallFormat((first, separator), (field,), call, "", (first,), first, last)


FORMATS = (  # The first whose signs are all in the template counts.
    GEMMA4,
    HARMONY,
    _dsml("function_calls"),  # DeepSeek V3.2
    _dsml("calls", " "),  # V4.1
    _dsml("tool_calls"),  # V4
    _deepseek_json(),  # V3.1
    _glm("</arg_key><arg_value>", ""),  # GLM-4.7 and later
    _glm("<arg_key>", "\n"),  # GLM-4.5 and 4.6
    QWEN_XML,
    HERMES,
    MISTRAL_ARGS,
    _MISTRAL_SPACED,
    MISTRAL_LIST,
    LLAMA3,
    SMOLLM2,
)


def tool_template(vocabulary: Vocabulary) -> str:
    """The template for a chat with tools."""
    return vocabulary.tool_template or vocabulary.chat_template or ""


def call_format(vocabulary: Vocabulary) -> CallFormat | None:
    template = tool_template(vocabulary)
    return next((each for each in FORMATS if all(sign in template for sign in each.signs)), None)
