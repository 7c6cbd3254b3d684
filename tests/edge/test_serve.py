"""`sqs-edge serve` as a server: who may call, many callers, failures and stopping."""

import asyncio
import json
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace

import aiohttp
import openai
import pytest

from edge_runtime.endpoint import bodies, server, streams
from parts import tiny
from parts.endpoints import FIXED, endpoint, endpoint_on_a_thread, post, raw_post
from parts.running import PATIENCE, fetch, metric, port_of, process, refused, run, serving, until
from parts.verifiers import saying, table_backend
from sqs_core.wire.messages import SUBPROTOCOL


def test_other_callers_are_served_while_a_body_is_parsed(pair, cloud, monkeypatch):
    entered = threading.Event()
    served = threading.Event()

    def held_parse(*arguments):
        entered.set()
        assert served.wait(PATIENCE)
        return bodies.parse(*arguments)

    monkeypatch.setattr(server, "parse", held_parse)
    with endpoint_on_a_thread(pair.draft, cloud) as url, ThreadPoolExecutor() as pool:
        reply = pool.submit(post, url)
        assert entered.wait(PATIENCE) and fetch(f"{url}/models").status == 200
        served.set()
        assert reply.result()[0] == 200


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
    with endpoint(pair.draft, cloud, "--serve-key=open-sesame", "--serve-key=second") as child:
        for key in ("open-sesame", "second"):
            assert openai.OpenAI(base_url=child.url, api_key=key).models.retrieve("target").id == "target"
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=child.url, api_key="wrong").models.list()


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_stops_both_ends(pair, stream):
    backend = table_backend(pair, lambda text: tiny.np.arange(tiny.SIZE) * -0.1)
    with serving(backend) as cloud, endpoint(pair.draft, cloud, "--ignore-eos") as child:
        with raw_post(child.url, {"prompt": "abc", "stream": stream}):
            until(lambda: metric(cloud, "sqs_tokens_total") > 5)
        until(lambda: metric(cloud, "sqs_requests_total", outcome="cancelled") == 1)
        assert metric(cloud, "sqs_active_requests") == 0
        line = until(lambda: next((line for line in child.log if "status=499" in line), None))
        counts = {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)\b", line)}
        assert counts["prompt_tokens"] == len(tiny.tokenizer().encode("abc").ids)
        assert counts["tokens"] >= counts["passes"] > 0


def test_a_stream_that_nobody_reads_pauses_and_is_then_ended(pair, monkeypatch, caplog):
    def dropped():
        return next((each.fields for each in caplog.records if each.fields.get("status") == 499), None)

    caplog.set_level("INFO", "edge_runtime.endpoint")
    monkeypatch.setattr(streams, "_STALL_S", 1)
    with serving(saying(pair, "ab")) as cloud, endpoint_on_a_thread("", cloud) as url:
        with raw_post(url, {"prompt": "a", "stream": True, "max_tokens": 6000}):
            fields = until(dropped)
        assert fields["error"] == "the caller read nothing in 1 s"
        assert fields["tokens"] <= metric(cloud, "sqs_tokens_total") < 4000
        assert metric(url.removesuffix("/v1"), "sqs_edge_active_requests") == 0


def test_a_body_that_never_comes_gives_up_its_place(cloud, monkeypatch):
    monkeypatch.setattr(streams, "_STALL_S", 0.1)
    with endpoint_on_a_thread("", cloud) as url, raw_post(url, {"prompt": "a"}, missing=1) as caller:
        with suppress(ConnectionResetError):
            assert caller.recv(1) == b""
        until(lambda: metric(url.removesuffix("/v1"), "sqs_edge_requests_total", status="499") == 1)


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Forwarded"])
def test_without_a_key_forwarded_requests_are_refused(url, header):
    root, headers = url.removesuffix("/v1"), {header: "203.0.113.7"}
    assert [fetch(root + route, None, headers).status for route in ("/v1/models", "/metrics")] == [403, 403]
    assert fetch(f"{url}/completions", {"prompt": "a", **FIXED}, headers).status == 403
    assert [fetch(root + route, None, headers).status for route in ("/health", "/ready")] == [200, 200]


def test_it_starts_without_its_verifier_and_says_when_that_is_down(pair):
    def state():
        forwarded = {"X-Forwarded-For": "203.0.113.7"}  # --no-auth lets a proxy in.
        up = metric(child.url, "sqs_edge_verifier_up", forwarded)
        return fetch(f"{child.url}/health").status, json.loads(fetch(f"{child.url}/ready").text)["status"], up

    with serving(saying(pair, "ab")) as cloud:
        flags = "--port=0", "--no-auth", "--cloud", cloud
    with process("sqs-edge", "serve", *flags, ready=r'waiting for the verifier" url=(\S+)') as child:
        assert state() == (200, "verifier_down", 0)
        assert fetch(f"{child.url}/ready").status == post(f"{child.url}/v1")[0] == 503
        with serving(saying(pair, "ab"), port=port_of(cloud)):
            until(lambda: "Serving table" in "".join(child.log))
            assert state() == (200, "ok", 1) and post(f"{child.url}/v1")[0] == 200
        assert state() == (200, "verifier_down", 0)


