"""Many streams through the real engine on a virtual clock, with edges whose hints are as good as they claim."""

from collections.abc import Sequence

import numpy as np

from cloud_verifier.backends import Backend, Rows
from cloud_verifier.backends.samplers.table import Table, TableDraws, split
from cloud_verifier.engine.batcher import Batcher, run_pass
from cloud_verifier.engine.request import Request
from sqs_core.model.vocabulary import Vocabulary
from sqs_core.noise import position_key
from sqs_core.sampling import Sampling
from sqs_core.wire import messages as m
from sqs_core.wire.info import Info

VOCABULARY = 152_000
_DEPTH = 8  # An edge hints two tokens at each position, this far ahead.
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

    def run(self, batch: Sequence[Rows]) -> Sequence[TableDraws]:
        return split(self.draw(batch), batch)

    def draw(self, batch: Sequence[Rows]) -> Table:
        return np.array([(key % VOCABULARY, 0) for rows in batch for key in rows.keys], np.float32).reshape(-1, 2)


class Edge:
    """At each position it hints a first and a second choice, and goes on under the first."""

    def __init__(self, request: Request, random: np.random.Generator) -> None:
        self.request = request
        self._random = random
        self._ahead: list[int] = []  # Its first choices beyond the text as it last saw it.
        self._seen = len(request.tokens)

    def frame(self) -> bytes | None:
        """Hints that bring the verifier's tree back to its full depth."""
        text = self.request.tokens
        fresh = text[self._seen :]
        self._ahead = self._ahead[len(fresh) :] if fresh == self._ahead[: len(fresh)] else []
        self._seen = len(text)
        hints: list[m.Hint] = []
        while len(self._ahead) < _DEPTH:
            right = position_key(self.request.opening.seed, len(text) + len(self._ahead)) % VOCABULARY
            first = _CONFIDENCES[int(self._random.random() * len(_CONFIDENCES))]
            second = (m.CONFIDENCES - first) // 3
            luck = self._random.random() * m.CONFIDENCES
            back = int(bool(self._ahead))
            wrong = (right + 1) % VOCABULARY, (right + 2) % VOCABULARY
            self._ahead.append(right if luck < first + 0.5 else wrong[0])
            hints.append(m.Hint(back, right if 0 <= luck - first - 0.5 < second + 0.5 else wrong[1], second))
            hints.append(m.Hint(2 * back, self._ahead[-1], first))
        return self.request.codec.encode(m.Hints(len(text) % 256, tuple(hints))) if hints else None


def opening(number: int, length: int) -> m.Open:
    return m.Open(number, 0, m.Mode.STREAM, number, VOCABULARY, 1, m.MAX_TEXT, length, (1,) * length, Sampling(0.7))


def serve(batcher: Batcher, backend: Backend, streams: int, passes: int, pass_s: float, row_s: float) -> float:
    """Return the tokens a second of all streams, where a pass of n rows takes `pass_s` + n × `row_s`."""
    random = np.random.default_rng(0)
    edges = [Edge(Request(opening(number, 1), backend.info, m.Mode.STREAM), random) for number in range(streams)]
    for edge in edges:
        batcher.add(edge.request)
    now = 0.0
    for _ in range(passes):
        for edge in edges:
            edge.request.unsent.clear()
            if frame := edge.frame():
                edge.request.receive(frame, now)
        batch = batcher.next_batch(now)
        seconds = pass_s + row_s * backend.padded(sum(len(rows.tokens) for rows in batch.values()))
        now += seconds
        batcher.commit(batch, run_pass(backend, batch), seconds, now)
    return batcher.totals.tokens / now
