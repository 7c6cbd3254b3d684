"""Feeds arbitrary frames to the decoder and the verifier's state machine. `make fuzz` runs it under atheris."""

import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from cloud_verifier.engine.batcher import Batcher, run_pass
from cloud_verifier.engine.caches import Caches
from cloud_verifier.engine.costs import PassCosts
from cloud_verifier.engine.request import Request, read_open
from parts.frames import GOLDEN, SIZES, bits
from sqs_bench.simulation.models import TableBackend
from sqs_core.model.vocabulary import Vocabulary
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec
from sqs_core.wire.errors import ProtocolError

LOGITS = np.where(np.isin(np.arange(SIZES[0]), [5, 17]), 9.0, 0.0)
BACKEND = TableBackend(lambda text: LOGITS, Vocabulary(SIZES[0], "", end_tokens=(999,)), context=64)


def script(mode, *frames):
    """Each frame has a byte of length before it. An empty one stands for a pass."""
    first = Codec(*SIZES).encode(replace(GOLDEN["Open"][0], target=0, mode=mode))
    return b"".join(bytes([len(frame)]) + frame for frame in (first, *frames))


_DRAFT, _HINTS, _ALONE = (bits(GOLDEN[name][1]) for name in ("Draft", "Hints", "Alone"))
SEEDS = [
    script(m.Mode.ROUNDS, _DRAFT, b"", _ALONE, b"", _HINTS, b"", b""),
    script(m.Mode.STREAM, _HINTS, b"", _HINTS, b"", b"", b""),
    *(script(m.Mode.ROUNDS, b"", bits(fields), b"") for _, fields in GOLDEN.values()),
]


def converse(data):
    """Return how many tokens were committed. Anything but a coded error is a failure."""
    frames = []
    while data:
        frames.append(data[1 : 1 + data[0]])
        data = data[1 + data[0] :]
    for frame in frames:
        for codec in (Codec(*SIZES), Codec(m.MAX_VOCABULARY, 1024)):
            with suppress(ProtocolError):
                assert codec.encode(codec.decode(frame)) == frame
    committed = 0
    with suppress(ProtocolError):
        opening = read_open(frames[0] if frames else b"", BACKEND.info)
        batcher = Batcher(BACKEND, PassCosts({1: 1, 9: 1.1}), Caches(BACKEND, 2**20, 0, BACKEND.release))
        request = Request(opening, BACKEND.info, batcher.advice() if opening.mode == m.Mode.EITHER else opening.mode)
        batcher.add(request)
        for frame in frames[1:]:
            if frame:
                request.receive(frame, 0)
                continue
            if batch := batcher.next_batch(0):
                batcher.commit(batch, run_pass(BACKEND, batch), 1, 0)
            while request.unsent:
                message = request.unsent.popleft()
                assert request.codec.decode(request.codec.encode(message)) == message
            assert len(request.tokens) <= opening.max_length and cache_is_sound(request)
            committed = len(request.tokens) - len(opening.tokens)
    return committed


def cache_is_sound(request):
    """What the cache really holds agrees with what the request believes."""
    return request.lease is None or request.lease.cache[: request.cached] == request.tokens[: request.cached]


if __name__ == "__main__":
    import atheris

    atheris.instrument_all()
    (corpus := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS):
        (corpus / str(number)).write_bytes(seed)
    atheris.Setup(sys.argv, converse)
    atheris.Fuzz()
