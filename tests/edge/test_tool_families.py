"""What is special to the calls and reasoning of Gemma 4, gpt-oss, GLM and DeepSeek."""

import json
from dataclasses import replace
from functools import cache

import pytest

from edge_runtime.options import Options
from edge_runtime.text.answer import AnswerFormat
from edge_runtime.text.prompt import PromptEncoder
from parts import tiny
from parts.schemas import BEYOND_GRAMMARS, DIGIT, record
from parts.tool_calls import (
    CALLS,
    QUESTION,
    TOOLS,
    WEATHER,
    answer_tokens,
    history,
    ids,
    joined,
    parse,
    shown,
    stream,
    tool,
)
from parts.tool_templates import DSML, EVERY_FORMAT, HARMONY, THINKING, V31, Family, template
from sqs_core.errors import InputError
from sqs_core.grammar import Grammars, allows

GEMMA = EVERY_FORMAT["gemma"]
TAGGED = ["glm", "glm 4.6", "deepseek", "deepseek 3.2", "deepseek 4.1"]
every_new_format = pytest.mark.parametrize("name", [*TAGGED, "deepseek 3.1", "gemma", "harmony"])
STRICT = [tool(WEATHER, "weather", strict=True)]
STRING = {"type": "string"}
NEXT = "<|end|><|start|>assistant"
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
TO_CLOCK = "<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}<|call|>"


def said(name, calls=CALLS[:1]):
    """With its end token."""
    family = EVERY_FORMAT[name]
    return family.words.decode(answer_tokens(family, calls), skip_special_tokens=False)


def read(name, answer, **options):
    """It must be the same whether or not calls stream, unless a call is malformed."""
    whole = parse(EVERY_FORMAT[name], answer, **options)
    streamed = parse(EVERY_FORMAT[name], answer, stream_calls=True, **options)
    assert streamed == whole if whole.calls else not streamed.calls
    return whole.reasoning, whole.text, whole.calls


def thought(name, text, is_closed=True):
    markers = {"gemma": ("<|channel>thought\n", "<channel|>"), "harmony": (ANALYSIS, NEXT)}
    opening, closing = markers.get(name, ("<think>", "</think>"))
    return opening + text + closing * is_closed


@cache
def grammars(name):
    return Grammars(EVERY_FORMAT[name].words.to_str(), EVERY_FORMAT[name].vocabulary)


def admits(name, answer, prompt="", **options):
    """`answer` has its end token."""
    family = EVERY_FORMAT[name]
    *tokens, end = ids(family, answer)
    mask = grammars(name).compile(family.form.grammar(ids(family, prompt), Options(**options))).mask(tokens)
    return mask is not None and allows(mask, end)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (f"{ANALYSIS}Hm.{NEXT}{FINAL}Yes<|return|>", ("Hm.", "Yes", [])),
        (f"{ANALYSIS}Hm.{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}{TO_CLOCK}", ("Hm.", "Wait.", CALLS[1:])),
        ("<|channel|>analysis to=functions.clock code<|message|>{}<|call|>", ("", "", CALLS[1:])),
        ("<|channel|>commentary to=functions.clock<|channel|>commentary<|message|>{}<|return|>", ("", "", CALLS[1:])),
        ("<|channel|>commentary to=clock<|constrain|>json<|message|>{}<|call|>", ("", "", CALLS[1:])),
        (f"<|channel|>commentary to=assistant{ANALYSIS}Hm.{NEXT}{FINAL}Yes", ("Hm.", "Yes", [])),
        (f"<|channel|>??{NEXT}<|channel|>final <|constrain|>json<|message|>{{}}<|return|>", ("", "{}", [])),
        (f"{ANALYSIS}Hm.{FINAL}Go to=functions.clock now", ("Hm.", "Go to=functions.clock now", [])),
        (f"{ANALYSIS}Hm.{NEXT}<|channel|>fin", ("Hm.", "", [])),
        ("Yes<|return|>", ("", "Yes", [])),
    ],
)
def test_harmonys_channels_never_reach_the_text(answer, expected):
    assert read("harmony", answer) == expected
    if not expected[2]:
        assert read("harmony", answer, tools=()) == expected


@pytest.mark.parametrize(
    "answer", ["<|channel>thought\nHm.<channel|>Yes", "<|channel><|channel>thoughtHm.<channel|>Yes"]
)
def test_gemmas_channel_never_reaches_the_text(answer):
    assert read("gemma", f"{answer}<channel|>", tools=()) == ("Hm.", "Yes", [])
    assert read("gemma", "Yes<|channel>thought\n<channel|>") == ("", "Yes", [])


