"""What clients really send to `sqs-edge serve`, and what every dialect must do alike."""

import json
import threading
import urllib.request
from functools import reduce
from operator import add

import openai
import pytest
from langchain_openai import ChatOpenAI

from edge_runtime.endpoint import store, streams
from edge_runtime.endpoint.bodies import parse
from edge_runtime.endpoint.dialects.chat import ChatBody
from edge_runtime.endpoint.dialects.infill import InfillBody
from edge_runtime.endpoint.dialects.messages import MessagesBody
from edge_runtime.endpoint.dialects.responses import ResponsesBody
from parts import tiny
from parts.agents import BEARER, KEYS, QWEN, Responder, api_at, error_of, events_of, post, tool_call
from parts.endpoints import HI, endpoint_on_a_thread
from parts.running import PATIENCE, fetch, serving, until
from parts.tool_templates import Family

# Such a warning would quote a request in the log.
pytestmark = pytest.mark.filterwarnings("error:Pydantic serializer warnings")

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
WRITE = {"type": "function", "name": "write", "parameters": SCHEMA}
ASKS = {
    "chat/completions": {"messages": HI, "tools": [{"type": "function", "function": WRITE}]},
    "responses": {"input": HI, "tools": [WRITE]},
    "messages": {"messages": HI, "tools": [{"name": "write", "input_schema": SCHEMA}]},
}
LIMIT = {"chat/completions": "max_tokens", "responses": "max_output_tokens", "messages": "max_tokens"}
LONG = "0123456789" * 8


def stream(target, route, **fields):
    return events_of(fetch(f"{target.url}/v1/{route}", ASKS[route] | {"stream": True, **fields}, BEARER))


