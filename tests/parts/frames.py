"""The frozen frames: each one's message, and its bits as (value, width) fields."""

import re

from frozen.v1.frames import FRAMES, SIZES, bits
from frozen.v2 import frames as version_2

from sqs_core.method.lattice import Lattice, Proposal
from sqs_core.method.sampling import Sampling
from sqs_core.wire import messages as m

__all__ = ["GOLDEN", "GOLDEN_2", "GOLDEN_LOGPROBS", "SIZES", "bits"]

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


GOLDEN = _golden(FRAMES)
GOLDEN_2 = _golden(version_2.FRAMES)
GOLDEN_LOGPROBS = _golden(version_2.WITH_LOGPROBS)

# In version 1 it has that number, and neither a digest nor features.
_open, _fields = GOLDEN_2["MinimalOpen"]
GOLDEN["MinimalOpen"] = (_open, [(1, 8), (1, 8), *_fields[2:-5], *_fields[-3:]])
