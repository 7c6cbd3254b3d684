"""Sets plain streaming on the llama backend beside llama-server: its tokens, logits, speed and memory.

PYTHONPATH=tests python -m parts.llama_timing LLAMA_SERVER FILE.gguf
"""

import asyncio
import json
import sys
import time

import aiohttp
import psutil

from edge_runtime import AsyncClient
from parts.running import ROOT, fetch, process
from sqs_bench.summary import estimate
from sqs_bench.verifier import fetch_target

CONTEXT = 8192
ROUNDS = {1: 6, 8: 4}  # By clients.
TOKENS = 24
SAMPLING = {"temperature": 0.7, "top_k": 0, "top_p": 1, "min_p": 0, "ignore_eos": True}
TEXTS = [json.loads(line)["prompt"] for line in (ROOT / "sqs_bench/prompts.jsonl").read_text().splitlines()]


def ask(url, **body):
    return json.loads(fetch(url, body).text)


async def timed(streams):
    """The tokens of all streams together, from when the last has begun until the first has ended."""

    async def arrivals(stream):
        return [time.perf_counter() async for _ in stream]

    times = await asyncio.gather(*map(arrivals, streams))
    first = max(times, key=lambda each: each[0])  # Counting by its passes cuts no pass in two.
    ended = min(each[-1] for each in times)
    passes = [moment for moment in first if moment <= ended]
    return {"tokens": len(times) * (len(passes) - 1), "seconds": passes[-1] - passes[0]}


async def compare(our_url, their_url):
    tokenizer = (await fetch_target(our_url)).tokenizer
    texts = [*TEXTS, *(f"<|im_start|>user\n{text}<|im_end|>\n" for text in TEXTS)]
    alike = [
        tokenizer.encode(t).ids == ask(f"{their_url}/tokenize", content=t, add_special=True)["tokens"] for t in texts
    ]
    print(f"{sum(alike)} of {len(texts)} prompts are tokenised alike")
    prompts = iter([tokenizer.encode(text).ids[:4] for text in 2 * TEXTS])

    async with AsyncClient("", our_url) as client, aiohttp.ClientSession() as session:

        async def ours(prompt):
            async for piece in client.stream(prompt, scheme="cloud", max_tokens=TOKENS, **SAMPLING):
                if piece.token_id is not None:
                    yield

        async def theirs(prompt):
            body = {"prompt": prompt, "n_predict": TOKENS, "stream": True, "cache_prompt": False, **SAMPLING}
            async with session.post(f"{their_url}/completion", json=body) as response:
                async for line in response.content:
                    if line.startswith(b"data: {") and json.loads(line[6:])["tokens"]:
                        yield

        prompt = next(prompts)
        result = await client.generate(prompt, scheme="cloud", temperature=0, max_tokens=12, logprobs=1)
        reply = ask(f"{their_url}/completion", prompt=prompt, temperature=0, n_predict=12, n_probs=1)
        pairs = list(zip(result.logprobs, reply["completion_probabilities"], strict=True))
        same = result.token_ids == [other["id"] for _, other in pairs]
        gap = max(abs(own.logprob - other["logprob"]) for own, other in pairs)
        print(f"greedy texts are {'the same' if same else 'different'}, with log-probabilities within {gap:.1e}")

        for clients, rounds in ROUNDS.items():
            runs = {ours: [], theirs: []}
            for turn in range(rounds):
                chosen = [next(prompts) for _ in range(clients)]
                for side in (ours, theirs)[:: (-1) ** turn]:
                    runs[side].append(await timed(map(side, chosen)))
            speeds = " and ".join(f"{estimate(each, 'tokens', 'seconds').value:.1f}" for each in runs.values())
            ratio = estimate(runs[ours], "tokens", "seconds", runs[theirs])
            print(f"{clients} at once: {speeds} tokens/s, or {ratio:.2f}")


if __name__ == "__main__":
    server, model = sys.argv[1:]
    flags = "-m", model, "--port", 0, "-c", CONTEXT, "-np", 8, "--kv-unified", "--cache-ram", 0
    with (
        process("sqs-cloud", model, "--port=0", f"--context={CONTEXT}", ready=r"ready url=(\S+)") as cloud,
        process(server, *flags, ready=r"listening on (http\S+)") as peer,
    ):
        asyncio.run(compare(cloud.url, peer.url))
        ours, theirs = (psutil.Process(each.pid).memory_info().rss / 1e9 for each in (cloud, peer))
        print(f"resident memory: {ours:.2f} and {theirs:.2f} GB, or {ours / theirs:.2f}")
