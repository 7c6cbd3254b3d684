"""A small chat template in each family's format of tool calls, with the tokens that its tokenizer adds."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property

from tokenizers import AddedToken

from edge_runtime.text.answer import AnswerFormat
from edge_runtime.text.prompt import PromptEncoder
from parts import tiny
from sqs_core.vocabulary import Vocabulary, added_tokens, fingerprint


@dataclass(frozen=True)
class Family:
    template: str
    special: tuple = ()
    ordinary: tuple = ()  # Added tokens that are not special.
    changes: dict = field(default_factory=dict)
    ends: tuple = ("<|im_end|>",)

    @cached_property
    def words(self):
        words = tiny.tokenizer([*tiny.SPECIALS, *self.special])
        words.add_tokens([AddedToken(each, normalized=False) for each in self.ordinary])
        return words

    @cached_property
    def vocabulary(self):
        added = added_tokens(self.words)
        made = Vocabulary(self.words.get_vocab_size(), fingerprint(self.words, {each.id for each in added}), added)
        ends = tuple(map(self.words.token_to_id, self.ends))
        return replace(made, chat_template=self.template, end_tokens=ends, **self.changes)

    @cached_property
    def encoder(self):
        return PromptEncoder(self.words, self.vocabulary)

    @cached_property
    def form(self):
        return AnswerFormat(self.words, self.vocabulary)


def template(call, before="", between="", after="", role="{{ m.role }}"):
    """`call` writes `f`, a call's function."""
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>" + role + "{{ '\\n' + m.content }}"
        "{% if 'tool_calls' in m %}" + before + "{% for c in m.tool_calls %}{% set f = c.function %}" + call
        + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}" + after + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )  # fmt: skip


NEWLINE = "{{ '\\n' }}"
OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
TAGGED = template(f"<tool_call>\n{OBJECT}\n</tool_call>", between=NEWLINE)
THINKING = (
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif reasoning_effort == 'high' %}<think>\n{% endif %}"
)
CHECKS_ID = "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
PARAMETERS = (
    "{% for key, value in f.arguments | items %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}"
)
QWEN_TOKENS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
SMOLLM2 = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are named SmolLM, a test<|im_end|>{% endif %}"
    + tiny.TEMPLATE
)
OWN = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<muse>", "close": "</muse>"},
        "tool_calls": {
            "open_pattern": r"\s*<\|run\|>(?P<name>[\w.-]+) with ",
            "close": "<|ran|>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|im_end|>"},
    },
}

GEMMA_VALUE = (
    "{% macro put(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, each in v | dictsort %}{{ k }}:{{ put(each) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for each in v %}{{ put(each) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
GEMMA = GEMMA_VALUE + template("<|tool_call>call:{{ f.name }}{{ put(f.arguments) }}<tool_call|>")
GEMMA += "{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}"
BARE = "{{ value if value is string else value | tojson }}"
DSML = "\uff5cDSML\uff5c"
V31_NAMES = ("calls begin", "call begin", "sep", "call end", "calls end")
V31 = [f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581") for name in V31_NAMES]


def glm(space):
    pair = f"<arg_key>{{{{ key }}}}</arg_key>{space}<arg_value>{BARE}</arg_value>{space}"
    call = "<tool_call>{{ f.name }}" + space + "{% for key, value in f.arguments | items %}" + pair + "{% endfor %}"
    tokens = (*QWEN_TOKENS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    return Family(template(f"{call}</tool_call>", between=NEWLINE * len(space)) + THINKING, ordinary=tokens)


def dsml(block, space="", is_special=False):
    mark = DSML + space
    pair = (
        f'<{mark}parameter name="{{{{ key }}}}" string="{{{{ (value is string) | tojson }}}}">{BARE}</{mark}parameter>'
    )
    call = (
        f'<{mark}invoke name="{{{{ f.name }}}}">\n{{% for key, value in f.arguments | items %}}{pair}\n{{% endfor %}}'
    )
    text = template(f"{call}</{mark}invoke>\n", f"<{mark}{block}>\n", after=f"</{mark}{block}>") + THINKING
    return Family(text, (DSML,) * is_special, ("<think>", "</think>", *[DSML] * (not is_special)))


# Like gpt-oss's own, it shows one call of a message, and fails on what it cannot join to its text.
HARMONY = Family(
    "<|start|>developer<|message|>{% for t in tools or [] %}{{ '// ' + t.function.description }}{{ t.function.name }}"
    "{% for p in ((t.function.parameters or {}).properties or {}).values() if p.enum and p.default is defined %}"
    "{{ ' default: ' + p.default }}{% endfor %}{% endfor %}"
    "{{ messages[0].content if messages[0].role in ('system', 'developer') }}<|end|>"
    "{% for m in messages %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{{ raise_exception('one or the other') if m.content and m.thinking }}{% if m.content or m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}{{ raise_exception('markers') if '<|channel|>final<|message|>' in m.content }}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% elif m.role in ('user', 'tool') %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
    special=("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"),
    ends=("<|return|>", "<|call|>"),
)

FAMILIES = {
    "qwen": Family(TAGGED + THINKING, ordinary=QWEN_TOKENS),
    "hermes, in plain text": Family(TAGGED + THINKING),
    "qwen xml": Family(
        template("<tool_call>\n<function={{ f.name }}>\n" + PARAMETERS + "</function>\n</tool_call>", between=NEWLINE),
        ordinary=QWEN_TOKENS,
    ),
    "llama": Family(
        template(
            '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
            between="; ",
            role="{{ '<|start_header_id|>ipython' if m.role == 'tool' else m.role }}",
        ),
        special=("<|python_tag|>", "<|start_header_id|>"),
    ),
    "mistral": Family(template(CHECKS_ID + OBJECT, "[TOOL_CALLS][", ", ", "]"), special=("[TOOL_CALLS]",)),
    "mistral args": Family(
        template(CHECKS_ID + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        special=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    "gemma": Family(GEMMA, special=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>")),
    "glm": glm(""),
    "deepseek": dsml("tool_calls"),
    "smollm2": Family(SMOLLM2),
    "own": Family(
        template("<|run|>{{ f.name }} with {{ f.arguments | tojson }}<|ran|>"),
        special=("<|run|>", "<|ran|>"),
        changes={"response_template": json.dumps(OWN)},
    ),
}
# With these, every entry of the table of formats has a template.
VARIANTS = {
    "glm 4.6": glm("\n"),
    "deepseek 3.1": Family(
        template(V31[1] + "{{ f.name }}" + V31[2] + "{{ f.arguments | tojson }}" + V31[3], V31[0], after=V31[4]),
        ordinary=tuple(V31),
    ),
    "deepseek 3.2": dsml("function_calls", is_special=True),
    "deepseek 4.1": dsml("calls", " "),
    "mistral spaced": Family(template(CHECKS_ID + OBJECT, "[TOOL_CALLS] [", ", ", "]"), special=("[TOOL_CALLS]",)),
}
EVERY_FORMAT = {**FAMILIES, **VARIANTS, "harmony": HARMONY}
