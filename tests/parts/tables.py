"""Both state machines, joined on a virtual link, with models that are functions of the text."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from cloud_verifier.backends import Backend
from cloud_verifier.backends.samplers.reference import LogitDraws
from edge_runtime.drafting.timing import Timing
from edge_runtime.options import Options
from sqs_bench.simulation.draft import SimulatedDraft
from sqs_bench.simulation.edge import SimulatedEdge
from sqs_bench.simulation.run import simulate_request
from sqs_core.drafting.foreign import ForeignText
from sqs_core.model.shortlist import shortlist
from sqs_core.vocabulary import Vocabulary
from sqs_core.wire.info import Info
from sqs_core.wire.messages import MAX_TEXT

FAST_DRAFT = Timing(step=0.004, round_trip=0.02, target_pass=0.1, row=0.004)


class TableDraft(SimulatedDraft):
    def __init__(self, table, context=2**16, masks=True):
        self.context, self.masks = context, masks
        self._table = table

    def score(self, texts):
        logits = np.array([self._table(text) for text in texts], np.float32)
        return shortlist(logits) if self.for_hints and texts else logits


class TableBackend(Backend):
    """Its cache, too, holds the tokens themselves."""

    tokenizer_json = ""
    max_requests = 8
    max_rows = 1024
    chunk = 64

    def __init__(self, table, vocabulary, context=2**16, trees=True):
        self.info = Info("table", "fp64", "numpy", context, "0" * 16, vocabulary)
        self._table = table
        self._trees = trees

    def reserve(self, cap=0):
        return cap or 2**30

    def cache_bytes(self, length):
        return length

    def open(self, rank=0):
        return []

    def release(self, cache):
        cache.clear()

    def takes_trees(self, requests, repeatable):
        return self._trees

    def run(self, batch):
        return [LogitDraws(self.logits(rows), rows) for rows in batch]

    def logits(self, rows):
        rows.cache[rows.start :] = rows.tokens
        trunk = rows.cache[: rows.root + 1]
        return np.array([self._table(trunk + rows.guesses_to(row)) for row in range(rows.scored)])

    def keep(self, rows, path):
        rows.cache[rows.root :] = [rows.cache[rows.root + row] for row in path]


def made_up_pair(size, disagreement):
    """A draft and a target. Some positions are near certain and some wide open, and the draft adds noise to both."""

    def logits(text, noise):
        generator = np.random.default_rng(hash(tuple(text)) % 2**63)
        falling = -np.log(np.arange(1, size + 1)) * (1.2 + generator.exponential(2))
        return np.asarray(generator.permutation(falling) + noise * generator.standard_normal(size))

    return lambda text: logits(text, disagreement), lambda text: logits(text, 0)


def opening(size, count=8, prompt=(0,), seed=0, options=None, **changes):
    options = replace(options or Options.given({"temperature": 1, "scheme": "coupled"}), max_tokens=count)
    made = options.opening(Info("table", "", "", MAX_TEXT, "0", Vocabulary(size, "")), prompt)
    return replace(made, **{"request_id": 1, "seed": seed, "repeatable": False, **changes})


class WatchedEdge(SimulatedEdge):
    """Its outcome also has the draft's `steps`, and the `longest_queue` that followed the Open, in seconds.

    `tamper` takes each of the edge's messages, and lists what arrives in its place, each with a delay.
    """

    def __init__(self, tamper, *arguments):
        super().__init__(*arguments)
        self._tamper = tamper or (lambda message: [(0, message)])
        self._steps = self._longest_queue = 0

    def _run_draft(self):
        before = self._draft and self._draft.rows
        super()._run_draft()
        self._steps += before != (self._draft and self._draft.rows)

    def _uplink(self, asked, frame):
        self._longest_queue = max(self._longest_queue, self._uplink_free - self._clock.now)
        super()._uplink(asked, frame)

    def _arrives(self, asked, frame):
        if not asked.request:
            super()._arrives(asked, frame)
            return
        codec = asked.request.codec
        for delay, message in self._tamper(codec.decode(frame)):
            self._clock.after(delay, partial(super()._arrives, asked, codec.encode(message)))

    def _receive(self, asked, frame):
        asked.outcome.steps, asked.outcome.longest_queue = self._steps, self._longest_queue
        super()._receive(asked, frame)


def converse(
    draft,
    target,
    size,
    count,
    *,
    seed=0,
    prompt=(0,),
    ends=(),
    timing=FAST_DRAFT,
    tamper=None,
    backend=TableBackend,
    translation=None,
    **settings,
):
    options = Options.given({"temperature": 1, **settings})
    backend = backend(target, Vocabulary(size, "", end_tokens=ends))
    draft = draft if isinstance(draft, TableDraft | None) else TableDraft(draft)
    extra = {}
    made = opening(size, count, prompt, seed, options)
    if translation:
        extra["foreign"] = lambda: ForeignText.read(translation, made, None, draft.context)
    outcome = simulate_request(made, options, draft, backend, timing, make_edge=partial(WatchedEdge, tamper), **extra)
    first, last = outcome.times[0], outcome.times[-1]
    outcome.tokens_per_s = sum(time > first for time in outcome.times) / (last - first or math.inf)
    return outcome


def scripted(size, script, prompt_length=1):
    """A model that is all but sure of `script`, over and over."""

    def logits(text):
        row = np.zeros(size)
        row[script[(len(text) - prompt_length) % len(script)]] = 40
        return row

    return logits


def run_pass(engine, now=0):
    """Plan, run and commit the engine's next pass, which lasts as long as the engine expects. Return its batch."""
    plan = engine.plan(now)
    plan.run()
    engine.commit(plan, engine.costs.seconds(sum(len(rows.tokens) for rows in plan.batch.values())), now)
    return plan.batch
