"""The verifier's side of one request: its text, its cache, its grammar and its replies. A `Strategy` does the rest."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import count

from cloud_verifier.backends import Rows
from cloud_verifier.engine.caches import Lease
from cloud_verifier.engine.hints.memory import ScopeMemory
from cloud_verifier.engine.hints.ranking import likeliest
from cloud_verifier.engine.hints.source import HintSource
from cloud_verifier.engine.masks import MaskedTree, MaskJob
from cloud_verifier.engine.rounds import Rounds
from cloud_verifier.engine.strategy import Decision, Strategy
from cloud_verifier.engine.stream import Stream
from sqs_core.method.verify import Draws
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec, type_of
from sqs_core.wire.errors import Code, ProtocolError
from sqs_core.wire.info import Info

MAX_UNSENT = 16  # Messages. A reader this far behind gets no passes until it catches up.
_numbers = count()


def read_open(frame: bytes, info: Info) -> m.Open:
    """Decode a request's first frame, and check it against the target."""
    opening = Codec(info.vocabulary.size).decode(frame) if type_of(frame) in (m.Open, None) else None
    if not isinstance(opening, m.Open):
        raise ProtocolError(Code.OUT_OF_ORDER, "the first message must be Open")
    if opening.target != int(info.target, 16) or opening.vocabulary != info.vocabulary.size:
        raise ProtocolError(Code.WRONG_TARGET, f"the verifier now serves another target ({info.model}): start again")
    if opening.digest and f"{opening.digest:016x}" != info.digest:
        raise ProtocolError(Code.WRONG_TARGET, f"the tokenizer, template or limits of {info.model} have changed")
    if opening.max_length > info.context_length:
        raise ProtocolError(
            Code.INVALID_REQUEST, f"{opening.max_length} tokens do not fit the context of {info.context_length}"
        )
    if opening.prompt_length > (limit := info.longest_prompt):
        raise ProtocolError(Code.TOO_LARGE, f"a prompt of {opening.prompt_length} tokens is over the limit of {limit}")
    if opening.grammar and opening.ignore_eos:
        raise ProtocolError(Code.INVALID_REQUEST, "ignore_eos cannot go with a grammar: nothing can follow its end")
    return opening


