"""How much of the host's memory this process may still take."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """A container or a systemd unit may have a limit far below what the machine has free."""
    free = psutil.virtual_memory().available
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip().lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError, KeyError):  # No limit reads "max".
                usage = dict(line.split() for line in (_CGROUPS / group / "memory.stat").read_text().splitlines())
                free = min(free, int((_CGROUPS / group / "memory.max").read_text()) - int(usage["anon"]))
    return max(0, free)
