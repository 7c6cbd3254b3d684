"""The edge's state machine, given frames by hand."""

import pytest

from edge_runtime.options import Options
from edge_runtime.session import Session
from edge_runtime.text.answer import AnswerParser
from edge_runtime.text.output import Detokenizer
from parts import tiny
from parts.tables import opening
from sqs_core.method.lattice import Lattice, Proposal
from sqs_core.vocabulary import Vocabulary
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec
from sqs_core.wire.errors import Code, ProtocolError
from sqs_core.wire.info import Info

INFO = Info("table", "fp32", "", 64, "0", Vocabulary(16, ""))
ROUNDS = m.Ready(m.Mode.ROUNDS, 0, 0)
STREAM = m.Ready(m.Mode.STREAM, 0, 0)
ROUND = m.Draft(1, (Proposal(3, Lattice((3,), (1,))),), True)


def connected(mode):
    """A session that asks for 8 tokens, the frames that it writes, and its codec."""
    detokenizer = Detokenizer(tiny.tokenizer(), INFO.vocabulary, (), ())
    session = Session(
        INFO, opening(16, 8, mode=mode, resolution=1), Options(), AnswerParser(detokenizer), lambda _: None, 0
    )
    written = []
    session.connect(written.append)
    return session, written, Codec(16, 1)


@pytest.mark.parametrize(
    ("mode", "messages"),
    [
        (m.Mode.ROUNDS, [m.Verdict(0, 1)]),
        (m.Mode.ROUNDS, [STREAM]),
        (m.Mode.ROUNDS, [ROUNDS, ROUNDS]),
        (m.Mode.ROUNDS, [ROUNDS, m.Verdict(1, 1)]),
        (m.Mode.ROUNDS, [ROUNDS, m.Tokens((1,))]),
        (m.Mode.ROUNDS, [ROUNDS, *[m.Verdict(0, 1)] * 8]),
        (m.Mode.STREAM, [m.Tokens((1,))]),
        (m.Mode.STREAM, [STREAM, m.Verdict(0, 1)]),
        (m.Mode.STREAM, [STREAM, *[m.Tokens((1,))] * 8]),
    ],
)
def test_the_verifier_is_held_to_the_order_of_messages(mode, messages):
    session, _, codec = connected(mode)
    for message in messages[:-1]:
        session.receive(codec.encode(message), 0)
    before = list(session.answer)
    with pytest.raises(ProtocolError) as caught:
        session.receive(codec.encode(messages[-1]), 0)
    assert (caught.value.code, session.answer) == (Code.OUT_OF_ORDER, before)


def test_a_new_connection_resumes_the_text_but_not_the_round():
    session, written, codec = connected(m.Mode.ROUNDS)
    session.receive(codec.encode(ROUNDS), 0)
    session.send(1, ROUND)
    session.receive(codec.encode(m.Verdict(1, 5)), 0)
    session.send(1, ROUND)
    written.clear()
    session.connect(written.append, after_failure=True)
    session.send(1, ROUND)  # Drafted before the cut.
    (resumed,) = map(codec.decode, written)
    assert (resumed.tokens, resumed.mode, session.stats.reconnects) == ((0, 3, 5), m.Mode.ROUNDS, 1)
    session.receive(codec.encode(ROUNDS), 0)
    with pytest.raises(ProtocolError, match="Verdict out of turn"):
        session.receive(codec.encode(m.Verdict(1, 5)), 0)
