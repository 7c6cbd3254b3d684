"""A short form of `make soak`, and the limit on open files."""

import asyncio
import subprocess
import sys

import pytest

from cloud_verifier.serving.limits import Limits
from parts.many_edges import Setting, random_trace, running
from parts.running import PATIENCE
from sqs_bench.pass_time import PassTime


def test_a_thousand_edges_stay_connected_and_take_turns_in_flat_memory():
    setting = Setting(random_trace(4), PassTime(5, 0.1), 1000, 128, depth=3, limits=Limits(hint_memory_bytes=1 << 20))

    async def after(edges, answers):
        while edges.outcomes.total() < answers:
            await asyncio.sleep(0.02)
        return await edges.metrics()

    async def soak():
        async with running(setting) as (edges, _):
            readings = [await asyncio.wait_for(after(edges, answers), PATIENCE) for answers in (1000, 2000)]
        return edges.outcomes, *readings

    outcomes, first, last = asyncio.run(soak())
    assert set(outcomes) == {"right"} and last["process_open_fds"] > 1000 and last["sqs_accepted_tokens_total"]
    # A request that was never freed would leave over 32 KiB.
    assert last["process_resident_memory_bytes"] - first["process_resident_memory_bytes"] < 1000 * 8 << 10


@pytest.mark.parametrize(("hard", "connections"), [(4096, 2048), (1024, 768)])
def test_the_verifier_raises_its_limit_on_open_files_or_takes_fewer_sockets(hard, connections):
    code = f"""
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, {hard}))
from cloud_verifier.serving.admission import Limits, allow_sockets
print(allow_sockets(Limits.connections), resource.getrlimit(resource.RLIMIT_NOFILE)[0])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split() == [str(connections), str(hard)] and ("ulimit -n" in done.stderr) == (hard == 1024)