def test_channels_stream_and_a_raw_prompt_keeps_them():
    pieces = stream(HARMONY, f"{ANALYSIS}abc{NEXT}{FINAL}def", tools=())
    assert [piece.reasoning or piece.text for piece in pieces if piece.reasoning or piece.text] == list("abcdef")
    parser = HARMONY.form.parser([], Options(), is_chat=False)
    assert joined([*map(parser.push, ids(HARMONY, f"{FINAL}Yes")), parser.flush()]).text == f"{FINAL}Yes"


@pytest.mark.parametrize("tools", [TOOLS, ()])
def test_a_call_of_a_tool_that_was_not_offered_is_text_with_a_note(tools):
    call = '<|channel|>analysis to=browser.search<|message|>{"query": "a"}'
    parser = HARMONY.form.parser([], Options(tools=tools, stream_calls=True), is_chat=True)
    assert joined([*map(parser.push, ids(HARMONY, call)), parser.flush()]).text == call
    assert "cannot be read" in parser.note


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        ("glm", "<tool_call>"),
        ("glm 4.6", "<tool_call>"),
        ("glm", "</arg_value>"),
        ("glm 4.6", "</arg_value>"),
        ("gemma", "<|tool_call>"),
        ("gemma", "}"),
        ("deepseek", f"<{DSML}tool_calls>\n"),
        ("deepseek", f"</{DSML}tool_calls>"),
        ("deepseek", f"</{DSML}parameter>"),
        ("deepseek 4.1", f"</{DSML} parameter>"),
        ("deepseek", ' string="true"'),
        ("deepseek 3.1", V31[0]),
        ("deepseek 3.1", V31[4]),
        ("qwen", "</tool_call>"),
        ("qwen xml", "</tool_call>"),
    ],
)
def test_a_call_that_lacks_a_tag_is_still_whole(name, left_out):
    calls = [("weather", {"days": 2, "town": "Oslo"})]
    before, found, after = said(name, calls).rpartition(left_out)
    assert found and read(name, f"Well.\n{before}{after}") == ("", "Well.", calls)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("gemma", 'rich<|"|>', "rich"),
        ("gemma", '<|"|>Z', "Z"),
        ("gemma", "2", "two"),
        ("glm", "days</arg_key>", "days</arg_key></arg_key>"),
        ("glm", "<arg_key>days</arg_key>", ""),
        ("glm", "</tool_call>", "<tool_call>clock</tool_call>"),
        ("deepseek", 'name="days"', "name=days"),
        ("deepseek", f"</{DSML}invoke>", f'<{DSML}invoke name="clock">\n</{DSML}invoke>'),
        ("harmony", "}", ""),
    ],
)
def test_a_call_with_two_readings_is_no_call(name, old, new):
    answer = said(name).replace(old, new)
    assert read(name, answer) == ("", answer.removesuffix("<|im_end|>").removesuffix("<|call|>"), [])


@pytest.mark.parametrize("name", [*TAGGED, "gemma"])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/version"}, "3.10", "3.10"),
        (STRING, "12", "12"),
        ({"type": "number"}, "3.10", 3.1),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "array"}, "['a', 'b\\'']", ["a", "b'"]),
        ({"type": "array"}, '["a\tb"]', ["a\tb"]),
    ],
)
def test_the_schema_decides_the_type_of_a_bare_value(name, schema, text, value):
    tools = [tool({"properties": {"a": schema}, "$defs": {"version": {"enum": ["3.9", "3.10"]}}})]
    answer = said(name, [("note", {"a": 777})]).replace("777", text)
    assert json.dumps(read(name, answer, tools=tools)[2]) == json.dumps([("note", {"a": value})])


def test_a_python_list_with_a_last_comma_streams_as_json():
    answer = said("glm", [("note", {"a": 777})]).replace("777", "[{'b': [1,],},\n]")
    assert read("glm", answer, tools=[tool(record(a={"type": "array"}))])[2] == [("note", {"a": [{"b": [1]}]})]


def test_markers_in_a_result_do_not_hide_that_the_prompt_opens_reasoning():
    prompt = "<result><think>a</think></result>\n\n<think>"
    assert read("deepseek 3.2", "Hm.</think>Yes", prompt=prompt, split_reasoning=True) == ("Hm.", "Yes", [])


def test_deepseeks_word_for_a_type_counts_where_the_schema_allows_both():
    tools = [tool({"properties": {"n": DIGIT}})]
    calls = [("note", {"a": "1", "b": 1, "c": "null", "d": None, "n": 1})]
    assert read("deepseek", said("deepseek", [("note", calls[0][1] | {"n": "1"})]), tools=tools)[2] == calls
    as_json = f'<{DSML}tool_calls><{DSML}invoke name="note">\n{{"n": 1}}\n</{DSML}invoke></{DSML}tool_calls>'
    assert read("deepseek", as_json, tools=tools)[2] == [("note", {"n": 1})]


