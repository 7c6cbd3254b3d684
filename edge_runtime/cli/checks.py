"""What `sqs-edge doctor` looks at. Each check says what it found, or raises what is wrong."""

import asyncio
import json
import secrets
import tempfile
import timeit
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from statistics import harmonic_mean, median
from typing import Any

import click
import numpy as np
from packaging.version import Version

from edge_runtime.cli.screen import guessers
from edge_runtime.client import AsyncClient, Client
from edge_runtime.draft.choice import is_auto
from edge_runtime.draft.fetching import check_checkpoint, download_notice, exported
from edge_runtime.results import Stats
from edge_runtime.schemes import AUTO, CLOUD, Scheme
from edge_runtime.target import Target
from sqs_core.drafting import candidates
from sqs_core.drafting.candidates import Candidate, NoGainError
from sqs_core.errors import LinkError, ModelError, SqsError
from sqs_core.method.sampling import Sampling, distribution
from sqs_core.model import providers
from sqs_core.model.bundle import Bundle
from sqs_core.model.decoder import Decoder
from sqs_core.model.hinting import HintDecoder, open_hint_decoder
from sqs_core.model.store import cache_usage, obtain
from sqs_core.plumbing.terminal import note, printable

_HEAVY = {"matmuls": ("MatMul", "Gemm"), "attention": ("Attention", "Softmax")}
_STEPS = 15
_SLACK = 0.08  # How much further from fp32 a device may be than the export was. Kernels round differently.
_TEGRA_RELEASE = Path("/etc/nv_tegra_release")
_PROMPTS = (
    "Explain how a bicycle's gears work.",
    "Give me three tips for a job interview.",
    "Write a Python function that merges two sorted lists.",
)
_TRIAL_TOKENS = 48
_MIN_GAIN = 1.05  # Over no draft, to be worth the power that a draft burns.
_MAX_NOISE = 0.1  # So short a trial can lose this share of its speed by chance.


