"""The flags that the edge's commands share. Ranges are checked where the Python API checks them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from edge_runtime import defaults
from edge_runtime.keywords import KEYWORDS, Keywords
from edge_runtime.schemes import AUTO, SCHEMES, Scheme
from sqs_core.plumbing.terminal import F, note, together

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_TYPED = click.core.ParameterSource.COMMANDLINE
_DRAFT = ("draft", "provider", "threads", "context", "draft_cache_mb")
_CLOUD = ("cloud", "api_key", "ca_file", "patience")


def flag(name: str, kind: Any, metavar: str, meaning: str, default: object = None, **more: Any) -> Callable[[F], F]:
    if default is not None:
        more |= {"default": default, "show_default": True}
    return click.option(*name.split(), type=kind, metavar=metavar, help=meaning, show_envvar=True, **more)


def option_flag(name: str, **more: Any) -> Callable[[F], F]:
    """The flag of a request's option. `more` is for click, where the option's type does not say how to read it."""
    keyword = KEYWORDS[name]
    names = f"{more.pop('spelling', '--' + name.replace('_', '-'))} {name}"
    if keyword.scalar is bool:
        return click.option(*names.split(), is_flag=True, help=keyword.help)
    default = more.pop("default", keyword.default if keyword.scalar in (int, float) else None)
    return flag(names, more.pop("type", keyword.scalar or str), keyword.metavar, keyword.help, default, **more)


def _pairs(read: Callable[[str, str], tuple[Any, Any]]) -> dict[str, Any]:
    def parse(_context: object, parameter: click.Parameter, values: tuple[str, ...]) -> dict[Any, Any]:
        try:
            return dict(read(*value.split("=", 1)) for value in values)
        except (TypeError, ValueError):
            raise click.BadParameter(f"expected {parameter.metavar}") from None

    return {"multiple": True, "callback": parse}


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

_GENERATE_ONLY = ("raw", "prediction", "json_schema", "trace")
_READING: dict[str, dict[str, Any]] = {
    "scheme": {"default": AUTO.name},
    "fallback": {"type": click.Choice(["local"])},
    "stop": {"multiple": True},
    "template_options": {"spelling": "--template-option", **_pairs(_template_option)},
    "logit_bias": _pairs(lambda token, bias: (int(token), float(bias))),
}
_SHARED = [name for name, keyword in KEYWORDS.items() if keyword.help and name not in _GENERATE_ONLY]

show_drafts_flag = click.option("--show-drafts", is_flag=True, help="Colour each token by whose guess it was.")


def answer_flags(max_tokens: int | None = None) -> Callable[[F], F]:
    """The client's flags, and those of a request."""
    meaning = "The longest answer." if max_tokens else "The longest answer. [default: as long as the context allows]"
    options = (option_flag(name, **_READING.get(name, {})) for name in _SHARED)
    return together(client_flags, flag("--max-tokens", int, "N", meaning, max_tokens), *options)


def take_client_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the client's settings from `flags`, which leaves the request's. Say which will have no effect."""
    if "scheme" in flags:
        _note_unread(Keywords(scheme=flags["scheme"], trace=flags.get("trace")).scheme, flags["fallback"])
    if path := flags.pop("api_key_file"):
        from sqs_core.plumbing.web.keys import read_keys

        flags["api_key"] = read_keys(path)[0]
    return {name: flags.pop(name) for name in (*_DRAFT, *_CLOUD)}


def _note_unread(scheme: Scheme, fallback: str | None) -> None:
    unread = {option for each in SCHEMES.values() for option in each.reads} - set(scheme.reads)
    unread.update(() if scheme.uses_draft or fallback else [*_DRAFT, "show_drafts"])
    unread.update(() if scheme.uses_cloud else [*_CLOUD, "api_key_file", "fallback", "token_timeout"])
    source = click.get_current_context().get_parameter_source
    if typed := [f"--{name.replace('_', '-')}" for name in sorted(unread) if source(name) is _TYPED]:
        note(f"[the scheme {scheme.name} does not read {', '.join(typed)}]")
