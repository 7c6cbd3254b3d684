"""The grammars that force a call or a schema, in each family's format."""

import json
import random
from functools import cache

import jsonschema
import pytest

from edge_runtime.options import Options
from edge_runtime.text.answer import AnswerFormat
from edge_runtime.text.sandbox import sandbox
from parts.schemas import BEYOND_GRAMMARS, DIGIT, SCHEMAS, SHORT, record
from parts.tool_calls import (
    CALLS,
    IM_END,
    QWEN,
    TOOLS,
    WEATHER,
    ids,
    in_xml,
    parse,
    tool,
    written,
)
from parts.tool_templates import DSML, FAMILIES
from sqs_core.errors import InputError
from sqs_core.grammar import Grammars, allowed_ids, allows, only_token

STRICT = [tool(WEATHER, "weather", strict=True), tool(None, "clock", strict=True)]


@cache
def grammars(name):
    return Grammars(FAMILIES[name].words.to_str(), FAMILIES[name].vocabulary)


def matcher(name, prompt="", **options):
    family = FAMILIES[name]
    grammar = family.form.grammar(ids(family, prompt), Options(**options))
    return grammars(name).compile(grammar)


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
    endings = ["</think>", "</muse>", "</parameter>", '"', '<|"|>', "</arg_value>", f"</{DSML}parameter>"]
    rng = random.Random(0)
    for _ in range(10):
        walk = matcher(name, tools=TOOLS, tool_choice="required")
        tokens = []
        while IM_END not in tokens:
            step = ids(family, rng.choice(endings))
            if rng.random() < 0.7 or walk.mask(step) is None:
                step = [rng.choice(allowed_ids(walk.mask()).tolist())]
            tokens += step
            assert len(tokens) < 5000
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
    assert AnswerFormat(QWEN.words, QWEN.vocabulary).grammar([], Options(tools=TOOLS)) == ""


def test_space_in_json_is_bounded():
    schema = {"json_schema": {"type": "object", "x-guidance": {"whitespace_flexible": True}}}
    assert admits("qwen", json.dumps({"a": [{"b": 1}]}, indent=4), **schema)
    assert not any(admits("qwen", text, **schema) for text in ("{\n\n}", "{" + " " * 50 + "}", "{} ", "[]"))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_strict_call_is_held_once_it_opens_and_the_text_round_it_is_free(name):
    family = FAMILIES[name]
    one = written(family, CALLS[:1])
    for text in ("", "Hi", '{"name": "a"} <tool_ <|im_start|>é', one, written(family), f"Well,\n{one}\nDone.{one}"):
        assert admits(name, text, tools=STRICT)
    for wrong in (one.replace("2", "20"), one.replace("city", "town"), one[: one.index("Zü")]):
        assert not any(admits(name, before + wrong, tools=STRICT) for before in ("", "Well, ", f"<|im_start|>{one}"))
    beside = [TOOLS[0], STRICT[1]]
    assert admits(name, one.replace("2", "20").replace("city", "town"), tools=beside)
    assert not admits(name, one.replace("weather", "clock"), tools=beside)


def test_a_strict_call_is_held_however_it_opens():
    bare = written(FAMILIES["qwen xml"], CALLS[:1]).removeprefix("<tool_call>\n")
    typed = '<|python_tag|>{"type": "function", "name":"weather","parameters": {"city": "a", "days": 2}}'
    for name, call in (("qwen xml", bare), ("llama", typed)):
        assert admits(name, call, tools=STRICT) and not admits(name, call.replace("2", "20"), tools=STRICT)


@pytest.mark.parametrize("name", ["qwen", "hermes, in plain text", "qwen xml"])
@pytest.mark.parametrize(("prompt", "opening"), [("<think>\n", ""), ("", "\n<think>")])
def test_reasoning_stays_free_beside_a_strict_tool(name, prompt, opening):
    one = written(FAMILIES[name], CALLS[:1])
    thought = f"{opening}I write <tool_call> tags, as in {one.replace('2', '20')}"
    assert all(admits(name, thought + rest, prompt=prompt, tools=STRICT) for rest in ("", f"</think>So {one}"))
    assert not admits(name, f"{thought}</think>{one.replace('2', '20')}", prompt=prompt, tools=STRICT)


