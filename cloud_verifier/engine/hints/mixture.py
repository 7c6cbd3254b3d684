"""One request's hints from every source, as one tree."""

import math
from collections.abc import Sequence
from functools import cache

from cloud_verifier.engine.hints import odds
from cloud_verifier.engine.hints.draft import Claims, DraftHints
from cloud_verifier.engine.hints.matches import NO_MATCH, TAIL, Match, PredictionIndex, Tail, TextIndex, tail_of
from cloud_verifier.engine.hints.memory import ScopeMemory
from cloud_verifier.engine.hints.odds import Evidence, count_class, length_class
from cloud_verifier.engine.hints.ranking import Children, Offer
from sqs_core.method.noise import GAMMA, mix
from sqs_core.method.sampling import Floats, Ids
from sqs_core.wire.messages import Open, Source

TOP = 8  # Tokens that are asked of each scored row.
Top = tuple[int, int, Ids, Floats]  # A row's last two tokens, its likeliest next, and their ln p.

_EXPECTED_ANSWER = 2048  # Tokens. The index of a longer answer loses more to collisions.
_KEPT_PROMPT = 256  # Tokens of a prompt's end that go into the history,
_KEPT_TEXT = 8192  # and of the whole text's.
_LEAST_TOP = 0.01  # A row's tokens below this probability are not kept.
_CERTAIN = 16  # Beside a match this long, other evidence is not worth looking up.
_VAGUE = 0.09  # Evidence that spreads over many tokens seldom gives one a greater chance than this.
_RUNNER_UP_FACTOR = 2.5  # A token that lost to the last one is this much likelier to come next.
_NOISE_BITS = 10  # The high bits of a token's hash that stand for its noise.
_NOISE_WEIGHT = 0.35  # For each unit of temperature, up to 1.
_MOST_LUCK = 1.7  # Few tokens gain more than this factor from their noise, so those further behind are not hashed.
_MAX_CLAIMED = 0.93  # However sure the draft is, a long match may still outweigh it.


class _Node:
    """A text: the committed one, or that and some hints."""

    __slots__ = ("chances", "children", "depth", "draft", "evidence", "history", "prediction", "tail", "text")

    def __init__(self, tail: Tail, depth: int, draft: int, text: Match, prediction: Match, history: Match) -> None:
        self.tail = tail
        self.depth = depth
        self.draft = draft  # Its node among the edge's hints.
        self.text = text
        self.prediction = prediction
        self.history = history
        self.evidence: list[Evidence] = []
        self.chances: dict[int, float] | None = None  # Of what the cloud's sources offered under it, once asked.
        self.children: dict[int, _Node] = {}


