"""Any causal model that transformers can load, on the GPU when there is one."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch
import transformers
from transformers import AutoModelForCausalLM, DynamicCache

from cloud_verifier.backends import Work, identity
from cloud_verifier.backends.torch_rows import TorchRows
from export import checkpoint
from export.tokenizer import read_tokenizer
from sqs_core.errors import InputError, ModelError
from sqs_core.verify import Rows
from sqs_core.wire.info import Info

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass
class _Cache:
    past: DynamicCache | None = None


class TorchBackend:
    max_requests = 1

    def __init__(
        self,
        name: str,
        *,
        precision: str | None = None,
        device: str | None = None,
        threads: int | None = None,
        context: int | None = None,
    ) -> None:
        if threads:
            torch.set_num_threads(threads)
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        precision = precision or ("fp32" if device == "cpu" else "bf16")
        if precision not in _DTYPES:
            raise InputError(f"the torch backend runs in {', '.join(_DTYPES)}; for {precision} use --backend onnx")
        folder = checkpoint.locate(name)
        transformers.logging.set_verbosity_error()
        try:
            self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=_DTYPES[precision], device_map=device)
        except (ValueError, OSError, RuntimeError) as error:
            raise ModelError(f"transformers cannot load {name}: {error}") from error
        config = self._model.config.get_text_config()
        tokenizer, vocabulary = read_tokenizer(folder, config.vocab_size)
        self.tokenizer_json = tokenizer.to_str()
        self.chunk = 64 if device == "cpu" else 512
        longest = getattr(config, "max_position_embeddings", None) or 4096
        self.info = Info(
            model=checkpoint.display_name(name),
            precision=precision,
            runtime=f"torch {torch.__version__} on {device}",
            context_length=min(context or longest, longest),
            target=identity(checkpoint.revision(folder), precision),
            vocabulary=vocabulary,
        )
        self._trims = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        self._token_bytes = 2 * config.num_hidden_layers * config.hidden_size * self._model.dtype.itemsize

    def free_bytes(self) -> int:
        return int(psutil.virtual_memory().available)

    def cache_bytes(self, length: int) -> int:
        return int(self._token_bytes * length)

    def open(self) -> _Cache:
        return _Cache()

    def release(self, cache: _Cache) -> None:
        cache.past = None

    @torch.inference_mode()
    def run(self, batch: Sequence[Work]) -> list[Rows]:
        return [TorchRows(self._logits(work), work.sampling, work.tokens, work.prompt_length) for work in batch]

    def _logits(self, work: Work) -> torch.Tensor:
        cache = work.cache
        if cache.past is None or work.start == 0:
            cache.past = DynamicCache()
        elif excess := cache.past.get_seq_length() - work.start:
            cache.past.crop(-excess)
        tokens = torch.tensor([work.tokens[work.start :]], device=self._model.device)
        options: dict[str, Any] = {"logits_to_keep": max(work.scored, 1)} if self._trims else {}
        logits: torch.Tensor = self._model(tokens, past_key_values=cache.past, use_cache=True, **options).logits[0]
        return logits[len(logits) - work.scored :, : self.info.vocabulary.size]
