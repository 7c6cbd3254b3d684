"""Whether anything waits in standard input."""

import os
import select
import stat
import sys


def has_unread_input() -> bool:
    """Whether a file or a pipe has input, or may yet have. It reads nothing, and does not wait."""
    if sys.stdin is None or sys.stdin.isatty():
        return False
    status = os.fstat(0)
    if stat.S_ISREG(status.st_mode):
        return status.st_size > os.lseek(0, 0, os.SEEK_CUR)
    if not stat.S_ISFIFO(status.st_mode):
        return False
    if sys.platform == "win32":
        return True
    import fcntl
    import termios

    # A pipe that is ready with no bytes in it has ended. One that is not ready has a writer who is still at work.
    return not select.select([0], [], [], 0)[0] or any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
