"""The target's decisions: which drafted tokens are accepted, and which token follows them."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from sqs_core.method import noise
from sqs_core.method.lattice import Lattice, Proposal
from sqs_core.method.noise import Purpose
from sqs_core.method.sampling import Floats, Ids


class Draws(Protocol):
    """The target's samples for one request's scored rows. Reading a row whose logits are not finite is a ModelError."""

    def token(self, row: int) -> int:
        """The `noise.draw` under the row's key: from p, or from the `residual` if the row judges a proposal."""

    def probability(self, row: int) -> float:
        """p at the token of the row's proposal."""

    def logprob(self, row: int, token: int) -> float:
        """As in `top`, of the row's draw or of its proposal's token. The row must have asked for a `top`."""

    def top(self, row: int) -> tuple[Ids, Floats]:
        """The likeliest tokens, first the best, and their log-probabilities before any setting or mask applies.

        A backend that does not know them gives two empty arrays.
        """


def resample_keys(proposals: Sequence[Proposal], seed: int, prefix_hash: int) -> list[int]:
    """The key of each proposal's correction, and then of the extra token. `prefix_hash` is of the text so far."""
    keys = [noise.round_key(seed, Purpose.RESAMPLE, prefix_hash)]
    for proposal in proposals:
        prefix_hash = noise.text_hash([proposal.token], prefix_hash)
        keys.append(noise.round_key(seed, Purpose.RESAMPLE, prefix_hash))
    return keys


def verify_round(draws: Draws, scored: int, proposals: Sequence[Proposal], seed: int, prefix_hash: int) -> list[int]:
    """Return the accepted tokens, then the correction or the extra token.

    Row i judges proposal i. With no scored row beyond the last proposal there is no extra token.
    """
    tokens: list[int] = []
    for row, proposal in enumerate(proposals):
        u = noise.uniform(noise.round_key(seed, Purpose.ACCEPT, prefix_hash))
        if u * proposal.lattice.probability(proposal.token) >= draws.probability(row):
            break
        tokens.append(proposal.token)
        prefix_hash = noise.text_hash([proposal.token], prefix_hash)
    if len(tokens) < scored:
        tokens.append(draws.token(len(tokens)))
    return tokens


def follow_hints(draws: Draws, hints: Sequence[int], parents: Sequence[int]) -> tuple[list[int], list[int]]:
    """Walk down from row 0 while the target draws a token that was hinted. Return the rows passed, and their draws.

    Row i was fed `hints[i - 1]`, after row `parents[i]`.
    """
    path = [0]
    tokens = [draws.token(0)]
    for row, hint in enumerate(hints, 1):
        if parents[row] == path[-1] and hint == tokens[-1]:
            path.append(row)
            tokens.append(draws.token(row))
    return path, tokens


def residual(p: Floats, q_hat: Lattice) -> Floats:
    """max(p − q̂, 0), unnormalised. Rounding alone can leave it empty after a rejection, and then p is used."""
    rest = p.copy()
    ids = list(q_hat.ids)
    rest[ids] = np.maximum(rest[ids] - np.array(q_hat.counts) / q_hat.resolution, 0)
    return rest if rest.any() else p
