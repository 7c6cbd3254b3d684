"""When a frame of hints should leave, and how large it may be.

A frame's headers cost as much as twenty hints, and the cloud reads hints only as a pass begins. So one frame leaves for
each pass, as late as it can and still be in time.
"""

import math
from collections import deque

from edge_runtime.drafting.timing import FRAME_OVERHEAD, Timing
from sqs_core.wire.messages import MAX_HELD_MS, Tokens

_BITS_PER_TOKEN = 530  # What hints may cost on the wire, headers included, for each token that comes.
_MAX_SAVED_BITS = 6000
_HEADER_BITS = 8 * (FRAME_OVERHEAD + 3)
_MIN_BITS = 100  # Of hints, to be worth a frame.
_MARGIN_S = 0.002
_MAX_UNANSWERED = 200  # The verifier counts frames modulo 256.
_JITTER_S = 0.03  # A delay below this is not taken for a queue.


class FrameSchedule:
    def __init__(self, timing: Timing, now: float) -> None:
        self._timing = timing
        self._heard_at = now  # When the latest pass's tokens came.
        self._period = 0.0  # Of passes,
        self._spread = 0.0  # and its mean deviation.
        self._sent_at = -math.inf
        self._free_at = 0.0  # When the uplink will have drained.
        self._saved_bits = 2.0 * _BITS_PER_TOKEN + _HEADER_BITS
        self._unanswered: deque[float] = deque()  # When each frame left.
        self._answered = 0
        self._caution = 0.0  # Added to each gap while a queue is seen.

    @property
    def room(self) -> float:
        """The bits of hints that the next frame may have. On a thin uplink they take about as long as its headers."""
        bits = self._saved_bits - _HEADER_BITS
        if bits < _MIN_BITS or len(self._unanswered) >= _MAX_UNANSWERED:
            return 0
        return min(bits, _HEADER_BITS) if self._timing.byte * FRAME_OVERHEAD > self._timing.step else bits

    def passes_ahead(self, now: float) -> int:
        """How many more passes will end before the first one that a frame sent `now` can serve."""
        margin = self._timing.round_trip + _MARGIN_S + self._spread
        return math.ceil((now + margin - self._heard_at) / (self._period or self._timing.target_pass))

    def send_at(self, drafting: bool) -> float:
        """While `drafting`, wait for the last step that can end in time for the next pass."""
        period = self._period or self._timing.target_pass
        earliest = max(self._sent_at + period / 2, self._free_at, self._heard_at - period)
        if not drafting:
            return earliest
        due = self._heard_at + self.passes_ahead(earliest) * period - self._timing.round_trip - _MARGIN_S - self._spread
        return max(due - self._timing.step, self._free_at)

    def sent(self, bits: int, now: float) -> None:
        self._unanswered.append(now)
        self._sent_at = now
        self._saved_bits -= bits + _HEADER_BITS
        self._free_at = now + 1.1 * (bits + _HEADER_BITS) / 8 * self._timing.byte + self._caution

    def answered(self, message: Tokens, now: float) -> None:
        """Each `Tokens` says which frame came last and how long ago, which shows how long that frame queued."""
        self._saved_bits = min(self._saved_bits + _BITS_PER_TOKEN * len(message.tokens), _MAX_SAVED_BITS)
        if self._period:
            error = min(now - self._heard_at - self._period, self._period)  # One stall says little of the next pass.
            self._period += error / 4
            self._spread += (min(abs(error), self._period / 2) - self._spread) / 4
        else:
            self._period = self._timing.target_pass  # The first pass read the prompt too.
        self._heard_at = now
        count = min((message.frames - self._answered) % 256, len(self._unanswered))
        self._answered += count
        left_at = [self._unanswered.popleft() for _ in range(count)]
        queued = now - self._unanswered[0] - self._period if self._unanswered else 0.0
        if left_at and message.held_ms < MAX_HELD_MS:
            queued = max(queued, now - left_at[-1] - message.held_ms / 1000)
        queued -= 1.2 * self._timing.round_trip + _JITTER_S
        self._caution = min(1.0, self._caution + queued / 4) if queued > 0 else self._caution * 0.7
