"""What GET /metrics reports."""

from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from cloud_verifier.engine.batcher import Batcher
from cloud_verifier.engine.caches import Caches
from sqs_core.prefix import shared_prefix

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("sqs_requests", "Requests ended, by outcome.", ["outcome"], registry=registry)
        self.refusals = Counter("sqs_refusals", "HTTP requests refused, by status.", ["status"], registry=registry)
        frame_bytes = Counter("sqs_frame_bytes", "Bytes of messages.", ["direction"], registry=registry)
        self.uplink_bytes, self.downlink_bytes = frame_bytes.labels("up"), frame_bytes.labels("down")
        self.first_token_seconds = self._histogram("sqs_first_token_seconds", "From Open to the first token.")
        self.request_seconds = self._histogram("sqs_request_seconds", "From connecting to the end of a request.")
        self._pass_seconds = self._histogram("sqs_pass_seconds", "The length of a pass.")
        self.evictions = Counter("sqs_cache_evictions", "Caches taken from requests under way.", registry=registry)
        self._passes = Counter("sqs_passes", "Forward passes.", registry=registry)
        self._rows = Counter("sqs_rows", "Rows run, prefill included.", registry=registry)
        self._tokens = Counter("sqs_tokens", "Tokens committed.", registry=registry)
        self._guessed = Counter("sqs_verified_tokens", "Drafted tokens and hints run.", registry=registry)
        self._accepted = Counter("sqs_accepted_tokens", "Drafted tokens and hints that stood.", registry=registry)

    def watch(self, batcher: Batcher, caches: Caches) -> None:
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "sqs_active_requests": ("Requests under way.", lambda: len(batcher.jobs)),
            "sqs_queued_requests": ("Requests that want a pass.", lambda: sum(job.ready for job in batcher.jobs)),
            "sqs_cache_bytes": ("KV memory of requests under way.", lambda: caches.used - caches.parked_bytes),
            "sqs_cache_kept_bytes": ("KV memory kept for chats' next turns.", lambda: caches.parked_bytes),
            "sqs_cache_budget_bytes": ("The cap on KV memory.", lambda: caches.budget),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(name, meaning, registry=self.registry).set_function(read)

    def count_pass(self, rows: int, seconds: float) -> None:
        self._passes.inc()
        self._rows.inc(rows)
        self._pass_seconds.observe(seconds)

    def count_tokens(self, guessed: Sequence[int], committed: Sequence[int]) -> None:
        self._tokens.inc(len(committed))
        self._guessed.inc(len(guessed))
        self._accepted.inc(shared_prefix(guessed, committed))

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, buckets=_SECONDS, registry=self.registry)