class Doctor:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._picks = is_auto(settings["draft"])
        self._failed: list[str] = []
        self._seed = secrets.randbits(32)
        self._trials: dict[str, list[Stats]] = {}  # By the edge's draft, where "" is none.

    def run(self) -> list[str]:
        """Print a line for each check, and return the names of those that failed."""
        self._check("install", install)
        self._check("cache", cache)
        if all([self._picks or self._check("draft", self._draft), self._check("cloud", self._cloud)]):
            if self._picks or not self._settings["draft"]:
                self._try_candidates()
            elif self._check("vocabulary", self._pairing):
                self._check("speed-up", self._speed_up, self._settings["draft"])
                self._check_server_draft(self._settings["draft"])
        return self._failed

    def _check(self, name: str, find: Callable[..., str], *arguments: Any) -> bool:
        try:
            click.echo(printable(f"ok    {name:<10}  {find(*arguments)}"))
        except (SqsError, UserWarning) as error:
            mark = "warn" if isinstance(error, UserWarning) else "FAIL"
            click.echo(printable(f"{mark}  {name:<10}  {' '.join(str(error).split())}"))
            self._failed += [name] if mark == "FAIL" else []
        return name not in self._failed

    def _draft(self) -> str:
        name, provider, threads = (self._settings[key] for key in ("draft", "provider", "threads"))
        if not name:
            return "none is named at this end, and none is needed"
        if not (bundle := exported(name, provider)):
            with suppress(LinkError):  # The check of the cloud reports that.
                check_checkpoint(name, self._target)
            bundle = obtain(name, provider=provider)
        decoder = Decoder(bundle, masked=True, provider=provider, threads=threads)
        self._check("logits", logits, decoder)
        if not decoder.provider.is_cpu:
            self._check("branches", branches, decoder)
        self._check("placement", placement, bundle, provider)
        self._check("step", step, open_hint_decoder(bundle, lambda: decoder, provider=provider, threads=threads))
        return f"{bundle.manifest.source} in {bundle.manifest.precision}, with every file's hash right"

    def _cloud(self) -> str:
        with self._client("") as client:
            stats = client.generate([0], scheme=CLOUD.name, max_tokens=1).stats
        return f"it serves {stats.model} in {stats.precision}, and lets this edge in"

    def _pairing(self) -> str:
        with self._client(self._settings["draft"]) as client:
            client.load_draft()  # No answer waits for it.
            return f"the draft pairs with {client.generate([0], max_tokens=1).stats.model}"

    def _speed_up(self, draft: str) -> str:
        found = f"with {'the draft' if draft else 'no draft here'}: {self._timed(draft)}"
        if _rate(self._trials[draft]) < (1 - _MAX_NOISE) * self._plain_rate:
            raise UserWarning(f"expect no gain {found}")
        return found

    def _check_server_draft(self, beside: str) -> None:
        if beside in self._trials and (name := self._target.info.draft):
            self._check("verifier", server_draft, name, self._trials[beside])

    def _try_candidates(self) -> None:
        suited = candidates.for_target(self._target.tokenizer, self._target.info.vocabulary)
        if not self._check("speed-up", self._speed_up, ""):
            return
        self._check_server_draft("")
        try:
            suited = candidates.smaller(suited, self._target.info.model)
        except NoGainError as error:
            self._check("advice", str, f"use no draft: {error}")
            return
        for candidate in suited:
            self._check("candidate", self._with_draft, candidate)
        self._check("advice", self._advice, len(suited))

    def _with_draft(self, candidate: Candidate) -> str:
        name = candidate.model
        try:
            if not exported(name, self._settings["provider"]):
                if not self._picks:
                    return f"{name} is not timed: --draft auto would fetch it ({candidate.megabytes} MB)"
                folder = check_checkpoint(name, self._target, quiet=True)
                note(f"[{name} will be {download_notice(candidate, folder)}]")
            return f"{name}: {self._timed(name)}"
        except ModelError as error:  # Another candidate may serve.
            raise UserWarning(str(error)) from None

    def _advice(self, count: int) -> str:
        rates = {draft: _rate(runs) for draft, runs in self._trials.items()}
        best = max(rates, key=rates.__getitem__)
        gain = rates[best] / rates[""]
        if gain >= _MIN_GAIN:
            return f"use --draft {best}, which gave {gain:.2f}× the speed with no draft"
        if timed := len(rates) - 1:
            return f"use no draft: none added {_MIN_GAIN - 1:.0%} to the speed ({timed} of {count} timed)"
        if not self._picks:
            return "to see whether a draft at this end adds speed, run `sqs-edge doctor --draft auto`"
        raise UserWarning("no candidate was timed, so only the cloud will make hints unless --draft names a draft")

    def _timed(self, draft: str) -> str:
        plain_rate = self._plain_rate
        runs = self._trials[draft] = self._trial(draft, AUTO)
        rate = _rate(runs)
        return f"{rate:.1f} tokens/s, {rate / plain_rate:.2f}× the cloud alone{_details(runs)}"

    @cached_property
    def _plain_rate(self) -> float:
        return _rate(self._trial("", CLOUD))

    def _trial(self, draft: str, scheme: Scheme) -> list[Stats]:
        """Each writes the same texts, in a scope of its own so that the cloud cannot copy them from the last."""
        options: dict[str, Any] = {"scheme": scheme.name, "seed": self._seed, "cache_scope": secrets.token_hex(8)}
        options |= {"max_tokens": _TRIAL_TOKENS, "repeatable": False, "ignore_eos": True}
        with self._client(draft) as client:
            client.load_draft()
            return [client.generate(prompt, **options).stats for prompt in _PROMPTS]

    def _client(self, draft: str) -> Client:
        return Client(**{**self._settings, "draft": draft})

    @cached_property
    def _target(self) -> Target:
        async def fetch() -> Target:
            async with AsyncClient(**self._settings) as client:
                return await client._targets.get(refresh=True)

        return asyncio.run(fetch())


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


def server_draft(name: str, runs: list[Stats]) -> str:
    """What the verifier's own draft earned and cost in a trial."""
    if not (seconds := sum(stats.server_draft_s for stats in runs)):
        return f"its own draft, {name}, did not run. It rests while its steps would cost more than they save"
    guessed = sum(stats.accepted_from.get("server_draft", 0) for stats in runs)
    tokens = sum(stats.tokens for stats in runs)
    share = seconds * _rate(runs) / tokens
    return f"its own draft, {name}, guessed {guessed} of {tokens} tokens in {seconds:.2f} s, {share:.0%} of the time"


def _rate(runs: list[Stats]) -> float:
    return harmonic_mean([stats.tokens_per_s for stats in runs])


def _details(runs: list[Stats]) -> str:
    accepted = sum((Counter(stats.accepted_from) for stats in runs), Counter[str]())
    found = f"; guessed by {guessers(accepted)}" if accepted else ""
    # A note's figures, after its colon, are rougher than those that the doctor measures.
    return found + next((f"; {stats.note.partition(':')[0]}" for stats in runs if stats.note), "")
