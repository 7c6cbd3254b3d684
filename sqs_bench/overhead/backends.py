"""The host's half of the torch and vllm backends, with a pause in place of the model and its sampling."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from cloud_verifier.backends import Rows
from cloud_verifier.backends.samplers.batched import BatchedSampler
from cloud_verifier.backends.samplers.table import DrawTable, TableDraws, split
from cloud_verifier.backends.staging import bucket
from cloud_verifier.backends.torch.paged import PagedRunner
from cloud_verifier.backends.vllm import messages
from sqs_bench.simulation.crowd import VOCABULARY, KeyedBackend
from sqs_core.wire.messages import MAX_TEXT

_TOKENS = 2**23  # In all caches together.
_BLOCK = 16  # Tokens, as in vLLM on a GPU.


class Paused(KeyedBackend):
    """It notes the time from the end of each pause to the start of the next, in which a GPU would have no work."""

    chunk = 2**17
    max_rows = 2**18

    def __init__(self, streams: int, hints: int, pause_s: float) -> None:
        super().__init__()
        self.streams = streams
        self.gaps: list[float] = []  # Only between passes that have every stream and every hint.
        self._full = streams * (1 + hints)
        self._pause_s = pause_s
        self._sampler = BatchedSampler(VOCABULARY, torch.device("cpu"))
        self._ended: float | None = None

    def run(self, batch: Sequence[Rows]) -> Sequence[TableDraws]:
        return split(self.pause(batch), batch)

    def leave_out(self, seconds: float) -> None:
        """Discount time in this gap that the verifier did not spend."""
        if self._ended is not None:
            self._ended += seconds

    def pause(self, batch: Sequence[Rows]) -> DrawTable:
        started = time.perf_counter()
        decoding = len(batch) == self.streams and all(rows.start == rows.root > 0 for rows in batch)
        full = decoding and sum(rows.scored for rows in batch) == self._full
        if full and self._ended is not None:
            self.gaps.append(started - self._ended)
        if decoding:  # Every prompt is read. Rows are free, so this limit sets the number of hints.
            self.max_rows = self._full
        table = self.draw(batch)
        if (left := started + self._pause_s - time.perf_counter()) > 0:
            time.sleep(left)
        self._ended = time.perf_counter() if full else None
        return table


class TorchHost(Paused):
    def __init__(self, streams: int, hints: int, pause_s: float) -> None:
        super().__init__(streams, hints, pause_s)
        sizes = {"hidden_size": 2, "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 3}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", intermediate_size=2, **sizes))
        self._runner = PagedRunner(model, MAX_TEXT, self.chunk, 1)
        self._runner.allocate(self._runner.cache_bytes(_TOKENS))

    def open(self, rank: int = 0) -> Any:
        return self._runner.open()

    def release(self, cache: Any) -> None:
        self._runner.release(cache)

    @torch.inference_mode()
    def start(self, batch: Sequence[Rows]) -> Callable[[], list[TableDraws]]:
        self._runner.prepare(batch)
        self._sampler.prepare(batch, bucket(sum([len(rows.parents) for rows in batch])))
        return lambda: split(self.pause(batch), batch)

    def keep(self, rows: Rows, path: Sequence[int]) -> None:
        self._runner.keep(rows, path)


class VllmHost(Paused):
    """Both ends of the messages to vLLM's workers, without the pipes between them."""

    def __init__(self, streams: int, hints: int, pause_s: float) -> None:
        super().__init__(streams, hints, pause_s)
        self._encoder = messages.PassEncoder(VOCABULARY, _TOKENS // _BLOCK, _BLOCK)
        self._decoder = messages.PassDecoder()
        self._opened = 0

    def open(self, rank: int = 0) -> Any:
        self._opened += 1
        return messages.VerifierCache(self._opened)

    def release(self, cache: Any) -> None:
        self._encoder.release(cache)

    def takes_trees(self, requests: int, repeatable: bool) -> bool:
        return False

    @torch.inference_mode()
    def start(self, batch: Sequence[Rows]) -> Callable[[], list[TableDraws]]:
        received = self._decoder.decode(self._encoder.encode(batch)).batch
        self._sampler.prepare(received, bucket(sum([len(rows.parents) for rows in received])))
        return lambda: split(messages.decode_reply(messages.encode_reply(self.pause(received))), batch)
