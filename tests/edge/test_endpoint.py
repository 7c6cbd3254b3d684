"""Chat and completions on `sqs-edge serve`: the bodies that it takes, its replies and its refusals."""

import json

import openai
import pytest
from langchain_openai import ChatOpenAI, OpenAI
from pydantic import ValidationError

from edge_runtime.endpoint import bodies
from edge_runtime.endpoint.dialects import DIALECTS, chat, completions, responses
from edge_runtime.endpoint.replies import Reply
from edge_runtime.options import SAMPLING
from parts import tiny
from parts.endpoints import FIXED, HI, endpoint_on_a_thread, post
from parts.running import fetch
from sqs_core.plumbing.web.access import RefusedError

TOOL = {"type": "function", "function": {"name": "f"}}
PART = {"type": "text", "text": "a"}
PARTS = "[0].content must have at most 4096 items, not 4097"
FLAT_TOOL = {"type": "function", "name": "f"}


@pytest.fixture
def api(url):
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0)


def test_chat_whole_and_streamed(api, expected):
    assert [model.id for model in api.models.list()] == ["target"]
    whole = api.chat.completions.create(model="any", messages=HI, **FIXED)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected.text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected.stats.prompt_tokens, 12)
    assert whole.sqs["scheme"] == "coupled" and whole.sqs["passes"] > 0
    chunks = list(api.chat.completions.create(model="any", messages=HI, stream=True, **FIXED))
    assert all(chunk.choices for chunk in chunks) and chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    counted = api.chat.completions.create(
        model="any", messages=HI, stream=True, stream_options={"include_usage": True}, **FIXED
    )
    usage = list(counted)[-1].usage
    assert usage.total_tokens == whole.usage.total_tokens
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


def test_completions_whole_and_streamed(api, client):
    texts = [client.generate(prompt, raw=True, ignore_eos=True, **FIXED).text for prompt in ("a", "b")]
    assert [choice.text for choice in api.completions.create(model="m", prompt=["a", "b"], **FIXED).choices] == texts
    chunks = api.completions.create(model="m", prompt=tiny.tokenizer().encode("a").ids, stream=True, **FIXED)
    assert "".join(chunk.choices[0].text for chunk in chunks) == texts[0]


def test_many_stops_and_a_long_answer_are_capped_by_the_context(api):
    reply = api.completions.create(model="m", prompt="a" * 480, stop=[f"stop {n}" for n in range(14)], max_tokens=4096)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


def test_langchain(url, expected):
    model = ChatOpenAI(base_url=url, api_key="unused", model="target", **FIXED)
    assert model.invoke("Hi").content == "".join(chunk.content for chunk in model.stream("Hi")) == expected.text
    assert len(OpenAI(base_url=url, api_key="unused", model="target", max_tokens=5).batch(["a", "b"])) == 2


def test_nulls_and_neutral_values_are_defaults(url, expected):
    status, body = post(url, temperature=None, stop=None, n=1, logit_bias={}, tools=[], logprobs=False, user="me")
    assert (status, body["choices"][0]["message"]["content"]) == (200, expected.text)
    assert post(url, seed=None)[0] == post(url, seed=-1)[0] == 200
    said = {"role": "assistant", "content": None, "tool_calls": [], "audio": None, "refusal": None}
    loose = {"temperature": 1, "top_k": -1, "stop": "", "logit_bias": {"9": "-2"}}
    assert post(url, messages=[*HI, said, *HI], **loose)[0] == 200


def test_a_body_becomes_the_clients_prompts_and_options():
    sent = [{"role": "user", "content": "Hi", "name": "Ann"}, {"role": "assistant", "reasoning_content": "Hm."}]
    fields = {"messages": sent, "max_completion_tokens": 3, "max_tokens": 9, "logit_bias": {"9": -2}, "stop": ["", "a"]}
    _, generation, _ = bodies.parse(json.dumps(fields).encode("utf-8-sig"), chat.ChatBody)
    assert generation.prompts == [[sent[0], sent[1] | {"content": ""}]]
    given = {name: value for name, value in generation.options.items() if value}
    assert given == {"max_tokens": 3, "logit_bias": {9: -2}, "stop": ["a"]}


