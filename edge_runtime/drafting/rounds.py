"""SQS: draft a round, send it, and while the verdict is on its way, run the steps that the next round may need.

Whether a token is sent is settled from its q̂ and the tokens before it, and only then is it drawn. Drafting ahead does
no more than fill the tree with logits, so it cannot touch the output's distribution.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from edge_runtime import defaults
from edge_runtime.drafting import Connected, Event, Report
from edge_runtime.drafting.timing import FRAME_OVERHEAD, Stopwatch, Timing
from edge_runtime.options import Options
from sqs_core.drafting.guess import guess
from sqs_core.drafting.tree import Node, Tree
from sqs_core.method.lattice import Lattice, Proposal, quantise
from sqs_core.method.noise import Purpose, round_key
from sqs_core.method.sampling import Floats, distribution
from sqs_core.method.sparsify import TopK, checked_select, dropped_mass
from sqs_core.model.shortlist import shortlist
from sqs_core.wire import messages as m
from sqs_core.wire.combinatorial import paper_bits, proposal_bits

_WIDTH = 4  # Leaves in a step ahead.
_MIN_REACH = 0.01  # The least probability that the next round needs a node.
_FLOOR = 0.3  # The probability that a token is accepted when the draft itself gives it none.
_TYPICAL = 0.78  # A token not yet drafted. It is above the mean, as one that turns out weak need not be sent.
_PRIOR = 6.0  # Tokens' worth of belief in those figures.
_MEMORY = 0.97  # For each round.


def acceptances(logits: Floats, lattice: Lattice) -> dict[int, float]:
    """How likely each token of the lattice is to be accepted. Untempered, so that it works at temperature 0 too."""
    weights = np.exp(logits - logits.max())
    confidence = weights[list(lattice.ids)] / weights.sum()
    return dict(zip(lattice.ids, (_FLOOR + (1 - _FLOOR) * confidence).tolist(), strict=True))


class RoundLength:
    """One more token is worth it if it earns tokens faster than the request does.

    It learns from verdicts alone. With a fixed `Timing`, its choices are therefore a function of the text.
    """

    def __init__(self) -> None:
        self._hits = self._expected = 0.0
        self._rounds = 2.0  # These start as if two typical rounds had run.
        self._tokens = 5.4
        self._drafted = self._steps = 6.0

    def probability(self, acceptance: float) -> float:
        return min(0.99, acceptance * (self._hits + _PRIOR) / (self._expected + _PRIOR))

    def worth_drafting(self, reach: float, timing: Timing, free: bool) -> bool:
        """`reach` is the probability that the round so far is accepted. A token is `free` if its step has run."""
        return reach * self.probability(_TYPICAL) > self._rate(timing) * (timing.row + (0 if free else timing.step))

    def worth_sending(self, reach: float, acceptance: float, bits: int, timing: Timing) -> bool:
        return reach * self.probability(acceptance) > self._rate(timing) * (timing.row + bits / 8 * timing.byte)

    def record(self, expected: list[float], accepted: int, steps: int) -> None:
        """Count a verdict on tokens with those acceptances, of which `steps` kept the cloud waiting for the draft."""
        self._hits = self._hits * _MEMORY + accepted
        self._expected = self._expected * _MEMORY + sum(expected[: accepted + 1])
        self._rounds = self._rounds * _MEMORY + 1
        self._tokens = self._tokens * _MEMORY + accepted + 1
        self._drafted = self._drafted * _MEMORY + len(expected)
        self._steps = self._steps * _MEMORY + steps

    def _rate(self, timing: Timing) -> float:
        waiting = self._rounds * (timing.target_pass + timing.round_trip)
        return self._tokens / (waiting + self._drafted * timing.row + self._steps * timing.step)


@dataclass(frozen=True)
class _Described:
    """A position's q̂, before any token is drawn from it."""

    lattice: Lattice
    acceptances: dict[int, float]
    kept: int
    dropped: float
    clipped: float
    beta: float | None
    bits: int

    @property
    def acceptance(self) -> float:
        """The probability that a token drawn from it is accepted."""
        return sum(self.lattice.probability(token) * acceptance for token, acceptance in self.acceptances.items())


