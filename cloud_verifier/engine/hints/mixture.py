"""One request's hints from any number of sources, as one tree."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from cloud_verifier.engine.hints.memory import ScopeMemory
from cloud_verifier.engine.hints.odds import Odds
from cloud_verifier.engine.hints.ranking import Children, HintTree
from cloud_verifier.engine.hints.source import TAIL, Evidence, Forecast, HintSource, Prefix, RowTop, tail_of
from sqs_core.method.noise import GAMMA, mix
from sqs_core.method.sampling import Sampling
from sqs_core.wire.messages import Source

_DECISIVE_ODDS = 12  # Skip weak evidence once some is this strong, such as a long match: it rarely changes the result.
_NOISE_BITS = 10  # The high bits of a token's hash that stand for its noise.
_NOISE_WEIGHT = 0.35  # For each unit of temperature, up to 1.
_MAX_NOISE_FACTOR = 1.7  # Few tokens gain more than this from their noise, so those further behind are not hashed.
_MAX_FORECAST = 0.93  # However sure a draft is, a long match may still outweigh it.


@dataclass(eq=False, slots=True)
class _HintNode(Prefix):
    states: list[Any]  # For each source.
    children: dict[int, "_HintNode"]
    evidence: list[Evidence] | None = None  # This and the next two are set when its children are first ranked.
    from_evidence: Collection[int] = ()  # The tokens that would have been offered with no forecast.
    forecasts: Sequence[tuple[int, Forecast]] = ()  # Each after the index of its source.


class Mixture:
    def __init__(
        self, sources: Sequence[HintSource], text: Sequence[int], sampling: Sampling, memory: ScopeMemory
    ) -> None:
        self.sources = sources
        self._memory = memory
        self._odds = memory.table(Odds)
        weight = 0 if sampling.top_k == 1 else round(_NOISE_WEIGHT * min(sampling.temperature, 1), 2)
        self._noise_factors = _noise_factors(weight)
        self._keys: Sequence[int] = ()
        self._use_weak_evidence = True
        self._root = _HintNode(tail_of(text, len(text)), len(text), [source.start for source in sources], {})
        self._outcomes: list[tuple[list[Evidence], int]] = []  # Each with the token that came. They wait for `learn`.

    def tree(self, max_hints: int, branching: bool, use_weak_evidence: bool, keys: Sequence[int]) -> HintTree:
        """`keys` are the noise keys of the next `max_hints` positions."""
        self._keys = keys
        self._use_weak_evidence = use_weak_evidence
        return HintTree(self._root, self._child, self._children, max_hints, branching)

    def commit(self, tokens: Sequence[int], tops: Sequence[RowTop]) -> tuple[Source, ...]:
        """Move the root down, and return the source of each token but the last, which no row had guessed."""
        node = self._root
        credits = []
        for token in tokens[:-1]:
            credits.append(self._credit(node, token))
            if node.evidence:
                self._outcomes.append((node.evidence, token))
            node = self._child(node, token)
        if node.evidence:
            self._outcomes.append((node.evidence, tokens[-1]))
        self._root = self._follow(node, tokens[-1])
        for source in self.sources:
            source.commit(tokens, tops)
        return tuple(credits)

    def learn(self, max_tokens: int) -> None:
        self._odds = self._memory.table(Odds)
        for evidence, token in self._outcomes:
            self._odds.learn(evidence, token)
        self._outcomes.clear()
        for source in self.sources:
            source.learn(max_tokens)

    def end(self) -> None:
        self.learn(0)
        for source in self.sources:
            source.end()

    def _credit(self, node: _HintNode, token: int) -> Source:
        """A draft is credited only with what the evidence, which costs no model step, would not have offered."""
        if node.evidence and token in node.from_evidence:
            strongest = max(node.evidence, key=lambda each: self._odds[each[0]] * each[1].get(token, 0) / each[2])
            return strongest[0].source
        named = (index for index, (probabilities, _) in node.forecasts if token in probabilities)
        return self.sources[next(named, 0)].credit

    def _child(self, parent: _HintNode, token: int) -> _HintNode:
        if (node := parent.children.get(token)) is None:
            node = parent.children[token] = self._follow(parent, token)
        return node

    def _follow(self, parent: _HintNode, token: int) -> _HintNode:
        node = _HintNode((token, *parent.tail[: TAIL - 1]), parent.length + 1, [], {})
        for source, state in zip(self.sources, parent.states, strict=True):
            node.states.append(source.follow(state, node))
        return node

    def _children(self, node: _HintNode, min_probability: float, branching: bool) -> Children:
        if node.evidence is None:
            node.evidence = self._gather(node, min_probability)
        scores, total = self._scores(node.evidence, self._keys[node.length - self._root.length], min_probability)
        node.from_evidence = [token for token, score in scores.items() if score >= min_probability * total]
        node.forecasts = forecasts = []
        for index, source in enumerate(self.sources):
            if forecast := source.forecast(node.states[index], node):
                forecasts.append((index, forecast))
                total += _add_forecast(scores, *forecast)
        children = [(score / total, token) for token, score in scores.items()]
        if branching or len(children) < 2:
            return children
        likely = [child for child in children if child[0] >= min_probability]
        return [max(likely, key=lambda child: child[0] * (1 + self._outlook(node, child[1])))] if likely else ()

    def _gather(self, node: _HintNode, min_probability: float) -> list[Evidence]:
        gathered = []
        weak = self._use_weak_evidence
        for source, state in zip(self.sources, node.states, strict=True):
            for evidence in source.evidence(state, node, min_probability, weak):
                gathered.append(evidence)
                weak = weak and evidence[0].odds < _DECISIVE_ODDS
        return gathered

    def _scores(self, evidence: Sequence[Evidence], key: int, min_probability: float) -> tuple[dict[int, float], float]:
        """The odds of the tokens that may reach `min_probability`, given their noise, and of all outcomes."""
        sums: dict[int, float] = {}
        total = 1.0
        for kind, weights, weight in evidence:
            total += (odds := self._odds[kind])
            scale = odds / weight
            for token, share in weights.items():
                sums[token] = sums.get(token, 0.0) + share * scale
        enough = min_probability * total / _MAX_NOISE_FACTOR
        factors = self._noise_factors
        scores = {}
        for token, score in sums.items():
            if score >= enough:
                scores[token] = noisy = score * factors[mix(key + (token + 1) * GAMMA) >> 64 - _NOISE_BITS]
                total += noisy - score
        return scores, total

    def _outlook(self, node: _HintNode, token: int) -> float:
        """The largest probability that a draft gives under a child. A chain must choose, so it looks this far ahead."""
        child = Prefix((token, *node.tail[: TAIL - 1]), node.length + 1)
        best = 0.0
        for index, _ in node.forecasts:
            source = self.sources[index]
            if forecast := source.forecast(source.follow(node.states[index], child), child):
                best = max(best, max(forecast[0].values()) * forecast[1])
        return best


def _add_forecast(scores: dict[int, float], probabilities: Mapping[int, float], trust: float) -> float:
    """Add a forecast's odds to the scores of its tokens, and return those odds."""
    stated = sum(probabilities.values())
    believed = min(stated * trust, _MAX_FORECAST)
    odds = believed / (1 - believed)
    scale = odds / stated
    for token, probability in probabilities.items():
        scores[token] = scores.get(token, 0.0) + probability * scale
    return odds


@cache
def _noise_factors(weight: float) -> list[float]:
    """By the high bits of a token's hash, exp(`weight` × its noise) over the mean of that."""
    steps = 2**_NOISE_BITS
    return [(-math.log((step + 0.5) / steps)) ** -weight / math.gamma(1 - weight) for step in range(steps)]
