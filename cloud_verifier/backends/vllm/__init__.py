"""vLLM scores the rows, on as many GPUs and machines as it is given. Only each row's largest logits come back."""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from cloud_verifier.backends import Work, identity
from cloud_verifier.backends.vllm.supervisor import Supervisor
from export import checkpoint
from export.tokenizer import read_tokenizer
from sqs_core.errors import InputError, ModelError, SqsError
from sqs_core.sampling import Sampling
from sqs_core.verify import Rows, Top, TopRows
from sqs_core.wire.errors import Code, ProtocolError
from sqs_core.wire.info import Info

MAX_TOP_K = 128
ENGINE = (sys.executable, "-m", "cloud_verifier.backends.vllm.engine")
_MAX_BATCH = 64


@dataclass(frozen=True)
class _Cache:
    """The name of some KV blocks inside the engine, and of the data-parallel rank that has them."""

    number: int
    rank: int
    restarts: int  # The engine's, when this was opened.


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
        revision = checkpoint.revision(folder)
        source = (str(folder.resolve()), "") if Path(name).expanduser().is_dir() else (name, revision)
        self.engine = Supervisor([*engine, *source, *options], timeout_s)
        facts = self.engine.facts
        self._width = int(facts["width"])
        tokenizer, vocabulary = read_tokenizer(folder, self._width)
        self.tokenizer_json = tokenizer.to_str()
        self.info = Info(
            model=checkpoint.display_name(name),
            precision=facts["precision"],
            runtime=facts["runtime"],
            context_length=facts["context"],
            target=identity(revision, "vllm", facts["precision"], facts["variant"]),
            vocabulary=vocabulary,
            max_top_k=MAX_TOP_K,
        )
        self.max_requests = max_batch or min(_MAX_BATCH, facts["requests"]) * facts["ranks"]
        self.chunk = 64 if facts["device"] == "cpu" else 512
        self._numbers, self._released = count(), defaultdict[int, list[int]](list)  # By rank.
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
        return _Cache(number := next(self._numbers), number % self.engine.facts["ranks"], self.engine.restarts)

    def release(self, cache: _Cache) -> None:
        """The engine hears of it with the next pass."""
        self._released[cache.rank].append(cache.number)

    def run(self, batch: Sequence[Work]) -> list[Rows]:
        if any(work.start and work.cache.restarts != self.engine.restarts for work in batch):
            # The engine would read the whole text in one pass. A request that resumes has it read in chunks.
            raise ProtocolError(Code.UNAVAILABLE, "the verifier's engine has restarted", retry_after=0.1)
        kept = [1 if work.sampling.temperature == 0 else work.sampling.top_k or MAX_TOP_K for work in batch]
        # The spare logits see past padding, and past ties with the k-th, which half precision makes common.
        widths = {index: k + max(16, k // 4) for index, k in enumerate(kept)}
        tops: dict[int, list[Top]] = {}
        while widths:
            replies = self.engine.ask([self._order(batch[index], width) for index, width in widths.items()])
            for index, reply in zip(widths, replies, strict=True):
                tops[index] = [Top.of(ids, logits, self.info.vocabulary.size) for ids, logits in reply["rows"]]
            widths = {
                index: 8 * width
                for index, width in widths.items()
                if width < self._width and not all(top.settles(kept[index]) for top in tops[index])
            }
        return [TopRows(tops[index], work.sampling) for index, work in enumerate(batch)]

    def _order(self, work: Work, width: int) -> dict[str, Any]:
        return {
            "cache": work.cache.number,
            "rank": work.cache.rank,
            "tokens": list(work.tokens),
            "start": work.start,
            "scored": work.scored,
            "width": min(width, self._width),
            "released": self._released.pop(work.cache.rank, []),
        }

    def _check_rollback(self) -> None:
        """The scheduler leans on vLLM's insides, so see that a cache that was rolled back scores as a new one does.

        It rolls back over the end of a block, and then runs a lone row, for which a GPU has a path of its own.
        """
        if self.info.context_length < 8:
            raise InputError("the vllm backend needs a context of 8 or more")
        length = min(self.engine.facts["block_tokens"] + 2, self.info.context_length - 1)
        text, start, used, fresh = [3 + index % 7 for index in range(length)], length - 4, self.open(), self.open()

        def ask(cache: _Cache, tokens: list[int], start: int, scored: int) -> list[dict[int, float]]:
            (reply,) = self.engine.ask([self._order(Work(cache, tokens, start, scored, Sampling(), 1), MAX_TOP_K)])
            return [dict(zip(*row, strict=True)) for row in reply["rows"]] if reply["reused"] == start else []

        ask(used, text[:start] + [0] * (length - start), 0, 0)
        resumed = ask(used, text[:-1], start, 1) + ask(used, text, length - 1, 1)
        expected = ask(fresh, text, 0, 2)
        self.release(used)
        self.release(fresh)
        tolerance = 1e-2 if self.info.precision == "fp32" else 1.0  # Half precision differs by kernel.
        if len(resumed) != 2 or not all(
            abs(ours.get(token, math.inf) - theirs[token]) < tolerance
            for ours, theirs in zip(resumed, expected, strict=True)
            for token in list(theirs)[:8]
        ):
            raise ModelError(f"{self.info.runtime} cannot roll back the KV cache of this model: use --backend torch")
