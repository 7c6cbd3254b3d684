"""The requests of one socket, as a state machine: frames go in, frames come out, and the caller passes the time."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import get_args

from cloud_verifier.engine.caches import Scope
from cloud_verifier.engine.request import MAX_UNSENT, Request, read_open
from cloud_verifier.serving.limits import Limits
from cloud_verifier.serving.metrics import Metrics
from cloud_verifier.serving.scheduler import Scheduler
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec, request_id_of, type_of
from sqs_core.wire.errors import Code, ProtocolError, malformed
from sqs_core.wire.info import Info

_log = logging.getLogger(__name__)

_MAX_UNANSWERED = 8  # Opens. They pile up only while the edge sends and does not read.
_UPLINK = get_args(m.Uplink)
_socket_scopes = count(-1, -1)


@dataclass(frozen=True)
class Shared:
    """What all of a verifier's conversations use."""

    info: Info
    limits: Limits
    scheduler: Scheduler
    metrics: Metrics


@dataclass(eq=False)
class _Answer:
    """The replies to one `Open`, until the last of them has been sent."""

    started: float
    request_id: int | None = None
    request: Request | None = None  # None if it was refused.
    unsent: deque[m.Downlink] = field(default_factory=deque)
    admitted_at: float | None = None  # Reset to None once the first token is sent.
    hints_paid_until: float = 0.0  # A leaky bucket: each frame of hints is charged 1/rate seconds.


