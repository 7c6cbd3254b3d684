"""The verifier's own hints, counted in passes through the real engine."""

import random
import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from cloud_verifier.backends import Rows
from cloud_verifier.engine.caches import Caches, Scope
from cloud_verifier.engine.costs import PassCosts
from cloud_verifier.engine.engine import Engine
from cloud_verifier.engine.hints.memory import HintMemory
from cloud_verifier.engine.hints.ranking import likeliest
from cloud_verifier.engine.hints.source import TAIL, tail_of
from cloud_verifier.engine.hints.sources.edge import EdgeHints
from cloud_verifier.engine.hints.sources.history import History
from cloud_verifier.engine.hints.sources.rows import Followers
from cloud_verifier.engine.hints.sources.text import TextIndex
from parts import tables
from parts.tables import TableBackend, opening, run_pass
from sqs_core.method.sampling import Sampling
from sqs_core.vocabulary import Vocabulary
from sqs_core.wire import messages as m
from sqs_core.wire.messages import Source

SIZE = 2000
CHEAP = {1: 1.005, 64: 1.32}
MIB = 2**20


def distinct(count, seed=0):
    return random.Random(seed).sample(range(1, SIZE), count)


def reciting(answer, prompt=(0,)):
    """A target that is sure of `answer`, whatever the guesses before a row."""

    def logits(text):
        row = np.full(SIZE, -np.inf)
        row[answer[len(text) - len(prompt)]] = 0
        return row

    return logits


def markov(text):
    """Three likely tokens follow each of thirty, and the token before that tilts them."""
    row = np.full(SIZE, -np.inf)
    row[:30] = np.random.default_rng(text[-2:]).normal(size=30)
    row[np.random.default_rng(text[-1]).choice(30, 3)] += 5
    return row


class Stream:
    """One request, run to its end. `edge` gives the hints that arrive before each pass."""

    def __init__(self, table, count, prompt=(0,), *, key=0, memory=None, prediction=(), edge=None, **settings):
        self.backend = backend = TableBackend(table, Vocabulary(SIZE, ""), trees=settings.pop("trees", True))
        engine = Engine(backend, PassCosts(settings.pop("costs", CHEAP)), memory=memory)
        sizes = SIZE, 1, len(prompt) + count, len(prompt)
        opening = replace(
            m.Open(1, 0, m.Mode.STREAM, 0, *sizes, tuple(prompt), Sampling(), cloud_hints=True), **settings
        )
        request = engine.admit(opening, Scope(key, opening.scope))
        if prediction:
            request.take(m.Prediction(tuple(prediction)), 0)
        self.passes: list[Rows] = []
        self.sources = Counter()
        while not request.finish:
            if edge and (hints := edge(request.tokens)):
                request.take(hints, 0)
            if (rows := run_pass(engine)[request]).scored:
                self.passes.append(rows)
                self.sources.update(request.codec.decode(request.codec.encode(request.unsent.pop())).sources)
        assert engine.totals.earned == self.sources
        self.answer = request.tokens[len(prompt) :]
        self.trees = [(list(rows.guesses), list(rows.parents)) for rows in self.passes]


def chain_of(text, tokens):
    hints = tuple(m.Hint(int(index > 0), token, 13) for index, token in enumerate(tokens))
    return m.Hints(len(text) % 256, hints) if hints else None


@pytest.mark.parametrize("sampling", [Sampling(0.7), Sampling(0), Sampling(1, top_k=4, frequency_penalty=0.3)])
def test_a_seed_gives_one_text_with_any_mix_of_sources(sampling):
    plain = Stream(markov, 100, sampling=sampling, cloud_hints=False)
    assert len(plain.passes) == 100

    def edge(text):
        right = plain.answer[len(text) - 1 :][:4]
        return chain_of(text, [token + (len(text) % 5 == index) for index, token in enumerate(right)])

    memory = HintMemory(MIB)
    edited = [*plain.answer[:40], 77, *plain.answer[45:]]
    mixes = {}, {"edge": edge}, {"prediction": edited}, {"memory": memory}, {"memory": memory}
    earned = Counter()
    for mix in (*mixes, {"edge": edge, "prediction": edited, "memory": memory}):
        for trees in (True, False):
            stream = Stream(markov, 100, sampling=sampling, trees=trees, **mix)
            assert stream.answer == plain.answer and len(stream.passes) < 95
            assert trees or all(rows.is_chain for rows in stream.passes)
            earned += stream.sources
    assert set(earned) == {Source.DRAFT, Source.TEXT, Source.PREDICTION, Source.HISTORY, Source.ROWS}


def test_a_stream_that_does_not_ask_for_them_gets_none_and_leaves_none():
    memory = HintMemory(MIB)
    answer = distinct(40)
    plain = Stream(reciting(answer), 40, memory=memory, prediction=answer, cloud_hints=False)
    assert {(rows.scored, rows.top) for rows in plain.passes} == {(1, 0)}
    assert Source.HISTORY not in Stream(reciting(answer), 40, memory=memory).sources


