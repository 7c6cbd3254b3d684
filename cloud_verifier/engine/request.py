"""The verifier's side of one request, as a state machine with no sockets, threads or clock."""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from cloud_verifier.backends import Rows, chain
from cloud_verifier.engine.caches import Lease, Scope
from cloud_verifier.engine.hints.draft import DraftHints
from cloud_verifier.engine.hints.memory import HintMemory
from cloud_verifier.engine.hints.mixture import TOP, Mixture, Top
from cloud_verifier.engine.hints.ranking import Hint, Offer, likeliest
from cloud_verifier.engine.masks import MaskedTree, MaskJob
from sqs_core.errors import ModelError
from sqs_core.method.lattice import Proposal
from sqs_core.method.noise import position_keys, text_hash
from sqs_core.method.verify import Draws, follow_hints, resample_keys, verify_round
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec, type_of
from sqs_core.wire.errors import Code, ProtocolError
from sqs_core.wire.info import Info

_MAX_UNSENT = 16  # Messages. A reader this far behind gets no passes until it catches up.
_KEY_BLOCK = 256  # Noise keys are made this many at a time.
_REJECTED_TOPS = 4  # The cloud's hints learn from this many of a pass's rejected rows too.
_numbers = count()


class Decision(NamedTuple):
    """What a pass made of one request's rows."""

    path: Sequence[int] = ()  # The scored rows to keep.
    tokens: Sequence[int] = ()  # A chunk of prefill has none.
    tops: Sequence[Top] = ()
    logprobs: Sequence[m.TokenLogprobs] = ()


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
    if opening.prompt_length > (most := info.longest_prompt):
        raise ProtocolError(Code.TOO_LARGE, f"a prompt of {opening.prompt_length} tokens is over the limit of {most}")
    if opening.grammar and opening.ignore_eos:
        raise ProtocolError(Code.INVALID_REQUEST, "ignore_eos cannot go with a grammar: nothing can follow its end")
    return opening


