"""The grammars that force a call or a schema, in each family's format."""

import json
import random
from functools import cache

import jsonschema
import pytest

from edge_runtime.text.answer import AnswerFormat
from parts.tool_calls import (
    CALLS,
    IM_END,
    QWEN,
    TOOLS,
    WEATHER,
    ids,
    parse,
    written,
)
from parts.tool_templates import FAMILIES
from sqs_core.errors import InputError
from sqs_core.method.grammar import Grammars, allowed_ids, allows


@cache
def grammars(name):
    return Grammars(FAMILIES[name].words.to_str(), FAMILIES[name].vocabulary)


def matcher(name, prompt="", **options):
    family = FAMILIES[name]
    return grammars(name).compile(AnswerFormat(family.words, family.vocabulary).grammar(ids(family, prompt), **options))


def admits(name, answer, **options):
    mask = matcher(name, **options).mask(ids(FAMILIES[name], answer))
    return mask is not None and allows(mask, IM_END)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_forced_call_is_in_the_familys_own_format(name):
    family = FAMILIES[name]
    one = written(family, CALLS[:1])
    required = {"tools": TOOLS, "tool_choice": "required"}
    assert admits(name, one, **required)
    assert admits(name, written(family), **required) == (name != "llama")
    assert not admits(name, written(family), **required, parallel_tool_calls=False)
    assert not any(admits(name, text, **required) for text in ("", "Hi", one + "Hi", one.replace("2", "20")))
    clock = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "clock"}}}
    assert admits(name, written(family, CALLS[1:]), **clock) and not admits(name, one, **clock)


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_the_grammar_admits_is_parsed_as_valid_calls(name):
    family = FAMILIES[name]
    endings = ["</think>", "</muse>", "</parameter>", '"']
    rng = random.Random(0)
    for _ in range(10):
        walk = matcher(name, tools=TOOLS, tool_choice="required")
        tokens = []
        while IM_END not in tokens:
            step = ids(family, rng.choice(endings))
            if rng.random() < 0.7 or walk.mask(step) is None:
                step = [rng.choice(allowed_ids(walk.mask()).tolist())]
            tokens += step
            walk.commit(step)
        answer = parse(family, tokens, split_reasoning=True)
        assert answer.calls and not answer.text
        for called, arguments in answer.calls:
            jsonschema.validate(arguments, WEATHER if called == "weather" else {"const": {}})


@pytest.mark.parametrize("name", ["qwen", "hermes, in plain text"])
def test_a_schema_leaves_room_for_thought_and_for_calls(name):
    schema = {"json_schema": WEATHER}
    answer = '{"city": "a"}'
    thought = "Hm.\n</think>\n\n"
    assert admits(name, answer, **schema) and admits(name, f"<think>{thought}{answer}", **schema)
    assert not admits(name, f"<think>{thought}a{thought}{answer}", **schema)
    assert admits(name, thought + answer, prompt="<think>\n", **schema)
    assert not admits(name, answer, prompt="<think>\n", **schema)
    assert not admits(name, f"<think>{thought}{answer}", prompt=f"<think>{thought}", **schema)
    assert not admits("smollm2", f"<think>{thought}{answer}", **schema)
    calls = written(FAMILIES[name])
    assert admits(name, answer, tools=TOOLS, **schema) and admits(name, calls, tools=TOOLS, **schema)
    assert not admits(name, calls, tools=TOOLS, tool_choice="none", **schema)
    assert not admits(name, answer, tools=TOOLS, tool_choice="required", **schema)
    assert AnswerFormat(QWEN.words, QWEN.vocabulary).grammar([], tools=TOOLS) == ""


def test_space_in_json_is_bounded():
    schema = {"json_schema": {"type": "object", "x-guidance": {"whitespace_flexible": True}}}
    assert admits("qwen", json.dumps({"a": [{"b": 1}]}, indent=4), **schema)
    assert not any(admits("qwen", text, **schema) for text in ("{\n\n}", "{" + " " * 50 + "}", "{} ", "[]"))


def test_a_keyword_that_cannot_be_enforced_is_named():
    unique = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}
    with pytest.raises(InputError, match="uniqueItems"):
        matcher("qwen", json_schema=unique)
    for name, parameters in (("qwen", {"properties": {"a": unique}}), ("qwen xml", {"uniqueItems": True})):
        with pytest.raises(InputError, match="uniqueItems"):
            matcher(name, tools=[{"function": {"name": "a", "parameters": parameters}}], tool_choice="required")
    with pytest.raises(InputError, match="list of names"):
        matcher("qwen xml", tools=[{"function": {"name": "a", "parameters": {"required": 1}}}], tool_choice="required")
    with pytest.raises(InputError, match="must be JSON"):
        matcher("qwen", json_schema={"const": float("nan")})


def test_a_users_text_cannot_become_grammar():
    hostile = '"}\nstart: /.*/ // \\ %ignore <[1]> \x7f\u2028'
    assert admits("qwen", json.dumps(hostile[:-2]), json_schema={"const": hostile[:-2], "description": hostile})
    tools = [{"type": "function", "function": {"name": hostile}}]
    call = f'<tool_call>\n{{"name": {json.dumps(hostile, ensure_ascii=False)}, "arguments": {{}}}}\n</tool_call>'
    assert admits("qwen", call, tools=tools, tool_choice="required")
    assert not admits("qwen", "Hi", tools=tools, tool_choice="required")
