"""Links that break, and verifiers that stop. A request takes the defaults, unless the fault needs another scheme.

`make test-llama` runs them all again on a GGUF file, with processes from a wheel that has only the extra [llama].
"""

import asyncio
import gc
import itertools
import json
import os
import random
import signal
import socket
import ssl
import string
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

from cloud_verifier.backends import BackendOptions
from cloud_verifier.backends.choice import load
from edge_runtime import Client, InputError, LinkError, ModelError, ProtocolError
from parts import ggufs
from parts.faults import Openings, slow_cloud_process
from parts.running import (
    Gated,
    background,
    cloud_process,
    emulated,
    fetch,
    metric,
    port_of,
    program,
    run,
    serving,
    until,
)
from parts.verifiers import record_routes, saying
from sqs_bench.links import Profile
from sqs_core.model.decoder import Decoder

OTHER_SCHEMES = ["qs", "k-sqs", "c-sqs", "coupled", "cloud"]
LONG = {"max_tokens": 450, "ignore_eos": True}
SEEDED = {"seed": 7, "temperature": 1, **LONG}


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SQS_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def target(pair, tmp_path_factory):
    """Makes backends and processes. `rounded` is at 8 bits, where the shape of a pass could change a seeded text."""
    exact = BackendOptions(str(pair.target.folder), threads=1)
    rounded = BackendOptions(str(pair.int8.folder), threads=1)
    commands, place = Path(), {}
    if environment := os.environ.get("SQS_TEST_LLAMA"):
        folder = tmp_path_factory.mktemp("llama")
        exact = BackendOptions(str(ggufs.write(pair.source, folder / "exact.gguf")), threads=1)
        rounded = BackendOptions(str(ggufs.write(pair.source, folder / "rounded.gguf", kind="Q8_0")), threads=1)
        commands = Path(environment, "bin").absolute()
        place = {"cwd": folder, "env": {"PYTHONPATH": ""}}
        assert "No module named 'torch'" in run(commands / "python", "-c", "import torch", **place).err
    return SimpleNamespace(
        exact=partial(load, exact),
        rounded=partial(load, rounded),
        process=partial(cloud_process, exact.model, name=commands / "sqs-cloud", **place),
        slow_process=partial(slow_cloud_process, exact.model, python=commands / "python", **place),
    )


@pytest.fixture(scope="module")
def cloud(target):
    with serving(target.exact()) as url:
        yield url


@pytest.fixture
def slow(target):
    return Gated(target.exact(), delay=0.01)


@pytest.fixture
def openings(monkeypatch):
    return Openings(monkeypatch)


def disturbed(client, link, backend, **options):
    """Yield the results of requests, until 100 cuts and stalls have fallen on them."""
    rng, faults, reconnects = random.Random(0), 0, 0

    def disturb(batch):  # In mid-pass, so that each fault falls within a live request.
        nonlocal faults
        if faults < 100 and rng.random() < 0.25:
            faults += 1
            link.cut() if rng.random() < 0.6 else link.stall(rng.uniform(0.005, 0.05))

    while faults < 100:
        backend.fault = disturb
        *pieces, last = client.stream("Hi", **options)
        backend.fault = None
        assert [piece.token_id for piece in pieces] == last.result.token_ids
        assert "".join(piece.text for piece in [*pieces, last]) == last.result.text
        reconnects += last.result.stats.reconnects
        yield last.result
    assert reconnects > 25


@pytest.mark.parametrize("drafts", [False, True], ids=["no draft", "a draft"])
def test_100_cuts_and_stalls_change_no_text(pair, target, drafts, openings, monkeypatch):
    backend = Gated(target.exact())
    routes, sources = record_routes(monkeypatch), set()
    with (
        serving(backend) as url,
        emulated(url, Profile(2, 1e6, 1e6)) as link,
        Client(pair.draft if drafts else None, link.url, threads=1) as client,
    ):
        for result in disturbed(client, link, backend, **LONG):
            expected = openings.undisturbed(client, result)
            assert (result.token_ids, result.text) == (expected.token_ids, expected.text)
            sources |= result.stats.accepted_from.keys()
    assert sources - {"draft"}, "the verifier's own hints took no part"
    assert routes.count("info") == routes.count("tokenizer") == 1


