"""Keeps the engine's process running, and carries passes to it."""

import atexit
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import count

from cloud_verifier.backends.vllm.facts import Facts
from cloud_verifier.backends.vllm.relay import Frame, read_frames, write_frame
from sqs_core.errors import ModelError
from sqs_core.wire.errors import Code, ProtocolError

_log = logging.getLogger(__name__)

_EngineProcess = subprocess.Popen[bytes]

_RETRY_S = 10
_GRACE_S = 3
_POLL_S = 0.2


class Connection:
    """One run of the engine. Any number of passes may be in flight."""

    def __init__(self, process: _EngineProcess) -> None:
        assert process.stdin and process.stdout
        self._input = process.stdin
        self._output = process.stdout
        if not (hello := next(read_frames(self._output), None)):
            raise ModelError("vLLM stopped while it loaded: see its log above. If memory ran out, lower --precision")
        if "error" in (fields := json.loads(hello.body)):
            raise ModelError(fields["error"])
        self.facts = Facts(**fields)
        self.up = True
        self._tags = count()
        self._in_flight: dict[int, tuple[float, Future[bytes]]] = {}  # When each was sent, oldest first.
        self._lock = threading.Lock()  # Never held over a write, which blocks while the engine hangs.
        threading.Thread(target=self._receive, name="engine-replies", daemon=True).start()

    def send(self, rank: int, message: bytes) -> Future[bytes]:
        """Only one thread may send at a time."""
        tag = next(self._tags)
        reply = Future[bytes]()
        with self._lock:
            if not self.up:
                raise _restarting()
            self._in_flight[tag] = time.monotonic(), reply
        try:
            write_frame(self._input, Frame(tag, rank, message))
        except (OSError, ValueError):  # The pipe is broken, or closed.
            self.fail()
        return reply

    def longest_wait(self) -> float:
        with self._lock:
            return next((time.monotonic() - sent for sent, _ in self._in_flight.values()), 0)

    def fail(self) -> None:
        with self._lock:
            self.up = False
            while self._in_flight:
                self._in_flight.popitem()[1][1].set_exception(_restarting())

    def _receive(self) -> None:
        with self._output:
            for frame in read_frames(self._output):
                with self._lock:
                    if waiting := self._in_flight.pop(frame.tag, None):
                        waiting[1].set_result(frame.body)
        self.fail()


class Supervisor:
    """An engine that dies, or takes over `timeout_s` for a pass, is started again, with a new `connection`."""

    def __init__(self, command: Sequence[str], timeout_s: float) -> None:
        self._command = command
        self._timeout_s = timeout_s
        self._closed = threading.Event()
        atexit.register(self.close)
        started = time.monotonic()
        self.connection = self._start()
        self._load_s = time.monotonic() - started
        threading.Thread(target=self._supervise, name="engine", daemon=True).start()

    def close(self) -> None:
        """Return once the engine has let go of its GPUs."""
        self._closed.set()
        atexit.unregister(self.close)
        assert self.process.stdin
        with suppress(OSError):
            self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        _kill(self.process)

    def _start(self) -> Connection:
        # A process group of its own holds vLLM's workers too, and does not hear the terminal's Ctrl-C.
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, start_new_session=True)
        try:
            return Connection(self.process)
        except ModelError:
            _kill(self.process)
            raise

    def _supervise(self) -> None:
        while True:
            while self.connection.up and self.process.poll() is None:
                if self.connection.longest_wait() > self._timeout_s:
                    _log.error("a pass outlasted --engine-timeout")
                    self.connection.fail()
                    _kill(self.process)
                time.sleep(_POLL_S)
            self.connection.fail()
            if self._closed.is_set():
                return
            _kill(self.process)
            _log.error("the engine stopped, and is being restarted", extra={"fields": {"status": self.process.poll()}})
            while not self._closed.is_set() and not self._restart():
                self._closed.wait(_RETRY_S)

    def _restart(self) -> bool:
        watchdog = threading.Timer(3 * self._load_s + self._timeout_s, lambda: _kill(self.process))
        watchdog.daemon = True
        watchdog.start()
        try:
            connection = self._start()
            if connection.facts != self.connection.facts:
                _kill(self.process)
                raise ModelError("it came back with another model: restart the verifier")
        except (ModelError, OSError) as error:
            _log.error("the engine did not start", extra={"fields": {"cause": str(error)}})
            return False
        finally:
            watchdog.cancel()
        self.connection = connection
        _log.info("the engine is back")
        return True


def _restarting() -> ProtocolError:
    return ProtocolError(Code.UNAVAILABLE, "the verifier's engine is restarting", retry_after=1)


def _kill(process: _EngineProcess) -> None:
    """SIGTERM first, on which vLLM's workers give back their shared memory."""
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):  # The group is empty.
            os.killpg(process.pid, signal.SIGTERM)
            for _ in range(10 * _GRACE_S):
                time.sleep(0.1)
                process.poll()
                os.killpg(process.pid, 0)
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
