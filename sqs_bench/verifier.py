"""Starts a real verifier, live or replaying a trace, in a process of its own. Asks any verifier about itself."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from edge_runtime import defaults
from edge_runtime.target import Target, TargetCache
from edge_runtime.transport.http import Http
from sqs_bench.machine import pin
from sqs_bench.pass_time import PassTime
from sqs_core.errors import LinkError, ModelError
from sqs_core.method.sampling import Sampling
from sqs_core.plumbing.terminal import note
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec
from sqs_core.wire.info import Info


def running_verifier(target: str, flags: Sequence[str], cores: Collection[int]) -> AbstractAsyncContextManager[str]:
    """It keeps no KV caches between runs. `flags` take the place of ours, and may end with vLLM's."""
    named = {flag.partition("=")[0] for flag in flags}
    usual = "--port=0", "--log-json", f"--threads={len(cores)}", "--keep-caches=0"
    own = [flag for flag in usual if flag.partition("=")[0] not in named]
    return _running(["sqs_bench.precision", target, *own, *flags], cores)


def running_replay(
    trace: Path, pass_time: PassTime, flags: Sequence[str], cores: Collection[int]
) -> AbstractAsyncContextManager[str]:
    pace = [f"--{name.replace('_', '-')}={value}" for name, value in asdict(pass_time).items()]
    flags = [*pace, f"--threads={len(cores)}", *flags]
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
        draining = asyncio.create_task(process.stderr.read())  # A full pipe would stop the verifier.
        try:
            yield url
        finally:
            draining.cancel()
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


async def fetch_target(url: str) -> Target:
    async with _http(url) as http:
        return await TargetCache(http, defaults.PATIENCE_S).get(refresh=True)


async def stated_costs(url: str, info: Info) -> m.Ready:
    """What a verifier has learnt that a pass and a row cost. It says so at the start of any request."""
    codec = Codec(info.vocabulary.size)
    opening = m.Open(0, int(info.target, 16), m.Mode.STREAM, 0, codec.vocabulary, 1, 2, 1, (0,), Sampling(0))
    async with _http(url) as http, await http.connect() as socket:
        await socket.send_bytes(codec.encode(opening))
        reply = codec.decode(await socket.receive_bytes())
    if not isinstance(reply, m.Ready):
        raise LinkError(f"the verifier did not state its costs: {reply}")
    return reply


@asynccontextmanager
async def _http(url: str) -> AsyncIterator[Http]:
    http = Http(url, os.environ.get("SQS_API_KEY"), None, defaults.PATIENCE_S / 6)
    try:
        yield http
    finally:
        await http.close()


async def read_metric(url: str, name: str) -> float:
    """0 where the verifier does not say."""
    headers = {"Authorization": f"Bearer {key.strip()}"} if (key := os.environ.get("SQS_API_KEY")) else {}
    try:
        async with aiohttp.request("GET", f"{url}/metrics", headers=headers, raise_for_status=True) as response:
            families = text_string_to_metric_families(await response.text())
    except aiohttp.ClientError:
        return 0
    return next((each.value for family in families for each in family.samples if name in (each.name, family.name)), 0)