class Request:
    def __init__(self, opening: m.Open, info: Info, owner: int = 0, memory: HintMemory | None = None) -> None:
        """With no `memory`, the cloud's hints learn from this request alone."""
        self.opening = opening
        self.number = next(_numbers)
        self.owner = owner  # The API key.
        self.scope = Scope(owner, opening.scope)
        self.codec = Codec(opening.vocabulary, opening.resolution, opening.logprobs)
        self.tokens = list(opening.tokens)
        self.finish = m.Finish.NO
        self.unsent = deque[m.Downlink]()
        self.lease: Lease | None = None
        self.cached = 0  # How many of the tokens are in the lease's cache.
        self.last_pass = -1
        self.last_pass_at = 0.0
        self._streams = opening.mode != m.Mode.ROUNDS
        self._keys: list[int] = []
        self._keys_from = 0
        self._ends = () if opening.ignore_eos else info.vocabulary.end_tokens
        self._prefix_hash = 0 if self._streams else text_hash(self.tokens)
        self._round: list[Proposal] = []
        self._round_complete = False
        self._evicted = False
        self._draft_hints = DraftHints(self.tokens, reuse=opening.cloud_hints)
        self._mixture: Mixture | None = None
        if opening.cloud_hints:
            self._mixture = Mixture(opening, self.tokens, self._draft_hints, (memory or HintMemory()).of(self.scope))
        self._frames = 0  # Of hints.
        self._heard_at = 0.0
        self._masked: MaskedTree | None = None  # With a grammar, no row is scored before this has come.
        self._mask_job_out = False

    @property
    def mode(self) -> m.Mode:
        return m.Mode.STREAM if self._streams else m.Mode.ROUNDS

    @property
    def backlog(self) -> int:
        """Tokens to prefill before the last one can be scored."""
        return len(self.tokens) - 1 - self.cached

    @property
    def can_decide(self) -> bool:
        return self._round_complete or self._streams

    @property
    def wants_pass(self) -> bool:
        return not self.finish and (self.can_decide or (self.backlog > 0 and not self._evicted))

    @property
    def ready(self) -> bool:
        return self.wants_pass and len(self.unsent) < _MAX_UNSENT and (not self._lacks_masks or self.backlog > 0)

    @property
    def needs_mask_job(self) -> bool:
        return self._lacks_masks and self.can_decide and not self._mask_job_out and not self.finish

    def mask_job(self, branching: bool, thorough: bool, least_chance: float) -> MaskJob:
        """What to ask of its grammar before the next pass. Give the result to `take_masks`."""
        self._mask_job_out = True
        opening = self.opening
        job = MaskJob(self.number, opening.grammar, self.tokens[opening.prompt_length :])
        if not self._streams:
            return job._replace(round=[proposal.token for proposal in self._round[: self._room - 1]])
        ranked = likeliest([self._unmasked_offer(self._hint_limit, branching, thorough)], least_chance)
        hints = [(parent, token, -negated) for negated, _, token, parent, _ in ranked]
        return job._replace(hints=hints, limit=self._hint_limit, adds_forced=opening.cloud_hints)

    def take_masks(self, masked: MaskedTree) -> None:
        self._masked = masked
        self._mask_job_out = False

    def lose_cache(self) -> None:
        """From now on it is rebuilt only when a round needs it, or an idle request would take its memory back."""
        self.lease = None
        self.cached = 0
        self._evicted = True

    def learn(self, most_indexed: int) -> None:
        """Bring the cloud's sources of hints up to date. Its pass may be running."""
        if self._mixture:
            self._mixture.learn(most_indexed)

    def end(self) -> None:
        """Leave its text to the hints of its scope's later requests."""
        if self._mixture:
            self._mixture.end()

    def receive(self, frame: bytes, now: float) -> None:
        """`take` for a frame. A server decodes first, so as not to hold the engine meanwhile."""
        self.take(self.codec.decode(frame), now)

    def take(self, message: m.Message, now: float) -> None:
        """Take in a message that follows the Open."""
        match message:
            case m.Hints() if self._streams:
                self._draft_hints.add(message)
                self._frames += 1
                self._heard_at = now
            case m.Prediction():
                if self._mixture:
                    self._mixture.predict(message.tokens)
            case m.Draft() if not self.can_decide:
                if message.position != (len(self.tokens) + len(self._round)) % 256:
                    raise ProtocolError(Code.OUT_OF_ORDER, "this Draft does not start where the text ends")
                if len(self._round) + len(message.proposals) > m.MAX_ROUND:
                    raise ProtocolError(Code.TOO_LARGE, f"a round may have at most {m.MAX_ROUND} tokens")
                self._round += message.proposals
                self._round_complete = message.last
            case m.Alone() if not self.can_decide and not self._round:
                self._streams = True
            case _:
                raise ProtocolError(Code.OUT_OF_ORDER, f"{type(message).__name__} is not allowed now")

    def plan(self, chunk: int) -> Rows:
        """The rows of its next pass, with at most `chunk` of prefill, and as yet no hints."""
        assert self.lease is not None
        opening = self.opening
        text = self.tokens
        parents: Sequence[int] = ()
        keys: Sequence[int] = ()
        proposals: Sequence[Proposal] = ()
        if (backlog := self.backlog) > chunk or not self.can_decide or self._lacks_masks:
            tokens = text[self.cached : self.cached + min(chunk, backlog)]
        elif self._streams:
            tokens = text[self.cached :]
            parents = (-1,)
            keys = self._keys_ahead(1)
        else:
            most = min(self._room, len(self._masked.masks)) if self._masked else self._room
            proposals = self._round[:most]
            fed = self._round[: most - 1]  # Neither the text's last token nor a forbidden one needs a row of its own.
            tokens = text[self.cached :] + [proposal.token for proposal in fed]
            parents = chain(len(fed) + 1)
            keys = resample_keys(fed, opening.seed, self._prefix_hash)
        settings = opening.sampling, opening.prompt_length, opening.repeatable
        top = max(opening.logprobs, 1) if opening.logprobs is not None and parents else 0
        mask = self._masked.masks[: len(parents)] if self._masked and parents else None
        return Rows(self.lease.cache, text, self.cached, tokens, parents, keys, *settings, proposals, mask, top)

    def top_for_hints(self, rows: Rows) -> int:
        """How many of each row's likeliest tokens the cloud's hints would learn from."""
        return TOP if self._mixture and self._streams and rows.parents else 0

    def offer(self, branching: bool, thorough: bool = True) -> Offer:
        """The hints that the next pass could run."""
        if self._masked:
            return self._masked.offer(self._hint_limit, branching)
        return self._unmasked_offer(0 if self._lacks_masks else self._hint_limit, branching, thorough)

    def _unmasked_offer(self, limit: int, branching: bool, thorough: bool) -> Offer:
        if self._mixture:
            return self._mixture.offer(limit, branching, thorough, self._keys_ahead(limit))
        return self._draft_hints.offer(limit, branching)

    def add_hints(self, rows: Rows, hints: Sequence[Hint]) -> None:
        """Hang the first hints of an offer under the one row that was planned."""
        _, _, tokens, parents, depths = zip(*hints, strict=True)
        keys = self._keys_ahead(1 + len(hints))
        rows.tokens = (*rows.tokens, *tokens)
        rows.parents = (-1, *parents)
        rows.keys = (keys[0], *map(keys.__getitem__, depths))
        if self._masked:
            rows.mask = self._masked.masks_of(tokens, parents)

    def decide(self, rows: Rows, draws: Draws) -> Decision:
        """It changes nothing, so any thread may call it."""
        if self._streams:
            path, tokens = follow_hints(draws, rows.guesses, rows.parents)
            tops = _read_tops(rows, draws, path) if self._mixture and rows.top else ()
            return Decision(path, tokens, tops, self._read_logprobs(draws, path, tokens))
        tokens = verify_round(draws, rows.scored, rows.proposals, self.opening.seed, self._prefix_hash)
        return Decision(range(len(tokens)), tokens, (), self._read_logprobs(draws, range(len(tokens)), tokens))

    def _read_logprobs(self, draws: Draws, path: Sequence[int], tokens: Sequence[int]) -> list[m.TokenLogprobs]:
        if (alternatives := self.opening.logprobs) is None:
            return []
        entries = []
        for row, token in zip(path, tokens, strict=True):
            ids, values = draws.top(row)
            pairs = zip(ids[:alternatives].tolist(), values[:alternatives].tolist(), strict=True)
            top = tuple((other, min(value, 0.0)) for other, value in pairs if math.isfinite(value))
            entries.append(m.TokenLogprobs(min(draws.logprob(row, token), 0.0), top))  # Rounding can pass 0.
        return entries

    def commit(self, rows: Rows, decision: Decision, now: float) -> m.Tokens | m.Verdict | None:
        """Take in what a pass decided, and queue and return the message that tells the edge."""
        tokens = decision.tokens
        for index, token in enumerate(tokens):
            if token in self._ends:
                tokens = tokens[: index + 1]
                self.finish = m.Finish.STOP
                break
        self.tokens += tokens
        if not tokens:
            self.cached = rows.end
            return None
        self.cached = len(self.tokens) - 1
        self._draft_hints.commit(tokens)
        sources = self._mixture.commit(tokens, decision.tops) if self._mixture else ()
        if self._masked and self._streams and sources:
            forced = self._masked.were_forced(tokens[:-1])
            sources = tuple(m.Source.GRAMMAR if sure else other for sure, other in zip(forced, sources, strict=True))
        self._masked = None
        logprobs = tuple(decision.logprobs[: len(tokens)])
        if not self._room and not self.finish:
            self.finish = m.Finish.LENGTH
        message: m.Tokens | m.Verdict
        if self._streams:
            held_ms = min(m.MAX_HELD_MS, int(1000 * (now - self._heard_at))) if self._frames else 0
            frames = self._frames % 256
            message = m.Tokens(tuple(tokens), rows.scored - 1, frames, held_ms, self.finish, sources, logprobs)
        else:
            self._prefix_hash = text_hash(tokens, self._prefix_hash)
            self._round = []
            self._round_complete = False
            message = m.Verdict(len(tokens) - 1, tokens[-1], self.finish, logprobs)
        self.unsent.append(message)
        return message

    def _keys_ahead(self, count: int) -> list[int]:
        """The noise keys of the next `count` positions of a stream."""
        first = len(self.tokens) - self._keys_from
        if first + count > len(self._keys):
            self._keys_from = len(self.tokens)
            self._keys = position_keys(self.opening.seed, len(self.tokens), _KEY_BLOCK)
            first = 0
        return self._keys[first : first + count]

    @property
    def _lacks_masks(self) -> bool:
        return self._masked is None and bool(self.opening.grammar)

    @property
    def _hint_limit(self) -> int:
        """No hint may delay a first token."""
        under_way = self._streams and self.opening.prompt_length <= self.cached == len(self.tokens) - 1
        return min(self._room - 1, m.MAX_ROUND) if under_way else 0

    @property
    def _room(self) -> int:
        return self.opening.max_length - len(self.tokens)


def _read_tops(rows: Rows, draws: Draws, path: Sequence[int]) -> list[Top]:
    """The likeliest tokens of the first few rejected rows, and then of the rows on `path`."""
    rejected = [row for row in range(1, min(rows.scored, len(path) + _REJECTED_TOPS)) if row not in path]
    fed = rows.tokens[rows.root - rows.start :]
    tops = []
    for row in (*rejected[:_REJECTED_TOPS], *path):
        with suppress(ModelError):  # A row that the text does not pass through must not fail the request.
            ids, log_probabilities = draws.top(row)
            if len(ids):
                before = fed[rows.parents[row]] if row else rows.text[max(0, rows.root - 1)]
                tops.append((before, fed[row], ids[:TOP], log_probabilities[:TOP]))
    return tops
