"""`auto`'s hints on a recorded text: the real session and engine, on a virtual clock."""

import asyncio
from collections.abc import Sequence

import numpy as np

from edge_runtime.drafting.timing import Timing
from edge_runtime.options import Options
from sqs_bench.journal import Record
from sqs_bench.paper.recording import Recording, request
from sqs_bench.paper.scoring import DraftView
from sqs_bench.pass_time import PassTime
from sqs_bench.prompts import BenchPrompt
from sqs_bench.replay.backend import ReplayBackend
from sqs_bench.replay.trace import TOP, RecordedAnswer, Trace
from sqs_bench.simulation.draft import SimulatedDraft
from sqs_bench.simulation.run import simulate_request
from sqs_core.model.shortlist import Shortlist

_PROMPTS = 50  # A simulation costs far more than an expectation.


class _RecordedDraft(SimulatedDraft):
    """Off the recorded text it has a row of another prompt, which is as confident as a real one and of no use."""

    def __init__(self, recording: Recording, view: DraftView, index: int) -> None:
        self._view = view
        self._index = index
        self._first = len(recording.prompts[index])
        self._answer = recording.texts.tokens[index].tolist()

    def score(self, texts: Sequence[Sequence[int]]) -> Shortlist:
        places = tuple(np.array([self._place(text[self._first :]) for text in texts], np.intp).reshape(-1, 2).T)
        return Shortlist(self._view.ids[places], self._view.logits[places])

    def _place(self, written: Sequence[int]) -> tuple[int, int]:
        prompts, positions = self._view.mismatch.shape
        if len(written) < positions and written == self._answer[: len(written)]:
            return self._index, len(written)
        other, position = divmod(hash(tuple(written)), positions)
        return (self._index + 1 + other % max(1, prompts - 1)) % prompts, position


async def simulate(recording: Recording, view: DraftView, timing: Timing) -> Record:
    """The first prompts, each on a verifier that has seen no other text."""
    texts = recording.texts
    length = texts.tokens.shape[1]
    runs = []
    for index, prompt in enumerate(recording.prompts[:_PROMPTS]):
        seed = recording.seed + index
        tops = texts.top_tokens[index, :, :TOP].tolist(), texts.top_logprobs[index, :, :TOP].tolist()
        answer = RecordedAnswer(BenchPrompt("", "", raw=True), seed, prompt, texts.tokens[index].tolist(), *tops)
        backend = ReplayBackend(Trace(recording.info, "", recording.temperature, length, answer), PassTime(0, 0))
        options = Options.given(request(seed, recording.temperature, length))
        opening = options.opening(backend.info, prompt)
        times = simulate_request(opening, options, _RecordedDraft(recording, view, index), backend, timing).times
        runs.append({"ms": 1000 * (times[-1] - times[0]), "decoded": sum(time > times[0] for time in times)})
        await asyncio.sleep(0)  # Ctrl-C is taken here.
    return {"runs": runs}
