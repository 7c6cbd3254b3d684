"""Any causal model that transformers can load, on the GPU when there is one."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from cloud_verifier.backends import Backend, BackendOptions, Rows, identity
from cloud_verifier.backends.samplers.batched import BYTES_PER_LOGIT, BatchedSampler
from cloud_verifier.backends.samplers.table import TableDraws, split
from cloud_verifier.backends.staging import bucket
from cloud_verifier.backends.torch import loading, startup
from cloud_verifier.backends.torch.graphs import RUNS_BEFORE_CAPTURE, Recorder, cuda_recorder
from cloud_verifier.backends.torch.paged import PagedRunner
from cloud_verifier.backends.torch.single import SingleRunner
from cloud_verifier.backends.torch.states import HiddenStates
from sqs_core.checkpoint import Checkpoint
from sqs_core.checkpoint.config import quantisation
from sqs_core.errors import InputError
from sqs_core.model.memory import free_memory
from sqs_core.wire.info import Info
from sqs_core.wire.messages import MAX_ROUND

_log = logging.getLogger(__name__)

_UNSTATED_CONTEXT = 4096
_MAX_ROWS = 1024
_TYPICAL_TEXT = 4096  # Tokens. Memory is split between the target's caches and a head's as for texts this long.


class TorchBackend(Backend):
    max_rows = _MAX_ROWS

    def __init__(self, options: BackendOptions) -> None:
        if options.threads:
            torch.set_num_threads(options.threads)
        place = loading.choose_device(options.device)
        self.checkpoint = checkpoint = Checkpoint(options.model)
        trusted = options.trust_remote_code
        self.model, precision = loading.load_model(checkpoint, options.precision, place, trusted)
        if method := quantisation(checkpoint.config):
            precision = f"{method} weights, {precision}"
        config = self.model.config.get_text_config()
        tokenizer, vocabulary = checkpoint.tokenizer(config.vocab_size, trust_remote_code=trusted)
        self.tokenizer_json = tokenizer.to_str()
        longest = getattr(config, "max_position_embeddings", None) or options.context or _UNSTATED_CONTEXT
        self.info = Info(
            model=checkpoint.name,
            precision=precision,
            runtime=f"torch {torch.__version__} on {place}",
            context_length=min(options.context or longest, longest),
            target=identity(checkpoint.revision(), precision),
            vocabulary=vocabulary,
            sampling=checkpoint.sampling(),
        )
        self.chunk = 64 if place.type == "cpu" else 512
        self._gpus = {weight.device for weight in self.model.parameters() if weight.is_cuda}
        self._cuda_graphs = not options.no_cuda_graphs
        self.states: HiddenStates | None = None  # A head sets it, before `reserve`.
        with torch.inference_mode():
            runner = startup.best_runner(self.model, self.info.context_length, self.chunk, self.max_rows)
            self.runner: Any = runner  # Each runner has a cache of its own type.
            self._paged = isinstance(runner, PagedRunner)
            self._graphed = self._paged and self._check_graphs()
        if isinstance(runner, SingleRunner) and runner.stepwise:
            self.chunk = 64  # The state after each of its tokens is held until the pass ends.
        self.max_requests = (options.max_batch or (32 if place.type == "cpu" else 128)) if self._paged else 1
        self.warm_up = RUNS_BEFORE_CAPTURE if self._graphed else 0
        self.sampler = BatchedSampler(vocabulary.size, self.model.device)

    @torch.inference_mode()
    def reserve(self, cap: int = 0) -> int:
        if self._paged:
            self.runner.allocate(0)  # An earlier pool must not count against the free memory.
        torch.cuda.empty_cache()
        # The layers, and so the caches, are spread about evenly: the fullest GPU runs out first.
        free = [torch.cuda.mem_get_info(gpu)[0] for gpu in self._gpus] or [free_memory()]
        size = cap or min(free) * len(free) // 2
        sampled = (min(free) - size // len(free)) // (2 * BYTES_PER_LOGIT * self.info.vocabulary.size)
        self.max_rows = min(_MAX_ROWS, max(sampled, self.chunk + MAX_ROUND + 1))  # Sampling gets half of what is left.
        own, heads = self._shares()
        try:
            if self._paged:
                self.runner.allocate(size * own // (own + heads), self.recorder() if self._graphed else None)
            if self.states:
                self.states.allocate(size * heads // (own + heads), self.recorder())
        except (torch.OutOfMemoryError, MemoryError):
            sizes = f"a KV cache of {size >> 20} MiB does not fit the {sum(free) >> 20} MiB that are free"
            raise InputError(f"{sizes}: lower --cache-mb") from None
        return size

    def cache_bytes(self, length: int) -> int:
        """With a head there are two pools, and a cache is charged for the one of which it takes the larger part."""
        size = int(self.runner.cache_bytes(length))
        if not self.states:
            return size
        own, heads = self._shares()
        return max(-(-size * (own + heads) // own), -(-self.states.cache_bytes(length) * (own + heads) // heads))

    def open(self, rank: int = 0) -> Any:
        return self.runner.open()

    @torch.inference_mode()
    def release(self, cache: Any) -> None:
        self.runner.release(cache)
        if self.states:
            self.states.release(cache)

    def can_rewind(self, cache: Any, length: int) -> bool:
        return bool(self.runner.can_rewind(cache, length))

    def takes_trees(self, requests: int, repeatable: bool) -> bool:
        return self._paged

    def padded(self, rows: int) -> int:
        return bucket(rows) if self._paged else rows

    def run(self, batch: Sequence[Rows]) -> list[TableDraws]:
        return self.start(batch)()

    def start(self, batch: Sequence[Rows]) -> Callable[[], list[TableDraws]]:
        """A pass that has a graph is launched here, with its sampling. Launching any other would not be brief."""
        with inference():
            if self.states:
                self.states.prepare(batch, self.padded(sum([len(rows.tokens) for rows in batch])))
            logits = self.runner.start(batch)
            launched = self.sampler.launch(logits(), batch) if self._paged and self.runner.replays else None

        def finish() -> list[TableDraws]:
            with inference():
                table = self.sampler.launch(logits(), batch) if launched is None else launched
                return split(table.cpu().numpy(), batch)

        return finish

    def keep(self, rows: Rows, path: Sequence[int]) -> None:
        self.runner.keep(rows, path)
        if self.states:
            self.states.keep(rows, path)

    def recorder(self) -> Recorder | None:
        """A new one, if the flags and the devices allow graphs."""
        return cuda_recorder(self.model.device) if self._cuda_graphs and len(self._gpus) == 1 else None

    def _shares(self) -> tuple[int, int]:
        """Of the memory for caches: the target's, and a head's."""
        length = min(_TYPICAL_TEXT, self.info.context_length)
        return max(1, self.runner.cache_bytes(length)), self.states.cache_bytes(length) if self.states else 0

    def _check_graphs(self) -> bool:
        if self._cuda_graphs and len(self._gpus) > 1:
            _log.warning("CUDA graphs are off", extra={"fields": {"cause": "the layers are on several GPUs"}})
        recorder = self.recorder()
        return recorder is not None and startup.graphs_work(self.runner, recorder, self.model.dtype)


load = TorchBackend


@contextmanager
def inference() -> Iterator[None]:
    """Wraps all work on the device. Running out of its memory raises MemoryError."""
    try:
        with torch.inference_mode():
            yield
    except torch.OutOfMemoryError:
        torch.cuda.empty_cache()
        raise MemoryError from None