class Mixture:
    def __init__(self, opening: Open, text: list[int], draft: DraftHints, memory: ScopeMemory) -> None:
        """`text` is the request's own list, which grows before each `commit`."""
        self._prompt_length = opening.prompt_length
        self._draft = draft
        self._memory = memory
        self._text = TextIndex(text, min(opening.max_length, len(text) + _EXPECTED_ANSWER))
        self._prediction: PredictionIndex | None = None
        sampling = opening.sampling
        self._luck = _luck(0 if sampling.top_k == 1 else round(_NOISE_WEIGHT * min(sampling.temperature, 1), 2))
        self._keys: Sequence[int] = ()
        self._thorough = True
        self._root = _Node(tail_of(text, len(text)), 0, draft.root, NO_MATCH, NO_MATCH, NO_MATCH)
        self._outcomes: list[tuple[_Node, int]] = []  # Nodes with the token that followed, and
        self._tops: list[Top] = []  # scored rows. Both wait for `learn`.
        self._runners_up: list[int] = []  # The likeliest tokens that lost to the text's last one.

    def predict(self, tokens: Sequence[int]) -> None:
        self._prediction = PredictionIndex(tokens)
        self._root.prediction = PredictionIndex.START
        self._root.children.clear()  # Their matches were in an earlier prediction.

    def offer(self, limit: int, branching: bool, thorough: bool, keys: Sequence[int]) -> Offer:
        """`keys` are the noise keys of the next `limit` positions. Weak evidence counts only if `thorough`."""
        self._keys = keys
        self._thorough = thorough
        return Offer(self._root, self._child, self._children, limit, branching)

    def commit(self, tokens: Sequence[int], tops: Sequence[Top]) -> tuple[Source, ...]:
        """Move on, and return the source of each token but the last. `tops` ends with the row that drew that one."""
        node = self._root
        sources = []
        for token in tokens[:-1]:
            sources.append(self._source(node, token))
            self._outcomes.append((node, token))
            node = self._child(node, token)
        self._outcomes.append((node, tokens[-1]))
        self._root = self._new_node(node, tokens[-1], 0)
        self._tops += tops
        self._runners_up = [token for token in tops[-1][2].tolist() if token != tokens[-1]] if tops else []
        return tuple(sources)

    def learn(self, most: int) -> None:
        """Take in what has been committed, and index up to `most` more tokens of the text and of the prediction."""
        memory = self._memory
        for node, token in self._outcomes:
            if node.chances is not None:
                memory.odds.learn(node.evidence, token)
        for before, last, ids, log_probabilities in self._tops:
            memory.followers.learn(memory.number, before, last, _shares(ids, log_probabilities))
        self._outcomes.clear()
        self._tops.clear()
        self._text.index(most)
        if self._prediction:
            self._prediction.index(most)

    def end(self) -> None:
        self.learn(0)
        text = self._text.tokens
        if self._memory.history and len(text) > self._prompt_length:
            first = max(0, self._prompt_length - _KEPT_PROMPT, len(text) - _KEPT_TEXT)
            self._memory.history.add(self._memory.number, text[first:])

    def _source(self, node: _Node, token: int) -> Source:
        """The draft is credited only with what the cloud's sources would not have offered by themselves."""
        if not node.chances or token not in node.chances:
            return Source.DRAFT
        by_kind = self._memory.odds.by_kind
        shares = [(by_kind[kind] * weights.get(token, 0) / weight, kind) for kind, weights, weight in node.evidence]
        return odds.SOURCES[max(shares)[1]] if shares else Source.ROWS

    def _child(self, parent: _Node, token: int) -> _Node:
        if (node := parent.children.get(token)) is None:
            node = parent.children[token] = self._new_node(parent, token, parent.depth + 1)
        return node

    def _new_node(self, parent: _Node, token: int, depth: int) -> _Node:
        tail = (token, *parent.tail[: TAIL - 1])
        memory = self._memory
        text = self._text.follow(parent.text, tail)
        prediction = self._prediction.follow(parent.prediction, tail) if self._prediction else NO_MATCH
        history = memory.history.follow(memory.number, parent.history, tail) if memory.history else NO_MATCH
        node = _Node(tail, depth, self._draft.child(parent.draft, token), text, prediction, history)
        _add_match(node.evidence, self._text.tokens, parent.text, text, odds.TEXT, odds.TEXT_RESUMED)
        if self._prediction:
            kinds = odds.PREDICTION, odds.PREDICTION_RESUMED
            _add_match(node.evidence, self._prediction.tokens, parent.prediction, prediction, *kinds)
        if history[1] and memory.history and (after := memory.history.token(memory.number, history[0])) is not None:
            node.evidence.append((odds.HISTORY + length_class(history[1]), {after: 1.0}, 1.0))
        return node

    def _add_weaker_evidence(self, node: _Node, least: float) -> None:
        followers = self._memory.followers
        one, two = followers.after(self._memory.number, node.tail[1], node.tail[0])
        seen = 0.0
        if others := self._text.others(node.text, node.tail):
            weight = sum(others.values())
            node.evidence.append((odds.TEXT_OTHERS + count_class(weight), others, weight))
        if one:
            seen = sum(one.values())
            node.evidence.append((odds.AFTER_ONE + count_class(seen), one, seen))
        if two:
            weight = sum(two.values())
            node.evidence.append((odds.AFTER_TWO + count_class(weight), two, weight))
        if least > _VAGUE:
            return
        if seen < 1.5 and (common := followers.after_new(self._memory.number)):
            node.evidence.append((odds.AFTER_NEW + bool(one), common, sum(common.values())))
        if self._runners_up and not node.depth:
            node.evidence.append((odds.RUNNERS_UP, dict.fromkeys(self._runners_up, 1.0), len(self._runners_up)))

    def _children(self, node: _Node, least: float, branching: bool) -> Children:
        if self._thorough and node.chances is None and max(node.text[1], node.prediction[1]) < _CERTAIN:
            self._add_weaker_evidence(node, least)
        scores, total = self._scores(node, least)
        node.chances = chances = {token: score / total for token, score in scores.items() if score >= least * total}
        length = len(self._text.tokens) + node.depth
        if found := self._draft.claims(node.draft, length, node.tail[0]):
            chances = _with_draft(scores, total, *found)
        if branching or not chances:
            return zip(chances.values(), chances, strict=True)
        best = max(chances, key=lambda token: chances[token] * (1 + self._draft.best_claim(node.draft, token)))
        return [(chances[best], best)]

    def _scores(self, node: _Node, least: float) -> tuple[dict[int, float], float]:
        """The odds of the tokens that may reach a chance of `least`, given their noise, and of all outcomes."""
        by_kind = self._memory.odds.by_kind
        sums: dict[int, float] = {}
        total = 1.0
        for kind, weights, weight in node.evidence:
            total += by_kind[kind]
            scale = by_kind[kind] / weight
            for token, share in weights.items():
                sums[token] = sums.get(token, 0.0) + share * scale
        if not node.depth:
            for token in self._runners_up:
                if token in sums:
                    total += (_RUNNER_UP_FACTOR - 1) * sums[token]
                    sums[token] *= _RUNNER_UP_FACTOR
        enough = least * total / _MOST_LUCK
        key = self._keys[node.depth] + GAMMA
        luck = self._luck
        scores = {}
        for token, score in sums.items():
            if score >= enough:
                scores[token] = lucky = score * luck[mix(key + token * GAMMA) >> 64 - _NOISE_BITS]
                total += lucky - score
        return scores, total


