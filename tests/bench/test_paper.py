"""The estimates against enumeration and the real state machines, and the command in miniature."""

import json
from itertools import product

import numpy as np
import pytest
from click.testing import CliRunner

from edge_runtime.drafting.timing import Timing
from edge_runtime.options import Options
from parts.tables import TableBackend, TableDraft, made_up_pair
from sqs_bench.commands.paper import paper
from sqs_bench.paper import figures as figures_module
from sqs_bench.paper import recording
from sqs_bench.paper.claims import verdict
from sqs_bench.paper.recording import request
from sqs_bench.paper.rounds import ExpectedRounds
from sqs_bench.paper.scoring import score_position, target_logits
from sqs_bench.simulation.run import simulate_request
from sqs_bench.summary import Estimate
from sqs_core.errors import InputError
from sqs_core.method.sampling import distribution
from sqs_core.method.sparsify import TopK
from sqs_core.vocabulary import Vocabulary

OWN = """
class TopTwo:
    def select(self, q):
        return (-q).argsort(kind="stable")[:2]
    def commit(self, count): ...
    def rollback(self): ...
"""


def test_acceptance_given_the_text_averages_to_the_overlap():
    q, p = np.array([0.5, 0.3, 0.2, 0.0]), np.array([0.1, 0.5, 0.3, 0.1])
    scores = [score_position(TopK(2), 8, q, p, token) for token in range(4)]  # q̂ is 5/8 and 3/8.
    assert [each[0] for each in scores] == pytest.approx([1, 0.75, 0, 0])
    assert scores[0][1] == pytest.approx(1 - 0.1 - 0.375) == pytest.approx(1 - p @ [each[0] for each in scores])


def test_unlisted_tokens_share_the_rest_of_the_targets_mass():
    logits = target_logits(np.array([3, 0]), np.log([0.5, 0.2]), np.log([0.1, 0.6, 0.1, 0.1, 0.1]))
    assert np.exp(logits) == pytest.approx([0.2, 0.2, 0.05, 0.5, 0.05], abs=0.003)


@pytest.mark.parametrize(("length", "budget"), [(1, 1000), (3, 1000), (32, 1000), (4, 70), (4, 1)])
def test_the_expected_rounds_equal_an_enumeration(length, budget):
    accepted, bits = np.array([0.9, 0.2, 1, 0.6, 0, 0.7, 0.5]), np.array([10, 40, 30, 20, 60, 10, 30])
    timing = Timing(step=0.01, round_trip=0.05, byte=1e-3, target_pass=0.1, row=0.02)
    expected = np.zeros(3)
    for stands in product([False, True], repeat=7):
        chance = np.where(stands, accepted, 1 - accepted).prod()
        start = 0
        while start < 7:
            count = 1
            while count < length and start + count < 6 and bits[start : start + count + 1].sum() <= budget:
                count += 1
            end = min(7, start + [*stands[start : start + count], False].index(False) + 1)
            steps = count + (count < length and start + count < 6)
            seconds = 0.01 * steps + (61.5 + bits[start : start + count].sum() / 8) * 1e-3 + 0.15 + 0.02 * count
            expected += chance * np.array([end - start, 1, seconds]) * (start > 0)
            start = end
    rounds = ExpectedRounds(accepted[None], bits[None], np.zeros((1, 7), bool), length, budget).latency(timing)
    assert [*rounds.decoded, *rounds.passes, *rounds.ms / 1000] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("length", "timing"),
    [(2, Timing(0.015, 0.014, 0, 0.125, 0.015)), (4, Timing(0.015, 0.05, 2e-4, 0.125, 0.015))],
    ids=["wide", "thin"],
)
def test_the_estimate_agrees_with_the_real_edge_and_engine_on_a_virtual_clock(length, timing):
    draft, target = made_up_pair(64, 1.3)
    backend = TableBackend(target, Vocabulary(64, ""))
    simulated = np.zeros(2)
    scores = []
    for seed in range(8):
        options = Options.given({"scheme": "qs", **request(seed, 1.0, 32), "draft_length": length})
        outcome = simulate_request(options.opening(backend.info, [seed]), options, TableDraft(draft), backend, timing)
        simulated += outcome.times[-1] - outcome.times[0], outcome.stats.passes - 1
        for place, token in enumerate(outcome.tokens):
            q, p = (
                distribution(model([seed, *outcome.tokens[:place]]), options.sampling({})) for model in (draft, target)
            )
            scores.append((*score_position(TopK(), options.resolution, q, p, token), token in np.argsort(-q)[:2]))
    accepted, _, bits, *_, foreseen = np.array(scores).T.reshape(-1, 8, 32)
    rounds = ExpectedRounds(accepted, bits, foreseen, length, np.inf).latency(timing)
    assert [rounds.ms.sum() / 1000, rounds.passes.sum()] == pytest.approx(simulated, rel=0.08)


