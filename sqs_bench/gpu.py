"""Times the torch backend on a random-weight model of an 8B's shape, beside transformers' generate: `make test-gpu`."""

from functools import partial
from typing import Any

import click
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from cloud_verifier.backends import Work
from cloud_verifier.backends.torch import loading
from cloud_verifier.backends.torch.packed import PackedRunner
from cloud_verifier.backends.torch.rows import TorchRows
from sqs_bench.experiments.engines import timed
from sqs_bench.report import markdown
from sqs_core.sampling import Sampling
from sqs_core.terminal import Command

_NAMES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
_8B, _TINY = (4096, 14336, 32, 32, 8, 128256), (64, 128, 2, 4, 2, 512)
_CONTEXT, _NEW = 128, 32


@click.command(cls=Command)
@click.option("--tiny", is_flag=True, help="A shape that a CPU can run.")
@torch.inference_mode()
def main(tiny: bool) -> None:
    """Print the time of a pass, sampling included."""
    device = loading.choose_device(None)
    config = AutoConfig.for_model("llama", **dict(zip(_NAMES.split(), _TINY if tiny else _8B, strict=True)))
    with device:
        model: Any = AutoModelForCausalLM.from_config(
            config, dtype=loading.DTYPES[loading.choose_precision(None, device)]
        )
    prompt = torch.full((1, _CONTEXT), 3, device=device)

    def generate(count: int) -> object:
        settings = {"do_sample": True, "top_k": 0, "min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        return model.eval().generate(prompt, **settings).tolist()

    generate(2)
    step = (timed(partial(generate, 1 + _NEW)) - timed(partial(generate, 1))) / _NEW
    seconds = {"transformers' generate": step}
    runner = PackedRunner(model, 2 * _CONTEXT)
    caches = [runner.open() for _ in range(8)]
    runner.logits([Work(cache, [3] * _CONTEXT, 0, 0, Sampling(), 1) for cache in caches])

    def one_pass(requests: int, rows: int) -> None:
        batch = [Work(cache, [3] * (_CONTEXT + rows), _CONTEXT, rows, Sampling(), 1) for cache in caches[:requests]]
        for work, logits in zip(batch, runner.logits(batch), strict=True):
            TorchRows(logits, work.sampling, work.tokens, 1).draw(0, key=0)  # Reading the token waits for the device.

    for requests, rows in ((1, 1), (1, 8), (8, 1), (8, 4)):
        seconds[f"{requests} × {rows} rows"] = timed(partial(one_pass, requests, rows), 15)
    table = [{"pass": name, "ms": f"{1000 * s:.2f}", "× generate": f"{s / step:.2f}"} for name, s in seconds.items()]
    click.echo(f"{torch.cuda.get_device_name() if device.type == 'cuda' else device}\n{markdown(table)}")


if __name__ == "__main__":
    main()
