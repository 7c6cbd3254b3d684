"""Any causal model that transformers can load, on the GPU when there is one."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from cloud_verifier.backends import Work, identity
from cloud_verifier.backends.memory import free_memory
from cloud_verifier.backends.torch import loading
from cloud_verifier.backends.torch.packed import KeyValues, PackedRunner
from cloud_verifier.backends.torch.rows import TorchRows
from cloud_verifier.backends.torch.single import Past, SingleRunner
from export import checkpoint
from export.tokenizer import read_tokenizer
from sqs_core.errors import ModelError
from sqs_core.model.cache import capacity_for
from sqs_core.sampling import NOT_FINITE, Sampling
from sqs_core.verify import Rows
from sqs_core.wire.info import Info

_UNSTATED_CONTEXT = 4096


class TorchBackend:
    available = True

    def __init__(
        self,
        name: str,
        *,
        precision: str | None = None,
        device: str | None = None,
        threads: int | None = None,
        context: int | None = None,
        max_batch: int | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        if threads:
            torch.set_num_threads(threads)
        place = loading.choose_device(device)
        precision = loading.choose_precision(precision, place)
        self.model, folder = loading.load_model(name, precision, place, trust_remote_code)
        if quantiser := checkpoint.read_json(folder / "config.json").get("quantization_config"):
            precision = f"{quantiser.get('quant_method', 'quantised')} weights, {precision}"
        config = self.model.config.get_text_config()
        converted = loading.converted_tokenizer(name, folder, trust_remote_code)
        tokenizer, vocabulary = read_tokenizer(folder, config.vocab_size, converted)
        self.tokenizer_json = tokenizer.to_str()
        longest = getattr(config, "max_position_embeddings", None) or context or _UNSTATED_CONTEXT
        self.info = Info(
            model=checkpoint.display_name(name),
            precision=precision,
            runtime=f"torch {torch.__version__} on {place}",
            context_length=min(context or longest, longest),
            target=identity(checkpoint.revision(folder), precision),
            vocabulary=vocabulary,
        )
        self._runner, self._token_bytes = _best_runner(self.model, self.info.context_length)
        packs = self._runner.max_requests > 1
        self.max_requests = (max_batch or self._runner.max_requests) if packs else 1
        self.chunk = 64 if place.type == "cpu" else 512

    def cache_budget(self) -> int:
        gpus = {weight.device for weight in self.model.parameters() if weight.is_cuda}
        # The layers, and so the caches, are spread about evenly: the fullest GPU runs out first.
        free = [torch.cuda.mem_get_info(gpu)[0] for gpu in gpus] or [free_memory()]
        return min(free) * len(free) // 2

    def cache_bytes(self, length: int) -> int:
        return self._token_bytes * capacity_for(length, self.info.context_length)

    def open(self) -> KeyValues | Past:
        return self._runner.open()

    def release(self, cache: KeyValues | Past) -> None:
        cache.clear()

    @torch.inference_mode()
    def run(self, batch: Sequence[Work]) -> list[Rows]:
        try:
            return [
                TorchRows(logits[:, : self.info.vocabulary.size], work.sampling, work.tokens, work.prompt_length)
                for work, logits in zip(batch, self._runner.logits(batch), strict=True)
            ]
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()
            raise MemoryError from None


@torch.inference_mode()
def _best_runner(model: Any, context: int) -> tuple[PackedRunner | SingleRunner, int]:
    """Take the fastest runner that gives the model's own logits across a rollback. Also return KV bytes a token."""
    text, own_attention = [3, 1, 4, 1, 5, 9, 2, 6][:context], model.config._attn_implementation
    plain = SingleRunner(model, cached=False)
    (expected,) = plain.logits([Work(Past(), text, 0, 2, Sampling(), 1)])
    if expected.isnan().any():
        raise ModelError(NOT_FINITE)
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.1  # Total variation. Half precision differs by kernel.
    for packed in (True, False):
        with suppress(Exception):  # However a model fails to fit a runner, the next is tried.
            runner = PackedRunner(model, context) if packed else SingleRunner(model, cached=True)
            cache = runner.open()
            runner.logits([Work(cache, [*text[:-3], 0, 0], 0, 0, Sampling(), 1)])
            (logits,) = runner.logits([Work(cache, text, len(text[:-3]), 2, Sampling(), 1)])
            if (logits.float().softmax(1) - expected.float().softmax(1)).abs().sum(1).max() / 2 < tolerance:
                return runner, cache.bytes_per_token()
        if model.config._attn_implementation != own_attention:
            model.set_attn_implementation(own_attention)
    return plain, 0
