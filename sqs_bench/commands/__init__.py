"""sqs-bench. Each command imports what it needs only when it runs."""

import click

from sqs_bench.commands.acceptance import acceptance
from sqs_bench.commands.compare import compare
from sqs_bench.commands.link import link
from sqs_bench.commands.load import load
from sqs_bench.commands.paper import paper
from sqs_bench.commands.record import record
from sqs_bench.commands.replay import replay
from sqs_bench.commands.step import step
from sqs_core.plumbing.terminal import Group


@click.group(cls=Group, name="sqs-bench", commands=[acceptance, compare, link, load, paper, record, replay, step])
def main() -> None:
    """Measure whether speculation pays for your models and your link.

    Each benchmark writes results.json and report.html. Run it again to resume it.
    """
