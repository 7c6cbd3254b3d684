"""Coupled mode: grow a tree of the target's likely choices, and send it as hints that the cloud never waits for."""

import heapq
from collections.abc import Sequence

import numpy as np

from edge_runtime.drafting import Connected, Event, Report
from edge_runtime.drafting.backoff import Backoff
from edge_runtime.drafting.schedule import FrameSchedule
from edge_runtime.drafting.timing import Stopwatch, Timing
from sqs_core.drafting.guess import guess
from sqs_core.drafting.lookup import Guess, Lookup
from sqs_core.drafting.tree import Node, Tree
from sqs_core.method.noise import position_key
from sqs_core.model.shortlist import Shortlist
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec

_WIDTH = 4  # Rows in a step.
_MIN_REACH = 0.012  # The least probability that the text passes through a node, for it to be kept,
_MIN_STEP_WORTH = 0.005  # the least worth of the best leaf, for a step to run,
_MIN_FRAME_WORTH = 0.03  # and of a frame's hints together, for it to be sent.
_MIN_GUESS_REACH = 0.2  # From the node that a run of guesses hangs under.
# Where rows are dear, the least reach is this share of `Timing.row_yield`. That halves the bits and loses under 1%.
_REACH_SHARE = 0.075
_DECAY = 0.9  # The share of a leaf's reach that is left a token further down, once that has been drafted too.
_TOKENS_PER_PASS = 1.5  # How fast the cloud moves where it has no hints of ours.
_MAX_NODES = 192
_MAX_DEPTH = 24
_COPY_NUDGE = 0.12  # Added to the copied token's logit for each token matched.