def fragments(events):
    deltas = [each["choices"][0]["delta"] for each in events if each.get("choices")]
    found = [call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", ())]
    found += [each["delta"] for each in events if each.get("type") == "response.function_call_arguments.delta"]
    return found + [each["delta"]["partial_json"] for each in events if "partial_json" in str(each.get("delta"))]


def closes_a_call(events):
    """Whether anything in a stream that has only a call would make an agent run it."""
    signs = ('"finish_reason": "tool_calls"', '.done"', '"content_block_stop"', '"stop_reason": "tool_use"')
    return any(sign in json.dumps(events) for sign in signs) or bool(events[-1].get("response", {}).get("output"))


def logged(caplog, **wanted):
    def found():
        lines = [getattr(each, "fields", {}) for each in caplog.records if each.name.startswith("edge_runtime")]
        return next((line for line in lines if wanted.items() <= line.items()), None)

    return until(found)


@pytest.mark.parametrize("route", ASKS)
def test_arguments_stream_as_they_are_written(target, route):
    target.script = tool_call("write", text=LONG)
    events = stream(target, route)
    assert len(parts := fragments(events)) > len(LONG) / 2 and json.loads("".join(parts)) == {"text": LONG}
    assert closes_a_call(events)


@pytest.mark.parametrize("route", ASKS)
@pytest.mark.parametrize("ending", ['"} oops}\n</tool_call>', '", "text": "b"}}\n</tool_call>', '"}', ""])
def test_a_call_that_turns_out_malformed_ends_its_stream_with_an_error(target, route, ending):
    target.script = f'<tool_call>\n{{"name": "write", "arguments": {{"text": "{LONG}{ending}'
    events = stream(target, route)
    assert not closes_a_call(events) and "malformed" in json.dumps(events[-1])
    with pytest.raises(json.JSONDecodeError):
        json.loads("".join(fragments(events)))


@pytest.mark.parametrize("route", ASKS)
@pytest.mark.parametrize("missing", [1, 2, 3, 4, 40])
def test_a_call_that_is_cut_off_is_never_closed(target, route, missing):
    target.script = tool_call("write", text=LONG)
    events = stream(target, route, **{LIMIT[route]: len(QWEN.words.encode(target.script).ids) - missing})
    assert any(f'"{word}"' in json.dumps(events[-2:]) for word in ("length", "response.incomplete", "max_tokens"))
    assert fragments(events) and not closes_a_call(events)
    with pytest.raises(json.JSONDecodeError):
        json.loads("".join(fragments(events)))


@pytest.mark.parametrize("as_responses", [False, True])
def test_langchain_cannot_mend_a_call_wherever_it_was_cut_off(target, as_responses):
    start = '<tool_call>\n{"name": "write", "arguments": {'
    target.script = start + r'"a": [["\\\"[", 1]]}}' + "\n</tool_call>"
    settings = {"base_url": f"{target.url}/v1", "api_key": KEYS[0], "use_responses_api": as_responses}
    invalid = 0
    for length in range(len(QWEN.words.encode(start).ids), len(QWEN.words.encode(target.script).ids) - 2):
        message = reduce(
            add, ChatOpenAI(**settings, model="m", max_tokens=length).bind_tools([{"name": "write"}]).stream("Hi")
        )
        assert not message.tool_calls, length
        invalid += len(message.invalid_tool_calls)
    assert invalid > 15


@pytest.mark.parametrize(
    ("route", "sign"), [("chat/completions", b": keep-alive"), ("responses", b"in_progress"), ("messages", b"ping")]
)
def test_a_stream_is_kept_alive_while_its_prompt_is_read(target, route, sign, monkeypatch):
    heard = threading.Event()
    monkeypatch.setattr(streams, "_KEEP_ALIVE_S", 0.01)
    monkeypatch.setattr(target, "respond", lambda _: heard.wait(PATIENCE) and "Yes.")
    request = urllib.request.Request(
        f"{target.url}/v1/{route}", json.dumps(ASKS[route] | {"stream": True}).encode(), BEARER
    )
    with urllib.request.urlopen(request, timeout=PATIENCE) as reply:
        early = b""
        while early.count(sign) < 8:
            early += reply.readline()
        heard.set()
        text = (early + reply.read()).decode()
    assert text.count("event: response.created") + text.count("event: message_start") == (route != "chat/completions")
    assert (
        text.rstrip()
        .rpartition("\n\n")[2]
        .startswith(("data: [DONE]", "event: response.completed", "event: message_stop"))
    )


def test_keep_alives_are_valid_events_of_a_response(target, monkeypatch):
    monkeypatch.setattr(streams, "_KEEP_ALIVE_S", 0.01)
    monkeypatch.setattr(target, "respond", lambda _: threading.Event().wait(0.1) or "Yes.")
    assert post(target.url, "responses", input="Hi", stream=True)[-1].response.output_text == "Yes."


def test_a_namespaces_functions_are_offered_and_a_hosted_tool_is_left_out(target, caplog):
    def space(name, *functions):
        tools = [WRITE | {"name": each} for each in functions]
        return {"type": "namespace", "name": name, "description": f"About {name}.", "tools": tools}

    caplog.set_level("INFO")
    tools = [WRITE, space("mail", "write", "send"), {"type": "web_search", "external_web_access": False}]
    rules = [{"role": "developer", "content": rule} for rule in "AB"]
    target.script = "\n".join(map(tool_call, ("write", "mail__write", "send")))
    body = {"tools": tools, "client_metadata": {"turn_id": "1"}}
    output = post(target.url, "responses", input=[*rules, *HI], **body).output
    assert [(item.namespace, item.name) for item in output] == [(None, "write"), ("mail", "write"), ("mail", "send")]
    assert "About mail." in target.prompts[-1] and "web_search" not in target.prompts[-1]
    assert logged(caplog, left_out="web_search")["status"] == 200
    post(target.url, "responses", input=[*HI, *(item.to_dict() for item in output)], **body)
    assert target.script in target.prompts[-1]


@pytest.mark.parametrize("streamed", [False, True])
def test_references_and_a_previous_response_stand_for_what_was_said(target, streamed):
    def ask(**fields):
        reply = post(target.url, "responses", tools=[WRITE], stream=streamed, **fields)
        return reply[-1].response if streamed else reply

    target.script = f"<think>\nHm\n</think>\n\nOK\n{tool_call('write', text='a')}"
    first = ask(input=HI, instructions="Only once.")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Done."}
    ask(input=[*HI, *(item.to_dict() for item in first.output), result])
    ask(
        input=[
            *HI,
            {"id": first.output[0].id},
            *({"type": "item_reference", "id": i.id} for i in first.output[1:]),
            result,
        ]
    )
    second = ask(input=[result], previous_response_id=first.id)
    assert len(set(target.prompts[-3:])) == 1 and "OK" in target.prompts[-1] and second.previous_response_id == first.id
    assert api_at(target.url).responses.retrieve(first.id).output == first.output
    api_at(target.url).responses.delete(first.id)
    ask(input=[result], previous_response_id=second.id)
    assert target.prompts[-1].startswith(target.prompts[-2]) and target.prompts[-1].count("Done.") == 2
    ask(input=[], previous_response_id=second.id)
    assert target.prompts[-1].count("Done.") == 1
    assert "input must have an item" in fetch(f"{target.url}/v1/responses", {"input": []}, BEARER).text
    with pytest.raises(openai.NotFoundError, match="no such response"):
        api_at(target.url).responses.retrieve(first.id)


def test_what_another_scope_stored_or_nobody_did_is_a_404(target):
    def refusals(response, key=KEYS[0], **fields):
        errors = []
        for reference in (
            {"input": "Hi", "previous_response_id": response.id},
            {"input": [{"id": response.output[0].id}]},
        ):
            reply = fetch(f"{target.url}/v1/responses", reference | fields, {"Authorization": f"Bearer {key}"})
            errors += [json.loads(reply.text)["error"]["param"]] if reply.status == 404 else []
        return errors

    target.script = "Yes."
    kept, unkept = (post(target.url, "responses", input="Hi", user="ann", store=each) for each in (True, False))
    both = ["previous_response_id", "input[0].id"]
    assert refusals(kept, user="ann") == []
    assert refusals(kept, user="bob") == refusals(kept, KEYS[1], user="ann") == refusals(unkept, user="ann") == both
    with pytest.raises(openai.NotFoundError):
        api_at(target.url, KEYS[1]).responses.retrieve(kept.id)


def test_a_full_store_takes_from_the_key_that_holds_most(monkeypatch):
    entry = store.StoredResponse("", b"x" * 1000, b"", ())
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 4 * entry.size)
    kept = store.ResponseStore()
    kept.put(1, "ann's", entry)
    for number in range(10):
        kept.put(2, str(number), entry)
        kept.get(2, "0")
    assert kept.get(1, "ann's") and [number for number in range(10) if kept.get(2, str(number))] == [0, 8, 9]


