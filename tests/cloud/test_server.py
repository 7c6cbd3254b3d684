"""The verifier as another client would meet it."""

import asyncio
import json
import os
import ssl
import threading
from dataclasses import replace

import aiohttp
import pytest
import trustme

from cloud_verifier.serving.limits import Limits
from cloud_verifier.serving.server import Verifier
from edge_runtime import Client, LinkError
from parts import tiny
from parts.peers import verifier
from parts.running import background, cloud_process, fetch, metric, port_of, refused, run, serving, succeeded, until
from parts.tables import opening
from sqs_core.plumbing.web.listening import listening
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec, is_last
from sqs_core.wire.errors import Code

CODEC = Codec(tiny.SIZE)


def open_frame(url, **changes):
    target = int(json.loads(fetch(f"{url}/v1/info").text)["target"], 16)
    return CODEC.encode(replace(opening(tiny.SIZE, 400, target=target, mode=m.Mode.ROUNDS, ignore_eos=True), **changes))


def connect(session, url, **settings):
    return session.ws_connect(f"{url}/v1/generate", protocols=[m.SUBPROTOCOL], **settings)


async def last_words(socket):
    async for message in socket:
        if is_last(message.data):
            return CODEC.decode(message.data)
    return None


def exchange(url, frames):
    async def talk():
        async with aiohttp.ClientSession() as session, connect(session, url, compress=15) as socket:
            assert not socket.compress
            for frame in frames:
                await (socket.send_str if isinstance(frame, str) else socket.send_bytes)(frame)
            return await last_words(socket)

    return asyncio.run(talk())


def test_health_is_503_while_loading_then_200(slow):
    loaded = threading.Event()
    with background() as there:

        async def start():
            served = Verifier(Limits())
            there.stack.push_async_callback(served.stop)
            there.loading = asyncio.create_task(served.load(lambda: loaded.wait() and slow))
            return await there.stack.enter_async_context(listening(served.app, "127.0.0.1", 0))

        url = there.call(start())
        assert fetch(f"{url}/health").status == fetch(f"{url}/v1/info").status == 503
        threading.Timer(0.2, loaded.set).start()
        with Client(cloud=url) as client:  # An edge waits for it.
            assert client.generate("Hi", scheme="cloud", max_tokens=1).stats.tokens == 1
        assert fetch(f"{url}/health").status == 200


def test_info_describes_the_target(cloud):
    info = json.loads(fetch(f"{cloud}/v1/info").text)
    assert (info["model"], info["precision"], info["context_length"]) == ("target", "fp32", 512)
    assert (info["vocabulary"]["end_tokens"], info["vocabulary"]["chat_template"]) == ([tiny.END], tiny.TEMPLATE)
    assert info["protocol_versions"] == [2] and info["limits"]["frame_bytes"] == m.MAX_FRAME


def test_a_bad_frame_ends_only_its_own_request(pair, slow):
    with serving(slow, hint_frames_per_s=50) as url, Client(pair.draft, url) as client:
        bystander, hints = (
            client.stream("Hi", scheme="c-sqs", max_tokens=100, ignore_eos=True),
            m.Hints(1, (m.Hint(0, 1, 1),)),
        )
        next(bystander)
        for frames, code in [
            ([b"\x01\x09"], Code.UNSUPPORTED_VERSION),
            ([open_frame(url, target=1)], Code.WRONG_TARGET),
            ([open_frame(url), b"\x02\x01\x81\x00"], Code.MALFORMED),
            ([open_frame(url), CODEC.encode(hints)], Code.OUT_OF_ORDER),
            ([open_frame(url), bytes(m.MAX_FRAME + 1)], Code.TOO_LARGE),
            ([open_frame(url, mode=m.Mode.STREAM), *[CODEC.encode(hints)] * 2000], Code.TOO_FAST),
        ]:
            assert exchange(url, frames).code == code
        assert list(bystander)[-1].result.stats.reconnects == 0
        until(lambda: metric(url, "sqs_active_requests") == metric(url, "sqs_cache_bytes") == 0)


def test_a_hang_up_ends_its_request(slow):
    async def hang_up(url, frame):
        async with aiohttp.ClientSession() as session, connect(session, url) as socket:
            await socket.send_bytes(frame)
            await socket.receive()

    with serving(slow) as url:
        asyncio.run(hang_up(url, open_frame(url)))
        until(lambda: metric(url, "sqs_requests_total", outcome="disconnected") == 1)
        assert metric(url, "sqs_active_requests") == 0


