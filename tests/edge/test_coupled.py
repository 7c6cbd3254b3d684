import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_runtime.drafting.backoff import Backoff
from edge_runtime.drafting.timing import Timing
from parts.tables import FAST_DRAFT, TableDraft, converse, made_up_pair, scripted
from sqs_core.wire import messages as m

SIZE = 64
DRAFT, TARGET = made_up_pair(SIZE, 1.0)


def useless(text):
    return TARGET([*text, 0])


def coupled(draft=DRAFT, count=150, **options):
    return converse(draft, TARGET, SIZE, count, **{"scheme": "coupled", **options})


@settings(max_examples=40)
@given(st.integers(0, 2**64 - 1), st.sampled_from([0, 0.7, 1.5]), st.integers())
def test_no_fate_of_a_hint_changes_the_text(seed, temperature, entropy):
    rng = random.Random(entropy)

    def corrupt(hint):
        wild = m.Hint(rng.choice([0, 1, rng.randrange(256)]), rng.randrange(SIZE), rng.randrange(16))
        return wild if rng.random() < 0.2 else hint

    def tamper(frame):
        for _ in range(rng.choice([0, 1, 1, 1, 2])):
            anchor = rng.randrange(256) if rng.random() < 0.1 else frame.anchor
            yield rng.choice([0, 0, rng.random()]), m.Hints(anchor, tuple(map(corrupt, frame.hints)))

    shared = {"count": 30, "seed": seed, "temperature": temperature, "frequency_penalty": 0.3}
    assert coupled(tamper=tamper, **shared).tokens == coupled(scheme="cloud", **shared).tokens


@pytest.mark.parametrize("masks", [True, False])
def test_hints_save_passes_with_or_without_a_mask(masks):
    outcome = coupled(TableDraft(DRAFT, masks=masks), count=300)  # Past 256, where anchors wrap round.
    assert outcome.tokens == coupled(scheme="cloud", count=300).tokens
    assert outcome.stats.passes < 150 and outcome.stats.note == ""
    assert len(set(outcome.times[260:])) < 25


def test_the_cloud_never_waits():
    slow = replace(FAST_DRAFT, round_trip=5, step=3)
    assert coupled(timing=slow, count=30).times == coupled(scheme="cloud", timing=slow, count=30).times


@pytest.mark.parametrize(
    ("draft", "timing", "why"),
    [(useless, FAST_DRAFT, "seldom guesses"), (DRAFT, replace(FAST_DRAFT, step=0.15), "too slow")],
)
def test_a_useless_draft_costs_no_speed_rests_and_says_why(draft, timing, why):
    outcome, alone = coupled(draft, timing=timing), coupled(scheme="cloud", timing=timing)
    assert outcome.tokens_per_s >= 0.99 * alone.tokens_per_s and outcome.times[0] == alone.times[0]
    assert why in outcome.stats.note
    assert outcome.steps * timing.step < 0.3 * outcome.times[-1]


def test_a_draft_rests_while_the_verifiers_outdoes_it_and_wakes_when_that_stops():
    def passes(count, *sources):
        rested = 0
        for _ in range(count):
            rested += backoff.resting
            earned = [source for source in sources if source != m.Source.DRAFT or not backoff.resting]
            backoff.record(m.Tokens((0,) * (len(earned) + 1), len(earned), 0, 0, sources=tuple(earned)), True)
        return rested / count

    backoff = Backoff(Timing())
    assert passes(100, m.Source.SERVER_DRAFT, m.Source.DRAFT) == 0
    assert 0.85 < passes(1000, m.Source.SERVER_DRAFT, m.Source.SERVER_DRAFT) < 0.99  # It has a trial now and then.
    assert "the verifier's own draft" in backoff.reason
    backoff = Backoff(backoff._timing)  # The next request.
    assert backoff.resting and passes(100, m.Source.DRAFT) < 0.2
    assert passes(100, m.Source.SERVER_DRAFT) > 0.5
    backoff._timing.record_rows(taken=20, accepted=10)  # The verifier has filled up.
    assert not backoff.resting


def test_an_edge_drafts_and_sends_less_when_rows_are_dear_and_loses_next_to_nothing(monkeypatch):
    timing = replace(FAST_DRAFT, row=0.015)
    adapted = coupled(timing=timing)
    monkeypatch.setattr("edge_runtime.drafting.hints._REACH_SHARE", 0)
    fixed = coupled(timing=timing)
    assert adapted.steps < 0.8 * fixed.steps and adapted.stats.uplink_bits < 0.8 * fixed.stats.uplink_bits
    assert adapted.tokens_per_s > 0.97 * fixed.tokens_per_s


def test_the_cloud_stops_running_hints_that_boast():
    def boast(frame):
        return [(0, m.Hints(frame.anchor, tuple(m.Hint(h.parent, (h.token + 1) % SIZE, 15) for h in frame.hints)))]

    timing = Timing(0.001, 0, 0, 0.1, 0.03)
    assert coupled(tamper=boast, timing=timing).tokens_per_s > 0.93 / timing.target_pass


def test_text_that_repeats_is_hinted_with_no_help_from_the_model():
    passage = [(7 * n + 3) % SIZE for n in range(60)]
    copying = scripted(SIZE, passage, prompt_length=60)
    outcome = converse(
        useless, copying, SIZE, 60, prompt=passage, scheme="coupled", timing=replace(FAST_DRAFT, step=0.09)
    )
    assert outcome.tokens == passage and outcome.stats.passes < 35


def test_a_thin_uplink_is_never_asked_for_more_than_it_drains():
    outcome = coupled(timing=Timing(0.016, 0.1, 8e-4, 0.14, 0.018))
    assert outcome.longest_queue < 0.01
    assert outcome.tokens_per_s > 1.2 / 0.14
