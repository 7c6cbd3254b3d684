"""sqs-edge doctor."""

from typing import Any

import click

from edge_runtime.cli.flags import client_flags, take_client_settings
from sqs_core.errors import SqsError


@click.command()
@client_flags
def doctor(**flags: Any) -> None:
    """Check the install, the draft on this device, and the cloud, and say what speed-up to expect.

    With --draft auto, it fetches and times each draft that suits the target, and recommends one or none.

    \b
    Examples:
      sqs-edge doctor --draft auto --cloud https://llm.example.com
      sqs-edge doctor --draft models/gpt2 --cloud https://llm.example.com --provider cuda
    """
    try:
        from edge_runtime.cli.checks import Doctor
    except (ImportError, AttributeError) as error:
        mend = "install exactly one ONNX Runtime wheel, and for JetPack 6, numpy below 2"
        raise SqsError(f"the install is broken ({error}): {mend}") from None
    if failed := Doctor(take_client_settings(flags)).run():
        raise SqsError(f"these checks failed: {', '.join(failed)}")
