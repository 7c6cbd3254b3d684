"""The draft's pass for hints. A hint cannot change the text, so this pass may be approximate."""

import sys
from collections.abc import Callable, Sequence

import numpy as np
import psutil
from numpy.typing import NDArray

from sqs_core.model import providers
from sqs_core.model.bundle import Bundle
from sqs_core.model.cache import Cache
from sqs_core.model.decoder import Decoder
from sqs_core.model.native.decoder import NativeDecoder
from sqs_core.model.native.weights import NoKernelsError
from sqs_core.model.shortlist import Shortlist, shortlist

_MAX_DEFAULT_THREADS = 4


class WholeModel:
    """A `HintDecoder` that runs the bundle's own graph."""

    def __init__(self, decoder: Decoder, reason: str) -> None:
        self.manifest = decoder.manifest
        self.context = decoder.context
        self.masked = decoder.masked
        self.cache_bytes = decoder.cache_bytes
        self.open = decoder.open
        self.description = f"the whole model on ONNX Runtime, as {reason}"
        self._decoder = decoder

    def run(
        self, cache: Cache, tokens: Sequence[int], scored: int, *, visible: NDArray[np.bool_] | None = None
    ) -> Shortlist:
        return shortlist(self._decoder.run(cache, tokens, scored, visible=visible))


# As `Decoder`, for one thread and with caches of its own, but `run` returns only each row's likeliest tokens.
# Its `description` tells the user what runs the pass, and why.
HintDecoder = NativeDecoder | WholeModel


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


def physical_cores() -> int:
    """That this process may use."""
    cores = psutil.cpu_count(logical=False) or 1
    if sys.platform != "darwin":
        cores = min(cores, len(psutil.Process().cpu_affinity()))
    return cores


def default_threads() -> int:
    """Leave a core for the link and the user. Past a few threads, memory bandwidth is the limit."""
    return max(1, min(physical_cores() - 1, _MAX_DEFAULT_THREADS))
