import math
import re
from dataclasses import replace
from itertools import combinations
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parts.frames import CODES, GOLDEN, GOLDEN_LOGPROBS, SIZES, bits
from parts.running import ROOT
from sqs_core.method.lattice import Lattice, Proposal
from sqs_core.method.sampling import MAX_BIASES, Sampling
from sqs_core.wire import messages as m
from sqs_core.wire.bits import BitWriter
from sqs_core.wire.codec import Codec, is_last
from sqs_core.wire.combinatorial import paper_bits, proposal_bits, rank, unrank, write_proposal
from sqs_core.wire.errors import Code, ProtocolError

CODEC = Codec(*SIZES)
WITH_LOGPROBS = Codec(*SIZES, logprobs=2)
FRAMES = GOLDEN | GOLDEN_LOGPROBS


def codec_of(name):
    if name.endswith("with full stats"):
        return Codec(*SIZES, full_stats=True)
    return WITH_LOGPROBS if name in GOLDEN_LOGPROBS else CODEC


@pytest.mark.parametrize("name", FRAMES)
def test_golden_frames_in_both_directions(name):
    message, fields = FRAMES[name]
    assert codec_of(name).encode(message).hex() == bits(fields).hex()
    assert codec_of(name).decode(bits(fields)) == message
    assert is_last(bits(fields)) == (isinstance(message, m.Failure) or bool(getattr(message, "finish", False)))


def test_the_documented_examples_are_the_golden_frames():
    text = (ROOT / "docs/protocol.md").read_text(encoding="utf-8")
    examples = {name: bytes.fromhex(digits) for name, digits in re.findall(r"```hex (\w+)\n([^`]+)```", text)}
    assert examples == {name: bits(fields) for name, (_, fields) in FRAMES.items() if " " not in name}


def test_every_type_of_message_has_a_golden_frame():
    assert {type(message) for message, _ in GOLDEN.values()} == set(get_args(m.Message))


@pytest.mark.parametrize(
    ("name", "index", "field", "code", "words"),
    [
        ("Open", -5, (0b100011, 8), Code.INVALID_REQUEST, "newer feature"),
        ("Open", -4, (0, 64), Code.MALFORMED, "the scope"),
        ("Hints with the farthest parent", 4, (257, 9), Code.MALFORMED, "parent"),
        ("GrammarOpen", -6, (0, 24), Code.MALFORMED, "the grammar's length"),
        ("GrammarOpen", -6, (m.MAX_GRAMMAR + 1, 24), Code.INVALID_REQUEST, "over the limit"),
        ("GrammarOpen", -5, (0xFF, 88), Code.MALFORMED, "not UTF-8"),
        ("GrammarOpen", -4, (21, 8), Code.MALFORMED, "alternatives"),
        ("LogprobsTokens", -9, (3, 5), Code.MALFORMED, "alternatives"),
        *[
            ("LogprobsTokens", -1, (value, 32), Code.MALFORMED, "a log-probability")
            for value in (0x3F800000, 0xFF800000, 0x7FC00000)  # 1, −∞ and NaN.
        ],
        ("Prediction", 1, (0, 24), Code.MALFORMED, "length"),
        ("Prediction", 1, (2**16 + 1, 24), Code.MALFORMED, "length"),
        ("Prediction", -1, (1000, 10), Code.MALFORMED, "a token"),
    ],
)
def test_a_field_past_its_range_is_refused(name, index, field, code, words):
    fields = list(FRAMES[name][1])
    fields[index] = field
    with pytest.raises(ProtocolError, match=words) as caught:
        codec_of(name).decode(bits(fields))
    assert caught.value.code == code


