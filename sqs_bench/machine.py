"""The machine that a benchmark runs on: its description, and its cores."""

import os
import platform
import sys
from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path

import psutil


def cores() -> list[int]:
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def pin(pid: int, chosen: Collection[int]) -> bool:
    """Hold a process to `chosen`. macOS cannot."""
    if sys.platform == "linux":
        for thread in psutil.Process(pid).threads():
            os.sched_setaffinity(thread.id, chosen)
    elif sys.platform == "win32":
        psutil.Process(pid).cpu_affinity(list(chosen))
    return sys.platform in ("linux", "win32")


def describe() -> str:
    import onnxruntime

    processor = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).is_file():
        lines = info.read_text(encoding="utf-8").splitlines()
        processor = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), processor)
    software = f"Python {platform.python_version()}, ONNX Runtime {onnxruntime.__version__}, numpy {version('numpy')}"
    return f"{processor}, {os.cpu_count()} cores, {platform.system()}; {software}"
