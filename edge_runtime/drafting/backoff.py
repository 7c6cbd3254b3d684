"""Decides when hints are not worth the power that the draft burns, and says why."""

from edge_runtime.drafting.timing import Timing
from sqs_core.wire.messages import Source, Tokens

NOT_READY = "the answer ended before the draft was ready"

_TRIAL = 8  # Passes with no hit before a draft that is plainly of no use rests.
_LONG_TRIAL = 48  # The same for any other.
_LONGEST_REST = 1024
_COPYING = 4  # A pass in which the cloud's own hints earn this many tokens says nothing of the draft.
# Beside a verifier's draft that earns this many tokens a pass, the edge's rests if it adds under this share to them.
_SERVER_HITS = 0.5
_MIN_SHARE = 0.2
_FULL_YIELD = 0.4  # A verifier that accepts this share of the hints that it runs is short of rows.
_SMOOTHING = 0.1  # The weight of the latest pass in those rates.
_RETRY_PASSES = 400  # About how long it then rests before another trial.
_OUTDONE = "the verifier's own draft leaves this one little to add, so it rests"


class Backoff:
    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._misses = self._agreed = self._judged = 0  # Since the last hit.
        self._left = 0  # Passes of rest,
        self._next = 64  # and of the next rest.
        self._passes = self._hits = 0
        self._cause = ""
        self._stepped = False

    @property
    def resting(self) -> bool:
        return self._left > 0 or self._outdone

    @property
    def _outdone(self) -> bool:
        """It ends once the verifier fills up, when each step that it is spared serves everyone."""
        timing = self._timing
        has_room = timing.row_yield < _FULL_YIELD
        return has_room and timing.server_hits >= _SERVER_HITS and timing.own_hits < _MIN_SHARE * timing.server_hits

    @property
    def reason(self) -> str:
        if self._outdone:
            return _OUTDONE
        if self._passes < _TRIAL or self._hits > self._passes / 8:
            return ""
        if not self._stepped:
            return NOT_READY
        if cause := self._cause or self._diagnose():
            return cause
        if self._timing.round_trip > max(self._timing.target_pass, 2 * self._timing.step):
            return "the draft's hints came too late, as the round trip is longer than a pass"
        return self._too_slow if self._timing.step > self._timing.target_pass / 4 else "the draft added little"

    def record(self, message: Tokens, agreed: bool | None) -> None:
        """Count a pass. `agreed` says whether the draft's first guess at its first token was right, if it had one."""
        hits = message.sources.count(Source.DRAFT)
        timing = self._timing
        server_hits = message.sources.count(Source.SERVER_DRAFT)
        timing.server_hits += _SMOOTHING * (server_hits - timing.server_hits)
        if self._outdone:
            timing.rested += 1
            if timing.rested % _RETRY_PASSES == 0:
                timing.own_hits = timing.server_hits
            return
        if not self.resting:
            timing.own_hits += _SMOOTHING * (hits - timing.own_hits)
            if len(message.sources) - hits - server_hits >= _COPYING:
                return
        self._passes += 1
        self._hits += hits
        if self.resting:
            self._left -= 1
        elif hits:
            self._misses = self._agreed = self._judged = 0
        else:
            self._misses += 1
            self._judged += agreed is not None
            self._agreed += bool(agreed)
            if self._misses >= _TRIAL and ((cause := self._diagnose()) or self._misses >= _LONG_TRIAL):
                self._begin(cause)

    def stepped(self) -> None:
        """A draft that is slower than the target needs no trial: it can never get ahead."""
        self._stepped = True
        if not self.resting and self._timing.step > 1.2 * self._timing.target_pass:
            self._begin(self._too_slow)

    def _begin(self, cause: str) -> None:
        self._cause = cause
        self._left = self._next
        self._next = min(2 * self._next, _LONGEST_REST)
        self._misses = self._agreed = self._judged = 0

    @property
    def _too_slow(self) -> str:
        figures = f"{1000 * self._timing.step:.0f} ms a step, against {1000 * self._timing.target_pass:.0f} a pass"
        return f"the draft is too slow to help: {figures}"

    def _diagnose(self) -> str:
        if self._timing.step > 0.8 * self._timing.target_pass:
            return self._too_slow
        if self._judged >= _TRIAL - 2 and self._agreed <= self._judged / 8:
            return "the draft seldom guesses the target's tokens"
        return ""
