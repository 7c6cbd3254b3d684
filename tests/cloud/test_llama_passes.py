"""The llama backend's caches, on a tiny model of each kind. `make test-llama` runs these."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("llama_cpp", reason="run `make test-llama`")

import llama_cpp

from cloud_verifier.backends import BackendOptions, Rows, chain
from cloud_verifier.backends.llama import LlamaBackend
from cloud_verifier.backends.llama.library import Context, ContextSettings
from cloud_verifier.backends.llama.sequence import KvSequence
from parts import ggufs, llama_files, tiny
from parts.llama_files import KINDS
from parts.trees import path_to, random_tree
from sqs_core.errors import ModelError

TOLERANCE = 2e-3  # Of logits that spread over about 20.
STATEFUL = ["hybrid", "recurrent", "hybrid with a window"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return cache(lambda kind, stored="F32": llama_files.write(folder / f"{kind}-{stored}.gguf", kind, stored=stored))


@pytest.fixture
def decodes(monkeypatch):
    """The rows of each decode from now on."""
    counts = []
    decode = Context.decode
    monkeypatch.setattr(Context, "decode", lambda self, entries: counts.append(len(entries)) or decode(self, entries))
    return counts


def loaded(path, cap=0, **options):
    backend = LlamaBackend(BackendOptions(str(path), **{"threads": 1} | options))
    backend.budget = backend.reserve(cap)
    return backend


def judge(backend):
    """Gives the logits after a text, read in one decode by a context that has nothing else."""
    settings = ContextSettings("f16", 1, max_rows=2048, cells=2048, whole_windows=True)
    sequence = KvSequence(Context(backend.model, settings), 0)

    def logits(text):
        sequence.clear()
        return sequence.append(text, scored=True)[-1]

    return logits


def check(logits, rows, fresh):
    for row in range(rows.scored):
        expected = fresh([*rows.text[: rows.root + 1], *rows.guesses_to(row)])
        np.testing.assert_allclose(logits[row], expected, atol=TOLERANCE)


def guessing(cache, text, start, guesses=(), **fields):
    return Rows(cache, text, start, [*text[start:], *guesses], chain(1 + len(guesses)), **fields)


def test_the_logits_are_those_of_transformers(pair, tmp_path):
    text = tiny.some_tokens(100)
    backend = loaded(ggufs.write(pair.source, tmp_path / "model.gguf"))
    (logits,) = backend.score([Rows(backend.open(), text, 0, text, chain(100))])
    assert tiny.distances(logits, tiny.reference_logits(pair.source, text)).max() < 2e-3  # It attends in f16.


@pytest.mark.parametrize("kind", KINDS)
def test_a_tree_or_a_chain_and_a_rollback_score_as_a_fresh_run_does(files, kind):
    """Requests join a pass or sit it out, run it again, keep any path, and leave their caches to others."""
    backend = loaded(files(kind))
    fresh = judge(backend)
    rng = np.random.default_rng(0)

    def begin(cache, shared):
        text = shared + rng.integers(256, size=rng.integers(1, 90)).tolist()
        return SimpleNamespace(cache=cache, text=text, cached=len(shared), prompt=len(text))

    def plan(request, alone):
        fields = request.cache, request.text, request.cached
        scored = int(rng.choice([1, 2, 4, 8, 13]))
        if len(request.text) - request.cached > 40:
            rows = Rows(*fields, request.text[request.cached :][:40])
        elif alone and backend.takes_trees(1, False) and rng.random() < 0.7:
            rows = random_tree(rng, *fields, scored, 256)
        else:
            rows = guessing(*fields, rng.integers(256, size=scored - 1).tolist())
        rows.prompt_length = request.prompt
        return rows

    running = [begin(backend.open(), []) for _ in range(4)]
    trees = 0
    for turn in range(90):
        chosen = rng.permutation(4)[: rng.integers(2, 5)] if turn % 6 == 5 else [turn // 6 % 4]
        batch = [plan(running[index], len(chosen) == 1) for index in chosen]
        for _ in range(1 + (rng.random() < 0.1)):
            results = backend.score(batch)
        for index, rows, logits in zip(chosen, batch, results, strict=True):
            request = running[index]
            check(logits, rows, fresh)
            trees += not rows.is_chain
            request.cached = rows.end
            if rows.scored:
                last = int(rng.integers(rows.scored))
                backend.keep(rows, path_to(rows, last))
                request.text += [*rows.guesses_to(last), 7]
                request.cached = len(request.text) - 1
            if len(request.text) > 200:
                backend.release(request.cache)
                running[index] = begin(backend.open(), [])
            elif rng.random() < 0.08:
                running[index] = begin(request.cache, request.text[: max(0, request.cached - rng.integers(60))])
    assert (trees > 10) == (kind not in STATEFUL)


def test_trees_go_on_when_the_ring_of_a_window_has_gone_round(files, monkeypatch):
    backend = loaded(files("window"), max_batch=1)
    fresh = judge(backend)
    compacted = []
    compact = KvSequence.compact
    monkeypatch.setattr(KvSequence, "compact", lambda self: compacted.append(self.length) or compact(self))
    rng = np.random.default_rng(0)
    cache = backend.open()
    text = [1]
    while len(text) < 1800:
        rows = random_tree(rng, cache, text, len(text) - 1, 24, 256)
        (logits,) = backend.score([rows])
        if compacted[-1:] == [rows.start] or len(text) > 1780:
            np.testing.assert_allclose(logits[23], fresh(text + rows.guesses_to(23)), atol=TOLERANCE)
        backend.keep(rows, path_to(rows, 23))
        text += [*rows.guesses_to(23), 7]
    assert 1 <= len(compacted) <= 3


def test_a_window_that_a_neighbour_has_overwritten_is_read_again(files):
    backend = loaded(files("window"), 2**24, max_batch=2)
    text = tiny.some_tokens(60)
    backend.score([guessing(cache := backend.open(), text, 0)])
    backend.score([guessing(backend.open(), tiny.some_tokens(2000), 0)])
    rows = guessing(cache, text[:51], 50)
    check(backend.score([rows])[0], rows, judge(backend))


@pytest.mark.parametrize("kind", KINDS)
def test_a_rollback_reads_again_only_what_a_state_with_no_snapshots_has_lost(files, kind, decodes):
    backend = loaded(files(kind))
    text = tiny.some_tokens(50)
    backend.score([guessing(cache := backend.open(), text, 0)])
    decodes.clear()
    backend.score([rows := guessing(cache, [*text, 1], 50, [2, 3, 4, 5])])
    backend.keep(rows, [0, 1])
    backend.score([guessing(cache, [*text, 1, 2, 9], 52)])
    assert decodes == ([5, 2, 1] if kind in ("recurrent", "hybrid with a window") else [5, 1])


@pytest.mark.parametrize("kind", KINDS)
def test_a_chats_next_turn_keeps_its_prompt_though_the_answer_has_changed(files, kind, decodes):
    backend = loaded(files(kind))
    text = tiny.some_tokens(160)
    backend.score([guessing(cache := backend.open(), text[:100], 0, prompt_length=100)])
    backend.score([guessing(cache, text, 100, prompt_length=100)])
    assert backend.can_rewind(cache, 96)
    assert backend.can_rewind(cache, 50) == (kind in ("dense", "experts"))
    decodes.clear()
    rows = guessing(cache, [*text[:96], 1, 2, 3], 96)
    (logits,) = backend.score([rows])
    assert sum(decodes) <= 3 + 4
    check(logits, rows, judge(backend))


@pytest.mark.parametrize("stored", ["F32", "F16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_seeded_text_has_the_same_bits_however_it_is_cut_into_passes(files, kind, stored):
    """It outgrows its first context, among rejected guesses and other requests."""
    backend = loaded(files(kind, stored), threads=2 if stored == "Q8_0" else 1)
    text = tiny.some_tokens(300)
    seeded = {"repeatable": True, "prompt_length": 230}
    (expected,) = backend.score([Rows(backend.open(), text, 0, text, chain(71), **seeded)])
    rng = np.random.default_rng(0)

    cache = backend.open()  # It starts as that of another chat.
    backend.score([guessing(cache, [*text[:170], *[5] * 40], 0, repeatable=True, prompt_length=150)])
    backend.score([Rows(cache, text, 170, text[170:200], **seeded)])
    start = 200
    root = 229
    while root < 290:
        right = int(rng.integers(5))
        guesses = [*text[root + 1 : root + 1 + right], *[0] * rng.integers(6)]
        neighbour = guessing(backend.open(), [1, 2, 3], 0)
        rows = guessing(cache, text[: root + 1], start, guesses, **seeded)
        np.testing.assert_array_equal(
            backend.score([neighbour, rows])[1][: right + 1], expected[root - 229 :][: right + 1]
        )
        backend.keep(rows, range(right + 1))
        backend.release(neighbour.cache)
        start = root = root + right + 1
        if rng.random() < 0.1:  # The link broke, and the edge had missed some tokens.
            start = root = max(229, root - 6)


@pytest.mark.parametrize("kind", KINDS)
def test_the_cache_of_a_seeded_request_serves_one_with_no_seed(files, kind, decodes):
    backend = loaded(files(kind))
    text = tiny.some_tokens(60)
    backend.score([guessing(cache := backend.open(), text[:50], 0, repeatable=True, prompt_length=50)])
    decodes.clear()
    (logits,) = backend.score([rows := guessing(cache, text, 50)])
    assert decodes == [10]
    check(logits, rows, judge(backend))


@pytest.mark.parametrize("kind", ["dense", "window", "hybrid"])
@pytest.mark.parametrize(("status", "error"), [(-3, ModelError), (-2, MemoryError)])
@pytest.mark.parametrize("repeatable", [False, True])
def test_after_a_failed_decode_the_same_rows_give_the_right_logits(files, kind, status, error, repeatable, monkeypatch):
    backend = loaded(files(kind))
    text = tiny.some_tokens(50)
    backend.score([guessing(cache := backend.open(), text[:40], 0, repeatable=repeatable)])
    rows = guessing(cache, text, 40, [1, 2], repeatable=repeatable)
    process = llama_cpp.llama_process
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(llama_cpp, "llama_process", lambda *arguments: process(*arguments) or status)
        backend.score([rows])
    check(backend.score([rows])[0], rows, judge(backend))


def test_a_full_cache_fails_only_the_pass_that_did_not_fit(files):
    backend = loaded(files("dense"), 2**17, max_batch=2)
    text = tiny.some_tokens(200)
    backend.score([guessing(cache := backend.open(), text, 0)])
    with pytest.raises(MemoryError):
        backend.score([guessing(backend.open(), tiny.some_tokens(100), 0)])
    with pytest.raises(MemoryError):  # It has no sequence left either.
        backend.score([guessing(backend.open(), [1], 0)])
    rows = guessing(cache, [*text, 1], 200)
    check(backend.score([rows])[0], rows, judge(backend))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [3, 200])
def test_as_many_caches_as_the_budget_allows_can_all_be_filled(files, kind, length):
    backend = loaded(files(kind), 2**20)
    count = backend.budget // backend.cache_bytes(length)
    assert backend.budget <= 2**20
    assert 2 <= count <= backend.max_requests
    for seed in range(count):
        (logits,) = backend.score([rows := guessing(backend.open(), tiny.some_tokens(length, seed), 0)])
    check(logits, rows, judge(backend))
