"""Modelled speed-up against the round trip and against the draft's speed, for a pair with measured costs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from edge_runtime.drafting.timing import Timing
from edge_runtime.options import Options
from sqs_bench.simulation.models import TableBackend, TableDraft, made_up_pair
from sqs_bench.simulation.run import Simulation
from sqs_core.method.sampling import Sampling, distribution
from sqs_core.model.vocabulary import Vocabulary

SCHEMES = ("coupled", "c-sqs")
ROUND_TRIPS_MS = (3, 15, 50, 100, 200, 400, 800, 1600)
DRAFT_SHARES = (0.03, 0.06, 0.12, 0.25, 0.4, 0.6, 1.0)  # A draft step, as a share of a pass.

_VOCABULARY = 64

Curves = dict[str, dict[float, float]]


@dataclass(frozen=True)
class Model:
    acceptance: float  # The chance that a drafted token stands.
    temperature: float
    timing: Timing
    tokens: int  # To simulate for each point.

    def curves(self) -> tuple[Curves, Curves]:
        """Speed-ups by round trip in ms, and by the draft's share of a pass at `timing`'s round trip."""
        timing = self.timing
        noise = self._disagreement()
        by_trip = {ms: replace(timing, round_trip=ms / 1000) for ms in ROUND_TRIPS_MS}
        by_share = {share: replace(timing, step=share * timing.target_pass) for share in DRAFT_SHARES}
        trips, shares = (
            {scheme: {float(x): self._speed_up(scheme, noise, each) for x, each in points} for scheme in SCHEMES}
            for points in (list(by_trip.items()), list(by_share.items()))
        )
        return trips, shares

    def _disagreement(self) -> float:
        """The noise at which the made-up draft is accepted as often as the real one."""
        low, high = 0.0, 16.0
        sampling = Sampling(self.temperature)
        for _ in range(10):
            pair = made_up_pair(_VOCABULARY, middle := (low + high) / 2)
            overlaps = [np.minimum(*(distribution(model([n]), sampling) for model in pair)).sum() for n in range(300)]
            low, high = (middle, high) if np.mean(overlaps) > self.acceptance else (low, middle)
        return low

    def _speed_up(self, scheme: str, noise: float, timing: Timing) -> float:
        draft, target = made_up_pair(_VOCABULARY, noise)
        options = Options.given({"scheme": scheme, "temperature": self.temperature, "max_tokens": self.tokens})
        backend = TableBackend(target, Vocabulary(_VOCABULARY, ""))
        opening = replace(options.opening(backend.info, [0]), seed=0)
        return Simulation(opening, options, TableDraft(draft), backend, timing).run().tokens_per_s * timing.target_pass


def crossing(curve: Iterable[tuple[float, float]], level: float) -> float | None:
    """Where a falling curve first passes under `level`, interpolated on a log axis. 0 if it starts there."""
    points = list(curve)
    if points[0][1] < level:
        return 0
    for (x0, y0), (x1, y1) in pairwise(points):
        if y1 < level:
            return float(x0 * (x1 / x0) ** ((y0 - level) / (y0 - y1)))
    return None