@pytest.mark.parametrize("scheme", ["auto", *OTHER_SCHEMES])
def test_100_cuts_and_stalls_change_no_seeded_text(pair, target, scheme):
    backend = Gated(target.rounded())
    with (
        serving(backend) as url,
        emulated(url, Profile(2, 1e6, 1e6)) as link,
        Client(pair.draft, link.url, threads=1) as client,
    ):
        expected = client.generate("Hi", scheme=scheme, **SEEDED)
        for result in disturbed(client, link, backend, scheme=scheme, **SEEDED):
            assert (result.token_ids, result.text) == (expected.token_ids, expected.text)


def test_a_cut_during_a_slow_draft_step_loses_no_round(pair, cloud, monkeypatch):
    run, steps = Decoder.run, itertools.count()

    def cutting(*arguments, **options):
        if next(steps) in (2, 5, 9):
            link.cut()
            time.sleep(0.3)  # Longer than the wait before reconnecting.
        return run(*arguments, **options)

    options = {**SEEDED, "scheme": "c-sqs", "max_tokens": 30, "draft_length": 1}
    with emulated(cloud) as link, Client(pair.draft, link.url) as client:
        expected = client.generate("Hi", **options).token_ids
        monkeypatch.setattr(Decoder, "run", cutting)
        result = client.generate("Hi", **options)
    assert result.token_ids == expected and 1 <= result.stats.reconnects <= 3


def test_closing_a_client_ends_its_open_streams_quietly(pair, slow, caplog):
    gc.collect()  # What earlier tests left behind may log as it goes.
    caplog.clear()
    with serving(slow) as url:
        with Client(pair.draft, url) as client:
            next(stream := client.stream("Hi", **LONG))
        until(lambda: metric(url, "sqs_active_requests") == 0)
        assert metric(url, "sqs_tokens_total") < 450 and not caplog.records
        with pytest.raises(InputError, match="closed"):
            next(stream)


def test_a_long_stall_is_noticed_and_resumed(pair, slow, openings):
    with serving(slow) as url, emulated(url) as link, Client(pair.draft, link.url, patience=3) as client:
        stalls = [2.5]
        slow.fault = lambda _: len(slow.passes) > 5 and stalls and link.stall(stalls.pop())
        result = client.generate("Hi", max_tokens=60, ignore_eos=True)
        assert result.token_ids == openings.undisturbed(client, result).token_ids and result.stats.reconnects > 0


def test_kill_9_and_a_restart_change_no_text(pair, target, cloud, openings):
    seeded = [SEEDED | {"scheme": scheme, "max_tokens": 200} for scheme in OTHER_SCHEMES]
    with (
        target.slow_process() as first,
        emulated(first.url, Profile(4, 1e6, 100)) as link,
        Client(pair.draft, link.url, threads=1, patience=120) as client,
    ):
        streams = [*(client.stream("Hi", **options) for options in seeded), client.stream("Hello", **LONG)]
        with ThreadPoolExecutor(len(streams)) as pool:
            assert all(piece.token_id is not None for piece in pool.map(next, streams))
        first.kill()
        first.wait()
        link.cut()  # What the thin downlink still holds is lost.
        with target.process("--port", port_of(first.url)):
            results = [list(stream)[-1].result for stream in streams]
    with Client(pair.draft, cloud, threads=1) as calm:
        expected = [*(calm.generate("Hi", **options) for options in seeded), openings.undisturbed(calm, results[-1])]
    assert [result.token_ids for result in results] == [result.token_ids for result in expected]
    assert all(result.stats.reconnects for result in results)


def test_another_target_refuses_to_resume(pair, target, slow):
    with (
        serving(slow) as url,
        serving(target.rounded()) as other,
        emulated(url) as link,
        Client(pair.draft, link.url) as client,
    ):
        next(stream := client.stream("Hi", **LONG))
        link.emulator._upstream = "127.0.0.1", port_of(other)
        link.cut()
        with pytest.raises(ProtocolError, match="another target"):
            list(stream)
        assert client.generate("Hi", max_tokens=1).stats.precision in ("int8", "Q8_0")


def test_a_pass_that_outlasts_three_heartbeats_keeps_the_link(pair, slow):
    with serving(slow, heartbeat_s=1.6) as url, Client(pair.draft, url, patience=9.6) as client:
        slow.delay = 5
        assert client.generate("Hi", max_tokens=1).stats.reconnects == 0


@pytest.mark.parametrize("scheme", [None, "c-sqs"])
def test_an_edge_that_vanishes_frees_its_cache(pair, slow, scheme):
    slow.delay = 0.05
    with serving(slow, heartbeat_s=0.3) as url, emulated(url) as link, Client(pair.draft, link.url) as client:
        next(stream := client.stream("Hi", scheme=scheme, **LONG))
        link.stall(600)
        until(lambda: metric(url, "sqs_active_requests") == 0)
        until(lambda: metric(url, "sqs_cache_bytes") == 0)  # A pass may still be using it.
        assert metric(url, "sqs_cache_kept_bytes") == 0 and metric(url, "sqs_tokens_total") < 450
        stream.close()


