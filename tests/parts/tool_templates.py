"""A small chat template in each family's format of tool calls, with the tokens that its tokenizer adds."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property

from tokenizers import AddedToken

from parts import tiny
from sqs_core.vocabulary import Vocabulary, added_tokens, fingerprint


@dataclass(frozen=True)
class Family:
    template: str
    special: tuple = ()
    ordinary: tuple = ()  # Added tokens that are not special.
    changes: dict = field(default_factory=dict)

    @cached_property
    def words(self):
        words = tiny.tokenizer([*tiny.SPECIALS, *self.special])
        words.add_tokens([AddedToken(each, normalized=False) for each in self.ordinary])
        return words

    @cached_property
    def vocabulary(self):
        added = added_tokens(self.words)
        made = Vocabulary(self.words.get_vocab_size(), fingerprint(self.words, {each.id for each in added}), added)
        return replace(made, chat_template=self.template, end_tokens=(tiny.END + 2,), **self.changes)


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
            "open_pattern": r"\s*<\|run\|>(?P<name>\w+) with ",
            "close": "<|ran|>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|im_end|>"},
    },
}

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
    "smollm2": Family(SMOLLM2),
    "own": Family(
        template("<|run|>{{ f.name }} with {{ f.arguments | tojson }}<|ran|>"),
        special=("<|run|>", "<|ran|>"),
        changes={"response_template": json.dumps(OWN)},
    ),
}
