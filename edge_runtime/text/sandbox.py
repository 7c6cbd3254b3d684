"""Runs templates and schemas in child processes, which bound their time and memory and contain their crashes."""

import atexit
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import LifoQueue
from subprocess import DEVNULL, PIPE, Popen
from threading import Timer
from typing import Any, Literal

from sqs_core.errors import InputError

_SECONDS = 5
_MAX_PROCESSES = 4
_COMMAND = [sys.executable, str(Path(__file__).with_name("sandbox_child.py"))]
_FAILURES = {
    "render": "the target's chat template failed ({}); a raw prompt does without it",
    "relax": "a schema cannot be used: {}",
    "check": "the answer cannot be checked against its schema: {}",
}


class TaskRefusedError(InputError):
    """The task itself failed, as it would again on the same input."""


class _Sandbox:
    """A process takes far longer to start than to answer, so it is kept. Another starts only when all are busy."""

    def __init__(self) -> None:
        self._idle = LifoQueue[Popen[bytes] | None]()  # None is a place for a process.
        for _ in range(_MAX_PROCESSES):
            self._idle.put(None)

    def start(self) -> None:
        with self._process():
            pass

    def stop(self) -> None:
        for process in self._idle.queue:
            _kill(process)

    def run(self, task: Literal["render", "relax", "check"], *arguments: Any) -> Any:
        """It blocks, and any number of threads may call it at once."""
        try:
            question = json.dumps([task, *arguments]).encode()
        except (TypeError, ValueError) as error:
            raise InputError(f"messages and template options must be JSON values: {error}") from None
        with self._process() as process:
            if not (line := _ask(process, question)):
                raise InputError(_FAILURES[task].format(f"it crashed, or took over {_SECONDS} s"))
        if "error" in (answer := json.loads(line)):
            raise TaskRefusedError(_FAILURES[task].format(answer["error"]))
        return answer["value"]

    @contextmanager
    def _process(self) -> Iterator[Popen[bytes]]:
        process = self._idle.get()
        try:
            if process is None or process.poll() is not None:
                _kill(process)
                process = Popen(_COMMAND, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
            yield process
        except BaseException:  # Or a late answer would go to the next caller.
            _kill(process)
            raise
        finally:
            self._idle.put(process)


def _ask(process: Popen[bytes], question: bytes) -> bytes:
    """The line that answers it, or b"" if the process ends first, as it is made to once its time is up."""
    assert process.stdin and process.stdout
    answer = b""
    watchdog = Timer(_SECONDS, process.kill)
    watchdog.start()
    with suppress(OSError):
        process.stdin.write(question + b"\n")
        process.stdin.flush()
        answer = process.stdout.readline()
    watchdog.cancel()
    return answer if answer.endswith(b"\n") else b""


def _kill(process: Popen[bytes] | None) -> None:
    if process:
        with suppress(OSError), process:  # Leaving closes its pipes, and waits.
            process.kill()


sandbox = _Sandbox()
atexit.register(sandbox.stop)
if sys.platform != "win32":  # A forked child must not share its parent's pipes.
    os.register_at_fork(after_in_child=lambda: _Sandbox.__init__(sandbox))
