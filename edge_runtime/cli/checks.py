"""What `sqs-edge doctor` looks at. Each check says what it found, or raises what is wrong."""

import asyncio
import json
import tempfile
import timeit
from collections import Counter
from collections.abc import Callable
from contextlib import aclosing, suppress
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np
from packaging.version import Version

from edge_runtime.cli.trials import Contest, speed_up
from edge_runtime.client import Client
from edge_runtime.draft.choice import is_auto
from edge_runtime.draft.fetching import check_checkpoint, exported
from edge_runtime.runtime import Runtime
from edge_runtime.schemes import CLOUD
from edge_runtime.target import Target
from sqs_core.errors import LinkError, ModelError, SqsError
from sqs_core.method.sampling import Sampling, distribution
from sqs_core.model import providers
from sqs_core.model.bundle import Bundle
from sqs_core.model.decoder import Decoder
from sqs_core.model.hinting import HintDecoder, open_hint_decoder
from sqs_core.model.store import cache_usage, obtain
from sqs_core.plumbing.terminal import printable

_HEAVY = {"matmuls": ("MatMul", "Gemm"), "attention": ("Attention", "Softmax")}
_STEPS = 15
_SLACK = 0.08  # How much further from fp32 a device may be than the export was. Kernels round differently.
_TEGRA_RELEASE = Path("/etc/nv_tegra_release")


def run_checks(settings: dict[str, Any]) -> list[str]:
    """Print a line for each check, and return the names of those that failed."""
    failed = []

    def check(name: str, find: Callable[..., str], *arguments: Any) -> bool:
        try:
            click.echo(printable(f"ok    {name:<10}  {find(*arguments)}"))
        except (SqsError, UserWarning) as error:
            mark = "warn" if isinstance(error, UserWarning) else "FAIL"
            click.echo(printable(f"{mark}  {name:<10}  {' '.join(str(error).split())}"))
            failed.extend([name] if mark == "FAIL" else [])
        return name not in failed

    def draft() -> str:
        if not settings["draft"]:
            raise UserWarning("none is named, so only the cloud makes hints: pass --draft or set SQS_DRAFT")
        if not (bundle := exported(settings["draft"], settings["provider"])):
            with suppress(LinkError):  # The check of the cloud reports that.
                check_checkpoint(settings["draft"], asyncio.run(fetch_target(settings)))
            bundle = obtain(settings["draft"], provider=settings["provider"])
        placing = {name: settings[name] for name in ("provider", "threads")}
        decoder = Decoder(bundle, masked=True, **placing)
        check("logits", logits, decoder)
        if not decoder.provider.is_cpu:
            check("branches", branches, decoder)
        check("placement", placement, bundle, settings["provider"])
        check("step", step, open_hint_decoder(bundle, lambda: decoder, **placing))
        return f"{bundle.manifest.source} in {bundle.manifest.precision}, with every file's hash right"

    check("install", install)
    check("cache", cache)
    picks = is_auto(settings["draft"])
    if not all([picks or check("draft", draft), check("cloud", cloud, settings)]):
        return failed
    if picks or not settings["draft"]:
        Contest(settings, asyncio.run(fetch_target(settings)), may_download=picks).run(check)
        return failed
    with Client(**settings) as client:
        if check("vocabulary", pairing, client):
            check("speed-up", speed_up, client)
    return failed


def install() -> str:
    if clash := providers.clashing_wheels():
        raise ModelError(clash)
    numpy = version("numpy")
    old_runtime = Version(providers.runtime().split()[-1]).release < (1, 24)
    if _TEGRA_RELEASE.exists() and old_runtime and Version(numpy).major >= 2:
        raise ModelError(f"NVIDIA's {providers.runtime()} cannot use numpy {numpy}: run `pip install 'numpy<2'`")
    return f"sqs-sd {version('sqs-sd')}, {providers.runtime()}, numpy {numpy}"


def cache() -> str:
    folder, size = cache_usage()
    return f"{size / 1e6:,.0f} MB in {folder}"


