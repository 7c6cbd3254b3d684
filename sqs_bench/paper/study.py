"""Gathers the recordings and their scores, and works out any setting's latency on any link."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product

import numpy as np

from sqs_bench.journal import Journal
from sqs_bench.links import Profile
from sqs_bench.paper import hints
from sqs_bench.paper.plan import OWN, Setting, StudyPlan
from sqs_bench.paper.recording import Recording, record
from sqs_bench.paper.rounds import ExpectedRounds, Latency
from sqs_bench.paper.scoring import DraftView, SettingScores, score
from sqs_bench.summary import Runs
from sqs_core.model.decoder import Decoder
from sqs_core.model.store import obtain
from sqs_core.plumbing.terminal import note

PAPER_BITS = "the paper's bits"
OUR_BITS = "our bits"
CODINGS = PAPER_BITS, OUR_BITS


@dataclass
class Study:
    plan: StudyPlan
    recordings: Mapping[float, Recording]  # By temperature, as are the next three.
    views: dict[float, DraftView] = field(default_factory=dict)
    scores: dict[tuple[Setting, float], SettingScores] = field(default_factory=dict)
    hints: dict[tuple[float, Profile], Runs] = field(default_factory=dict)
    _latencies: dict[tuple[Setting, float, str, Profile], Latency] = field(default_factory=dict)

    def latency(self, setting: Setting, temperature: float, coding: str, link: Profile) -> Latency:
        """At the best of the plan's lengths of round."""
        if (setting, temperature, coding, link) not in self._latencies:
            choices = [self.rounds(setting, temperature, coding, length) for length in self.plan.lengths]
            for each in {link, *self.plan.links.values(), *self.plan.sweep}:  # They share the work on `choices`.
                options = [rounds.latency(self.plan.costs.timing(each)) for rounds in choices]
                self._latencies[setting, temperature, coding, each] = min(options, key=lambda own: own.per_token)
        return self._latencies[setting, temperature, coding, link]

    def rounds(self, setting: Setting, temperature: float, coding: str, length: int) -> ExpectedRounds:
        scores = self.scores[setting, temperature]
        bits = scores.paper_bits if coding == PAPER_BITS else scores.bits
        return ExpectedRounds(scores.accepted, bits, self.views[temperature].foreseen, length, self.plan.budget)

    def pooled(self, setting: Setting, temperatures: Iterable[float], coding: str, link: Profile) -> Latency:
        """Each prompt's answers at all those temperatures together."""
        parts = [self.latency(setting, temperature, coding, link) for temperature in temperatures]
        ms, decoded, passes = np.sum([(part.ms, part.decoded, part.passes) for part in parts], axis=0)
        return Latency(ms, decoded, passes, max(part.length for part in parts))

    def best(self, family: str, coding: str, link: Profile) -> Setting:
        """The one K or β that is fastest over all temperatures."""
        plan = self.plan
        return min(plan.family(family), key=lambda each: self.pooled(each, plan.temperatures, coding, link).per_token)


async def conduct(plan: StudyPlan, journal: Journal) -> Study:
    """Whatever the journal holds is not worked out again, so new costs or links need neither model."""
    bundle = obtain(plan.pair.draft)
    study = Study(plan, await record(plan, bundle, journal))
    decoder = cache(partial(Decoder, bundle))
    for t, recording in study.recordings.items():
        view_name = f"the draft at T = {t:g}"
        # The code of a user's sparsifier may have changed, so its scores are never kept.
        names = {each: f"{each.key} at T = {t:g}" for each in plan.settings if each.family != OWN}
        if missing := [each for each in plan.settings if each not in names or names[each] not in journal]:
            note(f"Scoring {len(missing)} of {len(plan.settings)} settings at T = {t:g}")
            view, made = await score(decoder(), recording, missing)
            if view_name not in journal:
                journal[view_name] = journal.save_arrays(vars(view))
            for setting, own in made.items():
                study.scores[setting, t] = own
                if setting in names:
                    journal[names[setting]] = journal.save_arrays(vars(own))
        study.views[t] = DraftView(**journal.arrays(view_name))
        study.scores |= {(setting, t): SettingScores(**journal.arrays(name)) for setting, name in names.items()}
    await _simulate_hints(study, journal)
    return study


async def _simulate_hints(study: Study, journal: Journal) -> None:
    plan = study.plan
    tasks = {}
    for t, link in product(plan.temperatures, plan.sweep):
        rates = f"{link.up_kbit:g} and {link.down_kbit:g} kbit/s"
        name = f"hints at T = {t:g}, {rates}, {link.rtt_ms:g} ms, {plan.costs}"
        tasks[t, link] = name, partial(hints.simulate, study.recordings[t], study.views[t], plan.costs.timing(link))
    records = await journal.complete(list(tasks.values()))
    study.hints = {cell: each["runs"] for cell, each in zip(tasks, records, strict=True)}
