"""sqs-cloud."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from cloud_verifier.backends import BackendOptions
from cloud_verifier.backends.choice import BACKENDS
from cloud_verifier.serving.limits import Limits
from sqs_core.errors import InputError
from sqs_core.plumbing.terminal import Command, F

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_COUNT = {"type": click.IntRange(min=1), "metavar": "N"}
_LAYERS = click.IntRange(0, 1000)
_SECONDS = {"type": click.FloatRange(min=0, min_open=True), "metavar": "SECONDS"}


def _option(*names: str, **settings: Any) -> Callable[[F], F]:
    return click.option(*names, show_default=True, **settings)


@click.command(cls=Command, name="sqs-cloud")
@click.argument("model")
@click.argument("engine_options", nargs=-1, metavar="[-- VLLM_OPTIONS]")
@_option(
    "--draft",
    metavar="MODEL",
    help="A draft to run beside the target: a small model, a DFlash drafter, auto to pick one, or none. "
    "[default: the checkpoint's own head, if it has one]",
)
@_option(
    "--host",
    default="127.0.0.1",
    envvar="SQS_HOST",
    show_envvar=True,
    help="Beyond loopback, it needs a key or --no-auth.",
)
@_option("--port", type=click.IntRange(0, 65535), default=8765, metavar="N", help="0 takes a free one.")
@_option(
    "--backend",
    type=click.Choice(["auto", *BACKENDS]),
    default="auto",
    help="auto is llama for a GGUF file, if installed. Else it is torch on a GPU, and onnx on a CPU where a tuned "
    "graph exists.",
)
@_option(
    "--precision",
    type=click.Choice(["int8", "int4", "fp16", "bf16", "fp32"]),
    help="A smaller one is faster, and only approximates the model. [default: one that holds the model's own values]",
)
@_option("--device", metavar="D", help="cpu, cuda (every GPU present) or cuda:N.")
@_option("--threads", **_COUNT, help="[default: one for each core]")
@_option("--context", type=click.IntRange(min=2), metavar="N", help="The longest text. [default: the model's]")
@_option(
    "--max-batch",
    **_COUNT,
    help="Requests in one pass. [default: 8 for onnx, 128 for torch (32 on a CPU), 64 for vllm, 4 or 32 for llama]",
)
@_option("--trust-remote-code", is_flag=True, help="Run code from the model's repository.")
@_option("--no-cuda-graphs", is_flag=True, help="Launch each kernel of the torch backend by itself, which is slower.")
@_option("--gpu-layers", type=_LAYERS, metavar="N", help="For llama: how many layers go on the GPU. [default: all]")
@_option("--n-cpu-moe", type=_LAYERS, metavar="N", help="For llama: keep the experts of the first N layers on the CPU.")
@_option(
    "--cache-type",
    type=click.Choice(["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"], case_sensitive=False),
    metavar="TYPE",
    help="For llama: that of cached keys and values, such as q8_0 or q4_0. [default: f16]",
)
@_option("--engine-timeout", **_SECONDS, default=60, help="How long a pass may take before vLLM is restarted.")
@_option(
    "--cache-mb", **_COUNT, help="The cap on KV memory, in MiB. [default: half of what is free; for llama, one context]"
)
@_option(
    "--keep-caches",
    "kept_caches",
    type=click.IntRange(min=0),
    default=Limits.kept_caches,
    metavar="N",
    help="Ended requests whose caches wait, within that cap, for a next turn.",
)
@_option(
    "--hint-memory-mb",
    type=click.IntRange(min=0),
    default=Limits.hint_memory_bytes >> 20,
    metavar="N",
    help="The cap on what hints learn from earlier requests, in MiB. Each key has an equal claim. 0 keeps nothing.",
)
@_option("--api-key", "keys", multiple=True, envvar="SQS_API_KEY", metavar="KEY", help="Repeatable. [env: SQS_API_KEY]")
@_option("--api-key-file", type=_FILE, help="Keys, one a line. SIGHUP reads it again.")
@_option("--no-auth", is_flag=True, help="Serve anyone who can reach the port.")
@_option("--tls-cert", type=_FILE, help="A PEM certificate chain: serve https and wss.")
@_option("--tls-key", type=_FILE, help="Its private key.")
@_option("--max-connections", "connections", **_COUNT, default=Limits.connections, help="Sockets at once.")
@_option(
    "--max-requests-per-key",
    "requests_per_key",
    **_COUNT,
    default=Limits.requests_per_key,
    help="Requests at once for one key.",
)
@_option("--max-prompt-tokens", "prompt_tokens", **_COUNT, help="[default: the context, less one]")
@_option(
    "--idle-timeout", "idle_s", **_SECONDS, default=Limits.idle_s, help="How long to wait for an edge's next round."
)
@_option(
    "--drain-timeout", "drain_s", **_SECONDS, default=Limits.drain_s, help="How long requests may run on after SIGTERM."
)
@_option("--log-json", is_flag=True, help="Log JSON lines in place of key=value lines.")
def main(
    draft: str | None,
    host: str,
    port: int,
    cache_mb: int | None,
    hint_memory_mb: int,
    keys: tuple[str, ...],
    api_key_file: Path | None,
    no_auth: bool,
    tls_cert: Path | None,
    tls_key: Path | None,
    log_json: bool,
    **settings: Any,
) -> None:
    """Serve MODEL as the target that checks edges' drafts. It is a Hugging Face id or folder, a GGUF file, a LoRA
    adapter or a bundle.

    \b
    Examples:
      sqs-cloud HuggingFaceTB/SmolLM2-1.7B-Instruct
      sqs-cloud HuggingFaceTB/SmolLM2-1.7B-Instruct --draft auto
      sqs-cloud my-model-Q4_K_M.gguf --context 32768 --cache-type q8_0
      sqs-cloud gpt2-xl --host 0.0.0.0 --api-key-file keys.txt
      sqs-cloud meta-llama/Llama-3.3-70B-Instruct --backend vllm -- --tensor-parallel-size 4
    """
    import asyncio
    import logging
    from dataclasses import fields
    from functools import partial

    from cloud_verifier.drafts.choice import load_draft, load_target
    from cloud_verifier.serving.server import Verifier
    from cloud_verifier.serving.service import serve, tls_context
    from sqs_core.plumbing.web.access import check_exposure
    from sqs_core.plumbing.web.keys import Keys, listed_keys
    from sqs_core.plumbing.web.logs import start_logging

    listed = listed_keys(keys)
    allowed = Keys(listed, api_key_file)
    check_exposure(host, allowed, no_auth, "--api-key")
    if cache_mb and settings["backend"] == "vllm":
        raise InputError("vLLM sizes its own KV cache: in place of --cache-mb, pass `-- --gpu-memory-utilization`")
    tls = tls_context(tls_cert, tls_key)
    target = BackendOptions(**{field.name: settings.pop(field.name) for field in fields(BackendOptions)})
    settings["cache_bytes"] = cache_mb and cache_mb << 20
    settings["hint_memory_bytes"] = hint_memory_mb << 20
    limits = Limits(**{name: value for name, value in settings.items() if value is not None})
    start_logging("cloud_verifier", log_json)
    logging.getLogger("sqs_core.checkpoint").setLevel(logging.INFO)  # It names the commit that is served.
    if len(listed) > 1 and click.get_current_context().get_parameter_source("keys") is ParameterSource.ENVIRONMENT:
        logging.getLogger(__name__).warning("SQS_API_KEY has %d words, and each is a key by itself", len(listed))
    loaders = partial(load_target, draft, target), partial(load_draft, draft, target, cap=limits.cache_bytes)
    asyncio.run(serve(Verifier(limits, allowed, no_auth), target.model, *loaders, host, port, tls))
