"""Ways to run a pass of one model: the tuned graph, and the peers that it is timed beside."""

import json
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Protocol

import numpy as np
import onnxruntime as ort

from sqs_core.errors import InputError, ModelError
from sqs_core.model.cache import HostCache, capacity_for
from sqs_core.model.decoder import Decoder
from sqs_core.model.hinting import HintDecoder

_REPEATS = 3


def timed(task: Callable[[], object], repeats: int = _REPEATS) -> float:
    """The median of a few runs, in seconds."""
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        task()
        seconds.append(time.perf_counter() - started)
    return median(seconds)


class TimedEngine(Protocol):
    def passes(self, context: int, sizes: Sequence[int]) -> list[float]:
        """Seconds for a pass of each number of rows, after `context` tokens."""


class TimedDecoder:
    def __init__(self, decoder: Decoder | HintDecoder) -> None:
        self._decoder = decoder
        self._cache = decoder.open()

    def passes(self, context: int, sizes: Sequence[int]) -> list[float]:
        cache = self._cache
        cache.resize(capacity_for(context + max(sizes), self._decoder.context))
        assert isinstance(cache, HostCache)
        cache.buffer[...] = 0.01  # What the cache holds does not change the time, but untouched pages would.

        def run(rows: int) -> None:
            cache.length = context
            self._decoder.run(cache, [1] * rows, rows if rows <= 8 else 1)
            cache.length = 0

        run(1)
        return [timed(lambda: run(rows), _REPEATS if rows <= 8 else 1) for rows in sizes]  # noqa: B023


class Optimum:
    """A decoder from `optimum-cli export onnx --task text-generation-with-past`, run as optimum runs it."""

    def __init__(self, folder: Path, threads: int) -> None:
        if not (path := folder / "model.onnx").is_file():
            raise InputError(f"{folder} has no model.onnx: --optimum takes the folder that optimum-cli wrote")
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])

    def passes(self, context: int, sizes: Sequence[int]) -> list[float]:
        seconds = []
        for rows in sizes:
            known = {
                "input_ids": np.ones((1, rows), np.int64),
                "attention_mask": np.ones((1, context + rows), np.int64),
                "position_ids": np.arange(context, context + rows, dtype=np.int64)[None],
            }
            feeds = {
                each.name: known[each.name]
                if each.name in known
                else np.full((1, each.shape[1], context, each.shape[3]), 0.01, np.float32)
                for each in self._session.get_inputs()
            }
            seconds.append(timed(lambda: self._session.run(None, feeds)))  # noqa: B023
        return seconds


class LlamaCpp:
    def __init__(self, program: Path, gguf: Path, threads: int) -> None:
        self._command = [str(program.resolve()), "-m", str(gguf), *f"-t {threads} -o json -n 0 -r 3".split()]

    def passes(self, context: int, sizes: Sequence[int]) -> list[float]:
        shape = ["-d", str(context), "-p", ",".join(map(str, sizes))]
        done = subprocess.run([*self._command, *shape], capture_output=True, text=True, errors="replace", check=False)
        try:
            by_rows = {test["n_prompt"]: median(test["samples_ns"]) / 1e9 for test in json.loads(done.stdout)}
            return [by_rows[rows] for rows in sizes]
        except (ValueError, KeyError, TypeError):
            raise ModelError(f"llama-bench failed: {done.stderr[-300:] or 'it printed no timings'}") from None