class RoundDrafter:
    def __init__(self, tree: Tree, opening: m.Open, ends: tuple[int, ...], timing: Timing, options: Options) -> None:
        self.wake_at: float | None = None
        self._tree = tree
        self._opening = opening
        self._ends = ends
        self._timing = timing
        self._options = options
        self._sparsifier = options.chosen_sparsifier()
        self._length = RoundLength()
        self._stopwatch = Stopwatch(timing)
        self._budget = options.budget or (float("inf") if options.draft_length else defaults.BUDGET)
        self._paper_bits = 0.0
        self._awaits_grammar = bool(opening.grammar)  # The draft has no mask before a first verdict, on an empty round.
        self._begin_round()

    def report(self) -> Report:
        return Report("", self._paper_bits)

    def handle(self, event: Event) -> None:
        if isinstance(event, Connected):
            self._begin_round()
        elif isinstance(event.message, m.Verdict):
            self._take_verdict(event.tokens)

    def _begin_round(self) -> None:
        self._sparsifier.rollback()
        self._round: list[tuple[Node, _Described]] = []
        self._sent = self._steps = 0
        self._tip = self._tree.root
        self._reach = 1.0
        self._due: float | None = None  # When the verdict should come, once the whole round has left.
        self._outcomes_guessed = self._alone = False
        # Costs stand still within a round. With a seed they are nominal, as they shape the rounds and so the text.
        self._costs = Timing() if self._options.must_repeat else replace(self._timing)

    def _take_verdict(self, tokens: Sequence[int]) -> None:
        self._awaits_grammar = False
        accepted = sum(node.token == token for (node, _), token in zip(self._round, tokens, strict=False))
        self._sparsifier.commit(min(len(tokens), len(self._round)))  # The extra token makes no update.
        steps = len(self._round) if self._options.must_repeat else self._steps  # Drafting ahead runs by the clock.
        self._length.record([about.acceptances[node.token] for node, about in self._round], accepted, steps)
        for index, (node, about) in enumerate(self._round):
            self._trace(
                node, about, "accepted" if index < accepted else "rejected" if index < len(tokens) else "unused"
            )
        self._tree.commit(tokens)
        self._begin_round()

    def poll(self, now: float) -> m.Draft | m.Alone | None:
        self._stopwatch.stop(now)
        if self._alone or self._due is not None:
            return None
        if not self._tree.fits(self._tree.root):
            self._alone = True
            return m.Alone()
        complete = self._awaits_grammar or self._extend()
        unsent = self._round[self._sent :]
        # A frame of its own saves the time that its tokens take on the link, if its headers hide behind a step.
        seconds = sum(about.bits for _, about in unsent) / 8 * self._timing.byte
        if not complete and not (seconds > 0.001 and FRAME_OVERHEAD * self._timing.byte < self._timing.step + seconds):
            return None
        position = self._tree.root.length + self._sent
        self._sent = len(self._round)
        if complete:
            self._due = now + self._timing.round_trip + self._timing.target_pass + self._sent * self._timing.row
        return m.Draft(position % 256, tuple(Proposal(node.token, about.lattice) for node, about in unsent), complete)

    def step(self, now: float) -> bool:
        if self._alone:
            return False
        if self._due is None:
            # Steps ahead are not timed. Their size depends on draws that the next round may use, and so must not
            # reach its length.
            self._stopwatch.start(now, self._tree.backlog)
            self._steps += len(self._tree.expand([self._tip]))
            return True
        if now + 2.5 * self._timing.step > self._due:  # A step in progress would keep the verdict waiting.
            return False
        if not self._outcomes_guessed:
            self._guess_outcomes()
        ranked = (node for node, _ in self._tree.likeliest(_MIN_REACH))
        leaves = list(islice((node for node in ranked if node.logits is None and self._has_next(node)), _WIDTH))
        for node in self._tree.expand(leaves) if leaves else ():
            if node is self._tip:
                self._guess_verdict(node, None, 1.0)
            else:
                self._guess_draft(node)
        return bool(leaves)

    def _extend(self) -> bool:
        """Draft as far as the logits at hand allow. Return whether the round is complete."""
        while not self._round or self._worth_drafting():
            if self._tip.logits is None:
                return False
            about = self._describe(self._tip)
            if self._round and not self._worth_sending(about):
                break
            self._tip = self._draw(self._tip, about.lattice)
            self._round.append((self._tip, about))
            self._reach *= self._length.probability(about.acceptances[self._tip.token])
        return True

    def _worth_drafting(self) -> bool:
        fixed = self._options.draft_length
        if len(self._round) == (fixed or m.MAX_ROUND) or not self._has_next(self._tip):
            return False
        free = self._tip.logits is not None and not self._options.must_repeat
        return bool(fixed) or self._length.worth_drafting(self._reach, self._costs, free)

    def _worth_sending(self, about: _Described) -> bool:
        if about.bits + sum(earlier.bits for _, earlier in self._round) > self._budget:
            return False
        fixed = self._options.draft_length
        return bool(fixed) or self._length.worth_sending(self._reach, about.acceptance, about.bits, self._costs)

    def _has_next(self, node: Node) -> bool:
        return self._tree.fits(node) and node.length + 1 < self._opening.max_length and node.token not in self._ends

    def _describe(self, node: Node) -> _Described:
        assert node.logits is not None
        opening = self._opening
        beta = getattr(self._sparsifier, "threshold", None)
        q = distribution(node.logits, opening.sampling)
        kept = checked_select(self._sparsifier, q)
        lattice, clipped = quantise(q, kept, opening.resolution)
        bits = proposal_bits(len(lattice.ids), opening.vocabulary, opening.resolution)
        return _Described(
            lattice, acceptances(node.logits, lattice), len(kept), dropped_mass(q, kept), clipped, beta, bits
        )

    def _draw(self, node: Node, lattice: Lattice) -> Node:
        return node.child(lattice.sample(round_key(self._opening.seed, Purpose.DRAFT, node.prefix_hash)))

    def _guess_outcomes(self) -> None:
        """Lay out how the round may end: each drafted token is accepted, or gives way to one of a few corrections."""
        self._outcomes_guessed = True
        for node, about in self._round:
            assert node.parent is not None
            accepted = self._length.probability(about.acceptances[node.token])
            self._guess_verdict(node.parent, node.token, 1 - accepted)
            node.probability = accepted
        if self._tip.logits is not None:
            self._guess_verdict(self._tip, None, 1.0)

    def _guess_verdict(self, node: Node, rejected: int | None, weight: float) -> None:
        assert node.logits is not None
        key = round_key(self._opening.seed, Purpose.RESAMPLE, node.prefix_hash)
        row = shortlist(node.logits[None])
        row.logits[row.ids == rejected] -= 1e4
        for token, probability in guess(row, self._opening.sampling, [key])[0].items():
            node.child(token).probability = weight * probability

    def _guess_draft(self, node: Node) -> None:
        """The sparsifier's state here is only near what it will be, which is good enough for a guess."""
        about = self._describe(node)
        child = self._draw(node, about.lattice)
        child.probability = self._length.probability(about.acceptances[child.token])

    def _trace(self, node: Node, about: _Described, verdict: str) -> None:
        opening = self._opening
        sends_size = not isinstance(self._sparsifier, TopK)
        formula = paper_bits(about.kept, opening.vocabulary, opening.resolution, sends_size=sends_size)
        self._paper_bits += formula
        if self._options.trace:
            where = {"position": node.length - 1, "token": node.token, "verdict": verdict}
            sizes = {"kept": about.kept, "support": len(about.lattice.ids), "bits": about.bits, "paper_bits": formula}
            self._options.trace(
                where | sizes | {"dropped": about.dropped, "clipped": about.clipped, "beta": about.beta}
            )
