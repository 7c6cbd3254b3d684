"""Short answers that `sqs-edge doctor` times: with the draft that is named, or with each that `--draft auto` knows."""

import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import harmonic_mean
from typing import Any

from edge_runtime.cli.screen import by_source
from edge_runtime.client import Client
from edge_runtime.draft.fetching import check_checkpoint, download_notice, exported
from edge_runtime.results import Stats
from edge_runtime.schemes import AUTO, CLOUD, Scheme
from edge_runtime.target import Target
from sqs_core.drafting import candidates
from sqs_core.drafting.candidates import Candidate, NoGainError
from sqs_core.errors import ModelError
from sqs_core.plumbing.terminal import note

_PROMPTS = ("Explain how a bicycle's gears work.", "Give me three tips for a job interview.")
_TOKENS = 32
_CONTEST_PROMPTS = (*_PROMPTS, "Write a Python function that merges two sorted lists.")
_CONTEST_TOKENS = 48
_MIN_GAIN = 1.05  # Over no draft, to be worth the power that a draft burns.


def speed_up(client: Client) -> str:
    plain = []
    drafted = []
    for prompt in _PROMPTS:
        seed = secrets.randbits(32)  # A new text, which the cloud cannot copy from an earlier trial.
        plain.append(_answer(client, prompt, CLOUD, seed, _TOKENS))
        drafted.append(_answer(client, prompt, AUTO, seed, _TOKENS))
    alone, helped = _rate(plain), _rate(drafted)
    found = f"{helped / alone:.2f}×: a short trial gave {helped:.1f} tokens/s beside {alone:.1f} for the cloud alone"
    found += _details(drafted)
    if helped < alone:
        raise UserWarning(f"expect no gain, at about {found}")
    return f"expect about {found}"


@dataclass
class Contest:
    """Each candidate writes the same texts, in a scope of its own so that the cloud cannot copy them from the last."""

    settings: dict[str, Any]
    target: Target
    may_download: bool
    seed: int = field(default_factory=lambda: secrets.randbits(32))
    rates: dict[str, float] = field(default_factory=dict)  # Tokens a second by draft, where "" is none.
    plain_rate: float = 0.0

    def run(self, check: Callable[..., bool]) -> None:
        """`check` prints a line for each finding."""
        suited = candidates.for_target(self.target.tokenizer, self.target.info.vocabulary)
        try:
            suited = candidates.smaller(suited, self.target.info.model)
        except NoGainError as error:
            suited = []
            check("advice", str, f"use no draft: {error}")
        if not check("speed-up", self._without_draft):
            return
        for candidate in suited:
            check("candidate", self._with_draft, candidate)
        if suited:
            check("advice", self._advice, len(suited))

    def _without_draft(self) -> str:
        self.plain_rate = _rate(self._answers("", CLOUD))
        found = f"with no draft: {self._timed('')}"
        if self.rates[""] < self.plain_rate:
            raise UserWarning(found)
        return found

    def _with_draft(self, candidate: Candidate) -> str:
        name = candidate.model
        try:
            if not exported(name, self.settings["provider"]):
                if not self.may_download:
                    raise UserWarning(f"{name} is not exported: --draft auto would fetch it ({candidate.megabytes} MB)")
                note(f"[{name} will be {download_notice(candidate, check_checkpoint(name, self.target, quiet=True))}]")
            return f"{name}: {self._timed(name)}"
        except ModelError as error:  # Another candidate may serve.
            raise UserWarning(str(error)) from None

    def _advice(self, count: int) -> str:
        best = max(self.rates, key=self.rates.__getitem__)
        gain = self.rates[best] / self.rates[""]
        if gain >= _MIN_GAIN:
            return f"use --draft {best}, which gave {gain:.2f}× the speed with no draft"
        if timed := len(self.rates) - 1:
            return f"use no draft: none added {_MIN_GAIN - 1:.0%} to the speed ({timed} of {count} timed)"
        raise UserWarning("no candidate was timed, so only the cloud will make hints unless --draft names a draft")

    def _timed(self, draft: str) -> str:
        runs = self._answers(draft, AUTO)
        rate = self.rates[draft] = _rate(runs)
        return f"{rate:.1f} tokens/s, {rate / self.plain_rate:.2f}× the cloud alone{_details(runs)}"

    def _answers(self, draft: str, scheme: Scheme) -> list[Stats]:
        scope = secrets.token_hex(8)
        with Client(**{**self.settings, "draft": draft}) as client:
            client.load_draft()
            return [_answer(client, prompt, scheme, self.seed, _CONTEST_TOKENS, scope) for prompt in _CONTEST_PROMPTS]


def _answer(client: Client, prompt: str, scheme: Scheme, seed: int, tokens: int, scope: str = "") -> Stats:
    return client.generate(
        prompt, scheme=scheme.name, max_tokens=tokens, seed=seed, repeatable=False, ignore_eos=True, cache_scope=scope
    ).stats


def _rate(runs: list[Stats]) -> float:
    return harmonic_mean([stats.tokens_per_s for stats in runs])


def _details(runs: list[Stats]) -> str:
    accepted = sum((Counter(stats.accepted_from) for stats in runs), Counter[str]())
    found = f"; accepted hints: {by_source(accepted)}" if accepted else ""
    # A note's figures, after its colon, are rougher than those that the doctor measures.
    return found + next((f"; {stats.note.partition(':')[0]}" for stats in runs if stats.note), "")