@pytest.mark.parametrize("scheme", [None, "c-sqs"])
def test_sigterm_drains(pair, target, scheme):
    with target.slow_process() as server, emulated(server.url, Profile(10, 1e6, 1e6)) as link:
        with Client(pair.draft, link.url) as client:
            next(stream := client.stream("Hi", scheme=scheme, max_tokens=200, ignore_eos=True))
            server.send_signal(signal.SIGTERM)
            until(lambda: fetch(f"{server.url}/health").status == 503)
            stats = list(stream)[-1].result.stats
        assert (stats.tokens, stats.reconnects, server.wait()) == (200, 0, 0)


@pytest.mark.parametrize("flags", [["--json"], ["--json", "--fallback=local"], ["--fallback=local"]])
def test_when_the_cloud_is_gone_for_good_the_text_so_far_is_kept(pair, slow, flags):
    with serving(slow) as url:
        command = [program("sqs-edge"), "generate", "Hi", "--ignore-eos", "--max-tokens=400", "--patience=1", *flags]
        child = subprocess.Popen([*command, "--draft", pair.draft, "--cloud", url], stdout=-1, stderr=-1)
        until(lambda: metric(url, "sqs_tokens_total") > 10)
    out, err = (data.decode() for data in child.communicate())
    if flags == ["--json"]:
        assert child.returncode == 1 and "gave up after 1 s" in err and 10 <= len(json.loads(out)["token_ids"]) < 400
    elif "--json" in flags:
        stats = json.loads(out)["stats"]
        assert child.returncode == 0 and stats["tokens"] == 400 and 10 <= stats["local_from"] < 400
    else:
        assert child.returncode == 0 and "the text is the draft's own" in err and "wrote alone from token" in err


def test_with_no_cloud_at_all_only_the_fallback_answers(pair):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with Client(pair.draft, f"127.0.0.1:{closed.getsockname()[1]}") as client:
            with pytest.raises(LinkError, match="cannot connect"):
                client.generate("Hi")
            result = client.generate("Hi", fallback="local", max_tokens=5, ignore_eos=True)
    assert (result.scheme, result.stats.local_from, result.stats.model) == ("local", 0, "draft")


def test_an_answer_that_the_draft_wrote_whole_bears_its_name(pair, slow):
    with serving(slow) as url:
        client = Client(pair.draft, url, patience=0.3)
        client.room("Hi")
    with client:
        result = client.generate("Hi", fallback="local", max_tokens=5, ignore_eos=True)
    assert (result.scheme, result.stats.local_from, result.stats.model) == ("local", 0, "draft")


def test_text_held_back_for_a_stop_string_survives_a_failure(pair):
    backend = Gated(saying(pair, string.ascii_uppercase))
    pieces = []
    with serving(backend) as url, Client(pair.draft, url) as client, pytest.raises(ProtocolError, match="broken"):

        def fault(batch):
            if len(batch[0].text) > 2:
                raise ModelError("broken")

        backend.fault = fault
        for piece in client.stream([1], stop=string.ascii_uppercase):
            pieces.append(piece.text)
    *held, released = pieces
    assert len(held) >= 2 and not any(held) and released == string.ascii_uppercase[: len(held)]


def test_https_proxy_and_no_proxy_apply_to_wss(pair, slow, tmp_path):
    authority, tls, tunnels = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), []
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    async def pipe(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def tunnel(reader, writer):
        tunnels.append((await reader.readuntil(b"\r\n\r\n")).split()[0])
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port_of(url))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer), return_exceptions=True)

    with serving(slow, tls=tls) as url, background() as there:
        proxy = there.call(asyncio.start_server(tunnel, "127.0.0.1", 0))
        edge = "generate", "Hi", "--max-tokens=2", "--draft", pair.draft, "--ca-file", tmp_path / "ca.pem"
        for bypass, expected in (("127.0.0.1", set()), ("other.test", {b"CONNECT"})):
            env = {"https_proxy": f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}", "no_proxy": bypass}
            assert run("sqs-edge", *edge, "--cloud", url.replace("https", "wss"), env=env).code == 0
            assert set(tunnels) == expected
        there.loop.call_soon_threadsafe(proxy.close)