@every_new_format
def test_a_raw_tab_and_a_stop_string_leave_a_call_whole(name):
    calls = [("weather", {"city": "Z\trich", "days": 2})]
    assert read(name, said(name).replace("ü", "\t"), stops=["rich"]) == ("", "", calls)


@every_new_format
def test_reasoning_keeps_its_rehearsals_and_its_stop_strings(name):
    call = said(name)
    opening = thought(name, "", is_closed=False)
    for prompt, start in ((opening, ""), ("", opening)):
        turn = "<|start|>assistant" if name == "harmony" else ""
        assert read(name, f"{start}Hm.{turn}{call}", prompt=prompt, split_reasoning=True) == ("Hm.", "", CALLS[:1])
    rehearsal = "Stop: " + ('to=functions.weather {"city": "a"}' if name == "harmony" else call[: -len("<|im_end|>")])
    answer = thought(name, rehearsal) + FINAL * (name == "harmony") + "Yes Stop: No"
    assert read(name, answer, split_reasoning=True, stops=["Stop:"]) == (rehearsal, "Yes ", [])


@every_new_format
def test_a_chat_that_an_agent_may_send_is_shown_in_full(name):
    rules = [{"role": "system", "content": "Rule A"}, {"role": "developer", "content": "Rule B"}]
    tools = [*TOOLS, tool({"properties": {"level": {"enum": [1, 2], "default": 1}}})]
    messages = history([("weather", '{"text": '), ("clock", "null"), ("note", "[]")], dump=str, content="Wait.")
    messages[1]["reasoning_content"] = "Hm."
    messages[2:] = [each | {"content": f"Result {each['tool_call_id']}"} for each in reversed(messages[2:])]
    messages += [{"role": "assistant", "content": f"It has {FINAL}"}, QUESTION]
    text = shown(EVERY_FORMAT[name], [*rules, *messages], tools=tools)
    assert all(each in text for each in ("Rule A", "Rule B", "Wait.")) and text.count("Result") == 3
    assert text.count("weather") == text.count("clock") == 2
    if name == "harmony":  # A result is that of the call before it.
        places = [text.rindex(each) for each in ("Hm.", "note", "abcdefgh2", "clock", "abcdefgh1", "weather")]
        assert places == sorted(places)


def test_a_developer_message_reaches_a_template_that_knows_only_system():
    family = Family("{% for m in messages if m.role != 'developer' %}[{{ m.role }}: {{ m.content }}]{% endfor %}")
    rule = {"role": "developer", "content": "A"}
    assert shown(family, [rule, QUESTION, rule]) == "[system: A][user: Hi][system: A]"


@pytest.mark.parametrize("name", ["qwen xml", "gemma"])
@pytest.mark.parametrize("value", [True, False, None])
def test_a_held_constant_may_be_in_pythons_words_as_some_templates_show_it(name, value):
    tools = [tool(record(a={"type": ["boolean", "null"]}), strict=True)]
    call = said(name, [("note", {"a": 777})]).replace("777", repr(value))
    assert admits(name, call, tools=tools) and read(name, call, tools=tools)[2] == [("note", {"a": value})]


def test_gemma_is_given_its_turn_after_words_and_a_call():
    family = replace(GEMMA, template=GEMMA.template + "{{ '<turn|>\\n' if messages[-1].role == 'tool' }}")
    assert shown(family, history(content="Wait."), tools=TOOLS).endswith("<turn|>\n<|turn>model\n")
    assert shown(family, history(), tools=TOOLS, add_generation_prompt=False).endswith("<turn|>\n")


@every_new_format
@pytest.mark.parametrize("options", [{"tools": TOOLS, "tool_choice": "required"}, {"tools": STRICT}])
def test_a_held_call_may_follow_reasoning_and_must_fit(name, options):
    call = said(name)
    wrong = [call.replace("2", "20"), call.replace("city", "town"), said(name, [("weather", {"days": 2})])]
    for before in ["", thought(name, "Hm, 20.")][: 1 if name == "deepseek 3.1" else 2]:
        assert admits(name, before + call, **options)
        assert not any(admits(name, before + each, **options) for each in wrong)
    words = f"{FINAL}Yes<|return|>" if name == "harmony" else "Yes <b><|im_end|>"
    assert admits(name, words, **options) == ("tool_choice" not in options)


def test_space_before_a_call_is_as_each_model_writes_it():
    required = {"tools": TOOLS, "tool_choice": "required"}
    assert admits("glm 4.6", f"\n<think>Hm</think>\n{said('glm 4.6')}", **required)
    assert admits("deepseek", f"\n\n{said('deepseek')}", prompt="</think>", **required)
    assert not admits("deepseek", f"<think></think>{said('deepseek')}", prompt="</think>", **required)


