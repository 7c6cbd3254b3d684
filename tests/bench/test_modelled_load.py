"""The virtual clock charges what it says, runs the real draft, and finds no gain where there is none."""

import asyncio
import json
import random
from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chisquare

from cloud_verifier.backends import BackendOptions
from edge_runtime import InputError
from sqs_bench.commands.load import load
from sqs_bench.experiments.modelled_load import users_served
from sqs_bench.prompts import BenchPrompt
from sqs_bench.replay.recording import record
from sqs_bench.replay.trace import read_trace
from sqs_bench.simulation.real_draft import RealDraft
from sqs_bench.simulation.rounds import drafted_token
from sqs_core.drafting.model import Decoders
from sqs_core.method.lattice import Lattice
from sqs_core.model.store import obtain

LENGTH = 24


@pytest.fixture(scope="module")
def path(pair, tmp_path_factory):
    prompts = [
        BenchPrompt("Hello there", "a", False),
        BenchPrompt("Once upon", "a", True, "a time"),
        BenchPrompt("Name a city", "b", False, json_schema={"enum": [{"city": "Oslo"}, {"city": "Lima"}]}),
    ]
    path = tmp_path_factory.mktemp("trace") / "t.trace"
    asyncio.run(record(BackendOptions(str(pair.target.folder), threads=1), prompts, LENGTH, 0.5, path, fresh=False))
    return path


def modelled(path, folder, flags):
    """The summary's rows by scheme, for the largest number of clients."""
    load.main(["--modelled", "--quick", f"--trace={path}", "-o", str(folder), *flags.split()], standalone_mode=False)
    return {row["scheme"]: row for row in json.loads((folder / "results.json").read_text())["summary"]}


def test_every_way_of_drafting_gives_the_recorded_text_in_fewer_passes(pair, path, tmp_path):
    drafts = f"--draft={pair.draft} --server-draft={pair.draft} --chains=2 --schemes=auto,c-sqs"
    rows = modelled(path, tmp_path, f"{drafts} --clients=1,2 --link=lan --edge-step-ms=4 --host-factor=0")
    plain, alone = (rows.pop(name)["tokens_per_pass"] for name in ("cloud", "auto, no draft"))
    assert list(rows) == ["auto", "c-sqs", "auto, server draft", "auto, both drafts", "greedy chain of 2"]
    assert plain == 1 and all(row["tokens_per_pass"] > 1.2 for row in rows.values())
    assert rows["auto"]["tokens_per_pass"] > alone and rows["auto"]["to_baseline"] > 1.2
    assert [name for name, row in rows.items() if not row["per_pass"]["step_s"]] == ["auto", "c-sqs"]
    assert "both drafts: 2 or more" in (tmp_path / "users.svg").read_text()


def test_a_pass_costs_its_rows_and_its_caches_and_the_hosts_time_comes_on_top(path, tmp_path):
    def plain(name, flags):
        return modelled(path, tmp_path / name, f"--no-draft --kinds=a --clients=4 --row-ms=0.5 {flags}")["cloud"]

    short = plain("short", "--host-factor=0")
    usage = short["per_pass"]
    assert usage["prefill_rows"] > 0 == usage["host_s"]
    assert usage["pass_s"] == pytest.approx(0.025 + 0.0005 * (usage["scored_rows"] + usage["prefill_rows"]))
    assert short["steady_per_s"] == pytest.approx(usage["scored_rows"] / usage["pass_s"], rel=0.1)
    usage = plain("long", "--cache-us=1 --history=100000")["per_pass"]
    assert usage["pass_s"] == pytest.approx(0.03 + 0.1 * usage["scored_rows"], rel=0.05) and usage["host_s"] > 0


def test_random_tokens_show_no_gain(pair, path, tmp_path):
    trace = read_trace(path)
    ordinary = [token for token in range(trace.info.vocabulary.size) if token not in trace.info.vocabulary.end_tokens]
    tokens = random.Random(0).sample(ordinary, 60)
    # A leak of the likeliest tokens, or of one user's text to another, would give it all away.
    tops = {"top_tokens": [[token] for token in tokens], "top_log_probabilities": [[0.0]] * 60}
    answer = replace(trace.answers[0], tokens=tokens, **tops)
    replace(trace, max_tokens=60, answers=[answer]).write(path := tmp_path / "random.trace")
    flags = f"--draft={pair.draft} --server-draft={pair.draft} --clients=2 --link=lan --row-ms=1 --host-factor=0"
    rows = modelled(path, tmp_path, flags)
    assert len(rows) == 5 and all(0.8 < row["to_baseline"] < 1.03 for row in rows.values())


def test_the_draft_is_the_real_one_and_runs_once_for_each_text(pair, path, tmp_path, monkeypatch):
    trace = read_trace(path)
    bundle = obtain(str(pair.draft))
    answer = trace.answers[1]
    draw = random.Random(0)
    texts = [answer.prompt_tokens + answer.tokens[:place] + draw.sample(range(50), place % 4) for place in range(20)]
    monkeypatch.setattr("sqs_bench.simulation.real_draft._SPARE_SLOTS", 4)
    with closing(RealDraft(bundle, trace, tmp_path)) as draft:
        logits = np.concatenate([draft.score(texts[first::5]).logits for first in range(5)])
    texts = [text for first in range(5) for text in texts[first::5]]
    decoders = Decoders(bundle, "cpu", 1, bundle.manifest.context)
    alone = [decoders.new_model(trace.info.vocabulary.size, True).run(text, 1, False, None) for text in texts]
    assert logits == pytest.approx(np.concatenate([each.logits for each in alone]), abs=0.02)
    monkeypatch.delattr(Decoders, "new_model")
    with closing(RealDraft(bundle, trace, tmp_path)) as draft:
        assert (draft.score(texts).logits == logits).all()


def test_a_recorded_round_drafts_from_its_lattice_and_is_accepted_as_often_as_a_real_one():
    p, q = {0: 0.5, 1: 0.1, 2: 0.3, 3: 0.1}, Lattice((0, 1, 2, 4), (2, 4, 3, 1))
    draw = random.Random(0)
    recorded = draw.choices(list(p), list(p.values()), k=4000)
    drafted = [drafted_token(q, p, token, draw.getrandbits(64), draw.getrandbits(64)) for token in recorded]
    assert chisquare([Counter(drafted)[token] for token in q.ids], [400 * count for count in q.counts]).pvalue > 1e-3
    assert np.mean(np.equal(drafted, recorded)) == pytest.approx(0.2 + 0.1 + 0.3, abs=0.03)


def test_the_users_served_lie_between_the_numbers_that_were_run():
    speeds = {users: 1000 / (25 + users / 2) for users in (1, 8, 32)}
    assert [users_served(speeds, speed) for speed in (50, 30, 20)] == ["under 1", "16", "32 or more"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--edge-step-ms=3", "needs --modelled"),
        ("--server-draft=gpt2", "needs --modelled"),
        ("--schemes=c-sqs", "cannot serve c-sqs"),
        ("--history=4000", "needs --cache-us"),
        ("--cache-us=nan", "--cache-us"),
        ("--modelled --schemes=local", "cannot serve local"),
        ("--modelled --link=direct", "cannot go with --modelled"),
        ("--modelled --edge-share=2", "--edge-share"),
        ("--modelled --pass-ms=0", "modelled pass"),
        ("--modelled --chains=2", "needs --server-draft"),
    ],
)
def test_what_cannot_be_modelled_is_refused(flags, cause, path):
    with pytest.raises(InputError, match=cause):
        load.main([f"--trace={path}", *flags.split()], standalone_mode=False)