def test_a_wrong_key_for_the_verifier_is_not_waited_out(pair):
    with serving(saying(pair, "ab"), keys=["right"]) as cloud:
        refused(run("sqs-edge", "serve", "--port=0", "--cloud", cloud, "--api-key=wrong"), "401", "--api-key")


@pytest.mark.parametrize("first", ["models", "chat"])
def test_a_verifier_that_restarts_with_another_model_is_followed_unnoticed(pair, first):
    def answered():
        status, body = post(url)
        return status, body["model"], "new" in body["choices"][0]["message"]["content"]

    def listed():
        return json.loads(fetch(f"{url}/models").text)["data"][0]["id"]

    other = saying(pair, "new ")
    other.info = replace(other.info, model="other", target="1" * 16)
    with ExitStack() as stack:
        with serving(saying(pair, "old ")) as cloud:
            url = stack.enter_context(endpoint_on_a_thread(pair.draft, cloud))
            assert answered() == (200, "table", False)
        assert listed() == "table"
        with serving(other, port=port_of(cloud)):
            assert first == "chat" or listed() == "other"
            assert answered() == (200, "other", True) and listed() == "other"


def test_the_words_of_a_passphrase_do_not_each_become_a_key():
    refused(run("sqs-edge", "serve", env={"SQS_SERVE_KEY": "open sesame"}), "no spaces")


def test_doubled_slashes_are_served_by_both_servers(url, cloud, expected):
    doubled = url.replace("/v1", "//v1//")
    assert post(doubled)[1]["choices"][0]["message"]["content"] == expected.text
    assert fetch(f"{url}//completions", {"prompt": "a", **FIXED}).status == 200
    listed = fetch(f"{doubled}/models?a=//", headers={"Origin": "https://app.test"})
    assert (listed.status, listed.headers["Access-Control-Allow-Origin"]) == (200, "https://app.test")
    assert fetch(f"{doubled}/models", headers={"Origin": "https://evil.test"}).status == 403
    for route in ("/health", "/metrics", "/v1/info", "/v1/tokenizer"):
        assert fetch(cloud + route.replace("/", "//")).status == 200

    async def upgrade():
        async with aiohttp.ClientSession() as http:
            link = await http.ws_connect(f"{cloud}//v1//generate", protocols=[SUBPROTOCOL])
            return await link.close()

    assert asyncio.run(upgrade())


def test_a_caller_past_the_limit_is_told_when_to_come_back(pair, slow, monkeypatch):
    monkeypatch.setattr(server, "_MAX_REQUESTS", 1)
    with serving(slow) as cloud, endpoint_on_a_thread(pair.draft, cloud) as url, ThreadPoolExecutor() as pool:
        slow.gate.clear()
        slow.entered.clear()
        first = pool.submit(post, url)
        assert slow.entered.wait(PATIENCE)
        second = fetch(f"{url}/completions", {"prompt": "a"})
        slow.gate.set()
        assert (second.status, second.headers["Retry-After"]) == (429, "1")
        assert first.result()[0] == post(url)[0] == 200


def test_a_failure_of_the_servers_is_logged_in_one_line(pair, monkeypatch, caplog):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with endpoint_on_a_thread(pair.draft, f"http://127.0.0.1:{deaf.getsockname()[1]}") as url:
            replies = [post(url, n=0), post(url)]
            monkeypatch.setattr(server, "parse", lambda *_: 1 / 0)
            replies.append(post(url))
    assert [status for status, _ in replies] == [400, 503, 500] and "ZeroDivision" in replies[2][1]["error"]["message"]
    logged = [(record.fields["status"], record.fields["error"]) for record in caplog.records]
    assert logged == [(503, replies[1][1]["error"]["message"]), (500, "ZeroDivisionError")]


@pytest.mark.parametrize("signals", [1, 2])
def test_sigterm_lets_answers_finish_and_a_second_ends_them_with_an_error(pair, slow, expected, signals):
    with serving(slow) as cloud, endpoint(pair.draft, cloud, "--ignore-eos") as child, ThreadPoolExecutor() as pool:
        slow.gate.clear()
        slow.entered.clear()
        whole = pool.submit(post, child.url)
        assert slow.entered.wait(PATIENCE)
        child.terminate()
        until(lambda: "Finishing" in "".join(child.log))
        late = fetch(f"{child.url}/completions", {"prompt": "a"})
        assert (late.status, late.headers["Retry-After"]) == (503, "1")
        assert fetch(child.url.replace("/v1", "/health")).status == 503
        if signals == 2:
            child.send_signal(signal.SIGTERM)
            status, body = whole.result()
            assert status == 503 and "stopped before" in body["error"]["message"]
        slow.gate.set()
        if signals == 1:
            assert whole.result()[1]["choices"][0]["message"]["content"] == expected.text
        assert child.wait(PATIENCE) == 0


def test_a_stream_that_ctrl_c_cuts_short_ends_with_an_error(pair):
    backend = table_backend(pair, lambda text: tiny.np.arange(tiny.SIZE) * -0.1)
    with serving(backend) as cloud, endpoint(pair.draft, cloud, "--ignore-eos", "--scheme=c-sqs") as child:
        stream = openai.OpenAI(base_url=child.url, api_key="unused").completions.create(
            model="m", prompt="a", stream=True
        )
        child.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="stopped before"):
            list(stream)
        assert child.wait(PATIENCE) == 0
        until(lambda: "status=503" in "".join(child.log))