def _add_match(
    evidence: list[Evidence], tokens: Sequence[int], before: Match, match: Match, kind: int, resumed_kind: int
) -> None:
    place, length, _ = match
    if length:
        evidence.append((kind + length_class(length), {tokens[place]: 1.0}, 1.0))
    if before[1] > max(1, length) and before[0] + 1 < len(tokens):
        evidence.append((resumed_kind + length_class(before[1]), {tokens[before[0] + 1]: 1.0}, 1.0))


def _with_draft(scores: dict[int, float], total: float, claims: Claims, trust: float) -> dict[int, float]:
    """Chances from the cloud's odds and the draft's claims, which already allow for the noise."""
    claimed = sum(claims.values())
    believed = min(claimed * trust, _MAX_CLAIMED)
    draft_odds = believed / (1 - believed)
    total += draft_odds
    chances = {token: score / total for token, score in scores.items()}
    for token, claim in claims.items():
        chances[token] = chances.get(token, 0.0) + draft_odds * claim / claimed / total
    return chances


def _shares(ids: Ids, log_probabilities: Floats) -> dict[int, float]:
    probabilities = [*map(math.exp, log_probabilities.tolist())]
    total = sum(probabilities)
    return {token: p / total for token, p in zip(ids.tolist(), probabilities, strict=True) if p > _LEAST_TOP * total}


@cache
def _luck(weight: float) -> list[float]:
    """By the high bits of a token's hash, exp(`weight` × its noise) over the mean of that."""
    steps = 2**_NOISE_BITS
    return [(-math.log((step + 0.5) / steps)) ** -weight / math.gamma(1 - weight) for step in range(steps)]
