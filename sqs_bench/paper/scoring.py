"""What each sparsifier makes of each recorded position, by the edge's own code and with no draw."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_runtime.options import Options
from sqs_bench.paper.plan import CARRIED, Setting
from sqs_bench.paper.recording import Recording
from sqs_core.drafting.guess import guess
from sqs_core.drafting.model import WholeDraft
from sqs_core.method.lattice import quantise
from sqs_core.method.noise import position_keys
from sqs_core.method.sampling import Floats, Ids, Sampling, distribution
from sqs_core.method.sparsify import Sparsifier, TopK, checked_select, dropped_mass
from sqs_core.model.decoder import Decoder
from sqs_core.model.shortlist import shortlist
from sqs_core.wire.combinatorial import paper_bits, proposal_bits

Grid = NDArray[Any]  # [prompts, positions]

_FORESEEN = 2  # While a verdict is on its way, the edge drafts on from about this many guesses at its token.
_REFILLS = 4


@dataclass(frozen=True)
class SettingScores:
    """One setting on one recording."""

    accepted: Grid  # Given that the text has x here, P(a drafted token was accepted) = min(1, q̂(x)/p(x)).
    rejection: Grid  # The probability of a rejection before x is known: TV(q̂, p).
    bits: Grid
    paper_bits: Grid
    dropped: Grid
    distortion: Grid  # Theorem 1's term: d + K/(4ℓ) + c.


@dataclass(frozen=True)
class DraftView:
    """The draft on one recording, before any sparsifier."""

    mismatch: Grid  # TV(q, p).
    foreseen: Grid  # Whether x was among its first guesses under the shared noise.
    ids: NDArray[np.int64]  # [prompts, positions, shortlist]
    logits: NDArray[np.float32]


async def score(
    decoder: Decoder, recording: Recording, settings: Sequence[Setting]
) -> tuple[DraftView, dict[Setting, SettingScores]]:
    """Each prompt meets a new sparsifier, as a request does, except in the family that carries β on."""
    texts = recording.texts
    length = texts.tokens.shape[1]
    sampling = Sampling(recording.temperature)
    options = {setting: Options.given(setting.options) for setting in settings}
    carried = {setting: options[setting].chosen_sparsifier() for setting in settings if setting.family == CARRIED}
    figures: dict[Setting, list[tuple[float, ...]]] = {setting: [] for setting in settings}
    views = []
    for index, prompt in enumerate(recording.prompts):
        answer = texts.tokens[index].tolist()
        draft = WholeDraft(decoder, recording.info.vocabulary.size)
        logits = draft.run(prompt + answer[:-1], length, False, None)
        sparsifiers = carried | {each: options[each].chosen_sparsifier() for each in settings if each not in carried}
        mismatch = []
        for position, token in enumerate(answer):
            at = index, position
            listed = np.isfinite(texts.top_logprobs[at])
            target = target_logits(texts.top_tokens[at][listed], texts.top_logprobs[at][listed], logits[position])
            target[token] = texts.logprobs[at]
            p = distribution(target, sampling)
            q = distribution(logits[position], sampling)
            mismatch.append(1 - float(np.minimum(p, q).sum()))
            for setting, sparsifier in sparsifiers.items():
                figures[setting].append(score_position(sparsifier, options[setting].resolution, q, p, token))
        likeliest = shortlist(logits.astype(np.float32, copy=False))
        keys = position_keys(recording.seed + index, len(prompt), length)
        guesses = guess(likeliest, sampling, keys)
        foreseen = [token in list(ranked)[:_FORESEEN] for token, ranked in zip(answer, guesses, strict=True)]
        views.append((mismatch, foreseen, *likeliest))
        await asyncio.sleep(0)  # Ctrl-C is taken here.
    scores = {
        setting: SettingScores(*np.array(rows).T.reshape(-1, *texts.tokens.shape)) for setting, rows in figures.items()
    }
    return DraftView(*map(np.array, zip(*views, strict=True))), scores


def score_position(sparsifier: Sparsifier, resolution: int, q: Floats, p: Floats, token: int) -> tuple[float, ...]:
    """The fields of `SettingScores`, where the target drew `token` from p."""
    kept = checked_select(sparsifier, q)
    sparsifier.commit(1)
    sparsifier.rollback()
    lattice, clipped = quantise(q, kept, resolution)
    dropped = dropped_mass(q, kept)
    return (
        min(1.0, lattice.probability(token) / max(float(p[token]), 1e-30)) if token in lattice.ids else 0.0,
        1 - float(np.minimum(np.array(lattice.counts) / resolution, p[list(lattice.ids)]).sum()),
        proposal_bits(len(lattice.ids), len(q), resolution),
        paper_bits(len(kept), len(q), resolution, sends_size=not isinstance(sparsifier, TopK)),
        dropped,
        dropped + len(kept) / (4 * resolution) + clipped,
    )


def target_logits(ids: Ids, logprobs: Floats, draft_logits: Floats) -> Floats:
    """Unlisted tokens share the target's remaining mass in the draft's proportions, up to the last listed one's."""
    listed = np.exp(logprobs.astype(np.float64))
    remaining = max(0.0, 1 - float(listed.sum()))
    shares: Floats = np.exp(np.maximum(draft_logits - draft_logits.max(), -40))
    shares[ids] = 0
    cap = float(listed[-1])
    full = np.zeros(len(shares), np.bool_)
    for _ in range(_REFILLS):
        shares *= max(0.0, remaining - cap * np.count_nonzero(full)) / max(float(shares.sum()), 1e-30)
        full |= shares > cap
        shares[full] = 0
    shares[full] = cap
    with np.errstate(divide="ignore"):
        logits: Floats = np.log(shares)
    logits[ids] = logprobs
    return logits
