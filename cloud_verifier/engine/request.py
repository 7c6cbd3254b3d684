"""The verifier's side of one request, as a state machine with no sockets, threads or clock."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from cloud_verifier.engine.hints import HintTree
from sqs_core.lattice import Proposal
from sqs_core.noise import text_hash
from sqs_core.verify import Rows, follow_hints, verify_round
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec, type_of
from sqs_core.wire.errors import Code, ProtocolError
from sqs_core.wire.info import Info


@dataclass(frozen=True)
class Plan:
    """What a request asks of one pass. `decide` touches no state, so it can run beside the model."""

    tokens: Sequence[int]
    start: int
    scored: int = 0
    guessed: tuple[int, ...] = ()  # The drafted tokens or hints that the pass checks.
    decide: Callable[[Rows], list[int]] = lambda _: []

    @property
    def rows(self) -> int:
        return len(self.tokens) - self.start


def read_open(frame: bytes, info: Info) -> m.Open:
    """Decode a request's first frame, and check it against the target."""
    opening = Codec(info.vocabulary.size).decode(frame) if type_of(frame) in (m.Open, None) else None
    if not isinstance(opening, m.Open):
        raise ProtocolError(Code.OUT_OF_ORDER, "the first message must be Open")
    if opening.target != int(info.target, 16) or opening.vocabulary != info.vocabulary.size:
        raise ProtocolError(Code.WRONG_TARGET, f"the verifier now serves another target ({info.model}): start again")
    if opening.max_length > info.context_length:
        raise ProtocolError(
            Code.INVALID_REQUEST, f"{opening.max_length} tokens do not fit the context of {info.context_length}"
        )
    if opening.prompt_length > (most := info.limits.get("prompt_tokens", info.context_length)):
        raise ProtocolError(Code.TOO_LARGE, f"a prompt of {opening.prompt_length} tokens is over the limit of {most}")
    if reason := opening.sampling.unsupported_reason(info.max_top_k):
        raise ProtocolError(Code.INVALID_REQUEST, reason)
    return opening


class Request:
    def __init__(self, opening: m.Open, info: Info, mode: m.Mode) -> None:
        self.opening, self.mode = opening, mode
        self.codec = Codec(opening.vocabulary, opening.resolution)
        self.tokens = list(opening.tokens)
        self.cached = 0  # How many of the tokens are in the KV cache.
        self.finish = m.Finish.NO
        self._ends = () if opening.ignore_eos else info.vocabulary.end_tokens
        self._text = text_hash(self.tokens) if mode == m.Mode.ROUNDS else 0
        self._round: list[Proposal] = []
        self._round_complete = self._evicted = False
        self._hints = HintTree(len(self.tokens))
        self._frames, self._heard_at = 0, 0.0

    @property
    def backlog(self) -> int:
        """Tokens to prefill before the last one can be scored."""
        return len(self.tokens) - 1 - self.cached

    @property
    def can_decide(self) -> bool:
        return self.mode == m.Mode.STREAM or self._round_complete

    @property
    def wants_pass(self) -> bool:
        return not self.finish and (self.can_decide or (self.backlog > 0 and not self._evicted))

    def lose_cache(self) -> None:
        """From now on it is rebuilt only when a round needs it, or an idle request would take its memory back."""
        self.cached, self._evicted = 0, True

    def receive(self, frame: bytes, now: float) -> None:
        match message := self.codec.decode(frame):
            case m.Hints() if self.mode == m.Mode.STREAM:
                self._hints.add(message)
                self._frames, self._heard_at = self._frames + 1, now
            case m.Draft() if not self.can_decide:
                if message.position != (len(self.tokens) + len(self._round)) % 256:
                    raise ProtocolError(Code.OUT_OF_ORDER, "this Draft does not start where the text ends")
                if len(self._round) + len(message.proposals) > m.MAX_ROUND:
                    raise ProtocolError(Code.TOO_LARGE, f"a round may have at most {m.MAX_ROUND} tokens")
                self._round += message.proposals
                self._round_complete = message.last
            case m.Alone() if not self.can_decide and not self._round:
                self.mode = m.Mode.STREAM
            case _:
                raise ProtocolError(Code.OUT_OF_ORDER, f"{type(message).__name__} is not allowed now")

    def offer(self) -> tuple[list[int], list[float]]:
        """The hints that the next pass could run, and the chance that each stands. None may delay a first token."""
        if self.mode != m.Mode.STREAM or self.backlog or len(self.tokens) == self.opening.prompt_length:
            return [], []
        return self._hints.offer(self._room - 1)

    def plan(self, chunk: int, hints: Sequence[int] = ()) -> Plan:
        """Plan a pass with at most `chunk` rows of prefill."""
        if self.backlog > chunk or not self.can_decide:
            return Plan(self.tokens[: self.cached + min(chunk, self.backlog)], self.cached)
        seed = self.opening.seed
        if self.mode == m.Mode.STREAM:
            guessed = tuple(hints)
            decide = partial(follow_hints, hints=guessed, seed=seed, position=len(self.tokens))
        else:
            guessed = tuple(proposal.token for proposal in self._round[: self._room])
            decide = partial(verify_round, proposals=tuple(self._round), seed=seed, text=self._text)
        fed = guessed[: self._room - 1]  # The text's last token needs no row of its own.
        return Plan([*self.tokens, *fed], self.cached, len(fed) + 1, guessed, decide)

    def apply(self, plan: Plan, decided: Sequence[int], now: float) -> m.Verdict | m.Tokens | None:
        """Commit what a pass decided, and return the message that tells the edge."""
        if not plan.scored:
            self.cached = len(plan.tokens)
            return None
        stop = next((index for index, token in enumerate(decided) if token in self._ends), None)
        tokens = tuple(decided if stop is None else decided[: stop + 1])
        self.tokens += tokens
        self.cached = len(self.tokens) - 1
        self._hints.commit(tokens)
        self.finish = m.Finish.STOP if stop is not None else m.Finish.NO if self._room else m.Finish.LENGTH
        if self.mode == m.Mode.STREAM:
            held_ms = min(m.MAX_HELD_MS, int(1000 * (now - self._heard_at))) if self._frames else 0
            return m.Tokens(tokens, len(plan.guessed), self._frames % 256, held_ms, self.finish)
        self._text = text_hash(tokens, self._text)
        self._round, self._round_complete = [], False
        return m.Verdict(len(tokens) - 1, tokens[-1], self.finish)

    @property
    def _room(self) -> int:
        return self.opening.max_length - len(self.tokens)
