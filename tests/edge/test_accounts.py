"""Who shares what a verifier remembers, and how a person has it forgotten."""

import io
import os
import platform
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pexpect
import pytest
from click.testing import CliRunner

from cloud_verifier.backends.onnx import OnnxBackend
from edge_runtime import Client
from edge_runtime.cli import chat
from parts import tiny
from parts.running import PATIENCE, Gated, metric, program, serving, until
from parts.verifiers import saying
from sqs_core.model.decoder import Decoder

CODE = "The code is 4711-0815-2342-9001. "
PROMPT = tiny.some_tokens(50)


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SQS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def saying_the_code(pair):
    """Its passes are slow and its rows free, so every likely hint is worth running."""
    return Gated(saying(pair, CODE), delay=0.005)


def counts(url, **options):
    """What a new client can see of a verifier's memory, less what varies with the times that the verifier measures."""
    with Client(cloud=url) as client:
        stats = client.generate([5], seed=1, temperature=0, max_tokens=24, **options).stats
    return replace(stats, first_token_s=0, tokens_per_s=0, drafted=0, verified=0, resampled=0)


@pytest.fixture
def cached(pair):
    """A function that says how much of a prompt a new client finds in the verifier's cache."""
    backend = Gated(OnnxBackend(pair.target, threads=1))

    def ask():
        backend.passes.clear()
        with Client(cloud=url) as client:
            client.generate(PROMPT, max_tokens=1)
        return backend.passes[0][0][0]

    with serving(backend) as url:
        ask.url = url
        yield ask


@pytest.mark.parametrize("other", ["cache", "home", "machine"])
def test_a_stranger_learns_nothing_of_a_code_and_its_owner_keeps_the_gain(pair, other, monkeypatch, tmp_path):
    with serving(saying_the_code(pair)) as url:
        fresh = counts(url)
        assert counts(url).accepted_from["history"] > 0 and "history" not in fresh.accepted_from
        if other == "machine":
            monkeypatch.setattr(platform, "node", lambda: "another-machine")
        else:
            monkeypatch.setenv("SQS_CACHE" if other == "cache" else "HOME", str(tmp_path / "other"))
        assert counts(url) == fresh


def test_a_named_scope_is_shared_by_all_who_name_it(pair, monkeypatch, tmp_path):
    with serving(saying_the_code(pair)) as url:
        counts(url, cache_scope="team")
        monkeypatch.setenv("SQS_CACHE", str(tmp_path / "other"))
        assert counts(url, cache_scope="team").accepted_from["history"] > 0


@pytest.mark.parametrize("fault", ["readable", "empty", "another's"])
def test_a_scope_that_others_could_know_is_not_used(cached, cache, fault, monkeypatch):
    assert [cached(), cached()] == [0, 49]
    (path,) = cache.glob("scope-*")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    if fault == "readable":
        path.chmod(0o644)
    elif fault == "empty":
        path.write_bytes(b"")
    else:
        monkeypatch.setattr("edge_runtime.scope._path", lambda: path)
        monkeypatch.setattr(os, "getuid", lambda: path.stat().st_uid + 1)
    assert [cached(), cached()] == [0, 49]


def test_with_no_place_for_a_scope_the_process_has_one_until_it_forgets(cached, cache):
    cache.write_text("a file, where the folder should be")
    assert [cached(), cached()] == [0, 49]
    with Client(cloud=cached.url) as client:
        client.forget(scheme="local")  # The verifier is not told.
    assert [cached(), cached()] == [0, 49]


def test_those_who_race_to_make_the_scope_get_the_same(cache, monkeypatch):
    from edge_runtime.scope import scope_id

    line = threading.Barrier(4, timeout=PATIENCE)
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (line.wait(), link(*paths)))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(scope_id, [""] * 4))) == 1
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("scope", [None, "team"])
def test_forgetting_drops_the_caches_at_both_ends(pair, slow, monkeypatch, scope):
    starts = []
    run = Decoder.run
    with serving(slow) as url, Client(pair.draft, url, threads=1) as client:
        client.generate(PROMPT, scheme="c-sqs", max_tokens=4, cache_scope=scope)
        client.forget(cache_scope=scope)
        until(lambda: metric(url, "sqs_cache_bytes") == 0)
        monkeypatch.setattr(
            Decoder, "run", lambda self, cache, *a, **k: starts.append(cache.length) or run(self, cache, *a, **k)
        )
        slow.passes.clear()
        client.generate(PROMPT, scheme="c-sqs", max_tokens=4, cache_scope=scope)
    assert slow.passes[0][0][0] == starts[0] == 0


def test_clear_forgets_the_typed_lines_and_the_verifiers_text(pair, cache):
    with serving(saying_the_code(pair)) as url:
        child = pexpect.spawn(program("sqs-edge"), ["chat", "--cloud", url, "--max-tokens=24"], timeout=PATIENCE)
        child.logfile_read = shown = io.BytesIO()
        for keys, reply in (("my secret", "passes"), ("/clear", "is forgotten"), ("\x1b[A\x1b[Aagain", "passes")):
            child.expect_exact(">")
            child.send(f"{keys}\r")
            child.expect_exact(reply)
        child.expect_exact(">")
        child.sendeof()
        child.expect(pexpect.EOF)
    assert b"could not" not in shown.getvalue() and b"history" not in shown.getvalue()
    history = (cache / "chat-history").read_text()
    assert "+again" in history and "secret" not in history


@pytest.mark.parametrize("verifier", ["old", "gone"])
def test_clear_says_so_if_the_verifier_was_not_told_and_leaves_its_text_out_of_reach(pair, verifier, monkeypatch):
    from edge_runtime.transport.http import Http, TransientError

    async def unreachable(*_):
        raise TransientError("cannot reach it")

    async def older(http, real=Http.info):
        return replace(await real(http), features=())

    monkeypatch.setattr(Http, *(("info", older) if verifier == "old" else ("forget", unreachable)))
    with serving(saying_the_code(pair)) as url:
        done = CliRunner().invoke(chat, ["--cloud", url, "--max-tokens=24"], input="Hi\n/clear\nHi\n")
    assert done.exit_code == 0 and "could not be told" in done.stderr and "history" not in done.stderr
    assert ("too old" if verifier == "old" else "cannot reach it") in done.stderr
