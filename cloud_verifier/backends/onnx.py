"""The tuned graph in ONNX Runtime: the fastest backend on a CPU."""

from collections.abc import Sequence
from functools import partial

from cloud_verifier.backends import Work, identity
from cloud_verifier.backends.memory import free_memory
from sqs_core.model.bundle import Bundle
from sqs_core.model.cache import Cache
from sqs_core.model.decoder import Decoder, Feed
from sqs_core.model.providers import runtime
from sqs_core.verify import LogitRows, Rows
from sqs_core.wire.info import Info

_SLOTS = 8
_CUDA_CACHE_BYTES = 2**31  # ONNX Runtime does not say what a GPU has free.


class OnnxBackend:
    available = True

    def __init__(
        self,
        bundle: Bundle,
        *,
        device: str | None = None,
        threads: int | None = None,
        context: int | None = None,
        max_batch: int | None = None,
    ) -> None:
        load = partial(Decoder, bundle, provider=device or "auto", threads=threads, context=context)
        manifest = bundle.manifest
        # Idle slots cost time, so a lone request has a graph of its own. The two cannot share their packed weights.
        self._lone = self._packed = load()
        provider = self._lone.provider.short_name
        roomy = provider == "cpu" and free_memory() > 2 * bundle.size
        if (slots := max_batch or (_SLOTS if roomy else 1)) > 1 and manifest.layout == "tuned":
            self._packed = load(slots=slots)
        self.max_requests, self.chunk = self._packed.slots, 64 if provider == "cpu" else 512
        self.tokenizer_json = bundle.checked("tokenizer").read_text(encoding="utf-8")
        self.info = Info(
            model=manifest.source,
            precision=manifest.precision,
            runtime=f"{runtime()} on {provider}",
            context_length=self._lone.context,
            target=identity(manifest.revision, manifest.precision, manifest.files["weights"].sha256),
            vocabulary=manifest.vocabulary,
        )

    def cache_budget(self) -> int:
        return _CUDA_CACHE_BYTES if self._lone.provider.short_name == "cuda" else free_memory() // 2

    def cache_bytes(self, length: int) -> int:
        return self._lone.cache_bytes(length)

    def open(self) -> Cache:
        return self._lone.open()

    def release(self, cache: Cache) -> None:
        cache.free()

    def run(self, batch: Sequence[Work]) -> list[Rows]:
        for work in batch:
            work.cache.length = work.start
        feeds = [Feed(work.cache, work.tokens[work.start :], work.scored, work.repeatable) for work in batch]
        results = (self._packed if len(feeds) > 1 else self._lone).run_packed(feeds)
        return [
            LogitRows(logits, work.sampling, work.tokens, work.prompt_length)
            for work, logits in zip(batch, results, strict=True)
        ]
