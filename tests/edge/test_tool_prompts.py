"""Tools, their history and reasoning settings, from a chat to the prompt's tokens."""

import json
import re

import pytest

from parts import tiny
from parts.tool_calls import (
    CALLS,
    IM_END,
    QUESTION,
    QWEN,
    TOOLS,
    encode,
    every_family,
    history,
    parse,
    shown,
    theirs,
    tool,
    written,
)
from parts.tool_templates import FAMILIES, TAGGED, Family
from sqs_core.errors import InputError


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "smollm2"])
def test_tools_and_their_history_give_transformers_prompt(name):
    family = FAMILIES[name]
    expected = theirs(family, history(dump=dict, content=""), tools=TOOLS)
    assert encode(family, history(), tools=TOOLS) == expected
    assert encode(family, history(), tools=TOOLS, tool_choice="none") == theirs(family, history(dump=dict, content=""))


def test_the_template_named_tool_use_serves_only_chats_with_tools():
    family = Family(tiny.TEMPLATE, changes={"tool_template": TAGGED})
    named = {"default": tiny.TEMPLATE, "tool_use": TAGGED}
    assert encode(family, [QUESTION], tools=TOOLS) == theirs(family, [QUESTION], named, tools=TOOLS)
    assert encode(family, [QUESTION]) == theirs(family, [QUESTION], named)
    assert parse(family, written(QWEN)).calls == CALLS


@pytest.mark.parametrize(
    "template",
    [
        tiny.TEMPLATE,
        "",
        "{% for m in messages %}{{ raise_exception('alternate') if (m.role == 'user') != (loop.index % 2 == 1) }}"
        "{{ m.content }}{% endfor %}",
    ],
)
def test_a_template_that_ignores_tools_refuses_them_but_is_shown_their_history(template):
    family = Family(template)
    with pytest.raises(InputError, match="template ignores tools"):
        encode(family, [QUESTION], tools=TOOLS)
    messages = [*history(content="Looking."), {"role": "user", "content": "So?"}]
    text = shown(family, messages, tools=TOOLS, tool_choice="none")
    assert f"Looking.\n{written(QWEN)}" in text and text.count("Sunny") == 2 and "So?" in text
    assert text == shown(family, messages)


def test_smollm2_finds_its_tools_in_the_system_message():
    text = shown(FAMILIES["smollm2"], [{"role": "system", "content": "Be brief."}, *history()], tools=TOOLS)
    system, _, calls, results, _ = text.split("<|im_end|>")
    assert "Be brief." in system and f"<tools>{json.dumps(TOOLS)}</tools>" in system
    listed = json.loads(re.search("<tool_call>(.*)</tool_call>", calls)[1])
    assert [(call["name"], call["arguments"]) for call in listed] == CALLS
    assert results.count("Sunny") == 2


@every_family
def test_a_model_that_may_call_or_answer_is_told_the_schema_of_its_answer(family):
    schema = {"const": "<|im_end|>"}
    told = shown(family, history(), tools=TOOLS, json_schema=schema)
    assert f"only JSON that fits this schema:\n{json.dumps(schema)}" in told and "words" not in told
    assert encode(family, history(), tools=TOOLS, json_schema=schema).count(IM_END) == told.count("<|im_end|>") - 1
    for without in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        assert shown(family, [QUESTION], json_schema=schema, **without) == shown(family, [QUESTION])


@every_family
@pytest.mark.parametrize("arguments", ['{"text": ', "null", "[]", "[1]", "3", '"a"', "", " "])
def test_a_past_call_with_broken_arguments_does_not_end_the_chat(family, arguments):
    text = shown(family, history([("weather", arguments)], dump=str), tools=TOOLS)
    assert "Sunny" in text and text.count("weather") == 2
    if arguments == '{"text": ':
        assert ("text" in text) == ("| items" not in family.template)


