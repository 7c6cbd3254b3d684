"""Runs the real verifier with a pause in place of the model: first the engine alone, then as a server."""

import asyncio
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import product, zip_longest

import click
import numpy as np
import torch

from cloud_verifier.engine.costs import PassCosts
from cloud_verifier.engine.engine import Engine
from cloud_verifier.serving.limits import Limits
from cloud_verifier.serving.server import Verifier
from sqs_bench.overhead.backends import Paused, TorchHost, VllmHost
from sqs_bench.overhead.edges import DEPTH
from sqs_bench.report import markdown
from sqs_bench.simulation.crowd import SimulatedEdge, opening
from sqs_core.errors import ModelError
from sqs_core.plumbing.terminal import Command
from sqs_core.plumbing.web.listening import listening
from sqs_core.wire import messages as m

_BACKENDS = {"torch": TorchHost, "vllm": VllmHost}
_LOADS = (1, 16), (64, 0), (64, 4)  # Streams, and the hints that a pass runs for each.
_PASS_S = 0.025
_WARM_UP = 5  # Passes.


@click.command(cls=Command)
@click.option("--text", type=click.IntRange(2, 10_000), default=4096, help="Tokens. Ten times as many are run too.")
@click.option("--passes", type=click.IntRange(1, 500), default=40, help="In each run.")
@click.option("--repeats", type=click.IntRange(min=1), default=5)
def main(text: int, passes: int, repeats: int) -> None:
    """Print the median ms from the end of one pass's sampling to the start of the next pass's model."""
    torch.set_num_threads(1)
    gaps = defaultdict[tuple[str, tuple[int, int], str], list[float]](list)
    for _, name, load in product(range(repeats), _BACKENDS, _LOADS):
        short, long, served = (_BACKENDS[name](*load, pause_s) for pause_s in (0, 0, _PASS_S))
        for _ in zip_longest(_engine(short, text, passes), _engine(long, 10 * text, passes)):
            pass  # They take turns, so a change in the machine's speed affects both.
        asyncio.run(_serve(served, text, passes))
        for way, backend in {"short": short, "long": long, "served": served}.items():
            gaps[name, load, way] += backend.gaps[_WARM_UP : _WARM_UP + passes]
    table = []
    for name, load in product(_BACKENDS, _LOADS):
        ms = {way: 1000 * np.median(gaps[name, load, way]) for way in ("short", "long", "served")}
        row = {"backend": name, "streams": str(load[0]), "hints each": str(load[1]), "engine, ms": f"{ms['short']:.2f}"}
        row["× at ten times the text"] = f"{ms['long'] / ms['short']:.2f}"
        table.append(row | {"served, ms": f"{ms['served']:.2f}"})
    click.echo(markdown(table))


def _engine(backend: Paused, length: int, passes: int) -> Iterator[None]:
    """Passes back to back, with no socket and no other thread. It yields after each that is timed."""
    engine = Engine(backend, PassCosts({1: 1, 2: 1}))
    edges = {}
    for number in range(backend.streams):
        request = engine.admit(opening(number, length))
        edges[request] = SimulatedEdge(request.opening, DEPTH, None)
    while len(backend.gaps) < _WARM_UP + passes:
        started = time.perf_counter()
        if backend.gaps:
            yield
        for request, edge in edges.items():  # A server takes hints in while the model runs.
            if request.unsent and isinstance(message := request.unsent.pop(), m.Tokens):
                edge.hear(message.tokens)
            while hints := edge.hints():
                request.take(hints, 0)
        backend.leave_out(time.perf_counter() - started)
        plan = engine.plan(0)
        assert plan is not None
        plan.run()
        engine.commit(plan, 1, 0)


async def _serve(backend: Paused, length: int, passes: int) -> None:
    verifier = Verifier(Limits())
    async with listening(verifier.app, "127.0.0.1", 0) as url:
        await verifier.load(lambda: backend)
        arguments = "-m", "sqs_bench.overhead.edges", url, str(backend.streams), str(length)
        edges = await asyncio.create_subprocess_exec(sys.executable, *arguments)
        try:
            while len(backend.gaps) < _WARM_UP + passes:
                if edges.returncode is not None:
                    raise ModelError("the edges stopped before the passes were timed")
                await asyncio.sleep(10 * _PASS_S)
        finally:
            if edges.returncode is None:
                edges.kill()
            await edges.wait()
            await verifier.stop()


if __name__ == "__main__":
    main()
