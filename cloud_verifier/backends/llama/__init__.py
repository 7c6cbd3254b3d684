"""A GGUF file as it is, in llama.cpp, on whatever device that was built for."""

from collections.abc import Sequence
from dataclasses import dataclass

from cloud_verifier.backends import Backend, BackendOptions, Rows, identity
from cloud_verifier.backends.llama import library
from cloud_verifier.backends.llama.library import Context, ContextSettings, Gpu, LlamaModel
from cloud_verifier.backends.llama.seeded import SeededPasses
from cloud_verifier.backends.llama.sequence import KvSequence
from cloud_verifier.backends.llama.shared import SharedContext
from cloud_verifier.backends.llama.sizing import SPARE_SEQUENCES, CacheSizes
from cloud_verifier.backends.llama.text import check_tokenizer
from cloud_verifier.backends.samplers.reference import LogitDraws
from sqs_core.checkpoint import hub
from sqs_core.checkpoint.config import sampling_settings
from sqs_core.checkpoint.gguf.config import check_generates
from sqs_core.checkpoint.gguf.file import GgufFile
from sqs_core.checkpoint.gguf.tokenizer import read_text
from sqs_core.checkpoint.source import find
from sqs_core.errors import InputError, check_range
from sqs_core.method.sampling import Floats
from sqs_core.model.hinting import physical_cores
from sqs_core.wire.info import Info
from sqs_core.wire.messages import MAX_ROUND, MAX_TEXT

_SLOTS = (32,)  # Texts in the cache at once, kept ones included.
_COSTLY_SLOTS = (4, 2, 1)  # Where each has a window or a recurrent state: as many as fit.


def load(options: BackendOptions) -> "LlamaBackend":
    return LlamaBackend(options)


@dataclass(eq=False, slots=True)
class LlamaCache:
    sequence: KvSequence | None = None  # From its first pass on.
    seeded_prompt: int | None = None  # The length of its prompt, while it has a context to itself.


