"""Messages to frames and back. Any bytes are either refused, or decode to a message that encodes to those bytes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sqs_core.wire import messages as m
from sqs_core.wire.bits import BitReader, BitWriter, width
from sqs_core.wire.combinatorial import read_proposal, write_proposal
from sqs_core.wire.errors import Code, ProtocolError, malformed
from sqs_core.wire.opening import read_open, write_open

_SOURCE_BITS = 3
_TOP_BITS = 5


@dataclass(frozen=True)
class Codec:
    """Holds the fields of `Open` on which the layout of later frames depends."""

    vocabulary: int
    resolution: int = 1
    logprobs: int | None = None
    full_stats: bool = False

    @cached_property
    def token_bits(self) -> int:
        return width(self.vocabulary)

    def hint_bits(self, hint: m.Hint) -> int:
        return 2 * (hint.parent + 1).bit_length() - 1 + self.token_bits + 4

    def encode(self, message: m.Message) -> bytes:
        tag, write, _ = _FORMATS[type(message)]
        writer = BitWriter()
        writer.write(tag, 8)
        write(self, writer, message)
        return writer.finish()

    def decode(self, frame: bytes) -> m.Message:
        if len(frame) > m.MAX_FRAME:
            raise ProtocolError(Code.TOO_LARGE, f"a frame of {len(frame)} bytes is over the limit of {m.MAX_FRAME}")
        reader = BitReader(frame)
        if (tag := reader.read(8)) not in _READERS:
            raise malformed(f"there is no message of type {tag:#04x}")
        message = _READERS[tag](self, reader)
        reader.finish()
        return message

    def _write_draft(self, writer: BitWriter, message: m.Draft) -> None:
        writer.write(message.position, 8)
        writer.write(message.last, 1)
        writer.write(len(message.proposals), 7)
        for proposal in message.proposals:
            write_proposal(writer, proposal, self.vocabulary, self.resolution)

    def _read_draft(self, reader: BitReader) -> m.Draft:
        position = reader.read(8)
        last = bool(reader.read(1))
        count = reader.read_within(7, 0 if last else 1, m.MAX_ROUND, "the number of proposals")
        proposals = tuple(read_proposal(reader, self.vocabulary, self.resolution) for _ in range(count))
        return m.Draft(position, proposals, last)

    def _write_hints(self, writer: BitWriter, message: m.Hints) -> None:
        writer.write(message.anchor, 8)
        writer.write(len(message.hints) - 1, width(m.MAX_HINTS))
        for hint in message.hints:
            writer.write_gamma(hint.parent + 1)
            writer.write(hint.token, self.token_bits)
            writer.write(hint.confidence, 4)

    def _read_hints(self, reader: BitReader) -> m.Hints:
        anchor = reader.read(8)
        count = 1 + reader.read(width(m.MAX_HINTS))
        hints = []
        for _ in range(count):
            parent = reader.read_gamma(m.HINT_MEMORY + 1, "a hint's parent") - 1
            token, confidence = divmod(reader.read(self.token_bits + 4), 16)
            if token >= self.vocabulary:
                raise malformed("a token is out of range")
            hints.append(m.Hint(parent, token, confidence))
        return m.Hints(anchor, tuple(hints))

    def _write_prediction(self, writer: BitWriter, message: m.Prediction) -> None:
        writer.write(len(message.tokens), 24)
        writer.write_many(message.tokens, self.token_bits)

    def _read_prediction(self, reader: BitReader) -> m.Prediction:
        count = reader.read_within(24, 1, m.MAX_PREDICTION, "the prediction's length")
        return m.Prediction(reader.read_many(count, self.vocabulary, "a token"))

    def _write_ready(self, writer: BitWriter, message: m.Ready) -> None:
        writer.write(message.mode, 8)
        writer.write(message.pass_us, 32)
        writer.write(message.row_us, 32)

    def _read_ready(self, reader: BitReader) -> m.Ready:
        return m.Ready(m.Mode(reader.read_within(8, 0, m.Mode.ROUNDS, "the mode")), reader.read(32), reader.read(32))

    def _write_cached(self, writer: BitWriter, message: m.Cached) -> None:
        writer.write(message.tokens, 24)

    def _read_cached(self, reader: BitReader) -> m.Cached:
        return m.Cached(reader.read_within(24, 1, m.MAX_TEXT, "the number of cached tokens"))

    def _write_verdict(self, writer: BitWriter, message: m.Verdict) -> None:
        writer.write(message.finish, 2)
        writer.write(message.accepted, 6)
        writer.write(message.token, self.token_bits)
        self._write_logprobs(writer, message.logprobs)

    def _read_verdict(self, reader: BitReader) -> m.Verdict:
        finish = m.Finish(reader.read_below(len(m.Finish), "the finish"))
        accepted = reader.read_within(6, 0, m.MAX_ROUND, "the number accepted")
        return m.Verdict(accepted, self._read_token(reader), finish, self._read_logprobs(reader, accepted + 1))

    def _write_tokens(self, writer: BitWriter, message: m.Tokens) -> None:
        writer.write(message.finish, 2)
        writer.write(message.taken, 6)
        writer.write(len(message.tokens), 6)
        writer.write(message.held_ms, 10)
        writer.write(message.frames, 8)
        writer.write_many(message.tokens, self.token_bits)
        writer.write_many(message.sources, _SOURCE_BITS)
        self._write_logprobs(writer, message.logprobs)
        if self.full_stats:
            writer.write(message.draft_us, 24)

    def _read_tokens(self, reader: BitReader) -> m.Tokens:
        finish = m.Finish(reader.read_below(len(m.Finish), "the finish"))
        taken = reader.read_within(6, 0, m.MAX_ROUND, "the number of hints taken")
        count = reader.read_within(6, 1, taken + 1, "the number of tokens")
        held_ms = reader.read(10)
        frames = reader.read(8)
        tokens = tuple(self._read_token(reader) for _ in range(count))
        sources = tuple(m.Source(reader.read(_SOURCE_BITS)) for _ in range(count - 1))
        logprobs = self._read_logprobs(reader, count)
        draft_us = reader.read(24) if self.full_stats else 0
        return m.Tokens(tokens, taken, frames, held_ms, finish, sources, logprobs, draft_us)

    def _write_logprobs(self, writer: BitWriter, entries: Sequence[m.TokenLogprobs]) -> None:
        for entry in entries:
            writer.write_float32(entry.logprob)
            writer.write(len(entry.top), _TOP_BITS)
            for token, logprob in entry.top:
                writer.write(token, self.token_bits)
                writer.write_float32(logprob)

    def _read_logprobs(self, reader: BitReader, count: int) -> tuple[m.TokenLogprobs, ...]:
        if self.logprobs is None:
            return ()
        entries = []
        for _ in range(count):
            logprob = _read_logprob(reader)
            alternatives = reader.read_within(_TOP_BITS, 0, self.logprobs, "the number of alternatives")
            top = tuple((self._read_token(reader), _read_logprob(reader)) for _ in range(alternatives))
            entries.append(m.TokenLogprobs(logprob, top))
        return tuple(entries)

    def _write_failure(self, writer: BitWriter, message: m.Failure) -> None:
        writer.write(message.code, 8)
        writer.write(message.retry_ms, 32)
        writer.write_bytes(message.reason.encode(errors="replace")[: m.MAX_REASON].decode(errors="ignore").encode())

    def _read_failure(self, reader: BitReader) -> m.Failure:
        code = reader.read(8)
        retry_ms = reader.read(32)
        if reader.remaining > 8 * m.MAX_REASON:
            raise malformed("the reason is too long")
        try:
            return m.Failure(code, reader.read_bytes(reader.remaining // 8).decode(), retry_ms)
        except UnicodeDecodeError:
            raise malformed("the reason is not UTF-8") from None

    def _read_token(self, reader: BitReader) -> int:
        return reader.read_below(self.vocabulary, "a token")


def _read_logprob(reader: BitReader) -> float:
    if not -math.inf < (value := reader.read_float32()) <= 0:  # NaN fails too.
        raise malformed("a log-probability is out of range")
    return value


_Write = Callable[[Codec, BitWriter, Any], None]
_Read = Callable[[Codec, BitReader], m.Message]
_FORMATS: dict[type, tuple[int, _Write, _Read]] = {
    m.Open: (0x01, lambda _, writer, message: write_open(writer, message), lambda _, reader: read_open(reader)),
    m.Draft: (0x02, Codec._write_draft, Codec._read_draft),
    m.Hints: (0x03, Codec._write_hints, Codec._read_hints),
    m.Alone: (0x04, lambda *_: None, lambda *_: m.Alone()),
    m.Cancel: (0x05, lambda *_: None, lambda *_: m.Cancel()),
    m.Prediction: (0x06, Codec._write_prediction, Codec._read_prediction),
    m.Ready: (0x81, Codec._write_ready, Codec._read_ready),
    m.Verdict: (0x82, Codec._write_verdict, Codec._read_verdict),
    m.Tokens: (0x83, Codec._write_tokens, Codec._read_tokens),
    m.Cached: (0x84, Codec._write_cached, Codec._read_cached),
    m.Failure: (0x8F, Codec._write_failure, Codec._read_failure),
}
_READERS = {tag: read for tag, _, read in _FORMATS.values()}
_TYPES = {bytes([tag]): kind for kind, (tag, _, _) in _FORMATS.items()}


def type_of(frame: bytes) -> type | None:
    """The message that a frame claims to be, without decoding it."""
    return _TYPES.get(frame[:1])


def request_id_of(frame: bytes) -> int:
    """Of an `Open`, without decoding it, so that one which is refused can be logged under its id too."""
    return int.from_bytes(frame[2:18], "big")


def is_last(frame: bytes) -> bool:
    """Whether a frame from the verifier ends its request. Each `Open` is answered by exactly one such frame."""
    kind = type_of(frame)
    return kind is m.Failure or (kind in (m.Verdict, m.Tokens) and frame[1:2] >= b"\x40")  # The finish comes first.
