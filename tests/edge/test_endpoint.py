import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from langchain_openai import ChatOpenAI, OpenAI

from parts import tiny
from parts.running import fetch, metric, port_of, process, refused, run, serving, until
from sqs_bench.simulation.models import TableBackend

HI = [{"role": "user", "content": "Hi"}]
FIXED = {"seed": 3, "max_tokens": 12}


def endpoint(draft, cloud, *flags):
    return process("sqs-edge", "serve", "--port=0", "--draft", draft, "--cloud", cloud, *flags, ready=r"at (http\S+)")


@pytest.fixture(scope="module")
def url(pair, cloud):
    with endpoint(
        pair.draft, cloud, "--ignore-eos", "--allow-origin=https://app.test", "--allow-host=edge.test"
    ) as child:
        yield child.url


@pytest.fixture
def api(url):
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0)


@pytest.fixture
def expected(client):
    return client.chat(HI, ignore_eos=True, **FIXED)


def post(url, **body):
    reply = fetch(f"{url}/chat/completions", {"messages": HI, **FIXED, **body})
    return reply.status, json.loads(reply.text)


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
    assert list(counted)[-1].usage == whole.usage


def test_completions_whole_and_streamed(api, client):
    texts = [client.generate(prompt, raw=True, ignore_eos=True, **FIXED).text for prompt in ("a", "b")]
    assert [choice.text for choice in api.completions.create(model="m", prompt=["a", "b"], **FIXED).choices] == texts
    chunks = api.completions.create(model="m", prompt=tiny.tokenizer().encode("a").ids, stream=True, **FIXED)
    assert "".join(chunk.choices[0].text for chunk in chunks) == texts[0]


def test_many_stops_and_a_long_answer_are_capped_by_the_context(api):
    reply = api.completions.create(model="m", prompt="a" * 480, stop=[f"stop {n}" for n in range(14)], max_tokens=4096)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


def test_langchain(url, expected):
    chat = ChatOpenAI(base_url=url, api_key="unused", model="target", **FIXED)
    assert chat.invoke("Hi").content == "".join(chunk.content for chunk in chat.stream("Hi")) == expected.text
    assert len(OpenAI(base_url=url, api_key="unused", model="target", max_tokens=5).batch(["a", "b"])) == 2


def test_nulls_and_neutral_values_are_defaults(url, expected):
    status, body = post(url, temperature=None, stop=None, n=1, logit_bias={}, tools=[], logprobs=False, user="me")
    assert (status, body["choices"][0]["message"]["content"]) == (200, expected.text)
    assert post(url, seed=None)[0] == post(url, seed=-1)[0] == 200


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
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"logprobs": 0}, "logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"mirostat": 2}, "mirostat"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "role"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 600}], "stream": True}, "512"),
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
        ("nowhere", None, 404),
        ("completions", b" " * 9_000_000, 413),
    ):
        reply = fetch(f"{url}/{route}", body)
        assert reply.status == status and json.loads(reply.text)["error"]["message"]


def test_concurrent_requests_keep_their_own_text(url):
    def ask(seed):
        return post(url, seed=seed, scheme=("c-sqs", "auto")[seed % 2])[1]["choices"]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(6))) == list(map(ask, range(6)))


def test_foreign_hosts_and_origins_need_allowing(url):
    def status(**headers):
        return fetch(f"{url}/models", headers=headers).status

    assert [status(Host="evil.test"), status(Origin="https://evil.test"), status(Origin="null")] == [403] * 3
    assert [status(Host="edge.test:80"), status(Origin="https://app.test")] == [200] * 2
    preflight = fetch(f"{url}/completions", headers={"Origin": "https://app.test"}, method="OPTIONS")
    assert preflight.headers["Access-Control-Allow-Origin"] == "https://app.test"


def test_a_key_can_be_asked_for_and_is_needed_beyond_loopback(pair, cloud):
    refused(run("sqs-edge", "serve", "--host=0.0.0.0", "--draft", pair.draft), "--serve-key", "--no-auth")
    with endpoint(pair.draft, cloud, "--serve-key=open-sesame") as child:
        assert openai.OpenAI(base_url=child.url, api_key="open-sesame").models.retrieve("target").id == "target"
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=child.url, api_key="wrong").models.list()


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_stops_both_ends(pair, stream):
    backend = TableBackend(lambda text: tiny.np.arange(tiny.SIZE) * -0.1, pair.target.manifest.vocabulary)
    with serving(backend) as cloud, endpoint(pair.draft, cloud, "--ignore-eos") as child:
        body = json.dumps({"prompt": "a", "stream": stream}).encode()
        with socket.create_connection(("127.0.0.1", port_of(child.url))) as caller:
            head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            caller.sendall(head.encode() + body)
            until(lambda: metric(cloud, "sqs_tokens_total") > 5)
        until(lambda: metric(cloud, "sqs_requests_total", outcome="disconnected") == 1)
        assert metric(cloud, "sqs_active_requests") == 0