class LlamaBackend(Backend):
    def __init__(self, options: BackendOptions, *, as_draft: bool = False) -> None:
        if options.precision:
            raise InputError("the llama backend runs a file as it is: drop --precision, or name another quantisation")
        check_range("--max-batch", options.max_batch or 1, 1, library.MAX_SEQUENCES - SPARE_SEQUENCES)
        gpus = _choose_gpus(options)
        source = find(options.model)
        if not source.is_gguf:
            raise InputError(f"the llama backend serves only GGUF files, and {options.model} is not one")
        if snapshot := source.snapshot:
            hub.log_commits({f"{snapshot.repository}@{snapshot.branch}": snapshot.commit})
        file = GgufFile(source.path)
        with file.checked():
            check_generates(file)
            text = read_text(file)
        self.model = model = LlamaModel(file.paths, gpus, options.gpu_layers, options.n_cpu_moe or 0)
        check_tokenizer(text.tokenizer, model)

        self.max_rows = 512 if gpus else 256
        self.chunk = self.max_rows - 2 * MAX_ROUND
        usual_slots = _COSTLY_SLOTS if model.window or model.has_state else _SLOTS
        self._slot_choices = (options.max_batch,) if options.max_batch else usual_slots
        self.max_requests = self._slot_choices[0]
        settings = ContextSettings(options.cache_type or "f16", options.threads or physical_cores(), self.max_rows)
        self._sizes = CacheSizes(model, settings, as_draft)
        self._token_bytes = self._sizes.token
        self._slot_bytes = self._sizes.state
        self._seeded = SeededPasses(model, settings)
        self._shared: SharedContext

        self.tokenizer_json = text.tokenizer.to_str()
        devices = "+".join(gpu.name for gpu in gpus) or "cpu"
        self.info = Info(
            model=source.name,
            precision=file.quantisation(),
            runtime=f"llama-cpp-python {library.VERSION} on {devices}, with a cache in {settings.cache_type}",
            context_length=min(options.context or MAX_TEXT, model.context_length),
            target=identity(file.fingerprint(), "llama", settings.cache_type),
            vocabulary=text.vocabulary(model.width),
            sampling=sampling_settings(file.generation_config(), file.path),
            features=("costly_repeats",),
        )

    def reserve(self, cap: int = 0) -> int:
        settings, self.max_requests = self._sizes.fit(cap, self.info.context_length, self._slot_choices)
        self._shared = SharedContext(Context(self.model, settings), self.max_requests)
        # The engine counts only bytes. At these prices, caches within the budget have both their cells and their slots.
        size = self._sizes.of(settings)
        self._token_bytes = size // settings.cells if self._sizes.token else 0
        budget = self._token_bytes * settings.cells or size
        self._slot_bytes = budget // self.max_requests
        return budget

    def cache_bytes(self, length: int) -> int:
        return max(length * self._token_bytes, self._slot_bytes)

    def open(self, rank: int = 0) -> LlamaCache:
        return LlamaCache()

    def release(self, cache: LlamaCache) -> None:
        if cache.sequence and cache.seeded_prompt is None:
            self._shared.release(cache.sequence)
        cache.sequence = cache.seeded_prompt = None

    def fork(self, cache: LlamaCache, length: int) -> LlamaCache:
        """A cache that shares the start of another, in a model with no window and no state."""
        return LlamaCache(cache.sequence and self._shared.fork(cache.sequence, length))

    def can_rewind(self, cache: LlamaCache, length: int) -> bool:
        return cache.sequence is not None and cache.sequence.can_rewind(length)

    def takes_trees(self, requests: int, repeatable: bool) -> bool:
        return self._shared.takes_trees and requests == 1 and not repeatable

    def max_hints(self, requests: int, repeatable: bool) -> int:
        if repeatable:
            return self._seeded.step - 1
        if self.model.has_state:  # llama.cpp would run chains of different lengths one after another.
            return (self._shared.context.snapshots or MAX_ROUND) if requests == 1 else 0
        return MAX_ROUND

    def padded(self, rows: int) -> int:
        """A CPU multiplies rows in pairs, and goes through all the weights again for an odd one."""
        return rows if self.model.gpus or rows == 1 else rows + rows % 2

    def run(self, batch: Sequence[Rows]) -> list[LogitDraws]:
        return [LogitDraws(logits, rows) for rows, logits in zip(batch, self.score(batch), strict=True)]

    def score(self, batch: Sequence[Rows]) -> list[Floats]:
        """The logits [scored, vocabulary] of each."""
        logits = {rows: self._score_seeded(rows) for rows in batch if rows.repeatable}
        if together := {self._shared_sequence(rows.cache): rows for rows in batch if not rows.repeatable}:
            logits |= zip(together.values(), self._shared.score(together), strict=True)
        return [logits[rows][:, : self.info.vocabulary.size] for rows in batch]

    def keep(self, rows: Rows, path: Sequence[int]) -> None:
        if not rows.repeatable:
            self._shared.keep(rows.cache.sequence, rows, path)

    def _shared_sequence(self, cache: LlamaCache) -> KvSequence:
        if cache.sequence is None or cache.seeded_prompt is not None:
            cache.sequence = self._shared.open(cache.sequence)
            cache.seeded_prompt = None
        return cache.sequence

    def _score_seeded(self, rows: Rows) -> Floats:
        cache: LlamaCache = rows.cache
        if cache.sequence is None or cache.seeded_prompt is None:
            self.release(cache)
            cache.sequence = self._seeded.open()
        last_prompt, cache.seeded_prompt = cache.seeded_prompt or 0, rows.prompt_length
        return self._seeded.score(cache.sequence, rows, last_prompt)


def _choose_gpus(options: BackendOptions) -> list[Gpu]:
    """cuda stands for whatever kind of GPU the build has."""
    device = (options.device or "auto").lower()
    gpus = library.present_gpus()
    named = {"auto": gpus, "cpu": []} | {f"cuda:{index}": [gpu] for index, gpu in enumerate(gpus)}
    named |= {"cuda": gpus} if gpus else {}
    if device not in named or (options.gpu_layers and not gpus):
        found = ", ".join(gpu.name for gpu in gpus) or "no GPU, and docs/llama.md says how to build it for one"
        asked = "--gpu-layers" if device in named else f"--device {options.device}"
        raise InputError(f"{asked} cannot be met: llama.cpp has {found}")
    return named[device]
