"""Chooses the hints of a pass: the likeliest of all its requests', for as long as they pay for their rows.

Hints lengthen the pass for every request, even one that has none. So the tokens of a request that falls behind plain
streaming count for more. That makes its own hints cheaper, and the others' dearer.
"""

from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

from cloud_verifier.backends import Backend
from cloud_verifier.engine.costs import PassCosts
from cloud_verifier.engine.hints.ranking import MIN_PROBABILITY, RankedHint, likeliest
from cloud_verifier.engine.plan import Batch
from cloud_verifier.engine.request import Request

_STEP_SHARE = 8  # Hints are weighed in steps of about an eighth of the pass, or of its padding if that is more.
_SMOOTHING = 0.025  # The weight of the latest pass in a running mean.
_HINT_S = 15e-6  # About the engine's own time for each hint. It bounds their number where rows are free.
# Weak evidence takes longer to weigh than it saves in a full batch: one where a hint needs this probability,
_FULL_BATCH_PROBABILITY = 0.03
_FULL_BATCH_SHARE_S = 0.002  # and the pass lasts less than this for each of its requests.

_DUE_SHARE = 0.97  # A request lags while it has less than this share of the speed that plain streaming would give it.
_MAX_LAG = 10.0  # Tokens. It bounds what the others give up for a request that no hint can help.
_MAX_LEAD = 4.0  # Tokens that a request can save up.


def weights_of(requests: Collection[Request]) -> list[float]:
    """What a token of each is worth, against a mean of 1."""
    weights = [1 + request.lag if request.lag > 0 else 1.0 for request in requests]
    mean = sum(weights) / len(weights)
    return [weight / mean for weight in weights]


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

    def observe(self, batch: Batch, prefill: int, cached: int, drafting_seconds: float) -> None:
        """Take in a pass that has been committed, with so many rows of prefill and cached tokens."""
        requests = [request for request, rows in batch.items() if rows.parents]
        if not requests:
            return
        scored = sum([len(rows.parents) for rows in batch.values()])
        seconds = self._costs.seconds(scored + prefill, cached) + drafting_seconds + _HINT_S * (scored - len(requests))
        # Under plain streaming answers would end less often, so there would be fewer prompts to read.
        plain = self._costs.seconds(len(requests) + round(prefill / max(1, self._tokens)), cached)
        due = _DUE_SHARE * seconds / plain
        worth = 0.0
        for request, weight in zip(requests, weights_of(requests), strict=True):
            gained = len(request.tokens) - batch[request].root - 1
            worth += weight * gained
            lag = request.lag + due - gained
            request.lag = _MAX_LAG if lag > _MAX_LAG else lag if lag > -_MAX_LEAD else -_MAX_LEAD
        self._rows += _SMOOTHING * (scored / len(requests) - self._rows)
        self._tokens += _SMOOTHING * (worth / len(requests) - self._tokens)
        self._drafting_seconds += _SMOOTHING * (drafting_seconds - self._drafting_seconds)

    def add_hints(self, batch: Batch) -> None:
        """Take the likeliest hints of all, a step at a time, while that raises the tokens a second."""
        backend = self._backend
        seconds = self._costs.seconds
        scoring = {request: rows for request, rows in batch.items() if rows.parents}
        if not scoring:
            return
        count = sum([len(rows.tokens) for rows in batch.values()])
        scored = sum([len(rows.parents) for rows in scoring.values()])
        cached = sum([rows.start for rows in batch.values()])
        tokens = (len(scoring) + scored) / 2  # About half of a round's rows are accepted.
        # Each prompt has to be read however fast its answer goes, so that time is no part of a token's price.
        reading = seconds(count) - seconds(scored)
        rate = tokens / (seconds(backend.padded(count), cached) - reading)
        self.min_probability = max(MIN_PROBABILITY, rate * (self._next_row_seconds(count) + _HINT_S))
        has_time = seconds(count, cached) > _FULL_BATCH_SHARE_S * len(batch)
        self.use_weak_evidence = self.min_probability < _FULL_BATCH_PROBABILITY or has_time
        branching = [backend.takes_trees(len(batch), repeatable) for repeatable in (False, True)]
        streams = []
        trees = []
        weights = []
        for (request, rows), weight in zip(scoring.items(), weights_of(scoring), strict=True):
            if stream := request.stream:
                weak = self.weighs_weak_evidence(request)
                streams.append((stream, rows))
                weights.append(weight)
                trees.append(stream.hints(request.max_hints, branching[rows.repeatable], weak))
                rows.top = max(rows.top, stream.top if weak else 0)
        ranked = likeliest(trees, self.min_probability, weights)
        taken: list[list[RankedHint]] = [[] for _ in trees]
        while count < backend.max_rows:
            size = min(backend.padded(count + 1 + count // _STEP_SHARE), backend.max_rows)
            if not (step := list(islice(ranked, size - count))):
                break
            count += len(step)
            tokens -= sum([negated for negated, _, _, _, _ in step])
            if (better := tokens / (seconds(backend.padded(count), cached) - reading)) <= rate:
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

    def weighs_weak_evidence(self, request: Request) -> bool:
        return self.use_weak_evidence or request.lag > 1

    def _next_row_seconds(self, count: int) -> float:
        """What a row adds to a pass of `count`. Later rows add no less."""
        size = self._backend.padded(count + 1)
        return (self._costs.seconds(size) - self._costs.seconds(self._backend.padded(count))) / (size - count)
