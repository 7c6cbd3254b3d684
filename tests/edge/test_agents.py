"""What agents ask of `sqs-edge serve`, by the openai client, which checks every reply and event against its types."""

import json
import re
from typing import Literal

import openai
import pytest
from click.testing import CliRunner
from pydantic import BaseModel

from edge_runtime import Client, InputError
from edge_runtime.cli import generate
from edge_runtime.endpoint.bodies import parse
from edge_runtime.endpoint.dialects.responses import ResponsesBody
from parts import tiny
from parts.agents import QWEN, api_at, error_of, post
from parts.endpoints import HI, endpoint_on_a_thread
from parts.endpoints import post as post_chat
from parts.running import run, succeeded


class Weather(BaseModel):
    city: Literal["Oslo", "Lima"]
    sunny: bool


SCHEMA = {**Weather.model_json_schema(), "additionalProperties": False}
FUNCTION = {"name": "report", "parameters": SCHEMA}
CHAT_TOOL = {"type": "function", "function": FUNCTION}
TOOL = {"type": "function", **FUNCTION}


def call_text(city):
    return f'<tool_call>\n{{"name": "report", "arguments": {{"city": "{city}", "sunny": true}}}}\n</tool_call>'


@pytest.mark.parametrize("stream", [False, True])
def test_both_apis_parse_into_a_pydantic_model(real, stream):
    api = api_at(real.url)
    chat = {"model": "m", "messages": HI, "response_format": Weather, "seed": 1}
    ask = {"model": "m", "input": "Hi", "text_format": Weather, "extra_body": {"seed": 1}}
    chat["reasoning_effort"] = "none"
    ask["reasoning"] = {"effort": "none"}
    if stream:
        with api.chat.completions.stream(**chat) as chunks, api.responses.stream(**ask) as events:
            completion = chunks.get_final_completion()
            response = events.get_final_response()
    else:
        completion = api.chat.completions.parse(**chat)
        response = api.responses.parse(**ask)
    assert (
        isinstance(response.output_parsed, Weather) and completion.choices[0].message.parsed == response.output_parsed
    )
    assert response.output_text == completion.choices[0].message.content


