"""What followed the same tokens earlier in this request's prompt or answer."""

from collections.abc import Sequence

from cloud_verifier.engine.hints.matches import NO_MATCH, Match, MatchKinds, NgramIndex
from cloud_verifier.engine.hints.memory import ScopeMemory
from cloud_verifier.engine.hints.source import Evidence, EvidenceKind, HintSource, Prefix, Tail, count_class
from sqs_core.wire.messages import Open, Source

_LONGEST = MatchKinds(Source.TEXT, (0.33, 1.2, 1.6, 3, 3.5, 9, 12, 25), (0, 0.25, 0.25, 0.25, 0.35, 1, 1, 1))
_OTHERS = [EvidenceKind(Source.TEXT, odds) for odds in (0.17, 0.35, 0.55, 1)]  # By `count_class`.
_EXPECTED_ANSWER = 2048  # Tokens. The index of a longer answer loses more to collisions.
_OCCURRENCES = 6  # The latest of each single token are remembered.
_PAIR_WEIGHT = 3  # One of those counts this much if the token before it matches too.
_DECISIVE_MATCH_LENGTH = 16


class TextIndex(NgramIndex):
    """In a request's own text even a match of one token is worth a row, wherever it lies."""

    def __init__(self, tokens: Sequence[int], expected_length: int) -> None:
        super().__init__(tokens, expected_length)
        self.after: dict[int, tuple[int, ...]] = {}  # The positions after each token's occurrences, the latest first.
        self.indexed = self._earliest = max(1, len(tokens))  # The positions between these two have been indexed.

    def index(self, max_tokens: int) -> None:
        """New tokens come first, and then the prompt from its end, which is what an answer most often repeats."""
        start = self.indexed
        super().index(max_tokens)
        after = self.after
        for position, token in enumerate(self.tokens[start - 1 : self.indexed - 1], start):
            after[token] = (position, *after.get(token, ())[: _OCCURRENCES - 1])
        end = self._earliest
        self._earliest = first = max(1, end - (max_tokens - (self.indexed - start)))
        if first < end:
            self._index_span(first, end)
            for position, token in zip(range(end - 1, 0, -1), reversed(self.tokens[first - 1 : end - 1]), strict=False):
                if len(later := after.get(token, ())) < _OCCURRENCES:
                    after[token] = (*later, position)

    def find(self, tail: Tail) -> tuple[int, int]:
        if not (positions := self.after.get(tail[0])):
            return 0, 0
        position, length = super().find(tail)
        return (position, length) if length else (positions[0], 1)


class TextHints(HintSource):
    start = NO_MATCH

    def __init__(self, opening: Open, text: Sequence[int], memory: ScopeMemory) -> None:
        super().__init__(opening, text, memory)
        self._index = TextIndex(text, min(opening.max_length, len(text) + _EXPECTED_ANSWER))

    def follow(self, state: Match, prefix: Prefix) -> Match:
        return self._index.follow(state, prefix.tail)

    def evidence(self, state: Match, prefix: Prefix, min_probability: float, weak: bool) -> list[Evidence]:
        text = self.text
        found = _LONGEST.evidence(text, state)
        if weak and state.length < _DECISIVE_MATCH_LENGTH:
            others: dict[int, float] = {}  # What followed the last token elsewhere.
            for position in self._index.after.get(prefix.tail[0], ()):
                if position != state.position:
                    weight = _PAIR_WEIGHT if text[position - 2] == prefix.tail[1] else 1
                    others[text[position]] = others.get(text[position], 0) + weight
            if total := sum(others.values()):
                found.append((_OTHERS[count_class(total)], others, total))
        return found

    def learn(self, max_tokens: int) -> None:
        self._index.index(max_tokens)
