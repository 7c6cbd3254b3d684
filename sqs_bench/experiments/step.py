"""What one pass of a model costs, beside the limit that memory bandwidth sets and beside other engines."""

import json
import math
import subprocess
import timeit
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from edge_runtime.options import Options
from sqs_bench.journal import Journal, Record
from sqs_bench.report import BenchmarkReport, Section, plots
from sqs_bench.summary import where
from sqs_core.errors import InputError, ModelError
from sqs_core.method.lattice import Proposal, quantise
from sqs_core.method.sampling import distribution
from sqs_core.model.bundle import Bundle
from sqs_core.model.cache import HostCache, capacity_for
from sqs_core.model.decoder import Decoder
from sqs_core.model.hinting import HintDecoder, open_hint_decoder
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec

ROWS = (1, 2, 4, 8)
_TUNED = "sqs-sd"
_HINTS = "sqs-sd, hints"
_SCHEMES = ("c-sqs", "k-sqs", "qs")
_REPEATS = 3

# Given the tokens before a pass and some numbers of rows, the seconds for a pass of each.
TimedEngine = Callable[[int, Sequence[int]], list[float]]


def timed(task: Callable[[], object], repeats: int = _REPEATS) -> float:
    """The median of a few runs, in seconds."""
    return median(timeit.repeat(task, number=1, repeat=repeats))


def _own(decoder: Decoder | HintDecoder) -> TimedEngine:
    cache = decoder.open()

    def run(context: int, rows: int) -> None:
        cache.length = context
        decoder.run(cache, [1] * rows, rows if rows <= 8 else 1)
        cache.length = 0

    def passes(context: int, sizes: Sequence[int]) -> list[float]:
        cache.resize(capacity_for(context + max(sizes), decoder.context))
        assert isinstance(cache, HostCache)
        cache.buffer[...] = 0.01  # What the cache holds does not change the time, but untouched pages would.
        run(context, 1)
        return [timed(partial(run, context, rows), _REPEATS if rows <= 8 else 1) for rows in sizes]

    return passes


def optimum(folder: Path, threads: int) -> TimedEngine:
    """A decoder from `optimum-cli export onnx --task text-generation-with-past`, run as optimum runs it."""
    if not (path := folder / "model.onnx").is_file():
        raise InputError(f"{folder} has no model.onnx: --optimum takes the folder that optimum-cli wrote")
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    shapes = {each.name: each.shape for each in session.get_inputs()}

    def seconds(context: int, rows: int) -> float:
        text = {
            "input_ids": np.ones((1, rows), np.int64),
            "attention_mask": np.ones((1, context + rows), np.int64),
            "position_ids": np.arange(context, context + rows, dtype=np.int64)[None],
        }
        past = {name: (1, shape[1], context, shape[3]) for name, shape in shapes.items() if name not in text}
        feeds = {name: text[name] if name in text else np.full(past[name], 0.01, np.float32) for name in shapes}
        return timed(partial(session.run, None, feeds))

    return lambda context, sizes: [seconds(context, rows) for rows in sizes]


def llama_bench(program: Path, gguf: Path, threads: int, context: int, sizes: Sequence[int]) -> list[float]:
    flags = f"-t {threads} -o json -n 0 -r 3 -d {context} -p {','.join(map(str, sizes))}".split()
    command = [str(program.resolve()), "-m", str(gguf), *flags]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    try:
        by_rows = {test["n_prompt"]: median(test["samples_ns"]) / 1e9 for test in json.loads(done.stdout)}
        return [by_rows[rows] for rows in sizes]
    except (ValueError, KeyError, TypeError):
        raise ModelError(f"llama-bench failed: {done.stderr[-300:] or 'it printed no timings'}") from None


