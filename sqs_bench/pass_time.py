"""How fast a replayed target is."""

from dataclasses import dataclass

USUAL_PASS_MS = 25
ROWS_IN_A_PASS = 200  # By default, this many rows cost as much as the pass itself.


@dataclass(frozen=True)
class PassTime:
    pass_ms: float
    row_ms: float
    cache_us: float = 0  # For each cached token of the pass's requests.
    history: int = 0  # Tokens that each request is taken to have cached before its text.

    def seconds(self, rows: int, requests: int, cached: int) -> float:
        return (self.pass_ms + self.row_ms * rows + self.cache_us / 1000 * (cached + self.history * requests)) / 1000

    def __str__(self) -> str:
        cache = f", with {self.cache_us:g} µs a cached token" * bool(self.cache_us)
        history = f" and {self.history} of those before each text" * bool(self.history)
        return f"{self.pass_ms:g} ms a pass and {self.row_ms:g} ms a row{cache}{history}"
