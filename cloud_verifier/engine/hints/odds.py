"""How often each kind of evidence names the next token, learnt for each scope as its tokens come."""

from collections.abc import Sequence

from cloud_verifier.engine.hints.source import Evidence, EvidenceKind

_RATE = 0.015  # A miss takes about this share from a kind's odds,
_SMALL = 0.05  # or less if it was due less than this.
_MIN_ODDS = 0.002
_MAX_ODDS = 200.0


class Odds(dict[EvidenceKind, float]):
    """A token's score is the sum of the odds that name it, so sources that agree add up."""

    def __init__(self, max_bytes: int) -> None:
        """There are too few kinds for the limit to matter."""

    def __missing__(self, kind: EvidenceKind) -> float:
        self[kind] = kind.odds
        return kind.odds

    @property
    def nbytes(self) -> int:
        return 64 * len(self)

    def learn(self, evidence: Sequence[Evidence], token: int) -> None:
        """A step up the likelihood of `token`: each kind gains the credit that it earned, less what it was due."""
        total = 1.0
        score = 0.0
        for kind, weights, weight in evidence:
            total += self[kind]
            if token in weights:
                score += self[kind] * weights[token] / weight
        for kind, weights, weight in evidence:
            old = self[kind]
            earned = old * weights[token] / weight / score if token in weights else 0.0
            due = old / total
            if _MIN_ODDS < (new := old + old * _RATE * (earned - due) / (due + _SMALL)) < _MAX_ODDS:
                self[kind] = new
