"""How fast a replayed target is."""

from dataclasses import dataclass

USUAL_PASS_MS = 25
ROWS_IN_A_PASS = 200  # By default, this many rows cost as much as the pass itself.


@dataclass(frozen=True)
class PassTime:
    """A pass of n rows lasts `pass_ms` + `row_ms`·n."""

    pass_ms: float
    row_ms: float

    def __str__(self) -> str:
        return f"{self.pass_ms:g} ms a pass and {self.row_ms:g} ms a row"