class Step:
    def __init__(
        self, bundle: Bundle, peers: Mapping[str, TimedEngine], contexts: Sequence[int], threads: int, repeats: int
    ) -> None:
        self.bundle = bundle
        self.contexts = contexts
        self.prefill = min(64, bundle.manifest.context)
        self.threads = threads
        self.repeats = repeats
        self.decoder = Decoder(bundle, provider="cpu", threads=threads)
        self.hints = open_hint_decoder(bundle, lambda: self.decoder, provider="cpu", threads=threads)
        self.engines = {_TUNED: _own(self.decoder), **peers, _HINTS: _own(self.hints)}

    async def run(self, journal: Journal) -> BenchmarkReport:
        """Each round times everything once, so that a slow spell of the machine falls on all engines."""
        tasks = {}
        for turn in range(1, self.repeats + 1):
            tasks[f"round {turn}, memory and SQS"] = self._beside
            for context in (*self.contexts, 0):
                for name in self.engines:
                    tasks[f"round {turn}, {name}, context {context}"] = partial(self._passes, name, context)
        return self._report(await journal.complete(list(tasks.items())))

    async def _passes(self, engine: str, context: int) -> Record:
        seconds = self.engines[engine](context, ROWS if context else [self.prefill])
        return {"engine": engine, "context": context, "seconds": seconds}

    async def _beside(self) -> Record:
        tokens = self.bundle.manifest.reference.tokens
        logits = self.decoder.run(self.decoder.open(), tokens, len(tokens))
        costs = {scheme: _sqs_seconds(logits, Options.given({"scheme": scheme})) for scheme in _SCHEMES}
        return {"bytes_per_s": _bandwidth(self.threads), "sqs_s": costs}

    def _report(self, records: Sequence[Record]) -> BenchmarkReport:
        beside = [each for each in records if "sqs_s" in each]
        timings = [each for each in records if "engine" in each]

        def medians(engine: str, context: int) -> list[float]:
            seconds = [each["seconds"] for each in where(timings, engine=engine, context=context)]
            return [median(column) for column in zip(*seconds, strict=True)]

        bandwidth = median(each["bytes_per_s"] for each in beside)
        limit_s = _bytes_read(self.bundle) / bandwidth
        step_s = medians(_TUNED, self.contexts[0])[0]
        passes: list[dict[str, Any]] = [
            {
                "engine": engine,
                "context": context,
                "seconds": medians(engine, context),
                "ratio": [a / b for a, b in zip(medians(engine, context), medians(_TUNED, context), strict=True)],
                "prefill_s": medians(engine, 0)[0],
            }
            for context in self.contexts
            for engine in self.engines
        ]
        sqs_s = {scheme: median(each["sqs_s"][scheme] for each in beside) for scheme in _SCHEMES}
        others = {
            f"reading the weights once, at {bandwidth / 1e9:.1f} GB/s": limit_s,
            **{f"{scheme}: softmax, sparsify, quantise, sample, encode": seconds for scheme, seconds in sqs_s.items()},
        }
        series = {f"{row['engine']}, {row['context']}": _by_rows(row["seconds"]) for row in passes}
        panel = plots.Panel("A pass; dashed: the weights read once", "rows", "ms", series, level=1000 * limit_s)
        method = f"Medians of {self.repeats} interleaved runs. In brackets: times as long as {_TUNED}."
        shares = [{"work": name, "ms": f"{1000 * s:.2f}", "share": f"{s / step_s:.1%}"} for name, s in others.items()]
        sections = [
            Section("A pass, in ms", method, list(map(self._pass_row, passes)), {"passes": plots.lines([panel])}),
            Section("Beside a one-row pass", table=shares),
        ]
        manifest = self.bundle.manifest
        facts = {
            "model": f"{manifest.source} in {manifest.precision}",
            "threads": str(self.threads),
            "hints": self.hints.description,
        }
        data = {"passes": passes, "limit_s": limit_s, "sqs_s": sqs_s, "records": records}
        return BenchmarkReport("What a pass costs", facts, sections, data)

    def _pass_row(self, row: Mapping[str, Any]) -> dict[str, str]:
        cells = {
            f"{rows} row{'s' * (rows > 1)}": f"{1000 * seconds:.1f}" + f" ({ratio:.2f}×)" * (row["engine"] != _TUNED)
            for rows, seconds, ratio in zip(ROWS, row["seconds"], row["ratio"], strict=True)
        }
        prefill = {f"prefill of {self.prefill}": f"{1000 * row['prefill_s']:.0f}"}
        return {"engine": row["engine"], "context": str(row["context"]), **cells, **prefill}


def _by_rows(seconds: Sequence[float]) -> dict[float, float]:
    return {rows: 1000 * each for rows, each in zip(ROWS, seconds, strict=True)}


def _bytes_read(bundle: Bundle) -> int:
    """The weights that every pass reads whole, which leaves out the tables that it only looks rows up in."""
    graph = onnx.load(bundle.checked("graph"), load_external_data=False).graph
    whole = {
        name for node in graph.node if node.op_type not in ("Gather", "GroupQueryAttention") for name in node.input
    }
    tensors = (tensor for tensor in graph.initializer if tensor.name in whole)
    return sum(math.prod(t.dims) * onnx.helper.tensor_dtype_to_np_dtype(t.data_type).itemsize for t in tensors)


def _bandwidth(threads: int) -> float:
    """Bytes a second, over an array too large for any cache."""
    memory = np.ones(2**29 // 4, np.float32)
    with ThreadPoolExecutor(threads) as pool:
        return memory.nbytes / timed(lambda: list(pool.map(np.max, np.array_split(memory, threads))))


def _sqs_seconds(logits: Any, options: Options) -> float:
    sparsifier = options.chosen_sparsifier()
    codec = Codec(logits.shape[1], options.resolution)
    sampling = options.sampling({})

    def describe_all() -> None:
        for key, row in enumerate(logits):
            q = distribution(row, sampling)
            lattice, _ = quantise(q, sparsifier.select(q), options.resolution)
            codec.encode(m.Draft(0, (Proposal(lattice.sample(key << 56), lattice),)))

    return timed(describe_all) / len(logits)
