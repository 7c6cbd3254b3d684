"""Times a round by each way of having vLLM score it: `python -m sqs_bench.vllm_routes MODEL [VLLM_OPTIONS]`.

The two stock routes get an engine in this process, with no HTTP, which favours them. The same engine's own decoding
step shows how much of the growth with context is attention's.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np

from cloud_verifier.backends import Rows, chain
from cloud_verifier.backends.vllm import VllmBackend
from sqs_core.method.sampling import Sampling

_CONTEXTS = 64, 1024
_ROWS = 1, 4, 8
_PASSES = 8
_TOP_K = 128  # The stock routes return only a row's largest logits.
_OWN = "vLLM's own step"

Route = Callable[[list[int], int], object]  # Scores the last few rows of a text, whose start it has seen before.


def _stock_routes(model: str, options: list[str]) -> tuple[dict[str, Route], Callable[[list[int]], float]]:
    from vllm import EngineArgs, LLMEngine, SamplingParams
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    flags = [f"--model={model}", f"--max-logprobs={_TOP_K}", "--skip-tokenizer-init", *options]
    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(arguments))

    def run(texts: list[list[int]], **settings: Any) -> list[float]:
        """Return when each step ended."""
        params = SamplingParams(detokenize=False, flat_logprobs=True, **settings)
        ends = []
        for number, text in enumerate(texts):
            engine.add_request(str(number), {"prompt_token_ids": text}, params)
        while engine.has_unfinished_requests():
            engine.step()
            ends.append(time.perf_counter())
        return ends

    scoring: dict[str, Any] = {"max_tokens": 1, "logprobs": _TOP_K}
    routes: dict[str, Route] = {
        "a request a row": lambda text, rows: run([text[: len(text) - back] for back in range(rows)], **scoring),
        "prompt_logprobs": lambda text, _: run(
            [text], prompt_logprobs=_TOP_K, skip_reading_prefix_cache=False, **scoring
        ),
    }
    return routes, lambda text: float(np.diff(run([text], max_tokens=2, ignore_eos=True))[-1])


def main(model: str, *options: str) -> None:
    backend = VllmBackend(model, options, timeout_s=600)
    random = np.random.default_rng(0)
    cache = backend.open()
    seconds = defaultdict[tuple[int, int, str], list[float]](list)

    def ours(text: list[int], rows: int) -> object:
        sampling = Sampling(top_k=_TOP_K)
        return backend.run([Rows(cache, text, len(text) - rows, text[-rows:], chain(rows), range(rows), sampling)])

    stock, own_step = _stock_routes(model, list(options))
    routes = {"sqs-cloud": ours, **stock}
    for context in _CONTEXTS:
        text = random.integers(1000, size=context).tolist()
        for start in range(0, context, backend.chunk):
            backend.run([Rows(cache, text, start, text[start : start + backend.chunk])])
        for route in routes.values():
            route(text, 1)
        for _ in range(_PASSES):  # The text grows as an answer does, so rounds start all over a block.
            for rows in _ROWS:
                text += random.integers(1000, size=rows).tolist()
                for name, route in routes.items():
                    started = time.perf_counter()
                    route(text, rows)
                    seconds[context, rows, name].append(time.perf_counter() - started)
            seconds[context, 1, _OWN].append(own_step(text))
    names = [*routes, _OWN]
    print(f"| context | rows | {' | '.join(names)} |")
    for context in _CONTEXTS:
        for rows in _ROWS:
            times = [seconds[context, rows, name] for name in names]
            print(f"| {context} | {rows} |", *(f"{1000 * median(each):.0f} |" if each else "|" for each in times))


if __name__ == "__main__":
    main(*sys.argv[1:])
