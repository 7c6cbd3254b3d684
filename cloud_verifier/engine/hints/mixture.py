"""One request's hints from any number of sources, as one tree."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import Any

from cloud_verifier.engine.hints.memory import ScopeMemory
from cloud_verifier.engine.hints.odds import Odds
from cloud_verifier.engine.hints.ranking import MIN_PROBABILITY, Children, HintTree
from cloud_verifier.engine.hints.source import Evidence, Forecast, HintSource, Prefix, RowTop, tail_of
from sqs_core.method.noise import GAMMA, mix
from sqs_core.method.sampling import Sampling
from sqs_core.wire.messages import Source

_DECISIVE_ODDS = 12  # Skip weak evidence once some is this strong, such as a long match: it rarely changes the result.
_NOISE_BITS = 10  # The high bits of a token's hash that stand for its noise.
_NOISE_WEIGHT = 0.35  # For each unit of temperature, up to 1.
_MAX_NOISE_FACTOR = 1.7  # Few tokens gain more than this from their noise, so those further behind are not hashed.
_MAX_FORECAST = 0.98
_MAX_FORECAST_ODDS = _MAX_FORECAST / (1 - _MAX_FORECAST)


@dataclass(eq=False, slots=True)
class _HintNode(Prefix):
    states: list[Any]  # For each source.
    children: dict[int, "_HintNode"]
    evidence: list[Evidence] | None = None  # This and the rest are set when its children are first ranked.
    scores: dict[int, float] = field(init=False)  # The odds of each token by the evidence alone,
    total: float = 1.0  # those of all outcomes,
    min_score: float = 0.0  # and those that would have got a row.
    decisive: bool = False
    forecasts: Sequence[tuple[int, Forecast]] = ()  # Each after the index of its source.
    merged: list[tuple[float, int]] | None = None  # Each child after its probability, until a forecast changes.


class Mixture:
    def __init__(
        self,
        sources: Sequence[HintSource],
        text: Sequence[int],
        sampling: Sampling,
        keys: Mapping[int, int],
        memory: ScopeMemory,
    ) -> None:
        """`keys` are the noise keys, by position."""
        self.sources = sources
        self._follows = _overrides("follow", sources)
        self._evidences = _overrides("evidence", sources)
        self._forecasts = _overrides("forecast", sources)
        self._commits = _overrides("commit", sources)
        self._memory = memory
        self._odds = memory.table(Odds)
        weight = 0 if sampling.top_k == 1 else round(_NOISE_WEIGHT * min(sampling.temperature, 1), 2)
        self._noise_factors = _noise_factors(weight)
        self._keys = keys
        self._use_weak_evidence = True
        self._root = _HintNode(tail_of(text, len(text)), len(text), [source.start for source in sources], {})
        self._passed: list[tuple[_HintNode, Sequence[int]]] = []  # Earlier roots and what came. They wait for `learn`.

    def tree(self, max_hints: int, branching: bool, use_weak_evidence: bool) -> HintTree:
        self._use_weak_evidence = use_weak_evidence
        return HintTree(self._root, self._child, self._children, max_hints, branching)

    def refresh(self, changed: Iterable[Sequence[int]] | None = None) -> None:
        """The forecasts after these guesses have changed, or by default any may have."""
        if changed is None:
            nodes = [self._root]
            for node in nodes:
                nodes += node.children.values()
        else:
            nodes = [reduce(self._child, guesses, self._root) for guesses in changed]
        for node in nodes:
            node.merged = None

    def commit(self, tokens: Sequence[int], tops: Sequence[RowTop]) -> tuple[Source, ...]:
        """Move the root down, and return the source of each token but the last, which no row had guessed."""
        node = self._root
        self._passed.append((node, tokens))
        credits = []
        for token in tokens[:-1]:
            credits.append(self._credit(node, token))
            node = self._child(node, token)
        self._root = self._child(node, tokens[-1])
        for _, commit in self._commits:
            commit(tokens, tops)
        return tuple(credits)

    def learn(self, max_tokens: int) -> None:
        self._odds = self._memory.table(Odds)
        for node, tokens in self._passed:
            for token in tokens:
                if node.evidence:
                    self._odds.learn(node.evidence, token)
                node = node.children[token]
        self._passed.clear()
        for source in self.sources:
            source.learn(max_tokens)

    def end(self) -> None:
        self.learn(0)
        for source in self.sources:
            source.end()

    def _credit(self, node: _HintNode, token: int) -> Source:
        """A draft is credited only with what the evidence, which costs no model step, would not have offered."""
        best = 0.0
        credited = Source.OTHER
        if not node.evidence or node.scores.get(token, 0.0) < node.min_score:
            for index, (probabilities, trust) in node.forecasts:
                if token in probabilities and (score := probabilities[token] * trust) > best:
                    best, credited = score, self.sources[index].credit
        if not best:  # Weak evidence gets a row too, once its node is nearer the root than when it was weighed.
            for kind, weights, weight in node.evidence or ():
                if token in weights and (score := self._odds[kind] * weights[token] / weight) > best:
                    best, credited = score, kind.source
        return credited

    def _child(self, parent: _HintNode, token: int) -> _HintNode:
        if (node := parent.children.get(token)) is None:
            states = parent.states.copy()
            node = parent.children[token] = _HintNode((token, *parent.tail[:-1]), parent.length + 1, states, {})
            for index, follow in self._follows:
                states[index] = follow(states[index], node)
        return node

    def _children(self, node: _HintNode, min_probability: float, branching: bool) -> Children:
        if (children := node.merged) is None:
            if node.evidence is None:
                self._weigh_evidence(node, min_probability)
            children = node.merged = self._merge(node)
        if branching or len(children) < 2:
            return children
        likely = [child for child in children if child[0] >= min_probability]
        if len(likely) < 2:
            return likely
        return [max(likely, key=lambda child: child[0] * (1 + self._outlook(node, child[1])))]

    def _merge(self, node: _HintNode) -> list[tuple[float, int]]:
        """A forecast knows more than any but decisive evidence, so the evidence shares only what it leaves open."""
        scores = node.scores
        total = node.total
        node.forecasts = forecasts = []
        for index, forecast_of in self._forecasts:
            if forecast := forecast_of(node.states[index], node):
                forecasts.append((index, forecast))
                probabilities, trust = forecast
                stated = sum(probabilities.values())
                believed = stated * trust
                odds = believed / (1 - believed) if believed < _MAX_FORECAST else _MAX_FORECAST_ODDS
                odds = min(odds, _DECISIVE_ODDS) if node.decisive else odds * node.total
                total += odds
                scale = odds / stated
                scores = scores.copy()
                for token, probability in probabilities.items():
                    scores[token] = scores.get(token, 0.0) + probability * scale
        least = MIN_PROBABILITY * total
        children = []
        for token, score in scores.items():
            if score >= least:
                children.append((score / total, token))
        return children

    def _weigh_evidence(self, node: _HintNode, min_probability: float) -> None:
        """Score the tokens that may reach `min_probability`, given their noise."""
        node.evidence = gathered = []
        node.scores = scores = {}
        weak = self._use_weak_evidence
        for index, evidence_of in self._evidences:
            for evidence in evidence_of(node.states[index], node, min_probability, weak):
                gathered.append(evidence)
                if evidence[0].odds >= _DECISIVE_ODDS:
                    node.decisive = True
                    weak = False
        if not gathered:
            return
        sums: dict[int, float] = {}
        total = 1.0
        for kind, weights, weight in gathered:
            total += (odds := self._odds[kind])
            scale = odds / weight
            for token, share in weights.items():
                sums[token] = sums.get(token, 0.0) + share * scale
        enough = min_probability * total / _MAX_NOISE_FACTOR
        key = self._keys[node.length] + GAMMA
        factors = self._noise_factors
        for token, score in sums.items():
            if score >= enough:
                scores[token] = noisy = score * factors[mix(key + token * GAMMA) >> 64 - _NOISE_BITS]
                total += noisy - score
        node.total = total
        node.min_score = min_probability * total

    def _outlook(self, node: _HintNode, token: int) -> float:
        """The largest probability that a draft gives under a child. A chain must choose, so it looks this far ahead."""
        child = Prefix((token, *node.tail[:-1]), node.length + 1)
        best = 0.0
        for index, _ in node.forecasts:
            source = self.sources[index]
            if forecast := source.forecast(source.follow(node.states[index], child), child):
                best = max(best, max(forecast[0].values()) * forecast[1])
        return best


def _overrides(method: str, sources: Sequence[HintSource]) -> list[tuple[int, Callable[..., Any]]]:
    """Each after the index of its source. Not asking the other sources saves time at every node."""
    default = getattr(HintSource, method)
    methods = [getattr(source, method) for source in sources]
    return [(index, bound) for index, bound in enumerate(methods) if bound.__func__ is not default]


@cache
def _noise_factors(weight: float) -> list[float]:
    """By the high bits of a token's hash, exp(`weight` × its noise) over the mean of that."""
    steps = 2**_NOISE_BITS
    return [(-math.log((step + 0.5) / steps)) ** -weight / math.gamma(1 - weight) for step in range(steps)]
