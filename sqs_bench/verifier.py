"""A real verifier, live or replaying a trace, in a process of its own, on a free port."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path

from sqs_bench.machine import pin
from sqs_bench.replay.pace import Pace
from sqs_core.errors import ModelError
from sqs_core.plumbing.terminal import note


def running_verifier(target: str, flags: Sequence[str], cores: Collection[int]) -> AbstractAsyncContextManager[str]:
    return _running(["cloud_verifier", target, "--port=0", "--log-json", f"--threads={len(cores)}", *flags], cores)


def running_replay(
    trace: Path, pace: Pace, keys: Sequence[str], cores: Collection[int]
) -> AbstractAsyncContextManager[str]:
    flags = [f"--pass-ms={pace.pass_ms}", f"--row-ms={pace.row_ms}", *(f"--api-key={key}" for key in keys)]
    return _running(["sqs_bench", "replay", str(trace.resolve()), "--port=0", "--log-json", *flags], cores)


@asynccontextmanager
async def _running(arguments: Sequence[str], cores: Collection[int]) -> AsyncIterator[str]:
    """Run a module, and yield its URL once it is ready."""
    environment = {name: value for name, value in os.environ.items() if name != "SQS_API_KEY"}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", *arguments, stderr=asyncio.subprocess.PIPE, env=environment, limit=1 << 24
    )
    assert process.stderr is not None
    try:
        pin(process.pid, cores)
        url = await _ready(process.stderr)
        discarding = asyncio.create_task(_discard(process.stderr))
        try:
            yield url
        finally:
            discarding.cancel()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def _ready(log: asyncio.StreamReader) -> str:
    while line := (await log.readline()).decode(errors="replace"):
        if line.startswith("error: "):
            raise ModelError(f"the verifier did not start: {line.removeprefix('error: ')}")
        if line.startswith("{") and (event := json.loads(line))["event"] == "ready":
            return str(event["url"])
        if line.startswith("Exporting"):
            note(line)
    raise ModelError("the verifier ended before it was ready: run sqs-cloud by itself to see why")


async def _discard(log: asyncio.StreamReader) -> None:
    while await log.read(1 << 16):
        pass
