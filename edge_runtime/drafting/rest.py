"""Decides when hints are not worth the power that the draft burns, and says why."""

from edge_runtime.drafting.timing import Timing

_TRIAL = 8  # Passes with no hit before a draft that is plainly of no use rests.
_LONG_TRIAL = 48  # The same for any other.
_LONGEST_REST = 1024


class Rest:
    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._dry = self._agreed = self._judged = 0  # Since the last hit.
        self._left, self._next = 0, 64  # Passes of rest.
        self._passes = self._hits = 0
        self._cause, self._stepped = "", False

    @property
    def resting(self) -> bool:
        return self._left > 0

    @property
    def reason(self) -> str:
        if self._passes < _TRIAL or self._hits > self._passes / 8:
            return ""
        if not self._stepped:
            return "the answer ended before the draft was ready"
        return self._cause or self._diagnose() or "hints came too late to be used, as the round trip spans many passes"

    def record(self, hits: int, agreed: bool | None) -> None:
        """Count a pass. `agreed` says whether the draft's first guess at its first token was right, if it had one."""
        self._passes, self._hits = self._passes + 1, self._hits + hits
        if self.resting:
            self._left -= 1
        elif hits:
            self._dry = self._agreed = self._judged = 0
        else:
            self._dry += 1
            self._judged, self._agreed = self._judged + (agreed is not None), self._agreed + bool(agreed)
            if self._dry >= _TRIAL and ((cause := self._diagnose()) or self._dry >= _LONG_TRIAL):
                self._begin(cause)

    def stepped(self) -> None:
        """A draft that is slower than the target needs no trial: it can never get ahead."""
        self._stepped = True
        if not self.resting and self._timing.step > 1.2 * self._timing.target_pass:
            self._begin(self._diagnose())

    def _begin(self, cause: str) -> None:
        self._cause, self._left, self._next = cause, self._next, min(2 * self._next, _LONGEST_REST)
        self._dry = self._agreed = self._judged = 0

    def _diagnose(self) -> str:
        step, target_pass = self._timing.step, self._timing.target_pass
        if step > 0.8 * target_pass:
            return (
                f"the draft is too slow to help: {1000 * step:.0f} ms a step, against {1000 * target_pass:.0f} a pass"
            )
        if self._judged >= _TRIAL - 2 and self._agreed <= self._judged / 8:
            return "the draft seldom guesses the target's tokens"
        return ""
