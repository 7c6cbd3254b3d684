"""The flags that the edge's commands share. Ranges are checked where the Python API checks them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from edge_runtime import defaults
from edge_runtime.schemes import SCHEMES, scheme_named
from sqs_core.plumbing.terminal import note
from sqs_core.plumbing.terminal.flags import F, together

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_DRAFT = ("draft", "provider", "threads", "context", "draft_cache_mb")
_CLOUD = ("cloud", "api_key", "ca_file", "patience")


def flag(name: str, kind: Any, metavar: str, meaning: str, default: object = None, **more: Any) -> Callable[[F], F]:
    if default is not None:
        more |= {"default": default, "show_default": True}
    return click.option(*name.split(), type=kind, metavar=metavar, help=meaning, show_envvar=True, **more)


def _pairs_flag(name: str, metavar: str, meaning: str, read: Callable[[str, str], tuple[Any, Any]]) -> Any:
    def parse(_context: object, _parameter: object, values: tuple[str, ...]) -> dict[Any, Any]:
        try:
            return dict(read(*value.split("=", 1)) for value in values)
        except (TypeError, ValueError):
            raise click.BadParameter(f"expected {metavar}") from None

    return flag(name, str, metavar, f"{meaning} Repeatable.", multiple=True, callback=parse)


def _template_option(name: str, value: str) -> tuple[str, Any]:
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


client_flags = together(
    flag("--draft", str, "BUNDLE_OR_MODEL", "A bundle, a model to export once, or auto to pick.", envvar="SQS_DRAFT"),
    flag("--cloud", str, "URL", "The verifier.", defaults.CLOUD, envvar="SQS_CLOUD"),
    flag("--api-key", str, "KEY", "The verifier's key.", envvar="SQS_API_KEY"),
    flag("--api-key-file", FILE, "FILE", "A file that holds that key."),
    flag("--ca-file", FILE, "FILE", "Trust these PEM certificates for https."),
    flag("--patience", float, "SECONDS", "How long to try to reconnect.", defaults.PATIENCE_S),
    flag("--provider", str, "NAME", "For the draft: auto, cpu, cuda, or another of ONNX Runtime's.", "auto"),
    flag("--threads", click.IntRange(min=1), "N", "For the draft. [default: by the number of cores]"),
    flag("--context", click.IntRange(min=2), "N", "The longest text to draft for. [default: the draft's]"),
    flag("--draft-cache-mb", float, "MB", "For the draft's KV caches together.", defaults.DRAFT_CACHE_MB),
)

request_flags = together(
    flag("--scheme", str, "S", f"{', '.join(SCHEMES)}, or module:Class.", defaults.SCHEME),
    flag("--fallback", click.Choice(["local"]), "local", "Let the draft carry on if the cloud is out of reach."),
    flag("--token-timeout", float, "SECONDS", "Give up when no token comes for this long. [default: never]"),
    flag("--seed", int, "N", "Makes the text repeatable."),
    flag("--stop", str, "TEXT", "End the answer before this text. Repeatable.", multiple=True),
    click.option("--ignore-eos", is_flag=True, help="Go on past end tokens."),
    _pairs_flag("--template-option template_options", "NAME=VALUE", "For the chat template.", _template_option),
    click.option("--split-reasoning", is_flag=True, help="Keep the model's thinking apart from its answer."),
    flag("--reasoning-effort", str, "LEVEL", "For the chat template, such as none, low, medium or high."),
    flag("--temperature", float, "T", "0 is greedy.", defaults.TEMPERATURE),
    flag("--top-k", int, "K", "Draw only from the target's K likeliest tokens."),
    flag("--top-p", float, "P", "Draw only from its likeliest tokens that make up P."),
    flag("--min-p", float, "P", "Draw only from tokens at least P times as likely as its likeliest."),
    flag("--repetition-penalty", float, "R", "Divides the logits of tokens in the prompt or the answer."),
    flag("--presence-penalty", float, "X", "Taken from the logits of tokens in the answer."),
    flag("--frequency-penalty", float, "X", "The same, for each time that a token occurs."),
    _pairs_flag("--logit-bias", "ID=BIAS", "Added to a token's logit.", lambda token, bias: (int(token), float(bias))),
    flag("--keep", int, "K", "k-sqs: how many tokens to describe.", defaults.KEEP),
    flag("--alpha", float, "A", "c-sqs: the mean mass to leave out.", defaults.ALPHA),
    flag("--eta", float, "E", "c-sqs: how fast the threshold adapts.", defaults.ETA),
    flag("--beta", float, "B", "c-sqs: the first threshold.", defaults.BETA),
    flag("--resolution", int, "L", "SQS: probabilities are multiples of 1/L.", defaults.RESOLUTION),
    flag("--budget", int, "BITS", f"SQS: for each round. [default: {defaults.BUDGET}; none with --draft-length]"),
    flag("--draft-length", int, "N", "SQS: tokens in each round. [default: it adapts]"),
)

show_drafts_flag = click.option("--show-drafts", is_flag=True, help="Colour each token by whose guess it was.")


def take_client_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the client's settings from `flags`, which leaves the request's. Say which will have no effect."""
    if "scheme" in flags:
        _note_unread(flags["scheme"], flags["fallback"])
    if path := flags.pop("api_key_file"):
        from sqs_core.plumbing.web.keys import read_keys

        flags["api_key"] = read_keys(path)[0]
    return {name: flags.pop(name) for name in (*_DRAFT, *_CLOUD)}


def _note_unread(name: str, fallback: str | None) -> None:
    scheme = scheme_named(name)
    unread = {option for each in SCHEMES.values() for option in each.reads} - set(scheme.reads)
    unread.update(() if scheme.reads else ["trace"])
    unread.update(() if scheme.uses_draft or fallback else [*_DRAFT, "show_drafts"])
    unread.update(() if scheme.uses_cloud else [*_CLOUD, "api_key_file", "fallback", "token_timeout"])
    source = click.get_current_context().get_parameter_source
    if typed := sorted(option for option in unread if source(option) is click.core.ParameterSource.COMMANDLINE):
        note(f"[the scheme {name} does not read {', '.join('--' + option.replace('_', '-') for option in typed)}]")
