"""Replays each shape of pass as a CUDA graph, so that its thousands of kernels cost one launch."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable

import torch

_log = logging.getLogger(__name__)

GraphStep = Callable[[], object]  # It reads and writes only tensors that stay where they are.
Recorder = Callable[[GraphStep], GraphStep]

_MAX_GRAPHS = 256  # Each takes a few MB of the GPU.
RUNS_BEFORE_CAPTURE = 3  # A recording costs about this many eager passes, so a rarer shape is not worth one.


class Graphs:
    """A shape is recorded once it recurs. With no recorder, or once that has failed, every step runs eagerly."""

    def __init__(self, recorder: Recorder | None) -> None:
        self.recorder = recorder
        self._replays: OrderedDict[Hashable, GraphStep] = OrderedDict()  # The longest unused first.
        self._seen = Counter[Hashable]()

    def run(self, shape: Hashable, step: GraphStep) -> None:
        if replay := self._replays.get(shape):
            self._replays.move_to_end(shape)
            replay()
            return
        step()
        self._seen[shape] += 1
        if self.recorder and self._seen[shape] >= RUNS_BEFORE_CAPTURE:
            del self._seen[shape]
            try:
                self._replays[shape] = self.recorder(step)
            except torch.OutOfMemoryError:
                _log.warning("no memory to record a CUDA graph")
            except Exception as error:  # A model may read a tensor on the host, as some that route to experts do.
                self.turn_off(f"recording failed: {error}")
            if len(self._replays) > _MAX_GRAPHS:
                self._replays.popitem(last=False)

    def turn_off(self, cause: str) -> None:
        _log.warning("CUDA graphs are off", extra={"fields": {"cause": cause}})
        self.recorder = None
        self._replays.clear()


def cuda_recorder(device: torch.device) -> Recorder:
    """Its graphs share their working memory, so only one may run at a time."""
    memory = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream(device)

    def record(step: GraphStep) -> GraphStep:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # It restores the stream even if the capture fails.
                step()  # cuBLAS sets itself up for each stream, which it cannot do while being recorded.
                with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
                    step()
            torch.cuda.current_stream().wait_stream(stream)
        return graph.replay

    return record
