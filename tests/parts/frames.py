"""A frame of each kind, written field by field from docs/protocol.md and not by the encoder.

These are protocol version 1. They never change.
"""

from sqs_core.lattice import Lattice, Proposal
from sqs_core.sampling import Sampling
from sqs_core.wire import messages as m

SIZES = 1000, 10  # V and ℓ, so a token takes 10 bits.


def bits(fields):
    """Join (value, width) fields, and pad to a whole byte."""
    digits = "".join(format(value, f"0{width}b") for value, width in fields)
    digits += "0" * (-len(digits) % 8)
    return bytes(int(digits[at : at + 8], 2) for at in range(0, len(digits), 8))


_SAMPLING = Sampling(0.5, top_k=40, top_p=0.75, logit_bias=((9, -2.0),))
_SPREAD = Proposal(5, Lattice((2, 5, 999), (1, 6, 3)))

# fmt: off
GOLDEN = {
    "Open": (
        m.Open(0x0102030405060708090A0B0C0D0E0F10, 0xAABBCCDDEEFF0011, m.Mode.ROUNDS, 42, 1000, 10, 64, 3,
               (7, 300, 999), _SAMPLING, repeatable=True),
        [(1, 8), (1, 8), (0x0102030405060708090A0B0C0D0E0F10, 128), (0xAABBCCDDEEFF0011, 64), (42, 64),
         (1, 2), (1, 1), (0, 1), (10, 12), (1000, 24), (64, 24), (3, 24), (3, 24),
         (0x3FE0000000000000, 64), (0b1000011, 8), (40, 24), (0x3FE8000000000000, 64),
         (1, 16), (9, 24), (0xC000000000000000, 64), (7, 10), (300, 10), (999, 10)],
    ),
    "Draft": (
        m.Draft(3, (_SPREAD, Proposal(17, Lattice((17,), (10,))))),
        [(2, 8), (3, 8), (1, 1), (2, 7),
         # n = 3. C(2,1) + C(5,2) + C(999,3), below C(1000,3). Cuts 0 and 6 give C(0,1) + C(6,2), below C(9,2).
         (0b011, 3), (2 + 10 + 165668499, 28), (15, 6), (1, 2),
         (0b1, 1), (17, 10)],
    ),
    "Hints": (
        m.Hints(3, (m.Hint(0, 5, 11), m.Hint(1, 17, 15))),
        [(3, 8), (3, 8), (0, 8), (5, 10), (11, 4), (1, 8), (17, 10), (15, 4)],
    ),
    "Alone": (m.Alone(), [(4, 8)]),
    "Ready": (m.Ready(m.Mode.ROUNDS, 140000, 18000), [(0x81, 8), (1, 8), (140000, 32), (18000, 32)]),
    "Verdict": (m.Verdict(1, 800), [(0x82, 8), (0, 2), (1, 6), (800, 10)]),
    "Tokens": (
        m.Tokens((5, 640), taken=2, frames=1, held_ms=90, finish=m.Finish.LENGTH),
        [(0x83, 8), (2, 2), (2, 6), (2, 6), (90, 10), (1, 8), (5, 10), (640, 10)],
    ),
    "Failure": (m.Failure(11, "busy", 1000), [(0x8F, 8), (11, 8), (1000, 32), (0x62757379, 32)]),
}
# fmt: on
