"""sqs-bench link."""

from dataclasses import replace
from typing import Any

import click

from sqs_bench.links import PRESETS, Profile
from sqs_core.plumbing.terminal import note

_SPAN = click.FloatRange(0, 1e6)
_RATE = click.FloatRange(0.1, 1e9)


@click.command()
@click.option("--to", "url", required=True, metavar="URL", help="Where to forward connections.")
@click.option("--port", type=click.IntRange(0, 65535), default=8766, show_default=True, metavar="N")
@click.option("--preset", type=click.Choice(list(PRESETS)), default="4g", show_default=True)
@click.option("--rtt-ms", type=_SPAN, metavar="MS", help="The round trip. This and the rest override the preset.")
@click.option("--jitter-ms", type=_SPAN, metavar="MS", help="Added to or taken from each packet's delay, at most.")
@click.option("--up-kbit", type=_RATE, metavar="RATE", help="From the edge, in kbit/s.")
@click.option("--down-kbit", type=_RATE, metavar="RATE", help="To the edge, in kbit/s.")
@click.option("--stall-every-s", type=_SPAN, metavar="SECONDS", help="The mean time between stalls.")
@click.option("--stall-s", type=_SPAN, metavar="SECONDS", help="The length of a stall. [default: 1]")
@click.option("--cut-every-s", type=_SPAN, metavar="SECONDS", help="The mean time between cuts of all connections.")
@click.option("--seed", type=int, default=0, metavar="N", help="For jitter, stalls and cuts.")
def link(url: str, port: int, preset: str, seed: int, **numbers: Any) -> None:
    """Emulate a link: a TCP proxy on loopback, with delay, rates and faults.

    \b
    Example:
      sqs-bench link --to http://127.0.0.1:8765 --port 8766 --preset geo --cut-every-s 20
    """
    import asyncio

    profile = replace(PRESETS[preset], **{name: value for name, value in numbers.items() if value is not None})
    asyncio.run(_serve(url, port, profile, seed))


async def _serve(address: str, port: int, profile: Profile, seed: int) -> None:
    from edge_runtime.transport.http import parse_url
    from sqs_bench.emulator import Emulator
    from sqs_core.plumbing.web.listening import stop_signals

    url = parse_url(address)
    signals = stop_signals()
    emulator = Emulator(url.host or "", url.port or 80, profile, seed)
    await emulator.start(port)
    rates = f"{profile.up_kbit:g} kbit/s up, {profile.down_kbit:g} down"
    note(f"Listening on {url.with_host('127.0.0.1').with_port(emulator.port)} ({profile.rtt_ms:g} ms, {rates})")
    await signals.get()
    await emulator.close()
    note(f"Carried {emulator.up.bytes} bytes up and {emulator.down.bytes} down, headers included")