@pytest.mark.parametrize(
    ("ratio", "expected"),
    [
        ((1.05, 1.02, 1.08), "holds"),
        ((0.95, 0.92, 0.98), "the reverse"),
        ((1.004, 1.003, 1.005), "a tie"),
        ((1.05, 0.99, 1.1), "not shown"),
    ],
)
def test_a_verdict_needs_a_difference_that_is_sure_and_matters(ratio, expected):
    assert verdict(Estimate(*ratio), 100) == expected and verdict(Estimate(*ratio), 3) == "too few prompts"


@pytest.fixture
def bench(pair, tmp_path, monkeypatch):
    """Runs the command in this process, and returns its results."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "top_two.py").write_text(OWN)
    (tmp_path / "prompts.txt").write_text("One\nHello there\nThree\nFour")
    usual = f"--draft={pair.draft} --prompts=prompts.txt --quick --max-tokens=10 --temperatures=0.7 --rates=1000 -o out"

    def invoke(*flags):
        done = CliRunner().invoke(paper, [*usual.split(), *map(str, flags)], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return json.loads((tmp_path / "out/results.json").read_text())

    return invoke


def latencies(results, setting):
    return [point["ms a token"] for point in results["points"] if point["setting"] == setting]


def test_the_command(bench, pair, cloud, tmp_path, monkeypatch):
    flags = "--target", pair.target.folder, "--seed=5", "--rtt-ms=1", "--sparsifier=top_two:TopTwo", "--lengths=2,4"
    first = bench(*flags, "--check")
    figures = {path.stem: path.read_text(encoding="utf-8") for path in (tmp_path / "out").glob("*.svg")}
    assert figures.keys() == {"temperature", "k-and-beta", "adaptivity", "k-beside-c", "map"}
    assert all("A reconstruction" in each and "the cloud alone" in each for each in figures.values())
    assert {claim["link"] for claim in first["claims"]} == {"own", "any"}
    assert latencies(first, "top_two:TopTwo")[1] == latencies(first, "K-SQS, K = 2")[1]  # With our bits.
    for claim in first["claims"][:6]:
        (winner, _), (loser, _) = (latencies(first, name) for name in claim["settings"])
        assert claim["ratio"]["value"] == pytest.approx(loser / winner)
    (cell,) = first["map"]
    assert cell["hints_ms"] < 0.9 * cell["cloud_ms"] and cell["rounds_ms"]["our bits"]["QS"] < 0.9 * cell["cloud_ms"]
    assert len(first["check"]) == 3 and all(min(each["live"], each["estimated"]) > 0 for each in first["check"])

    monkeypatch.setattr(figures_module, "draw", lambda *_: {})
    with monkeypatch.context() as patch:
        patch.setattr(recording, "load", None)  # Other settings need no target.
        coarse = bench(*flags, "--resolution=1", "--budget=1")
    assert all(1 <= point["tokens a pass"] <= 2 for point in coarse["points"])
    assert latencies(coarse, "QS")[1] == latencies(coarse, "K-SQS, K = 2")[1] > latencies(first, "QS")[1]
    with pytest.raises(InputError, match="other settings"):
        bench(*flags, "--seed=6")

    # A verifier writes the same text, and lists only 20 tokens of each distribution.
    remote = bench("--cloud", cloud, *flags[2:], "--fresh")
    assert latencies(remote, "QS") == pytest.approx(latencies(first, "QS"), rel=0.02)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--alpha=nan", "alpha"),
        ("--resolution=5000", "resolution"),
        ("--budget=0", "budget"),
        ("--temperatures=nan", "temperature"),
        ("--up-kbit=0", "--up-kbit"),
        ("--rates=1,-1", "--rates"),
        ("--sparsifier=qs", "module:Class"),
        ("--sparsifier=top_two:Absent", "cannot load"),
        ("--max-tokens=600", "context of 512"),
    ],
)
def test_a_mistake_is_named(bench, pair, flag, cause):
    with pytest.raises(InputError, match=cause):
        bench("--target", pair.target.folder, flag)
