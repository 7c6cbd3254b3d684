"""What followed the same tokens in this scope's earlier answers."""

from array import array
from collections.abc import Iterable, Sequence

from cloud_verifier.engine.hints.matches import NO_MATCH, SLOTS_PER_TOKEN, Match, MatchKinds, NgramIndex
from cloud_verifier.engine.hints.source import Evidence, HintSource, Prefix
from sqs_core.wire.messages import Source

_KINDS = MatchKinds(Source.HISTORY, (0.02, 0.05, 0.3, 0.4, 0.8, 2, 6, 15))
_KEPT_PROMPT = 256  # Tokens of a prompt's end that go into the history,
_KEPT_TEXT = 8192  # and of the whole text's.
_MAX_TOKENS = 2**18
_BYTES_PER_TOKEN = 4 + 2 * 4 * SLOTS_PER_TOKEN  # At worst, just after the index has doubled.
_END = -2  # It follows each text, and matches nothing.


class History:
    """Texts end to end. When it is full, the older half goes."""

    def __init__(self, max_bytes: int) -> None:
        self._max_tokens = min(max_bytes // _BYTES_PER_TOKEN, _MAX_TOKENS)
        self._tokens = array("i")
        self.index: NgramIndex | None = None

    @property
    def nbytes(self) -> int:
        return self.index.table.nbytes + 4 * len(self._tokens) if self.index else 0

    def add(self, text: Sequence[int]) -> None:
        self._tokens.extend([*text, _END])
        if len(self._tokens) > self._max_tokens:
            self._tokens = self._tokens[-1 - self._max_tokens // 2 :]
            self.index = None
        if self.index is None or SLOTS_PER_TOKEN * min(len(self._tokens), _MAX_TOKENS // 2) > len(self.index.table):
            self.index = NgramIndex(self._tokens, len(self._tokens))
        self.index.index(len(self._tokens))


_HistoryMatch = tuple[Sequence[int], Match]  # With the tokens that it lies in, since another request may replace those.


class HistoryHints(HintSource):
    start: _HistoryMatch = (), NO_MATCH

    def follow(self, state: _HistoryMatch, prefix: Prefix) -> _HistoryMatch:
        tokens, previous = state
        if previous.length and tokens[previous.position] == prefix.tail[0]:
            return tokens, Match(previous.position + 1, previous.length + 1)
        index = self.memory.table(History).index
        if index and (found := index.find(prefix.tail)) != (0, 0):
            return index.tokens, Match(*found)
        return self.start

    def evidence(self, state: _HistoryMatch, prefix: Prefix, min_probability: float, weak: bool) -> Iterable[Evidence]:
        tokens, match = state
        return _KINDS.evidence(tokens, match) if match.length and tokens[match.position] != _END else ()

    def end(self) -> None:
        if len(self.text) > (prompt_length := self.opening.prompt_length):
            first = max(0, prompt_length - _KEPT_PROMPT, len(self.text) - _KEPT_TEXT)
            self.memory.table(History).add(self.text[first:])
