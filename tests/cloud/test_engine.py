"""What the engine puts into a pass, on a virtual clock."""

from itertools import islice

import numpy as np
import pytest

from cloud_verifier.backends.staging import bucket
from cloud_verifier.engine.caches import Caches
from cloud_verifier.engine.costs import PassCosts
from cloud_verifier.engine.engine import Engine
from cloud_verifier.engine.hints.ranking import likeliest
from cloud_verifier.engine.selection import HintSelector
from edge_runtime.drafting.timing import Timing
from edge_runtime.options import Options
from parts.tables import TableBackend, TableDraft, made_up_pair, opening, run_pass
from sqs_bench.pass_time import PassTime
from sqs_bench.simulation.clock import Clock
from sqs_bench.simulation.edge import SimulatedEdge
from sqs_bench.simulation.verifier import SimulatedVerifier
from sqs_core.method.lattice import Lattice, Proposal
from sqs_core.vocabulary import Vocabulary
from sqs_core.wire import messages as m

DRAFT, TARGET = made_up_pair(64, 1.0)
CHEAP, DEAR = {1: 1.0, 64: 1.2}, {1: 1.0, 16: 2.5}
CHAIN = m.Hint(0, 1, 9), m.Hint(1, 1, 9), m.Hint(1, 1, 9)


def table(**changes):
    backend = TableBackend(lambda text: np.zeros(16), Vocabulary(16, ""))
    vars(backend).update(changes)
    return backend


def engine(backend, costs, budget=2**40):
    return Engine(backend, PassCosts(costs), Caches(backend, budget, 4))


def next_batch(made, now=0):
    plan = made.plan(now)
    return plan.batch if plan else {}


def streaming(costs, count, backend=None, hints=CHAIN):
    backend = backend or table()
    made = engine(backend, costs)
    for _ in range(count):
        request = made.admit(opening(16, 50, tokens=(0, 0)))
        request.unsent.clear()
        request.lease, request.cached = made.caches.take(0, [0], False)[0], 1
        request.lease.cache.append(0)
        request.take(m.Hints(2, hints), 0)
    return made


def hints_taken(made):
    return [rows.scored - 1 for rows in next_batch(made).values()]


def test_speculation_shrinks_under_load():
    assert [hints_taken(streaming(DEAR, count)) for count in (1, 8)] == [[3], [1] * 8]


def test_hints_follow_the_costs_that_passes_show():
    before, after = streaming(CHEAP, 2), streaming(CHEAP, 2)
    for rows in [2, 3, 4, 5, 6] * 80:
        after.costs.observe(rows, 0, 0.5 + 0.7 * rows)
    assert (hints_taken(before), hints_taken(after)) == ([3, 3], [0, 0])


@pytest.mark.parametrize(("step", "hints"), [(0.5, 3), (1.5, 0)])
def test_hints_must_repay_the_quicker_graph_of_a_pass_without_them(step, hints):
    made = streaming(CHEAP, 1)
    vars(made.costs).update(vars(PassCosts({1: 1.0, 2: 1 + step, 64: 1.2 + step}, decode_graphs=True)))
    plan = made.plan(0)
    plan.run()
    made.commit(plan, 1 + step * bool(hints), 0)
    assert [rows.scored - 1 for rows in plan.batch.values()] == [hints]
    assert made.costs.seconds(4) == pytest.approx(1 + step, rel=0.01)  # Neither kind of pass has moved the line.


def test_hints_fill_rows_that_padding_would_waste():
    steep = {1: 1.0, 2: 2.0}
    assert [sum(hints_taken(streaming(steep, 5, backend))) for backend in (table(), table(padded=bucket))] == [0, 1]


def test_a_backend_that_takes_no_trees_gets_chains():
    forked = m.Hint(0, 1, 8), m.Hint(0, 2, 6), m.Hint(2, 3, 8)
    tree, chain = (next_batch(streaming(CHEAP, 1, table(_trees=trees), forked)).popitem()[1] for trees in (1, 0))
    assert (list(tree.guesses), list(tree.parents)) == ([1, 2, 3], [-1, 0, 0, 1])
    assert list(chain.guesses) == [1, 3] and chain.is_chain


def test_no_pass_is_larger_than_the_backend_allows():
    assert sum(hints_taken(streaming(CHEAP, 8, table(max_rows=20)))) == 12
    made = engine(table(max_rows=70), CHEAP)
    for _ in range(3):
        request = made.admit(opening(16, 50, resolution=1, mode=m.Mode.ROUNDS))
        request.take(m.Draft(1, (Proposal(3, Lattice((3,), (1,))),) * 32), 0)
    assert [list(next_batch(made)) for _ in range(2)] == [made.requests[:2], made.requests[2:]]


def test_the_line_is_learnt_up_to_the_largest_pass():
    def seconds(rows, cached):
        return 0.010 + 5e-5 * max(0, rows - 64) + 4e-8 * cached

    rng, costs = np.random.default_rng(0), PassCosts({2**n: seconds(2**n, 0) for n in range(10)})
    assert costs.row_seconds(1) == 0 and costs.row_seconds(100) == pytest.approx(5e-5)
    for rows, cached in rng.integers([1024, 500_000], size=(400, 2)).tolist():
        costs.observe(rows, cached, 1.3 * seconds(rows, cached) * rng.lognormal(0, 0.05))
    for case in (1, 0), (64, 400_000), (1024, 0):
        assert costs.seconds(*case) == pytest.approx(1.3 * seconds(*case), rel=0.1)


