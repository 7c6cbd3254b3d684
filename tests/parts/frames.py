"""Golden frames: each one's message, and its bits as (value, width) fields.

The bits are written from docs/protocol.md, and not by the encoder. A released peer reads and writes exactly these.
A name holds the type of its message, and those of one word are that page's examples.
"""

import re

from sqs_core.method.lattice import Lattice, Proposal
from sqs_core.method.sampling import Sampling
from sqs_core.wire import messages as m

SIZES = 1000, 10  # V and ℓ, so a token takes 10 bits.


def bits(fields):
    """Join (value, width) fields, and pad to a whole byte."""
    digits = "".join(format(value, f"0{width}b") for value, width in fields)
    digits += "0" * (-len(digits) % 8)
    return bytes(int(digits[at : at + 8], 2) for at in range(0, len(digits), 8))


# fmt: off
CODES = {
    "malformed": 1, "too_large": 2, "out_of_order": 3, "unsupported_version": 4, "wrong_target": 5,
    "invalid_request": 6, "model_failed": 7, "replaced": 8, "idle": 9, "too_fast": 10, "overloaded": 11,
    "unavailable": 12, "cancelled": 13,
}

_OPEN = {"request_id": 1, "target": 0xAABBCCDDEEFF0011, "mode": "stream", "seed": 42, "vocabulary": 1000,
         "resolution": 1, "max_length": 64, "prompt_length": 3, "tokens": (7, 300, 999),
         "sampling": {"temperature": 1.0}}
_HEAD = [(1, 8), (2, 8), (1, 128), (0xAABBCCDDEEFF0011, 64), (42, 64), (0, 2), (0, 1), (0, 1), (1, 12),
         (1000, 24), (64, 24), (3, 24), (3, 24), (0x3FF0000000000000, 64), (0, 8)]
_PROMPT = [(7, 10), (300, 10), (999, 10)]
_GRAMMAR = [(11, 24), (0x73746172743A2022C3A922, 88)]  # start: "é"