def logits(decoder: Decoder) -> str:
    """Total variation over the reference's likeliest tokens, with all others taken as one."""
    reference = decoder.manifest.reference
    rows = decoder.run(decoder.open(), reference.tokens, len(reference.ids))
    gaps = np.array([distribution(row, Sampling())[ids] for row, ids in zip(rows, reference.ids, strict=True)])
    gaps -= np.exp(reference.logprobs)
    distance = float(np.mean(np.abs(gaps).sum(axis=1) + np.abs(gaps.sum(axis=1))) / 2)
    found = f"{distance:.2g} from fp32 on {decoder.provider.short_name} (mean total variation)"
    if distance > 2 * (decoder.manifest.distance or 0) + _SLACK:
        raise ModelError(f"the logits are {found}, so this provider computes something else: try --provider cpu")
    return found


def branches(decoder: Decoder) -> str:
    """Run a token beside a sibling, keep it, and run the next. A GPU's attention may ignore a mask or a position."""
    if not decoder.masked:
        return f"one a step, as {decoder.provider.short_name} takes no mask in {providers.runtime()}"
    first, second, third, sibling = np.resize(decoder.manifest.reference.tokens, 4).tolist()
    expected = decoder.run(decoder.open(), [first, second, third], 2)
    decoder.run(cache := decoder.open(), [first], 0)
    rows = [decoder.run(cache, [sibling, second], 1, visible=np.array([[1, 1, 0], [1, 0, 1]], np.bool_))[0]]
    cache.keep(1, [2])
    rows.append(decoder.run(cache, [third], 1)[0])
    p, q = (np.array([distribution(row, Sampling()) for row in each]) for each in (rows, expected))
    distance = float(np.abs(p - q).sum(axis=1).max() / 2)
    if distance > _SLACK:
        raise ModelError(f"a tree's logits are {distance:.2g} from a chain's, so drafts will miss: try --provider cpu")
    return f"several a step, {distance:.2g} from a chain (total variation)"


def placement(bundle: Bundle, provider: str) -> str:
    """Ask ONNX Runtime's profiler where each heavy operator ran."""
    with tempfile.TemporaryDirectory() as folder:
        decoder = Decoder(bundle, provider=provider, profile=Path(folder, "profile"))
        decoder.run(decoder.open(), [0], 1)
        events = json.loads(Path(decoder.session.end_profiling()).read_bytes())
    ran = [(event["args"]["op_name"], event["args"]["provider"]) for event in events if "provider" in event["args"]]
    places = Counter(
        (kind, where) for kind, marks in _HEAVY.items() for op, where in ran if any(mark in op for mark in marks)
    )
    found = ", ".join(f"{n} {kind} on {providers.Provider(where).short_name}" for (kind, where), n in places.items())
    if any(where != decoder.provider.name for _, where in places):
        raise ModelError(f"{found}: not all on {decoder.provider.short_name}, so try --provider cpu")
    return found


def step(decoder: HintDecoder) -> str:
    cache = decoder.open()
    decoder.run(cache, decoder.manifest.reference.tokens[: decoder.context - _STEPS], 0)
    seconds = timeit.repeat(lambda: decoder.run(cache, [0], 1), number=1, repeat=_STEPS)  # By perf_counter.
    return f"{1000 * median(seconds):.1f} ms for hints ({decoder.description})"


def cloud(settings: dict[str, Any]) -> str:
    with Client(**{**settings, "draft": ""}) as client:
        stats = client.generate([0], scheme=CLOUD.name, max_tokens=1).stats
    return f"it serves {stats.model} in {stats.precision}, and lets this edge in"


def pairing(client: Client) -> str:
    client.load_draft()  # No answer waits for it, and the trial must not start without it.
    return f"the draft pairs with {client.generate([0], max_tokens=1).stats.model}"


async def fetch_target(settings: dict[str, Any]) -> Target:
    async with aclosing(Runtime(**settings)) as runtime:
        return await runtime.targets.get(refresh=True)
