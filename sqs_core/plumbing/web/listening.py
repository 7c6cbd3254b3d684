"""Starts an aiohttp application, and passes it the signals that stop it or reload its keys."""

import asyncio
import os
import re
import signal
import ssl
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from sqs_core.errors import InputError


@asynccontextmanager
async def listening(
    app: web.Application, host: str, port: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[str]:
    """Yield the URL. Port 0 takes a free one. A handler is cancelled when its client hangs up."""
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=2, keepalive_timeout=75)
    await runner.setup()
    assert runner.server is not None
    # A middleware would be too late: the route is chosen before it runs.
    make_request = runner.server.request_factory
    runner.server.request_factory = lambda *parts: _with_single_slashes(make_request(*parts))
    try:
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls, backlog=1024).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise InputError(f"cannot listen on {host}:{port} ({cause}): choose another --host or --port") from None
        name = f"[{host}]" if ":" in host else host
        yield f"http{'s' if tls else ''}://{name}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def _with_single_slashes(request: web.BaseRequest) -> web.BaseRequest:
    """A base URL that ends in a slash doubles it. A redirect would not do, as many clients drop a POST's body."""
    url = request.rel_url
    if "//" not in url.raw_path:
        return request
    return request.clone(rel_url=url.with_path(re.sub("/+", "/", url.raw_path), encoded=True).with_query(url.query))


def stop_signals(reload: Callable[[], None] | None = None) -> asyncio.Queue[int]:
    """Queue each SIGINT and SIGTERM, and call `reload` on SIGHUP. With none, closing the terminal ends the process."""
    loop = asyncio.get_running_loop()
    signals = asyncio.Queue[int]()

    def handle(number: int, _: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(signals.put_nowait, number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)  # The loop's own handlers do not exist on Windows.
    if reload and sys.platform != "win32":
        loop.add_signal_handler(signal.SIGHUP, reload)
    return signals
