"""Spaces frames of hints so that the uplink never holds more than it drains."""

from collections import deque

from edge_runtime.drafting.timing import FRAME_OVERHEAD, Timing
from sqs_core.wire.messages import MAX_HELD_MS, Tokens

_LEAST_GAP = 0.005  # Each frame costs the verifier a little time too.
_MAX_UNANSWERED = 200  # The verifier counts frames modulo 256.
_JITTER = 0.03  # A delay below this is not taken for a queue.


class Pace:
    def __init__(self, timing: Timing) -> None:
        self.free_at = 0.0
        self._timing = timing
        self._unanswered: deque[float] = deque()  # When each frame left.
        self._answered = 0
        self._caution = 0.0  # Added to each gap while a queue is seen.

    @property
    def blocked(self) -> bool:
        return len(self._unanswered) >= _MAX_UNANSWERED

    def sent(self, size: int, now: float) -> None:
        self._unanswered.append(now)
        self.free_at = now + max(_LEAST_GAP, 1.1 * (size + FRAME_OVERHEAD) * self._timing.byte) + self._caution

    def answered(self, message: Tokens, now: float) -> None:
        """Each `Tokens` says which frame came last and how long ago, which shows how long that frame queued."""
        count = min((message.frames - self._answered) % 256, len(self._unanswered))
        self._answered += count
        left_at = [self._unanswered.popleft() for _ in range(count)]
        queued = now - self._unanswered[0] if self._unanswered else 0.0
        if left_at and message.held_ms < MAX_HELD_MS:
            queued = max(queued, now - left_at[-1] - message.held_ms / 1000)
        queued -= 1.2 * self._timing.round_trip + _JITTER
        self._caution = min(1.0, self._caution + queued / 4) if queued > 0 else self._caution * 0.7
