"""One request, from one edge to a verifier that has nothing else to do."""

from collections.abc import Callable

from cloud_verifier.backends import Backend
from cloud_verifier.engine.costs import PassCosts
from cloud_verifier.engine.engine import Engine
from edge_runtime.drafting.timing import Timing
from edge_runtime.options import Options
from sqs_bench.pass_time import PassTime
from sqs_bench.simulation.clock import Clock
from sqs_bench.simulation.draft import SimulatedDraft
from sqs_bench.simulation.edge import Outcome, SimulatedEdge
from sqs_bench.simulation.verifier import SimulatedVerifier
from sqs_core.drafting.foreign import ForeignText
from sqs_core.wire import messages as m


def simulate_request(
    opening: m.Open,
    options: Options,
    draft: SimulatedDraft | None,
    backend: Backend,
    timing: Timing,
    foreign: Callable[[], ForeignText] | None = None,
    make_edge: Callable[..., SimulatedEdge] = SimulatedEdge,
) -> Outcome:
    """Neither end's own Python takes any time, so every run gives the same outcome."""
    clock = Clock()
    engine = Engine(backend, PassCosts({1: timing.target_pass, 2: timing.target_pass + timing.row}))
    pass_time = PassTime(1000 * (timing.target_pass - timing.row), 1000 * timing.row)
    edge = make_edge(clock, SimulatedVerifier(clock, engine, backend, pass_time), draft, timing)
    outcomes: list[Outcome] = []
    edge.ask(opening, options, outcomes.append, foreign=foreign)
    clock.run(until=lambda: outcomes)
    return outcomes[0]
