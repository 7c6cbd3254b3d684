"""The target's decisions: which drafted tokens stand, and which token follows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sqs_core import noise
from sqs_core.lattice import Lattice, Proposal
from sqs_core.noise import Purpose
from sqs_core.sampling import Floats, Ids, Sampling, distribution, penalise


class Rows(Protocol):
    """The target's distributions p at consecutive positions, wherever the backend keeps them."""

    def __len__(self) -> int: ...

    def probability(self, row: int, token: int) -> float: ...

    def draw(self, row: int, key: int, minus: Lattice | None = None) -> int:
        """Draw as `noise.draw` does: from p, or from max(p − minus, 0) if that has any mass."""


def verify_round(rows: Rows, proposals: Sequence[Proposal], seed: int, text: int) -> list[int]:
    """Return the accepted tokens, then the correction or the extra token. `text` hashes all before the round.

    Row i is p at proposal i. With no row beyond the last proposal there is no extra token.
    """
    tokens: list[int] = []
    for row, proposal in enumerate(proposals[: len(rows)]):
        token, q_hat = proposal.token, proposal.lattice
        u = noise.uniform(noise.round_key(seed, Purpose.ACCEPT, text))
        if u * q_hat.probability(token) >= rows.probability(row, token):
            return [*tokens, rows.draw(row, noise.round_key(seed, Purpose.RESAMPLE, text), minus=q_hat)]
        tokens.append(token)
        text = noise.text_hash([token], text)
    if len(rows) > len(tokens):
        tokens.append(rows.draw(len(tokens), noise.round_key(seed, Purpose.RESAMPLE, text)))
    return tokens


def follow_hints(rows: Rows, hints: Sequence[int], seed: int, position: int) -> list[int]:
    """Return the target's own choices from `position` on, for as long as the hints fed it the same tokens."""
    tokens: list[int] = []
    for row in range(len(rows)):
        tokens.append(rows.draw(row, noise.position_key(seed, position + row)))
        if row == len(hints) or tokens[row] != hints[row]:
            break
    return tokens


class LogitRows:
    """The reference `Rows`: logits in numpy, turned into float64 distributions only as far as they are read."""

    def __init__(self, logits: Floats, sampling: Sampling, tokens: Sequence[int], prompt_length: int) -> None:
        """The last row of `logits` follows the last of `tokens`."""
        self._logits, self._sampling, self._tokens, self._prompt_length = logits, sampling, tokens, prompt_length
        self._latest: tuple[int, Floats] | None = None

    def __len__(self) -> int:
        return len(self._logits)

    def probability(self, row: int, token: int) -> float:
        return float(self.distribution(row)[token])

    def draw(self, row: int, key: int, minus: Lattice | None = None) -> int:
        p = self.distribution(row)
        return noise.draw(p if minus is None else residual(p, minus), key)

    def distribution(self, row: int) -> Floats:
        if self._latest is None or self._latest[0] != row:
            history = self._tokens[: len(self._tokens) - len(self) + row + 1] if self._sampling.uses_history else ()
            logits = penalise(self._logits[row].astype(np.float64), self._sampling, history, self._prompt_length)
            self._latest = row, distribution(logits, self._sampling)
        return self._latest[1]


@dataclass(frozen=True)
class Top:
    """The largest logits of one row, by rising id. None that is left out is larger than any that is here."""

    ids: Ids
    logits: Floats

    @classmethod
    def of(cls, ids: Sequence[int], logits: Sequence[float], vocabulary: int) -> "Top":
        every = np.array(ids, np.intp)
        order = np.argsort(every)[: np.count_nonzero(every < vocabulary)]
        return cls(every[order], np.array(logits, np.float64)[order])

    def settles(self, top_k: int) -> bool:
        """Whether all that top-k keeps is here. It keeps every tie with the k-th, so a smaller logit must follow."""
        ranked = np.sort(self.logits)
        return len(ranked) > top_k and not (ranked[0] == ranked[-top_k] > -np.inf)


class TopRows:
    """`Rows` for an engine that gives only the largest logits. They equal `LogitRows` if each settles top-k."""

    def __init__(self, tops: Sequence[Top], sampling: Sampling) -> None:
        self._tops, self._sampling = tops, sampling

    def __len__(self) -> int:
        return len(self._tops)

    def probability(self, row: int, token: int) -> float:
        top = self._tops[row]
        return float(distribution(top.logits, self._sampling)[top.ids == token].sum())

    def draw(self, row: int, key: int, minus: Lattice | None = None) -> int:
        top = self._tops[row]
        p = distribution(top.logits, self._sampling)
        rest = p
        if minus is not None:
            rest = np.maximum(p - (top.ids[:, None] == minus.ids) @ np.array(minus.counts) / minus.resolution, 0)
        return noise.draw(rest if rest.any() else p, key, top.ids)


def residual(p: Floats, q_hat: Lattice) -> Floats:
    """max(p − q̂, 0), unnormalised. Rounding alone can leave it empty after a rejection, and then p stands in."""
    rest, ids = p.copy(), list(q_hat.ids)
    rest[ids] = np.maximum(rest[ids] - np.array(q_hat.counts) / q_hat.resolution, 0)
    return rest if rest.any() else p
