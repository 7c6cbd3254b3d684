"""What a pass sends to vLLM's workers, and what comes back. It needs neither vLLM nor torch.

A `PassEncoder` in the verifier and a `PassDecoder` in each worker of the rank keep one picture of every cache, so a
message holds only what changed. Every message must therefore be decoded, and in the order of encoding.

A message is a header, then words of 64 bits, floats of 64 bits, and the masks. The words are the released caches,
and then for each request: its counts, tokens, noise keys and new blocks, its settings if they are new, and its
proposals. A reply is the pass's `DrawTable`, or nothing if the sampler ran out of memory.
"""

import struct
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from cloud_verifier.backends import Rows, chain
from cloud_verifier.backends.samplers.table import DrawTable
from sqs_core.method.lattice import Lattice, Proposal
from sqs_core.method.sampling import Sampling

OUT_OF_MEMORY = b""

_HEADER = struct.Struct("=6Q")  # The vocabulary, `top`, and the counts of released caches, requests, words and floats.
_COLUMNS = struct.Struct("=I")


@dataclass(eq=False)
class VerifierCache:
    """The verifier's record of a cache. Its blocks stay with it through rollbacks, until it is released."""

    number: int
    rank: int = 0
    encoder: "PassEncoder | None" = None  # The one that its blocks came from.
    length: int = 0
    blocks: list[int] = field(default_factory=list)
    text: Sequence[int] | None = None  # Of its last request. Another list means another request.
    settings: tuple[Sampling, int] | None = None  # That request's sampling and prompt length.


@dataclass(eq=False)
class WorkerCache:
    """A worker's record of a cache."""

    name: str
    tokens: list[int] = field(default_factory=list)  # The text, and after it the last pass's guesses.
    blocks: list[int] = field(default_factory=list)
    new_blocks: list[int] = field(default_factory=list)  # Those that the last pass added.
    sampling: Sampling = Sampling()  # noqa: RUF009  It is frozen.
    prompt_length: int = 0


@dataclass(frozen=True)
class Pass:
    batch: list[Rows]  # Each has a `WorkerCache`, and the largest `top` that any asked for.
    released: list[WorkerCache]
    vocabulary: int


