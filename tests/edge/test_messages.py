"""Anthropic's Messages API on `sqs-edge serve`, through the anthropic package and its types."""

import json

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from edge_runtime.endpoint.bodies import parse
from edge_runtime.endpoint.dialects.messages import MessagesBody
from parts.agents import BEARER, KEYS, QWEN, anthropic_at, events_of, tool_call
from parts.endpoints import HI
from parts.running import fetch

pytestmark = pytest.mark.filterwarnings("error:Pydantic serializer warnings")

EVENT = TypeAdapter(RawMessageStreamEvent)
ASK = {"model": "m", "max_tokens": 500, "messages": HI}
READ = {"name": "read", "input_schema": {"type": "object", "properties": {"path": {"type": "string"}}}}


def send(target, route="messages", headers=BEARER, **fields):
    return fetch(f"{target.url}/v1/{route}", ASK | fields, headers)


def generation(**fields):
    return parse(json.dumps(ASK | fields).encode(), MessagesBody)[1]


def text(words):
    return {"type": "text", "text": words}


def test_thinking_text_and_calls_are_the_same_blocks_whole_and_streamed(target):
    target.script = f"<think>\nHm\n</think>\n\nOK\n{tool_call('read', path='é')}\n{tool_call('read')}"
    whole = Message.model_validate_json(send(target, tools=[READ]).text, strict=True)
    with anthropic_at(target.url).messages.stream(**ASK, tools=[READ]) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thinking, said, *calls = message.content
        assert (thinking.thinking, said.text, message.stop_reason) == ("Hm", "OK", "tool_use") and thinking.signature
        assert [(call.name, call.input) for call in calls] == [("read", {"path": "é"}), ("read", {})]
        assert message.usage.output_tokens == len(QWEN.words.encode(target.script).ids) + 1
    counted = anthropic_at(target.url).messages.count_tokens(model="m", messages=HI, tools=[READ]).input_tokens
    assert counted == len(QWEN.words.encode(target.prompts[-1]).ids)
    assert (streamed.usage.input_tokens, streamed.usage.cache_read_input_tokens) == (1, counted - 1)

    events = [EVENT.validate_python(each, strict=True) for each in events_of(send(target, tools=[READ], stream=True))]
    outline = [(each.type, getattr(each, "index", None)) for each in events if each.type != "content_block_delta"]
    blocks = [(f"content_block_{edge}", index) for index in range(4) for edge in ("start", "stop")]
    assert outline == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


@pytest.mark.parametrize(
    ("fields", "said", "reason", "sequence"),
    [
        ({}, "abc END de", "end_turn", None),
        ({"stop_sequences": ["de", "END"]}, "abc ", "stop_sequence", "END"),
        ({"max_tokens": 2}, "ab", "max_tokens", None),
    ],
)
def test_each_way_to_stop_has_its_reason(target, fields, said, reason, sequence):
    target.script = "abc END de"
    api = anthropic_at(target.url)
    with api.messages.stream(**ASK | fields) as stream:
        for message in (api.messages.create(**ASK | fields), stream.get_final_message()):
            assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (said, reason, sequence)


def test_a_last_message_of_the_assistants_is_continued_and_a_format_is_held(target):
    class Answer(BaseModel):
        sure: bool

    api = anthropic_at(target.url)
    target.script = " two"
    assert api.messages.create(**ASK | {"messages": [*HI, {"role": "assistant", "content": "One,"}]}).content[0].text
    assert target.prompts[-1].endswith("assistant\nOne,")
    target.script = '{"sure":true}'
    assert api.messages.parse(**ASK, output_format=Answer).parsed_output == Answer(sure=True)


def test_blocks_become_one_chat():
    use = {"type": "tool_use", "id": "a", "name": "read", "input": {"path": "é"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("No"), text("file")], "is_error": True}
    thought = [{"type": "thinking", "thinking": "Hm", "signature": "x"}, {"type": "redacted_thinking", "data": "x"}]
    messages = [
        *HI,
        *HI,
        {"role": "system", "content": "For now.", "clear_at": "next_user_message"},
        {"role": "assistant", "content": [*thought, text("OK"), use]},
        {"role": "user", "content": [result, text("Go on.") | {"cache_control": {"type": "ephemeral"}}]},
        {"role": "system", "content": "Late."},
    ]
    call = {"id": "a", "type": "function", "function": {"name": "read", "arguments": '{"path": "é"}'}}
    system = [text("x-anthropic-billing-header: cch=1;"), text("A"), text("B")]
    assert generation(messages=messages, system=system).prompts[0] == [
        {"role": "system", "content": "A\nB"},
        {"role": "user", "content": "Hi\nHi"},
        {"role": "assistant", "content": "OK", "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "content": "Error: No\nfile", "tool_call_id": "a"},
        {"role": "user", "content": "Go on."},
        {"role": "system", "content": "Late."},
    ]


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"template_options": {"enable_thinking": True}}),
        ({"seed": -1, "top_k": -1, "max_tokens": -1}, {"seed": 2**64 - 1, "top_k": 0, "max_tokens": None}),
        ({"stop_sequences": ["", "END"]}, {"stop": ["END"]}),
        ({"output_config": {"effort": "low"}}, {"reasoning_effort": "low", "template_options": {}}),
        (
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"tool_choice": {"type": "tool", "name": "read"}},
            {"tool_choice": {"type": "function", "function": {"name": "read"}}},
        ),
    ],
)
def test_settings_become_options(fields, options):
    assert options.items() <= generation(**fields).options.items()