def test_references_cannot_make_a_small_body_huge(target):
    target.script = "x" * 400
    item = post(target.url, "responses", input="Hi").output[0]
    assert "limit of 8388608 bytes" in error_of(target.url, "responses", input=[{"id": item.id}] * 20000)["message"]


def test_allowed_tools_are_the_only_ones_shown(target):
    other = WRITE | {"name": "other"}
    named = [{"type": "function", "function": each} for each in (WRITE, other)]
    target.script = tool_call("other", text="a")
    allowed = {"mode": "required", "tools": [{"type": "function", "name": "other"}]}
    response = post(
        target.url, "responses", input=HI, tools=[WRITE, other], tool_choice={"type": "allowed_tools", **allowed}
    )
    choice = {"type": "allowed_tools", "allowed_tools": allowed | {"tools": named[1:]}}
    completion = post(target.url, "chat/completions", messages=HI, tools=named, tool_choice=choice)
    assert response.output[0].name == completion.choices[0].message.tool_calls[0].function.name == "other"
    assert target.prompts[-2] == target.prompts[-1] and "write" not in target.prompts[-1]
    assert (
        error_of(target.url, "chat/completions", messages=HI, tools=named[:1], tool_choice=choice)["param"]
        == "tool_choice"
    )


def test_a_past_refusal_is_text_and_reasoning_is_kept_as_far_back_as_asked():
    def generation(kind, **fields):
        return parse(json.dumps(fields).encode(), kind)[1]

    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    assert generation(ChatBody, messages=[refusal]).prompts[0] == [{"role": "assistant", "content": "No."}]
    turn = [*HI, {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]}, refusal]
    for context, thoughts in (("current_turn", [None, "Hm"]), ("all_turns", ["Hm", "Hm"])):
        made = generation(ResponsesBody, input=turn * 2, reasoning={"context": context})
        assert [(each["content"], each.get("reasoning_content")) for each in made.prompts[0][1::2]] == [
            ("No.", thought) for thought in thoughts
        ]
    assert made.options["template_options"]["preserve_thinking"]


def test_the_fields_of_other_servers(target):
    def answer(**fields):
        return post(target.url, "chat/completions", messages=HI, **fields)

    target.script = "<think>\nHm\n</think>\n\nab"
    idle = {"cache_prompt": True, "keep_alive": "5m", "store": True, "max_tokens": -1, "typical_p": 1.0, "mirostat": 0}
    reply = answer(**idle, repeat_penalty=1.1)
    assert (reply.choices[0].message.content, reply.sqs["sampling"]["repetition_penalty"]) == (target.script, 1.1)
    cached = [answer(cache_prompt=each).usage.prompt_tokens_details.cached_tokens for each in (True, False)]
    assert cached == [reply.usage.prompt_tokens - 1, 0]
    assert answer(reasoning={"effort": "low"}).choices[0].message.reasoning_content == "Hm"
    assert answer(reasoning={"exclude": True}).choices[0].message.to_dict() == {"role": "assistant", "content": "ab"}
    target.script = "abc"
    choice = answer(reasoning={"enabled": False}, stop_token_ids=QWEN.words.encode("b").ids).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("a", "stop") and target.prompts[-1].endswith(
        "</think>\n\n"
    )
    assert error_of(target.url, "chat/completions", messages=HI, stop_token_ids=[9999])["param"] == "stop_token_ids"
    assert error_of(target.url, "chat/completions", messages=HI, min_tokens=3, max_tokens=2)["param"] == "min_tokens"


