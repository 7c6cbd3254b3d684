"""What GET /metrics reports, and each request's line in the log. Neither holds a prompt, an answer or a key."""

import logging
import secrets
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from edge_runtime.endpoint.errors import ErrorReply, logged_cause
from edge_runtime.results import Stats

_log = logging.getLogger(__name__)

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_PROBES = ("/health", "/ready", "/metrics")
_TOTALS = {  # Each with its field of `Stats`.
    "prompt_tokens": ("prompt_tokens", "Tokens in prompts."),
    "cached_tokens": ("cached_tokens", "Tokens in prompts that the verifier did not have to read."),
    "tokens": ("tokens", "Tokens written."),
    "accepted_tokens": ("accepted", "Tokens written that were drafted or hinted."),
    "passes": ("passes", "The target's passes."),
    "reconnects": ("reconnects", "Reconnections to the verifier."),
}
_OF_A_PROMPT = ("prompt_tokens", "cached_tokens")
_GIVEN_ONCE = ("first_token_s", "local_from", "note")  # By the first choice that has one.


@dataclass
class RequestRecord:
    """What is known of one HTTP request."""

    route: str  # The route's pattern, since any number of paths would be too many labels for a metric.
    path: str
    field_names: Mapping[str, str]  # The dialect's own names for options.
    id: str = field(default_factory=lambda: secrets.token_hex(16))  # The verifier's log has it too.
    key: int = 0  # Its number, from 1.
    key_name: str = ""
    status: int = 200
    details: dict[str, object] = field(default_factory=dict)
    stats: list[Stats] = field(default_factory=list)  # Of each choice that has begun.
    n: int = 1  # Choices for each prompt.
    started_at: float = field(default_factory=perf_counter)
    first_token_s: float | None = None

    def totals(self) -> dict[str, Any]:
        """The fields of `Stats` over all choices, for the reply and the log alike. Each prompt counts once."""
        totals = asdict(self.stats[0])
        for index, stats in enumerate(self.stats[1:], 1):
            for name, value in asdict(stats).items():
                if name in _GIVEN_ONCE:
                    totals[name] = value if totals[name] in (None, "") else totals[name]
                elif isinstance(value, int | float) and not (name in _OF_A_PROMPT and index % self.n):
                    totals[name] += value
            for source, count in stats.accepted_from.items():
                totals["accepted_from"][source] = totals["accepted_from"].get(source, 0) + count
        if len(self.stats) > 1:
            seconds = sum(stats.tokens / stats.tokens_per_s for stats in self.stats if stats.tokens_per_s)
            totals["tokens_per_s"] = totals["tokens"] / seconds if seconds else 0.0
        return totals

    def fail(self, error: Exception) -> ErrorReply:
        reply = ErrorReply.of(error, self.field_names)
        self.status = reply.status
        facts = {"path": self.path[:100], "param": reply.param, "code": reply.code, "error": logged_cause(error)}
        self.details |= {name: value for name, value in facts.items() if value}
        return reply

    def hang_up(self) -> None:
        self.status = 499  # nginx's status for a caller that left before its reply was complete.
        self.details.setdefault("error", "the caller hung up")


class Monitor:
    def __init__(self, active: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        Gauge("sqs_edge_active_requests", "Requests under way.", registry=registry).set_function(active)
        self.verifier_up = Gauge("sqs_edge_verifier_up", "1 if the verifier answers, and else 0.", registry=registry)
        self._requests = Counter("sqs_edge_requests", "Requests ended.", ["route", "status"], registry=registry)
        self._totals = {
            name: Counter(f"sqs_edge_{name}", meaning, registry=registry) for name, (_, meaning) in _TOTALS.items()
        }
        by_key = partial(Counter, namespace="sqs_edge_key", registry=registry)
        self._key_requests = by_key("requests", "Requests ended, by key.", ["key", "status"])
        self._key_totals = {name: by_key(name, meaning, ["key"]) for name, (_, meaning) in _TOTALS.items()}
        histogram = partial(Histogram, buckets=_SECONDS, registry=registry)
        self._first_token_seconds = histogram("sqs_edge_first_token_seconds", "Until a request's first token.")
        self._request_seconds = histogram("sqs_edge_request_seconds", "The length of a request that got tokens.")

    def report(self, record: RequestRecord) -> None:
        if record.route in _PROBES and record.status == 200:
            return
        seconds = perf_counter() - record.started_at
        self._requests.labels(record.route, record.status).inc()
        fields = {"request": record.id, "route": record.route, "status": record.status, "key": record.key}
        key = record.key_name or record.key
        if key:
            self._key_requests.labels(key, record.status).inc()
        if record.key_name:
            fields["key_name"] = record.key_name
        fields["seconds"] = round(seconds, 3)
        if record.first_token_s is not None:
            self._first_token_seconds.observe(record.first_token_s)
            self._request_seconds.observe(seconds)
            fields["first_token_s"] = round(record.first_token_s, 3)
        if record.stats:
            totals = record.totals()
            for name, (stat, _) in _TOTALS.items():
                fields[name] = total = totals[stat]
                self._totals[name].inc(total)
                if key:
                    self._key_totals[name].labels(key).inc(total)
        level = logging.INFO if record.status < 500 else logging.ERROR
        _log.log(level, "request", extra={"fields": fields | record.details})