_FRAMES = {
    "MinimalOpen": (_OPEN, [*_HEAD, (0, 64), (0, 8), *_PROMPT]),
    "Open": (
        _OPEN | {"digest": 0x1122334455667788, "scope": 9, "cloud_hints": True},
        [*_HEAD, (0x1122334455667788, 64), (0b11, 8), (9, 64), *_PROMPT],
    ),
    "Open with the cloud's hints and no scope": (_OPEN | {"cloud_hints": True}, [*_HEAD, (0, 64), (0b01, 8), *_PROMPT]),
    "GrammarOpen": (
        _OPEN | {"grammar": 'start: "é"', "logprobs": 2},
        [*_HEAD, (0, 64), (0b1100, 8), *_GRAMMAR, (2, 8), *_PROMPT],
    ),
    "Open with no alternatives": (
        _OPEN | {"scope": 9, "logprobs": 0},
        [*_HEAD, (0, 64), (0b1010, 8), (9, 64), (0, 8), *_PROMPT],
    ),
    "Open that resumes, with every optional field": (
        {"request_id": 2**128 - 1, "target": 2, "seed": 3, "mode": "rounds", "repeatable": True, "ignore_eos": False,
         "resolution": 10, "vocabulary": 1000, "max_length": 2**18, "prompt_length": 1, "tokens": (0, 8),
         "sampling": {"temperature": 0.5, "top_k": 40, "top_p": 0.75, "min_p": 0.25, "repetition_penalty": 1.5,
                      "presence_penalty": -1.0, "frequency_penalty": 2.0, "logit_bias": ((9, -2.0),)},
         "digest": 4, "cloud_hints": True, "scope": 2**64 - 1, "grammar": 'start: "é"', "logprobs": 20},
        [(1, 8), (2, 8), (2**128 - 1, 128), (2, 64), (3, 64), (1, 2), (1, 1), (0, 1), (10, 12),
         (1000, 24), (2**18, 24), (1, 24), (2, 24), (0x3FE0000000000000, 64), (0b1111111, 8),
         (40, 24), (0x3FE8000000000000, 64), (0x3FD0000000000000, 64), (0x3FF8000000000000, 64),
         (0xBFF0000000000000, 64), (0x4000000000000000, 64), (1, 16), (9, 24), (0xC000000000000000, 64),
         (4, 64), (0b1111, 8), (2**64 - 1, 64), *_GRAMMAR, (20, 8), (0, 10), (8, 10)],
    ),
    "Open in either mode, past end tokens": (
        _OPEN | {"mode": "either", "ignore_eos": True},
        [*_HEAD[:5], (2, 2), (0, 1), (1, 1), *_HEAD[8:], (0, 64), (0, 8), *_PROMPT],
    ),
    "Open with some of the sampling settings": (
        _OPEN | {"sampling": {"temperature": 1.0, "top_k": 40, "min_p": 0.25, "presence_penalty": -1.0}},
        [*_HEAD[:-1], (0b0010101, 8), (40, 24), (0x3FD0000000000000, 64), (0xBFF0000000000000, 64),
         (0, 64), (0, 8), *_PROMPT],
    ),
    "Draft": (
        {"position": 3, "last": True, "proposals": ((5, {2: 1, 5: 6, 999: 3}), (17, {17: 10}))},
        [(2, 8), (3, 8), (1, 1), (2, 7),
         # n = 3. C(2,1) + C(5,2) + C(999,3), below C(1000,3). Cuts 0 and 6 give C(0,1) + C(6,2), below C(9,2).
         (0b011, 3), (2 + 10 + 165668499, 28), (15, 6), (1, 2),
         (0b1, 1), (17, 10)],
    ),
    "Draft with more to come": (
        {"position": 255, "last": False, "proposals": ((999, {999: 10}),)},
        [(2, 8), (255, 8), (0, 1), (1, 7), (0b1, 1), (999, 10)],
    ),
    "Draft that only ends a round": ({"position": 0, "last": True, "proposals": ()}, [(2, 8), (0, 8), (1, 1), (0, 7)]),
    "Hints": (
        {"anchor": 3,
         "hints": ({"parent": 0, "token": 5, "confidence": 11}, {"parent": 1, "token": 17, "confidence": 15})},
        [(3, 8), (3, 8), (1, 6), (0b1, 1), (5, 10), (11, 4), (0b010, 3), (17, 10), (15, 4)],
    ),
    "Hints with the farthest parent": (
        {"anchor": 255, "hints": ({"parent": 255, "token": 999, "confidence": 0},)},
        [(3, 8), (255, 8), (0, 6), (0, 8), (256, 9), (999, 10), (0, 4)],
    ),
    "Hints that fill a frame": (
        {"anchor": 0, "hints": ({"parent": 2, "token": 1, "confidence": 7},) * 64},
        [(3, 8), (0, 8), (63, 6), *[(0b011, 3), (1, 10), (7, 4)] * 64],
    ),
    "Alone": ({}, [(4, 8)]),
    "Ready": ({"mode": "rounds", "pass_us": 140000, "row_us": 18000}, [(0x81, 8), (1, 8), (140000, 32), (18000, 32)]),
    "Cached": ({"tokens": 6000}, [(0x84, 8), (6000, 24)]),
    "Ready to stream": ({"mode": "stream", "pass_us": 1, "row_us": 0}, [(0x81, 8), (0, 8), (1, 32), (0, 32)]),
    "Verdict": ({"finish": "no", "accepted": 1, "token": 800}, [(0x82, 8), (0, 2), (1, 6), (800, 10)]),
    "Verdict with an end token": (
        {"finish": "stop", "accepted": 32, "token": 999},
        [(0x82, 8), (1, 2), (32, 6), (999, 10)],
    ),
    "Tokens": (
        {"finish": "length", "taken": 2, "held_ms": 90, "frames": 1, "tokens": (5, 17, 640),
         "sources": ("draft", "prediction")},
        [(0x83, 8), (2, 2), (2, 6), (3, 6), (90, 10), (1, 8), (5, 10), (17, 10), (640, 10), (0, 3), (2, 3)],
    ),
    "Tokens from the other sources": (
        {"finish": "no", "taken": 32, "held_ms": 1023, "frames": 255, "tokens": (1, 2, 3, 4),
         "sources": ("text", "history", "rows")},
        [(0x83, 8), (0, 2), (32, 6), (4, 6), (1023, 10), (255, 8), (1, 10), (2, 10), (3, 10), (4, 10),
         (1, 3), (3, 3), (4, 3)],
    ),
    "Open that asks for full stats": (_OPEN | {"full_stats": True}, [*_HEAD, (0, 64), (0b10000, 8), *_PROMPT]),
    "Tokens with full stats": (
        {"taken": 2, "tokens": (1, 2, 3), "sources": ("server_draft", "other"), "draft_us": 4500},
        [(0x83, 8), (0, 2), (2, 6), (3, 6), (0, 10), (0, 8), (1, 10), (2, 10), (3, 10), (6, 3), (7, 3), (4500, 24)],
    ),
    "Tokens with no hint": ({"tokens": (9,)}, [(0x83, 8), (0, 2), (0, 6), (1, 6), (0, 10), (0, 8), (9, 10)]),
    "Cancel": ({}, [(5, 8)]),
    "Prediction": ({"tokens": (5, 17, 640)}, [(6, 8), (3, 24), (5, 10), (17, 10), (640, 10)]),
    "Failure": ({"code": 11, "retry_ms": 1000, "reason": "busy"}, [(0x8F, 8), (11, 8), (1000, 32), (0x62757379, 32)]),
    "Failure after a cancel": ({"code": 13, "retry_ms": 0, "reason": ""}, [(0x8F, 8), (13, 8), (0, 32)]),
}

