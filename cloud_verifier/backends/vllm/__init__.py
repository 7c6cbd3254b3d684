"""vLLM scores the rows, on as many GPUs and machines as it is given. Only each row's largest logits come back."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from cloud_verifier.backends import Work, identity
from cloud_verifier.backends.vllm.supervisor import Supervisor
from export import checkpoint
from export.tokenizer import read_tokenizer
from sqs_core.errors import ModelError, SqsError
from sqs_core.sampling import Sampling
from sqs_core.verify import Rows, Top, TopRows
from sqs_core.wire.errors import ProtocolError
from sqs_core.wire.info import Info

MAX_TOP_K = 128
ENGINE = (sys.executable, "-m", "cloud_verifier.backends.vllm.engine")
_SPARE = 16  # Logits asked for beyond top-k, to see past padding and past ties, which half precision makes common.
_MAX_BATCH = 64


@dataclass(frozen=True)
class _Cache:
    """The name of some KV blocks inside the engine, and of the data-parallel rank that has them."""

    number: int
    rank: int


class VllmBackend:
    def __init__(
        self,
        name: str,
        options: Sequence[str] = (),
        *,
        max_batch: int | None = None,
        timeout_s: float = 60,
        engine: Sequence[str] = ENGINE,
    ) -> None:
        """`options` are vLLM's own flags."""
        folder = checkpoint.locate(name, weights=False)
        checkpoint.check_causal(name, checkpoint.read_json(folder / "config.json"))
        source = str(folder.resolve()) if Path(name).expanduser().is_dir() else name
        self.engine = Supervisor([*engine, source, *options], timeout_s)
        facts = self.engine.facts
        self._width = int(facts["width"])
        tokenizer, vocabulary = read_tokenizer(folder, self._width)
        self.tokenizer_json = tokenizer.to_str()
        self.info = Info(
            model=checkpoint.display_name(name),
            precision=facts["precision"],
            runtime=facts["runtime"],
            context_length=facts["context"],
            target=identity(checkpoint.revision(folder), "vllm", facts["precision"], facts["overrides"]),
            vocabulary=vocabulary,
            max_top_k=MAX_TOP_K,
        )
        self.max_requests = max_batch or _MAX_BATCH * facts["ranks"]
        self.chunk = 64 if facts["device"] == "cpu" else 2048
        self._numbers = count()
        try:
            self._check_rollback()
        except SqsError as error:
            self.engine.close()
            if isinstance(error, ProtocolError):
                raise ModelError("vLLM failed, or timed out, in its first pass: see its log above") from None
            raise

    @property
    def available(self) -> bool:
        return self.engine.up

    def cache_budget(self) -> int:
        # One rank's, since nothing keeps the long texts from all falling to the same rank.
        return int(self.engine.facts["blocks"] * self.engine.facts["block_bytes"])

    def cache_bytes(self, length: int) -> int:
        return int(-(-length // self.engine.facts["block_tokens"]) * self.engine.facts["block_bytes"])

    def open(self) -> _Cache:
        return _Cache(number := next(self._numbers), number % self.engine.facts["ranks"])

    def release(self, cache: _Cache) -> None:
        """The engine takes back the blocks that have lain unused longest, once it needs them."""

    def run(self, batch: Sequence[Work]) -> list[Rows]:
        replies = self.engine.ask([self._order(work, _kept(work.sampling) + _SPARE) for work in batch])
        return [self._rows(work, reply) for work, reply in zip(batch, replies, strict=True)]

    def _order(self, work: Work, width: int) -> dict[str, Any]:
        return {
            "cache": work.cache.number,
            "rank": work.cache.rank,
            "tokens": list(work.tokens),
            "start": work.start,
            "scored": work.scored,
            "width": min(width, self._width),
        }

    def _rows(self, work: Work, reply: dict[str, Any]) -> TopRows:
        kept, width = _kept(work.sampling), _kept(work.sampling) + _SPARE
        while True:
            tops = [Top.of(ids, logits, self.info.vocabulary.size) for ids, logits in reply["rows"]]
            if width >= self._width or all(top.settles(kept) for top in tops):
                return TopRows(tops, work.sampling)
            width *= 8
            (reply,) = self.engine.ask([self._order(work, width)])

    def _check_rollback(self) -> None:
        """The scheduler leans on vLLM's insides, so see that a cache that was rolled back scores as a new one does."""
        text, used = [3, 1, 4, 1, 5, 9, 2, 6][: self.info.context_length - 1], self.open()
        start = len(text[:-3])
        self.engine.ask([self._order(Work(used, [*text[:start], 0, 0], 0, 0, Sampling(), 1), 1)])
        works = Work(used, text, start, 2, Sampling(), 1), Work(self.open(), text, 0, 2, Sampling(), 1)
        replies = self.engine.ask([self._order(work, MAX_TOP_K) for work in works])
        resumed, fresh = ([np.sort(logits)[-8:] for _, logits in reply["rows"]] for reply in replies)
        tolerance = 1e-2 if self.info.precision == "fp32" else 1.0  # Half precision differs by kernel.
        if replies[0]["reused"] != start or not np.allclose(resumed, fresh, rtol=0, atol=tolerance):
            raise ModelError(f"{self.info.runtime} cannot roll back the KV cache of this model: use --backend torch")


def _kept(sampling: Sampling) -> int:
    return 1 if sampling.temperature == 0 else sampling.top_k or MAX_TOP_K