def test_no_grammar_is_made_for_tools_that_are_not_strict_or_not_shown():
    form = AnswerFormat(QWEN.words, QWEN.vocabulary)
    assert not form.grammar([], Options(tools=[tool(WEATHER, strict=False)]))
    assert not form.grammar([], Options(tools=STRICT, tool_choice="none"))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"$ref": "#/$defs/version"}, "3.10", '"3.10"'),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, 'a\n"b"', None),
        ({"type": ["string", "null"], "maxLength": 3}, "null", "four"),
        ({"type": "string", "minLength": 2}, "a\nb", "a"),
        ({"anyOf": [{"const": "auto"}, DIGIT]}, "auto", "10"),
        ({"anyOf": [{"const": "auto"}, DIGIT]}, "7", '"auto"'),
        ({"type": "array", "items": {"$ref": "#/$defs/version"}}, '["3.10"]', "[3.10]"),
        ({"type": "array", "items": {"$ref": "#/properties/b"}}, "[1]", "[10]"),
        ({"type": "string", "format": "date"}, '"2024-02-03"', '"today"'),
    ],
)
def test_an_xml_value_is_held_bare_and_read_back_by_its_schema(schema, good, bad):
    parameters = {"properties": {"a": schema, "b": DIGIT}, "$defs": {"version": {"enum": ["3.9", "3.10"]}}}
    tools = [tool(parameters, strict=True)]
    call, wrong = (in_xml(f"<parameter=a>\n{each}\n</parameter>\n") for each in (good, bad))
    assert admits("qwen xml", call, tools=tools) and (bad is None or not admits("qwen xml", wrong, tools=tools))
    [(_, arguments)] = parse(FAMILIES["qwen xml"], call, tools=tools).calls
    jsonschema.validate(arguments, parameters)


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/$defs/n", "$defs": {"n": record(a=SHORT)}},
        {"allOf": [{"properties": {"a": SHORT}}, {"properties": {"b": SHORT}}], "required": ["a"]},
        {"anyOf": [record(b=DIGIT), record(a=SHORT)]},
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": SHORT},
    ],
)
def test_xml_parameters_need_not_be_a_plain_list(parameters):
    tools = [tool(parameters, strict=True)]
    call = in_xml("<parameter=a>\n12\n</parameter>\n")
    assert admits("qwen xml", call, tools=tools)
    assert parse(FAMILIES["qwen xml"], call, tools=tools).calls == [("note", {"a": "12"})]


@pytest.mark.parametrize(("schema", "good", "bad"), BEYOND_GRAMMARS)
def test_what_a_grammar_cannot_hold_is_left_out_of_it_and_checked_afterwards(schema, good, bad):
    whole = record(pattern=schema, const=DIGIT)  # Names that are keywords too.
    assert admits("qwen", json.dumps({"pattern": good, "const": 1}), json_schema=whole)
    assert not admits("qwen", json.dumps({"pattern": good, "const": 10}), json_schema=whole)
    assert only_token(matcher("qwen xml", tools=[tool(whole)], tool_choice="required").mask()) is not None
    assert sandbox.run("check", whole, {"pattern": good, "const": 1}) == ""
    assert sandbox.run("check", whole, {"pattern": bad, "const": 1}).startswith("#/properties/pattern/")


def test_what_a_grammar_can_hold_stays_in_it():
    assert sandbox.run("relax", *SCHEMAS) == SCHEMAS
    assert sandbox.run("relax", {"minimum": 0, "maximum": 1.7e308}) == [{"minimum": 0}]
    assert sandbox.run("relax", {"const": {"pattern": "(?!a)"}}) == [{"const": {"pattern": "(?!a)"}}]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [({"required": 1}, "array"), ({"$ref": "#/gone"}, "gone"), ({"pattern": "("}, "regex"), ({"type": "str"}, "str")],
)
def test_a_schema_that_is_not_valid_is_refused_with_its_cause(schema, cause):
    with pytest.raises(InputError, match=f"schema cannot be used: .*{cause}"):
        matcher("qwen xml", tools=[tool(schema, strict=True)])


def test_a_reference_to_another_document_is_not_followed(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(InputError, match=r"no \$ref is fetched"):
        matcher("qwen", json_schema={"$ref": (tmp_path / "other.json").as_uri()})


def test_a_pattern_that_backtracks_for_ever_fails_its_check():
    assert sandbox.run("check", {"pattern": "^(?=a)(a|aa)+(?!a)c$"}, "a" * 200) == "#/pattern"


def test_a_users_text_cannot_become_grammar():
    hostile = '"}\nstart: /.*/ // \\ %ignore <[1]> \x7f\u2028'
    assert admits("qwen", json.dumps(hostile[:-2]), json_schema={"const": hostile[:-2], "$comment": hostile})
    tools = [{"type": "function", "function": {"name": hostile}}]
    call = f'<tool_call>\n{{"name": {json.dumps(hostile, ensure_ascii=False)}, "arguments": {{}}}}\n</tool_call>'
    assert admits("qwen", call, tools=tools, tool_choice="required")
    assert not admits("qwen", "Hi", tools=tools, tool_choice="required")
