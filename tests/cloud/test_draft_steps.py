"""When the verifier's draft steps: on a virtual clock, with models that are functions of the text."""

from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest

from cloud_verifier.drafts.model import ModelDraft
from cloud_verifier.engine.caches import Scope
from cloud_verifier.engine.costs import DraftCosts, PassCosts
from cloud_verifier.engine.engine import Engine
from cloud_verifier.engine.hints.memory import HintMemory
from parts.tables import TableBackend, TableDraft, made_up_pair, opening
from sqs_bench.replay.chain import ChainEngine
from sqs_core.method.sampling import Sampling
from sqs_core.vocabulary import Vocabulary
from sqs_core.wire import messages as m
from sqs_core.wire.messages import Source

SIZE = 300
DRAFT, TARGET = made_up_pair(SIZE, 1.2)
PASS_S, ROW_S, STEP_S = 0.025, 0.000125, 0.0015


def useless(text):
    return DRAFT([*text, 1])


class TableServerDraft(ModelDraft):
    chunk = 64
    weight_bytes = 0

    def __init__(self, table, backend, context=2**16):
        super().__init__("table", None, backend.info.vocabulary, context, backend)
        self.table = table
        self.steps = []  # The rows of each request in each.

    def cache_bytes(self, length):
        return length

    def new_model(self, vocabulary, for_hints=True):
        return TableDraft(self.table).new_model(vocabulary, for_hints)

    def run(self, feeds):
        self.steps.append([len(feed.tokens) for feed in feeds])
        return super().run(feeds)


class Site:
    """The real engine. A step lasts `step_s`, and `share` of that more for each row."""

    def __init__(
        self, table=DRAFT, step_s=STEP_S, share=0.05, row_s=ROW_S, trees=True, memory=2**30, make=Engine, **draft
    ):
        backend = TableBackend(TARGET, Vocabulary(SIZE, ""), trees=trees)
        backend.max_requests = 128
        self.draft = TableServerDraft(table, backend, **draft)
        self.draft.reserve(memory)
        self.step_s, self.share, self.row_s = step_s, share, row_s
        costs = DraftCosts({rows: (1 + share * rows) * step_s for rows in (1, 21)}, share * step_s)
        parts = {"memory": HintMemory(2**24), "draft": (self.draft, costs) if table else None}
        self.engine = make(backend, PassCosts({1: PASS_S + row_s, 101: PASS_S + 101 * row_s}), **parts)
        self.now = 0.0
        self.passes = []

    def admit(self, count=100, prompt=(0, 1), seed=0, scope=0, **changes):
        opened = opening(SIZE, count, prompt, seed, **{"cloud_hints": True, "full_stats": True} | changes)
        return self.engine.admit(opened, Scope(0, scope))

    def turn(self):
        """Any steps, and then a pass."""
        engine = self.engine
        while step := engine.plan_step(self.now):
            before = len(self.draft.steps)
            step.run(nullcontext)
            self.now += sum(self.step_s * (1 + self.share * sum(rows)) for rows in self.draft.steps[before:])
            engine.commit_step(step, self.now)
        if plan := engine.plan(self.now):
            plan.run()
            self.now += (seconds := PASS_S + self.row_s * sum(len(rows.tokens) for rows in plan.batch.values()))
            engine.commit(plan, seconds, self.now)
            self.passes += [plan.batch] if plan.batch else []
        return plan

    def finish(self, *requests, before_pass=lambda: None):
        """Return each request's messages."""
        sent = {request: [] for request in requests}
        while any(request.active for request in requests):
            before_pass()
            self.turn()
            for request in requests:
                sent[request] += [message for message in request.unsent if isinstance(message, m.Tokens)]
                request.unsent.clear()
        self.turn()
        return list(sent.values())

    def answer(self, *arguments, **settings):
        (messages,) = self.finish(request := self.admit(*arguments, **settings))
        return request.tokens, Counter(source for message in messages for source in message.sources)


@pytest.fixture(scope="module")
def plain():
    site = Site(None)
    return site.answer(100)[0], site.now


