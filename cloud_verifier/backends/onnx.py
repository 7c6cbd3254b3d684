"""The tuned graph in ONNX Runtime: the fastest backend on a CPU."""

from collections.abc import Sequence

import psutil

from cloud_verifier.backends import Work, identity
from sqs_core.model.bundle import Bundle
from sqs_core.model.decoder import Cache, Decoder
from sqs_core.model.session import runtime
from sqs_core.verify import LogitRows, Rows
from sqs_core.wire.info import Info


class OnnxBackend:
    max_requests = 1
    chunk = 64

    def __init__(self, bundle: Bundle, threads: int | None = None, context: int | None = None) -> None:
        self._decoder = Decoder(bundle, threads=threads, context=context)
        manifest = bundle.manifest
        self.tokenizer_json = bundle.checked("tokenizer").read_text(encoding="utf-8")
        self.info = Info(
            model=manifest.source,
            precision=manifest.precision,
            runtime=runtime(),
            context_length=self._decoder.context,
            target=identity(manifest.revision, manifest.precision, manifest.files["weights"].sha256),
            vocabulary=manifest.vocabulary,
        )

    def free_bytes(self) -> int:
        return int(psutil.virtual_memory().available)

    def cache_bytes(self, length: int) -> int:
        return self._decoder.cache_bytes(length)

    def open(self) -> Cache:
        return self._decoder.open()

    def release(self, cache: Cache) -> None:
        cache.free()

    def run(self, batch: Sequence[Work]) -> list[Rows]:
        rows: list[Rows] = []
        for work in batch:
            work.cache.length = work.start
            logits = self._decoder.run(work.cache, work.tokens[work.start :], work.scored, repeatable=work.repeatable)
            rows.append(LogitRows(logits, work.sampling, work.tokens, work.prompt_length))
        return rows