def test_the_longest_open_and_prediction_fit_a_frame():
    codec = Codec(m.MAX_VOCABULARY)
    sampling = Sampling(1, 1, 0.5, 0.5, 2, 1, 1, tuple((token, 1.0) for token in range(MAX_BIASES)))
    tokens = (m.MAX_VOCABULARY - 1,) * (m.MAX_TEXT - 1)
    sizes = {"vocabulary": m.MAX_VOCABULARY, "max_length": m.MAX_TEXT}
    longest = replace(GOLDEN["Open"][0], tokens=tokens, sampling=sampling, **sizes)
    for message in (longest, m.Prediction(tokens[: m.MAX_PREDICTION])):
        assert codec.decode(codec.encode(message)) == message


def test_failures_keep_their_codes():
    assert {name: Code[name.upper()] for name in CODES} == CODES


def test_ranks_count_subsets_in_colexicographic_order():
    for size in range(8):
        subsets = sorted(combinations(range(9), size), key=lambda subset: subset[::-1])
        assert [rank(subset) for subset in subsets] == list(range(len(subsets)))
        assert [unrank(value, size) for value in range(len(subsets))] == subsets


@pytest.mark.parametrize("start", [0, 1, 500, m.MAX_VOCABULARY - 128])
def test_ranks_at_the_edges(start):
    for members in (tuple(range(start, start + 128)), (*range(127), start + 127)):
        assert unrank(rank(members), 128) == members


@st.composite
def rounds(draw):
    size, resolution = draw(st.sampled_from([2, 300, 50257, m.MAX_VOCABULARY])), draw(st.integers(1, 1024))
    rng, proposals = draw(st.randoms(use_true_random=True)), []
    for _ in range(draw(st.integers(0, 4))):
        n = draw(st.integers(1, min(128, size, resolution)))
        ids, cuts = (
            sorted(rng.sample(range(size), n)),
            [0, *sorted(rng.sample(range(1, resolution), n - 1)), resolution],
        )
        counts = tuple(cuts[i + 1] - cuts[i] for i in range(n))
        proposals.append(Proposal(rng.choice(ids), Lattice(tuple(ids), counts)))
    return Codec(size, resolution), m.Draft(draw(st.integers(0, 255)), tuple(proposals))


@given(rounds())
def test_any_round_survives_and_costs_what_was_promised(case):
    codec, message = case
    assert codec.decode(codec.encode(message)) == message
    for proposal in message.proposals:
        write_proposal(writer := BitWriter(), proposal, codec.vocabulary, codec.resolution)
        assert writer.length == proposal_bits(len(proposal.lattice.ids), codec.vocabulary, codec.resolution)


@st.composite
def damaged_frames(draw):
    frame = bytearray(bits(draw(st.sampled_from(list(FRAMES.values())))[1]))
    for _ in range(draw(st.integers(0, 3))):
        frame[draw(st.integers(0, len(frame) - 1))] = draw(st.integers(0, 255))
    return bytes(frame[: len(frame) - draw(st.sampled_from([0, 0, 0, 1, 5]))]) + draw(
        st.sampled_from([b"", b"", b"\0"])
    )


@settings(max_examples=1500)
@given(damaged_frames() | st.binary(max_size=12))
def test_any_bytes_are_refused_or_encode_back_to_themselves(frame):
    for codec in (CODEC, WITH_LOGPROBS):
        try:
            message = codec.decode(frame)
        except ProtocolError as error:
            assert error.code in (Code.MALFORMED, Code.UNSUPPORTED_VERSION, Code.INVALID_REQUEST)
        else:
            assert codec.encode(message) == frame


def test_a_newer_version_says_what_to_upgrade():
    with pytest.raises(ProtocolError, match="upgrade sqs-sd on the verifier"):
        CODEC.decode(bytes([1, m.VERSION + 1]) + b"anything")


def test_the_papers_cost():
    expected = math.log2(math.comb(49152, 8)) + math.log2(math.comb(107, 7))
    assert paper_bits(8, 49152, 100, sends_size=False) == pytest.approx(expected)
    assert paper_bits(8, 49152, 100, sends_size=True) == pytest.approx(expected + 16)
