"""The target's own text at each temperature, with its distribution at every position."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from cloud_verifier.backends import BackendOptions
from cloud_verifier.backends.choice import load
from cloud_verifier.engine.costs import PassCosts
from cloud_verifier.engine.engine import Engine
from cloud_verifier.engine.request import Request
from edge_runtime import AsyncClient
from edge_runtime.options import Options
from edge_runtime.results import Logprob
from edge_runtime.target import Target
from sqs_bench.journal import Journal, Record
from sqs_bench.paper.plan import StudyPlan
from sqs_bench.precision import with_int8_on_cpu
from sqs_bench.prompts import full_sampling
from sqs_bench.rig import Pair
from sqs_bench.verifier import fetch_target
from sqs_core.errors import InputError
from sqs_core.model.bundle import Bundle
from sqs_core.vocabulary import same_ids
from sqs_core.wire import messages as m
from sqs_core.wire.info import Info

_GROUP = 25  # Prompts that share each pass, and are saved together.
_TOP = 512  # Tokens listed for each position by a target that is loaded here. A verifier lists `MAX_LOGPROBS`.
_REMOTE_REQUESTS = 8

TokenRecords = list[tuple[int, float, Sequence[tuple[int, float]]]]  # (token, log-probability, the likeliest)
_Asks = Sequence[tuple[list[int], dict[str, Any]]]  # Prompts, each with its options.


@dataclass(frozen=True)
class Texts:
    """The answers at one temperature, all of one length. Log-probabilities are from before the temperature."""

    tokens: NDArray[np.int32]  # [prompts, positions]
    logprobs: NDArray[np.float32]  # Of those tokens.
    top_tokens: NDArray[np.int32]  # [prompts, positions, top], the likeliest first.
    top_logprobs: NDArray[np.float32]  # Padded with −inf.


@dataclass(frozen=True)
class Recording:
    info: Info
    prompts: list[list[int]]
    seed: int  # Prompt i has this plus i.
    temperature: float
    texts: Texts


def request(seed: int, temperature: float, length: int) -> dict[str, Any]:
    """The options that every answer has, recorded or live."""
    return {"seed": seed, "max_tokens": length, "ignore_eos": True, "repeatable": False, **full_sampling(temperature)}


async def _open(pair: Pair) -> tuple[Target, Callable[[_Asks], Awaitable[list[TokenRecords]]]]:
    if pair.cloud:
        return await fetch_target(pair.cloud), partial(_ask_verifier, pair.cloud)
    backend = load(with_int8_on_cpu(BackendOptions(pair.target, max_batch=_GROUP)))
    engine = Engine(backend, PassCosts({1: 1.0, 2: 1.0}))  # Costs decide only how many hints to run: there are none.
    return Target(backend.info, Tokenizer.from_str(backend.tokenizer_json)), partial(_ask_engine, engine, backend.info)


async def _ask_engine(engine: Engine, info: Info, asks: _Asks) -> list[TokenRecords]:
    """The verifier's engine with no server before it, so no limit of the wire applies."""
    answers: dict[Request, TokenRecords] = {}
    for prompt, options in asks:
        opening = Options.given({**options, "scheme": "cloud"}).opening(info, prompt)
        answers[engine.admit(replace(opening, logprobs=_TOP))] = []
    while plan := engine.plan(0):
        plan.run()
        engine.commit(plan, 1.0, 0)
        for failure in plan.failures.values():
            raise failure
        for each in plan.batch:
            if each.unsent and isinstance(message := each.unsent.pop(), m.Tokens):
                (entry,) = message.logprobs
                answers[each].append((message.tokens[0], entry.logprob, entry.top))
        await asyncio.sleep(0)  # Ctrl-C is taken here.
    if engine.requests:
        raise InputError(f"{info.model} has too little memory for one of these texts: use shorter prompts")
    return list(answers.values())


async def _ask_verifier(url: str, asks: _Asks) -> list[TokenRecords]:
    turns = asyncio.Semaphore(_REMOTE_REQUESTS)
    shared: dict[str, Any] = {"scheme": "cloud", "logprobs": m.MAX_LOGPROBS, "cache_scope": secrets.token_hex(8)}

    async def one(client: AsyncClient, prompt: list[int], options: dict[str, Any]) -> TokenRecords:
        async with turns:
            return entries((await client.generate(prompt, **options, **shared)).logprobs or ())

    async with AsyncClient("", url) as client:
        return await asyncio.gather(*(one(client, *ask) for ask in asks))


async def record(plan: StudyPlan, draft: Bundle, journal: Journal) -> dict[float, Recording]:
    """One recording for each temperature. The target is used only for what the journal lacks."""
    firsts = range(0, len(plan.prompts), _GROUP)
    groups = {(t, first): f"text at T = {t:g}, from prompt {first + 1}" for t in plan.temperatures for first in firsts}
    if any(name not in journal for name in groups.values()):
        target, ask = await _open(plan.pair)
        info = target.info
        if "target" not in journal:
            if not same_ids(draft.tokenizer(), info.vocabulary):
                raise InputError(f"these experiments need a draft with the tokenizer of {info.model}")
            journal["target"] = {"info": info.to_json(), "prompts": _encode(plan, target, draft)}
        elif journal["target"]["info"]["target"] != info.target:
            raise InputError(f"{journal.folder} holds another target's text: name another with -o, or pass --fresh")
    prompts = journal["target"]["prompts"]

    async def write(temperature: float, first: int) -> Record:
        group = enumerate(prompts[first : first + _GROUP], plan.seed + first)
        answers = await ask([(prompt, request(seed, temperature, plan.max_tokens)) for seed, prompt in group])
        return journal.save_arrays(vars(texts_of(answers)))

    await journal.complete([(name, partial(write, *group)) for group, name in groups.items()])
    info = Info.from_json(journal["target"]["info"])
    recordings = {}
    for temperature in plan.temperatures:
        parts = [journal.arrays(groups[temperature, first]) for first in firsts]
        texts = Texts(*(np.concatenate([part[field.name] for part in parts]) for field in fields(Texts)))
        recordings[temperature] = Recording(info, prompts, plan.seed, temperature, texts)
    return recordings


def _encode(plan: StudyPlan, target: Target, draft: Bundle) -> list[list[int]]:
    prompts = [target.encoder.encode(each.text, Options(raw=each.raw), m.MAX_TEXT) for each in plan.prompts]
    context = min(target.info.context_length, draft.manifest.context)
    for number, prompt in enumerate(prompts, 1):
        if len(prompt) + plan.max_tokens > context:
            raise InputError(f"prompt {number} and {plan.max_tokens} more tokens do not fit a context of {context}")
    return prompts


def entries(logprobs: Iterable[Logprob]) -> TokenRecords:
    return [(each.token_id, each.logprob, [(top.token_id, top.logprob) for top in each.top]) for each in logprobs]


def texts_of(answers: Sequence[TokenRecords]) -> Texts:
    shape = len(answers), len(answers[0]), max(len(top) for answer in answers for _, _, top in answer)
    texts = Texts(
        np.array([[token for token, _, _ in answer] for answer in answers], np.int32),
        np.array([[logprob for _, logprob, _ in answer] for answer in answers], np.float32),
        np.zeros(shape, np.int32),
        np.full(shape, -np.inf, np.float32),
    )
    for index, answer in enumerate(answers):
        for position, (_, _, top) in enumerate(answer):
            listed = index, position, slice(len(top))
            texts.top_tokens[listed], texts.top_logprobs[listed] = zip(*top, strict=True)
    return texts
