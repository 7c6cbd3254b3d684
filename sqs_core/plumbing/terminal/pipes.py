"""Questions to a child process, a line each."""

import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress


def ask_line(process: "subprocess.Popen[bytes]", line: bytes, seconds: float, give_up: Callable[[], None]) -> bytes:
    """Return the answer, or b"" if the process ends first. After `seconds`, `give_up` is called, and must end it."""
    assert process.stdin and process.stdout
    answer = b""
    watchdog = threading.Timer(seconds, give_up)
    watchdog.start()
    with suppress(OSError):
        process.stdin.write(line + b"\n")
        process.stdin.flush()
        answer = process.stdout.readline()
    watchdog.cancel()
    return answer if answer.endswith(b"\n") else b""
