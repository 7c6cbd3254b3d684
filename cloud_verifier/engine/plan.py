"""One pass, as the engine has planned it. Running it touches only the backend, so it needs no lock."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from cloud_verifier.backends import Backend, Rows, chain
from cloud_verifier.drafts import OnDevice
from cloud_verifier.engine.request import Request
from cloud_verifier.engine.strategy import Decision
from sqs_core.errors import ModelError
from sqs_core.wire.errors import Code, ProtocolError

_log = logging.getLogger(__name__)

Batch = dict[Request, Rows]


@dataclass
class Plan:
    backend: Backend
    released: Sequence[Any]  # Caches to hand back first.
    batch: Batch  # It may be empty.
    drafting_seconds: float = 0.0  # Of the steps that came before it.
    # `run` puts each request of the batch in one of these.
    decisions: dict[Request, Decision] = field(default_factory=dict)
    failures: dict[Request, ProtocolError] = field(default_factory=dict)

    def run(self, on_device: OnDevice = nullcontext) -> None:
        """It raises only if the backend can run nothing any more, as after some CUDA errors."""
        if self.released:
            with on_device():
                for cache in self.released:
                    self.backend.release(cache)
        if self.batch:
            self._run_or_split(self.batch, on_device)

    def _run_or_split(self, batch: Batch, on_device: OnDevice) -> None:
        try:
            self.decisions |= self._run(batch, on_device)
            return
        except Exception as error:  # A pass may fail its own requests, but no others.
            if len(batch) == 1:
                self.failures |= dict.fromkeys(batch, self._failure(error))
                return
            fields = {"requests": len(batch), "cause": type(error).__name__}
            _log.warning("a pass failed, so its requests run one by one", extra={"fields": fields})
        for request, rows in batch.items():
            self._run_or_split({request: rows}, on_device)

    def _run(self, batch: Batch, on_device: OnDevice) -> dict[Request, Decision]:
        """Run the model, judge the guesses, and keep in each cache the path that was accepted."""
        finish = self.backend.start(list(batch.values()))
        with on_device():
            results = zip(batch.items(), finish(), strict=True)
        # Every decision comes before any cache changes, so a pass that fails can be run again.
        decisions = {
            request: request.decide(rows, draws) if rows.parents else Decision() for (request, rows), draws in results
        }
        for request, rows in batch.items():
            if rows.parents:
                self.backend.keep(rows, decisions[request].path)
        return decisions

    def _failure(self, error: Exception) -> ProtocolError:
        if isinstance(error, ProtocolError):
            return error
        if isinstance(error, MemoryError):
            _log.warning("out of memory")
            return ProtocolError(Code.OVERLOADED, "the verifier is out of memory", retry_after=1)
        if isinstance(error, ModelError):
            return ProtocolError(Code.MODEL_FAILED, f"on the verifier, {error}")
        _log.error("pass failed", exc_info=error)
        cache = self.backend.open()
        with suppress(MemoryError):  # Requests may hold every page.
            self.backend.run([Rows(cache, [0], 0, [0], chain(1), [0])])  # Does anything still run?
        self.backend.release(cache)
        return ProtocolError(Code.MODEL_FAILED, f"a pass failed with {type(error).__name__}: see the verifier's log")
