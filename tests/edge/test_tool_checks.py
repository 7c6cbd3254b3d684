"""Strict tools and the check of whole schemas, from end to end: in Python, and on both routes of `serve`."""

import json

import openai
import pytest

from edge_runtime import Client, SchemaError
from parts.agents import api_at, error_of
from parts.schemas import DIGIT, record
from parts.tool_calls import QUESTION, tool

TAGS = record(tags={"type": "array", "items": DIGIT, "uniqueItems": True})
COLOUR = record(colour={"const": "red"})


def call(arguments):
    return f'<tool_call>\n{{"name": "note", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


@pytest.mark.parametrize(("strict", "colour"), [(True, "red"), (False, "tan")])
def test_a_strict_tool_is_held_under_auto_by_every_way_in(scripted, strict, colour):
    scripted.script = "Well.\n" + call({"colour": "tan"})
    tools = [tool(COLOUR, strict=strict)]
    with Client(None, scripted.cloud) as client:
        result = client.chat([QUESTION], tools=tools, temperature=0, max_tokens=200)
    api = api_at(scripted.url)
    message = api.chat.completions.create(model="m", messages=[QUESTION], tools=tools, temperature=0).choices[0].message
    flat = [{"type": "function", **tools[0]["function"]}]
    response = api.responses.create(model="m", input="Hi", tools=flat, temperature=0)
    assert result.text == message.content == response.output_text == "Well."
    for made in (result.tool_calls[0], message.tool_calls[0].function, response.output[-1]):
        assert json.loads(made.arguments) == {"colour": colour}


@pytest.mark.parametrize(
    "options",
    [{"json_schema": TAGS}, {"tools": [tool(TAGS, strict=True)]}, {"tools": [tool(TAGS)], "tool_choice": "required"}],
)
def test_what_breaks_the_whole_schema_is_an_error_and_never_a_call(scripted, options):
    write = call if "tools" in options else json.dumps
    with Client(None, scripted.cloud) as client:
        scripted.script = write({"tags": [1, 2]})
        result = client.chat([QUESTION], **options)
        assert json.loads(result.text or result.tool_calls[0].arguments) == {"tags": [1, 2]}
        scripted.script = write({"tags": [1, 1]})
        with pytest.raises(SchemaError, match="properties/tags/uniqueItems"):
            for piece in client.stream("Hi", **options):
                assert not piece.tool_calls and not piece.result


def test_an_answer_that_the_caller_cuts_short_is_not_checked(scripted):
    scripted.script = '{"tags": [1, 1]}'
    with Client(None, scripted.cloud) as client:
        assert client.generate("Hi", json_schema=TAGS, max_tokens=3).finish_reason == "length"
        assert client.generate("Hi", json_schema=TAGS, stop="]").text == '{"tags": [1, 1'


def test_a_strict_call_in_unclosed_reasoning_is_checked(scripted):
    scripted.script = "<think>Hm." + call({"colour": "tan"})
    with Client(None, scripted.cloud) as client, pytest.raises(SchemaError, match="colour"):
        client.generate("Hi", tools=[tool(COLOUR, strict=True)])


@pytest.mark.parametrize("stream", [False, True])
def test_serve_reports_a_broken_schema(scripted, stream):
    scripted.script = '{"tags": [1, 1]}'
    api = api_at(scripted.url)
    form = {"name": "tags", "schema": TAGS}
    chat = {"messages": [QUESTION], "response_format": {"type": "json_schema", "json_schema": form}}
    response = {"input": "Hi", "text": {"format": {"type": "json_schema", **form}}}
    for route, body in ((api.chat.completions, chat), (api.responses, response)):
        with pytest.raises(openai.APIError, match="uniqueItems"):
            list(route.create(model="m", stream=stream, **body))


def test_serve_names_the_limit_on_a_past_calls_nesting(scripted):
    past = {"id": "1", "function": {"name": "note", "arguments": '{"a":' * 200 + "1" + "}" * 200}}
    messages = [QUESTION, {"role": "assistant", "tool_calls": [past]}]
    assert "limit of 100 levels" in error_of(scripted.url, "chat/completions", messages=messages)["message"]