@pytest.mark.parametrize("prompt", [[], [[]], [1, "a"], ["a", 1], [True], [1.0], ["a"] * 33, 7, None], ids=str)
def test_a_prompt_of_no_known_form_is_refused(url, prompt):
    error = json.loads(fetch(f"{url}/completions", {"prompt": prompt}).text)["error"]
    assert error["param"] == "prompt" and "list of token ids" in error["message"]


def test_a_long_list_of_mistakes_is_checked_only_as_far_as_the_first():
    many = [None] * 1000
    messages = [{"role": "user", "content": many}, *many]
    with pytest.raises(ValidationError) as talk:
        chat.ChatBody(messages=messages, stop=many, logit_bias={str(n): None for n in range(1000)})
    with pytest.raises(ValidationError) as text:
        completions.CompletionBody(prompt=[many, many])
    assert (talk.value.error_count(), text.value.error_count()) == (3, 2)


def test_newer_spellings(url, client):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    sent = [{"role": role, "content": parts} for role in ("developer", "user", "assistant", "user")]
    meant = [{"role": role, "content": "one\ntwo"} for role in ("system", "user", "assistant", "user")]
    options = {"enable_thinking": False}
    _, body = post(url, messages=sent, max_tokens=None, max_completion_tokens=3, chat_template_kwargs=options)
    result = client.chat(meant, seed=3, max_tokens=3, ignore_eos=True, template_options=options)
    assert body["choices"][0]["message"]["content"] == result.text
    assert body["usage"]["total_tokens"] == result.stats.prompt_tokens + 3


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"n": 129}, "n must be less than or equal to 128"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"echo": True}, "echo"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"logprobs": 0}, "logprobs"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema is required"),
        ({"mirostat": 2}, "mirostat"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "function", "content": "4"}]}, "role"),
        ({"messages": []}, "messages must have at least 1 item"),
        ({"messages": None}, "messages is required"),
        ({"messages": ["Hi"]}, "messages[0] must be an object"),
        ({"messages": [*HI, {"role": "user", "name": 7}]}, "messages[1].name"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function is required"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "Unicode"),
        ({"messages": [{"role": "\ud800"}]}, "role"),
        ({"logit_bias": {"\ud800": 1}}, "logit_bias"),
        ({"\ud800": 1}, "is not supported"),
        ({"prompt": "Hi"}, "prompt"),
        ({"top_p": 10**400}, "top_p"),
        ({"messages": [{"role": "user", "content": "x" * 600}], "stream": True}, "512"),
        ({"messages": [{"role": "user", "content": "x" * 2_000_000}]}, "fewer than 512"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": True}, "max_tokens"),
        ({"stop": [1]}, "stop"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"scheme": "os:abort"}, "scheme"),
    ],
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(url, body, name):
    status, reply = post(url, **body)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error") and name in reply["error"]["message"]


def test_other_failures_have_the_same_shape(url):
    for route, body, status in (
        ("completions", b"{", 400),
        ("completions", b"[" * 100_000, 400),
        ("completions", b"[]", 400),
        ("nowhere", None, 404),
        ("completions", b" " * 9_000_000, 413),
    ):
        reply = fetch(f"{url}/{route}", body)
        assert reply.status == status and json.loads(reply.text)["error"]["message"]


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("chat/completions", {"messages": HI * 32769}, "messages must have at most 32768 items, not 32769"),
        ("responses", {"input": HI * 32769}, "input must have at most 32768 items, not 32769"),
        ("chat/completions", {"messages": HI, "tools": [TOOL] * 200}, "tools must have at most 128 items, not 200"),
        ("responses", {"input": HI, "tools": [FLAT_TOOL] * 200}, "tools must have at most 128 items, not 200"),
        ("responses", {"input": [{"role": "user", "content": [PART] * 4097}]}, f"input{PARTS}"),
        ("chat/completions", {"messages": [HI[0] | {"content": [PART] * 4097}]}, f"messages{PARTS}"),
        ("responses", {"input": HI, "instructions": HI}, "instructions must be a valid string, not a list"),
    ],
)
def test_a_refusal_gives_the_limit_and_the_count_and_does_not_quote_a_list(url, route, body, message):
    reply = fetch(f"{url}/{route}", body)
    assert (reply.status, json.loads(reply.text)["error"]["message"]) == (400, message)


