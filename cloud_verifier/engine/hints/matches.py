"""Finds where a text's last few tokens occur in another text, at a cost that does not grow with either."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cloud_verifier.engine.hints.source import Evidence, EvidenceKind, Tail, tail_of
from sqs_core.wire.messages import Source

_ORDERS = (2, 3, 6)  # The lengths of the n-grams that are indexed.
_FACTORS = (0x2545F491, 0x1B873593, 0x27D4EB2F, 0x165667B1, 0x3C6EF373, 0x35A7BD1F)  # For each token of an n-gram.
SLOTS_PER_TOKEN = 8
_MAX_SLOTS = 2**20
_FEW = 16  # Up to this many tokens are indexed sooner without numpy.
_LONG = 6  # A match of this length marks the place that is being copied.
_NEARBY = 192  # How far past that place an edited copy is looked for,
_NEARBY_TRIES = 8  # and at how many occurrences of its last token.
_LENGTH_CLASSES = (0, 0, 1, 2, 3, 3, 4, 4, *[5] * 8, *[6] * 16, 7)  # By tokens matched, up to 32.


@dataclass(slots=True)
class Match:
    position: int = 0  # Of the token that followed, in the other text.
    length: int = 0  # How many tokens match before it.
    broke_at: int = -1  # Where the last long match ended, if one has.
    replaced: "Match | None" = None  # A longer match that the last token broke. That token may be all that differs.


NO_MATCH = Match()


class MatchKinds:
    """The kinds of evidence that one source's matches give, with the odds of each class of length."""

    def __init__(self, source: Source, odds: Sequence[float], odds_after_replacement: Sequence[float] = ()) -> None:
        self._whole = [EvidenceKind(source, each) for each in odds]
        self._resumed = [EvidenceKind(source, each) for each in odds_after_replacement]

    def evidence(self, tokens: Sequence[int], match: Match) -> list[Evidence]:
        found: list[Evidence] = []
        if match.length:
            found.append((self._whole[_LENGTH_CLASSES[min(match.length, 32)]], {tokens[match.position]: 1.0}, 1.0))
        if (old := match.replaced) and old.position + 1 < len(tokens):
            found.append((self._resumed[_LENGTH_CLASSES[min(old.length, 32)]], {tokens[old.position + 1]: 1.0}, 1.0))
        return found


class NgramIndex:
    """The position after each n-gram's latest occurrence, by hash. A collision loses the older one."""

    def __init__(self, tokens: Sequence[int], expected_length: int) -> None:
        """`tokens` may grow, and are indexed a slice at a time."""
        self.tokens = tokens
        self.indexed = 1
        size = min(1 << (SLOTS_PER_TOKEN * max(expected_length, 1024) - 1).bit_length(), _MAX_SLOTS)
        self.table = np.zeros(size, np.int32)
        self._slots = self.table.data  # Plain ints, which are many times quicker one at a time.
        self._mask = size - 1

    def index(self, max_tokens: int) -> None:
        start = self.indexed
        self.indexed = end = min(len(self.tokens), start + max_tokens)
        if end - start > _FEW:
            self._index_span(start, end)
        else:
            for position in range(start, end):
                for hashed in _hashes(tail_of(self.tokens, position)):
                    self._slots[hashed & self._mask] = position

    def _index_span(self, start: int, end: int) -> None:
        """Spans may come in any order."""
        first = max(0, start - len(_FACTORS))
        tokens = np.array(self.tokens[first:end], np.int64)
        hashes = np.zeros_like(tokens)
        positions = np.arange(first, end, dtype=np.int32)
        for order, factor in enumerate(_FACTORS, 1):
            hashes[order:] += tokens[:-order] * factor
            if order in _ORDERS:
                slots = hashes[order:] & self._mask
                self.table[slots] = np.maximum(self.table[slots], positions[order:])

    def follow(self, previous: Match, tail: Tail) -> Match:
        """The match of a text that ends in `tail`, from the one that it had a token ago."""
        tokens = self.tokens
        if previous.length and previous.position + 1 < len(tokens) and tokens[previous.position] == tail[0]:
            return Match(previous.position + 1, previous.length + 1, previous.broke_at)
        position, length = self.find(tail)
        match = Match(position, length, previous.position if previous.length >= _LONG else previous.broke_at)
        if match.broke_at >= 0 and (near := self._near(match.broke_at, tail)).length >= match.length:
            match = near
        if previous.length > 1 and previous.length > match.length:
            match.replaced = Match(previous.position, previous.length)
        return match

    def find(self, tail: Tail) -> tuple[int, int]:
        """The position and the length of a match of two tokens or more, or else zeros."""
        if not self._slots[(tail[0] * _FACTORS[0] + tail[1] * _FACTORS[1]) & self._mask]:  # The pair is new.
            return 0, 0
        for hashed in _hashes(tail):
            position = self._slots[hashed & self._mask]
            if position and self.tokens[position - 1] == tail[0] and (length := self._matched(position, tail)) > 1:
                return position, length
        return 0, 0

    def _near(self, broke_at: int, tail: Tail) -> Match:
        """An edited copy most likely carries on just past where it broke off, and not at the last place that fits."""
        best = Match(0, 0, broke_at)
        position = max(0, broke_at - 1)
        end = min(broke_at + _NEARBY, len(self.tokens) - 1)
        for _ in range(_NEARBY_TRIES):
            try:
                position = self.tokens.index(tail[0], position, end) + 1
            except ValueError:
                break
            if (length := self._matched(position, tail)) > best.length:
                best = Match(position, length, broke_at)
        return best

    def _matched(self, position: int, tail: Tail) -> int:
        """How many of the tokens before `position` are those of `tail`."""
        tokens = self.tokens
        count = 0
        for token in tail:
            if count == position or tokens[position - 1 - count] != token:
                break
            count += 1
        return count


def _hashes(tail: Tail) -> tuple[int, int, int]:
    """Of the n-grams that end a text, the longest first."""
    a, b, c, d, e, f = _FACTORS
    two = tail[0] * a + tail[1] * b
    three = two + tail[2] * c
    return three + tail[3] * d + tail[4] * e + tail[5] * f, three, two
