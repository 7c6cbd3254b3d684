"""The verifier's state machine, given frames that an edge of ours would never send."""

import random
from dataclasses import replace

import pytest

from cloud_verifier.engine.caches import Scope
from cloud_verifier.engine.hints.memory import HintMemory
from cloud_verifier.engine.hints.ranking import likeliest
from cloud_verifier.engine.hints.source import Prefix
from cloud_verifier.engine.request import Request, read_open
from cloud_verifier.engine.stream import Stream
from parts import fuzzing
from parts.tables import opening
from sqs_core.method.lattice import Lattice, Proposal
from sqs_core.vocabulary import Vocabulary
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec
from sqs_core.wire.errors import Code, ProtocolError
from sqs_core.wire.info import Info

INFO = Info("table", "fp32", "", 64, "0", Vocabulary(16, ""), limits={"prompt_tokens": 4})
ROUNDS, STREAM = opening(16, mode=m.Mode.ROUNDS, resolution=1), opening(16, resolution=1)
CODEC, ONE = Codec(16, 1), (Proposal(3, Lattice((3,), (1,))),)
MEMORY = HintMemory().of(Scope(0))
HINTS = m.Hints(1, (m.Hint(0, 3, 8),))


@pytest.mark.parametrize(
    ("messages", "code"),
    [
        ([m.Draft(1, ONE)], Code.OUT_OF_ORDER),
        ([m.Verdict(0, 1)], Code.OUT_OF_ORDER),
        ([replace(ROUNDS, target=1)], Code.WRONG_TARGET),
        ([replace(ROUNDS, vocabulary=17)], Code.WRONG_TARGET),
        ([replace(ROUNDS, max_length=65)], Code.INVALID_REQUEST),
        ([opening(16, prompt=[0] * 5)], Code.TOO_LARGE),
        ([ROUNDS, ROUNDS], Code.OUT_OF_ORDER),
        ([ROUNDS, HINTS], Code.OUT_OF_ORDER),
        ([STREAM, m.Draft(1, ONE)], Code.OUT_OF_ORDER),
        ([STREAM, m.Alone()], Code.OUT_OF_ORDER),
        ([ROUNDS, m.Draft(2, ONE)], Code.OUT_OF_ORDER),
        ([ROUNDS, m.Draft(1, ONE), m.Draft(2, ONE)], Code.OUT_OF_ORDER),
        ([ROUNDS, m.Draft(1, ONE, last=False), m.Alone()], Code.OUT_OF_ORDER),
        ([ROUNDS, m.Draft(1, ONE * 32, last=False), m.Draft(33, ONE)], Code.TOO_LARGE),
    ],
)
def test_a_frame_out_of_place_gets_its_code(messages, code):
    first, *rest = map(CODEC.encode, messages)
    with pytest.raises(ProtocolError) as caught:
        request = Request(read_open(first, INFO), (), MEMORY, ())
        for frame in rest:
            request.take(request.codec.decode(frame), 0)
    assert caught.value.code == code


def offered(stream, limit=32, branching=True):
    """Each hint's token, and its parent's row."""
    return [hint[2:4] for hint in likeliest([stream.hints(limit, branching, True)])]


def test_the_hints_held_are_bounded():
    stream = Stream(STREAM, [0] * 10, MEMORY, ())
    for token in range(5000):
        stream.take(m.Hints(10, (m.Hint(0, token, 0),)), 0)
    (edge,) = stream.mixture.sources
    probabilities, _ = edge.forecast(edge.start, Prefix((0,), 10))
    assert sorted(probabilities) == list(range(5000 - m.HINT_MEMORY, 5000))


def test_a_hint_that_is_sent_again_is_held_from_then_on():
    stream = Stream(STREAM, [0] * 10, MEMORY, ())
    for token in [7, *range(100, 300), 7, *range(300, 500)]:
        stream.take(m.Hints(10, (m.Hint(0, token, 15 * (token == 7)),)), 0)
    assert offered(stream, 1) == [(7, 0)]


def test_the_likeliest_tree_and_the_best_chain_are_offered():
    stream = Stream(STREAM, [0] * 10, MEMORY, ())
    stream.take(m.Hints(10, (m.Hint(0, 1, 9), m.Hint(0, 2, 7), m.Hint(1, 3, 15), m.Hint(1, 4, 15), m.Hint(4, 5, 2))), 0)
    assert offered(stream) == [(1, 0), (2, 0), (3, 2), (4, 3), (5, 1)]
    assert offered(stream, branching=False) == [(2, 0), (3, 1), (4, 2)]
    assert offered(stream, 2) == [(1, 0), (2, 0)]
    stream.text.append(2)
    stream.mixture.commit([2], ())
    assert offered(stream) == [(3, 0), (4, 1)]


def test_a_short_fuzz_finds_nothing_and_gets_deep():
    rng, decided = random.Random(0), 0
    for _ in range(3000):
        data = bytearray(rng.choice(fuzzing.SEEDS))
        for _ in range(rng.randrange(4)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        decided += fuzzing.converse(bytes(data)) > 0
    assert decided > 300
