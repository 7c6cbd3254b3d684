"""Does `MaskJob`s in child processes, because a grammar can take any time or overflow llguidance's stack.

No library's pool will do: none sends a request's jobs to the process that has already compiled its grammar.
"""

import logging
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from cloud_verifier.engine.masks import MaskedTree, MaskJob
from sqs_core.vocabulary import Vocabulary
from sqs_core.wire.errors import Code, ProtocolError

_log = logging.getLogger(__name__)

Done = Callable[[MaskedTree | ProtocolError, float], None]  # With the seconds of work.

_COMMAND = [sys.executable, str(Path(__file__).with_name("mask_worker.py"))]
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
_PROCESSES = 6
_SLOW_PROCESSES = 4  # The most that new and slow grammars may occupy, so that quick ones always have the rest.
_BROKEN = OSError, EOFError, ValueError, pickle.UnpicklingError


class _Process:
    def __init__(self) -> None:
        self.popen: Popen[bytes] | None = None
        self.requests = set[int]()  # Those whose grammars it has compiled,
        self.ended: list[int] = []  # and those that it has yet to forget.

    def start(self, setup: object) -> None:
        self.popen = Popen(_COMMAND, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=os.environ | _ENVIRONMENT)
        self.ask(setup)

    def tell(self, message: object) -> None:
        assert self.popen and self.popen.stdin
        self.popen.stdin.write(pickle.dumps(message))
        self.popen.stdin.flush()

    def ask(self, message: object) -> Any:
        assert self.popen and self.popen.stdout
        self.tell(message)
        return pickle.load(self.popen.stdout)

    def stop(self) -> None:
        if self.popen:
            with suppress(OSError), self.popen:  # Leaving closes its pipes, and waits.
                self.popen.kill()


class MaskPool:
    """No process starts before the first job. From then on one is kept spare, since a start takes about a second."""

    def __init__(self, tokenizer_json: str, vocabulary: Vocabulary, limit_s: float) -> None:
        self._setup = tokenizer_json, vocabulary, limit_s
        self._limit_s = limit_s
        self._quick = ThreadPoolExecutor(_PROCESSES, "masks")
        self._slow = ThreadPoolExecutor(_SLOW_PROCESSES, "slow masks")
        self._changed = threading.Condition()
        self._processes: list[_Process] = []
        self._idle: list[_Process] = []  # The latest used is last.
        self._live = set[int]()  # Requests.
        self._starting = False
        self._closed = False

    def submit(self, job: MaskJob, done: Done, *, quick: bool) -> None:
        """`done` is called on another thread, unless the request is forgotten first."""
        with self._changed:
            if not self._closed:
                self._live.add(job.request)
                (self._quick if quick else self._slow).submit(self._run, job, done)

    def forget(self, request: int) -> None:
        with self._changed:
            self._live.discard(request)
            for process in self._processes:
                if request in process.requests:
                    process.requests.remove(request)
                    process.ended.append(request)
                    if process in self._idle and not self._closed:
                        self._idle.remove(process)
                        self._give_back(process)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._live.clear()
            self._changed.notify_all()
            for process in self._processes:
                if process in self._idle:
                    process.stop()
                elif process.popen:
                    process.popen.kill()  # The thread that is reading from it does the rest.
        self._quick.shutdown(wait=False)
        self._slow.shutdown(wait=False)

    def _run(self, job: MaskJob, done: Done) -> None:
        with self._changed:
            if (process := self._take(job.request)) is None:
                return
            process.requests.add(job.request)
        if process.popen is None or process.popen.poll() is not None:
            self._discard(process)
            _log.error("a process for grammars has stopped, or could not start")
            done(ProtocolError(Code.OVERLOADED, "the verifier's process for grammars has stopped", retry_after=1), 0)
            return
        started = time.monotonic()
        try:
            result, seconds = process.ask(job)
        except _BROKEN:
            seconds = time.monotonic() - started
            self._discard(process)
            cause = f"it took over {self._limit_s:g} s" if seconds >= self._limit_s else "it is too deep or too large"
            result = f"the grammar is too complex: {cause}"
        else:
            self._give_back(process)
        done(ProtocolError(Code.INVALID_REQUEST, result) if isinstance(result, str) else result, seconds)

    def _take(self, request: int) -> _Process | None:
        while request in self._live and not self._idle:
            self._start_another()
            self._changed.wait()
        if request not in self._live:
            return None
        process = next((each for each in reversed(self._idle) if request in each.requests), self._idle[-1])
        self._idle.remove(process)
        if not self._idle:
            self._start_another()
        return process

    def _start_another(self) -> None:
        if not self._starting and len(self._processes) < _PROCESSES:
            self._starting = True
            self._processes.append(process := _Process())
            threading.Thread(target=self._start, args=[process], daemon=True).start()

    def _start(self, process: _Process) -> None:
        try:
            process.start(self._setup)
        except _BROKEN:
            process.stop()  # The job that takes it reports that, and so none waits for ever.
        with self._changed:
            self._starting = False
            self._give_back(process)

    def _give_back(self, process: _Process) -> None:
        """An idle process holds nothing of a request that has ended."""
        with self._changed:
            with suppress(*_BROKEN):  # Its next job finds that out.
                while process.ended:
                    process.tell(process.ended.pop())
            self._idle.append(process)
            self._changed.notify_all()
            if self._closed:
                process.stop()

    def _discard(self, process: _Process) -> None:
        process.stop()
        with self._changed:
            self._processes.remove(process)
            self._changed.notify_all()