@pytest.mark.parametrize("stream", [False, True])
def test_a_forced_call_and_its_result_in_both_apis(real, stream):
    api = api_at(real.url)

    def chat(messages, **more):
        body = {"model": "m", "messages": messages, "tools": [CHAT_TOOL], "reasoning_effort": "none", "seed": 2, **more}
        post(real.url, "chat/completions", stream=stream, **body)
        if not stream:
            return api.chat.completions.create(**body)
        strict = [{"type": "function", "function": FUNCTION | {"strict": True}}]
        with api.chat.completions.stream(**body | {"tools": strict}) as chunks:
            return chunks.get_final_completion()

    def respond(items, **more):
        body = {"model": "m", "tools": [TOOL], "reasoning": {"effort": "none"}, **more}
        sent = [item if isinstance(item, dict) else item.to_dict() for item in items]
        post(real.url, "responses", stream=stream, input=sent, seed=2, **body)
        if not stream:
            return api.responses.create(input=items, extra_body={"seed": 2}, **body)
        with api.responses.stream(input=items, extra_body={"seed": 2}, **body) as events:
            return events.get_final_response()

    choice = chat(HI, tool_choice={"type": "function", "function": {"name": "report"}}).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "report")
    Weather.model_validate_json(call.function.arguments)
    history = [*HI, choice.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "Noted."}]
    answer = chat(
        history,
        response_format={"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA}},
        tool_choice="none",
    )
    Weather.model_validate_json(answer.choices[0].message.content)

    (item,) = respond(HI, tool_choice={"type": "function", "name": "report"}).output
    assert (item.type, item.name, item.status) == ("function_call", "report", "completed")
    Weather.model_validate_json(item.arguments)
    result = {"type": "function_call_output", "call_id": item.call_id, "output": "Noted."}
    form = {"type": "json_schema", "name": "w", "schema": SCHEMA}
    Weather.model_validate_json(respond([*HI, item, result], text={"format": form}, tool_choice="none").output_text)


def test_logprobs_are_the_targets_in_all_three_shapes(real):
    fixed = {"seed": 4, "ignore_eos": True, "temperature": 1.5}
    with Client("", real.cloud) as client:
        expected = client.chat(HI, max_tokens=8, logprobs=2, **fixed)
        raw = client.generate("Hi", raw=True, max_tokens=8, **fixed)
    body = {"messages": HI, "max_tokens": 8, "logprobs": True, "top_logprobs": 2, **fixed}
    whole = post(real.url, "chat/completions", **body).choices[0].logprobs.content
    assert [bytes(each.bytes) for each in whole] == [bytes(each.bytes) for each in expected.logprobs]
    assert [each.logprob for each in whole] == pytest.approx([each.logprob for each in expected.logprobs], abs=1e-3)
    assert [len(each.top_logprobs) for each in whole] == [2] * 8
    chunks = [chunk.choices[0] for chunk in post(real.url, "chat/completions", stream=True, **body)]
    assert [each.bytes for chunk in chunks[:-1] for each in chunk.logprobs.content] == [each.bytes for each in whole]
    events = post(real.url, "responses", input="Hi", max_output_tokens=8, top_logprobs=2, stream=True, **fixed)
    assert (events[-1].type, events[-1].response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    assert [each.bytes for each in events[-1].response.output[0].content[0].logprobs] == [each.bytes for each in whole]

    legacy = api_at(real.url).completions.create(model="m", prompt="Hi", max_tokens=8, logprobs=1, extra_body=fixed)
    logprobs = legacy.choices[0].logprobs
    prompt = QWEN.words.encode("Hi").ids
    logits = tiny.torch.tensor(tiny.reference_logits(real.source, prompt + raw.token_ids))[len(prompt) - 1 : -1]
    rows = logits.log_softmax(-1)
    assert logprobs.token_logprobs == pytest.approx(rows[range(8), raw.token_ids].tolist(), abs=1e-3)
    assert [max(top.values()) for top in logprobs.top_logprobs] == pytest.approx(rows.amax(-1).tolist(), abs=1e-3)


def test_legacy_logprobs_spell_parts_of_characters_and_give_offsets(scripted):
    scripted.script = "aé the"
    create = api_at(scripted.url).completions.create
    logprobs = create(model="m", prompt="x", logprobs=0).choices[0].logprobs
    assert logprobs.tokens == ["a", r"bytes:\xc3", r"bytes:\xa9", " the", "<|im_end|>"]
    chunks = [chunk.choices[0] for chunk in create(model="m", prompt="x", logprobs=0, stream=True)]
    assert logprobs.text_offset == [chunk.logprobs.text_offset[0] for chunk in chunks[:-1]] == [0, 1, 1, 2, 6]


def test_each_of_n_choices_has_a_seed_of_its_own(real):
    def texts(seed, n):
        reply = post(real.url, "chat/completions", **body, seed=seed, n=n)
        assert [choice.index for choice in reply.choices] == list(range(n))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (reply.sqs["prompt_tokens"], 8 * n)
        return [choice.message.content for choice in reply.choices]

    body = {"messages": HI, "max_tokens": 8, "ignore_eos": True, "temperature": 2}
    three = texts(1, 3)
    assert texts(1, 1) == three[:1] and len({*three, *texts(2, 3)}) == 6
    choices = [chunk.choices[0] for chunk in post(real.url, "chat/completions", **body, seed=1, n=3, stream=True)]
    assert ["".join(each.delta.content for each in choices if each.index == n) for n in range(3)] == three
    assert [each.index for each in choices if each.delta.role] == [0, 1, 2]
    assert [each.index for each in choices if each.finish_reason] == [0, 1, 2]


def test_echo_and_a_continued_message(scripted):
    scripted.script = "One, two"
    api = api_at(scripted.url)
    prompts = [QWEN.words.encode("a").ids, QWEN.words.encode("b").ids]
    reply = api.completions.create(model="m", prompt=prompts, echo=True, n=2)
    assert [choice.text for choice in reply.choices] == ["aOne, two"] * 2 + ["bOne, two"] * 2
    chunks = api.completions.create(model="m", prompt="a", echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "aOne, two"
    begun = [*HI, {"role": "assistant", "content": "One,"}]
    body = {"messages": begun, "continue_final_message": True, "add_generation_prompt": False}
    assert post(scripted.url, "chat/completions", **body).choices[0].message.content == " two"
    assert post(scripted.url, "chat/completions", **body, echo=True).choices[0].message.content == "One, two"


def test_a_prediction_is_counted_in_the_usage(real):
    body = {"messages": HI, "max_tokens": 40, "ignore_eos": True, "seed": 5, "temperature": 5, "scheme": "auto"}
    body["logit_bias"] = dict.fromkeys(QWEN.words.encode("abcdfgijklmnopqrsuvwxyz").ids, 100)
    with Client("", real.cloud) as client:
        text = client.chat(HI, **{name: value for name, value in body.items() if name != "messages"}).text
    reply = post(real.url, "chat/completions", **body, prediction={"type": "content", "content": text})
    assert reply.choices[0].message.content == text
    assert reply.usage.completion_tokens_details.accepted_prediction_tokens > 0


def test_reasoning_is_split_out_only_on_request(scripted):
    scripted.script = "<think>\nHm.\n</think>\n\nYes."
    plain = post(scripted.url, "chat/completions", messages=HI).choices[0].message
    assert plain.to_dict() == {"role": "assistant", "content": scripted.script}
    split = post(scripted.url, "chat/completions", messages=HI, split_reasoning=True)
    assert (split.choices[0].message.reasoning_content, split.choices[0].message.content) == ("Hm.", "Yes.")
    assert 0 < split.usage.completion_tokens_details.reasoning_tokens < split.usage.completion_tokens
    chunks = post(scripted.url, "chat/completions", messages=HI, split_reasoning=True, stream=True)
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    assert ["".join(each.get(key, "") for each in deltas) for key in ("reasoning_content", "content")] == [
        "Hm.",
        "Yes.",
    ]
    done = run("sqs-edge", "generate", "Hi", "--cloud", scripted.cloud, "--split-reasoning")
    assert (succeeded(done), done.err.splitlines()[0]) == ("Yes.\n", "Hm.")


def test_calls_that_the_model_chooses_are_numbered_and_can_be_held_to_one(scripted):
    scripted.script = f"Wait.\n{call_text('Oslo')}\n{call_text('Lima')}"
    body = {"messages": HI, "tools": [CHAT_TOOL]}
    choices = [chunk.choices[0] for chunk in post(scripted.url, "chat/completions", **body, stream=True)]
    calls = [call for each in choices for call in each.delta.tool_calls or ()]
    texts = ["".join(call.function.arguments for call in calls if call.index == index) for index in (0, 1)]
    assert [json.loads(text)["city"] for text in texts] == ["Oslo", "Lima"]
    assert ("".join(each.delta.content for each in choices), choices[-1].finish_reason) == ("Wait.", "tool_calls")
    assert (
        len(post(scripted.url, "chat/completions", **body, parallel_tool_calls=False).choices[0].message.tool_calls)
        == 1
    )
    assert not post(scripted.url, "chat/completions", **body, tool_choice="none").choices[0].message.tool_calls


def test_a_responses_events_build_its_items_which_come_back_as_one_turn(scripted):
    scripted.script = f"<think>\nHm\n</think>\n\nOK\n{call_text('Oslo')}\n{call_text('Lima')}"
    events = post(scripted.url, "responses", input="Hi", tools=[TOOL], stream=True, stream_calls=False)

    def part(kind):
        deltas = [f"{kind}.delta"] * 2
        return [
            "output_item.added",
            "content_part.added",
            *deltas,
            f"{kind}.done",
            "content_part.done",
            "output_item.done",
        ]

    call = ["output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"]
    kinds = ["created", "in_progress", *part("reasoning_text"), *part("output_text"), *call, *call, "completed"]
    assert [event.type.removeprefix("response.") for event in events] == kinds
    output = events[-1].response.output
    assert [(event.output_index, event.item) for event in events if event.type.endswith("item.done")] == [
        *enumerate(output)
    ]
    assert (output[0].content[0].text, output[1].content[0].text) == ("Hm", "OK")

    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "Noted."} for item in output[2:]]
    fields = {"input": [*HI, *(item.to_dict() for item in output), *results], "instructions": "Be brief."}
    _, generation, _ = parse(json.dumps(fields).encode(), ResponsesBody)
    calls = [
        {"id": item.call_id, "type": "function", "function": {"name": "report", "arguments": item.arguments}}
        for item in output[2:]
    ]
    turn = {"role": "assistant", "content": "OK", "reasoning_content": "Hm", "tool_calls": calls}
    told = [{"role": "tool", "content": "Noted.", "tool_call_id": call["id"]} for call in calls]
    assert generation.prompts == [[{"role": "system", "content": "Be brief."}, *HI, turn, *told]]
    scripted.script = ""
    assert [item.content[0].text for item in post(scripted.url, "responses", **fields, tools=[TOOL]).output] == [""]
    assert call_text("Lima") in scripted.prompt and scripted.prompt.count("tool\nNoted.") == 2


def test_the_default_settings_of_the_agents_sdk_reach_the_template(scripted):
    scripted.script = "Yes."
    settings = {"reasoning": {"effort": "none"}, "text": {"verbosity": "low"}, "include": []}
    assert post(scripted.url, "responses", input="Hi", **settings).text.verbosity == "low"
    assert scripted.prompt.startswith("(low)")
    post(scripted.url, "chat/completions", messages=HI, verbosity="high")
    assert scripted.prompt.startswith("(high)")


def test_a_response_that_fails_midway_says_so(scripted, monkeypatch):
    def row(tokens):
        if QWEN.words.decode(list(tokens)).endswith("ab"):
            raise RuntimeError("planted")
        return scripted.row(tokens)

    scripted.script = "abc"
    monkeypatch.setattr(scripted, "_table", row)
    *_, error, failed = post(scripted.url, "responses", input="Hi", stream=True)
    assert (error.type, failed.type, failed.response.output_text) == ("error", "response.failed", "ab")
    with pytest.raises(openai.APIError, match="a pass failed"):
        list(api_at(scripted.url).responses.create(model="m", input="Hi", stream=True))


@pytest.mark.parametrize(
    ("route", "body", "param", "code"),
    [
        ("responses", {"conversation": "conv_1"}, "conversation", "unsupported_parameter"),
        ("responses", {"background": True}, "background", "unsupported_value"),
        ("responses", {"truncation": "auto"}, "truncation", "unsupported_value"),
        ("responses", {"input": [{"type": "compaction", "id": "a"}]}, "input[0].type", "unsupported_value"),
        ("responses", {"input": [{"role": "user"}]}, "input[0].content", "missing_required_parameter"),
        (
            "responses",
            {"input": [{"type": "reasoning", "encrypted_content": "a"}]},
            "input[0].encrypted_content",
            "invalid_value",
        ),
        ("responses", {"tools": [{"type": "file_search"}]}, "tools[0].type", "unsupported_value"),
        ("responses", {"text": {"verbosity": "terse"}}, "text.verbosity", "invalid_value"),
        ("responses", {"max_output_tokens": 0}, "max_output_tokens", "invalid_value"),
        ("responses", {"input": "x" * 3000, "stream": True}, None, "context_length_exceeded"),
        ("chat/completions", {"tools": [{"type": "custom"}]}, "tools[0].type", "invalid_value"),
        ("chat/completions", {"tool_choice": {"type": "allowed_tools"}}, "tool_choice", "invalid_value"),
        ("chat/completions", {"messages": [HI[0] | {"prefix": True}]}, "messages[0].prefix", "unsupported_parameter"),
        ("chat/completions", {"temperature": "hot"}, "temperature", "invalid_type"),
        ("completions", {"echo": True, "logprobs": 1}, "echo", "unsupported_value"),
        ("completions", {"prompt": ["a", "b"], "n": 65}, "n", "invalid_value"),
        ("completions", {"tools": [CHAT_TOOL]}, "tools", "unsupported_value"),
    ],
)
def test_a_refusal_has_openais_param_and_code(real, route, body, param, code):
    least = {"responses": {"input": "Hi"}, "chat/completions": {"messages": HI}, "completions": {"prompt": "a"}}
    error = error_of(real.url, route, **least[route] | body)
    assert (error["param"], error["code"]) == (param, code)
    assert param or error["message"].startswith("This model's maximum context length is 2048 tokens")


def test_an_answer_that_breaks_its_schema_is_a_502_and_the_log_does_not_quote_it(scripted, caplog):
    scripted.script = '{"private":[1,1]}'
    schema = {"type": "object", "properties": {"private": {"type": "array", "uniqueItems": True}}}
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    with endpoint_on_a_thread("", scripted.cloud) as url:
        status, body = post_chat(url, response_format=form, max_tokens=40, ignore_eos=False)
    assert (status, body["error"]["code"]) == (502, "schema_violation") and "private" in body["error"]["message"]
    assert caplog.records[-1].fields["code"] == "schema_violation" and "private" not in str(caplog.records[-1].fields)


def test_generate_reads_a_schema_however_it_was_saved(real, tmp_path):
    def answer(data):
        (tmp_path / "schema.json").write_bytes(data)
        flags = "--cloud", real.cloud, "--reasoning-effort=none", "--json-schema", tmp_path / "schema.json"
        return CliRunner().invoke(generate, ["Hi", *map(str, flags)])

    Weather.model_validate_json(answer(json.dumps(SCHEMA, indent=2).replace("\n", "\r\n").encode("utf-16")).stdout)
    for data, words in (
        (b'\n{"type": "object",}', "schema.json is not valid JSON: .* line 2"),
        (b"[]", "which is an object"),
        (json.dumps({"name": "w", "schema": SCHEMA}).encode(), 'wrapped in "schema"'),
    ):
        done = answer(data)
        assert isinstance(done.exception, InputError) and re.search(words, str(done.exception))
