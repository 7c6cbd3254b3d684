"""sqs-edge serve."""

from typing import TYPE_CHECKING, Any

import click

from edge_runtime.cli.flags import client_flags, max_tokens_flag, request_flags, take_client_settings
from sqs_core.terminal import note

if TYPE_CHECKING:
    from edge_runtime.endpoint.server import Access


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="Beyond loopback, it needs a key or --no-auth.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, metavar="N")
@click.option("--serve-key", envvar="SQS_SERVE_KEY", show_envvar=True, metavar="KEY", help="Ask callers for this key.")
@click.option("--no-auth", is_flag=True, help="Serve anyone who can reach the port.")
@click.option(
    "--allow-host", multiple=True, metavar="NAME", help="Another name that callers may use, or *. Repeatable."
)
@click.option("--allow-origin", multiple=True, metavar="URL", help="A web page's origin to serve. Repeatable.")
@client_flags
@max_tokens_flag(None)
@request_flags
def serve(
    host: str,
    port: int,
    serve_key: str | None,
    no_auth: bool,
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
    **flags: Any,
) -> None:
    """Offer OpenAI's API on this machine. The sampling flags are defaults that a request can override.

    \b
    Example:
      sqs-edge serve --draft HuggingFaceTB/SmolLM2-135M-Instruct --cloud https://llm.example.com
    """
    import asyncio

    from edge_runtime.endpoint.server import Access
    from sqs_core.web.access import check_exposure
    from sqs_core.web.keys import clean_key

    keys = [clean_key(serve_key)] if serve_key else []
    check_exposure(host, keys, no_auth, "--serve-key")
    hosts = [name.lower() for name in (host, *allow_host) if name not in ("0.0.0.0", "::")]
    access = Access(keys, hosts, [origin.rstrip("/") for origin in allow_origin])
    asyncio.run(_serve(host, port, access, take_client_settings(flags), flags))


async def _serve(host: str, port: int, access: "Access", settings: dict[str, Any], options: dict[str, Any]) -> None:
    from edge_runtime.client import AsyncClient
    from edge_runtime.endpoint.server import Endpoint
    from sqs_core.web.listening import listening, stop_signals

    async with AsyncClient(**settings) as client:
        # One token proves the draft, the link, the key and the pairing, and loads the draft.
        trial = await client.generate([0], **{**options, "max_tokens": 1})
        async with listening(Endpoint(client, trial.stats.model, options, access).app, host, port) as url:
            signals = stop_signals()
            note(f"Serving {trial.stats.model} at {url}/v1")
            await signals.get()