def test_a_copy_from_the_prompt_fills_whole_passes_and_the_first_token_waits_for_none():
    prompt = distinct(300)
    stream = Stream(reciting(prompt[50:], prompt), 200, prompt)
    assert stream.passes[0].scored == 1 and len(stream.passes) < 12 and set(stream.sources) == {Source.TEXT}


def test_a_prediction_finds_its_place_after_each_kind_of_change():
    """Every line starts alike, so the latest occurrence of the text's end is the wrong place to carry on."""
    words = iter(distinct(900))
    lines = [[1998, 1999, 1998, 1997, next(words), next(words), next(words), 1996] for _ in range(100)]
    old = [token for line in lines for token in line]
    lines[20][5] = next(words)
    lines[40:40] = [[next(words) for _ in range(3)]]
    del lines[60:65]
    lines[75:], lines[70:75] = lines[70:75], lines[75:]
    new = [token for line in lines for token in line]
    stream = Stream(reciting(new), len(new), prediction=old)
    assert len(stream.passes) <= len(new) // 33 + 20 and stream.sources[Source.PREDICTION] > 0.9 * len(new)


def test_the_cloud_carries_on_past_the_edge_and_is_credited_with_what_both_offered():
    prompt = distinct(100)
    answer = [*prompt[10:15], *sorted(set(range(SIZE)) - set(prompt))[:3], *prompt[40:60]]
    stream = Stream(reciting(answer, prompt), 28, prompt, edge=lambda text: chain_of(text, answer[len(text) - 100 : 9]))
    assert stream.sources[Source.DRAFT] == 4 and stream.sources[Source.TEXT] > 18 and len(stream.passes) <= 4


def test_a_match_that_was_too_weak_when_first_weighed_is_not_credited_to_a_draft():
    credits = []
    for floor in np.linspace(0.05, 0.9, 30):
        engine = Engine(TableBackend(markov, Vocabulary(SIZE, "")), PassCosts(CHEAP))
        request = engine.admit(opening(SIZE, 9, (5, 6, 7, 5), cloud_hints=True))
        (mixture := request.stream.mixture).learn(99)
        first, later = (list(likeliest([mixture.tree(1, True, True)], least)) for least in (floor, 0.02))
        if later and not first:
            request.tokens += [6, 0]
            credits += mixture.commit([6, 0], ())
    assert set(credits) == {Source.TEXT}


def test_hints_under_a_wrong_token_still_serve_their_positions():
    answer = distinct(24)
    drafted = [0 if index % 6 == 3 else token for index, token in enumerate(answer)]

    def passes(**settings):
        once = iter([chain_of([0], drafted)])
        return len(Stream(reciting(answer), 24, edge=lambda text: next(once, None), **settings).passes)

    assert passes() <= 8 and passes(cloud_hints=False) == 22


def test_what_is_kept_of_an_edges_hints_is_bounded():
    rng = random.Random(0)
    hints = EdgeHints(tables.opening(SIZE, cloud_hints=True), text := [0], HintMemory().of(Scope(0)))
    for length in range(1, 2000):
        frame = tuple(m.Hint(rng.choice([0, 1, 2, 255]), rng.randrange(9), rng.randrange(16)) for _ in range(8))
        hints.take(m.Hints((length - rng.randrange(3)) % 256, frame))
        text.append(rng.randrange(9))
    assert all(len(held) <= 3 * m.HINT_MEMORY for held in vars(hints).values() if isinstance(held, dict))


def test_a_source_that_misses_loses_its_rows():
    stream = Stream(lambda text: np.zeros(SIZE), 600)
    rows = [rows.scored - 1 for rows in stream.passes]
    assert sum(rows[-100:]) < sum(rows[:100]) / 2


def test_dear_rows_go_only_to_hints_that_pay():
    stream = Stream(markov, 300, costs={1: 1.0, 64: 1 + 63 * 0.4}, trees=False)
    assert stream.sources and sum(1 + 0.4 * (rows.scored - 1) for rows in stream.passes) < 300


@pytest.mark.parametrize(("pass_s", "row_s", "learns"), [(0.01, 1e-4, False), (1, 0.01, True)])
def test_a_full_batch_in_a_short_pass_gets_matches_and_asks_nothing_of_its_rows(pass_s, row_s, learns):
    prompt = distinct(4) * 2
    backend = TableBackend(reciting(prompt * 3, prompt), Vocabulary(SIZE, ""))
    backend.max_requests = 32
    backend.chunk = 512
    engine = Engine(backend, PassCosts({1: pass_s, 101: pass_s + 100 * row_s}))
    opening = m.Open(1, 0, m.Mode.STREAM, 0, SIZE, 1, 30, 8, tuple(prompt), Sampling(), cloud_hints=True)
    for _ in range(32):
        engine.admit(opening)
    run_pass(engine)
    assert {(rows.scored > 1, rows.top > 0) for rows in engine.plan(0).batch.values()} == {(True, learns)}


def test_a_rejected_row_that_is_not_finite_fails_nothing():
    answer = distinct(20)

    def table(text):
        return reciting(answer)(text) if text[1:] == answer[: len(text) - 1] else np.full(SIZE, np.nan)

    stream = Stream(table, 20, edge=lambda text: chain_of(text, [0]))
    assert stream.answer == answer and stream.passes[1].scored > 1


