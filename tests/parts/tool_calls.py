"""Two tools, a chat that calls them, and that chat as each family writes and reads it."""

import json
import re
from types import SimpleNamespace

import pytest
from transformers import PreTrainedTokenizerFast

from edge_runtime.options import Options
from parts import tiny
from parts.tool_templates import FAMILIES

IM_END = tiny.END + 2
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Forecast.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "clock"}},
]
CALLS = [("weather", {"city": "Zürich", "days": 2}), ("clock", {})]
QUESTION = {"role": "user", "content": "Hi"}
QWEN = FAMILIES["qwen"]
every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def tool(parameters, name="note", **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def in_xml(body):
    return f"<tool_call>\n<function=note>\n{body}</function>\n</tool_call>"


def history(calls=CALLS, result="Sunny", dump=json.dumps, content=None):
    made = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": dump(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": result} for call in made]
    return [QUESTION, {"role": "assistant", "content": content, "tool_calls": made}, *results]


def encode(family, messages, **options):
    return family.encoder.encode(messages, Options(**options), 8192)


def shown(family, messages, **options):
    return family.words.decode(encode(family, messages, **options), skip_special_tokens=False)


def theirs(family, messages, template=None, **options):
    judge = PreTrainedTokenizerFast(tokenizer_object=family.words, chat_template=template or family.template)
    return judge.apply_chat_template(messages, **{"add_generation_prompt": True, **options})["input_ids"]


def written(family, calls=CALLS):
    """The calls as the family's own template writes them."""
    return re.search(r"(?s)assistant\n(.*?)<\|im_end\|>", shown(family, history(calls), tools=TOOLS))[1]


def answer_tokens(family, calls):
    """Up to the end token. A marker within an argument is spelled in ordinary tokens."""
    start = len(encode(family, [QUESTION], tools=TOOLS))
    tokens = encode(family, history(calls), tools=TOOLS)[start:]
    return tokens[: next(at for at, token in enumerate(tokens) if token in family.vocabulary.end_tokens) + 1]


def ids(family, text):
    return family.words.encode(text).ids


def spelled(text):
    """In ordinary tokens alone."""
    return tiny.tokenizer([]).encode(text).ids


def joined(deltas):
    calls = [call for delta in deltas for call in delta.tool_calls]
    return SimpleNamespace(
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        calls=[(call.name, json.loads(call.arguments)) for call in calls],
    )


def stream(family, answer, prompt="", stops=(), **options):
    parser = family.form.parser(ids(family, prompt), Options(**{"tools": TOOLS, "stop": stops, **options}), True)
    tokens = ids(family, answer) if isinstance(answer, str) else answer
    ends = family.vocabulary.end_tokens
    return [*(parser.push(token, token in ends) for token in tokens if not parser.stopped), parser.flush()]


def parse(family, answer, **options):
    return joined(stream(family, answer, **options))
