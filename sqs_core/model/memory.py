"""How much of the host's memory this process may still take, and the refusal of a model that needs more."""

from contextlib import suppress
from pathlib import Path

import psutil

from sqs_core.errors import ModelError

BYTES_PER_WEIGHT = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1, "int4": 0.5}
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


def check_fits(model: str, size: float, precision: str) -> None:
    """For a bundle whose weights take `size` bytes of the host."""
    if size > (free := free_memory()):
        advice = "Take a smaller model" if "int" in precision else "Pass --precision int8, which is approximate"
        raise too_large(model, size, precision, free, "this machine's memory", advice)


def too_large(model: str, size: float, precision: str, free: int, place: str, advice: str) -> ModelError:
    return ModelError(
        f"{model} is too large for {place}: its weights take at least {size / 1e9:.3g} GB in {precision}, "
        f"a pass needs some more, and {free / 1e9:.3g} GB are free. {advice}"
    )
