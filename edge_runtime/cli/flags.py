"""The flags that the edge's commands share. Ranges are checked where the Python API checks them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from edge_runtime import defaults
from sqs_core.terminal.flags import F, together

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_CLIENT = ("draft", "cloud", "api_key", "ca_file", "provider", "threads", "context", "patience")


def _flag(name: str, kind: Any, metavar: str, meaning: str, default: object = None, **more: Any) -> Any:
    if default is not None:
        more |= {"default": default, "show_default": True}
    return click.option(*name.split(), type=kind, metavar=metavar, help=meaning, show_envvar=True, **more)


def _pairs(read: Callable[[str, str], tuple[Any, Any]]) -> Callable[..., dict[Any, Any]]:
    def parse(_: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> dict[Any, Any]:
        try:
            return dict(read(*value.split("=", 1)) for value in values)
        except (TypeError, ValueError):
            raise click.BadParameter(f"expected {flag.metavar}") from None

    return parse


def _template_option(name: str, value: str) -> tuple[str, Any]:
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


client_flags = together(
    _flag("--draft", str, "BUNDLE_OR_MODEL", "A bundle, or a model to export once into the cache.", envvar="SQS_DRAFT"),
    _flag("--cloud", str, "URL", "The verifier.", defaults.CLOUD, envvar="SQS_CLOUD"),
    _flag("--api-key", str, "KEY", "The verifier's key.", envvar="SQS_API_KEY"),
    _flag("--api-key-file", _FILE, "FILE", "A file that holds that key."),
    _flag("--ca-file", _FILE, "FILE", "Trust these PEM certificates for https."),
    _flag("--patience", float, "SECONDS", "How long to try to reconnect.", defaults.PATIENCE_S),
    _flag("--provider", str, "NAME", "For the draft: auto, cpu, cuda, or another of ONNX Runtime's.", "auto"),
    _flag("--threads", click.IntRange(min=1), "N", "For the draft. [default: one for each core]"),
    _flag("--context", click.IntRange(min=2), "N", "The longest text to draft for. [default: the draft's]"),
)

request_flags = together(
    _flag("--scheme", str, "S", f"{', '.join(defaults.SCHEMES)}, or module:Class.", defaults.SCHEME),
    _flag("--fallback", click.Choice(["local"]), "local", "Let the draft carry on if the cloud is out of reach."),
    _flag("--seed", int, "N", "Makes the text repeatable."),
    _flag("--stop", str, "TEXT", "End the answer before this text. Repeatable.", multiple=True),
    click.option("--ignore-eos", is_flag=True, help="Go on past end tokens."),
    _flag(
        "--template-option template_options",
        str,
        "NAME=VALUE",
        "For the chat template, such as enable_thinking=false. Repeatable.",
        multiple=True,
        callback=_pairs(_template_option),
    ),
    _flag("--temperature", float, "T", "0 is greedy.", defaults.TEMPERATURE),
    _flag("--top-k", int, "K", "Draw only from the target's K likeliest tokens."),
    _flag("--top-p", float, "P", "Draw only from its likeliest tokens that make up P."),
    _flag("--min-p", float, "P", "Draw only from tokens at least P times as likely as its likeliest."),
    _flag("--repetition-penalty", float, "R", "Divides the logits of tokens in the prompt or the answer."),
    _flag("--presence-penalty", float, "X", "Taken from the logits of tokens in the answer."),
    _flag("--frequency-penalty", float, "X", "The same, for each time that a token occurs."),
    _flag(
        "--logit-bias",
        str,
        "ID=BIAS",
        "Added to a token's logit. Repeatable.",
        multiple=True,
        callback=_pairs(lambda token, bias: (int(token), float(bias))),
    ),
    _flag("--keep", int, "K", "k-sqs: how many tokens to describe.", defaults.KEEP),
    _flag("--alpha", float, "A", "c-sqs: the mean mass to leave out.", defaults.ALPHA),
    _flag("--eta", float, "E", "c-sqs: how fast the threshold adapts.", defaults.ETA),
    _flag("--beta", float, "B", "c-sqs: the first threshold.", defaults.BETA),
    _flag("--resolution", int, "L", "SQS: probabilities are multiples of 1/L.", defaults.RESOLUTION),
    _flag("--budget", int, "BITS", f"SQS: for each round. [default: {defaults.BUDGET}; none with --draft-length]"),
    _flag("--draft-length", int, "N", "SQS: tokens in each round. [default: it adapts]"),
)

show_drafts_flag = click.option("--show-drafts", is_flag=True, help="Colour accepted and corrected tokens.")


def max_tokens_flag(default: int | None) -> Callable[[F], F]:
    meaning = "The longest answer." + " [default: as long as the context allows]" * (default is None)
    return together(_flag("--max-tokens", int, "N", meaning, default))


def take_client_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the client's settings from `flags`, which leaves the request's."""
    if path := flags.pop("api_key_file"):
        from sqs_core.web.keys import read_keys

        flags["api_key"] = read_keys(path)[0]
    return {name: flags.pop(name) for name in _CLIENT}