def speeds(schemes, row_ms, fixed=None, seconds=1.5):
    """The tokens a second of each of these edges, on one verifier. With `fixed`, each pass gives each so many hints."""

    class Fixed(HintSelector):
        def add_hints(self, batch):
            for request, rows in batch.items():
                if hints := list(islice(likeliest([request.stream.hints(request.max_hints, True, True)]), fixed)):
                    request.stream.add_hints(rows, hints)

    clock, pass_time = Clock(), PassTime(25, row_ms)
    backend = TableBackend(TARGET, Vocabulary(64, ""))
    made = engine(backend, {rows: pass_time.seconds(rows, 0, 0) for rows in (1, 64)})
    if fixed is not None:
        made.selector = Fixed(backend, made.costs)
    verifier = SimulatedVerifier(clock, made, backend, pass_time)
    for seed, scheme in enumerate(schemes):
        options = Options.given({"temperature": 1, "scheme": scheme})
        edge = SimulatedEdge(clock, verifier, TableDraft(DRAFT), Timing(step=0.012, round_trip=0.002))
        edge.ask(opening(64, 1000, [seed], seed, options), options, None)
    clock.run(until=lambda: clock.now > seconds)
    return [(len(request.tokens) - 1) / clock.now for request in made.requests]


def test_a_full_batch_gets_hints_and_nears_the_best_fixed_number():
    fixed = [sum(speeds(["coupled"] * 4, 1.6, count)) for count in (0, 1, 2, 4, 12)]
    assert sum(speeds(["coupled"] * 4, 1.6)) > 0.95 * max(fixed) and 1.25 * fixed[0] < max(fixed) > fixed[-1]


def test_edges_that_send_hints_do_not_slow_those_that_send_none_by_a_tenth():
    plain = min(speeds(["cloud"] * 4, 1.6, seconds=4))
    mixed = speeds(["cloud", "cloud", "coupled", "coupled"], 1.6, seconds=4)
    assert min(mixed) > 0.9 * plain and sum(mixed) > 1.15 * 4 * plain


def test_a_fuller_pass_reads_more_of_a_prompt():
    def read(decoding):
        made = streaming(CHEAP, decoding, table(max_requests=16), hints=())
        request = made.admit(opening(16, prompt=[0] * 200))
        return len(next_batch(made)[request].tokens)

    assert [read(decoding) for decoding in (0, 1, 4, 12)] == [64, 16, 32, 64]


def test_a_slow_reader_holds_back_only_itself():
    made = streaming(DEAR, 2)
    made.requests[0].unsent.extend([m.Tokens((1,))] * 16)
    assert list(next_batch(made)) == [made.requests[1]]


def test_newcomers_join_the_back_of_the_queue():
    run_pass(made := streaming(DEAR, 12))
    made.admit(opening(16))
    assert list(next_batch(made))[:4] == made.requests[8:12]


def test_the_stages_of_a_pipeline_share_the_requests():
    made = streaming(DEAR, 6, table(stages=3))
    assert [list(next_batch(made)) for _ in range(4)] == [*(made.requests[n : n + 2] for n in (0, 2, 4)), []]


@pytest.mark.parametrize("park", [False, True])
def test_a_cache_in_flight_is_neither_released_nor_lent(park):
    made = streaming(DEAR, 1)
    (request,) = (plan := made.plan(0)).batch
    made.end(request, park=park)
    assert made.caches.used > 0 and made.caches.match(0, [0, 0], False)[1] == 0
    plan.run()
    made.commit(plan, 1, 0)
    assert (made.caches.used > 0, made.caches.match(0, [0, 0], False)[1], len(request.unsent)) == (park, park, 0)


def test_a_cache_that_cannot_rewind_is_not_reused():
    caches = engine(table(can_rewind=lambda cache, length: length == 4), DEAR).caches
    caches.park(caches.take(0, [1], False)[0], [1, 2, 3, 4], 4)
    assert [caches.match(0, text, False)[1] for text in ([1, 2, 3, 9, 9], [1, 2, 3, 4, 5])] == [0, 4]


def test_an_idle_request_gives_up_its_memory_however_old():
    made = engine(table(), DEAR, budget=60)
    idle = made.admit(opening(16, prompt=[0] * 50, mode=m.Mode.ROUNDS))
    run_pass(made)
    waiting = made.admit(opening(16))
    assert not next_batch(made, 1)
    for now in (10, 11):
        assert list(run_pass(made, now)) == [waiting] and idle.lease is None


@pytest.mark.parametrize("ended", [False, True])
def test_a_scope_that_is_forgotten_in_mid_pass_parks_nothing(ended):
    made = streaming(DEAR, 1)
    (request,) = (plan := made.plan(0)).batch
    if ended:
        made.end(request, park=True)
    made.forget(request.scope)
    plan.run()
    made.commit(plan, 1, 0)
    made.end(request, park=True)
    assert made.caches.used == 0 and len(made.plan(0).released) == 1
