"""A proposal in as few bits as its shape allows, by ranking subsets in the combinatorial number system."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

from sqs_core.method.lattice import MAX_SUPPORT, Lattice, Proposal
from sqs_core.wire.bits import BitReader, BitWriter, width

_comb = lru_cache(1024)(math.comb)


def rank(members: Sequence[int]) -> int:
    """The place of a rising sequence among all of its length: Σ C(members[i], i + 1)."""
    return sum(math.comb(member, place) for place, member in enumerate(members, 1))


def unrank(value: int, size: int) -> tuple[int, ...]:
    """The inverse of `rank`. Floats only choose where the exact search starts."""
    members = list(range(size))
    for k in range(size, 0, -1):
        if value == 0:
            break
        # The largest c with C(c, k) ≤ value. That binomial is close to (c − (k − 1)/2)ᵏ / k!.
        root = math.exp((math.log(value) + math.lgamma(k + 1)) / k)
        c = max(k, int(root + (k - 1) / 2 + (k * k - 1) / (24 * root)))
        binomial = math.comb(c, k)
        while binomial > value:
            binomial, c = binomial * (c - k) // c, c - 1
        while (above := binomial * (c + 1) // (c + 1 - k)) <= value:
            binomial, c = above, c + 1
        members[k - 1] = c
        value -= binomial
    return tuple(members)


def proposal_bits(support: int, vocabulary: int, resolution: int) -> int:
    """What `write_proposal` takes. It depends on the lattice's size alone, and not on the token drawn."""
    ranks = width(_comb(vocabulary, support)) + width(_comb(resolution - 1, support - 1))
    return 2 * support.bit_length() - 1 + ranks + width(support)


def paper_bits(kept: int, vocabulary: int, resolution: int, *, sends_size: bool) -> float:
    """The paper's cost for K kept tokens: log₂C(V, K) + log₂C(ℓ + K − 1, K − 1), and ⌈log₂V⌉ if K varies."""

    def log2_comb(n: int, k: int) -> float:
        return (math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)) / math.log(2)

    return log2_comb(vocabulary, kept) + log2_comb(resolution + kept - 1, kept - 1) + sends_size * width(vocabulary)


def write_proposal(writer: BitWriter, proposal: Proposal, vocabulary: int, resolution: int) -> None:
    ids = proposal.lattice.ids
    counts = proposal.lattice.counts
    cuts = [total - 1 for total in accumulate(counts[:-1])]  # n counts that sum to ℓ are n − 1 cuts among ℓ − 1.
    writer.write_gamma(len(ids))
    writer.write(rank(ids), width(_comb(vocabulary, len(ids))))
    writer.write(rank(cuts), width(_comb(resolution - 1, len(cuts))))
    writer.write(ids.index(proposal.token), width(len(ids)))


def read_proposal(reader: BitReader, vocabulary: int, resolution: int) -> Proposal:
    n = reader.read_gamma(min(MAX_SUPPORT, vocabulary, resolution), "a proposal's support")
    ids = unrank(reader.read_below(_comb(vocabulary, n), "the rank of a proposal's ids"), n)
    cuts = unrank(reader.read_below(_comb(resolution - 1, n - 1), "the rank of a proposal's counts"), n - 1)
    counts = tuple(high - low for low, high in pairwise((-1, *cuts, resolution - 1)))
    return Proposal(ids[reader.read_below(n, "a proposal's token")], Lattice(ids, counts))
