"""Keeps the engine's process running, and speaks to it in lines of JSON."""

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
from contextlib import suppress
from typing import Any

from sqs_core.errors import ModelError
from sqs_core.terminal.pipes import ask_line
from sqs_core.wire.errors import Code, ProtocolError

_log = logging.getLogger(__name__)

_Process = subprocess.Popen[bytes]
_SAME_TARGET = "files", "precision", "variant", "context", "width", "ranks"
_RETRY_S, _GRACE_S = 10, 3


class Supervisor:
    """An engine that dies, or takes over `timeout_s` for a pass, is started again. Meanwhile `up` is false."""

    def __init__(self, command: Sequence[str], timeout_s: float) -> None:
        self._command, self._timeout_s = command, timeout_s
        self._closed = threading.Event()
        atexit.register(self.close)
        started = time.monotonic()
        self.facts = self._start()
        self._load_s = time.monotonic() - started
        self.up, self.restarts = True, 0
        threading.Thread(target=self._supervise, name="engine", daemon=True).start()

    def ask(self, orders: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Run one pass, and return a reply for each order."""
        process, line = self.process, b""
        if self.up:
            line = ask_line(process, json.dumps(orders).encode(), self._timeout_s, lambda: self._give_up(process))
        if not line:
            raise ProtocolError(Code.UNAVAILABLE, "the verifier's engine is restarting", retry_after=1)
        replies: list[dict[str, Any]] = json.loads(line)
        return replies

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

    def _start(self) -> dict[str, Any]:
        # A process group of its own holds vLLM's workers too, and does not hear the terminal's Ctrl-C.
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, start_new_session=True)
        assert self.process.stdout
        facts: dict[str, Any] = {}
        with suppress(ValueError):
            facts = json.loads(self.process.stdout.readline())
        if "error" in facts or not facts:
            _kill(self.process)
            raise ModelError(facts.get("error", "vLLM stopped while it loaded: see its log above"))
        return facts

    def _supervise(self) -> None:
        while True:
            status = self.process.wait()
            self.up = False
            _kill(self.process)
            if self._closed.is_set():
                return
            _log.error("the engine stopped, and is being restarted", extra={"fields": {"status": status}})
            watchdog = threading.Timer(3 * self._load_s + self._timeout_s, lambda: _kill(self.process))
            watchdog.daemon = True
            watchdog.start()
            try:
                facts = self._start()
                if any(facts[name] != self.facts[name] for name in _SAME_TARGET):
                    _kill(self.process)
                    raise ModelError("it came back with another model: restart the verifier")
                self.restarts += 1
                self.up = True
                _log.info("the engine is back")
            except (ModelError, OSError) as error:
                _log.error("the engine did not start", extra={"fields": {"cause": str(error)}})
            watchdog.cancel()
            self._closed.wait(0 if self.up else _RETRY_S)

    def _give_up(self, process: _Process) -> None:
        self.up = False
        _log.error("a pass outlasted --engine-timeout")
        _kill(process)


def _kill(process: _Process) -> None:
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