@pytest.mark.parametrize("trees", [True, False])
def test_it_changes_no_token_and_saves_most_of_the_time(plain, trees):
    text, earned = (site := Site(trees=trees)).answer(100)
    assert text == plain[0] and earned[Source.SERVER_DRAFT] > 40 and site.now < plain[1] / 1.7
    assert trees != all(rows.is_chain for batch in site.passes for rows in batch.values())


def test_a_tree_under_the_shared_noise_beats_every_greedy_chain(plain):
    def seconds(**settings):
        site = Site(**settings)
        assert site.answer(100)[0] == plain[0]
        return site.now

    chains = [seconds(make=lambda *given, n=n, **parts: ChainEngine(n, *given, **parts)) for n in (1, 2, 3, 5, 12)]
    assert 1.2 * seconds() < min(chains) < plain[1] and min(chains) < min(chains[0], chains[-1])


def test_no_step_comes_before_a_first_token_or_serves_plain_streaming_or_rounds():
    site = Site()
    request = site.admit(prompt=[0] * 200)
    while len(request.tokens) == 200:
        assert not site.draft.steps
        site.turn()
    site = Site()
    site.admit(mode=m.Mode.ROUNDS)
    site.answer(20, cloud_hints=False)
    assert not site.draft.steps


def test_it_steps_less_as_steps_or_rows_get_dear():
    def steps_a_pass(**costs):
        (site := Site(**costs)).answer(100)
        return len(site.draft.steps) / len(site.passes)

    assert steps_a_pass() > 1.5 * steps_a_pass(step_s=0.008) > steps_a_pass(step_s=PASS_S) == 0
    assert steps_a_pass(row_s=PASS_S * 10) < 0.1


def test_one_step_serves_many_requests_and_a_full_verifier_takes_none():
    site = Site()
    site.finish(*(site.admit(12, seed=seed) for seed in range(6)))
    assert max(map(len, site.draft.steps)) == 6
    full = Site(row_s=0.001, step_s=0.02)
    for seed in range(100):
        full.admit(seed=seed)
    for _ in range(12):
        full.turn()
    assert not full.draft.steps


def test_an_edge_that_is_ahead_spares_it_the_steps(plain):
    site = Site()
    request = site.admit(100)

    def hint():
        ahead = plain[0][len(request.tokens) :][:40]
        hints = tuple(m.Hint(int(index > 0), token, 15) for index, token in enumerate(ahead))
        request.take(m.Hints(len(request.tokens) % 256, hints), 0)

    (messages,) = site.finish(request, before_pass=hint)
    assert not site.draft.steps and {source for message in messages for source in message.sources} >= {Source.DRAFT}


def test_a_busy_verifiers_draft_serves_the_request_that_no_edge_helps():
    site = Site(row_s=0.004)
    helped, alone = site.admit(seed=1), site.admit(seed=2)
    site.turn()
    helped.take(m.Hints(len(helped.tokens), tuple(m.Hint(0, token, 1) for token in range(11))), 0)
    assert list(site.engine.plan_step(site.now).batch) == [alone]


def test_requests_that_sample_differently_share_a_step_and_each_gets_its_own_guesses():
    site = Site(TARGET)
    requests = [site.admit(40, seed=seed, sampling=Sampling(heat)) for seed, heat in enumerate((1, 0, 1, 0))]
    assert all(len(messages) < 16 for messages in site.finish(*requests))


def test_a_full_verifier_seldom_weighs_steps_that_do_not_pay(monkeypatch):
    site = Site(row_s=0.001, step_s=0.02)
    for seed in range(12):
        site.admit(seed=seed)
    weighed = []
    best_step = site.engine.steps._best_step
    monkeypatch.setattr(site.engine.steps, "_best_step", lambda *given: weighed.append(1) or best_step(*given))
    for _ in range(40):
        site.turn()
    assert 2 <= len(weighed) <= 10


def test_a_busy_verifier_takes_a_step_that_pays_and_weighs_no_second(monkeypatch):
    monkeypatch.setattr("cloud_verifier.engine.drafting._CHOOSING_S", 1.0)
    site = Site()
    for seed in range(6):
        site.admit(seed=seed)
    for _ in range(11):
        site.turn()
    assert len(site.draft.steps) == 10  # None comes before the first token.