class Conversation:
    """Requests come one after another, and only the newest can be under way."""

    def __init__(self, shared: Shared, owner: int, may_open: Callable[[], None], now: float) -> None:
        """`may_open` raises if a request must be refused."""
        self.owner = owner
        self.changed = asyncio.Event()  # Set when `next_frame`, `deadline` or `over` may have changed.
        self.used = False  # Whether an Open has come.
        self.active_at = now  # When an Open last came, or a frame last left.
        self._info = shared.info
        self._limits = shared.limits
        self._scheduler = shared.scheduler
        self._metrics = shared.metrics
        self._may_open = may_open
        self._own_scope: Scope | None = None  # Made for the first request that names none.
        self._codec = Codec(shared.info.vocabulary.size)
        self._answers = deque[_Answer]()
        self._closing = False
        self._ignores_frames = False  # After one that broke the protocol.

    @property
    def idle(self) -> bool:
        return not self._answers

    @property
    def over(self) -> bool:
        """Whether the socket should close."""
        return self._closing and self.idle

    @property
    def deadline(self) -> float:
        """When to call `expire`."""
        return self.active_at + (self._limits.idle_socket_s if self.idle else self._limits.idle_s)

    def receive(self, frame: bytes, now: float) -> None:
        """Raises `ConnectionError` if the socket must close at once."""
        self._metrics.uplink_bytes.inc(len(frame))
        if self._ignores_frames or self.over:
            return
        kind = type_of(frame)
        try:
            if kind is m.Open:
                self._open(frame, now)
            elif request := self._live:
                if kind is m.Hints:
                    self._charge_hints(self._answers[-1], now)
                self._scheduler.receive(request, frame, now)
            elif kind not in _UPLINK:
                raise malformed("it is no message that an edge sends")
        except ProtocolError as error:
            self.fail(error, now)

    def fail(self, error: ProtocolError, now: float) -> None:
        """End the newest request with `error`. If that has ended, only a malformed frame is still reported."""
        if request := self._live:
            self._scheduler.end(request, error)
        elif self._answers and not self._answers[-1].request and not self._answers[-1].unsent:
            self._answers[-1].unsent.append(m.Failure.of(error))
        elif error.code == Code.MALFORMED and not self._ignores_frames:
            self._answers.append(_Answer(now, unsent=deque([m.Failure.of(error)])))
        if error.code == Code.MALFORMED:
            self._ignores_frames = True
            self.close_when_idle()
        self.changed.set()

    def next_frame(self, now: float) -> bytes | None:
        if not self._answers or not (answer := self._answers[0]).unsent:
            return None
        message = answer.unsent.popleft()
        frame = (answer.request.codec if answer.request else self._codec).encode(message)
        self._metrics.downlink_bytes.inc(len(frame))
        self.active_at = now
        if isinstance(message, m.Failure):
            self._closing |= message.code == Code.UNAVAILABLE  # A new socket may reach a replica that works.
            self._record(self._answers.popleft(), Code(message.code).name.lower(), now, message.reason)
        elif not isinstance(message, m.Ready | m.Cached):
            if answer.admitted_at is not None:
                self._metrics.first_token_seconds.observe(now - answer.admitted_at)
                answer.admitted_at = None
            if message.finish:
                self._record(self._answers.popleft(), message.finish.name.lower(), now)
        if len(answer.unsent) == MAX_UNSENT - 1:  # It was too far ahead of its reader, and may run again.
            self._scheduler.wake()
        return frame

    def expire(self, now: float) -> None:
        if now < self.deadline:
            return
        self.active_at = now
        if self.idle:
            self.close_when_idle()
        elif (request := self._live) and not request.wants_pass:
            self.fail(ProtocolError(Code.IDLE, f"no round came for {self._limits.idle_s:g} s", retry_after=0.1), now)

    def close_when_idle(self) -> None:
        self._closing = True
        self.changed.set()

    def disconnect(self, now: float, *, park: bool = False) -> None:
        """Drop every unanswered request. `park` keeps the cache of the request under way."""
        if request := self._live:
            self._scheduler.end(request, park=park)
        while self._answers:
            self._record(self._answers.popleft(), "disconnected", now)
        if self._own_scope:
            self._scheduler.forget(self._own_scope)
        self.close_when_idle()

    @property
    def _live(self) -> Request | None:
        request = self._answers[-1].request if self._answers else None
        return request if request and request.active else None

    def _open(self, frame: bytes, now: float) -> None:
        self.used = True
        self.active_at = now
        if len(self._answers) >= _MAX_UNANSWERED:
            raise ConnectionError("the edge does not read its answers")
        if self._live:
            self.fail(ProtocolError(Code.OUT_OF_ORDER, "another Open came, with no Cancel before it"), now)
        self._answers.append(answer := _Answer(now, request_id_of(frame)))
        self._may_open()
        opening = read_open(frame, self._info)
        if opening.scope:
            scope = Scope(self.owner, opening.scope)
        else:
            scope = self._own_scope = self._own_scope or Scope(self.owner, next(_socket_scopes))
        answer.request = self._scheduler.admit(opening, scope, self.changed)
        answer.unsent = answer.request.unsent
        answer.admitted_at = now

    def _charge_hints(self, answer: _Answer, now: float) -> None:
        rate = self._limits.hint_frames_per_s
        answer.hints_paid_until = max(answer.hints_paid_until, now) + 1 / rate
        if answer.hints_paid_until > now + 1:
            raise ProtocolError(Code.TOO_FAST, f"more than {rate} frames of hints a second", retry_after=1)

    def _record(self, answer: _Answer, outcome: str, now: float, cause: str = "") -> None:
        seconds = now - answer.started
        self._metrics.requests.labels(outcome).inc()
        self._metrics.request_seconds.observe(seconds)
        fields: dict[str, object] = {"outcome": outcome, "key": self.owner, "seconds": round(seconds, 3)}
        if answer.request_id is not None:
            fields["request"] = f"{answer.request_id:032x}"
        if request := answer.request:
            opening = request.opening
            fields |= {"mode": request.strategy.mode.name.lower(), "prompt_tokens": opening.prompt_length}
            fields["tokens"] = len(request.tokens) - len(opening.tokens)
        if cause:  # The rest of an error in a grammar quotes the user's schema.
            fields["cause"] = cause.partition(":")[0] if request and request.opening.grammar else cause
        _log.info("request", extra={"fields": fields})
