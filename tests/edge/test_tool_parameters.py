"""Qwen3-Coder's XML calls, whose values are bare text."""

import json
from dataclasses import replace

import pytest

from parts.tool_calls import in_xml, parse, tool
from parts.tool_templates import FAMILIES

XML = FAMILIES["qwen xml"]
STRING = {"type": "string"}
DEFINITIONS = {
    "version": {"enum": ["3.9", "3.10"]},
    "a/b": STRING,
    "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, STRING]},
}


def arguments(body, family=XML, **properties):
    """None if the call comes back as text."""
    answer = parse(family, in_xml(body), tools=[tool({"properties": properties, "$defs": DEFINITIONS})])
    assert answer.text == ("" if answer.calls else in_xml(body))
    return answer.calls[0][1] if answer.calls else None


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/version"}, "3.10", "3.10"),
        ({"allOf": [{"$ref": "#/$defs/version"}]}, "3.9", "3.9"),
        ({"anyOf": [{"$ref": "#/$defs/a~1b"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/$defs/loop"}, "true", "true"),
        ({"const": "1"}, "1", "1"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"enum": ["a"]}, '"a"', "a"),
        ({"type": "string", "minLength": 1}, '"a\\n"', '"a\\n"'),
        ({"type": "string", "pattern": "a"}, '"a"', '"a"'),
        (STRING, " \n{'a': 1}\n", " \n{'a': 1}\n"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"type": ["string", "number"]}, "3.5", 3.5),
        ({}, "1e3", "1e3"),
        ({}, "NaN", "NaN"),
        ({"type": "str"}, "a", "a"),
        ({"type": "number"}, "3.10", 3.1),
        ({"type": "integer"}, " 3 ", 3),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', 'b']", ["a", "b"]),
        ({"type": "array"}, '["a\tb"]', ["a\tb"]),
        ({"type": "object"}, "{'a': (None, true)}", {"a": [None, True]}),
    ],
)
def test_the_schema_decides_a_values_type(schema, text, value):
    assert json.dumps(arguments(f"<parameter=a>\n{text}\n</parameter>\n", a=schema)) == json.dumps({"a": value})


@pytest.mark.parametrize(("kind", "text"), [("array", "a, b"), ("array", "[a]"), ("integer", "2.5"), ("boolean", "1")])
def test_a_value_of_no_allowed_type_makes_no_call(kind, text):
    assert arguments(f"<parameter=a>\n{text}\n</parameter>\n", a={"type": kind}) is None


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n", {"a": "1", "b": "2"}),
        ("<parameter=a>\n1\n<parameter=b>\n2\n</parameter>\n", {"a": "1", "b": "2"}),
        ("<parameter=a>1</parameter><parameter=b></parameter>", {"a": "1", "b": ""}),
        ("<parameter=a>\n<parameter>1</parameter>\n</parameter>\n", {"a": "<parameter>1</parameter>"}),
        ("<parameter=a>\nWrite\n<parameter=c>\n</parameter>\n", {"a": "Write\n<parameter=c>"}),
        ("<parameter=a>\n1\n</parameter>\n<parameter=a>\n2\n</parameter>\n", None),
        ("<parameter=a>\n1\n</parameter>\nb=2\n", None),
        ('<parameter name="a">\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n', None),
        ("<parameter=a>\n1\n</parameter>\n</function>\n<function=note>\n<parameter=b>\n2\n</parameter>\n", None),
    ],
)
def test_a_call_with_slips_in_its_tags_is_whole_or_is_text(body, expected):
    assert arguments(body, a=STRING, b=STRING) == expected


def test_a_response_templates_tags_drop_no_argument():
    field = {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>\w+)>",
        "close": "</tool_call>",
        "content": "xml-inline",
    }
    field["content_args"] = {"tag_pattern": r"<parameter=(?P<key>\w+)>(?P<value>.*?)</parameter>"}
    field["transform"] = {"name": "{name}", "arguments": "{content}"}
    family = replace(
        XML, template="{{ tools }}", changes={"response_template": json.dumps({"fields": {"tool_calls": field}})}
    )
    assert arguments("<parameter=a>1</parameter>", family, a=STRING) == {"a": "1"}
    assert arguments("<parameter=a>1</parameter><parameter=b>2", family) is None
