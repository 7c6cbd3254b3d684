"""The frozen frames, with each one's meaning as the message that stands for it in the code."""

from frozen.v1.frames import FRAMES, SIZES, bits

from sqs_core.lattice import Lattice, Proposal
from sqs_core.sampling import Sampling
from sqs_core.wire import messages as m

__all__ = ["GOLDEN", "SIZES", "bits"]

_READERS = {
    "mode": lambda name: m.Mode[name.upper()],
    "finish": lambda name: m.Finish[name.upper()],
    "sampling": lambda settings: Sampling(**settings),
    "hints": lambda hints: tuple(m.Hint(**hint) for hint in hints),
    "proposals": lambda pairs: tuple(Proposal(token, Lattice(tuple(q), tuple(q.values()))) for token, q in pairs),
}


def _message(name, meaning):
    fields = {key: _READERS[key](value) if key in _READERS else value for key, value in meaning.items()}
    return getattr(m, name.split()[0])(**fields)


GOLDEN = {name: (_message(name, meaning), fields) for name, (meaning, fields) in FRAMES.items()}
