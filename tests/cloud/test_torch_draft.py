"""A small model as the verifier's draft on a torch device. These run on the GPU where there is one."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from cloud_verifier.backends import BackendOptions
from cloud_verifier.backends.onnx import OnnxBackend
from cloud_verifier.backends.torch import graphs, inference, loading
from cloud_verifier.backends.torch.pool import PAGE
from cloud_verifier.drafts import FULL_STEP, DraftRows
from cloud_verifier.drafts.choice import load_draft
from cloud_verifier.drafts.model import BundleDraft
from cloud_verifier.drafts.torch.model import TorchDraft
from edge_runtime import Client
from parts import tiny
from parts.graphs import Replays, census
from parts.running import Gated, metric, serving
from parts.tables import opening
from parts.trees import DEVICE, assert_shortlists_match

FAMILIES = {
    "llama": {"noise": 0.08},
    "gemma3_text": {"head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "mamba": {},
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda family: tiny.checkpoint(tmp_path_factory.mktemp(family), family, **FAMILIES[family]))


@pytest.fixture(scope="module")
def target(pair):
    return OnnxBackend(pair.target, threads=1)


class Bench:
    """A draft, and transformers' own model to check its steps."""

    def __init__(self, source, target, pages=64):
        self.draft = TorchDraft(str(source), target, DEVICE, BackendOptions(""))
        self.draft.chunk = 128
        self.draft.reserve(pages * self.draft.runner.cache_bytes(PAGE))
        self.model = tiny.reference(source, attn_implementation="eager")

    def open(self, text, scope=0):
        return DraftRows(self.draft.open(opening(tiny.SIZE, prompt=text), scope), None, list(text), [()])

    def read(self, rows):
        while self.draft.step([replace(rows, leaves=())], nullcontext)[0].unread > self.draft.chunk:
            pass

    def step(self, *batch):
        results = self.draft.step(batch, nullcontext)
        self.check(batch, results)
        return results

    @torch.no_grad()
    def check(self, batch, results):
        for rows, scores in zip(batch, results, strict=True):
            if scores.scored:
                assert_shortlists_match(
                    scores, lambda guesses, text=rows.text: self.model(torch.tensor([[*text, *guesses]])).logits[0, -1]
                )


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_shortlists_match_the_plain_model_over_trees_rollbacks_and_batches(source, target, family):
    bench, rng = Bench(source(family), target), np.random.default_rng(0)
    batch = [bench.open(tiny.some_tokens(length, length)) for length in (2, PAGE - 5, PAGE + 30)]
    bench.read(batch[2])
    for _ in range(3):
        known = [[()] for _ in batch]
        for _ in range(2):
            for rows, paths in zip(batch, known, strict=True):
                rows.leaves = [(*paths[rng.integers(len(paths))], *rng.integers(256, size=n).tolist()) for n in (1, 2)]
                paths += rows.leaves
            for rows, scores in zip(batch, bench.step(*batch), strict=True):
                assert set(rows.leaves) <= set(scores.scored)
        assert scores.rows == 3  # The first step's nodes were still in the cache.
        for rows, paths in zip(batch, known, strict=True):
            for token in [*paths[-1], 7][: rng.integers(1, 7)]:  # Each is committed by itself, with no run between.
                rows.text.append(token)
                rows.cache.tree.commit([token])


def test_a_tree_may_be_far_larger_than_a_pass_takes(source, target):
    bench = Bench(source("gemma3_text"), target)
    rows = bench.open(tiny.some_tokens(PAGE - 20))
    rows.leaves = [(token, token) for token in range(70)]
    bench.draft.step([rows], nullcontext)
    rows.leaves = [(0, 0, 1), (69, 69, 1, 2)]
    assert bench.step(rows)[0].rows == 3


def test_a_step_for_all_requests_is_one_replay_and_one_read(source, target, monkeypatch):
    monkeypatch.setattr(graphs, "RUNS_BEFORE_CAPTURE", 1)
    bench, calls = Bench(source("llama"), target), []
    with inference():
        bench.draft.runner.allocate(2**22, replays := Replays())
    bench.draft.model.register_forward_pre_hook(lambda *_: calls.append(1))
    batch = [bench.open(tiny.some_tokens(9 + seed, seed)) for seed in range(4)]
    bench.step(*batch)
    for turn in range(3):
        for rows in batch:
            rows.text += [6, turn]  # It accepts a node that is not the first in the cache.
            rows.leaves = [(5,), (6,)]
        calls.clear()
        before = replays.count
        with census() if turn == 2 else nullcontext() as counted:
            results = bench.draft.step(batch, nullcontext)
        bench.check(batch, results)
    assert (replays.count - before, counted.reads, calls) == (1, ["cpu"], [])
    assert [len(scores.scored) for scores in results] == [3] * 4


