"""sqs-edge serve."""

import gc
import signal
from typing import Any

import click

from edge_runtime.cli.flags import FILE, answer_flags, flag, take_client_settings
from sqs_core.plumbing.terminal import note


class _WholeKey(click.types.StringParamType):
    envvar_list_splitter = "\0"  # Else click would take each word of a passphrase in the variable for a key.


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="Beyond loopback, it needs a key or --no-auth.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, metavar="N")
@flag("--serve-key", _WholeKey(), "KEY", "Ask callers for this key. Repeatable.", envvar="SQS_SERVE_KEY", multiple=True)
@flag("--serve-key-file", FILE, "FILE", "More keys, one a line as KEY or KEY name=ann. SIGHUP reads it again.")
@click.option("--no-auth", is_flag=True, help="Serve anyone who can reach the port.")
@flag("--allow-host", str, "NAME", "Another name that callers may use, or *. Repeatable.", multiple=True)
@flag("--allow-origin", str, "URL", "A web page's origin to serve. Repeatable.", multiple=True)
@click.option("--log-json", is_flag=True, help="Log JSON lines in place of key=value lines.")
@answer_flags()
def serve(host: str, port: int, no_auth: bool, log_json: bool, **flags: Any) -> None:
    """Offer OpenAI's and Anthropic's APIs here. The sampling flags are defaults that a request can override.

    \b
    Examples:
      sqs-edge serve --draft HuggingFaceTB/SmolLM2-135M-Instruct --cloud https://llm.example.com
      sqs-edge serve --host 0.0.0.0 --allow-host edge.example.com --serve-key-file team.txt --split-reasoning
    """
    import asyncio

    from edge_runtime.client import AsyncClient
    from edge_runtime.endpoint.server import Endpoint
    from sqs_core.plumbing.web.access import check_exposure
    from sqs_core.plumbing.web.keys import Keys, clean_key
    from sqs_core.plumbing.web.listening import listening, stop_signals
    from sqs_core.plumbing.web.logs import start_logging

    keys = Keys([clean_key(key) for key in flags.pop("serve_key") if key], flags.pop("serve_key_file"))
    check_exposure(host, keys, no_auth, "--serve-key")
    hosts = [name.lower() for name in (host, *flags.pop("allow_host")) if name not in ("0.0.0.0", "::")]
    origins = [origin.rstrip("/") for origin in flags.pop("allow_origin")]

    async def run() -> None:
        async with AsyncClient(**take_client_settings(flags)) as client:
            endpoint = Endpoint(client, flags, keys, hosts, origins, no_auth)
            async with listening(endpoint.app, host, port) as url:
                signals = stop_signals(keys.reload if keys.file else None)
                start_logging("edge_runtime", log_json)
                starting, stopping = asyncio.create_task(endpoint.start(url)), asyncio.create_task(signals.get())
                await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
                if not starting.cancel():  # It is done.
                    gc.freeze()  # Otherwise a large body's objects set off walks of the whole heap, in mid-stream.
                    note(f"Serving {starting.result()} at {url}/v1")
                    note(f"To chat, open {url} in a browser.")
                if await stopping == signal.SIGTERM:
                    note("Finishing the requests under way. Another signal ends them.")
                    waits = [asyncio.create_task(endpoint.drain()), asyncio.create_task(signals.get())]
                    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
                endpoint.stop()

    asyncio.run(run())
