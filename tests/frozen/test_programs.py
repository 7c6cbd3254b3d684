"""Programs that follow the released docs: in Python, in a shell, over HTTP and over the bare protocol."""

import asyncio
import json
import socket
import ssl
import struct
import sys
from dataclasses import replace
from pathlib import Path

import aiohttp
import pytest
import trustme
from frozen.program import HELLO, LOGPROB, SCHEMA, STREAMED

from cloud_verifier.backends.onnx import OnnxBackend
from parts import tiny
from parts.frames import bits
from parts.running import PATIENCE, Gated, cloud_process, fetch, process, run, serving, succeeded
from parts.shapes import assert_shaped
from sqs_core.model.bundle import Bundle
from sqs_core.model.store import cache_folder

HERE = Path(__file__).parent
TARGET, DRAFT = HERE / "bundles/fp32", HERE / "bundles/int8"
REQUESTS, REPLIES, EVENTS, REFUSALS, INFO, ROUNDS = (
    json.loads((HERE / f"{name}.json").read_bytes())
    for name in ("requests", "replies", "events", "refusals", "info", "rounds")
)
KEY = "a-frozen-key"
BEARER = {"Authorization": f"Bearer {KEY}"}
SUBPROTOCOL = "sqs.2"


@pytest.fixture(scope="module")
def backend():
    made = OnnxBackend(Bundle(TARGET), threads=1)
    template = (HERE / "template.jinja").read_text(encoding="utf-8")
    made.info = replace(made.info, vocabulary=replace(made.info.vocabulary, chat_template=template))
    return Gated(made)


@pytest.fixture(scope="module")
def verifier(backend):
    with serving(backend, keys=[KEY]) as url:
        yield url


@pytest.fixture(scope="module")
def ends(verifier):
    return {"SQS_DRAFT": str(DRAFT), "SQS_CLOUD": verifier, "SQS_API_KEY": KEY}


@pytest.fixture(scope="module")
def endpoint(ends, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "team.txt").write_text(f"{KEY}\n")
    flags = "--port=0", "--threads=1", "--serve-key-file", keys
    env = ends | {"SQS_SERVE_KEY": "another-key"}
    with process("sqs-edge", "serve", *flags, ready=r"(http\S+)/v1", env=env) as child:
        yield child.url


def test_a_program_that_uses_the_whole_python_api(verifier, tmp_path):
    def fail(batch):
        if any(list(rows.tokens) == HELLO for rows in batch):  # A verifier that can run no pass at all stops serving.
            raise RuntimeError("planted")

    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    failing, held = (Gated(OnnxBackend(Bundle(TARGET), threads=1)) for _ in range(2))
    with serving(failing, tls=tls) as broken, serving(held) as stuck, socket.socket() as deaf:
        failing.fault = fail
        held.gate.clear()
        deaf.bind(("127.0.0.1", 0))
        absent = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        done = run("python", HERE / "program.py", verifier, KEY, broken, ca, absent, stuck)
        held.gate.set()
    assert succeeded(done).strip() == "all held"


def test_the_variables_that_place_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("SQS_CACHE", str(tmp_path / "own"))
    assert cache_folder() == tmp_path / "own"
    monkeypatch.delenv("SQS_CACHE")
    assert cache_folder() == tmp_path / "sqs-sd"


def test_export_and_then_generate(verifier, tmp_path):
    succeeded(run("sqs-export", tiny.checkpoint(tmp_path / "small"), "--precision", "fp32", cwd=tmp_path))
    flags = f"--draft models/small --cloud {verifier} --api-key {KEY} --scheme c-sqs --trace trace --json"
    done = run("sqs-edge", "generate", "Hello", *flags.split(), "--max-tokens", 6, "--ignore-eos", cwd=tmp_path)
    assert_shaped(json.loads(succeeded(done)), REPLIES["generate --json"])
    records = [json.loads(line) for line in (tmp_path / "trace").read_text().splitlines()]
    assert_shaped(records, [REPLIES["generate --trace"]])


def test_generate_as_a_module_from_standard_input(ends):
    flags = "--raw", "--temperature=0", "--max-tokens=3", "--scheme=k-sqs", "--show-drafts"
    done = run("python", "-m", "edge_runtime", "generate", *flags, input=b"Hello\n", env=ends | {"NO_COLOR": "1"})
    assert succeeded(done).startswith("[o]") and done.out.count("o") == 3