def test_harmonys_answer_is_held_inside_its_final_channel():
    earlier = f"<|start|>assistant{ANALYSIS}Hm.{NEXT}"
    answer = f'{ANALYSIS}Hm.{NEXT}{FINAL}{{"city": "a"}}<|return|>'
    assert admits("harmony", answer, prompt=earlier, json_schema=WEATHER)
    assert not admits("harmony", '{"city": "a"}<|return|>', prompt=earlier, json_schema=WEATHER)
    assert admits("harmony", '{"city": "a"}<|return|>', prompt=earlier + FINAL, json_schema=WEATHER)
    assert read("harmony", answer, json_schema=WEATHER) == ("Hm.", '{"city": "a"}', [])
    strict = [tool(None, "clock", strict=True)]
    assert admits("harmony", f"<|channel|>commentary<|message|>Wait.{NEXT}{TO_CLOCK}", tools=strict)
    assert not admits("harmony", TO_CLOCK.replace("{}", '{"a": 1}'), tools=strict)


TREE = {"type": "object", "properties": {"Z": DIGIT, "kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}


@pytest.mark.parametrize("name", ["gemma", "glm", "deepseek", "deepseek 3.2"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"enum": ["3.10", "", 2, [1]]}, ["3.10", "", 2, [1]], ["3.1", 3]),
        ({"type": "string", "minLength": 1, "maxLength": 3}, ["a\n<", "1"], ["", "four"]),
        ({"type": ["string", "null"]}, ["", "a </b>", None], []),
        ({"anyOf": [DIGIT, {"type": "boolean"}]}, [1, True], [10, "a"]),
        ({"type": "array", "items": STRING, "minItems": 1, "maxItems": 2}, [["a"], ["a", "b"]], [[], [1], ["a"] * 3]),
        ({"type": "array", "prefixItems": [DIGIT, STRING], "items": False}, [[], [1, "a"]], [["a"], [1, "a", 1]]),
        ({"type": "object", "additionalProperties": DIGIT}, [{}, {"a-b": 1, "c": 2}], [{"a": "b"}]),
        ({"$ref": "#/$defs/tree"}, [{}, {"Z": 1}, {"Z": 1, "kids": [{"kids": []}]}], [{"kids": [{"Z": 10}]}]),
        ({}, [{"a": [1.5, None, {"b": "c"}]}, "d"], []),
    ],
)
def test_a_value_is_held_in_each_notation_and_read_back(name, schema, good, bad):
    tools = [tool(record(a=schema) | {"$defs": {"tree": TREE}}, strict=True)]
    for value in [*good, *bad]:
        calls = [("note", {"a": value})]
        assert admits(name, said(name, calls), tools=tools, tool_choice="required") == (value in good), value
        assert value in bad or read(name, said(name, calls), tools=tools)[2] == calls


@pytest.mark.parametrize("name", ["gemma", "glm", "deepseek", "harmony"])
def test_what_no_grammar_can_hold_does_not_stop_a_call(name):
    parameters = record(**{f"a{index}": schema for index, (schema, _, _) in enumerate(BEYOND_GRAMMARS)})
    options = Options(tools=[tool(parameters)], tool_choice="required")
    assert grammars(name).compile(EVERY_FORMAT[name].form.grammar([], options)).mask().any()


def test_a_known_format_comes_before_a_response_template():
    field = {"open_pattern": r"<\|tool_call>call:(?P<name>\w+)", "close": "<tool_call|>", "content": "json"}
    family = replace(GEMMA, changes={"response_template": json.dumps({"fields": {"tool_calls": field}})})
    calls = [("read-file", {"-n": 1})]
    assert parse(family, said("gemma", calls), tools=[tool({}, "read-file")]).calls == calls


def test_a_model_with_an_unknown_format_is_refused_by_name():
    family = Family(
        template('<tool_call><run name="{{ f.name }}">{{ f.arguments | tojson }}</run></tool_call>') + THINKING
    )
    form = AnswerFormat(family.words, family.vocabulary, "acme/odd-7B")
    for use in (form.grammar, lambda *given: form.parser(*given, is_chat=True)):
        with pytest.raises(InputError, match="acme/odd-7B writes tool calls in an unknown format"):
            use([], Options(tools=TOOLS))
        use([], Options(tools=TOOLS, tool_choice="none"))
    plain = Family(tiny.TEMPLATE)
    with pytest.raises(InputError, match="acme/odd-7B's chat template ignores tools"):
        PromptEncoder(plain.words, plain.vocabulary, "acme/odd-7B").encode([QUESTION], Options(tools=TOOLS), 999)