@pytest.mark.parametrize("scheme", ["cloud", "auto", "c-sqs", "local"])
def test_nothing_ends_an_answer_before_min_tokens(client, scheme):
    letter = tiny.tokenizer().token_to_id("a")
    options = {"scheme": scheme, "min_tokens": 5, "max_tokens": 9, "seed": 1}
    eager = client.generate("Hi", **options, logit_bias={tiny.END: 100})
    assert (eager.token_ids.index(tiny.END), eager.finish_reason) == (5, "stop")
    stopped = client.generate("Hi", **options, logit_bias={letter: 100}, stop="a")
    assert (stopped.text, stopped.stop_string) == ("aaaaa", "a")
    long = client.generate("Hi", **options, logit_bias={tiny.END: -100})
    assert (len(long.token_ids), long.finish_reason) == (9, "length")
    if scheme != "c-sqs":  # Its text depends on where rounds end.
        assert (
            long.token_ids
            == client.generate("Hi", **options | {"min_tokens": 0}, logit_bias={tiny.END: -100}).token_ids
        )


def test_a_prediction_is_used_by_a_response(target):
    target.script = "QZXV7028JKWBFGMP4913"
    body = {"input": "Hi", "prediction": {"type": "content", "content": target.script}}
    # On a busy machine, rows may look too dear for a while. Each try has a new scope.
    replies = (post(target.url, "responses", user=f"new {turn}", **body) for turn in range(20))
    assert any(reply.sqs["accepted_from"].get("prediction") for reply in replies)


@pytest.mark.parametrize("streamed", [False, True])
def test_the_usage_the_stats_and_the_log_agree_over_several_choices(target, streamed, caplog):
    caplog.set_level("INFO")
    target.script = "abcd"
    body = {"prompt": ["one", "other"], "n": 3, "stream": streamed, "stream_options": {"include_usage": True}}
    reply = fetch(f"{target.url}/v1/completions", body | {"user": str(streamed)}, BEARER)
    *_, last, counted = events_of(reply) if streamed else [json.loads(reply.text)] * 2
    usage, line = counted["usage"], logged(caplog, request=reply.headers["X-Request-Id"])
    read = sum(len(QWEN.words.encode(each).ids) for each in body["prompt"])
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["prompt_tokens_details"]) == (
        read,
        30,
        {"cached_tokens": 0},
    )
    for totals in (last["sqs"], line):
        assert (totals["prompt_tokens"], totals["tokens"], totals["cached_tokens"]) == (read, 30, 0)
    assert last["sqs"]["passes"] == line["passes"] and last["sqs"]["accepted"] == sum(
        last["sqs"]["accepted_from"].values()
    )


def test_the_context_is_listed_and_a_prompt_is_counted(target):
    def tokenize(**body):
        return json.loads(fetch(f"{target.url}/tokenize", body, BEARER).text)

    (card,) = api_at(target.url).models.list()
    assert card.context_length == card.max_model_len == 2**18
    ids = QWEN.words.encode("See the cat").ids
    assert (
        tokenize(prompt="See the cat")
        == tokenize(content="See the cat")
        == {"tokens": ids, "count": len(ids), "max_model_len": 2**18}
    )
    assert tokenize(content="")["count"] == 0 and "only one" in tokenize()["error"]["message"]
    chat = ASKS["chat/completions"]
    assert tokenize(**chat)["count"] == post(target.url, "chat/completions", **chat).usage.prompt_tokens


def test_a_wrong_route_is_told_what_is_served_by_either_server(target):
    for url, body, status, words in (
        (f"{target.url}/v1/embeddings", {}, 404, "/v1/chat/completions, /v1/completions"),
        (f"{target.url}/v1/responses/compact", {}, 404, "/v1/responses"),
        (f"{target.url}/v1/chat/completions", None, 405, "POST"),
        (f"{target.cloud}/v1/chat/completions", {}, 404, "sqs-edge serve"),
    ):
        reply = fetch(url, body, BEARER)
        assert reply.status == status and words in str(json.loads(reply.text)["error"])


