"""Carries a session to the verifier, over as many connections as it takes. It knows nothing of schemes."""

import asyncio
from time import perf_counter

from edge_runtime.drafting.timing import Timing
from edge_runtime.session import Session
from edge_runtime.transport.http import Http, Retry, TransientError
from edge_runtime.transport.socket import Socket
from sqs_core.wire.errors import ProtocolError

_MAX_IDLE_SOCKETS = 8
_CLOSE_S = 0.1  # Closing a WebSocket takes a round trip, which nobody should wait for.


class Transport:
    def __init__(self, http: Http, timing: Timing, patience_s: float) -> None:
        self._http = http
        self._timing = timing
        self._patience_s = patience_s
        self._idle: list[Socket] = []
        self._tasks: set[asyncio.Task[None]] = set()  # One for each socket that has yet to close.

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_CLOSE_S)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._http.close()

    async def run(self, session: Session, wanted: asyncio.Event) -> None:
        """Return once the session has finished, or once `wanted` is clear, which cancels it at the verifier."""
        retry = Retry(self._patience_s)
        failed = False
        while True:
            self._idle = [socket for socket in self._idle if socket.reusable]
            idle = self._idle.pop() if self._idle and not failed else None
            try:
                return await self._carry(session, wanted, idle or await self._connect(), retry, failed)
            except (TransientError, ProtocolError) as error:
                if not error.retry_after and (isinstance(error, ProtocolError) or not self._http.reached):
                    raise
                if idle and not session.ready and isinstance(error, TransientError):
                    for socket in self._idle:  # It died while idle, as the others will have. That is no failure.
                        socket.close()
                    continue
                await retry.wait(error)
                failed = True

    async def _connect(self) -> Socket:
        socket = Socket(await self._http.connect(), self._timing)
        task = asyncio.create_task(socket.run(self._http.heartbeat_s))
        task.add_done_callback(self._tasks.discard)
        self._tasks.add(task)
        return socket

    async def _carry(
        self, session: Session, wanted: asyncio.Event, socket: Socket, retry: Retry, after_failure: bool
    ) -> None:
        try:
            session.connect(socket.send, after_failure=after_failure)
            while not session.finish and (wanted.is_set() or socket.has_frames):
                was_ready = session.ready
                session.receive(await socket.receive(), perf_counter())
                retry.reset() if was_ready else retry.connected()
        except Exception:  # Behind a load balancer, a new socket may reach a better replica.
            socket.close()
            raise
        finally:
            session.disconnect()
            socket.end_request()
            if socket.reusable and len(self._idle) < _MAX_IDLE_SOCKETS:
                self._idle.append(socket)
            else:
                socket.close()
