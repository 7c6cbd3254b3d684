"""What one pass of a model costs, beside the limit that memory bandwidth sets and beside other engines."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import onnx

from edge_runtime.options import Options
from sqs_bench.experiments.engines import TimedEngine, timed
from sqs_bench.journal import Journal, Record
from sqs_bench.report import BenchmarkReport, Section, plots
from sqs_core.method.lattice import Proposal, quantise
from sqs_core.method.sampling import distribution
from sqs_core.model.bundle import Bundle
from sqs_core.model.decoder import Decoder
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec

ROWS = (1, 2, 4, 8)
TUNED = "sqs-sd"
HINTS = "sqs-sd, hints"
_SCHEMES = ("c-sqs", "k-sqs", "qs")


@dataclass(frozen=True)
class Step:
    bundle: Bundle
    decoder: Decoder
    engines: Mapping[str, TimedEngine]  # The tuned graph first.
    contexts: Sequence[int]
    prefill: int
    threads: int
    repeats: int
    hint_description: str

    async def run(self, journal: Journal) -> BenchmarkReport:
        """Each round times everything once, so that a slow spell of the machine falls on all engines."""
        tasks = {}
        for turn in range(1, self.repeats + 1):
            tasks[f"round {turn}, memory and SQS"] = self._beside
            for context in (*self.contexts, 0):
                for name in self.engines:
                    tasks[f"round {turn}, {name}, context {context}"] = partial(self._passes, name, context)
        await journal.complete(list(tasks.items()))
        return self._report([journal[name] for name in tasks])

    async def _passes(self, engine: str, context: int) -> Record:
        seconds = self.engines[engine].passes(context, ROWS if context else [self.prefill])
        return {"engine": engine, "context": context, "seconds": seconds}

    async def _beside(self) -> Record:
        tokens = self.bundle.manifest.reference.tokens
        logits = self.decoder.run(self.decoder.open(), tokens, len(tokens))
        costs = {scheme: _sqs_seconds(logits, Options.given({"scheme": scheme})) for scheme in _SCHEMES}
        return {"bytes_per_s": _bandwidth(self.threads), "sqs_s": costs}

    def _report(self, records: Sequence[Record]) -> BenchmarkReport:
        def medians(engine: str, context: int) -> list[float]:
            own = [
                each["seconds"] for each in records if (each.get("engine"), each.get("context")) == (engine, context)
            ]
            return [median(column) for column in zip(*own, strict=True)]

        beside = [each for each in records if "sqs_s" in each]
        bandwidth = median(each["bytes_per_s"] for each in beside)
        limit_s = _bytes_read(self.bundle) / bandwidth
        step_s = medians(TUNED, self.contexts[0])[0]
        passes: list[dict[str, Any]] = [
            {
                "engine": engine,
                "context": context,
                "seconds": medians(engine, context),
                "ratio": [a / b for a, b in zip(medians(engine, context), medians(TUNED, context), strict=True)],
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
        sections = [
            Section(
                "A pass, in ms",
                f"Medians of {self.repeats} interleaved runs. In brackets: times as long as {TUNED}.",
                [self._pass_row(row) for row in passes],
                {"passes": plots.lines([panel])},
            ),
            Section(
                "Beside a one-row pass",
                table=[
                    {"work": name, "ms": f"{1000 * s:.2f}", "share": f"{s / step_s:.1%}"} for name, s in others.items()
                ],
            ),
        ]
        manifest = self.bundle.manifest
        facts = {
            "model": f"{manifest.source} in {manifest.precision}",
            "threads": str(self.threads),
            "hints": self.hint_description,
        }
        data = {"passes": passes, "limit_s": limit_s, "sqs_s": sqs_s, "records": records}
        return BenchmarkReport("What a pass costs", facts, sections, data)

    def _pass_row(self, row: Mapping[str, Any]) -> dict[str, str]:
        cells = {
            f"{rows} row{'s' * (rows > 1)}": f"{1000 * seconds:.1f}" + f" ({ratio:.2f}×)" * (row["engine"] != TUNED)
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
