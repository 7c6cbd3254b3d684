"""Chooses the hints of a pass: the likeliest of all its requests', for as long as they pay for their rows."""

from itertools import islice
from typing import NamedTuple

from cloud_verifier.backends import Backend
from cloud_verifier.engine.costs import PassCosts
from cloud_verifier.engine.hints.ranking import MIN_PROBABILITY, RankedHint, likeliest
from cloud_verifier.engine.plan import Batch

_STEP_SHARE = 8  # Hints are weighed in steps of about an eighth of the pass, or of its padding if that is more.
_SMOOTHING = 0.025  # The weight of the latest pass in a running mean.
_HINT_S = 15e-6  # About the engine's own time for each hint. It bounds their number where rows are free.
# Weak evidence takes longer to weigh than it saves in a full batch: one where a hint needs this probability,
_FULL_BATCH_PROBABILITY = 0.03
_FULL_BATCH_SHARE_S = 0.002  # and the pass lasts less than this for each of its requests.


class Prices(NamedTuple):
    """What anything must be expected to earn, in tokens, if it is not to slow the verifier as a whole."""

    second: float  # It is the tokens a second of all requests together.
    row: float
    pass_seconds: float  # From one pass to the next, for scale.


class HintSelector:
    def __init__(self, backend: Backend, costs: PassCosts) -> None:
        self.min_probability = MIN_PROBABILITY  # Of a hint that the latest pass would have run.
        self.use_weak_evidence = True  # Whether that pass did.
        self._backend = backend
        self._costs = costs
        # Running means over passes: each request's rows and tokens, and the seconds of the draft's steps.
        self._rows = self._tokens = 1.0
        self._drafting_seconds = 0.0

    def prices(self, requests: int, cached: int) -> Prices:
        """For passes of so many requests, with so many cached tokens between them."""
        rows = round(requests * self._rows)
        seconds = self._costs.seconds(rows, cached) + self._drafting_seconds
        rate = requests * self._tokens / seconds
        return Prices(rate, max(MIN_PROBABILITY, rate * (self._costs.row_seconds(rows) + _HINT_S)), seconds)

    def observe(self, requests: int, rows: int, tokens: int, drafting_seconds: float) -> None:
        self._rows += _SMOOTHING * (rows / requests - self._rows)
        self._tokens += _SMOOTHING * (tokens / requests - self._tokens)
        self._drafting_seconds += _SMOOTHING * (drafting_seconds - self._drafting_seconds)

    def add_hints(self, batch: Batch) -> None:
        """Take the likeliest hints of all, a step at a time, while that raises the tokens a second."""
        backend = self._backend
        seconds = self._costs.seconds
        count = sum([len(rows.tokens) for rows in batch.values()])
        cached = sum([rows.start for rows in batch.values()])
        # Rounds and prefill are counted as their share of the time, so that hints do not crowd them out.
        tokens = (len(batch) + count) / 2
        rate = tokens / seconds(backend.padded(count), cached)
        self.min_probability = max(MIN_PROBABILITY, rate * (self._next_row_seconds(count) + _HINT_S))
        self.use_weak_evidence = weak = self.min_probability < _FULL_BATCH_PROBABILITY or seconds(
            count, cached
        ) > _FULL_BATCH_SHARE_S * len(batch)
        branching = [backend.takes_trees(len(batch), repeatable) for repeatable in (False, True)]
        streams = []
        trees = []
        for request, rows in batch.items():
            if (stream := request.stream) and rows.parents:
                streams.append((stream, rows))
                trees.append(stream.hints(request.max_hints, branching[rows.repeatable], weak))
                rows.top = max(rows.top, stream.top if weak else 0)
        ranked = likeliest(trees, self.min_probability)
        taken: list[list[RankedHint]] = [[] for _ in trees]
        while count < backend.max_rows:
            size = min(backend.padded(count + 1 + count // _STEP_SHARE), backend.max_rows)
            if not (step := list(islice(ranked, size - count))):
                break
            count += len(step)
            tokens -= sum([negated for negated, _, _, _, _ in step])
            if (better := tokens / seconds(backend.padded(count), cached)) <= rate:
                break
            rate = better
            for hint in step:
                _, index, _, _, _ = hint
                taken[index].append(hint)
        saving = self._costs.decode_saving  # The first hint of all forfeits it.
        only_decodes = saving and all(len(rows.tokens) == 1 for rows in batch.values())
        if only_decodes and rate * (seconds(backend.padded(len(batch)), cached) - saving) <= len(batch):
            return
        for (stream, rows), hints in zip(streams, taken, strict=True):
            if hints:
                stream.add_hints(rows, hints)

    def _next_row_seconds(self, count: int) -> float:
        """What a row adds to a pass of `count`. Later rows add no less."""
        size = self._backend.padded(count + 1)
        return (self._costs.seconds(size) - self._costs.seconds(self._backend.padded(count))) / (size - count)
