"""Replays each shape of pass as a CUDA graph, so that its thousands of kernels cost one launch."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Hashable

import torch

_log = logging.getLogger(__name__)

GraphStep = Callable[[], object]  # It reads and writes only tensors that stay where they are, and can be repeated.
Recorder = Callable[[GraphStep], GraphStep | None]  # None for a step that no graph can hold.

_MAX_GRAPHS = 512  # Each takes a few MB of the GPU.
RUNS_BEFORE_CAPTURE = 3  # A recording costs about this many eager passes, so a rarer shape is not worth one.


class Graphs:
    """A shape is recorded once it recurs. With no recorder, or once that has failed, every step runs eagerly.

    No graph makes way for another: destroying one frees the cuBLAS workspace into which the rest still write.
    """

    def __init__(self, recorder: Recorder | None) -> None:
        self.recorder = recorder
        self._replays: dict[Hashable, GraphStep] = {}
        self._seen = Counter[Hashable]()
        self._warned = False

    def __contains__(self, shape: Hashable) -> bool:
        return shape in self._replays

    def run(self, shape: Hashable, step: GraphStep) -> None:
        if replay := self._replays.get(shape):
            replay()
            return
        step()
        self._seen[shape] += 1
        if self.recorder and self._seen[shape] == RUNS_BEFORE_CAPTURE and len(self._replays) < _MAX_GRAPHS:
            try:
                replay = self.recorder(step)
            except torch.OutOfMemoryError:
                _log.warning("no memory to record a CUDA graph")
            except Exception as error:
                self.turn_off(f"recording failed: {error}")
            else:
                if replay:
                    self._replays[shape] = replay
                elif not self._warned:
                    self._warned = True
                    _log.warning("passes of some sizes wait for the GPU midway, and so run without CUDA graphs")

    def turn_off(self, cause: str) -> None:
        _log.warning("CUDA graphs are off", extra={"fields": {"cause": cause}})
        self.recorder = None
        self._replays.clear()


def cuda_recorder(device: torch.device) -> Recorder:
    """Its graphs share their working memory, so only one may run at a time."""
    memory = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream(device)
    graphs = []  # Even one whose capture failed must last as long as the others.

    def record(step: GraphStep) -> GraphStep | None:
        with torch.cuda.device(device):
            stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(stream):  # It restores the stream even if the capture fails.
                    # This run also lets cuBLAS set itself up for the stream, which it cannot do while being recorded.
                    if _synchronises(step):
                        return None
                    graphs.append(graph := torch.cuda.CUDAGraph())
                    with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
                        step()
            finally:
                torch.cuda.current_stream().wait_stream(stream)
        return graph.replay

    return record


def _synchronises(step: GraphStep) -> bool:
    """Run a step, and say whether the host waited for the GPU in it.

    That would break a capture. Or, where transformers routes to experts, it would make it record a kernel that copies
    an expert's weights for every row, which is what it does on GPUs before Hopper.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False
