"""The fields of `Open`."""

from typing import Any

from sqs_core.errors import InputError
from sqs_core.method.lattice import MAX_RESOLUTION
from sqs_core.method.sampling import MAX_BIASES, Sampling
from sqs_core.wire import messages as m
from sqs_core.wire.bits import BitReader, BitWriter, width
from sqs_core.wire.errors import Code, ProtocolError, malformed

# Sent only when they differ from their defaults, in this order.
_OPTIONAL = ("top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias")
_DEFAULTS = Sampling()
# The bits of the features.
_CLOUD_HINTS = 1
_SCOPE = 2
_GRAMMAR = 4
_LOGPROBS = 8
_FULL_STATS = 16


def write_open(writer: BitWriter, message: m.Open) -> None:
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
    writer.write(message.digest, 64)
    _write_features(writer, message)
    writer.write_many(message.tokens, width(message.vocabulary))


def read_open(reader: BitReader) -> m.Open:
    if (version := reader.read(8)) != m.VERSION:
        raise ProtocolError(Code.UNSUPPORTED_VERSION, m.version_mismatch(edge=version))
    fields: dict[str, Any] = {
        "request_id": reader.read(128),
        "target": reader.read(64),
        "seed": reader.read(64),
        "mode": m.Mode(reader.read_below(len(m.Mode), "the mode")),
        "repeatable": bool(reader.read(1)),
        "ignore_eos": bool(reader.read(1)),
        "resolution": reader.read_within(12, 1, MAX_RESOLUTION, "the resolution"),
        "vocabulary": (vocabulary := reader.read_within(24, 2, m.MAX_VOCABULARY, "the vocabulary's size")),
        "max_length": (max_length := reader.read_within(24, 2, m.MAX_TEXT, "the greatest length")),
        "prompt_length": (prompt_length := reader.read_within(24, 1, max_length - 1, "the prompt's length")),
    }
    count = reader.read_within(24, prompt_length, max_length - 1, "the number of tokens")
    fields["sampling"] = _read_sampling(reader, vocabulary)
    fields["digest"] = reader.read(64)
    fields |= _read_features(reader)
    return m.Open(tokens=reader.read_many(count, vocabulary, "a token"), **fields)


def _write_features(writer: BitWriter, message: m.Open) -> None:
    features = _CLOUD_HINTS * message.cloud_hints | _SCOPE * bool(message.scope) | _FULL_STATS * message.full_stats
    features |= _GRAMMAR * bool(message.grammar) | _LOGPROBS * (message.logprobs is not None)
    writer.write(features, 8)
    if message.scope:
        writer.write(message.scope, 64)
    if grammar := message.grammar.encode():
        writer.write(len(grammar), 24)
        writer.write_bytes(grammar)
    if message.logprobs is not None:
        writer.write(message.logprobs, 8)


def _read_features(reader: BitReader) -> dict[str, Any]:
    if (features := reader.read(8)) > _CLOUD_HINTS | _SCOPE | _GRAMMAR | _LOGPROBS | _FULL_STATS:
        raise ProtocolError(Code.INVALID_REQUEST, "the request needs a newer feature: upgrade sqs-sd on the verifier")
    fields: dict[str, Any] = {"cloud_hints": bool(features & _CLOUD_HINTS), "full_stats": bool(features & _FULL_STATS)}
    if features & _SCOPE:
        fields["scope"] = reader.read_within(64, 1, 2**64 - 1, "the scope")
    if features & _GRAMMAR:
        if (size := reader.read_within(24, 1, 2**24 - 1, "the grammar's length")) > m.MAX_GRAMMAR:
            raise ProtocolError(Code.INVALID_REQUEST, f"a grammar of {size} bytes is over the limit of {m.MAX_GRAMMAR}")
        try:
            fields["grammar"] = reader.read_bytes(size).decode()
        except UnicodeDecodeError:
            raise malformed("the grammar is not UTF-8") from None
    if features & _LOGPROBS:
        fields["logprobs"] = reader.read_within(8, 0, m.MAX_LOGPROBS, "the number of alternatives")
    return fields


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