@pytest.mark.parametrize(
    ("defaults", "route", "fields", "variables"),
    [
        ({"template_options": {"enable_thinking": False}}, "chat/completions", {}, "False "),
        ({"template_options": {"enable_thinking": False}}, "chat/completions", {"reasoning_effort": "low"}, "True low"),
        ({"template_options": {"enable_thinking": True}}, "messages", {"thinking": {"type": "disabled"}}, "False none"),
        (
            {"template_options": {"reasoning_effort": "low"}},
            "responses",
            {"reasoning": {"effort": "high"}},
            "True high",
        ),
        ({"reasoning_effort": "none"}, "messages", {"thinking": {"type": "enabled"}}, "True "),
        ({"reasoning_effort": "low"}, "messages", {"thinking": {"type": "enabled"}}, "True low"),
    ],
)
def test_a_requests_thinking_overrides_the_default_however_each_is_given(defaults, route, fields, variables):
    backend = Responder(lambda _: "Yes.", Family("({{ enable_thinking }} {{ reasoning_effort }})"))
    with serving(backend) as cloud, endpoint_on_a_thread("", cloud, options=defaults) as url:
        assert fetch(f"{url}/{route}", ASKS[route] | {"tools": []} | fields).status == 200
    assert backend.prompts[-1] == f"({variables})"


PAST_CALL = {"id": "a", "type": None, "function": {"name": "write", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (ChatBody, {"messages": HI, "response_format": {"type": "json_object", "json_schema": None}}),
        (ChatBody, {"messages": HI, "reasoning": {"effort": "low", "max_tokens": None}}),
        (ChatBody, {"messages": [{"role": "assistant", "reasoning_content": None, "reasoning": "Hm"}]}),
        (ChatBody, {"messages": [{"role": "assistant", "content": None, "tool_calls": [PAST_CALL]}]}),
        (ResponsesBody, {"input": HI, "tools": [{"type": "namespace", "name": "n", "description": None, "tools": []}]}),
        (MessagesBody, {"messages": HI, "output_config": {"effort": "low", "task_budget": None}}),
        (MessagesBody, {"messages": HI, "tool_choice": {"type": "auto", "name": None}}),
        (InfillBody, {"input_prefix": "", "input_suffix": "", "input_extra": [{"text": "a", "filename": None}]}),
    ],
)
def test_a_null_means_the_default_at_any_depth(kind, fields):
    sent = json.dumps(fields)
    bare = json.loads(sent, object_hook=lambda each: {name: value for name, value in each.items() if value is not None})
    assert parse(sent.encode(), kind)[1] == parse(json.dumps(bare).encode(), kind)[1]


@pytest.mark.parametrize("content", [0, False, {}])
def test_content_may_be_null_but_not_of_another_type(target, content):
    result = {"type": "function_call_output", "call_id": "a"}
    post(target.url, "responses", input=[result | {"output": None}])
    error = error_of(target.url, "responses", input=[result | {"output": content}])
    assert (error["param"], error["code"]) == ("input[0].output", "invalid_type")


@pytest.mark.parametrize(
    ("kind", "route", "fields"),
    [
        (MessagesBody, "messages", {"billing_policy": {"bill_to": "self"}, "server_timeout_minutes": 15}),
        (MessagesBody, "messages", {"fallbacks": "default", "fallback_credit_token": "a"}),
        (MessagesBody, "messages", {"resumption": {"type": "disabled"}}),
        (ResponsesBody, "responses", {"access_programs": {}, "background_options": {}, "storage_routing": {}}),
        (ResponsesBody, "responses", {"context_management": []}),
    ],
)
def test_what_concerns_only_a_hosted_service_changes_nothing(kind, route, fields):
    assert parse(json.dumps(ASKS[route] | fields).encode(), kind)[1] == parse(json.dumps(ASKS[route]).encode(), kind)[1]


@pytest.mark.parametrize(
    ("route", "name", "value"),
    [
        ("chat/completions", "max_completion_tokens", 0),
        ("chat/completions", "n_predict", -2),
        ("chat/completions", "repeat_penalty", 0),
        ("chat/completions", "tool_choice", {"type": "function", "function": {"name": "other"}}),
        ("responses", "max_output_tokens", 0),
        ("messages", "stop_sequences", ["a"] * 65),
    ],
)
def test_a_bad_value_is_blamed_on_the_field_that_was_sent(target, route, name, value):
    error = error_of(target.url, route, **ASKS[route], **{name: value})
    assert error["message"].startswith(name) and error.get("param", name) == name
