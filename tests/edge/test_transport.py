"""The socket that lasts, and what the edge does when the verifier keeps it waiting."""

import asyncio
import gc
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from cloud_verifier.backends.onnx import OnnxBackend
from edge_runtime import AsyncClient, Client, InputError, LinkError, driver
from edge_runtime.drafting.timing import Timing
from parts import tiny
from parts.running import PATIENCE, Gated, emulated, metric, port_of, run, serving, until
from parts.verifiers import record_routes, saying

FIXED = {"seed": 1, "max_tokens": 12, "ignore_eos": True}
LONG = {**FIXED, "max_tokens": 400}


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SQS_CACHE", str(tmp_path))


def sockets(routes):
    return [route for route in routes if route.startswith("socket")]


def test_one_socket_carries_request_after_request(pair, cloud, monkeypatch):
    routes = record_routes(monkeypatch)
    with Client(pair.draft, cloud, threads=1) as client:
        for scheme in ("auto", "c-sqs", "cloud", "qs", "coupled"):
            assert client.generate("Hi", scheme=scheme, **FIXED).stats.tokens == 12
    assert routes == ["info", "tokenizer", "socket"]


def test_the_late_frames_of_a_cancelled_request_never_reach_the_next(pair, slow, monkeypatch):
    with serving(slow) as url, emulated(url) as link, Client(pair.draft, link.url, threads=1) as client:
        expected = client.generate("Hi", **FIXED).token_ids
        routes = record_routes(monkeypatch)
        stream = client.stream("Other", **LONG)
        next(stream)
        link.stall(0.3)  # Frames pile up on the link, and the Cancel and the next Open wait behind it too.
        stream.close()
        result = client.generate("Hi", **FIXED)
        assert (result.token_ids, result.stats.reconnects, routes) == (expected, 0, [])
        assert metric(url, "sqs_tokens_total") < 400 and metric(url, "sqs_active_requests") == 0


@pytest.mark.parametrize("ending", ["closed", "cut", "stalled"])
def test_a_socket_that_ends_while_idle_is_replaced_unnoticed(pair, monkeypatch, ending):
    routes = record_routes(monkeypatch)
    limits = {"idle_socket_s": 0.1} if ending == "closed" else {}
    patience = 6 if ending == "stalled" else 30
    backend = saying(pair, "word ")
    with serving(backend, **limits) as url, emulated(url) as link, Client(cloud=link.url, patience=patience) as client:
        expected = client.generate("Hi", **FIXED).text
        if ending == "closed":
            until(lambda: metric(url, "sqs_idle_sockets") == 0)
        elif ending == "cut":
            link.cut()
        else:
            link.stall(2.5)  # Over two heartbeats, so the edge learns of it only after it has sent Open.
        result = client.generate("Hi", **FIXED)
    assert (result.text, result.stats.reconnects, sockets(routes)) == (expected, 0, ["socket"] * 2)


def test_a_verifier_at_its_limit_of_connections_gives_its_reason(slow):
    with serving(slow, connections=1) as url, Client(cloud=url) as first, Client(cloud=url, patience=1) as second:
        slow.gate.clear()
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(first.generate, "Hi", **FIXED)
            until(lambda: metric(url, "sqs_active_requests"))
            try:
                with pytest.raises(LinkError, match="at its limit of 1 connections"):
                    second.generate("Hi", **FIXED)
            finally:
                slow.gate.set()
        assert answer.result().stats.tokens == 12


def test_a_verifier_that_sends_no_token_gets_a_notice_and_a_deadline(pair, slow, monkeypatch, caplog):
    monkeypatch.setattr(driver, "_NOTICE_S", 0.1)
    with serving(slow) as url, Client(pair.draft, url, threads=1) as client:
        slow.gate.clear()
        try:
            with pytest.raises(LinkError, match=r"no token came from the verifier for 1\.2 s"):
                client.generate("Hi", token_timeout=1.2)
            notices = [record.getMessage() for record in caplog.records if record.name == driver.__name__]
            result = client.generate("Hi", token_timeout=0.05, fallback="local", **FIXED)
        finally:
            slow.gate.set()
    assert len(notices) == 1 and "--token-timeout" in notices[0]
    assert (result.scheme, result.stats.tokens) == ("local", 12) and "no token came" in result.stats.note


def test_a_scope_keeps_the_verifiers_cache_to_itself(slow):
    prompt = tiny.some_tokens(50)
    with serving(slow) as url, Client(cloud=url) as client:

        def cached(scope):
            slow.passes.clear()
            client.generate(prompt, cache_scope=scope, max_tokens=1)
            return slow.passes[0][0][0]

        assert [cached(scope) for scope in ("Ann", "Bo", None, "Ann")] == [0, 0, 0, 49]


