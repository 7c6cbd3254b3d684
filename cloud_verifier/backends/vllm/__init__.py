"""vLLM's workers run the model and the batched sampler, on as many GPUs and machines as they are given.

A pass goes from here through `supervisor` to the process of `engine`, whose `relay` hands it to each `worker` of its
rank. vLLM's own scheduler and sampler stay idle.

Stock vLLM can score k rows as k requests, or as one with `prompt_logprobs`. Both send the whole text each time, compute
its last partial block again, and return only a row's largest logits. So the verifier hands out the KV blocks itself.

It takes no trees. vLLM's model runners derive a row's position, its KV slot and the rows that it sees from one number,
its place in the request. FlexAttention accepts a mask of one's own, but the positions would still be a chain's, and a
CPU, where it could be tested, does not offer it.
"""

import os
import sys
import threading
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import count

from cloud_verifier.backends import Backend, BackendOptions, Rows, identity
from cloud_verifier.backends.samplers.table import TableDraws, split
from cloud_verifier.backends.vllm.check import check_rollback
from cloud_verifier.backends.vllm.facts import check_version
from cloud_verifier.backends.vllm.messages import PassEncoder, VerifierCache, decode_reply
from cloud_verifier.backends.vllm.supervisor import Connection, Supervisor
from sqs_core.checkpoint import Checkpoint
from sqs_core.checkpoint.config import quantisation
from sqs_core.errors import InputError, ModelError
from sqs_core.model.converted import converted
from sqs_core.wire.errors import Code, ProtocolError
from sqs_core.wire.info import Info
from sqs_core.wire.messages import MAX_ROUND

ENGINE = (sys.executable, "-m", "cloud_verifier.backends.vllm.engine")

_MAX_BATCH = 64
_MAX_ROWS = 2048
_MIN_ROWS = 2 * MAX_ROUND
_RELEASE_S = 0.2  # The engine counts a cache as free a moment before another thread has released it.
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def load(options: BackendOptions) -> "VllmBackend":
    if options.device:
        raise InputError("vLLM takes no --device: choose its GPUs with CUDA_VISIBLE_DEVICES")
    if options.precision not in (None, *_DTYPES):
        raise InputError(f"for {options.precision} on vLLM, name a quantised checkpoint, or pass `-- --quantization`")
    check_version()  # Before any download.
    if options.threads:  # The engine's process inherits these.
        os.environ.update(OMP_NUM_THREADS=str(options.threads), VLLM_CPU_OMP_THREADS_BIND="nobind")
    return VllmBackend(options)


class VllmBackend(Backend):
    def __init__(self, options: BackendOptions, engine: Sequence[str] = ENGINE) -> None:
        flags = [f"--max-model-len={options.context}"] if options.context else []
        flags += ["--trust-remote-code"] if options.trust_remote_code else []
        flags += options.engine_options
        checkpoint = Checkpoint(options.model)
        revision = checkpoint.revision()
        source = (options.model, revision) if checkpoint.source.snapshot else (str(checkpoint.folder.resolve()), "")
        if options.precision or not quantisation(checkpoint.config):  # Left alone, vLLM would round fp32 to 16 bits.
            precision = options.precision or checkpoint.precision()
            flags.insert(0, f"--dtype={_DTYPES[precision]}")
            if not checkpoint.is_plain:
                source = str(converted(checkpoint, precision)), ""
        self.engine = Supervisor([*engine, *source, *flags], options.engine_timeout)
        try:
            self._facts = facts = self.engine.connection.facts
            if facts.max_rows < _MIN_ROWS:
                raise InputError(f"vLLM's --max-num-batched-tokens must be {_MIN_ROWS} or more")
            trusted = "--trust-remote-code" in flags
            tokenizer, vocabulary = checkpoint.tokenizer(facts.width, trust_remote_code=trusted)
            self.tokenizer_json = tokenizer.to_str()
            self.info = Info(
                model=checkpoint.name,
                precision=facts.precision,
                runtime=facts.runtime,
                context_length=facts.context,
                target=identity(revision, "vllm", facts.precision, facts.variant),
                vocabulary=vocabulary,
                sampling=checkpoint.sampling(),
            )
            self.ranks = facts.ranks
            self.stages = facts.stages
            self.decode_graphs = facts.decode_graphs
            self.max_requests = min(options.max_batch or _MAX_BATCH, facts.max_requests)
            self.max_rows = min(_MAX_ROWS, facts.max_rows)
            self.chunk = min(64 if facts.device == "cpu" else 512, self.max_rows - MAX_ROUND - 2)
            self._numbers = count()
            self._lock = threading.Condition()  # It keeps messages in the order of encoding.
            self._use(self.engine.connection)
            for rank in range(self.ranks):
                check_rollback(self, rank, facts.block_tokens)
        except BaseException as error:
            self.engine.close()
            if isinstance(error, ProtocolError):
                raise ModelError("vLLM failed, or timed out, in its first pass: see its log above") from None
            raise

    @property
    def available(self) -> bool:
        return self.engine.connection.up

    def reserve(self, cap: int = 0) -> int:
        """vLLM has set the memory aside already."""
        size = self._facts.blocks * self._facts.block_bytes
        return min(cap or size, size)

    def cache_bytes(self, length: int) -> int:
        return -(-length // self._facts.block_tokens) * self._facts.block_bytes

    def open(self, rank: int = 0) -> VerifierCache:
        return VerifierCache(next(self._numbers), rank)

    def release(self, cache: VerifierCache) -> None:
        with self._lock:
            self._encoders[cache.rank].release(cache)
            self._lock.notify_all()

    def padded(self, rows: int) -> int:
        sizes = self._facts.graph_sizes
        return sizes[bisect_left(sizes, rows)] if sizes and rows <= sizes[-1] else rows

    def run(self, batch: Sequence[Rows]) -> list[TableDraws]:
        return self.start(batch)()

    def start(self, batch: Sequence[Rows]) -> Callable[[], list[TableDraws]]:
        rank = batch[0].cache.rank
        self._check_shape(batch)
        with self._lock:
            if self._connection is not self.engine.connection:
                self._use(self.engine.connection)
            connection = self._connection
            encoder = self._encoders[rank]
            if any(rows.start and rows.cache.encoder is not encoder for rows in batch):
                raise ProtocolError(Code.UNAVAILABLE, "the verifier's engine has restarted", retry_after=0.1)
            if not self._lock.wait_for(lambda: encoder.fits(batch), _RELEASE_S):
                raise MemoryError
            reply = connection.send(rank, encoder.encode(batch))
        return lambda: split(decode_reply(reply.result()), batch)

    def _use(self, connection: Connection) -> None:
        facts = connection.facts
        size = self.info.vocabulary.size
        self._connection = connection
        self._encoders = [PassEncoder(size, facts.blocks, facts.block_tokens) for _ in range(self.ranks)]

    def _check_shape(self, batch: Sequence[Rows]) -> None:
        """vLLM checks none of this, and would crash or read another request's block."""
        if len(batch) > self._facts.max_requests or sum([len(rows.tokens) for rows in batch]) > self._facts.max_rows:
            raise ValueError("the pass is larger than vLLM's limits")
        for rows in batch:
            if rows.start > rows.cache.length or not rows.start < rows.end <= self._facts.context:
                raise ValueError("the rows are empty, or lie beyond their cache or the context")
            if len(rows.parents) > 2 and not rows.is_chain:
                raise ValueError("the vllm backend takes only chains")
