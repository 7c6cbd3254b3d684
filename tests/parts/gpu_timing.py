"""Times the torch backend on a random-weight model of an 8B's shape, beside transformers' generate: `make test-gpu`."""

from functools import partial
from typing import Any

import click
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from cloud_verifier.backends import Rows
from cloud_verifier.backends.samplers.batched import BatchedSampler
from cloud_verifier.backends.torch import TorchBackend, loading, startup
from cloud_verifier.backends.torch.graphs import RUNS_BEFORE_CAPTURE, cuda_recorder
from cloud_verifier.backends.torch.paged import PagedRunner
from sqs_bench.experiments.step import timed
from sqs_bench.report import markdown
from sqs_core.plumbing.terminal import Command

_NAMES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
_8B = 4096, 14336, 32, 32, 8, 128256
_TINY = 64, 128, 2, 4, 2, 512
_NEW_TOKENS = 32  # Tokens that generate writes.
_PASSES = (1, 1), (1, 16), (8, 4), (32, 4)  # Requests, and the rows of each.


@click.command(cls=Command)
@click.option("--tiny", is_flag=True, help="A shape that a CPU can run.")
@click.option("--context", type=click.IntRange(1, 8192), default=512, help="Tokens before each pass.")
def main(tiny: bool, context: int) -> None:
    """Print the time of a pass, sampling included."""
    device = loading.choose_device(None)
    sizes = dict(zip(_NAMES.split(), _TINY if tiny else _8B, strict=True))
    config = AutoConfig.for_model("llama", max_position_embeddings=2 * context + _NEW_TOKENS, **sizes)
    with device:
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32
        )
    step = _generate_step(model.eval(), context)
    seconds = {"transformers' generate": step, **_passes(model, context)}
    table = [{"pass": name, "ms": f"{1000 * s:.2f}", "× generate": f"{s / step:.2f}"} for name, s in seconds.items()]
    click.echo(f"{torch.cuda.get_device_name() if device.type == 'cuda' else device}\n{markdown(table)}")


def _generate_step(model: Any, context: int) -> float:
    """With a static cache, transformers compiles its step on a GPU."""
    prompt = torch.full((1, context), 3, device=model.device)
    settings = {"do_sample": True, "top_k": 0, "pad_token_id": 0, "cache_implementation": "static"}

    def generate(count: int) -> object:
        return model.generate(prompt, min_new_tokens=count, max_new_tokens=count, **settings).tolist()

    for _ in range(3):
        generate(1 + _NEW_TOKENS)
    return (timed(partial(generate, 1 + _NEW_TOKENS)) - timed(partial(generate, 1))) / _NEW_TOKENS


@torch.inference_mode()
def _passes(model: Any, context: int) -> dict[str, float]:
    max_requests = max(requests for requests, _ in _PASSES)
    runner = PagedRunner(model, 2 * context, 512, TorchBackend.max_rows)
    sampler = BatchedSampler(model.config.vocab_size, model.device)
    runner.allocate(runner.cache_bytes(context))
    graphed = model.device.type == "cuda" and startup.graphs_work(runner, cuda_recorder(model.device), model.dtype)
    text = [3] * context

    def one_pass(batch: list[Rows]) -> None:
        sampler(runner.start(batch)(), batch)

    seconds = {}
    for name in ("eager", "graphs") if graphed else ("eager",):
        recorder = cuda_recorder(model.device) if name == "graphs" else None
        runner.allocate(max_requests * runner.cache_bytes(context + _NEW_TOKENS), recorder)
        caches = [runner.open() for _ in range(max_requests)]  # Zeros take as long to read as any text.
        for requests, rows in _PASSES:
            parents = [(row - 1) // 2 for row in range(rows)]
            batch = [Rows(cache, text, context, [3] * rows, parents, range(rows)) for cache in caches[:requests]]
            for _ in range(RUNS_BEFORE_CAPTURE):
                one_pass(batch)
            seconds[f"{requests} × {rows} rows, {name}"] = timed(partial(one_pass, batch), 15)
    return seconds


if __name__ == "__main__":
    main()