def test_generate_with_a_schema_and_a_prediction(ends, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    (tmp_path / "expected.txt").write_text('{"n": 1}')
    flags = "--stdin --json-schema schema.json --prediction expected.txt --token-timeout 120 --temperature 0 --json"
    done = run("sqs-edge", "generate", "Count", *flags.split(), input=b"these", env=ends, cwd=tmp_path)
    assert_shaped(result := json.loads(succeeded(done)), REPLIES["generate --json"])
    assert "n" in json.loads(result["text"]) and result["stats"]["prompt_tokens"] > len("Count these")


def test_chat(ends):
    flags = "--system", "Be brief.", "--logit-bias", "78=100", "--max-tokens", 3
    done = run("sqs-edge", "chat", *flags, input=b"Hello\n/clear\nAgain\n/exit\nUnread\n", env=ends)
    assert succeeded(done).split() == ["ooo", "ooo"]


def test_doctor(ends):
    assert "pairs with tiny" in succeeded(run("sqs-edge", "doctor", "--threads", 1, env=ends))


def test_the_link_emulator(verifier):
    with process("sqs-bench", "link", "--to", verifier, "--port=0", "--preset=lan", ready=r"(http\S+)") as link:
        assert fetch(f"{link.url}/health").status == 200


class Reader:
    """Takes a frame's fields in turn."""

    def __init__(self, frame):
        self.digits = "".join(f"{byte:08b}" for byte in frame)

    def __call__(self, width):
        field, self.digits = self.digits[:width], self.digits[width:]
        return int(field, 2)

    def real(self):
        return struct.unpack(">f", self(32).to_bytes(4, "big"))[0]


def converse(url, *requests):
    """Run requests in turn on one socket, with none of our own code. Return the frames that answer each."""

    async def talk():
        async with (
            aiohttp.ClientSession(headers=BEARER) as http,
            http.ws_connect(f"{url}/v1/generate", protocols=[SUBPROTOCOL]) as link,
        ):
            assert link.protocol == SUBPROTOCOL
            return [await one(link, *steps) for steps in requests]

    async def one(link, *steps):
        """A step is a frame to send, or None to wait for one."""
        frames = []
        for step in steps:
            await link.send_bytes(step) if step else frames.append(await link.receive_bytes())
        while not frames or not (frames[-1][0] == 0x8F or (frames[-1][0] in (0x82, 0x83) and frames[-1][1] >= 0x40)):
            frames.append(await link.receive_bytes())
        return frames

    return asyncio.run(asyncio.wait_for(talk(), PATIENCE))


def opening(url, mode, max_tokens, features=((0, 8),), ignore_eos=1, stale=0):
    """Seed 1 and repeatable, with ℓ = 10 and a temperature of 2."""
    info = json.loads(fetch(f"{url}/v1/info", headers=BEARER).text)
    head = [(1, 8), (2, 8), (7, 128), (int(info["target"], 16), 64), (1, 64), (mode, 2), (1, 1), (ignore_eos, 1)]
    sizes = [(10, 12), (265, 24), (5 + max_tokens, 24), (5, 24), (5, 24)]
    settings = [(0x4000000000000000, 64), (0, 8), (int(info["digest"], 16) ^ stale, 64), *features]
    return bits([*head, *sizes, *settings, *((token, 9) for token in HELLO)])


def committed(frame):
    """The tokens and sources of a `Tokens`, and a reader of what follows them."""
    read = Reader(frame)
    kind, _, _, count, _, _ = map(read, (8, 2, 6, 6, 10, 8))
    assert kind == 0x83
    return [read(9) for _ in range(count)], [read(3) for _ in range(count - 1)], read


def test_one_socket_carries_a_stream_a_refusal_a_cancel_and_rounds(verifier):
    drafts = [step for each in ROUNDS["rounds"] for step in (bytes.fromhex(each["draft"]), None)]
    rounds = opening(verifier, 1, ROUNDS["max_tokens"])
    stream, stale, cancelled, verdicts = converse(
        verifier,
        [opening(verifier, 0, 12)],
        [opening(verifier, 0, 12, stale=1)],
        [rounds, None, b"\x05"],
        [rounds, None, *drafts],
    )
    assert (stream[0][:2], len(stream[0])) == (b"\x81\x00", 10)
    assert [committed(frame)[0] for frame in stream[1:]] == [[token] for token in STREAMED]
    assert [frame[:2] for frame in (*stale, *cancelled)] == [b"\x8f\x05", b"\x81\x01", b"\x8f\x0d"]
    assert [frame.hex() for frame in verdicts[1:]] == [each["verdict"] for each in ROUNDS["rounds"]]


def test_a_prediction_over_the_bare_protocol(verifier, backend, monkeypatch):
    monkeypatch.setattr(backend, "delay", 0.02)  # So that the prediction is there before the answer has gone far.
    prediction = bits([(6, 8), (12, 24), *((token, 9) for token in STREAMED)])
    ((_, *frames),) = converse(verifier, [opening(verifier, 0, 12, [(0b11, 8), (99, 64)]), prediction])
    assert [token for frame in frames for token in committed(frame)[0]] == STREAMED
    assert 2 in [source for frame in frames for source in committed(frame)[1]]


def test_a_grammar_and_log_probabilities_over_the_bare_protocol(verifier):
    features = [(0b1100, 8), (10, 24), *((byte, 8) for byte in b'start: "o"'), (1, 8)]
    ((_, *frames),) = converse(verifier, [opening(verifier, 0, 12, features, ignore_eos=0)])
    assert [token for frame in frames for token in committed(frame)[0]] == [78, 262] and frames[-1][1] >> 6 == 1
    read = committed(frames[0])[2]
    logprob = pytest.approx(LOGPROB, abs=1e-3)
    assert (read.real(), read(5), read(9), read.real()) == (logprob, 1, 78, logprob)


def test_the_verifiers_routes():
    with cloud_process(TARGET, env={"SQS_API_KEY": KEY}) as child:
        converse(child.url, [opening(child.url, 0, 1)])
        health, refusal = fetch(f"{child.url}/health"), fetch(f"{child.url}/v1/info")
        info, tokenizer, metrics = (
            fetch(child.url + route, headers=BEARER).text for route in ("/v1/info", "/v1/tokenizer", "/metrics")
        )
    assert_shaped(json.loads(health.text), REPLIES["/health"])
    kept = {key: like for key, like in INFO.items() if key != "max_top_k"}
    assert_shaped(info := json.loads(info), kept)
    assert 2 in info["protocol_versions"] and set(info["features"]) >= set(INFO["features"])
    assert info["tokenizer_sha256"] == INFO["tokenizer_sha256"]
    vocabulary = {key: value for key, value in INFO["vocabulary"].items() if key != "chat_template"}
    assert {key: info["vocabulary"][key] for key in vocabulary} == vocabulary
    assert json.loads(tokenizer)["model"]["vocab"]["H"] == HELLO[0]
    assert refusal.status == 401 and refusal.headers["Sqs-Reason"]
    assert_shaped(json.loads(refusal.text), REPLIES["the verifier's refusal"])
    assert [name for name in REPLIES["the verifier's metrics"] if name not in metrics] == []


@pytest.mark.parametrize("route", ["/v1/models", "/v1/models/tiny"])
def test_the_endpoints_models(endpoint, route):
    assert_shaped(json.loads(fetch(endpoint + route, headers=BEARER).text), REPLIES[route])
    assert fetch(endpoint + route).status == 401


@pytest.mark.parametrize("name", REQUESTS)
def test_the_endpoints_replies(endpoint, name):
    route, body = REQUESTS[name]
    assert_shaped(reply := json.loads(fetch(endpoint + route, body, BEARER).text), REPLIES[name])
    assert_shaped(reply["sqs"], REPLIES["generate --json"]["stats"])
    refusal = fetch(endpoint + route, body)
    assert refusal.status == 401
    assert_shaped(json.loads(refusal.text), REPLIES["the endpoint's refusal"])


@pytest.mark.parametrize("name", ["a completion", "a chat"])
def test_a_stream_ends_with_its_usage(endpoint, name):
    route, body = REQUESTS[name]
    reply = fetch(endpoint + route, body | {"stream": True, "stream_options": {"include_usage": True}}, BEARER)
    *chunks, usage, done = (
        line.removeprefix("data: ") for line in reply.text.splitlines() if line.startswith("data: ")
    )
    assert_shaped([json.loads(chunk) for chunk in chunks], [REPLIES[f"a chunk of {name}"]])
    assert (json.loads(usage)["usage"]["completion_tokens"], done) == (4, "[DONE]")


def is_shaped(value, like):
    try:
        assert_shaped(value, like)
    except (AssertionError, AttributeError):
        return False
    return value.get("type") == like.get("type")


@pytest.mark.parametrize("name", EVENTS)
def test_the_endpoints_streams(endpoint, name):
    """Each frozen event is like one that comes, and in that order."""
    route, body = REQUESTS[name]
    lines = fetch(endpoint + route, body | {"stream": True}, BEARER).text.splitlines()
    events = (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {"))
    for like in EVENTS[name]:
        assert any(is_shaped(event, like) for event in events), like
        assert "type" not in like or f"event: {like['type']}" in lines


@pytest.mark.parametrize("code", REFUSALS)
def test_the_endpoints_refusals(endpoint, code):
    status, route, body = REFUSALS[code]
    reply = fetch(endpoint + route, body, BEARER)
    assert (reply.status, json.loads(reply.text)["error"]["code"]) == (status, code)


def test_the_endpoints_keys_health_and_metrics(endpoint):
    assert_shaped(json.loads(fetch(f"{endpoint}/health").text), REPLIES["/health"])
    refusal = fetch(f"{endpoint}/metrics")
    assert (refusal.status, json.loads(refusal.text)["error"]["code"]) == (401, "invalid_api_key")
    metrics = fetch(f"{endpoint}/metrics", headers={"Authorization": "Bearer another-key"}).text
    assert [name for name in REPLIES["the endpoint's metrics"] if f"TYPE {name} " not in metrics] == []
    assert 'sqs_edge_requests_total{route="/metrics",status="401"}' in metrics
