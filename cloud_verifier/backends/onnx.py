"""The tuned graph in ONNX Runtime: the fastest backend on a CPU."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cloud_verifier.backends import Backend, BackendOptions, Rows, identity
from cloud_verifier.backends.samplers.reference import LogitDraws
from sqs_core.errors import InputError
from sqs_core.model.bundle import Bundle, is_bundle
from sqs_core.model.cache import Cache
from sqs_core.model.decoder import Decoder, Feed
from sqs_core.model.memory import check_fits, free_memory
from sqs_core.model.providers import HALF_PRECISIONS, choose, runtime
from sqs_core.model.store import obtain
from sqs_core.wire.info import Info
from sqs_core.wire.messages import MAX_ROUND

_SLOTS = 8
_CUDA_CACHE_BYTES = 2**31  # ONNX Runtime does not say what a GPU has free.


def load(options: BackendOptions) -> "OnnxBackend":
    """A bundle is served as it is. fp32 holds the values of any other model."""
    precision = options.precision or (None if is_bundle(Path(options.model).expanduser()) else "fp32")
    if precision == "bf16":
        raise InputError("the onnx backend has no bf16: use --backend torch")
    if (options.device or "").lower().startswith("cuda") and precision not in (None, *HALF_PRECISIONS):
        raise InputError(f"the onnx backend has no {precision} on CUDA: pass --precision fp16, or use --backend torch")
    bundle = obtain(options.model, precision, traced=options.backend == "onnx")
    return OnnxBackend(bundle, options.device, options.threads, options.context, options.max_batch)


class OnnxBackend(Backend):
    def __init__(
        self,
        bundle: Bundle,
        device: str | None = None,
        threads: int | None = None,
        context: int | None = None,
        max_batch: int | None = None,
    ) -> None:
        manifest = bundle.manifest
        provider = choose(device or "auto", manifest).short_name
        if provider == "cpu":
            check_fits(manifest.source, bundle.size, manifest.precision)
        slots = max_batch or (_SLOTS if provider == "cpu" else 1)
        self._decoder = Decoder(
            bundle, provider=device or "auto", threads=threads, context=context, trees=True, slots=slots
        )
        self.max_requests = self._decoder.slots
        self.chunk = 64 if provider == "cpu" else 512
        self.max_rows = self.chunk + self.max_requests * (MAX_ROUND + 1)
        self.tokenizer_json = bundle.checked("tokenizer").read_text(encoding="utf-8")
        self.info = Info(
            model=manifest.source,
            precision=manifest.precision,
            runtime=f"{runtime()} on {provider}",
            context_length=self._decoder.context,
            target=identity(manifest.revision, manifest.precision, manifest.files["weights"].sha256),
            vocabulary=manifest.vocabulary,
            sampling=manifest.sampling,
        )

    def reserve(self, cap: int = 0) -> int:
        return cap or (_CUDA_CACHE_BYTES if self._decoder.provider.short_name == "cuda" else free_memory() // 2)

    def cache_bytes(self, length: int) -> int:
        return self._decoder.cache_bytes(length)

    def open(self, rank: int = 0) -> Cache:
        return self._decoder.open()

    def release(self, cache: Cache) -> None:
        cache.free()

    def takes_trees(self, requests: int, repeatable: bool) -> bool:
        """A CPU has rows to spare only for a lone request. A tree's rows round differently from a chain's."""
        return self._decoder.trees and requests == 1 and not repeatable

    def run(self, batch: Sequence[Rows]) -> list[LogitDraws]:
        feeds = []
        for rows in batch:
            rows.cache.length = rows.start
            visible = None if rows.is_chain else _visible(rows)
            feeds.append(Feed(rows.cache, rows.tokens, rows.scored, rows.repeatable, visible))
        results = self._decoder.run_packed(feeds)
        return [LogitDraws(logits, rows) for rows, logits in zip(batch, results, strict=True)]

    def keep(self, rows: Rows, path: Sequence[int]) -> None:
        if not rows.is_chain:
            rows.cache.keep(rows.root, [rows.root + row for row in path])


def _visible(rows: Rows) -> NDArray[np.bool_]:
    """[rows, cache entries]. Each row sees itself, the text, and the guesses on its path."""
    visible = np.tri(len(rows.tokens), rows.end, rows.start, dtype=np.bool_)
    tree = visible[rows.root - rows.start :, rows.root :]
    for row in range(1, rows.scored):
        tree[row, :row] = tree[rows.parents[row], :row]
    return visible