def test_forks_and_parked_caches_save_reading_within_a_scope_even_when_they_fill_the_pool(source, target):
    bench = Bench(source("gemma3_text"), target, pages=6)
    start = tiny.some_tokens(100)
    for turn in range(6):  # Each takes two pages.
        rows = bench.open([*start, *[turn] * 5])
        assert bench.step(rows)[0].rows == (5 if turn else 105)
        bench.draft.release(rows.cache, park=True)
    later = bench.open([*rows.text, 1, 2])
    stranger = bench.open(later.text, scope=1)
    assert [scores.rows for scores in bench.step(later, stranger)] == [2, 107]


def test_memory_that_runs_out_fails_one_request_and_comes_back_when_that_is_dropped(source, target):
    bench = Bench(source("llama"), target, pages=2)
    for _ in range(2):
        greedy, modest = bench.open([1, 2]), bench.open([3, 4])
        greedy.leaves = [(token, token) for token in range(PAGE + 1)]
        failed, served = bench.step(greedy, modest)
        assert "memory" in failed.failure and served.scored == [()]
        for rows in (greedy, modest):
            bench.draft.release(rows.cache, park=False)
    whole = bench.open(tiny.some_tokens(PAGE))
    whole.leaves = [(1,)]
    assert bench.step(whole)[0].scored == [(), (1,)]  # It needs both pages.


def test_one_requests_nan_fails_no_other(source, target):
    bench = Bench(source("llama"), target)
    with inference():
        bench.draft.model.get_input_embeddings().weight[0] = torch.nan
    broken, sound = bench.step(bench.open([0, 1]), bench.open([5, 6, 7]))
    assert "NaN" in broken.failure and sound.scored == [()]


def test_a_full_step_leaves_other_requests_for_the_next(source, target):
    bench = Bench(source("llama"), target)
    batch = [bench.open(tiny.some_tokens(PAGE, seed)) for seed in range(FULL_STEP // PAGE + 1)]
    assert [scores.unread for scores in bench.draft.step(batch, nullcontext)][-2:] == [0, PAGE]
    assert bench.step(batch[-1])[0].scored == [()]


def test_it_earns_tokens_for_a_target_on_another_backend_and_changes_none(source, target):
    def make_draft(backend):
        return TorchDraft(str(source("llama")), backend, DEVICE, BackendOptions(""))

    with serving(Gated(target, delay=0.03), make_draft=make_draft) as url, Client("", url) as client:
        settings = {"seed": 1, "max_tokens": 24, "ignore_eos": True}
        result = client.generate("Hi", **settings)
        assert result.token_ids == client.generate("Hi", scheme="cloud", **settings).token_ids
        assert result.stats.accepted_from["server_draft"] > 0 == metric(url, "sqs_draft_failures_total")


@pytest.mark.parametrize(
    ("runtime", "family", "device", "warned"),
    [
        ("vllm 0.32 on cuda", "llama", "cuda:0", False),
        ("torch 2.13 on cuda:2", "llama", "cuda:2", False),
        ("torch 2.13 on cuda", "mamba", None, True),
        ("torch 2.13 on cpu", "llama", None, False),
        ("torch 2.13 on cuda", "bundle", None, False),
    ],
)
def test_a_draft_goes_beside_a_target_on_a_gpu_if_it_can_be_paged(
    pair, source, target, monkeypatch, caplog, runtime, family, device, warned
):
    asked = []
    monkeypatch.setattr(loading, "choose_device", lambda name: asked.append(name) or DEVICE)
    monkeypatch.setattr("cloud_verifier.drafts.choice.obtain", lambda *_, **__: pair.target)
    monkeypatch.setattr(target, "info", replace(target.info, runtime=runtime))
    with caplog.at_level(logging.WARNING):
        draft = load_draft(str(pair.draft if family == "bundle" else source(family)), BackendOptions(""), target)
    assert (type(draft), asked) == (TorchDraft, [device]) if device else type(draft) is BundleDraft
    assert ("the draft runs on the CPU" in caplog.messages) == warned
