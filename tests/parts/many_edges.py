"""Many edges on real sockets, against a replaying verifier in another process: `make host-time` and `make soak`.

The edges know the recorded answers, and so need no draft. Their hints are right as often as they claim to be.
"""

import asyncio
import multiprocessing
import os
import random
import socket
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

import aiohttp
import click
from prometheus_client.parser import text_string_to_metric_families

from cloud_verifier.serving.admission import allow_sockets
from cloud_verifier.serving.limits import Limits
from cloud_verifier.serving.server import Verifier
from cloud_verifier.serving.service import serve
from sqs_bench import machine
from sqs_bench.pass_time import PassTime
from sqs_bench.replay.backend import ReplayBackend
from sqs_bench.replay.trace import WARM_UP, RecordedAnswer, Trace, read_trace
from sqs_core.method.sampling import Sampling
from sqs_core.plumbing.terminal import Command
from sqs_core.vocabulary import Vocabulary
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec
from sqs_core.wire.info import Info

_VOCABULARY = 152_000  # Of a random trace.
_CONFIDENCES = 5, 9, 13, 15, 15  # Like the reference pair's draft, a first choice is right three times in four.


@dataclass(frozen=True)
class Setting:
    trace: Trace
    pass_time: PassTime
    connected: int
    active: int
    depth: int = 12  # Of each edge's tree.
    cloud_hints: bool = True
    limits: Limits = Limits()  # noqa: RUF009  It is frozen.


def random_trace(tokens):
    def answer(seed):
        text = random.Random(seed).choices(range(_VOCABULARY), k=16 + tokens)
        return RecordedAnswer(WARM_UP, seed, text[:16], text[16:], [[]] * tokens, [[]] * tokens)

    info = Info("random", "none", "numpy", m.MAX_TEXT, "0" * 16, Vocabulary(_VOCABULARY, ""))
    return Trace(info, "{}", 0.7, tokens, answer(256), [*map(answer, range(256))])


class _Guesser:
    """At each position of `text` it hints a first and a second choice, and goes on under the first."""

    def __init__(self, opening, text, depth):
        self._size = opening.vocabulary
        self._length = len(opening.tokens)
        self._random = random.Random(opening.request_id)
        self._text = text
        self._depth = depth
        self._ahead = []  # Its first choices beyond what is committed.

    def hear(self, tokens):
        self._length += len(tokens)
        self._ahead = self._ahead[len(tokens) :] if list(tokens) == self._ahead[: len(tokens)] else []

    def hints(self):
        """Those that bring the verifier's tree back to its full depth."""
        hints = []
        for right in self._text[self._length + len(self._ahead) : self._length + self._depth]:
            first = self._random.choice(_CONFIDENCES)
            second = (m.CONFIDENCES - first) // 3
            miss = self._random.uniform(0, m.CONFIDENCES) - (first + 0.5)
            back = int(bool(self._ahead))
            self._ahead.append(right if miss < 0 else (right + 1) % self._size)
            hints.append(m.Hint(back, right if 0 <= miss < second + 0.5 else (right + 2) % self._size, second))
            hints.append(m.Hint(2 * back, self._ahead[-1], first))
        return m.Hints(self._length % 256, tuple(hints)) if hints else None


class Edges:
    """Each socket in turn carries a request, so many at a time. `outcomes` counts how those ended."""

    def __init__(self, setting, session):
        self.outcomes = Counter()
        self._setting = setting
        self._session = session
        self._answers = [answer for answer in setting.trace.answers if not answer.grammar]
        self._codec = Codec(setting.trace.info.vocabulary.size)
        self._numbers = count(1)
        self._idle = asyncio.Queue()

    async def metrics(self):
        async with self._session.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return {"at": time.perf_counter()} | {each.name: each.value for family in families for each in family.samples}

    async def connect(self):
        """Return the tasks, none of which ends unless something fails."""
        while True:
            with suppress(aiohttp.ClientError):
                async with self._session.get("/v1/info", raise_for_status=True) as response:
                    target = int((await response.json())["target"], 16)
                break
            await asyncio.sleep(0.05)
        tasks = []
        for _ in range(self._setting.connected):
            link = await self._session.ws_connect("/v1/generate", protocols=[m.SUBPROTOCOL])
            tasks.append(asyncio.create_task(self._read(link, replies := asyncio.Queue())))
            self._idle.put_nowait((link, replies))
        return tasks + [asyncio.create_task(self._ask(target)) for _ in range(self._setting.active)]

    async def _read(self, link, replies):
        """An idle socket is read too, or it would answer no ping."""
        async for frame in link:
            replies.put_nowait(self._codec.decode(frame.data))
        raise ConnectionError("the verifier closed a socket")

    async def _ask(self, target):
        setting, codec = self._setting, self._codec
        while True:
            link, replies = await self._idle.get()
            number = next(self._numbers)
            answer = self._answers[number % len(self._answers)]
            text = answer.prompt_tokens + answer.tokens
            sizes = codec.vocabulary, 1, len(text), len(answer.prompt_tokens)
            sampling = Sampling(setting.trace.temperature)
            opening = m.Open(number, target, m.Mode.STREAM, answer.seed, *sizes, tuple(answer.prompt_tokens), sampling)
            opening = replace(opening, scope=number, cloud_hints=setting.cloud_hints)
            edge = _Guesser(opening, text, setting.depth)
            await link.send_bytes(codec.encode(opening))
            tokens = []
            while not isinstance(reply := await replies.get(), m.Failure):
                if isinstance(reply, m.Tokens):
                    tokens += reply.tokens
                    edge.hear(reply.tokens)
                    if reply.finish:
                        break
                if replies.empty() and (hints := edge.hints()):
                    await link.send_bytes(codec.encode(hints))
            self.outcomes["right" if tokens == answer.tokens else getattr(reply, "reason", "another text")] += 1
            self._idle.put_nowait((link, replies))


