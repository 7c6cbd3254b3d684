"""The draft's pass for hints. A hint cannot change the text, so this pass may be approximate."""

import sys
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import psutil
from numpy.typing import NDArray

from sqs_core.model import providers
from sqs_core.model.bundle import Bundle, Manifest
from sqs_core.model.cache import Cache
from sqs_core.model.decoder import Decoder
from sqs_core.model.native.decoder import NativeDecoder
from sqs_core.model.native.weights import NoKernelsError
from sqs_core.model.shortlist import Shortlist, shortlist

_MAX_DEFAULT_THREADS = 4


class HintDecoder(Protocol):
    """As `Decoder`, for one thread, but it returns only each row's likeliest tokens. Its caches are its own."""

    manifest: Manifest
    context: int
    masked: bool  # Whether `run` takes `visible`.
    description: str  # What runs the pass, and why, for the user.

    def cache_bytes(self, length: int) -> int: ...

    def open(self) -> Cache: ...

    def run(
        self, cache: Cache, tokens: Sequence[int], scored: int, *, visible: NDArray[np.bool_] | None = None
    ) -> Shortlist: ...


class WholeModel:
    """A `HintDecoder` that runs the bundle's own graph."""

    def __init__(self, decoder: Decoder, reason: str) -> None:
        self.manifest = decoder.manifest
        self.context = decoder.context
        self.masked = decoder.masked
        self.description = f"the whole model on ONNX Runtime, as {reason}"
        self._decoder = decoder

    def cache_bytes(self, length: int) -> int:
        return self._decoder.cache_bytes(length)

    def open(self) -> Cache:
        return self._decoder.open()

    def run(
        self, cache: Cache, tokens: Sequence[int], scored: int, *, visible: NDArray[np.bool_] | None = None
    ) -> Shortlist:
        return shortlist(self._decoder.run(cache, tokens, scored, visible=visible))


def open_hint_decoder(
    bundle: Bundle,
    whole: Callable[[], Decoder],
    *,
    provider: str = "auto",
    threads: int | None = None,
    context: int | None = None,
) -> HintDecoder:
    """Use the native kernels where they suit the model and the machine. Only otherwise is `whole` called."""
    if (name := providers.choose(provider, bundle.manifest).short_name) != "cpu":
        return WholeModel(whole(), f"the provider is {name}")
    try:
        return NativeDecoder(bundle, threads or default_threads(), context)
    except NoKernelsError as error:
        reason = str(error)
    return WholeModel(whole(), reason)


def default_threads() -> int:
    """Leave a core for the link and the user. Past a few threads, memory bandwidth is the limit."""
    cores = psutil.cpu_count(logical=False) or 1
    if sys.platform != "darwin":
        cores = min(cores, len(psutil.Process().cpu_affinity()))
    return max(1, min(cores - 1, _MAX_DEFAULT_THREADS))
