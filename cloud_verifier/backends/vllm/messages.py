"""What a pass sends to vLLM's workers, and what comes back. It needs neither vLLM nor torch.

A `PassEncoder` in the verifier and a `PassDecoder` in each worker of the rank keep one picture of every cache, so a
message holds only what changed. Every message must therefore be decoded, and in the order of encoding.

A message is marshalled, which is quick and, unlike a pickle, can name no code to run: it may cross a network. A reply
is the pass's `DrawTable`, or nothing if the sampler ran out of memory.
"""

import marshal
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cloud_verifier.backends import Rows, chain
from cloud_verifier.backends.samplers.table import DrawTable
from sqs_core.method.lattice import Lattice, Proposal
from sqs_core.method.sampling import Sampling

OUT_OF_MEMORY = b""

_MARSHAL_VERSION = 2  # Later ones spend time on looking for repeated objects.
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
        released, self._released = self._released, []
        requests = [self._encode_rows(rows) for rows in batch]
        top = max([rows.top for rows in batch])
        return marshal.dumps((self._vocabulary, top, released, requests), _MARSHAL_VERSION)

    def _encode_rows(self, rows: Rows) -> tuple[object, ...]:
        cache: VerifierCache = rows.cache
        if cache.encoder is not self:
            _empty(cache, self)
        blocks = [self._free.pop() for _ in range(self._blocks_needed(rows))]
        cache.blocks += blocks
        cache.length = rows.end
        settings = None
        if rows.text is not cache.text or (rows.sampling, rows.prompt_length) != cache.settings:
            cache.text = rows.text
            cache.settings = rows.sampling, rows.prompt_length
            settings = vars(rows.sampling), rows.prompt_length
        tokens = list(map(int, rows.tokens))  # marshal would write one of numpy's integers as bytes.
        proposals = [(each.token, each.lattice.ids, each.lattice.counts) for each in rows.proposals]
        mask = None if rows.mask is None else rows.mask.tobytes()
        return cache.number, rows.start, tokens, list(rows.keys), blocks, settings, proposals, mask

    def _blocks_needed(self, rows: Rows) -> int:
        held = len(rows.cache.blocks) if rows.cache.encoder is self else 0
        return max(0, -(-rows.end // self._block_tokens) - held)


class PassDecoder:
    def __init__(self) -> None:
        self._caches: dict[int, WorkerCache] = {}

    def decode(self, message: bytes) -> Pass:
        vocabulary, top, numbers, requests = marshal.loads(message)
        released = [self._caches.pop(number) for number in numbers]
        return Pass([self._decode_rows(request, vocabulary, top) for request in requests], released, vocabulary)

    def _decode_rows(self, request: tuple[Any, ...], vocabulary: int, top: int) -> Rows:
        number, start, tokens, keys, blocks, settings, proposals, mask = request
        if (cache := self._caches.get(number)) is None:
            cache = self._caches[number] = WorkerCache(str(number))
        cache.new_blocks = blocks
        cache.blocks += blocks
        if settings:
            sampling, cache.prompt_length = settings
            cache.sampling = Sampling(**sampling)
            cache.tokens = cache.tokens[:start]  # `Penalties` tells requests apart by their lists.
        cache.tokens[start:] = tokens
        rows = Rows(cache, cache.tokens, start, tokens, chain(len(keys)), keys, cache.sampling, cache.prompt_length)
        rows.top = top
        rows.proposals = [Proposal(token, Lattice(ids, counts)) for token, ids, counts in proposals]
        if mask is not None:
            rows.mask = np.frombuffer(mask, np.int32).reshape(len(keys), -(-vocabulary // 32))
        return rows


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
