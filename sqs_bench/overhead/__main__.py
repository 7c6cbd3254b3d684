"""A real verifier on real sockets, with the model and its sampling replaced by a pause."""

import asyncio
import os
import sys
from collections import defaultdict
from itertools import product

import click
import numpy as np

from cloud_verifier.serving.limits import Limits
from cloud_verifier.serving.server import Verifier
from sqs_bench import machine
from sqs_bench.overhead.backends import PASS_S, Paused, TorchHost, VllmHost
from sqs_bench.report import markdown
from sqs_core.errors import ModelError
from sqs_core.terminal import Command
from sqs_core.web.listening import listening

_BACKENDS = {"torch": TorchHost, "vllm": VllmHost}
_LOADS = (1, 16), (64, 4)  # Streams, and the hints that a pass runs for each.
_WARM_UP = 10  # Passes.


@click.command(cls=Command)
@click.option("--text", type=click.IntRange(2, 20_000), default=4096, help="Tokens. Ten times as many are run too.")
@click.option("--passes", type=click.IntRange(1, 500), default=60, help="In each run.")
@click.option("--repeats", type=click.IntRange(min=1), default=5)
def main(text: int, passes: int, repeats: int) -> None:
    """Print the median time from the end of one pass's sampling to the start of the next pass's model."""
    cores = machine.cores()
    machine.pin(os.getpid(), cores[-1:])
    gaps = defaultdict[tuple[str, tuple[int, int], int], list[float]](list)
    for _, name, load, length in product(range(repeats), _BACKENDS, _LOADS, (text, 10 * text)):
        gaps[name, load, length] += asyncio.run(_measure(_BACKENDS[name](*load), load[0], length, passes, cores[0]))
    table = []
    for name, load in product(_BACKENDS, _LOADS):
        short, long = (1000 * np.median(gaps[name, load, length]) for length in (text, 10 * text))
        row = {"backend": name, "streams": str(load[0]), "hints each": str(load[1])}
        table.append(
            row | {f"ms at {text}": f"{short:.2f}", f"at {10 * text}": f"{long:.2f}", "×": f"{long / short:.2f}"}
        )
    click.echo(markdown(table))


async def _measure(backend: Paused, streams: int, length: int, passes: int, core: int) -> list[float]:
    verifier = Verifier(Limits())
    async with listening(verifier.app, "127.0.0.1", 0) as url:
        await verifier.load(lambda: backend)
        arguments = "-m", "sqs_bench.overhead.edges", url, str(streams), str(length)
        edges = await asyncio.create_subprocess_exec(sys.executable, *arguments)
        machine.pin(edges.pid, [core])
        try:
            while len(backend.gaps) < _WARM_UP + passes:
                if edges.returncode is not None:
                    raise ModelError("the edges stopped before the passes were timed")
                await asyncio.sleep(10 * PASS_S)
        finally:
            if edges.returncode is None:
                edges.kill()
            await edges.wait()
            await verifier.stop()
    return backend.gaps[_WARM_UP : _WARM_UP + passes]


if __name__ == "__main__":
    main()
