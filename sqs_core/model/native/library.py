"""Compiles the C sources for this processor, once, and declares their structs and functions."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from ctypes import POINTER, Structure, c_float, c_int, c_void_p
from pathlib import Path

from sqs_core.model.native.weights import NoKernelsError
from sqs_core.model.store import cache_folder

_SOURCES = Path(__file__).parent
_CPU_INFO = Path("/proc/cpuinfo")
# Not -ffast-math: a library linked with it changes how the whole process rounds.
_FLAGS = ("-std=gnu11", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fPIC")


class TeamStruct(Structure):
    _fields_ = (
        ("task", c_void_p),
        ("arguments", c_void_p),
        *((name, c_int) for name in ("threads", "items", "unclaimed", "unfinished", "open")),
    )


class LinearStruct(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("weights", "scales", "bias")),
        *((name, c_int) for name in ("inputs", "outputs", "bits")),
        ("zero", c_float),
    )


class QuantisedStruct(Structure):
    _fields_ = tuple((name, c_void_p) for name in ("levels", "scales", "sums"))


class CacheStruct(Structure):
    _fields_ = (("entries", c_void_p), *((name, c_int) for name in ("layers", "kv_heads", "capacity", "head_size")))


class LayerStruct(Structure):
    _fields_ = (
        *((name, LinearStruct) for name in ("qkv", "out", "up", "down")),
        *((name, c_void_p) for name in ("attention_gain", "mlp_gain", "query_gain", "key_gain")),
        *((name, c_void_p) for name in ("out_gain", "down_gain", "cos", "sin")),
        ("scale", c_float),
        ("window", c_int),
        ("gelu", c_int),
    )


class ModelStruct(Structure):
    _fields_ = (
        ("layers", POINTER(LayerStruct)),
        ("team", POINTER(TeamStruct)),
        ("quantised", QuantisedStruct),
        ("wide", c_void_p),
        ("narrow", c_void_p),
        ("heads", c_int),
        ("epsilon", c_float),
    )


class OutputStruct(Structure):
    _fields_ = (
        ("rough", LinearStruct),
        *((name, c_void_p) for name in ("levels", "scales", "directions", "amounts")),
        ("rank", c_int),
        ("vocabulary", c_int),
    )


_ARGUMENTS = {
    "assist": (POINTER(TeamStruct),),
    "pack": (POINTER(LinearStruct), c_void_p, c_float),
    "gather": (POINTER(CacheStruct), c_int, c_void_p, c_int),
    "forward": (POINTER(ModelStruct), POINTER(CacheStruct), c_void_p, c_int, c_int, c_void_p, c_void_p),
    "shortlist": (POINTER(ModelStruct), POINTER(OutputStruct), c_void_p, c_int, c_int, c_void_p, c_void_p),
}


def load_library() -> ctypes.CDLL:
    """`CC` names the compiler, and `CFLAGS` replaces the flag that selects this processor."""
    if os.name != "posix":
        raise NoKernelsError("the kernels need Linux or macOS")
    try:
        library = ctypes.CDLL(str(_build()))
    except (OSError, ValueError) as error:
        raise NoKernelsError(f"the kernels could not be compiled and loaded: {error}") from error
    for name, arguments in _ARGUMENTS.items():
        function = getattr(library, name)
        function.argtypes = arguments
        function.restype = None
    return library


def compile_command() -> list[str]:
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS]
    if flags := os.environ.get("CFLAGS"):
        return [*compiler, *shlex.split(flags)]
    if platform.machine() in ("x86_64", "amd64"):
        return [*compiler, "-march=native"]
    native = [*compiler, "-mcpu=native"]
    # A compiler that is older than an Arm core takes it for the plainest. Linux knows what the core can do.
    has_dot_product = _CPU_INFO.is_file() and b"asimddp" in _CPU_INFO.read_bytes().split()
    if has_dot_product and not any("__ARM_FEATURE_DOTPROD" in macro for macro in _macros(native)):
        return [*compiler, "-march=armv8.2-a+dotprod"]
    return native


def _macros(command: list[str]) -> list[str]:
    return sorted(_run([*command, "-dM", "-E", "-xc", os.devnull]))


def _build() -> Path:
    command = compile_command()
    # The compiler's macros name its version and the processor's features, so machines can share a cache.
    digest = hashlib.sha256(repr((command, _macros(command))).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    path = cache_folder() / "kernels" / f"{digest.hexdigest()[:16]}.so"
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            built = Path(folder, path.name)
            _run([*command, "-shared", str(_SOURCES / "forward.c"), "-o", str(built), "-lm"])
            built.replace(path)
    return path


def _run(command: list[str]) -> list[str]:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = next((line for line in done.stderr.splitlines() if "error" in line), f"status {done.returncode}")
        raise NoKernelsError(f"{command[0]} could not compile the kernels: {cause}")
    return done.stdout.splitlines()
