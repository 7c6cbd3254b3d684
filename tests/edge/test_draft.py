"""The draft changes the speed and nothing else: its failures, its memory, and the caches that it keeps."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from edge_runtime import Client, ModelError
from parts import tiny
from parts.running import PATIENCE, metric, refused, run, serving, until
from sqs_core.model.bundle import Bundle
from sqs_core.model.decoder import Decoder

SEEDED = {"seed": 1, "max_tokens": 30, "ignore_eos": True, "temperature": 1}
GREEDY = {"max_tokens": 30, "ignore_eos": True, "temperature": 0}
PROMPT = tiny.some_tokens(60)
FAULTS = {
    "NaN": (ModelError, None),
    "MemoryError": (MemoryError, MemoryError()),
    "the device is lost": (RuntimeError, RuntimeError("the device is lost")),
}


def on_draft_run(monkeypatch, action):
    """Call `action(cache)` before each run of the draft. If it returns True, the run gives NaN."""
    real = Decoder.run

    def watched(decoder, cache, tokens, *arguments, **options):
        warming_up = list(tokens) == [0] and not cache.length
        spoil = decoder.manifest.source == "draft" and not warming_up and action(cache)
        logits = real(decoder, cache, tokens, *arguments, **options)
        return logits * np.nan if spoil is True else logits

    monkeypatch.setattr(Decoder, "run", watched)


def fail(name):
    if error := FAULTS[name][1]:
        raise error
    return True


@pytest.fixture(scope="module")
def flipped(pair, tmp_path_factory):
    """The draft, with one bit of its weights flipped."""
    folder = shutil.copytree(pair.draft, tmp_path_factory.mktemp("flipped") / "draft")
    path = folder / Bundle(folder).manifest.files["weights"].name
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("fault", FAULTS)
def test_a_draft_that_fails_under_hints_costs_only_a_note(pair, slow, monkeypatch, fault):
    answering = threading.Event()
    failed = threading.Event()

    def fail_in_mid_answer(_):
        assert answering.wait(PATIENCE)
        failed.set()
        return fail(fault)

    def wait_for_the_failure(_):
        if len(slow.passes) == 3:
            answering.set()
            assert failed.wait(PATIENCE)

    with serving(slow) as url, Client(pair.draft, url, threads=1) as client:
        expected = client.generate([5], scheme="cloud", **SEEDED).token_ids
        with monkeypatch.context() as broken:
            on_draft_run(broken, fail_in_mid_answer)
            broken.setattr(slow, "fault", wait_for_the_failure)
            for scheme in ("auto", "coupled"):
                for each in (answering, failed, slow.passes):
                    each.clear()
                result = client.generate([5], scheme=scheme, cache_scope=scheme, **SEEDED)
                assert result.token_ids == expected
                assert "the draft failed" in result.stats.note and fault in result.stats.note
        assert client.generate([5], scheme="c-sqs", **SEEDED).stats.accepted > 0


@pytest.mark.parametrize("fault", FAULTS)
def test_it_raises_where_the_text_depends_on_the_draft(pair, cloud, monkeypatch, fault):
    on_draft_run(monkeypatch, lambda cache: cache.length > 8 and fail(fault))
    with Client(pair.draft, cloud, threads=1) as client:
        for scheme in ("c-sqs", "local"):
            with pytest.raises(FAULTS[fault][0]):
                client.generate([6], scheme=scheme, **GREEDY)


def test_a_flipped_bit_is_a_note_under_auto_and_an_error_where_the_draft_is_needed(flipped, cloud):
    with Client(flipped.parent, cloud, threads=1) as client:
        with pytest.raises(ModelError, match=flipped.name):
            client.load_draft()
        result = client.generate([5], **GREEDY)
        assert result.token_ids == client.generate([5], scheme="cloud", **GREEDY).token_ids
        assert flipped.name in result.stats.note
        for scheme in ("c-sqs", "local"):
            with pytest.raises(ModelError, match=flipped.name):
                client.generate([5], scheme=scheme)


def test_serve_refuses_a_flipped_bit_at_start(flipped, cloud):
    done = run("sqs-edge", "serve", "--port=0", "--draft", flipped.parent, "--cloud", cloud, timeout=PATIENCE)
    refused(done, flipped.name)
    assert "Serving" not in done.err


def test_the_scheme_cloud_ignores_the_draft_unless_it_is_the_fallback(cloud, tmp_path):
    with Client(tmp_path, cloud) as client:
        assert client.room("Hi", scheme="cloud") > 0
        assert client.generate("Hi", scheme="cloud", **SEEDED).stats.tokens == 30
        with pytest.raises(ModelError, match=r"config\.json"):
            client.generate("Hi", scheme="cloud", fallback="local")


def test_past_the_budget_for_caches_a_request_goes_without_the_draft(pair, slow):
    with serving(slow) as url, Client(pair.draft, url, draft_cache_mb=0.001) as client:
        expected = client.generate(PROMPT, scheme="cloud", **GREEDY).token_ids
        slow.gate.clear()
        slow.entered.clear()
        with ThreadPoolExecutor() as pool:
            try:
                first = pool.submit(client.generate, PROMPT, scheme="c-sqs", **GREEDY)
                assert slow.entered.wait(PATIENCE)
                second = pool.submit(client.generate, PROMPT, scheme="c-sqs", **GREEDY)
                until(lambda: metric(url, "sqs_active_requests") == 2)
            finally:
                slow.gate.set()
        results = [first.result(), second.result(), client.generate(PROMPT, scheme="c-sqs", **GREEDY)]
    assert [result.token_ids for result in results] == [expected] * 3
    assert ["--draft-cache-mb" in result.stats.note for result in results] == [False, True, False]


def test_a_new_prompt_leaves_another_chat_its_cache(pair, cloud, monkeypatch):
    lengths = []
    on_draft_run(monkeypatch, lambda cache: lengths.append(cache.length))
    with Client(pair.draft, cloud, threads=1) as client:
        chats = [[1, 2, 3, *tiny.some_tokens(40, seed)] for seed in (1, 2)]  # As with a template, they start alike.
        answers = [client.generate(chat, scheme="c-sqs", **SEEDED).token_ids for chat in chats]
        for chat, answer in zip(chats, answers, strict=True):
            lengths.clear()
            client.generate([*chat, *answer, 7], scheme="c-sqs", **SEEDED)
            assert min(lengths) >= len(chat)
