"""What the target itself found likely after each token and pair of tokens, in the rows that it has scored."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter

from cloud_verifier.engine.hints.memory import ScopeMemory
from cloud_verifier.engine.hints.source import Evidence, EvidenceKind, HintSource, Prefix, RowTop, count_class
from sqs_core.wire.messages import Open, Source

_AFTER_ONE = [EvidenceKind(Source.ROWS, odds) for odds in (0.45, 0.45, 0.45, 0.5)]  # By `count_class`.
_AFTER_TWO = [EvidenceKind(Source.ROWS, odds) for odds in (0.9, 0.9, 0.8, 0.9)]
_AFTER_NEW = [EvidenceKind(Source.ROWS, odds) for odds in (0.7, 0.42)]  # For a last token seen never, and once.
_RUNNERS_UP = EvidenceKind(Source.ROWS, 0.25)  # What lost to the last token often comes straight after it.
_VAGUE_EVIDENCE_MAX_PROBABILITY = 0.09  # The last two spread over many tokens, and seldom give one more than this.
_MIN_TOP_SHARE = 0.01  # A row's tokens below this probability are not kept.

_MAX_FOLLOWERS = 16  # An entry that outgrows this many tokens
_KEPT_FOLLOWERS = 10  # keeps this many.
_HALF_LIFE = 16  # Rows. An entry's counts are halved when they reach this.
_BYTES_PER_ENTRY = 1800  # At its largest.
_ANY = -1  # In place of a token.

_Counts = dict[int, float]  # By token. Each row adds 1 in all.


class Followers(OrderedDict[tuple[int, int], _Counts]):
    """By a text's last two tokens. The entries that were written longest ago make room."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__()
        self._max_entries = max_bytes // _BYTES_PER_ENTRY

    @property
    def nbytes(self) -> int:
        return len(self) * _BYTES_PER_ENTRY

    def learn(self, before: int, last: int, shares: Mapping[int, float]) -> None:
        if (_ANY, last) not in self:  # What follows new tokens is mostly punctuation and small words.
            self._add((_ANY, _ANY), shares, width=2, life=12)
        self._add((before, last), shares)
        self._add((_ANY, last), shares)

    def _add(self, ending: tuple[int, int], shares: Mapping[int, float], width: int = 1, life: int = 1) -> None:
        if (counts := self.get(ending)) is None:
            self[ending] = dict(shares)
            if len(self) > self._max_entries:
                self.popitem(last=False)
            return
        self.move_to_end(ending)
        for token, share in shares.items():
            counts[token] = counts.get(token, 0.0) + share
        if len(counts) > width * _MAX_FOLLOWERS:
            self[ending] = counts = dict(sorted(counts.items(), key=itemgetter(1))[-width * _KEPT_FOLLOWERS :])
        if sum(counts.values()) > life * _HALF_LIFE:
            self[ending] = {token: count / 2 for token, count in counts.items()}


class RowHints(HintSource):
    top = 8

    def __init__(self, opening: Open, text: Sequence[int], memory: ScopeMemory) -> None:
        super().__init__(opening, text, memory)
        self._tops: list[RowTop] = []  # They wait for `learn`.
        self._runners_up: _Counts = {}

    def evidence(self, state: None, prefix: Prefix, min_probability: float, weak: bool) -> Iterable[Evidence]:
        if not weak:
            return ()
        followers = self.memory.table(Followers)
        last, before = prefix.tail[:2]
        found: list[Evidence] = []
        seen = 0.0
        if one := followers.get((_ANY, last)):
            seen = sum(one.values())
            found.append((_AFTER_ONE[count_class(seen)], one, seen))
            if two := followers.get((before, last)):
                total = sum(two.values())
                found.append((_AFTER_TWO[count_class(total)], two, total))
        if min_probability <= _VAGUE_EVIDENCE_MAX_PROBABILITY:
            if seen < 1.5 and (common := followers.get((_ANY, _ANY))):
                found.append((_AFTER_NEW[bool(one)], common, sum(common.values())))
            if self._runners_up and prefix.length == len(self.text):
                found.append((_RUNNERS_UP, self._runners_up, len(self._runners_up)))
        return found

    def commit(self, tokens: Sequence[int], tops: Sequence[RowTop]) -> None:
        self._tops += tops
        self._runners_up = {token: 1.0 for token in tops[-1].ids.tolist() if token != tokens[-1]} if tops else {}

    def learn(self, max_tokens: int) -> None:
        for top in self._tops:
            probabilities = [*map(math.exp, top.log_probabilities.tolist())]
            total = sum(probabilities)
            pairs = zip(top.ids.tolist(), probabilities, strict=True)
            shares = {token: p / total for token, p in pairs if p > _MIN_TOP_SHARE * total}
            self.memory.table(Followers).learn(top.before, top.last, shares)
        self._tops.clear()
