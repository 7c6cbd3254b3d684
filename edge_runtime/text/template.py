"""Renders the cloud's chat template. Jinja's sandbox bounds neither time nor memory, so a process does."""

import atexit
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqs_core.errors import InputError
from sqs_core.terminal.pipes import ask_line

_SECONDS = 5


class _Renderer:
    """One process serves every prompt, since it takes far longer to start than to render. Its methods block."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._starting, self._turn = threading.Lock(), threading.Lock()
        atexit.register(self._stop)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._disown)

    def start(self) -> "subprocess.Popen[bytes]":
        with self._starting:
            if self._process is None or self._process.poll() is not None:
                self._stop()
                # Not asyncio's subprocesses, which the event loop of a notebook on Windows does not have.
                command, pipe = [sys.executable, str(Path(__file__).with_name("sandbox.py"))], subprocess.PIPE
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            return self._process

    def render(self, template: str, variables: Mapping[str, Any], limit: int) -> str:
        try:
            task = json.dumps({"template": template, "variables": variables, "limit": limit}).encode()
        except (TypeError, ValueError) as error:
            raise InputError(f"template options must be JSON values: {error}") from None
        with self._turn:
            answer = self._ask(task)
        if "error" in answer:
            raise InputError(f"the target's chat template failed ({answer['error']}); a raw prompt does without it")
        return str(answer["text"])

    def _ask(self, task: bytes) -> dict[str, str]:
        process, late = self.start(), threading.Event()

        def give_up() -> None:
            late.set()
            process.kill()

        if (line := ask_line(process, task, _SECONDS, give_up)) and not late.is_set():
            return dict(json.loads(line))
        process.kill()
        process.wait()
        return {"error": f"it took over {_SECONDS} s" if late.is_set() else "it crashed the renderer"}

    def _stop(self) -> None:
        if self._process:
            with suppress(OSError), self._process:  # Leaving closes its pipes, and waits.
                self._process.kill()

    def _disown(self) -> None:
        """A forked child must not share its parent's pipes."""
        self._process, self._starting, self._turn = None, threading.Lock(), threading.Lock()


renderer = _Renderer()
