"""Real bundles, ONNX Runtime and sockets, through the Python API."""

import asyncio
import gc
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest

from cloud_verifier.backends import BackendOptions
from cloud_verifier.backends.onnx import OnnxBackend
from cloud_verifier.backends.torch import TorchBackend
from edge_runtime import AsyncClient, Client, InputError, LinkError, ModelError, ProtocolError
from edge_runtime.transport.http import parse_url
from parts import tiny
from parts.running import PATIENCE, Gated, emulated, metric, serving, until
from parts.tables import scripted
from parts.verifiers import table_backend
from sqs_bench.links import Profile
from sqs_core.model.decoder import Decoder

ROUNDS = ["qs", "k-sqs", "c-sqs"]
SCHEMES = [*ROUNDS, "coupled", "auto", "cloud"]
PROMPT = tiny.some_tokens(90)  # Longer than a chunk of prefill, on both ends.


@pytest.mark.parametrize("backend", ["onnx", "torch"])
@pytest.mark.parametrize("penalty", [1.0, 1.4])
def test_greedy_text_is_that_of_transformers(pair, backend, penalty):
    expected = tiny.greedy(pair.source, PROMPT, 60, repetition_penalty=penalty)
    served = OnnxBackend(pair.target) if backend == "onnx" else TorchBackend(BackendOptions(str(pair.source)))
    with serving(served) as url, Client(pair.draft, url) as client:
        for scheme in SCHEMES:
            result = client.generate(PROMPT, scheme=scheme, temperature=0, max_tokens=60, repetition_penalty=penalty)
            assert result.token_ids == expected, scheme
            assert scheme not in ROUNDS or (result.stats.accepted > 10 and result.stats.resampled > 0)


@pytest.mark.parametrize("precision", ["target", "int8"])
def test_with_one_seed_coupled_and_cloud_agree_for_every_draft_and_link(pair, precision):
    options, hits = {"seed": 5, "max_tokens": 30, "temperature": 1, "ignore_eos": True}, 0
    with serving(Gated(OnnxBackend(getattr(pair, precision), threads=1), delay=0.02)) as url:
        with Client(cloud=url) as alone:
            expected = alone.generate(PROMPT, scheme="cloud", **options).token_ids
        for profile in (Profile(0, 1e6, 1e6), Profile(30, 200, 200, jitter_ms=10)):
            for draft in (pair.draft, pair.useless, pair.int8.folder):
                with emulated(url, profile) as link, Client(draft, link.url, threads=1) as client:
                    result = client.generate(PROMPT, **options)
                    assert (result.scheme, result.token_ids) == ("coupled", expected)
                    hits += result.stats.accepted
    assert hits > 0


@pytest.mark.parametrize("scheme", [*SCHEMES, "local"])
def test_a_seed_fixes_the_text_and_the_counts_add_up(client, scheme):
    first, again, other = (
        client.generate("Hi", scheme=scheme, seed=s, max_tokens=40, ignore_eos=True) for s in (1, 1, 2)
    )
    assert first.token_ids == again.token_ids != other.token_ids
    stats = first.stats
    assert (stats.tokens, first.finish_reason, first.text) == (40, "length", tiny.tokenizer().decode(first.token_ids))
    if scheme == "local":
        assert (stats.passes, stats.uplink_bytes, stats.local_from, stats.model) == (0, 0, 0, "draft")
    else:
        assert 40 <= stats.accepted + stats.passes <= 41 and stats.resampled <= stats.passes
        assert stats.accepted <= stats.verified <= stats.drafted and stats.uplink_bits < 8 * stats.uplink_bytes


@pytest.mark.parametrize("count", range(1, 7))
def test_exactly_max_tokens_are_delivered_and_counted(pair, cloud, count):
    with Client(pair.target.folder, cloud) as client:
        result = client.generate(PROMPT, scheme="k-sqs", draft_length=4, max_tokens=count, temperature=0)
    assert len(result.token_ids) == result.stats.tokens == count


@pytest.mark.parametrize(("draft_width", "target_width"), [(tiny.SIZE, 320), (320, tiny.SIZE), (320, 320)])
def test_padding_rows_are_never_emitted(draft_width, target_width, tmp_path):
    draft, target = (tiny.checkpoint(tmp_path / n, vocab_size=w) for n, w in (("d", draft_width), ("t", target_width)))
    for backend in (OnnxBackend(tiny.bundle(target)), TorchBackend(BackendOptions(str(target)))):
        with serving(backend) as url, Client(tiny.bundle(draft).folder, url) as client:
            for scheme in ("qs", "coupled", "local"):
                result = client.generate("a", scheme=scheme, temperature=50, max_tokens=60, ignore_eos=True)
                assert len(result.token_ids) == 60 and max(result.token_ids) < tiny.SIZE


