"""Runs a verifier as a process: listen, load, serve, and drain on a signal."""

import asyncio
import gc
import logging
import os
import signal
import ssl
from collections.abc import Callable
from pathlib import Path

from cloud_verifier.backends import Backend
from cloud_verifier.serving.server import MakeDraft, Verifier
from sqs_core.errors import InputError, ModelError
from sqs_core.plumbing.web.listening import listening, stop_signals

_log = logging.getLogger(__name__)

# A full batch makes thousands of small objects between two passes, and frees them with no help from the collector.
_GC_THRESHOLD = 50_000


def tls_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key is not None:
            raise InputError("--tls-key needs --tls-cert")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise InputError("--tls-cert and --tls-key must be a PEM certificate and its unencrypted key") from None
    return context


async def serve(
    verifier: Verifier,
    model: str,
    make_backend: Callable[[], Backend],
    make_draft: MakeDraft,
    host: str,
    port: int,
    tls: ssl.SSLContext | None,
) -> None:
    signals = stop_signals(verifier.keys.reload if verifier.keys.file else None)
    async with listening(verifier.app, host, port, tls) as url:
        _log.info("loading", extra={"fields": {"url": url, "model": model}})
        loading = asyncio.create_task(verifier.load(make_backend, make_draft))
        stopping = asyncio.create_task(signals.get())
        await asyncio.wait([loading, stopping], return_when=asyncio.FIRST_COMPLETED)
        if not loading.done():
            os._exit(130)  # A thread that is downloading or exporting cannot be interrupted, and loses nothing.
        info = loading.result()
        gc.freeze()  # Otherwise a full collection walks all that torch has imported, in the middle of a pass.
        gc.set_threshold(_GC_THRESHOLD)
        facts = {"url": url, "precision": info.precision, "runtime": info.runtime, "context": info.context_length}
        _log.info("ready", extra={"fields": facts | ({"draft": info.draft} if info.draft else {})})
        await asyncio.wait([stopping, asyncio.create_task(verifier.watch())], return_when=asyncio.FIRST_COMPLETED)
        if not stopping.done():
            await verifier.stop()
            raise ModelError("the model has stopped working: see the log above, and restart the verifier")
        if stopping.result() == signal.SIGTERM:
            _log.info("draining")
            waits = [asyncio.create_task(verifier.drain()), asyncio.create_task(signals.get())]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        await verifier.stop()
    _log.info("stopped")
