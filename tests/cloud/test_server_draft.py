"""A real model as the verifier's draft, in a running verifier."""

import json
from dataclasses import replace

import pytest

from cloud_verifier.backends import BackendOptions
from cloud_verifier.backends.onnx import OnnxBackend
from cloud_verifier.drafts.choice import load_draft
from cloud_verifier.drafts.model import BundleDraft
from edge_runtime import Client
from parts.running import Gated, cloud_process, fetch, metric, refused, run, serving
from sqs_core.drafting import candidates
from sqs_core.errors import InputError
from sqs_core.model.bundle import Bundle


def drafted_by(folder):
    return lambda backend: BundleDraft(Bundle(folder), backend, threads=1)


@pytest.fixture
def paced(pair):
    """A real target whose pass is long enough for a real draft's steps to pay."""
    return Gated(OnnxBackend(pair.target, threads=1), delay=0.02)


@pytest.mark.parametrize("settings", [{"seed": 3}, {"seed": 4, "json_schema": {"type": "array"}, "top_k": 20}])
def test_one_seed_gives_one_text_with_either_draft_or_both(pair, cloud, paced, settings):
    settings = {"max_tokens": 30, "ignore_eos": "json_schema" not in settings} | settings
    with Client("", cloud) as client:
        expected = client.generate("Hi", scheme="cloud", **settings).token_ids
    with serving(paced, make_draft=drafted_by(pair.draft)) as url:
        for draft in ("", pair.draft):
            with Client(draft, url, threads=1) as client:
                client.load_draft()
                result = client.generate("Hi", cache_scope=f"with {draft}", **settings)
                assert result.token_ids == expected
                assert draft or result.stats.server_draft_s > 0 < result.stats.accepted_from["server_draft"]
        assert metric(url, "sqs_draft_step_seconds_count") > 0 == metric(url, "sqs_draft_failures_total")


def test_a_draft_with_another_tokenizer_earns_tokens(pair, paced, monkeypatch):
    """The draft's tokenizer is the target's, but it is not known to be, so every token is translated."""
    monkeypatch.setattr("cloud_verifier.drafts.model.same_ids", lambda *_: False)
    paced.info = replace(paced.info, vocabulary=replace(paced.info.vocabulary, fingerprint="0" * 16))
    with serving(paced, make_draft=drafted_by(pair.draft)) as url, Client("", url) as client:
        settings = {"seed": 1, "max_tokens": 60, "ignore_eos": True}
        result = client.generate("Hi", **settings)
        assert result.token_ids == client.generate("Hi", scheme="cloud", **settings).token_ids
        assert result.stats.accepted_from["server_draft"] > 0 == metric(url, "sqs_draft_failures_total")


def test_its_weights_and_caches_come_out_of_the_stated_budget(pair, paced):
    draft = drafted_by(pair.draft)(paced)
    cap = draft.weight_bytes + 2**21
    reserved = []
    draft.reserve = lambda size, reserve=draft.reserve: reserved.append(reserve(size)) or reserved[-1]
    with serving(paced, make_draft=lambda _: draft, cache_bytes=cap) as url:
        assert 0 < metric(url, "sqs_cache_budget_bytes") == cap - draft.weight_bytes - reserved[0] and reserved[0] > 0
    with (
        pytest.raises(InputError, match="leaves none of --cache-mb"),
        serving(paced, make_draft=lambda _: draft, cache_bytes=draft.weight_bytes),
    ):
        pass


@pytest.mark.parametrize("has_second", [True, False])
def test_auto_takes_the_next_draft_if_one_cannot_be_had(pair, paced, tmp_path, monkeypatch, caplog, has_second):
    folders = tmp_path / "gated", pair.draft if has_second else tmp_path / "missing"
    folders[0].mkdir()
    (tmp_path / "missing").mkdir()
    monkeypatch.setattr(candidates, "for_target", lambda *_: [candidates.Candidate(str(at), 1, 1) for at in folders])
    draft = load_draft("auto", BackendOptions("", threads=1), paced)
    assert (draft and draft.name) == ("draft" if has_second else None)
    assert caplog.messages == ["trying another draft", *["serving with no draft"] * (not has_second)]


def test_the_command_names_its_draft_and_refuses_one_that_is_missing(pair, tmp_path):
    with cloud_process(pair.target.folder, "--draft", pair.draft) as server:
        assert json.loads(fetch(f"{server.url}/v1/info").text)["draft"] == "draft"
    refused(run("sqs-cloud", pair.target.folder, "--port=0", "--draft", tmp_path), str(tmp_path))