@pytest.mark.parametrize(
    ("start", "item", "end"),
    [
        ('{"messages":[{"role":"user","content":[', '{"type":"text","text":"a"}', "]}]}"),
        ('{"prompt":"a","metadata":{"a":[', "[]", "]}}"),
        ('{"prompt":[', "11", "]}"),
        ('{"prompt":"a","stop":[', r'"\\"', "]}"),
    ],
)
def test_a_body_of_too_many_values_is_refused_without_being_parsed(start, item, end, monkeypatch):
    data = (start + ",".join([item] * (8_000_000 // (len(item) + 1))) + end).encode()
    monkeypatch.setattr(bodies, "json", None)
    with pytest.raises(RefusedError, match="limit of 262144 JSON values"):
        bodies.parse(data, completions.CompletionBody)


def test_what_a_string_holds_counts_towards_no_limit():
    texts = ["\\", '\\"', '[{,"' * bodies.MAX_VALUES]
    data = json.dumps({"prompt": texts}).encode() + b" " * 2**20
    assert bodies.parse(data, completions.CompletionBody)[1].prompts == texts


@pytest.mark.parametrize("depth", [200, 100_000])
@pytest.mark.parametrize("field", ["tools", "metadata", "chat_template_kwargs"])
def test_a_body_that_is_nested_too_deeply_is_refused_by_the_limit(url, field, depth):
    tool = {"type": "function", "function": {"name": "f", "parameters": "HERE"}}
    data = json.dumps({"messages": HI, field: [tool] if field == "tools" else "HERE"})
    reply = fetch(f"{url}/chat/completions", data.replace('"HERE"', '{"a":' * depth + "1" + "}" * depth).encode())
    assert reply.status == 400 and "the limit is 100" in json.loads(reply.text)["error"]["message"]


def test_only_what_a_request_gave_is_passed_on_as_an_option():
    for kind, fields in ((chat.ChatBody, {"messages": HI}), (responses.ResponsesBody, {"input": HI})):
        options = bodies.parse(json.dumps(fields | {"top_p": 0.5}).encode(), kind)[1].options
        assert {name: options[name] for name in SAMPLING if name in options} == {"top_p": 0.5}


def test_a_new_dialect_is_two_classes_and_a_line_of_the_table(cloud, expected, monkeypatch):
    @bodies.with_options("seed", "max_tokens")
    class AskBody(bodies.Body):
        question: str

        def generation(self):
            return bodies.Generation([[{"role": "user", "content": self.question}]], self.options())

    class AskReply(Reply):
        def events(self, choice, piece):
            return piece.text

        def end(self):
            return "."

        def fail(self, error):
            return error.message

        def whole(self):
            return {"answer": self.choices[0].result.text}

        @staticmethod
        def error_body(error):
            return {"wrong": error.param}

    monkeypatch.setitem(DIALECTS, "/v1/ask", (AskBody, AskReply))
    with endpoint_on_a_thread("", cloud) as url:
        body = {"question": "Hi", **FIXED}
        assert json.loads(fetch(f"{url}/ask", body).text) == {"answer": expected.text}
        assert fetch(f"{url}/ask", body | {"stream": True}).text == expected.text + "."
        assert json.loads(fetch(f"{url}/ask", body | {"seed": "x"}).text) == {"wrong": "seed"}