# The answers to "GrammarOpen". As float32, -0.5 is 0xBF000000, -1 is 0xBF800000 and -2 is 0xC0000000.
_ENTRIES = ((-2.0, ((9, -0.5), (17, -1.0))), (0.0, ((640, 0.0),)))
_ENTRY_FIELDS = [(0xC0000000, 32), (2, 5), (9, 10), (0xBF000000, 32), (17, 10), (0xBF800000, 32),
                 (0, 32), (1, 5), (640, 10), (0, 32)]
_WITH_LOGPROBS = {
    "LogprobsTokens": (
        {"taken": 1, "tokens": (5, 640), "sources": ("grammar",), "logprobs": _ENTRIES},
        [(0x83, 8), (0, 2), (1, 6), (2, 6), (0, 10), (0, 8), (5, 10), (640, 10), (5, 3), *_ENTRY_FIELDS],
    ),
    "Verdict with log-probabilities": (
        {"accepted": 1, "token": 640, "logprobs": _ENTRIES},
        [(0x82, 8), (0, 2), (1, 6), (640, 10), *_ENTRY_FIELDS],
    ),
}
# fmt: on

_READERS = {
    "mode": lambda name: m.Mode[name.upper()],
    "finish": lambda name: m.Finish[name.upper()],
    "sampling": lambda settings: Sampling(**settings),
    "hints": lambda hints: tuple(m.Hint(**hint) for hint in hints),
    "proposals": lambda pairs: tuple(Proposal(token, Lattice(tuple(q), tuple(q.values()))) for token, q in pairs),
    "sources": lambda names: tuple(m.Source[name.upper()] for name in names),
    "logprobs": lambda given: given if isinstance(given, int) else tuple(m.TokenLogprobs(*each) for each in given),
}


def _message(name, meaning):
    fields = {key: _READERS[key](value) if key in _READERS else value for key, value in meaning.items()}
    return getattr(m, re.findall("[A-Z][a-z]+", name)[-1])(**fields)


def _golden(frames):
    return {name: (_message(name, meaning), fields) for name, (meaning, fields) in frames.items()}


GOLDEN = _golden(_FRAMES)
GOLDEN_LOGPROBS = _golden(_WITH_LOGPROBS)  # For a request that asked for 2 alternatives.