def test_a_deferred_tool_is_shown_where_it_is_loaded_and_can_then_be_called(target):
    tools = [READ | {"name": "search"}, READ | {"defer_loading": True}]
    target.script = tool_call("search")
    api = anthropic_at(target.url)
    first = api.messages.create(**ASK, tools=tools)
    assert '"read"' not in (before := target.prompts[-1])
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "read"}]}
    target.script = tool_call("read", path="a")
    messages = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": [found]}]
    assert api.messages.create(**ASK | {"messages": messages}, tools=tools).content[0].name == "read"
    assert target.prompts[-1].startswith(before) and '<function>{"name": "read"' in target.prompts[-1]
    api.messages.create(**ASK, tools=[tools[1], {"type": "tool_search_tool_bm25_20251119", "name": "search"}])
    assert '"read"' in target.prompts[-1]  # Nothing is left that could load it.


def test_either_header_may_hold_the_key(target):
    def status(**headers):
        return send(
            target, "messages/count_tokens", {name.replace("_", "-"): each for name, each in headers.items()}
        ).status

    assert status(x_api_key=KEYS[1]) == status(x_api_key="other", **BEARER) == 200
    assert status(x_api_key=KEYS[1], Authorization="Bearer other") == 200
    assert status() == status(x_api_key="other", Authorization="Bearer other") == 401
    with pytest.raises(anthropic.AuthenticationError, match="key is wrong") as caught:
        anthropic_at(target.url, "other").models.list()
    assert caught.value.body["error"]["type"] == "authentication_error" and caught.value.request_id
    assert [(each.id, each.max_input_tokens) for each in anthropic_at(target.url).models.list()] == [("table", 2**18)]


@pytest.mark.parametrize("route", ["messages", "messages/count_tokens"])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "messages[0].content[0].type cannot be 'image'",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "thinking"}]}]}, "does not suit the role user"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "content[0].tool_use_id is required"),
        ({"messages": [{"role": "user", "content": 7}]}, "messages[0].content must be a valid list"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type cannot be 'bash_20250124'"),
        ({"tools": [{"name": "read"}]}, "tools[0].input_schema is required"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management is not supported"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name is required"),
        ({"container": "a"}, "container is not supported"),
        ({"temperature": -1}, "temperature"),
        ({"scheme": "os:abort"}, "scheme"),
    ],
)
def test_a_refusal_names_its_field_in_that_apis_shape(target, route, fields, words):
    reply = send(target, route, **fields)
    body = json.loads(reply.text)
    assert (reply.status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert words in body["error"]["message"]


def test_the_anthropic_packages_runner_goes_on_without_a_thread(target):
    target.script = "Yes."
    assert anthropic_at(target.url).beta.messages.tool_runner(**ASK, tools=[]).until_done().content[0].text == "Yes."


def test_the_anthropic_packages_runner_does_not_run_a_call_that_was_cut_off(target):
    ran = []

    @anthropic.beta_tool
    def write(path: str, text: str = "") -> str:
        """Write a file."""
        return ran.append(path) or "Done."

    target.script = tool_call("write", path="a", text="x" * 600)
    runner = anthropic_at(target.url).beta.messages.tool_runner(**ASK, tools=[write], stream=True, max_iterations=2)
    assert runner.until_done().stop_reason == "max_tokens" and not ran


def test_a_prompt_that_is_too_long_is_still_counted_and_is_refused_in_the_words_that_agents_know(real):
    long = {"messages": [{"role": "user", "content": "x" * 3000}]}
    count = json.loads(send(real, "messages/count_tokens", **long).text)["input_tokens"]
    refusal = send(real, **long, stream=True)
    assert refusal.status == 400 and f"prompt is too long: {count} tokens > 2047 maximum" in refusal.text
    nearly = {"messages": [{"role": "user", "content": "x" * 2020}], "ignore_eos": True}
    assert json.loads(send(real, **nearly).text)["stop_reason"] == "model_context_window_exceeded"