class HintDrafter:
    def __init__(self, tree: Tree, opening: m.Open, ends: tuple[int, ...], timing: Timing) -> None:
        self.wake_at: float | None = None
        self._tree = tree
        self._opening = opening
        self._ends = ends
        self._timing = timing
        self._codec = Codec(opening.vocabulary)
        self._lookup = Lookup()
        self._lookup.extend(tree.tokens)
        self._backoff = Backoff(timing)
        self._stopwatch = Stopwatch(timing)
        self._schedule: FrameSchedule | None = None  # None until the cloud is ready.
        self._nodes: dict[Node, float] = {}  # Each with its reach, parents first.
        self._drafting = True  # Whether the next step has anything to run.
        self._sent = 0
        self._min_reach = _MIN_REACH
        self._move_root()

    def report(self) -> Report:
        return Report(self._backoff.reason)

    def handle(self, event: Event) -> None:
        if isinstance(event, Connected):
            self._schedule = None
            self._sent += m.HINT_MEMORY + 1  # Everything sent so far is now too old to refer to.
        elif isinstance(event.message, m.Ready):
            self._schedule = FrameSchedule(self._timing, event.at)
        elif isinstance(event.message, m.Tokens) and self._schedule:
            self._schedule.answered(event.message, event.at)
            self._timing.record_rows(event.message.taken, len(event.message.sources))
            root = self._tree.root
            first = root.first_choice()
            self._backoff.record(event.message, None if root.logits is None else first is root.child(event.tokens[0]))
            self._tree.commit(event.tokens)
            self._lookup.extend(event.tokens)
            self._move_root()

    def step(self, now: float) -> bool:
        if not self._drafting:
            return False
        leaves = self._best_leaves(now)
        if not leaves:
            self._drafting = False
            return True  # So that what is left goes out now.
        self._stopwatch.start(now, self._tree.backlog)
        if expanded := self._tree.expand(leaves):
            self._branch(expanded)
        return True

    def poll(self, now: float) -> m.Hints | None:
        if self._stopwatch.stop(now):
            self._backoff.stepped()
        self.wake_at = None
        if self._schedule is None or self._tree.retired or not (room := self._schedule.room):
            return None
        if now < (send_at := self._schedule.send_at(self._drafting)):
            self.wake_at = send_at
            return None
        # Nodes down to this length are behind the cloud by the time they arrive, and serve only as the way down.
        stale = len(self._tree.tokens) + self._schedule.passes_ahead(now)
        unsent = [node for node in self._nodes if node.length > stale and self._wanted(node)]
        if sum(map(self._nodes.__getitem__, unsent)) < _MIN_FRAME_WORTH:
            return None
        hints: list[m.Hint] = []
        bits = 0
        for node in sorted(unsent, key=self._nodes.__getitem__, reverse=True):
            if bits >= room or len(hints) > m.MAX_HINTS - _MAX_DEPTH:
                break
            for hint in (self._hint(above) for above in node.path() if not self._held(above)):
                hints.append(hint)
                bits += self._codec.hint_bits(hint)
        self._schedule.sent(bits, now)
        return m.Hints(len(self._tree.tokens) % 256, tuple(hints))

    def _move_root(self) -> None:
        self._min_reach = max(_MIN_REACH, _REACH_SHARE * self._timing.row_yield)
        self._nodes = dict(self._tree.likeliest(self._min_reach))
        self._drafting = not self._backoff.resting
        if self._tree.root.logits is None:
            self._guess_under(self._tree.root)

    def _best_leaves(self, now: float) -> list[Node]:
        """A leaf is worth its reach, less what is lost on the way down to where the cloud will be."""
        tree = self._tree
        if self._backoff.resting or tree.size >= _MAX_NODES:
            return []
        ahead = self._schedule.passes_ahead(now + self._timing.step) if self._schedule else 1
        horizon = len(tree.tokens) + min(ahead * _TOKENS_PER_PASS, _MAX_DEPTH / 2)
        worth = {
            node: reach * _DECAY ** max(0.0, horizon - node.length)
            for node, reach in self._nodes.items()
            if node.logits is None and self._open_ended(node) and tree.fits(node)
        }
        leaves = heapq.nlargest(_WIDTH, worth, key=worth.__getitem__)
        return leaves if leaves and worth[leaves[0]] >= _MIN_STEP_WORTH else []

    def _branch(self, nodes: Sequence[Node]) -> None:
        rows = Shortlist(np.array([node.ids for node in nodes]), np.array([node.logits for node in nodes]))
        for node, ids, logits in zip(nodes, *rows, strict=True):
            if copy := self._lookup.copy([above.token for above in node.path()]):
                logits[ids == copy.token] += _COPY_NUDGE * copy.matched
        keys = [position_key(self._opening.seed, node.length) for node in nodes]
        for node, probabilities in zip(nodes, guess(rows, self._opening.sampling, keys), strict=True):
            self._lookup.remember(node.length, node.token, next(iter(probabilities)))
            for token, probability in (dict.fromkeys(node.children, 0.0) | probabilities).items():
                if probability >= self._min_reach or token in node.children:
                    self._set_probability(node, token, probability)
        for node in nodes:
            if (best := node.first_choice()) and not best.children:
                self._guess_under(best)

    def _set_probability(self, parent: Node, token: int, probability: float) -> None:
        node = parent.child(token)
        node.probability = probability
        if (reach := self._nodes.get(parent, 0.0) * probability) >= self._min_reach:
            self._nodes[node] = reach
        else:
            self._nodes.pop(node, None)
        for child in node.children.values():
            self._set_probability(node, child.token, child.probability)

    def _guess_under(self, node: Node) -> None:
        """Hang a run of guesses under a leaf, for as long as it stays likely."""
        drafted = [above.token for above in node.path()]
        reach = 1.0
        while node in self._nodes and self._open_ended(node):
            forced = self._tree.forced(drafted)
            guessed = self._lookup.follow(drafted) if forced is None else Guess(forced, 1.0)
            if guessed is None or (reach := reach * guessed.probability) < _MIN_GUESS_REACH:
                break
            self._set_probability(node, guessed.token, guessed.probability)
            node = node.child(guessed.token)
            drafted.append(node.token)

    def _open_ended(self, node: Node) -> bool:
        """Whether the cloud could use a hint under `node`."""
        if node.length + 1 >= self._opening.max_length or node.length - len(self._tree.tokens) >= _MAX_DEPTH:
            return False
        return node.parent is None or node.token not in self._ends

    def _wanted(self, node: Node) -> bool:
        """A cloud with hints of its own makes the guesses that no step has confirmed, and sooner."""
        if node.parent is None or self._held(node):
            return False
        return node.parent.logits is not None or not self._opening.cloud_hints

    def _held(self, node: Node) -> bool:
        """Whether the cloud holds this hint, and will for as long as one frame takes."""
        return node.sent is not None and self._sent - node.sent <= m.HINT_MEMORY - m.MAX_HINTS

    def _hint(self, node: Node) -> m.Hint:
        parent = node.parent
        assert parent is not None
        back = 0 if parent.parent is None or parent.sent is None else self._sent - parent.sent
        node.sent = self._sent
        self._sent += 1
        return m.Hint(back, node.token, min(int(node.probability * m.CONFIDENCES), m.CONFIDENCES - 1))
