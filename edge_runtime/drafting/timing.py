"""What drafting, the link and the target cost, as far as the edge knows."""

from collections import deque
from dataclasses import dataclass
from statistics import median, median_low

FRAME_OVERHEAD = 58  # Bytes of WebSocket, TCP and IP headers on each uplink frame.
DRAFT_ROW = 0.14  # What each further row adds to a step on a CPU, as a share of the step.
_ROW_MEMORY = 0.97  # For each pass.
_PRIOR_ROWS = 2.0
_JITTER_S = 0.04  # A delay below this says nothing of the uplink's rate.


@dataclass
class Timing:
    """Seconds, kept current by the caller. The defaults stand in when no clock may be consulted."""

    step: float = 0.016  # Of the draft.
    round_trip: float = 0.03
    byte: float = 0.0  # Of the uplink.
    target_pass: float = 0.14
    row: float = 0.018  # Added to a pass.
    # Tokens a pass that each end's draft earns. They outlast a request, so that each need not learn them again.
    own_hits: float = 1.0
    server_hits: float = 0.0
    rested: int = 0  # Passes that this draft has left to the verifier's.

    def __post_init__(self) -> None:
        self._samples = deque[tuple[float, float, int]](maxlen=5)
        self._taken = self._accepted = 0.0

    @property
    def row_yield(self) -> float:
        """The share of hints that recent passes accepted. It is high where rows are dear, as only likely ones run."""
        return self._accepted / (self._taken + _PRIOR_ROWS)

    def record_rows(self, taken: int, accepted: int) -> None:
        self._taken = _ROW_MEMORY * self._taken + taken
        self._accepted = _ROW_MEMORY * self._accepted + accepted

    def record_path(self, ping: float, answer: float, size: int) -> None:
        """A ping took one round trip. An `Open` of `size` bytes took one too, and its own time on the uplink."""
        self._samples.append((ping, answer, size))
        self.round_trip = median(ping for ping, _, _ in self._samples)
        delays = [(answer - self.round_trip, size) for _, answer, size in self._samples]
        self.byte = median_low(delay / size if delay > _JITTER_S else 0.0 for delay, size in delays)


class Stopwatch:
    """Times draft steps from the moments that the caller passes in: a `step`, and the `poll` after it."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._started: float | None = None
        self._steps = 1.0

    def start(self, now: float, backlog: int) -> None:
        """A draft that is too slow is always behind, so a step that runs `backlog` rows to catch up counts too."""
        self._started = now
        self._steps = 1 + DRAFT_ROW * max(0, backlog - 1)

    def stop(self, now: float) -> bool:
        """Return whether a step was timed."""
        if self._started is None:
            return False
        seconds = (now - self._started) / self._steps
        self._started = None
        self._timing.step += 0.3 * (seconds - self._timing.step)
        self._timing.step = min(self._timing.step, 2 * seconds)  # One quick step shows that a stall is over.
        return True
