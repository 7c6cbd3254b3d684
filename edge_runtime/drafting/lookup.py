"""Hints that cost no model step: where the last few tokens occur earlier in the text, what followed them."""

from collections.abc import Sequence

_KEYS = (4, 2)  # The lengths of run that are indexed, longest first.
LONGEST_MATCH = 8


class Lookup:
    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._latest: dict[tuple[int, ...], int] = {}  # For each run, where the token after its last occurrence is.

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            for size in _KEYS:
                self._latest[tuple(self._tokens[-size:])] = len(self._tokens)
            self._tokens.append(token)

    def follow(self, drafted: Sequence[int]) -> tuple[int, int] | None:
        """The token that may follow the text and `drafted`, and how many tokens matched before it."""
        tail = [*self._tokens[-LONGEST_MATCH:], *drafted][-LONGEST_MATCH:]
        for size in _KEYS:
            if place := self._latest.get(tuple(tail[-size:])):
                matched = min(size, place)
                while matched < min(len(tail), place) and self._tokens[place - matched - 1] == tail[-matched - 1]:
                    matched += 1
                return self._tokens[place], matched
        return None
