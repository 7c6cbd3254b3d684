"""sqs-demo."""

import os
import sys
from collections import Counter
from typing import Any

import click

from edge_runtime import defaults
from sqs_bench.commands.common import REFERENCE_PAIR, SMALL_PAIR
from sqs_bench.links import PRESETS
from sqs_core.plumbing.terminal import Command, note

# By name: the scheme, whether the edge has its draft, and what that comes to.
_WAYS = {
    "cloud": ("cloud", False, "the cloud alone"),
    "c-sqs": ("c-sqs", True, "SQS rounds"),
    "auto, no edge draft": ("auto", False, "hints from the verifier's own draft and from the text"),
    "auto": ("auto", True, "those, and hints from the edge's draft"),
}
_PROMPTS = {
    False: "Explain in a few sentences why the sky is blue.",
    True: "The history of the city goes back to",
}


@click.command(cls=Command, name="sqs-demo")
@click.argument("prompt", required=False)
@click.option("--small", is_flag=True, help="Use distilgpt2 and gpt2: a quick download, but too alike in size to gain.")
@click.option("--link", type=click.Choice(list(PRESETS)), default="broadband", show_default=True, help="To emulate.")
@click.option("--max-tokens", type=click.IntRange(min=2), default=80, show_default=True, metavar="N")
def main(prompt: str | None, small: bool, link: str, max_tokens: int) -> None:
    """Answer one PROMPT four ways on this machine, and show their speed side by side.

    The first run downloads SmolLM2's 135M and 1.7B (3.7 GB), and exports them into the cache in int8 (2.1 GB).
    """
    import asyncio

    from sqs_core.model.store import obtain

    draft, target = (str(obtain(model, "int8").folder) for model in (SMALL_PAIR if small else REFERENCE_PAIR))
    asyncio.run(_show(draft, target, prompt or _PROMPTS[small], link, max_tokens))


async def _show(draft: str, target: str, prompt: str, link: str, max_tokens: int) -> None:
    from edge_runtime.cli.screen import Screen
    from sqs_bench.prompts import BenchPrompt
    from sqs_bench.report import markdown
    from sqs_bench.rig import Pair, assemble

    note("Starting a verifier on a free port")
    runs = {}
    options: dict[str, Any] = {"max_tokens": max_tokens, "seed": 1, "temperature": defaults.TEMPERATURE}
    async with assemble(Pair(draft, target, verifier_flags=("--draft", draft)), [link]) as rig, rig.verifier() as url:
        note(f"{rig.facts['draft']} drafts for {rig.facts['target']}, over {link} ({PRESETS[link].rtt_ms:g} ms)")
        note(f"Prompt: {prompt}")
        for name, (scheme, drafts, title) in _WAYS.items():
            click.secho(f"\n{name}: {title}", bold=True)
            screen = Screen(sys.stdout.isatty() and not os.environ.get("NO_COLOR"), scheme)
            async with rig.edge(url, link, scheme, drafts=drafts) as edge:
                runs[name] = await edge.run(BenchPrompt(prompt, "", False), screen.show, scheme=scheme, **options)
            screen.end()
    table = [
        {
            "scheme": scheme,
            "tokens/s": f"{run['tokens_per_s']:.1f}",
            "× cloud": f"{run['tokens_per_s'] / runs['cloud']['tokens_per_s']:.2f}",
            "tokens": str(run["tokens"]),
            "passes": str(run["passes"]),
            "verifier's draft, s": f"{run['server_draft_s']:.2f}",
            "accepted from": ", ".join(f"{each} {n}" for each, n in Counter[str](run["accepted_from"]).most_common()),
        }
        for scheme, run in runs.items()
    ]
    click.echo(f"\n{markdown(table)}")
    note("Each answer is a sample from the exact distribution of the target, here in int8 to save time.")
    note("Samples differ. With `sqs-edge generate --seed`, auto and cloud would give the very same text.")
    note("One prompt is noisy: `sqs-bench compare` gives intervals.")
