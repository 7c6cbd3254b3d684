"""Frames of protocol 1: each one's meaning, and its bits, written from docs/protocol.md and not by the encoder.

A name starts with the type of the message. Those that are one word are that page's examples.
"""

SIZES = 1000, 10  # V and ℓ, so a token takes 10 bits.


def bits(fields):
    """Join (value, width) fields, and pad to a whole byte."""
    digits = "".join(format(value, f"0{width}b") for value, width in fields)
    digits += "0" * (-len(digits) % 8)
    return bytes(int(digits[at : at + 8], 2) for at in range(0, len(digits), 8))


# fmt: off
FRAMES = {
    "Open": (
        {"request_id": 0x0102030405060708090A0B0C0D0E0F10, "target": 0xAABBCCDDEEFF0011, "seed": 42, "mode": "rounds",
         "repeatable": True, "ignore_eos": False, "resolution": 10, "vocabulary": 1000, "max_length": 64,
         "prompt_length": 3, "tokens": (7, 300, 999),
         "sampling": {"temperature": 0.5, "top_k": 40, "top_p": 0.75, "logit_bias": ((9, -2.0),)}},
        [(1, 8), (1, 8), (0x0102030405060708090A0B0C0D0E0F10, 128), (0xAABBCCDDEEFF0011, 64), (42, 64),
         (1, 2), (1, 1), (0, 1), (10, 12), (1000, 24), (64, 24), (3, 24), (3, 24),
         (0x3FE0000000000000, 64), (0b1000011, 8), (40, 24), (0x3FE8000000000000, 64),
         (1, 16), (9, 24), (0xC000000000000000, 64), (7, 10), (300, 10), (999, 10)],
    ),
    "Open that resumes, with the other settings": (
        {"request_id": 1, "target": 2, "seed": 2**64 - 1, "mode": "either", "repeatable": False, "ignore_eos": True,
         "resolution": 10, "vocabulary": 1000, "max_length": 2**18, "prompt_length": 1, "tokens": (0, 8),
         "sampling": {"temperature": 1.0, "min_p": 0.25, "repetition_penalty": 1.5, "presence_penalty": -1.0,
                      "frequency_penalty": 2.0}},
        [(1, 8), (1, 8), (1, 128), (2, 64), (2**64 - 1, 64),
         (2, 2), (0, 1), (1, 1), (10, 12), (1000, 24), (2**18, 24), (1, 24), (2, 24),
         (0x3FF0000000000000, 64), (0b0111100, 8), (0x3FD0000000000000, 64), (0x3FF8000000000000, 64),
         (0xBFF0000000000000, 64), (0x4000000000000000, 64), (0, 10), (8, 10)],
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
        [(3, 8), (3, 8), (0, 8), (5, 10), (11, 4), (1, 8), (17, 10), (15, 4)],
    ),
    "Alone": ({}, [(4, 8)]),
    "Ready": ({"mode": "rounds", "pass_us": 140000, "row_us": 18000}, [(0x81, 8), (1, 8), (140000, 32), (18000, 32)]),
    "Ready to stream": ({"mode": "stream", "pass_us": 1, "row_us": 0}, [(0x81, 8), (0, 8), (1, 32), (0, 32)]),
    "Verdict": ({"finish": "no", "accepted": 1, "token": 800}, [(0x82, 8), (0, 2), (1, 6), (800, 10)]),
    "Verdict with an end token": (
        {"finish": "stop", "accepted": 32, "token": 999},
        [(0x82, 8), (1, 2), (32, 6), (999, 10)],
    ),
    "Tokens": (
        {"finish": "length", "taken": 2, "held_ms": 90, "frames": 1, "tokens": (5, 640)},
        [(0x83, 8), (2, 2), (2, 6), (2, 6), (90, 10), (1, 8), (5, 10), (640, 10)],
    ),
    "Tokens with no hint run": (
        {"finish": "no", "taken": 0, "held_ms": 1023, "frames": 255, "tokens": (0,)},
        [(0x83, 8), (0, 2), (0, 6), (1, 6), (1023, 10), (255, 8), (0, 10)],
    ),
    "Failure": ({"code": 11, "retry_ms": 1000, "reason": "busy"}, [(0x8F, 8), (11, 8), (1000, 32), (0x62757379, 32)]),
}

CODES = {
    "malformed": 1, "too_large": 2, "out_of_order": 3, "unsupported_version": 4, "wrong_target": 5,
    "invalid_request": 6, "model_failed": 7, "replaced": 8, "idle": 9, "too_fast": 10, "overloaded": 11,
    "unavailable": 12,
}
# fmt: on
