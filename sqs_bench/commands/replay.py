"""sqs-bench replay."""

from functools import partial
from pathlib import Path

import click

from sqs_bench.commands import common
from sqs_core.errors import InputError


@click.command()
@click.argument("trace", type=common.FILE)
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8765, show_default=True, metavar="N", help="0 takes a free one."
)
@common.pass_time_flags
@common.cache_flags
@click.option("--draft", metavar="MODEL", help="As for sqs-cloud. It runs for real, and its time comes on top.")
@click.option(
    "--chain", type=click.IntRange(1, 12), metavar="N", help="Run that draft as others do: a greedy chain of N."
)
@click.option("--threads", type=common.COUNT, metavar="N", help="For that draft.")
@click.option("--api-key", "keys", multiple=True, envvar="SQS_API_KEY", metavar="KEY", help="As for sqs-cloud.")
@click.option("--log-json", is_flag=True, help="As for sqs-cloud.")
def replay(
    trace: Path,
    port: int,
    pass_ms: float | None,
    row_ms: float | None,
    cache_us: float | None,
    history: int | None,
    draft: str | None,
    chain: int | None,
    threads: int | None,
    keys: tuple[str, ...],
    log_json: bool,
) -> None:
    """Serve TRACE on loopback, as a verifier whose pass of n rows lasts A + B·n ms, and C µs a cached token.

    It serves the schemes cloud, coupled and auto, for a recorded prompt with its seed and temperature.

    \b
    Example:
      sqs-bench replay mine.trace --port 8765 --pass-ms 25 --row-ms 0.1
    """
    import asyncio

    from cloud_verifier.backends import BackendOptions
    from cloud_verifier.drafts.choice import load_draft
    from cloud_verifier.engine.engine import Engine
    from cloud_verifier.serving.limits import Limits
    from cloud_verifier.serving.server import Verifier
    from cloud_verifier.serving.service import serve
    from sqs_bench.replay.backend import ReplayBackend
    from sqs_bench.replay.chain import ChainEngine
    from sqs_bench.replay.trace import read_trace
    from sqs_core.plumbing.web.keys import Keys, listed_keys
    from sqs_core.plumbing.web.logs import start_logging

    if chain and draft in (None, "none"):
        raise InputError("--chain needs --draft")
    pass_time = common.chosen_pass_time(pass_ms, row_ms, cache_us, history)
    backend = partial(ReplayBackend, read_trace(trace), pass_time)
    verifier = Verifier(Limits(), Keys(listed_keys(keys)), make_engine=partial(ChainEngine, chain) if chain else Engine)
    start_logging("cloud_verifier", log_json)
    asyncio.run(
        serve(
            verifier,
            str(trace),
            backend,
            partial(load_draft, draft, BackendOptions(str(trace), device="cpu", threads=threads)),
            "127.0.0.1",
            port,
            None,
        )
    )