def _serve(setting, port):
    backend = partial(ReplayBackend, setting.trace, setting.pass_time)
    asyncio.run(serve(Verifier(setting.limits), "replay", backend, lambda _: None, "127.0.0.1", port, None))


@asynccontextmanager
async def running(setting):
    """Yield the `Edges`, all connected, and the verifier's process. A socket that breaks raises on the way out."""
    allow_sockets(setting.connected)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    verifier = multiprocessing.get_context("spawn").Process(target=_serve, args=(setting, port))
    verifier.start()
    tasks = []
    try:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as session:
            tasks = await asyncio.wait_for((edges := Edges(setting, session)).connect(), 120)
            yield edges, verifier
            for task in tasks:
                if not task.cancel():
                    task.result()
    finally:
        verifier.kill()
        verifier.join()


async def _report(setting, seconds, lines):
    click.echo("seconds  passes  streams  hints each  waits, ms  by the metric  sockets  resident, MiB")
    async with running(setting) as (edges, verifier):
        cores = machine.cores()
        machine.pin(os.getpid(), cores[:1])
        machine.pin(verifier.pid, cores[1:] or cores)
        await asyncio.sleep(2)
        first = before = await edges.metrics()
        for _ in range(lines):
            await asyncio.sleep(seconds / lines)
            after = await edges.metrics()
            names = "passes", "rows", "tokens", "accepted_tokens", "verified_tokens", "host_seconds"
            passes, rows, tokens, accepted, hints, host_s = (
                after[f"sqs_{name}_total"] - before[f"sqs_{name}_total"] for name in names
            )
            shares = tokens - accepted  # A stream's share of a pass commits one token that was no hint.
            busy_s = passes * setting.pass_time.seconds(rows / passes, 0, 0)
            waits_s = after["at"] - before["at"] - busy_s
            click.echo(
                f"{after['at'] - first['at']:7.0f} {passes:7.0f} {shares / passes:8.1f} {hints / shares:11.1f} "
                f"{1000 * waits_s / passes:10.2f} {1000 * host_s / passes:14.2f} "
                f"{after['sqs_idle_sockets'] + after['sqs_active_requests']:8.0f} "
                f"{after['process_resident_memory_bytes'] / 2**20:14.1f}"
            )
            before = after
    click.echo(f"answers: {dict(edges.outcomes)}")
    return set(edges.outcomes) <= {"right"}


@click.command(cls=Command)
@click.option("--trace", type=click.Path(exists=True, path_type=Path), help="[default: random tokens]")
@click.option("--active", default=64, help="Requests at once.")
@click.option("--connected", default=0, help="Sockets, if more.")
@click.option("--pass-ms", default=25.0)
@click.option("--row-ms", default=0.02, help="Cheaper rows get more hints.")
@click.option("--depth", type=click.IntRange(0, m.MAX_HINTS // 2), default=12, help="Of each edge's tree.")
@click.option("--cloud-hints/--no-cloud-hints", default=True)
@click.option("--hint-memory-mb", default=Limits.hint_memory_bytes >> 20)
@click.option("--seconds", default=30.0)
@click.option("--lines", default=3)
def main(trace, active, connected, pass_ms, row_ms, depth, cloud_hints, hint_memory_mb, seconds, lines):
    """Print how long the device waits between two passes, and the verifier's memory.

    The wait is all the time in which no pass runs. The metric misses the part in which the verifier's worker, at the
    end of a pass, waits for a core or for the interpreter.
    """
    recorded = read_trace(trace) if trace else random_trace(512)
    # A socket may wait for its turn through the whole run.
    limits = Limits(hint_memory_bytes=hint_memory_mb << 20, idle_socket_s=seconds + Limits.idle_socket_s)
    setting = Setting(recorded, PassTime(pass_ms, row_ms), max(active, connected), active, depth, cloud_hints, limits)
    raise SystemExit(not asyncio.run(_report(setting, seconds, lines)))


if __name__ == "__main__":
    main()
