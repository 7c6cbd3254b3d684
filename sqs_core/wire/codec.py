"""Messages to frames and back. Any bytes are either refused, or decode to a message that encodes to those bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sqs_core.errors import InputError
from sqs_core.lattice import MAX_RESOLUTION
from sqs_core.sampling import MAX_BIASES, Sampling
from sqs_core.wire import messages as m
from sqs_core.wire.bits import BitReader, BitWriter, width
from sqs_core.wire.combinatorial import read_proposal, write_proposal
from sqs_core.wire.errors import Code, ProtocolError, malformed

# Sent only when they differ from their defaults, in this order.
_OPTIONAL = ("top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias")
_DEFAULTS = Sampling()


@dataclass(frozen=True)
class Codec:
    """Holds the two numbers of `Open` on which the widths of later frames depend."""

    vocabulary: int
    resolution: int = 1

    @property
    def token_bits(self) -> int:
        return width(self.vocabulary)

    @property
    def hint_bits(self) -> int:
        return 8 + self.token_bits + 4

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

    def _write_open(self, writer: BitWriter, message: m.Open) -> None:
        writer.write(m.VERSION, 8)
        writer.write(message.request_id, 128)
        writer.write(message.target, 64)
        writer.write(message.seed, 64)
        writer.write(message.mode, 2)
        writer.write(message.repeatable, 1)
        writer.write(message.ignore_eos, 1)
        writer.write(message.resolution, 12)
        for number in (message.vocabulary, message.max_length, message.prompt_length, len(message.tokens)):
            writer.write(number, 24)
        _write_sampling(writer, message.sampling)
        writer.write_many(message.tokens, width(message.vocabulary))

    def _read_open(self, reader: BitReader) -> m.Open:
        if (version := reader.read(8)) != m.VERSION:
            older = "verifier" if version > m.VERSION else "edge"
            raise ProtocolError(
                Code.UNSUPPORTED_VERSION,
                f"the edge speaks protocol {version} and the verifier {m.VERSION}: upgrade sqs-sd on the {older}",
            )
        request_id, target, seed = reader.read(128), reader.read(64), reader.read(64)
        mode = m.Mode(reader.read_below(len(m.Mode), "the mode"))
        repeatable, ignore_eos = bool(reader.read(1)), bool(reader.read(1))
        resolution = reader.read_within(12, 1, MAX_RESOLUTION, "the resolution")
        vocabulary = reader.read_within(24, 2, m.MAX_VOCABULARY, "the vocabulary's size")
        max_length = reader.read_within(24, 2, m.MAX_TEXT, "the greatest length")
        prompt_length = reader.read_within(24, 1, max_length - 1, "the prompt's length")
        count = reader.read_within(24, prompt_length, max_length - 1, "the number of tokens")
        sampling = _read_sampling(reader, vocabulary)
        tokens = reader.read_many(count, vocabulary, "a token")
        numbers = seed, vocabulary, resolution, max_length, prompt_length
        return m.Open(request_id, target, mode, *numbers, tokens, sampling, repeatable, ignore_eos)

    def _write_draft(self, writer: BitWriter, message: m.Draft) -> None:
        writer.write(message.position, 8)
        writer.write(message.last, 1)
        writer.write(len(message.proposals), 7)
        for proposal in message.proposals:
            write_proposal(writer, proposal, self.vocabulary, self.resolution)

    def _read_draft(self, reader: BitReader) -> m.Draft:
        position, last = reader.read(8), bool(reader.read(1))
        count = reader.read_within(7, 0 if last else 1, m.MAX_ROUND, "the number of proposals")
        proposals = tuple(read_proposal(reader, self.vocabulary, self.resolution) for _ in range(count))
        return m.Draft(position, proposals, last)

    def _write_hints(self, writer: BitWriter, message: m.Hints) -> None:
        writer.write(message.anchor, 8)
        for hint in message.hints:
            writer.write(hint.parent, 8)
            writer.write(hint.token, self.token_bits)
            writer.write(hint.confidence, 4)

    def _read_hints(self, reader: BitReader) -> m.Hints:
        anchor = reader.read(8)
        if not 1 <= (count := reader.remaining // self.hint_bits) <= m.MAX_HINTS:
            raise malformed("the number of hints is out of range")
        hints = (m.Hint(reader.read(8), self._read_token(reader), reader.read(4)) for _ in range(count))
        return m.Hints(anchor, tuple(hints))

    def _write_ready(self, writer: BitWriter, message: m.Ready) -> None:
        writer.write(message.mode, 8)
        writer.write(message.pass_us, 32)
        writer.write(message.row_us, 32)

    def _read_ready(self, reader: BitReader) -> m.Ready:
        return m.Ready(m.Mode(reader.read_within(8, 0, m.Mode.ROUNDS, "the mode")), reader.read(32), reader.read(32))

    def _write_verdict(self, writer: BitWriter, message: m.Verdict) -> None:
        writer.write(message.finish, 2)
        writer.write(message.accepted, 6)
        writer.write(message.token, self.token_bits)

    def _read_verdict(self, reader: BitReader) -> m.Verdict:
        finish = m.Finish(reader.read_below(len(m.Finish), "the finish"))
        accepted = reader.read_within(6, 0, m.MAX_ROUND, "the number accepted")
        return m.Verdict(accepted, self._read_token(reader), finish)

    def _write_tokens(self, writer: BitWriter, message: m.Tokens) -> None:
        writer.write(message.finish, 2)
        writer.write(message.taken, 6)
        writer.write(len(message.tokens), 6)
        writer.write(message.held_ms, 10)
        writer.write(message.frames, 8)
        writer.write_many(message.tokens, self.token_bits)

    def _read_tokens(self, reader: BitReader) -> m.Tokens:
        finish = m.Finish(reader.read_below(len(m.Finish), "the finish"))
        taken = reader.read_within(6, 0, m.MAX_ROUND, "the number of hints taken")
        count = reader.read_within(6, 1, taken + 1, "the number of tokens")
        held_ms, frames = reader.read(10), reader.read(8)
        return m.Tokens(tuple(self._read_token(reader) for _ in range(count)), taken, frames, held_ms, finish)

    def _write_failure(self, writer: BitWriter, message: m.Failure) -> None:
        writer.write(message.code, 8)
        writer.write(message.retry_ms, 32)
        writer.write_bytes(message.reason.encode(errors="replace")[: m.MAX_REASON].decode(errors="ignore").encode())

    def _read_failure(self, reader: BitReader) -> m.Failure:
        code, retry_ms = reader.read(8), reader.read(32)
        if reader.remaining > 8 * m.MAX_REASON:
            raise malformed("the reason is too long")
        try:
            return m.Failure(code, reader.read_bytes(reader.remaining // 8).decode(), retry_ms)
        except UnicodeDecodeError:
            raise malformed("the reason is not UTF-8") from None

    def _read_token(self, reader: BitReader) -> int:
        return reader.read_below(self.vocabulary, "a token")


def _write_sampling(writer: BitWriter, sampling: Sampling) -> None:
    writer.write_float(sampling.temperature)
    present = [name for name in _OPTIONAL if getattr(sampling, name) != getattr(_DEFAULTS, name)]
    writer.write(sum(1 << _OPTIONAL.index(name) for name in present), 8)
    for name in present:
        if name == "top_k":
            writer.write(sampling.top_k, 24)
        elif name == "logit_bias":
            writer.write(len(sampling.logit_bias), 16)
            for token, bias in sampling.logit_bias:
                writer.write(token, 24)
                writer.write_float(bias)
        else:
            writer.write_float(getattr(sampling, name))


def _read_sampling(reader: BitReader, vocabulary: int) -> Sampling:
    fields: dict[str, Any] = {"temperature": reader.read_float()}
    present = reader.read_within(8, 0, 2 ** len(_OPTIONAL) - 1, "the set of sampling fields")
    for name in (name for bit, name in enumerate(_OPTIONAL) if present >> bit & 1):
        if name == "top_k":
            fields[name] = reader.read(24)
        elif name == "logit_bias":
            count = reader.read_within(16, 1, MAX_BIASES, "the number of biases")
            fields[name] = tuple(
                (reader.read_within(24, 0, vocabulary - 1, "a biased token"), reader.read_float()) for _ in range(count)
            )
        else:
            fields[name] = reader.read_float()
        if fields[name] == getattr(_DEFAULTS, name):
            raise malformed(f"{name} is sent with its default value")
    try:
        return Sampling(**fields)
    except InputError as error:
        raise ProtocolError(Code.INVALID_REQUEST, str(error)) from None


_Write = Callable[[Codec, BitWriter, Any], None]
_Read = Callable[[Codec, BitReader], m.Message]
_FORMATS: dict[type, tuple[int, _Write, _Read]] = {
    m.Open: (0x01, Codec._write_open, Codec._read_open),
    m.Draft: (0x02, Codec._write_draft, Codec._read_draft),
    m.Hints: (0x03, Codec._write_hints, Codec._read_hints),
    m.Alone: (0x04, lambda *_: None, lambda *_: m.Alone()),
    m.Ready: (0x81, Codec._write_ready, Codec._read_ready),
    m.Verdict: (0x82, Codec._write_verdict, Codec._read_verdict),
    m.Tokens: (0x83, Codec._write_tokens, Codec._read_tokens),
    m.Failure: (0x8F, Codec._write_failure, Codec._read_failure),
}
_READERS = {tag: read for tag, _, read in _FORMATS.values()}
_TYPES = {bytes([tag]): kind for kind, (tag, _, _) in _FORMATS.items()}


def type_of(frame: bytes) -> type | None:
    """The message that a frame claims to be, without decoding it."""
    return _TYPES.get(frame[:1])
