"""Many streams through the real engine on a virtual clock, with edges whose hints are as good as they claim."""

from collections.abc import Sequence

import numpy as np

from cloud_verifier.backends import Backend
from cloud_verifier.backends.samplers.table import split
from cloud_verifier.engine.engine import Engine
from sqs_core.method.noise import position_key
from sqs_core.method.sampling import Sampling
from sqs_core.vocabulary import Vocabulary
from sqs_core.wire import messages as m
from sqs_core.wire.info import Info

VOCABULARY = 152_000
_DEPTH = 8  # Of each edge's tree.
_CONFIDENCES = 5, 9, 13, 15, 15  # Like the reference pair's draft, its first choice is right three times in four.


class KeyedBackend(Backend):
    """A target with no model: a row's draw is its key, modulo the vocabulary."""

    tokenizer_json = ""
    max_requests = 128
    max_rows = 1024
    chunk = 512

    def __init__(self) -> None:
        self.info = Info("keyed", "none", "numpy", m.MAX_TEXT, "0" * 16, Vocabulary(VOCABULARY, ""))

    def reserve(self, cap: int = 0) -> int:
        return cap or 2**50

    def cache_bytes(self, length: int) -> int:
        return length

    def open(self, rank: int = 0) -> object:
        return object()

    def release(self, cache: object) -> None:
        """It holds nothing."""

    def takes_trees(self, requests: int, repeatable: bool) -> bool:
        return True

    def run(self, batch):
        draws = [(key % VOCABULARY, 0) for rows in batch for key in rows.keys]
        return split(np.array(draws, np.float32).reshape(-1, 2), batch)


class SimulatedEdge:
    """At each position it hints a first and a second choice, and goes on under the first.

    Each is right as often as it claims.
    """

    def __init__(self, opened: m.Open, random: np.random.Generator) -> None:
        self._seed = opened.seed
        self._length = len(opened.tokens)
        self._random = random
        self._ahead: list[int] = []  # Its first choices beyond the text.

    def hear(self, tokens: Sequence[int]) -> None:
        self._length += len(tokens)
        self._ahead = self._ahead[len(tokens) :] if list(tokens) == self._ahead[: len(tokens)] else []

    def hints(self) -> m.Hints | None:
        """One frame of those that bring the verifier's tree back to its full depth."""
        hints: list[m.Hint] = []
        while len(self._ahead) < _DEPTH and len(hints) < m.MAX_HINTS:
            right = position_key(self._seed, self._length + len(self._ahead)) % VOCABULARY
            pick, uniform = self._random.random(2)
            first = _CONFIDENCES[int(pick * len(_CONFIDENCES))]
            second = (m.CONFIDENCES - first) // 3
            miss = uniform * m.CONFIDENCES - (first + 0.5)
            back = int(bool(self._ahead))
            self._ahead.append(right if miss < 0 else (right + 1) % VOCABULARY)
            hints.append(m.Hint(back, right if 0 <= miss < second + 0.5 else (right + 2) % VOCABULARY, second))
            hints.append(m.Hint(2 * back, self._ahead[-1], first))
        return m.Hints(self._length % 256, tuple(hints)) if hints else None


def serve(engine: Engine, backend: Backend, streams: int, passes: int, pass_s: float, row_s: float) -> float:
    """Return the tokens a second of all streams, where a pass of n rows takes `pass_s` + n × `row_s`."""
    random = np.random.default_rng(0)
    edges = {}
    for number in range(streams):
        opening = m.Open(number, 0, m.Mode.STREAM, number, VOCABULARY, 1, m.MAX_TEXT, 1, (1,), Sampling(0.7))
        request = engine.admit(opening)
        edges[request] = SimulatedEdge(opening, random)
    now = 0.0
    for _ in range(passes):
        for request, edge in edges.items():
            if request.unsent and isinstance(message := request.unsent.pop(), m.Tokens):
                edge.hear(message.tokens)
            if hints := edge.hints():
                request.take(hints, now)
        plan = engine.plan(now)
        assert plan is not None
        seconds = pass_s + row_s * backend.padded(sum(len(rows.tokens) for rows in plan.batch.values()))
        now += seconds
        plan.run()
        engine.commit(plan, seconds, now)
    return engine.totals.tokens / now
