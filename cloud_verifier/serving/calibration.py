"""Times passes and a draft's steps of rising size at start-up, which also warms them up."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from cloud_verifier.backends import Backend, Rows, chain
from cloud_verifier.drafts import DraftRows, Guesses, ServerDraft
from cloud_verifier.engine.costs import DraftCosts
from sqs_core.errors import ModelError
from sqs_core.method.sampling import Sampling
from sqs_core.wire.messages import MAX_ROUND, Mode, Open

_STOP_RATIO = 3  # Stop once a pass takes this many times as long as the quickest: the slope is known by then.
_MIN_ROWS = 8  # Passes up to this size are timed whatever they take.


def calibrate(backend: Backend, budget: int, context: int) -> dict[int, float]:
    """Return seconds by padded rows, for sizes that double up to the largest pass."""
    length = min(MAX_ROUND, context)
    requests = min(backend.max_requests, budget // max(1, backend.cache_bytes(length)))
    caches = [backend.open() for _ in range(requests)]
    measured: dict[int, float] = {}
    count = 1
    try:
        while count <= min(backend.max_rows, requests * length):
            sizes = [min(length, count - first) for first in range(0, count, length)]
            seconds = _best_time(backend, caches, sizes)
            measured[backend.padded(count)] = seconds
            if count >= _MIN_ROWS and seconds > _STOP_RATIO * min(measured.values()):
                break
            count *= 2
    except MemoryError:
        if len(measured) < 2:
            raise
    finally:
        for cache in caches:
            backend.release(cache)
    return measured


def _best_time(backend: Backend, caches: Sequence[Any], sizes: Sequence[int]) -> float:
    """The least seconds that a pass takes to score chains of these sizes, each from the start of its own cache."""
    batch = [
        Rows(cache, [1], 0, [1] * size, chain(size), range(size)) for cache, size in zip(caches, sizes, strict=False)
    ]
    seconds = []
    for _ in range(backend.warm_up + 2):
        started = time.perf_counter()
        for draws in backend.run(batch):
            draws.token(0)
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def calibrate_draft(draft: ServerDraft, backend: Backend, context: int) -> DraftCosts:
    """A head reads what a pass leaves behind, so the target runs the text first."""
    text = [1] * max(2, min(MAX_ROUND, backend.chunk, draft.chunk, context // 4))
    size = backend.info.vocabulary.size
    opening = Open(0, 0, Mode.STREAM, 0, size, 1, context, len(text), tuple(text), Sampling())
    target_cache = backend.open()

    def seconds(cache: Any, leaves: Sequence[Guesses]) -> float:
        started = time.perf_counter()
        (scores,) = draft.step([DraftRows(cache, target_cache, text, leaves)], nullcontext)
        if scores.failure:
            raise ModelError(f"{draft.name} cannot draft here: {scores.failure}")
        return time.perf_counter() - started

    reading = []
    steps = defaultdict[int, list[float]](list)
    try:
        rows = Rows(target_cache, text, 0, text[:-1], chain(1), [0])
        backend.run([rows])
        backend.keep(rows, [0])
        for _ in range(draft.warm_up + 2):
            for width in (1, 2, 4, 8, 16):
                cache = draft.open(opening, None)
                reading.append(seconds(cache, [()]))
                steps[width].append(seconds(cache, [(token % size,) for token in range(width)]))
                draft.release(cache, park=False)
    finally:
        backend.release(target_cache)
    if draft.depth > 1:  # Its one step is from the root.
        return DraftCosts({1: min(reading), 2: min(reading)}, min(reading) / draft.chunk)
    measured = {width: min(times) for width, times in steps.items()}
    return DraftCosts(measured, max(0, min(reading) - measured[1]) / len(text))