@pytest.mark.parametrize("other", [{"key": 2}, {"key": 1, "scope": 5}])
def test_one_callers_texts_have_no_effect_on_anothers_hints(other):
    fresh = Stream(markov, 80, key=1, memory=HintMemory(8 * MIB))
    memory = HintMemory(8 * MIB)
    for seed in (0, 1):
        Stream(markov, 80, memory=memory, seed=seed, **other)
    assert Stream(markov, 80, key=1, memory=memory).trees == fresh.trees
    assert Stream(markov, 80, key=1, memory=memory).sources[Source.HISTORY] > 40


def test_with_the_memory_off_nothing_is_kept():
    memory = HintMemory(0)
    assert Stream(markov, 80, memory=memory).trees == Stream(markov, 80, memory=memory).trees


def flood(memory, key, scopes):
    rng = random.Random(0)
    for within_key in range(scopes):
        scope = memory.of(Scope(key, within_key))
        scope.table(History).add([rng.randrange(SIZE) for _ in range(50)])
        for last in (1, 2, 3):
            scope.table(Followers).learn(0, last, {rng.randrange(2**19): rng.random() for _ in range(16)})
        memory.charge(scope)


def test_many_scopes_stay_within_the_cap_and_leave_another_key_its_share():
    def second_answer(scopes):
        memory = HintMemory(2 * MIB)
        Stream(markov, 60, key=1, memory=memory)
        tracemalloc.start()
        flood(memory, 2, scopes)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert held < 2 * MIB
        return Stream(markov, 60, key=1, memory=memory).trees

    assert second_answer(1000) == second_answer(0)


def test_a_full_history_keeps_its_newest_texts_within_its_limit():
    history = History(MIB // 4)
    texts = [distinct(300, seed) for seed in range(100)]
    for text in texts:
        history.add(text)
        position, length = history.index.find(tail_of(text, 100))
        assert history.nbytes <= MIB // 4 and (history.index.tokens[position], length) == (text[100], TAIL)
    assert history.index.find(tail_of(texts[0], 100)) == (0, 0)


def test_a_scope_that_is_forgotten_in_mid_answer_keeps_nothing_of_that_answer():
    fresh = Stream(markov, 80, memory=HintMemory(MIB))
    memory = HintMemory(MIB)
    Stream(markov, 80, memory=memory)
    Stream(markov, 80, memory=memory, edge=lambda text: memory.forget(Scope(0)) if len(text) < 40 else None)
    assert Stream(markov, 80, memory=memory).trees == fresh.trees


@pytest.mark.parametrize("most", [1, 17, 500])
def test_a_text_is_found_in_itself_however_its_index_was_sliced(most):
    text = [random.Random(place).randrange(12) for place in range(500)]
    index = TextIndex(text, 500)
    for _ in range(500):
        index.index(most)
    found = [index.find(tail_of(text, end)) == (end, TAIL) for end in range(TAIL, 500)]
    assert sum(found) > 0.85 * len(found)  # The others were lost to collisions.


def test_a_long_prompt_is_indexed_from_its_end_and_ends_up_as_if_indexed_at_once():
    text = np.random.default_rng(0).integers(40, size=9000).tolist()
    index = TextIndex(text, len(text))
    index.index(100)
    text += text[-50:-30]
    index.index(100)
    assert index.find(tail_of(text, len(text))) == (8970, TAIL)
    for _ in range(90):
        index.index(100)
    whole = TextIndex(text, len(text))
    whole.index(len(text))
    assert index.after == whole.after and np.array_equal(index.table, whole.table)
    assert index.after[7] == tuple(place + 1 for place in range(len(text) - 1) if text[place] == 7)[::-1][:6]


def test_the_work_of_a_pass_does_not_grow_with_the_text(monkeypatch):
    """Even when a kept cache lets a long prompt skip its prefill."""

    class Counted(list):
        def __getitem__(self, span):
            items = super().__getitem__(span)
            reads[-1] += len(items) if isinstance(span, slice) else 1
            return items

    def counting_init(self, tokens, expected_length, init=TextIndex.__init__):
        init(self, Counted(tokens), expected_length)

    monkeypatch.setattr(TextIndex, "__init__", counting_init)
    backend = TableBackend(markov, Vocabulary(SIZE, ""), context=2**17)
    most = []
    for length in (5000, 100_000):
        prompt = np.random.default_rng(0).integers(30, size=length).tolist()
        engine = Engine(backend, PassCosts(CHEAP), caches := Caches(backend, MIB, 1))
        lease, _ = caches.take(Scope(0), prompt, False)
        lease.cache += prompt
        caches.park(lease, prompt, length)
        opening = m.Open(1, 0, m.Mode.STREAM, 0, SIZE, 1, length + 99, length, tuple(prompt), Sampling())
        engine.admit(replace(opening, cloud_hints=True))
        reads = []
        for _ in range(3):
            reads.append(0)
            run_pass(engine)
        most.append(max(reads))
    assert 0 < most[1] < 1.2 * most[0]
