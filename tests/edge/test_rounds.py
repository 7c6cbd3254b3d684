from dataclasses import replace

import numpy as np
import pytest

from parts.tables import FAST_DRAFT, TableDraft, converse, made_up_pair, scripted
from sqs_core.errors import InputError
from sqs_core.method.sparsify import Conformal
from sqs_core.wire import messages as m

DRAFT, TARGET = made_up_pair(32, 1.0)
COUNTING = scripted(32, range(1, 20))


def frames(**settings):
    sent = []
    outcome = converse(DRAFT, TARGET, 32, 80, tamper=lambda each: sent.append(each) or [(0, each)], **settings)
    return outcome, sent


@pytest.mark.parametrize("count", range(1, 7))
def test_exactly_max_tokens_are_delivered(count):
    outcome = converse(COUNTING, COUNTING, 32, count, scheme="k-sqs", draft_length=4)
    assert outcome.tokens == list(range(1, count + 1))
    assert outcome.stats.passes == 1 + (count > 5)


@pytest.mark.parametrize("temperature", [0, 1e-6, 1])
def test_a_draft_that_is_the_target_catches_up_after_every_full_round(temperature):
    settings = {"scheme": "qs", "draft_length": 4, "resolution": 1024, "temperature": temperature}
    outcome = converse(TARGET, TARGET, 32, 50, **settings)
    assert outcome.stats.passes <= (10 if temperature < 1 else 11)
    if temperature < 1:
        assert outcome.tokens == converse(TARGET, TARGET, 32, 50, scheme="cloud", temperature=0).tokens


@pytest.mark.parametrize("scheme", ["c-sqs", "coupled"])
def test_the_target_carries_on_past_the_drafts_context(scheme):
    outcome = converse(TableDraft(DRAFT, context=12), TARGET, 32, 40, scheme=scheme, temperature=0)
    assert outcome.tokens == converse(DRAFT, TARGET, 32, 40, scheme="cloud", temperature=0).tokens
    assert "passed the draft's context" in outcome.stats.note


@pytest.mark.parametrize("budget", [1, 60, 150])
def test_a_round_stays_within_its_budget_but_has_a_token(budget):
    trace = []
    _, sent = frames(scheme="qs", budget=budget, draft_length=32, trace=trace.append)
    for frame in sent:
        own, trace = trace[: len(frame.proposals)], trace[len(frame.proposals) :]
        assert len(own) == 1 or 0 < sum(record["bits"] for record in own) <= budget
    assert (max(len(frame.proposals) for frame in sent) > 1) == (budget > 1)


def test_rounds_follow_confidence_and_costs():
    def mean_length(model, **timing):
        stats = converse(model, model, 32, 120, scheme="c-sqs", timing=replace(FAST_DRAFT, **timing)).stats
        return stats.drafted / stats.passes

    assert mean_length(COUNTING) > mean_length(TARGET) > mean_length(TARGET, row=0.06)
    assert mean_length(TARGET, step=0.03, round_trip=1) > mean_length(TARGET, step=0.03, round_trip=0)


def test_with_a_seed_no_cost_changes_the_text():
    timings = FAST_DRAFT, replace(FAST_DRAFT, step=0.09, row=0.05), replace(FAST_DRAFT, round_trip=1, byte=1e-4)
    seeded, unseeded = (
        {tuple(frames(scheme="c-sqs", timing=timing, repeatable=repeatable)[0].tokens) for timing in timings}
        for repeatable in (True, False)
    )
    assert len(seeded) == 1 < len(unseeded)


def test_beta_follows_the_committed_text():
    trace, sparsifier = [], Conformal(0.1, 0.2, 0.05)
    frames(scheme="c-sqs", sparsifier=sparsifier, trace=trace.append)
    assert {record["verdict"] for record in trace} == {"accepted", "rejected", "unused"}
    beta = 0.05
    for record in (record for record in trace if record["verdict"] != "unused"):
        assert record["beta"] == pytest.approx(beta)
        beta = min(1, beta - 0.2 * (record["dropped"] - 0.1))
    assert sparsifier.threshold == pytest.approx(beta)


def test_drafting_ahead_hides_most_of_the_drafts_time():
    timing = replace(FAST_DRAFT, step=0.015, target_pass=0.2)
    outcome, _ = frames(scheme="c-sqs", draft_length=3, timing=timing)
    waited = outcome.times[-1] / outcome.stats.passes - timing.target_pass - timing.round_trip - 3 * timing.row
    assert waited < 0.6 * 3 * timing.step


def test_a_thin_uplink_carries_tokens_while_later_ones_are_drafted():
    thin, fast = (frames(scheme="qs", draft_length=4, timing=replace(FAST_DRAFT, step=0.03, byte=b)) for b in (3e-4, 0))
    assert any(not frame.last for frame in thin[1]) and all(frame.last for frame in fast[1])
    assert thin[0].tokens == fast[0].tokens


@pytest.mark.parametrize("ids", [[], [32], [-1], [0.5]])
def test_a_sparsifier_that_answers_nonsense_is_named(ids):
    class Broken:
        def select(self, q):
            return np.array(ids)

        commit = rollback = lambda *_: None

    with pytest.raises(InputError, match=r"Broken\.select"):
        frames(scheme="qs", sparsifier=Broken())


def test_an_end_token_inside_an_accepted_round_stops_it_even_at_the_cap():
    def past_the_end(frame):  # Our edge stops at an end token, but another need not.
        extra = replace(frame.proposals[0], token=4, lattice=replace(frame.proposals[0].lattice, ids=(4,)))
        return [(0, m.Draft(frame.position, (*frame.proposals, extra)))]

    for count in (3, 4, 9):
        outcome = converse(
            COUNTING,
            COUNTING,
            32,
            count,
            ends=(3,),
            scheme="qs",
            draft_length=8,
            tamper=None if count == 3 else past_the_end,
        )
        assert (outcome.tokens, outcome.stats.passes) == ([1, 2, 3], 1)
