"""What `sqs-edge doctor` looks at. Each check says what it found, or raises what is wrong."""

import json
import tempfile
import time
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from statistics import median

import numpy as np

from edge_runtime.blocking import Client
from sqs_core.errors import ModelError
from sqs_core.model import providers
from sqs_core.model.bundle import Bundle
from sqs_core.model.decoder import Decoder
from sqs_core.sampling import Sampling, distribution

_HEAVY = {"matmuls": ("MatMul", "Gemm"), "attention": ("Attention", "Softmax")}
_SLACK = 0.08  # How much further from fp32 a device may be than the export was. Kernels round differently.
_TRIALS = ("Explain how a bicycle's gears work.", "Give me three tips for a job interview.")


def install() -> str:
    if clash := providers.clashing_wheels():
        raise ModelError(clash)
    numpy = version("numpy")
    if Path("/etc/nv_tegra_release").exists() and providers.runtime() < "onnxruntime 1.24" and numpy >= "2":
        raise ModelError(
            f"NVIDIA's {providers.runtime()} needs numpy below 2, not {numpy}: run `pip install 'numpy<2'`"
        )
    return f"sqs-sd {version('sqs-sd')}, {providers.runtime()}, numpy {numpy}"


def logits(decoder: Decoder) -> str:
    """Total variation over the reference's likeliest tokens, with all others taken as one."""
    reference, exported = decoder.manifest.reference, decoder.manifest.distance or 0
    rows = decoder.run(decoder.open(), reference.tokens, len(reference.ids))
    gaps = np.array([distribution(row, Sampling())[ids] for row, ids in zip(rows, reference.ids, strict=True)])
    gaps -= np.exp(reference.logprobs)
    distance = float(np.mean(np.abs(gaps).sum(axis=1) + np.abs(gaps.sum(axis=1))) / 2)
    found = f"{distance:.2g} from fp32 on {decoder.provider.short_name} (mean total variation)"
    if distance > 2 * exported + _SLACK:
        raise ModelError(f"the logits are {found}, so this provider computes something else: try --provider cpu")
    return found


def placement(bundle: Bundle, provider: str) -> str:
    """Ask ONNX Runtime's profiler where each heavy operator ran."""
    with tempfile.TemporaryDirectory() as folder:
        decoder = Decoder(bundle, provider=provider, profile=Path(folder, "profile"))
        decoder.run(decoder.open(), [0], 1)
        events = json.loads(Path(decoder.session.end_profiling()).read_bytes())
    ran = [(event["args"]["op_name"], event["args"]["provider"]) for event in events if "provider" in event["args"]]
    findings, strays = [], False
    for kind, marks in _HEAVY.items():
        places = Counter(where for op, where in ran if any(mark in op for mark in marks))
        findings += [f"{count} {kind} on {providers.Provider(where).short_name}" for where, count in places.items()]
        strays |= bool(places.keys() - {decoder.provider.name})
    if strays:
        raise ModelError(f"{', '.join(findings)}: not all on {decoder.provider.short_name}, so try --provider cpu")
    return ", ".join(findings)


def step(decoder: Decoder) -> str:
    cache, seconds = decoder.open(), []
    decoder.run(cache, decoder.manifest.reference.tokens[: decoder.context - 1], 0)
    for _ in range(15):
        started = time.perf_counter()
        decoder.run(cache, [0], 1)
        seconds.append(time.perf_counter() - started)
        cache.length -= 1
    return f"{1000 * median(seconds):.1f} ms"


def cloud(client: Client) -> str:
    stats = client.generate([0], scheme="cloud", max_tokens=1).stats
    return f"it serves {stats.model} in {stats.precision}, and lets this edge in"


def speed_up(client: Client) -> str:
    seconds, note = {"cloud": 0.0, "auto": 0.0}, ""
    for seed, prompt in enumerate(_TRIALS):
        for scheme in seconds:
            stats = client.generate(
                prompt, scheme=scheme, max_tokens=32, seed=seed, repeatable=False, ignore_eos=True
            ).stats
            seconds[scheme] += 1 / stats.tokens_per_s / len(_TRIALS)
            note = stats.note or note
    rates = f"{1 / seconds['auto']:.1f} tokens/s beside {1 / seconds['cloud']:.1f} for the cloud alone"
    return f"expect about {seconds['cloud'] / seconds['auto']:.1f}×: a short trial gave {rates}{note and f'; {note}'}"
