"""Other engines, run on the same prompts between the runs of a comparison."""

import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import aiohttp

from sqs_bench import machine
from sqs_bench.journal import Record
from sqs_core.errors import LinkError, ModelError

LLAMA_CPP = "llama.cpp"
LLAMA_SERVER = "llama-server"
VLLM = "vLLM"
ABOUT = {
    LLAMA_CPP: ("own speculation", "It has both models in one process, on all cores, with no network."),
    LLAMA_SERVER: ("own streaming", "It is reached directly, and speculates as its own flags say."),
    VLLM: ("own streaming", "It is `vllm serve`, reached directly, with the same temperature and no top-k."),
}


def llama_cpp(
    command: Sequence[str], cores: Collection[int], prompt: str, tokens: int, temperature: float, seed: int
) -> Record:
    """`command` is llama-speculative-simple with its models and its draft settings."""
    threads = ["-t", str(len(cores)), "-td", str(len(cores))]
    sampling = ["--temp", str(temperature), "--top-k", "0", "--top-p", "1", "--min-p", "0", "--seed", str(seed)]
    own = machine.cores()
    machine.pin(os.getpid(), cores)  # The child inherits this.
    try:
        arguments = [*command, *threads, *sampling, "-n", str(tokens), "--no-escape", "-p", prompt]
        done = subprocess.run(arguments, capture_output=True, text=True, errors="replace", check=False)
    finally:
        machine.pin(os.getpid(), own)
    if not (found := re.search(r"decoded +(\d+) tokens in +([\d.]+) seconds", done.stderr)):
        raise ModelError(f"llama.cpp printed no speed: {done.stderr[-300:]}")
    return {"decoded": int(found[1]), "decode_s": float(found[2])}


async def vllm(url: str, prompt: Sequence[int], tokens: int, temperature: float) -> Record:
    """It takes no seed, which would put vLLM on a slower sampler."""
    body = {"prompt": list(prompt), "max_tokens": tokens, "temperature": temperature, "repetition_penalty": 1}
    body["return_token_ids"] = True
    return await _stream(f"{url}/v1/completions", body, "vllm serve", lambda chunk: chunk["choices"][0]["token_ids"])


async def llama_server(url: str, prompt: Sequence[int], tokens: int, temperature: float, seed: int) -> Record:
    body = {"prompt": list(prompt), "n_predict": tokens, "temperature": temperature, "repeat_penalty": 1, "seed": seed}
    body["cache_prompt"] = False
    return await _stream(f"{url}/completion", body, LLAMA_SERVER, lambda chunk: chunk["tokens"])


async def _stream(url: str, body: Record, program: str, tokens_of: Callable[[Any], Sequence[int]]) -> Record:
    """Time one completion from its first token on, sampled by temperature alone."""
    body = body | {"stream": True, "top_k": 0, "top_p": 1, "min_p": 0}
    arrivals = []
    try:
        async with aiohttp.ClientSession() as session, session.post(url, json=body) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {") and (count := len(tokens_of(json.loads(line[6:])))):
                    arrivals.append((time.monotonic(), count))
        return {"decoded": sum(count for _, count in arrivals[1:]), "decode_s": arrivals[-1][0] - arrivals[0][0]}
    except (aiohttp.ClientError, LookupError, TypeError) as error:
        raise LinkError(f"{url} does not stream as `{program}` does: {error}") from None