def test_a_draft_may_have_other_special_tokens(cloud, client, tmp_path):
    fewer = tiny.checkpoint(tmp_path / "fewer", words=tiny.tokenizer(["</s>"]), ends=5, vocab_size=tiny.SIZE - 2)
    with Client(tiny.bundle(fewer).folder, cloud) as other:
        options = {"scheme": "c-sqs", "temperature": 0, "max_tokens": 20}
        assert other.generate("Hi", **options).token_ids == client.generate("Hi", **options).token_ids


@pytest.mark.parametrize("scheme", ["qs", "coupled", "cloud", "local"])
def test_each_of_several_end_tokens_stops_the_text(pair, scheme, tmp_path):
    text = tiny.greedy(pair.source, PROMPT, 8)
    assert len(set(text[:4])) == 4
    bundle = tiny.bundle(tiny.checkpoint(tmp_path / "model", ends=[text[3], text[1]]))
    with serving(OnnxBackend(bundle)) as url, Client(bundle.folder, url) as client:
        for start, cap in ((0, 2), (0, 3), (0, 50), (2, 2), (2, 50)):
            result = client.generate(
                PROMPT + text[:start], scheme=scheme, temperature=0, max_tokens=cap, draft_length=6
            )
            assert (result.token_ids, result.finish_reason) == (text[start : start + 2], "stop")
            assert result.text == tiny.tokenizer().decode(text[start : start + 1])


@pytest.mark.parametrize("scheme", ["c-sqs", "auto"])
def test_the_target_carries_on_past_the_drafts_context(pair, cloud, scheme):
    for context in (40, 100):
        with Client(pair.draft, cloud, context=context) as client:
            result = client.generate(PROMPT, scheme=scheme, temperature=0, max_tokens=30)
        assert result.token_ids == tiny.greedy(pair.source, PROMPT, 30)


@pytest.mark.parametrize("scheme", ["c-sqs", "cloud"])
def test_a_stop_string_ends_the_request(pair, scheme):
    script = tiny.tokenizer().encode("abDEFGHIJk").ids
    with serving(table_backend(pair, scripted(tiny.SIZE, script))) as url, Client(pair.draft, url) as client:
        result = client.generate([0], scheme=scheme, stop="DEFGHIJ")
        assert (result.text, result.token_ids, result.finish_reason) == ("ab", script[:6], "stop")
        until(lambda: metric(url, "sqs_active_requests") == 0)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_are_a_clear_error(pair, value, monkeypatch):
    backend = table_backend(pair, lambda text: np.full(tiny.SIZE, value if text[0] == 7 else 0))
    with serving(backend) as url, Client(pair.draft, url) as client:
        for scheme in ("cloud", "qs"):
            with pytest.raises(ProtocolError, match="on the verifier, the model gave NaN or infinite logits"):
                client.generate([7], scheme=scheme)
        assert client.generate([8], max_tokens=2, ignore_eos=True).stats.tokens == 2
        monkeypatch.setattr(Decoder, "run", lambda *_, **__: np.full((1, tiny.SIZE), value))
        with pytest.raises(ModelError, match="in the draft, the model gave NaN"):
            client.generate([8], scheme="qs")


@pytest.mark.parametrize("scheme", ["c-sqs", "coupled"])
def test_the_edge_is_idle_while_it_waits(pair, slow, scheme):
    with serving(slow) as url, Client(pair.draft, url, threads=2) as client, ThreadPoolExecutor() as pool:
        slow.gate.clear()
        answer = pool.submit(client.generate, "Hi", scheme=scheme, max_tokens=4, ignore_eos=True)

        def quiet():
            before = time.process_time()
            time.sleep(0.3)
            return time.process_time() - before < 0.03

        until(lambda: metric(url, "sqs_active_requests"))
        until(quiet)
        slow.gate.set()
        assert answer.result().stats.tokens == 4


def test_threads_do_not_spin_between_passes(pair):
    options = Decoder(pair.target, threads=2).session.get_session_options()
    assert options.get_session_config_entry("session.force_spinning_stop") == "1"


def test_the_sync_client_works_inside_a_running_loop_and_the_async_one_at_once(pair, cloud, client):
    async def notebook():
        alone = [client.generate(f"{n}", scheme=s, seed=n, max_tokens=20).text for n, s in enumerate(SCHEMES)]
        async with AsyncClient(pair.draft, cloud) as other:
            calls = (
                other.chat([{"role": "user", "content": f"{n}"}], scheme=s, seed=n, max_tokens=20)
                for n, s in enumerate(SCHEMES)
            )
            return alone, [result.text for result in await asyncio.gather(*calls)]

    alone, together = asyncio.run(notebook())
    assert alone == together