@pytest.mark.parametrize("otherwise", ["{{ raise_exception('one system message') }}", ""])
def test_system_messages_are_joined_only_for_a_template_that_takes_one(otherwise):
    template = "{% for m in messages %}{% if m.role != 'user' and m.role != 'assistant' and not loop.first %}"
    family = Family(template + otherwise + "{% else %}[{{ m.role }}: {{ m.content }}]{% endif %}{% endfor %}")
    first, second, late = ({"role": "system", "content": text} for text in "ABC")
    messages = [first, second | {"role": "developer"}, QUESTION, late]
    assert shown(family, messages) == "[system: A\n\nB][user: Hi\n\nC]"
    longer = [*messages, {"role": "assistant", "content": "Yes."}, late, QUESTION]
    assert shown(family, longer) == shown(family, messages) + "[assistant: Yes.][user: C\n\nHi]"
    assert encode(QWEN, messages) == theirs(QWEN, messages)


@pytest.mark.parametrize("depth", [101, 200, 900])
def test_json_that_is_nested_too_deep_is_refused_by_the_limit(depth):
    text = '{"items":' * depth + "{}" + "}" * depth
    deep = json.loads(text)
    cases = [{"tools": [tool(deep)]}, {"json_schema": deep}, {"template_options": deep}]
    chats = [history([("weather", each)], dump=lambda given: given) for each in (deep, text, "[" * 100 * depth)]
    for messages, options in [*(([QUESTION], each) for each in cases), *((each, {}) for each in chats)]:
        with pytest.raises(InputError, match="limit of 100 levels"):
            encode(QWEN, messages, **options)


def test_json_just_within_the_limit_is_shown():
    deep = json.loads('{"items":' * 90 + "{}" + "}" * 90)
    assert shown(QWEN, history([("note", deep)]), tools=[tool(deep)]).count("items") == 180


def test_another_servers_call_ids_suit_mistral():
    messages = json.loads(json.dumps(history()).replace("abcdefgh", "call_0123456789"))
    assert encode(FAMILIES["mistral"], messages) == encode(FAMILIES["mistral"], history())


@every_family
def test_no_control_token_comes_from_a_tool(family):
    controls = {token.id: token.content for token in family.vocabulary.added_tokens}

    def prompt(text):
        tools = [{"type": "function", "function": {"name": "weather", "description": text}}]
        escaped = lambda arguments: json.dumps(arguments).replace("<", "\\u003c")  # noqa: E731
        return encode(family, history([("weather", {text: [text]})], text, escaped), tools=tools)

    hostile = "".join(controls.values())
    tokens = prompt(hostile)
    assert [token for token in tokens if token in controls] == [token for token in prompt("a") if token in controls]
    assert family.words.decode(tokens).replace('\\"', '"').count(hostile) == 4


@pytest.mark.parametrize("content", ["Once ", "Once", ""])
@pytest.mark.parametrize("template", [TAGGED, TAGGED.replace("m.content", "m.content | trim")])
def test_a_last_message_is_continued_as_in_transformers(template, content):
    family = Family(template)
    messages = [QUESTION, {"role": "assistant", "content": content}]
    expected = theirs(family, messages, continue_final_message=True, add_generation_prompt=False)
    assert encode(family, messages, continue_final_message=True) == expected
    closed = {"add_generation_prompt": False}
    assert encode(family, messages, **closed) == theirs(family, messages, **closed)


@pytest.mark.parametrize(
    ("messages", "options", "complaint"),
    [
        ([QUESTION], {"continue_final_message": True, "add_generation_prompt": True}, "exclude each other"),
        (history()[:2], {"continue_final_message": True}, "ends in text"),
        ("Hi", {"raw": True, "tools": TOOLS}, "raw prompt"),
        ([{"role": "assistant", "content": None}], {}, "a content"),
        ([{"role": "assistant", "tool_calls": "weather"}], {}, "list of objects"),
        ([{"role": "assistant", "tool_calls": [{"id": "a"}]}], {}, "with a name"),
    ],
)
def test_a_bad_chat_is_refused(messages, options, complaint):
    with pytest.raises(InputError, match=complaint):
        encode(FAMILIES["smollm2"], messages, **options)


def test_reasoning_effort_reaches_the_template_under_either_name():
    assert encode(QWEN, "Hi", reasoning_effort="high") == theirs(QWEN, [QUESTION], reasoning_effort="high")
    assert encode(QWEN, "Hi", reasoning_effort="none") == theirs(QWEN, [QUESTION], enable_thinking=False)
    assert encode(QWEN, "Hi", reasoning_effort="none", template_options={"enable_thinking": True}) == encode(QWEN, "Hi")
