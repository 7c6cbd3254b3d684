"""Makes a trace by asking the real verifier through the real client, so that its text is theirs."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from cloud_verifier.backends import BackendOptions
from cloud_verifier.backends.choice import load
from cloud_verifier.serving.limits import Limits
from cloud_verifier.serving.server import Verifier
from edge_runtime import AsyncClient
from edge_runtime.options import Options
from sqs_bench.precision import with_int8_on_cpu
from sqs_bench.prompts import BenchPrompt, any_schema, full_sampling
from sqs_bench.replay.trace import (
    TOP,
    WARM_UP,
    WARM_UP_SCHEMA,
    WARM_UP_SEED,
    WARM_UP_TOKENS,
    RecordedAnswer,
    Trace,
    read_trace,
)
from sqs_bench.verifier import fetch_target
from sqs_core.errors import InputError
from sqs_core.plumbing.terminal import note
from sqs_core.plumbing.web.listening import listening

_START_AGAIN = "name another file with -o, or pass --fresh"


async def record(
    target: BackendOptions, prompts: Sequence[BenchPrompt], max_tokens: int, temperature: float, path: Path, fresh: bool
) -> Trace:
    """Each answer is on disk as soon as it ends. A trace that holds the first of the same prompts is continued."""
    earlier = None if fresh else _earlier(path, prompts, max_tokens, temperature)
    path.parent.mkdir(parents=True, exist_ok=True)
    backend = load(with_int8_on_cpu(target))
    if earlier and earlier.info.target != backend.info.target:
        raise InputError(f"{path} is a recording of another target ({earlier.info.model}): {_START_AGAIN}")
    async with AsyncExitStack() as stack:
        verifier = Verifier(Limits(kept_caches=0))
        url = await stack.enter_async_context(listening(verifier.app, "127.0.0.1", 0))
        await verifier.load(lambda: backend)
        stack.push_async_callback(verifier.stop)
        client = await stack.enter_async_context(AsyncClient("", url))
        served = await fetch_target(url)
        for number, prompt in enumerate(prompts, 1):
            if await client.room(prompt.text, scheme="cloud", **prompt.options) < 1:
                raise InputError(f"prompt {number} is too long for the context of {backend.info.model}")

        async def answer(prompt: BenchPrompt, seed: int, length: int) -> RecordedAnswer:
            options = {**prompt.options, "seed": seed, "max_tokens": length, **full_sampling(temperature)}
            result = await client.generate(prompt.text, scheme="cloud", logprobs=TOP, **options)
            tops = [entry.top for entry in result.logprobs or ()]
            ids = [[each.token_id for each in top] for top in tops]
            logprobs = [[round(each.logprob, 4) for each in top] for top in tops]
            tokens = served.encode(prompt.text, checked := Options.given(options))
            grammar = served.format.grammar(tokens, checked)
            return RecordedAnswer(prompt, seed, tokens, result.token_ids, ids, logprobs, grammar)

        schema = WARM_UP_SCHEMA if any_schema(prompts) else None
        warm_up = await answer(replace(WARM_UP, json_schema=schema), WARM_UP_SEED, WARM_UP_TOKENS)
        if earlier:
            note(f"Resuming: {len(earlier.answers)} of {len(prompts)} answers are in {path}")
            trace = replace(earlier, warm_up=warm_up)
        else:
            trace = Trace(backend.info, backend.tokenizer_json, temperature, max_tokens, warm_up)
        trace.write(path)
        for seed in range(len(trace.answers), len(prompts)):
            trace.answers.append(await answer(prompts[seed], seed, max_tokens))
            with path.open("ab") as file:
                file.write(trace.answers[-1].line())
            note(f"[{seed + 1}/{len(prompts)}] {len(trace.answers[-1].tokens)} tokens")
    return trace


def _earlier(path: Path, prompts: Sequence[BenchPrompt], max_tokens: int, temperature: float) -> Trace | None:
    """What `path` already holds of this recording. Kinds and predictions change no answer, so they are renewed."""
    if not path.exists() or not path.stat().st_size:
        return None
    try:
        trace = read_trace(path)
    except InputError:
        raise InputError(f"{path} exists, and is no trace that can be continued: {_START_AGAIN}") from None
    recorded = [(answer.prompt.text, answer.prompt.options) for answer in trace.answers]
    asked = [(prompt.text, prompt.options) for prompt in prompts[: len(recorded)]]
    if (trace.max_tokens, trace.temperature, recorded) != (max_tokens, temperature, asked):
        raise InputError(f"{path} is a recording of other prompts or settings: {_START_AGAIN}")
    return replace(trace, answers=[replace(answer, prompt=prompts[answer.seed]) for answer in trace.answers])
