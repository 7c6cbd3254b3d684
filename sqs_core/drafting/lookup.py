"""Guesses that cost no model step. As extra rows of a step, they let the draft confirm several tokens at once."""

from collections.abc import Sequence
from typing import NamedTuple

_KEYS = (4, 2)  # The lengths of run that are indexed, longest first.
LONGEST_MATCH = 8
_COPY_PROBABILITY = {2: 0.3, 3: 0.45, 4: 0.55, 5: 0.65, 6: 0.7, 7: 0.75, LONGEST_MATCH: 0.88}  # By tokens matched.
_SAME_PLACE_PROBABILITY = 0.6
_SAME_TOKEN_PROBABILITY = 0.25
_MAX_CHOICES = 8192


class Guess(NamedTuple):
    token: int
    probability: float
    matched: int = 0  # For a copy, how many tokens match before it.


class Lookup:
    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._latest: dict[tuple[int, ...], int] = {}  # For each run, where the token after its last occurrence is.
        self._choices: dict[int | tuple[int, int], int] = {}  # The draft's, by the token before, and with its place.

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            for size in _KEYS:
                self._latest[tuple(self._tokens[-size:])] = len(self._tokens)
            self._tokens.append(token)

    def remember(self, length: int, last: int, choice: int) -> None:
        """After a text of `length` that ends in `last`, the draft's first choice was `choice`."""
        if len(self._choices) > _MAX_CHOICES:
            self._choices.clear()
        self._choices[last] = self._choices[length, last] = choice

    def copy(self, drafted: Sequence[int]) -> Guess | None:
        """What followed the end of the text and `drafted`, where that occurred earlier."""
        tail = [*self._tokens[-LONGEST_MATCH:], *drafted][-LONGEST_MATCH:]
        for size in _KEYS:
            if place := self._latest.get(tuple(tail[-size:])):
                matched = min(size, place)
                while matched < min(len(tail), place) and self._tokens[place - matched - 1] == tail[-matched - 1]:
                    matched += 1
                return Guess(self._tokens[place], _COPY_PROBABILITY.get(matched, 0.0), matched)
        return None

    def follow(self, drafted: Sequence[int]) -> Guess | None:
        """The better of a copy and an earlier choice. The noise belongs to the place, so a choice there often holds."""
        last = drafted[-1] if drafted else self._tokens[-1]
        guesses = [self.copy(drafted)]
        for key, probability in (
            ((len(self._tokens) + len(drafted), last), _SAME_PLACE_PROBABILITY),
            (last, _SAME_TOKEN_PROBABILITY),
        ):
            if key in self._choices:
                guesses.append(Guess(self._choices[key], probability))
        return max(filter(None, guesses), key=lambda guess: guess.probability, default=None)