def test_steps_that_many_share_teach_their_cost_though_each_reads_some_text():
    site = Site()
    site.step_s = PASS_S  # Far more than it measured at start-up.
    for seed in range(12):
        site.admit(seed=seed)
    for _ in range(20):
        site.turn()
    assert site.engine.steps._costs.seconds(12, [10] * 12) > 5 * STEP_S


def test_a_step_may_only_read_for_several_requests():
    site = Site(make=lambda *given, **parts: ChainEngine(2, *given, **parts))
    assert all(site.finish(*(site.admit(8, [seed] * 300, seed) for seed in range(3))))


def test_a_match_runs_as_rows_of_one_step():
    site = Site()
    text, _ = site.answer(60)
    site.draft.steps.clear()
    request = site.admit(60, scope=1)
    request.take(m.Prediction(tuple(text[:30])), 0)
    site.finish(request)
    assert request.tokens == text and max(rows for (rows,) in site.draft.steps) > 12


def test_a_useless_draft_is_given_up_in_its_own_scope_alone():
    sites = Site(None), Site(useless)
    for site in sites:
        for seed in range(4):
            site.answer(100, prompt=[seed] * 100, seed=seed)
    without, site = sites
    assert without.now > 0.97 * site.now
    site.draft.table = DRAFT
    assert site.answer(40, seed=9, scope=1)[1][Source.SERVER_DRAFT] > 10


@pytest.mark.parametrize("fault", [RuntimeError, MemoryError, "nan", "context", "budget"])
def test_a_draft_that_fails_in_mid_answer_changes_nothing(plain, fault):
    def failing(text):
        if len(text) > 30 and isinstance(fault, type):
            raise fault
        return DRAFT(text) * (np.nan if len(text) > 30 and fault == "nan" else 1)

    site = Site(failing, context=30 if fault == "context" else 2**16, memory=60 if fault == "budget" else 2**30)
    requests = site.admit(100), site.admit(100, scope=1)
    with np.errstate(invalid="ignore"):
        messages = site.finish(*requests)
    assert [request.tokens for request in requests] == [plain[0]] * 2
    assert all(any(Source.SERVER_DRAFT in message.sources for message in each) for each in messages)
    assert fault == "nan" or site.engine.steps.totals.failures > 0


def test_its_cache_serves_a_next_turn_of_the_same_scope_until_that_is_forgotten():
    site = Site()
    prompt = list(range(50))

    def rows_read(scope):
        site.draft.steps.clear()
        site.answer(20, prompt=prompt, scope=scope, seed=len(site.passes))
        return site.draft.steps[0][0]

    assert [rows_read(scope) > 50 for scope in (1, 2, 1)] == [True, True, False]
    site.engine.forget(Scope(0, 1))
    assert [rows_read(scope) > 50 for scope in (1, 2)] == [True, False]


def test_a_long_text_is_read_in_chunks_and_only_for_an_answer_that_can_repay_that():
    site = Site()
    assert site.answer(100, prompt=[*range(250)] * 2)[1][Source.SERVER_DRAFT] > 30
    assert max(rows for (rows,) in site.draft.steps) < 64 + 33
    (site := Site()).answer(6, prompt=[*range(250)] * 12)
    assert not site.draft.steps


@pytest.mark.parametrize("length", [60, 200])
def test_a_draft_that_reads_slowly_does_not_slow_a_short_answer(length):
    """Whether or not one step could read the whole prompt."""

    def seconds(table, count):
        (site := Site(table, step_s=0.003, share=0.5)).answer(count, prompt=range(length))
        return site.now

    assert seconds(DRAFT, 6) == seconds(None, 6) and seconds(DRAFT, 300) < 0.9 * seconds(None, 300)


def test_a_request_that_ends_during_a_step_leaves_nothing_behind():
    site = Site()
    request = site.admit()
    site.turn()
    step = site.engine.plan_step(0)
    site.engine.end(request)
    step.run(nullcontext)
    site.engine.commit_step(step, 0)
    site.turn()
    assert site.engine.caches.used == 0 and step.batch[request].cache.tree is None
