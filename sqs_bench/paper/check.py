"""Sets the estimate of latency against live runs over the emulated link."""

from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from edge_runtime import Piece
from sqs_bench.journal import Journal, Record
from sqs_bench.links import Profile
from sqs_bench.paper.plan import C_SQS, K_SQS, QS, Setting, StudyCosts
from sqs_bench.paper.recording import entries, request, texts_of
from sqs_bench.paper.rounds import ExpectedRounds
from sqs_bench.paper.scoring import score
from sqs_bench.paper.study import OUR_BITS, Study
from sqs_bench.pass_time import PassTime
from sqs_bench.rig import LinkedEdge, Rig, assemble
from sqs_bench.summary import Estimate, estimate, per
from sqs_core.model.decoder import Decoder
from sqs_core.model.store import obtain
from sqs_core.wire.messages import MAX_LOGPROBS

_PROMPTS = 12
_DOWN_KBIT = 100_000  # The runs also fetch log-probabilities, which must take no time.


@dataclass(frozen=True)
class Case:
    setting: Setting
    temperature: float
    link_name: str
    link: Profile
    length: int


@dataclass(frozen=True)
class Checked:
    """Latencies are in ms a token."""

    case: Case
    prompts: int
    costs: StudyCosts  # As measured between the runs.
    live: float
    estimated: float  # On the texts that the live runs wrote.
    ratio: Estimate  # Of that to the live figure.
    recorded: float  # The estimate on the recording, at the same costs.


def _cases(study: Study) -> Iterator[Case]:
    """One of each scheme, from the hottest text on the thinnest link to the coolest on the widest."""
    plan = study.plan
    links = sorted(plan.links.items(), key=lambda item: item[1].up_kbit)
    chosen = [
        (QS, plan.temperatures[-1], links[0]),
        (C_SQS, plan.temperatures[len(plan.temperatures) // 2], links[0]),
        (K_SQS, plan.temperatures[0], links[-1]),
    ]
    for family, temperature, (name, link) in chosen:
        setting = study.best(family, OUR_BITS, link)
        length = study.latency(setting, temperature, OUR_BITS, link).length
        yield Case(setting, temperature, name, replace(link, down_kbit=_DOWN_KBIT), length)


async def check(study: Study, journal: Journal) -> list[Checked]:
    plan = study.plan
    chosen = list(_cases(study))
    count = min(_PROMPTS, len(plan.prompts))
    names = {(case, index): _name(case, plan.budget, index) for index in range(count) for case in chosen}
    if any(name not in journal for name in names.values()):
        async with assemble(plan.pair, [case.link_name for case in chosen]) as rig, AsyncExitStack() as stack:
            url = await stack.enter_async_context(rig.verifier())
            edges: dict[Profile, LinkedEdge] = {}
            for case in chosen:
                if case.link not in edges:
                    edge = rig.edge(url, case.link_name, "c-sqs", profile=case.link)
                    edges[case.link] = await stack.enter_async_context(edge)
            await journal.complete(
                [(name, partial(_run, study, rig, edges[case.link], case, i)) for (case, i), name in names.items()]
            )
    decoder = Decoder(obtain(plan.pair.draft))
    return [await _compare(study, decoder, case, [journal[names[case, i]] for i in range(count)]) for case in chosen]


def _name(case: Case, budget: int, index: int) -> str:
    link = f"{case.link.up_kbit:g} kbit/s, {case.link.rtt_ms:g} ms"
    rounds = f"{case.length} tokens or {budget} bits a round"
    return f"live run {index + 1} at T = {case.temperature:g}, {link}, {rounds}, {case.setting.key}"


async def _run(study: Study, rig: Rig, edge: LinkedEdge, case: Case, index: int) -> Record:
    """The costs are the verifier's own timing of its passes, and the draft's pace alone. Nothing is fitted."""
    plan = study.plan
    pieces: list[Piece] = []
    options = {**case.setting.options, **request(plan.seed + index, case.temperature, plan.max_tokens)}
    options |= {"draft_length": case.length, "budget": plan.budget, "logprobs": MAX_LOGPROBS}
    run = await edge.run(plan.prompts[index], pieces.append, **options)
    step_s = await edge.time_draft_step()
    ready = await rig.stated_costs()
    return {
        "ms": 1000 * run["decode_s"],
        "decoded": run["decoded"],
        "answer": entries(piece.logprob for piece in pieces if piece.logprob),
        "step_ms": 1000 * step_s,
        "pass_ms": (ready.pass_us - ready.row_us) / 1000,
        "row_ms": ready.row_us / 1000,
    }


async def _compare(study: Study, decoder: Decoder, case: Case, runs: Sequence[Record]) -> Checked:
    step_ms, pass_ms, row_ms = (
        round(median(run[name] for run in runs), 2) for name in ("step_ms", "pass_ms", "row_ms")
    )
    costs = StudyCosts(step_ms, PassTime(pass_ms, row_ms))
    timing = costs.timing(case.link)
    recording = study.recordings[case.temperature]
    written = replace(recording, prompts=recording.prompts[: len(runs)], texts=texts_of([r["answer"] for r in runs]))
    view, scores = await score(decoder, written, [case.setting])
    own = scores[case.setting]
    estimated = ExpectedRounds(own.accepted, own.bits, view.foreseen, case.length, study.plan.budget).latency(timing)
    recorded = study.rounds(case.setting, case.temperature, OUR_BITS, case.length).latency(timing)
    ratio = estimate(estimated.runs, "ms", "decoded", runs)
    return Checked(case, len(runs), costs, per(runs, "ms", "decoded"), estimated.per_token, ratio, recorded.per_token)