@pytest.mark.parametrize("scheme", ["auto", "c-sqs"])
def test_a_reader_that_falls_behind_pauses_the_request_and_loses_nothing(pair, scheme, monkeypatch):
    monkeypatch.setattr(driver, "PAUSE_AT", 16)
    monkeypatch.setattr(driver, "_RESUME_AT", 4)
    options = {**FIXED, "max_tokens": 100, "scheme": scheme, "temperature": 2, "token_timeout": 1}
    slow = Gated(OnnxBackend(pair.target, threads=1), delay=0.005)
    with serving(slow) as url, Client(pair.draft, url, threads=1, patience=1) as client:
        client.load_draft(scheme=scheme)
        stream = client.stream("Hi", **options)
        first = next(stream)
        until(lambda: metric(url, "sqs_active_requests") == 0)
        assert metric(url, "sqs_tokens_total") < 100
        time.sleep(1.2)  # Past both deadlines.
        result = [first, *stream][-1].result
        assert (result.token_ids, result.stats.reconnects) == (client.generate("Hi", **options).token_ids, 0)


def test_a_reader_that_falls_behind_pauses_a_draft_that_writes_alone(pair, monkeypatch):
    monkeypatch.setattr(driver, "PAUSE_AT", 16)
    monkeypatch.setattr(driver, "_RESUME_AT", 4)
    waiting = []
    put = driver.Backlog.put
    monkeypatch.setattr(driver.Backlog, "put", lambda self, piece: waiting.append(piece) or put(self, piece))
    with Client(pair.draft, threads=1) as client:
        stream = client.stream("Hi", scheme="local", **LONG)
        next(stream)
        until(lambda: len(waiting) > 16)
        waited = len(waiting)
        expected = client.generate("Hi", scheme="local", **LONG)  # The draft's thread would give the two equal turns.
        assert len(waiting) - len(expected.token_ids) < waited + 40
        assert list(stream)[-1].result.token_ids == expected.token_ids


def test_the_verifier_logs_the_id_that_a_request_was_given(cloud, caplog):
    async def ask():
        async with AsyncClient(cloud=cloud) as client:
            return [piece async for piece in client._stream("Hi", {"max_tokens": 1}, 0xABC)]

    caplog.set_level("INFO", "cloud_verifier")
    asyncio.run(ask())
    until(lambda: any(getattr(each, "fields", {}).get("request") == f"{0xABC:032x}" for each in caplog.records))


@pytest.mark.parametrize(("byte", "size"), [(0, 60), (0, 3000), (8 / 10_000, 600)])
def test_neither_jitter_nor_one_stall_moves_the_uplinks_rate(byte, size):
    rng = random.Random(0)
    timing = Timing()
    for count in range(200):
        ping, answer = (0.03 + rng.uniform(-0.01, 0.01) + rng.uniform(-0.01, 0.01) for _ in range(2))  # As on wifi.
        timing.record_path(ping, answer + size * byte + (count % 10 == 1), size)
        assert timing.byte == pytest.approx(byte, rel=0.1)


def test_closing_in_mid_answer_leaves_no_task_thread_or_socket(pair, slow, recwarn):
    async def use(url):
        async with AsyncClient(pair.draft, url, threads=1) as client:
            await client.generate("Hi", **FIXED)
            streams = [client.stream("Hi", scheme=scheme, **LONG) for scheme in ("auto", "c-sqs", "cloud")]
            await asyncio.gather(*map(anext, streams))
            slow.gate.clear()
            waiting = asyncio.create_task(client.generate("Hi", **LONG))
            await asyncio.sleep(0)
        for request in (waiting, *map(anext, streams)):
            with pytest.raises(InputError, match="closed"):
                await asyncio.wait_for(request, PATIENCE)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    with serving(slow) as url:
        gc.collect()
        recwarn.clear()
        before = set(threading.enumerate())
        try:
            asyncio.run(use(url))
        finally:
            slow.gate.set()
        assert [each for each in psutil.Process().net_connections() if port_of(url) in each.raddr] == []
        until(lambda: all(each.name.startswith(("model", "asyncio")) for each in set(threading.enumerate()) - before))
        gc.collect()
        assert [each for each in recwarn if each.category in (ResourceWarning, RuntimeWarning)] == []


def test_a_script_that_ends_in_mid_answer_exits_quietly(pair):
    script = """if True:
        import sys
        from edge_runtime import Client
        client = Client(*sys.argv[1:], threads=1)
        streams = [client.stream([5], scheme=scheme, ignore_eos=True) for scheme in ("auto", "c-sqs", "local")]
        print(len(list(map(next, streams))))
    """
    with serving(saying(pair, "word ")) as url:
        done = run("python", "-X", "dev", "-c", script, pair.draft, url, timeout=PATIENCE)
        until(lambda: metric(url, "sqs_active_requests") == 0)
    assert (done.code, done.out, done.err) == (0, "3\n", "")