class Request:
    def __init__(
        self, opening: m.Open, end_tokens: Sequence[int], memory: ScopeMemory, sources: Sequence[type[HintSource]]
    ) -> None:
        self.opening = opening
        self.number = next(_numbers)
        self.memory = memory
        self.scope = memory.scope
        self.codec = Codec(opening.vocabulary, opening.resolution, opening.logprobs, opening.full_stats)
        self.tokens = list(opening.tokens)
        self.active = True  # Until the engine ends it.
        self.finish = m.Finish.NO
        self.unsent = deque[m.Downlink]()
        self.lease: Lease | None = None
        self.cached = 0  # How many of the tokens are in the lease's cache.
        self.reused = 0  # How many of those it found there.
        self.may_park = True  # Whether that cache may serve a later request.
        self.hint_limit = m.MAX_ROUND  # The backend's, as of its latest pass.
        self.last_pass = -1
        self.last_pass_at = 0.0
        self.lag = 0.0  # In tokens, how far others' hints have set it behind plain streaming.
        self.mask_seconds: float | None = None  # What its latest mask job took.
        self._sources = sources
        self.end_tokens = () if opening.ignore_eos else end_tokens
        self._evicted = False
        self._mask_job_out = False
        self.stream: Stream | None = None  # Its strategy, if it is that one.
        self.strategy: Strategy = Rounds(opening, self.tokens) if opening.mode == m.Mode.ROUNDS else self._new_stream()

    @property
    def to_prefill(self) -> int:
        """Tokens to prefill before the last one can be scored."""
        return len(self.tokens) - 1 - self.cached

    @property
    def wants_pass(self) -> bool:
        return not self.finish and (self.strategy.can_decide or (self.to_prefill > 0 and not self._evicted))

    @property
    def ready(self) -> bool:
        return self.wants_pass and len(self.unsent) < MAX_UNSENT and (not self._lacks_masks or self.to_prefill > 0)

    @property
    def max_hints(self) -> int:
        """In its next pass. No hint may delay a first token."""
        under_way = self.opening.prompt_length <= self.cached == len(self.tokens) - 1
        return min(self._room - 1, self.hint_limit) if under_way else 0

    @property
    def may_step(self) -> bool:
        """Whether the verifier's draft could still add to its next pass. A grammar's job fixes that pass's hints."""
        return self.max_hints > 0 and not (self._mask_job_out or self.strategy.masked)

    @property
    def needs_mask_job(self) -> bool:
        return self._lacks_masks and self.strategy.can_decide and not self._mask_job_out and not self.finish

    def mask_job(self, branching: bool, use_weak_evidence: bool, min_probability: float) -> MaskJob:
        """What to ask of its grammar before the next pass. Give the result to `take_masks`."""
        self._mask_job_out = True
        opening = self.opening
        job = MaskJob(self.number, opening.grammar, self.tokens[opening.prompt_length :])
        if isinstance(self.strategy, Rounds):
            return job._replace(round=[proposal.token for proposal in self.strategy.proposals[: self._room - 1]])
        assert self.stream is not None
        ranked = likeliest([self.stream.hints(self.max_hints, branching, use_weak_evidence)], min_probability)
        hints = [(parent, token, -negated) for negated, _, token, parent, _ in ranked]
        return job._replace(hints=hints, max_hints=self.max_hints, adds_forced=opening.cloud_hints)

    def take_masks(self, masked: MaskedTree, seconds: float = 0.0) -> None:
        self.strategy.masked = masked
        self.mask_seconds = seconds
        self._mask_job_out = False

    def lose_cache(self) -> None:
        """From now on it is rebuilt only when a round needs it, or an idle request would take its memory back."""
        self.lease = None
        self.cached = 0
        self._evicted = True

    def take(self, message: m.Message, now: float) -> None:
        """Take in a message that follows the Open."""
        strategy = self.strategy
        between_rounds = isinstance(strategy, Rounds) and not (strategy.can_decide or strategy.proposals)
        if isinstance(message, m.Alone) and between_rounds:
            self.strategy = self._new_stream()
        else:
            strategy.take(message, now)

    def next_rows(self, chunk: int) -> Rows:
        """The rows of its next pass, with at most `chunk` of prefill, and as yet no hints."""
        assert self.lease is not None
        opening = self.opening
        strategy = self.strategy
        to_prefill = self.to_prefill
        scores = to_prefill <= chunk and strategy.can_decide and not self._lacks_masks
        tokens = self.tokens[self.cached : self.cached + min(chunk, to_prefill) + scores]
        settings = opening.sampling, opening.prompt_length, opening.repeatable
        rows = Rows(self.lease.cache, self.tokens, self.cached, tokens, (), (), *settings)
        if scores:
            strategy.score(rows)
            if strategy.masked:
                rows.mask = strategy.masked.masks[: rows.scored]
            if opening.logprobs is None:
                rows.normalised = False
            else:
                rows.top = max(opening.logprobs, 1)
        return rows

    def decide(self, rows: Rows, draws: Draws) -> Decision:
        """It changes nothing, so any thread may call it."""
        decision = self.strategy.decide(rows, draws)
        if (alternatives := self.opening.logprobs) is None:
            return decision
        entries = []
        for row, token in zip(decision.path, decision.tokens, strict=True):
            ids, values = draws.top(row)
            pairs = zip(ids[:alternatives].tolist(), values[:alternatives].tolist(), strict=True)
            top = tuple((other, min(value, 0.0)) for other, value in pairs if math.isfinite(value))
            entries.append(m.TokenLogprobs(min(draws.logprob(row, token), 0.0), top))  # Rounding can pass 0.
        return decision._replace(logprobs=entries)

    def commit(self, rows: Rows, decision: Decision, now: float) -> m.Tokens | m.Verdict | None:
        """Take in what a pass decided, and queue and return the message that tells the edge."""
        if not decision.tokens:
            self.cached = rows.end
            return None
        for length, token in enumerate(decision.tokens, 1):
            if token in self.end_tokens:
                decision = decision._replace(tokens=decision.tokens[:length], logprobs=decision.logprobs[:length])
                self.finish = m.Finish.STOP
                break
        if self.reused and self.opening.full_stats and len(self.tokens) == len(self.opening.tokens):
            self.unsent.append(m.Cached(self.reused))
        self.tokens += decision.tokens
        self.cached = len(self.tokens) - 1
        if not self._room and not self.finish:
            self.finish = m.Finish.LENGTH
        message = self.strategy.commit(rows, decision, self.finish, now)
        self.strategy.masked = None
        self.unsent.append(message)
        return message

    def _new_stream(self) -> Stream:
        self.stream = Stream(self.opening, self.tokens, self.memory, self._sources)
        return self.stream

    @property
    def _lacks_masks(self) -> bool:
        """With a grammar, no row is scored before its masks have come."""
        return self.strategy.masked is None and bool(self.opening.grammar)

    @property
    def _room(self) -> int:
        return self.opening.max_length - len(self.tokens)