class PassEncoder:
    """Hands out the KV blocks of one rank of one run of the engine. It is not thread-safe."""

    def __init__(self, vocabulary: int, blocks: int, block_tokens: int) -> None:
        self._vocabulary = vocabulary
        self._block_tokens = block_tokens
        self._free = list(range(blocks, 0, -1))  # vLLM points padding at block 0.
        self._released: list[int] = []

    def release(self, cache: VerifierCache) -> None:
        """The workers are told with the next pass."""
        if cache.encoder is self:
            self._free += cache.blocks
            self._released.append(cache.number)
            _empty(cache, None)

    def fits(self, batch: Sequence[Rows]) -> bool:
        return sum([self._blocks_needed(rows) for rows in batch]) <= len(self._free)

    def encode(self, batch: Sequence[Rows]) -> bytes:
        """The rows must be chains that start within their caches, and the batch must fit."""
        released = len(self._released)
        words = self._released
        self._released = []
        floats: list[float] = []
        masks = []
        for rows in batch:
            cache: VerifierCache = rows.cache
            if cache.encoder is not self:
                _empty(cache, self)
            blocks = [self._free.pop() for _ in range(self._blocks_needed(rows))]
            settings = rows.sampling, rows.prompt_length
            is_new = rows.text is not cache.text or settings != cache.settings
            words += cache.number, rows.start, len(rows.tokens), len(rows.parents), len(blocks), len(rows.proposals)
            words += is_new, rows.mask is not None
            words += rows.tokens
            words += rows.keys
            words += blocks
            if is_new:
                _write_settings(words, floats, *settings)
                cache.text = rows.text
                cache.settings = settings
            for proposal in rows.proposals:
                words += proposal.token, len(proposal.lattice.ids), *proposal.lattice.ids, *proposal.lattice.counts
            if rows.mask is not None:
                masks.append(rows.mask.tobytes())
            cache.blocks += blocks
            cache.length = rows.end
        top = max([rows.top for rows in batch])
        header = _HEADER.pack(self._vocabulary, top, released, len(batch), len(words), len(floats))
        return b"".join([header, array("Q", words), array("d", floats), *masks])

    def _blocks_needed(self, rows: Rows) -> int:
        held = len(rows.cache.blocks) if rows.cache.encoder is self else 0
        return max(0, -(-rows.end // self._block_tokens) - held)


class PassDecoder:
    def __init__(self) -> None:
        self._caches: dict[int, WorkerCache] = {}

    def decode(self, message: bytes) -> Pass:
        vocabulary, top, releases, requests, word_count, float_count = _HEADER.unpack_from(message)
        floats_at = _HEADER.size + 8 * word_count
        masks_at = floats_at + 8 * float_count
        words = iter(array("Q", message[_HEADER.size : floats_at]).tolist())
        floats = iter(array("d", message[floats_at:masks_at]))
        released = [self._caches.pop(number) for number in islice(words, releases)]
        batch = []
        for _ in range(requests):
            number, start, count, scored, blocks, proposals, is_new, has_mask = islice(words, 8)
            if (cache := self._caches.get(number)) is None:
                cache = self._caches[number] = WorkerCache(str(number))
            tokens = list(islice(words, count))
            keys = list(islice(words, scored))
            cache.new_blocks = list(islice(words, blocks))
            cache.blocks += cache.new_blocks
            if is_new:
                cache.sampling, cache.prompt_length = _read_settings(words, floats)
                cache.tokens = cache.tokens[:start]  # `Penalties` tells requests apart by their lists.
            cache.tokens[start:] = tokens
            rows = Rows(cache, cache.tokens, start, tokens, chain(scored), keys, cache.sampling, cache.prompt_length)
            rows.top = top
            if proposals:
                rows.proposals = [_read_proposal(words) for _ in range(proposals)]
            if has_mask:
                width = -(-vocabulary // 32)
                rows.mask = np.frombuffer(message, np.int32, scored * width, masks_at).reshape(scored, width)
                masks_at += rows.mask.nbytes
            batch.append(rows)
        return Pass(batch, released, vocabulary)


def encode_reply(table: DrawTable) -> bytes:
    return _COLUMNS.pack(table.shape[1]) + table.tobytes()


def decode_reply(reply: bytes) -> DrawTable:
    if reply == OUT_OF_MEMORY:
        raise MemoryError
    return np.frombuffer(reply, np.float32, offset=_COLUMNS.size).reshape(-1, *_COLUMNS.unpack_from(reply))


def _empty(cache: VerifierCache, encoder: PassEncoder | None) -> None:
    cache.encoder = encoder
    cache.length = 0
    cache.blocks = []
    cache.text = None


def _write_settings(words: list[int], floats: list[float], sampling: Sampling, prompt_length: int) -> None:
    words += prompt_length, sampling.top_k, len(sampling.logit_bias)
    words += [token for token, _ in sampling.logit_bias]
    floats += sampling.temperature, sampling.top_p, sampling.min_p
    floats += sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
    floats += [bias for _, bias in sampling.logit_bias]


def _read_settings(words: Iterator[int], floats: Iterator[float]) -> tuple[Sampling, int]:
    prompt_length, top_k, biases = islice(words, 3)
    temperature, top_p, min_p, repetition, presence, frequency = islice(floats, 6)
    logit_bias = tuple(zip(islice(words, biases), islice(floats, biases), strict=True))
    return Sampling(temperature, top_k, top_p, min_p, repetition, presence, frequency, logit_bias), prompt_length


def _read_proposal(words: Iterator[int]) -> Proposal:
    token, support = islice(words, 2)
    return Proposal(token, Lattice(tuple(islice(words, support)), tuple(islice(words, support))))
