"""Renders the target's chat template. Jinja's sandbox bounds neither time nor memory, so a process does."""

import atexit
import json
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from sqs_core.errors import InputError
from sqs_core.plumbing.terminal.pipes import ask_line

_SECONDS = 5
_COMMAND = [sys.executable, str(Path(__file__).with_name("sandbox.py"))]


class TemplateRefusedError(InputError):
    """The template itself failed, as it would again on the same input."""


class _Renderer:
    """One process serves every prompt, since it takes far longer to start than to render. Its methods block."""

    def __init__(self) -> None:
        self._process: Popen[bytes] | None = None
        self._starting = threading.Lock()
        self._turn = threading.Lock()

    def start(self) -> Popen[bytes]:
        with self._starting:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._process = Popen(_COMMAND, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
            return self._process

    def stop(self) -> None:
        if self._process:
            with suppress(OSError), self._process:  # Leaving closes its pipes, and waits.
                self._process.kill()

    def render(self, template: str, variables: dict[str, Any]) -> str:
        try:
            task = json.dumps([template, variables]).encode()
        except (TypeError, ValueError) as error:
            raise InputError(f"messages and template options must be JSON values: {error}") from None
        with self._turn:
            process = self.start()
            if not (line := ask_line(process, task, _SECONDS, process.kill)):
                self.stop()
        answer = json.loads(line) if line else {"error": f"it crashed, or took over {_SECONDS} s"}
        if "error" in answer:
            failure = TemplateRefusedError if line else InputError
            raise failure(f"the target's chat template failed ({answer['error']}); a raw prompt does without it")
        return str(answer["text"])


renderer = _Renderer()
atexit.register(renderer.stop)
if sys.platform != "win32":  # A forked child must not share its parent's pipes.
    os.register_at_fork(after_in_child=lambda: _Renderer.__init__(renderer))
