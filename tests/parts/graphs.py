"""Stand-ins for CUDA graphs, and a count of what the host asks of the device."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

WAITING = "_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "_unique2", "equal"


def frozen(step):
    """Like a CUDA graph, it repeats the same operators on the same memory, and runs none of the Python."""
    return make_fx(step, _error_on_data_dependent_ops=True)()


class Replays:
    """A recorder that counts the replays of its graphs."""

    def __init__(self):
        self.count = 0

    def __call__(self, step):
        graph = frozen(step)

        def replay():
            self.count += 1
            graph()

        return replay


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.counts[operator.overloadpacket.__name__] += 1
        return operator(*arguments, **options or {})


@contextmanager
def census():
    """The `operators` that run, and the `reads`: calls that would make the host wait for a GPU."""
    reads = []
    with pytest.MonkeyPatch.context() as patch, Operators() as operators:
        for name in ("cpu", "tolist", "item", "__bool__", "__int__", "__float__", "__index__"):
            method = getattr(torch.Tensor, name)
            patch.setattr(torch.Tensor, name, lambda self, method=method: reads.append(method.__name__) or method(self))
        yield SimpleNamespace(operators=operators.counts, reads=reads)
    reads += [name for name in WAITING if name in operators.counts]
