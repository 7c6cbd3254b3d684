"""sqs-edge. Each command imports what it needs only when it runs."""

import click

from edge_runtime.cli.chat import chat
from edge_runtime.cli.doctor import doctor
from edge_runtime.cli.generate import generate
from edge_runtime.cli.serve import serve
from sqs_core.plumbing.terminal import Group, exit_on_sigterm


@click.group(cls=Group, name="sqs-edge", commands=[generate, chat, serve, doctor])
def main() -> None:
    """Draft on this machine, and get the cloud model's exact output sooner."""
    exit_on_sigterm()
