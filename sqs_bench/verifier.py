"""A real sqs-cloud in a process of its own, on a free port."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress

from sqs_bench.machine import pin
from sqs_core.errors import ModelError
from sqs_core.terminal import note


@asynccontextmanager
async def running_verifier(target: str, flags: Sequence[str], cores: Collection[int]) -> AsyncIterator[str]:
    """Yield its URL once it is ready."""
    command = [sys.executable, "-m", "cloud_verifier", target, "--port=0", "--log-json", f"--threads={len(cores)}"]
    environment = {name: value for name, value in os.environ.items() if name != "SQS_API_KEY"}
    process = await asyncio.create_subprocess_exec(
        *command, *flags, stderr=asyncio.subprocess.PIPE, env=environment, limit=1 << 24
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
