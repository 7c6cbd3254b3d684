"""One request from prompt to result, with no sockets, threads or clock. It alone owns the tokens and the stats."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from edge_runtime import schemes
from edge_runtime.drafting import Connected, Event, Received, Report
from edge_runtime.options import SAMPLING, Options
from edge_runtime.results import Logprob, Origin, Piece, Result, Stats
from edge_runtime.text.answer import AnswerParser
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec
from sqs_core.wire.combinatorial import proposal_bits
from sqs_core.wire.errors import Code, ProtocolError
from sqs_core.wire.info import Info


class Session:
    """A transport feeds it frames, and a drafter proposals. It gives pieces to `deliver`, and events to `notify`."""

    def __init__(
        self,
        info: Info,
        opening: m.Open,
        options: Options,
        parser: AnswerParser,
        deliver: Callable[[Piece], None],
        now: float,
        prediction: Sequence[int] = (),
        stats: Stats | None = None,
    ) -> None:
        self.options = options
        self.end_tokens = (*(() if opening.ignore_eos else info.vocabulary.end_tokens), *options.stop_token_ids)
        self._whole = opening
        self.opening = self._until_minimum(opening) if options.min_tokens else opening
        self.answer: list[int] = []
        self.finish = m.Finish.NO
        self.ready = False  # Whether the verifier has accepted the request on this connection.
        self.last_token_at = now
        self.notify: Callable[[Event], None] = lambda _: None
        self.stats = stats or Stats()
        self.stats.prompt_tokens = opening.prompt_length
        self.stats.model = info.model
        self.stats.precision = info.precision
        self.stats.sampling = {name: getattr(opening.sampling, name) for name in SAMPLING}
        self._parser = parser
        self._deliver = deliver
        self._prediction = tuple(prediction)
        self._pieces: list[Piece] = []
        self._started_at = now
        self._first_count = 0  # Tokens that came in the first message.
        self._codec = Codec(opening.vocabulary, opening.resolution, opening.logprobs, opening.full_stats)
        self._write: Callable[[bytes], None] | None = None
        self._connection = 0
        self._handshake: list[Event] = []
        self._mode = opening.mode
        self._round: list[int] = []

    def resumed(self) -> m.Open:
        """The `Open` that carries on from the tokens so far. Those are ids, which no change of template can touch."""
        digest = 0 if self.answer else self.opening.digest
        return replace(self.opening, tokens=(*self.opening.tokens, *self.answer), digest=digest)

    def pass_minimum(self) -> bool:
        """Once `min_tokens` have come, the rest is asked for as after a broken link. Return whether there is a rest."""
        at_minimum = self.opening != self._whole and len(self.answer) == self.options.min_tokens
        self.opening = self._whole
        if goes_on := at_minimum and self.finish == m.Finish.LENGTH and self._room > 0:
            self.finish = m.Finish.NO
            self._handshake = []
        return goes_on

    def listen(self, notify: Callable[[Event], None]) -> None:
        """A drafter that starts from `resumed` in mid-answer first hears how the present connection began."""
        self.notify = notify
        for event in self._handshake:
            notify(event)

    def connect(self, write: Callable[[bytes], None], *, after_failure: bool = False) -> None:
        opening = self.resumed()
        self.stats.reconnects += after_failure
        self._write = write
        self._connection += 1
        self._mode = opening.mode
        self._round = []
        self.ready = False
        self.send(self._connection, opening)
        if opening.cloud_hints and self._prediction:
            self.send(self._connection, m.Prediction(self._prediction))
        self._handshake = [Connected(self._connection)]
        self.notify(self._handshake[-1])

    def disconnect(self) -> None:
        self._write = None

    def send(self, connection: int, message: m.Uplink) -> None:
        """Drop a message that was drafted for an earlier connection, since a new one starts with no round or hints."""
        if self._write is None or connection != self._connection:
            return
        codec = self._codec
        match message:
            case m.Draft(proposals=proposals):
                self._round += [proposal.token for proposal in proposals]
                sizes = [proposal_bits(len(each.lattice.ids), codec.vocabulary, codec.resolution) for each in proposals]
            case m.Hints(hints=hints):
                sizes = [codec.hint_bits(hint) for hint in hints]
            case _:
                sizes = []
        if isinstance(message, m.Alone):
            self._mode = m.Mode.STREAM
        frame = codec.encode(message)
        self.stats.drafted += len(sizes)
        self.stats.uplink_bits += sum(sizes)
        self.stats.uplink_bytes += len(frame)
        self._write(frame)

    def receive(self, frame: bytes, now: float) -> None:
        """Take a frame from the verifier. A `Failure` is raised."""
        self.stats.downlink_bytes += len(frame)
        last: Origin = "cloud"
        match message := self._codec.decode(frame):
            case m.Failure():
                raise ProtocolError(message.code, message.reason, message.retry_ms / 1000)
            case m.Ready() if not self.ready and message.mode == self.opening.mode:
                self.ready = True
                self._handshake.append(Received(message, (), now))
                self.notify(self._handshake[-1])
                return
            case m.Cached() if self.ready and message.tokens < self.opening.prompt_length + len(self.answer):
                if not self.answer:  # A request that resumes finds its own tokens there.
                    self.stats.cached_tokens = message.tokens
                return
            case m.Verdict() if self.ready and self._mode == m.Mode.ROUNDS and message.accepted <= len(self._round):
                tokens = (*self._round[: message.accepted], message.token)
                sources = (m.Source.DRAFT,) * message.accepted
                if message.accepted < len(self._round):  # A drafted token that ends the text comes back as `token`.
                    last = "corrected"
                    sources += (m.Source.DRAFT,) * (message.token == self._round[message.accepted])
                self.stats.verified += len(self._round)
                self._round = []
            case m.Tokens() if self.ready and self._mode == m.Mode.STREAM:
                tokens = message.tokens
                sources = message.sources
                if len(tokens) <= message.taken and not message.finish:
                    last = "corrected"
                self.stats.verified += message.taken
                self.stats.server_draft_s += message.draft_us / 1e6
                self.stats.drafted = max(self.stats.drafted, self.stats.verified)  # The cloud drafts too.
            case _:
                raise ProtocolError(Code.OUT_OF_ORDER, f"the verifier sent {type(message).__name__} out of turn")
        if len(tokens) + (not message.finish) > self._room:
            raise ProtocolError(Code.OUT_OF_ORDER, "the verifier went past the length that was asked for")
        self.stats.passes += 1
        self.notify(Received(message, tokens, now))
        self._commit(tokens, sources, last, now, message.logprobs)
        self.finish = self.finish or message.finish

    def go_local(self, draft: Info, cause: str) -> None:
        """From here on the draft writes the text, for as long as its context lasts."""
        self.opening, self._whole = (
            replace(each, max_length=min(each.max_length, draft.context_length)) for each in (self.opening, self._whole)
        )
        self.stats.local_from = len(self.answer)
        self.stats.note = cause
        if not self.answer:
            self.stats.model = draft.model
            self.stats.precision = draft.precision

    def receive_local(self, token: int, now: float) -> None:
        if not self.finish:
            self._commit([token], (), "local", now)

    def end_local(self) -> None:
        """The draft can write no more. In its own tokens, the text may fill its context sooner than in these."""
        self.finish = self.finish or m.Finish.LENGTH

    def record(self, report: Report) -> None:
        self.stats.note = self.stats.note or report.note
        self.stats.paper_bits += report.paper_bits

    def close(self) -> None:
        """Deliver the result or, if the answer is unfinished, just the text that was held back."""
        last = self._parser.flush()
        self._parser.check()
        self.stats.note = "; ".join(filter(None, [self._parser.note, self.stats.note]))
        if self.finish:
            self._deliver(replace(last, result=self._result([*self._pieces, last])))
        elif last.text or last.reasoning or last.tool_calls or last.call_delta:
            self._deliver(last)

    def _until_minimum(self, opening: m.Open) -> m.Open:
        biases = dict(opening.sampling.logit_bias) | dict.fromkeys(self.end_tokens, -100.0)
        sampling = replace(opening.sampling, logit_bias=tuple(sorted(biases.items())))
        length = min(opening.max_length, opening.prompt_length + self.options.min_tokens)
        return replace(opening, sampling=sampling, max_length=length)

    def _result(self, pieces: Sequence[Piece]) -> Result:
        calls = [call for piece in pieces for call in piece.tool_calls]
        stopped = self.finish == m.Finish.STOP or self._parser.stopped
        fell_back = self.options.scheme.uses_cloud and self.stats.local_from is not None  # Where it did, no seed says.
        return Result(
            text="".join(piece.text for piece in pieces),
            token_ids=self.answer,
            finish_reason="length" if not stopped else "tool_calls" if calls else "stop",
            scheme=schemes.reported(self.options.scheme, self.stats.local_from == 0).name,
            seed=self.opening.seed if self.options.must_repeat and not fell_back else None,
            stats=self.stats,
            stop_string=self._parser.stops.found,
            reasoning="".join(piece.reasoning for piece in pieces),
            tool_calls=calls,
            logprobs=None if self.opening.logprobs is None else [piece.logprob for piece in pieces if piece.logprob],
        )

    @property
    def _room(self) -> int:
        return self.opening.max_length - self.opening.prompt_length - len(self.answer)

    def _logprob(self, token: int, logprob: float, top: Sequence[tuple[int, float]] = ()) -> Logprob:
        spelt = self._parser.token_bytes(token)
        others = tuple(self._logprob(*other) for other in top)
        return Logprob(token, spelt.decode(errors="replace"), tuple(spelt), logprob, others)

    def _commit(
        self,
        tokens: Sequence[int],
        sources: Sequence[m.Source],
        last: Origin,
        now: float,
        logprobs: Sequence[m.TokenLogprobs] = (),
    ) -> None:
        """Each token that has a source was accepted. At most one follows those, and its origin is `last`."""
        stats = self.stats
        for index, token in enumerate(tokens):
            source = sources[index].name.lower() if index < len(sources) else None
            if source:
                stats.accepted += 1
                stats.accepted_from[source] = stats.accepted_from.get(source, 0) + 1
            else:
                stats.resampled += last == "corrected"
            self.answer.append(token)
            self._parser.stops.is_armed = len(self.answer) > self.options.min_tokens
            piece = self._parser.push(token, hidden=token in self.end_tokens)
            logprob = self._logprob(token, logprobs[index].logprob, logprobs[index].top) if logprobs else None
            origin = "accepted" if source else last
            self._pieces.append(replace(piece, token_id=token, origin=origin, source=source, logprob=logprob))
            self._deliver(self._pieces[-1])
            if token in self.end_tokens or self._parser.stopped:
                self.finish = m.Finish.STOP
                break
        if not self._room and not self.finish:
            self.finish = m.Finish.LENGTH
        stats.tokens = len(self.answer)
        self.last_token_at = now
        seconds = max(now - self._started_at, 1e-6)
        if self._first_count:
            stats.tokens_per_s = (stats.tokens - self._first_count) / max(seconds - stats.first_token_s, 1e-6)
        else:
            self._first_count = stats.tokens
            stats.first_token_s = seconds
            stats.tokens_per_s = stats.tokens / seconds  # The only rate that there is, should no more tokens come.