def test_resuming_replaces_the_old_request(cloud):
    async def talk(frame):
        async with aiohttp.ClientSession() as session, connect(session, cloud) as old:
            await old.send_bytes(frame)
            await old.receive()
            async with connect(session, cloud) as new:
                await new.send_bytes(frame)
                return await last_words(old), CODEC.decode((await new.receive()).data)

    failure, ready = asyncio.run(talk(open_frame(cloud)))
    assert failure.code == Code.REPLACED and isinstance(ready, m.Ready)


def test_a_verifier_at_its_limit_of_connections_says_when_to_retry(slow):
    with verifier(slow, connections=1) as site:
        site.connect().hold()
        with pytest.raises(aiohttp.WSServerHandshakeError) as caught:
            site.connect()
    assert (caught.value.status, caught.value.headers["Retry-After"]) == (503, "1")


@pytest.mark.parametrize(
    "header", ["X-Forwarded-For: 127.0.0.1", "Forwarded: for=x", "Host: evil.test", "Origin: https://evil.test"]
)
def test_a_keyless_verifier_refuses_proxies_and_web_pages(cloud, slow, header):
    headers = dict([header.split(": ")])
    assert {fetch(f"{cloud}/{route}", headers=headers).status for route in ("v1/info", "v1/generate", "metrics")} == {
        403
    }
    with serving(slow, no_auth=True) as url:
        assert fetch(f"{url}/v1/info", headers=headers).status == 200


def test_keys_tls_and_logs(pair, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    (keys := tmp_path / "keys").write_bytes("# edges\r\nkey-from-file\r\n\r\n".encode("utf-16"))
    (own := tmp_path / "key").write_text("key-from-environment\n")
    flags = "--tls-cert", pem, "--api-key-file", keys, "--log-json"
    variable = {"SQS_API_KEY": "key-from-elsewhere key-from-environment  # laptop"}
    with cloud_process(pair.target.folder, *flags, env=variable) as server:
        edge = (
            "sqs-edge",
            "generate",
            "a private prompt",
            "--max-tokens=3",
            "--draft",
            pair.draft,
            "--cloud",
            server.url,
        )
        succeeded(run(*edge, "--ca-file", ca, "--api-key-file", own))
        refused(run(*edge, "--api-key=key-from-file"), "--ca-file")
        refused(run(*edge, "--ca-file", ca, "--api-key=key-from-nowhere"), "401", "--api-key")
        with Client(pair.draft, server.url.replace("https", "wss"), ca_file=ca, api_key="key-from-file\n") as client:
            assert client.generate("Hi", max_tokens=1).stats.tokens == 1
        with Client(pair.draft, server.url, ca_file=ca) as client, pytest.raises(LinkError, match="key is required"):
            client.generate("Hi")
        trusting = ssl.create_default_context(cafile=ca)
        assert [fetch(f"{server.url}/{route}", context=trusting).status for route in ("health", "metrics")] == [
            200,
            401,
        ]
        for key, status in (("key-from-elsewhere", 200), ("#", 401), ("laptop", 401)):
            assert fetch(f"{server.url}/metrics", None, {"Authorization": f"Bearer {key}"}, trusting).status == status
        until(lambda: sum('"request"' in line for line in server.log) == 2)
    warning, *events = (json.loads(line)["event"] for line in server.log)
    assert "SQS_API_KEY has 2 words" in warning and events == ["loading", "ready", "request", "request"]
    assert "key-from" not in "".join(server.log) and "private" not in "".join(server.log)


def test_mistakes_at_start_up_are_one_line(pair, cloud):
    refused(run("sqs-cloud", pair.target.folder, "--host=0.0.0.0"), "--api-key", "--no-auth")
    image = {"SQS_HOST": "0.0.0.0"}  # As in the Dockerfile. The flag overrides it.
    refused(run("sqs-cloud", pair.target.folder, env=image), "--api-key", "--no-auth")
    taken = run("sqs-cloud", pair.target.folder, "--host=127.0.0.1", "--port", port_of(cloud), env=image)
    refused(taken, os.strerror(98), "--port")
    refused(run("sqs-cloud", pair.target.folder, "--port=0", "--precision=int8"), "bundle in fp32")


def test_metrics_agree_with_the_edge(pair, slow):
    with serving(slow) as url, Client(pair.draft, url) as client:
        stats = client.generate("Hi", scheme="c-sqs", max_tokens=30, ignore_eos=True).stats
        until(lambda: metric(url, "sqs_requests_total", outcome="length") == 1)
        assert [metric(url, f"sqs_{name}_total") for name in ("tokens", "accepted_tokens")] == [30, stats.accepted]
        assert metric(url, "sqs_frame_bytes_total") == stats.uplink_bytes + stats.downlink_bytes
        assert metric(url, "sqs_first_token_seconds_count") == 1 and metric(url, "sqs_passes_total") >= stats.passes