def test_ctrl_c_at_any_moment_is_raised_and_leaves_the_client_working(cloud):
    """Python raises it as a function begins, or as a built-in returns. A profiler is called at just those moments."""
    options = {"scheme": "cloud", "seed": 0, "max_tokens": 2}
    outcomes = []

    def answer(moment):
        events = itertools.count()

        def interrupt(frame, event, _):
            if event in ("call", "c_return") and next(events) == moment:
                raise KeyboardInterrupt

        raised = True
        with suppress(KeyboardInterrupt), closing(client.stream([5], **options)) as stream:
            sys.setprofile(interrupt)
            list(stream)
            sys.setprofile(None)
            raised = False
        outcomes.append((next(events) > moment, raised, client.generate([5], **options).token_ids))

    with Client(cloud=cloud) as client, ExitStack() as stack:
        gc.disable()  # It would run other tests' finalizers here, and those swallow an interrupt.
        stack.callback(gc.enable)
        expected = client.generate([5], **options).token_ids
        for moment in itertools.count():
            thread = threading.Thread(target=answer, args=[moment], daemon=True)
            thread.start()
            thread.join(PATIENCE)
            assert len(outcomes) > moment, "the client hangs"
            interrupted, raised, tokens = outcomes[moment]
            assert (raised, tokens) == (interrupted, expected)
            if not interrupted:
                break
    assert moment > 50


def test_a_chats_next_turn_reuses_both_caches(pair, slow, monkeypatch):
    fed, run = [], Decoder.run
    monkeypatch.setattr(
        Decoder, "run", lambda self, cache, *a, **k: fed.append(cache.length) or run(self, cache, *a, **k)
    )
    with serving(slow) as url, Client(pair.draft, url) as client:
        first = client.generate(PROMPT, scheme="c-sqs", max_tokens=9, ignore_eos=True)
        slow.passes.clear(), fed.clear()
        client.generate([*PROMPT, *first.token_ids, 1, 2], scheme="c-sqs", max_tokens=2)
    assert slow.passes[0][0][0] == len(PROMPT) + 8 and min(fed) >= len(PROMPT) + 7


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"scheme": "fast"}, "scheme must be"),
        ({"scheme": "no_such_module:X"}, "cannot load"),
        ({"scheme": "collections:Counter"}, "not a sparsifier"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"seed": -1}, "seed"),
        ({"resolution": 1025}, "resolution"),
        ({"draft_length": 33}, "draft_length"),
        ({"keep": 1.5}, "whole number"),
        ({"stop": [""]}, "stop string"),
        ({"logit_bias": {9999: 1}}, "9999"),
    ],
)
def test_a_bad_option_is_named(client, options, complaint):
    with pytest.raises(InputError, match=complaint):
        client.generate("Hi", **options)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("localhost:8765", "http://localhost:8765"),
        (" 127.0.0.1:1/\n", "http://127.0.0.1:1"),
        ("WSS://h.test/a/b/", "https://h.test/a/b"),
        ("ws://[::1]:9/a/b", "http://[::1]:9/a/b"),
    ],
)
def test_urls_as_people_type_them(typed, meant):
    assert str(parse_url(typed) / "v1/info") == f"{meant}/v1/info"


@pytest.mark.parametrize(
    "typed", ["h.test:8765", "ftp://h.test", "http://", "http://h:port", "http://me:secret@h.test"]
)
def test_urls_that_cannot_be_used(typed):
    with pytest.raises(InputError, match="URL") as caught:
        parse_url(typed)
    assert "secret" not in str(caught.value)


def test_a_wrong_url_fails_at_once(pair, cloud):
    with Client(pair.draft, f"{cloud}/elsewhere") as client, pytest.raises(LinkError, match="404"):
        client.generate("Hi")


@pytest.mark.parametrize("option", [{"max_token": 3}, {"temperature": "hot"}, {"stop": 5}, {"logit_bias": {"x": 1}}])
def test_a_mistaken_option_is_named(client, option):
    with pytest.raises(InputError, match=next(iter(option))):
        client.generate("Hi", **option)


def test_numpy_ids_are_a_prompt_and_a_trace_implies_rounds(client):
    records = []
    result = client.generate(np.array([5, 6, 7]), max_tokens=8, ignore_eos=True, trace=records.append)
    assert (result.stats.prompt_tokens, result.scheme) == (3, "c-sqs") and records
