"""What follows the same tokens in the text that the caller expects, such as a file that is being edited."""

from array import array
from collections.abc import Iterable

from cloud_verifier.engine.hints.matches import Match, MatchKinds, NgramIndex
from cloud_verifier.engine.hints.source import Evidence, HintSource, Prefix
from sqs_core.wire.messages import Hints, Prediction, Source

_KINDS = MatchKinds(Source.PREDICTION, (0.5, 1.5, 3, 5, 8, 15, 30, 50), (0, 0.25, 0.25, 0.25, 0.35, 1, 1, 1))
_AT_THE_START = Match(broke_at=0)  # A new prediction is first searched from its start.

_State = tuple[NgramIndex, Match] | None  # With its index, since a later prediction may replace that.


class PredictionHints(HintSource):
    _index: NgramIndex | None = None

    def take(self, message: Hints | Prediction) -> None:
        if isinstance(message, Prediction):
            self._index = NgramIndex(array("i", message.tokens), len(message.tokens))

    def follow(self, state: _State, prefix: Prefix) -> _State:
        if (index := self._index) is None:
            return None
        followed, previous = state or (None, _AT_THE_START)
        return index, index.follow(previous if followed is index else _AT_THE_START, prefix.tail)

    def evidence(self, state: _State, prefix: Prefix, min_probability: float, weak: bool) -> Iterable[Evidence]:
        if state is None:
            return ()
        index, match = state
        return _KINDS.evidence(index.tokens, match)

    def learn(self, max_tokens: int) -> None:
        if self._index:
            self._index.index(max_tokens)
