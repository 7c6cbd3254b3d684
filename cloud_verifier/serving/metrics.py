"""What GET /metrics reports."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from cloud_verifier.engine.engine import Engine
from sqs_core.wire.messages import Source

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

_Readings = dict[str, tuple[str, Callable[[Engine], int]]]
_COUNTERS: _Readings = {
    "sqs_passes": ("Forward passes.", lambda e: e.totals.passes),
    "sqs_rows": ("Rows run, prefill included.", lambda e: e.totals.rows),
    "sqs_tokens": ("Tokens committed.", lambda e: e.totals.tokens),
    "sqs_verified_tokens": ("Drafted tokens and hints run.", lambda e: e.totals.guessed),
    "sqs_accepted_tokens": ("Drafted tokens and hints accepted.", lambda e: e.totals.accepted),
    "sqs_draft_rows": ("Rows run by the verifier's draft.", lambda e: e.steps.totals.rows if e.steps else 0),
    "sqs_draft_failures": ("Requests that lost that draft.", lambda e: e.steps.totals.failures if e.steps else 0),
    "sqs_cache_evictions": ("Caches taken from requests under way.", lambda e: e.totals.evictions),
}
_GAUGES: _Readings = {
    "sqs_active_requests": ("Requests under way.", lambda e: len(e.requests)),
    "sqs_queued_requests": ("Requests that want a pass.", lambda e: sum(request.ready for request in e.requests)),
    "sqs_cache_bytes": ("KV memory of requests under way.", lambda e: e.caches.used - e.caches.parked_bytes),
    "sqs_cache_kept_bytes": ("KV memory kept for chats' next turns.", lambda e: e.caches.parked_bytes),
    "sqs_cache_budget_bytes": ("The cap on KV memory.", lambda e: e.caches.budget),
}


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("sqs_requests", "Requests ended, by outcome.", ["outcome"], registry=registry)
        self.refusals = Counter("sqs_refusals", "HTTP requests refused, by status.", ["status"], registry=registry)
        frame_bytes = Counter("sqs_frame_bytes", "Bytes of messages.", ["direction"], registry=registry)
        self.uplink_bytes = frame_bytes.labels("up")
        self.downlink_bytes = frame_bytes.labels("down")
        self.first_token_seconds = self._histogram("sqs_first_token_seconds", "From Open to the first token.")
        self.request_seconds = self._histogram("sqs_request_seconds", "From the start of a request to its end.")
        self.pass_seconds = self._histogram("sqs_pass_seconds", "The length of a pass.")
        self.step_seconds = self._histogram("sqs_draft_step_seconds", "The length of a step of the verifier's draft.")
        self.host_seconds = Counter("sqs_host_seconds", "Time that the models waited for the host.", registry=registry)
        self.idle_sockets = Gauge("sqs_idle_sockets", "Sockets kept open between requests.", registry=registry)
        self._engines: Sequence[Engine] = ()
        registry.register(self)

    def watch(self, engines: Sequence[Engine]) -> None:
        self._engines = engines

    def collect(self) -> Iterator[Metric]:
        """The engine keeps its own counts, which are summed over the ranks when they are asked for."""
        for family, readings in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, (meaning, read) in readings.items():
                yield family(name, meaning, sum(map(read, self._engines)))
        earned = CounterMetricFamily("sqs_accepted_hints", "Hints accepted, by source.", labels=["source"])
        for source in Source:
            earned.add_metric([source.name.lower()], sum(engine.totals.earned[source] for engine in self._engines))
        yield earned

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, buckets=_SECONDS, registry=self.registry)
